"""`spillover plan`: its flags, and the sweep that they ask for."""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from itertools import product
from typing import get_args

from spillover.cluster.config import RouterPolicy
from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig, EvictionPolicy, WritePolicy
from spillover.options.flag_types import chart_path, listed, positive_number, whole_number
from spillover.options.flags import Parser, as_flag, command_parser
from spillover.plan import timed, untimed
from spillover.plan.costs import DEFAULT_MEMORY_BYTES_PER_S, DEFAULT_TFLOPS, Costs, ModelWork, read_model_work
from spillover.plan.limits import clairvoyant_hit_rate
from spillover.plan.miniature import Deployment, check_size
from spillover.plan.report import Result, describe, summarise
from spillover.plan.trace import MOONCAKE_BLOCK_SIZE, Trace, read_trace
from spillover.terminal import show_progress
from spillover.units import parse_size

MAX_CONFIGURATIONS = 1000
MAX_REPLICAS = 1024

# The flags that take a list, in the order of a sweep's loops from the outside in.
_POLICIES = ("radix_eviction_policy", "hicache_write_policy", "router_policy")
_SIZES = ("replicas", "device_tokens", "host_tokens", "store_tokens")
# The flags that set a field of `Costs`.
_COSTS = {
    "host_speed": "host_bytes_per_s",
    "store_speed": "store_bytes_per_s",
    "chunked_prefill_size": "step_tokens",
    "max_running_requests": "running_requests",
}


def main(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    trace = read_trace(arguments.trace, arguments.block_size).at_rate(arguments.rate or 1)
    deployments = _deployments(arguments, arguments.page_size or trace.block_size)
    for deployment in deployments:
        check_size(trace, deployment)
    results = []
    for result in _sweep(trace, deployments, arguments):
        results.append(result)
        if arguments.json:
            print(json.dumps(result), flush=True)
    if not arguments.json:
        print("\n".join(describe(trace, results)), flush=True)
    if arguments.chart:
        from spillover.charts import save_chart
        from spillover.plan import chart

        save_chart(partial(chart.draw, results), arguments.chart)
    return 0


def _sweep(trace: Trace, deployments: list[Deployment], arguments: argparse.Namespace) -> Iterator[Result]:
    costs = _costs(trace, arguments)
    limit = cache(partial(clairvoyant_hit_rate, trace, page_size=deployments[0].page_size))
    for number, deployment in enumerate(deployments, 1):
        show_progress(f"replaying configuration {number} of {len(deployments)}")
        if arguments.timed:
            outcome = timed.replay(trace, deployment, costs)
        else:
            outcome = untimed.replay(trace, deployment, costs.kv_bytes)
        result = summarise(trace, deployment, outcome, costs if arguments.timed else None) | {
            "kv_bytes_per_token": costs.kv_bytes if arguments.model or arguments.calibrate else None,
            "clairvoyant_hit_rate": limit(deployment.capacity_tokens),
            "unbounded_hit_rate": limit(math.inf),
        }
        show_progress("")
        yield result


def _costs(trace: Trace, arguments: argparse.Namespace) -> Costs:
    if arguments.calibrate:
        from spillover.plan.calibrate import calibrate

        show_progress("timing the server")
        costs = calibrate(arguments.calibrate, arguments.admin_api_key, trace.typical_length)
    else:
        is_fp8 = arguments.kv_cache_dtype == "fp8_e4m3"
        work = read_model_work(arguments.model, trace.typical_length, is_fp8) if arguments.model else ModelWork()
        flops = (arguments.tflops or DEFAULT_TFLOPS) * 1e12
        costs = work.costs(flops, arguments.memory_speed or DEFAULT_MEMORY_BYTES_PER_S)
    return replace(costs, **{field: value for flag, field in _COSTS.items() if (value := getattr(arguments, flag))})


def _deployments(arguments: argparse.Namespace, page_size: int) -> list[Deployment]:
    for flag in "device_tokens", "host_tokens", "store_tokens":
        for num_tokens in getattr(arguments, flag):
            if num_tokens < page_size and (num_tokens or flag == "device_tokens"):
                raise ConfigError(f"{as_flag(flag)} {num_tokens} is less than a page of {page_size} tokens")
    lists = {flag: getattr(arguments, flag) for flag in _POLICIES + _SIZES}
    if (number := math.prod(map(len, lists.values()))) > MAX_CONFIGURATIONS:
        raise ConfigError(f"the lists make {number:,} configurations; the limit is {MAX_CONFIGURATIONS:,}")
    return [Deployment(page_size=page_size, **dict(zip(lists, each, strict=True))) for each in product(*lists.values())]


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the flags, and refuses any that would have no effect."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    for flag in "model", "calibrate":
        if getattr(arguments, flag) == "":
            parser.error(f"{as_flag(flag)} is empty")
    given = [flag for flag, value in vars(arguments).items() if value]
    needs = dict.fromkeys(["tflops", "memory_speed", *_COSTS, "calibrate", "rate"], "timed")
    for flag, needed in (needs | {"kv_cache_dtype": "model", "admin_api_key": "calibrate"}).items():
        if flag in given and needed not in given:
            parser.error(f"{as_flag(flag)} needs {as_flag(needed)}")
    for flag in ("tflops", "memory_speed", "model") if arguments.calibrate else ():
        if flag in given:
            parser.error(f"--calibrate measures the server, so it takes no {as_flag(flag)}")
    return arguments


def _parser() -> Parser:
    description = "Replays a trace through the server's own routing and cache, with no GPU."
    example = "trace.jsonl --replicas 4 --device-tokens 400k --host-tokens 0,1M,3M --timed"
    parser = command_parser("plan", "TRACE [options]", description, example)
    add = parser.add_argument
    add("trace", metavar="TRACE", help="a Mooncake-format or recorded trace, plain or gzipped; - is standard input")
    text = f"tokens for each of the trace's hash ids (default: what it says, or {MOONCAKE_BLOCK_SIZE})"
    add("--block-size", type=whole_number, metavar="N", help=text)
    add("--page-size", type=whole_number, metavar="N", help="tokens in a page (default: the block size)")
    add("--model", help="a hub name or a folder, whose config gives sizes in bytes and the costs of --timed")
    add("--kv-cache-dtype", choices=["auto", "fp8_e4m3"], help="of that model's KV")
    add("--chart", type=chart_path, metavar="FILE", help="draw the results in a .png, .svg or .pdf file")
    _add_sweeps(parser)
    _add_timing(parser)
    return parser


def _add_sweeps(parser: Parser) -> None:
    group = parser.add_argument_group("configurations", "Each takes a comma list, and every combination is replayed.")

    def add(flag: str, read: Callable[[str], object], default: str, metavar: str, text: str) -> None:
        text += f" (default: {default})"
        group.add_argument(flag, type=listed(read), default=default, metavar=metavar, help=text)

    add("--replicas", partial(whole_number, most=MAX_REPLICAS), "1", "N", "behind one router")
    add("--device-tokens", _tokens, "1M", "N", "in each replica's device pool, like 400k or 1.5M")
    add("--host-tokens", _tokens, "0", "N", "in each replica's host pool")
    add("--store-tokens", _tokens, "0", "N", "in the store that all replicas share")
    for flag, policy, default in (
        ("--radix-eviction-policy", EvictionPolicy, CacheConfig().eviction_policy),
        ("--hicache-write-policy", WritePolicy, CacheConfig().write_policy),
        ("--router-policy", RouterPolicy, Deployment.router_policy),
    ):
        add(flag, partial(_choice, get_args(policy)), default, "NAME", ", ".join(get_args(policy)))


def _add_timing(parser: Parser) -> None:
    about = "Speeds are what one replica achieves. With no --model or --calibrate, the model is Llama 3.1 8B."
    add = parser.add_argument_group("first-token times", about).add_argument
    add("--timed", action="store_true", help="follow the trace's clock, in place of one request at a time")
    add("--rate", type=positive_number, metavar="TIMES", help="run that clock this many times as fast")
    add("--calibrate", metavar="URL", help="measure the costs on this idle server")
    add("--admin-api-key", metavar="KEY", help="of that server; also SPILLOVER_ADMIN_API_KEY")
    add("--tflops", type=positive_number, help=f"of arithmetic (default: {DEFAULT_TFLOPS})")
    for flag, text, default in (
        ("--memory-speed", "read from device memory", DEFAULT_MEMORY_BYTES_PER_S),
        ("--host-speed", "between host and device", Costs.host_bytes_per_s),
        ("--store-speed", "between store and host", Costs.store_bytes_per_s),
    ):
        add(flag, type=_speed, metavar="SIZE", help=f"a second, {text} (default: {default / 1e9:g}GB)")
    for flag, most in ("--chunked-prefill-size", Costs.step_tokens), ("--max-running-requests", Costs.running_requests):
        add(flag, type=whole_number, metavar="N", help=f"as for serve (default: {most})")


def _choice(names: Sequence[str], text: str) -> str:
    if text not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
    return text


def _tokens(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15})|(\d{1,6}(?:\.\d{1,9})?) ?([kmgt])", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens; write it like 4096, 400k or 1.5M")
    return int(match[1] or Decimal(match[2]) * 1000 ** ("kmgt".index(match[3]) + 1))


def _speed(text: str) -> int:
    """Parses a speed into bytes a second. As for --hicache-size, a bare number is GB."""
    if re.search(r"[KMGT]b", text):
        raise argparse.ArgumentTypeError(f"{text!r} looks like bits; give bytes, like 25GB")
    with suppress(ConfigError):
        if bytes_per_s := parse_size(text.removesuffix("/s"), "", bare_unit_bytes=10**9):
            return bytes_per_s
    raise argparse.ArgumentTypeError(f"{text!r} is not a speed; write it like 25GB or 800MiB/s")
