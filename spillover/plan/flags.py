"""The flags of `spillover plan`. One that would have no effect is refused."""

import argparse
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import NamedTuple, get_args

from spillover.cluster.config import RouterPolicy
from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig, EvictionPolicy, WritePolicy
from spillover.options.flag_types import chart_path, listed, positive_number, whole_number
from spillover.options.flags import Parser, as_flag, command_parser
from spillover.plan.costs import DEFAULT_MEMORY_BYTES_PER_S, DEFAULT_TFLOPS, Costs
from spillover.plan.gpus import GPUS, Gpu
from spillover.plan.miniature import Deployment
from spillover.plan.trace import MOONCAKE_BLOCK_SIZE
from spillover.units import parse_size
from spillover.workers.config import Quantization, ReplicaConfig

MAX_REPLICAS = 1024
DEFAULT_PROMPT_TOKENS = 4096
# Each tier's flag in tokens, and its flag in bytes.
SIZES = {"device_tokens": "device_size", "host_tokens": "hicache_size", "store_tokens": "store_size"}
# Each policy's flag, with its choices and its default.
POLICIES = {
    "radix_eviction_policy": (get_args(EvictionPolicy), CacheConfig().eviction_policy),
    "hicache_write_policy": (get_args(WritePolicy), CacheConfig().write_policy),
    "router_policy": (get_args(RouterPolicy), Deployment.router_policy),
}

_MAX_TP_SIZE = 128
_CARDS = ", ".join(gpu.name for gpu in GPUS)
# Each flag needs one of these.
_NEEDS = {
    **dict.fromkeys(["timed", "block_size", "checkpoint_interval", "chart", *POLICIES], ("trace",)),
    **dict.fromkeys(["tflops", "memory_speed", "store_speed", "calibrate", "rate"], ("timed",)),
    **dict.fromkeys(["host_speed", "chunked_prefill_size", "max_running_requests"], ("timed", "gpu")),
    **dict.fromkeys(["tp_size", "dtype", "mem_fraction_static", "host_memory", "prompt_tokens"], ("gpu",)),
    **dict.fromkeys(["gpu", "kv_cache_dtype", "quantization"], ("model",)),
    **dict.fromkeys(SIZES.values(), ("model", "calibrate")),
    "admin_api_key": ("calibrate",),
}
# Each flag, with why it excludes those that follow.
_EXCLUDES = {
    "calibrate": ("measures the server", ["tflops", "memory_speed", "model"]),
    "gpu": ("gives the speeds", ["tflops", "memory_speed"]),
    "trace": ("gives the prompts", ["prompt_tokens"]),
    **{in_bytes: ("gives that size", [in_tokens]) for in_tokens, in_bytes in SIZES.items()},
}


class Cards(NamedTuple):
    gpu: Gpu
    number: int | None  # in all replicas together


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """A flag that was not given is None."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    for flag in "trace", "model", "calibrate":
        if getattr(arguments, flag) == "":
            parser.error(f"{_name(flag)} is empty")
    given = [flag for flag, value in vars(arguments).items() if value]
    if not (arguments.trace or arguments.gpu):
        parser.error("give a TRACE to replay, or --model and --gpu, or all three")
    for flag, needed in _NEEDS.items():
        if flag in given and not set(needed) & set(given):
            parser.error(f"{_name(flag)} needs {' or '.join(map(_name, needed))}")
    if arguments.quantization and not (arguments.gpu or arguments.timed):
        parser.error("--quantization needs --timed or --gpu")
    for flag, (reason, others) in _EXCLUDES.items():
        if flag in given and (clashing := [each for each in others if each in given]):
            parser.error(f"{_name(flag)} {reason}, so it takes no {_name(clashing[0])}")
    if number := arguments.gpu and arguments.gpu.number:
        if arguments.replicas:
            parser.error("a number of cards in --gpu sets the replicas; leave out that number, or --replicas")
        if uneven := [each for each in arguments.tp_size or () if number % each]:
            parser.error(f"--tp-size {uneven[0]} does not divide the {number} GPUs of --gpu")
    return arguments


def _name(flag: str) -> str:
    return "TRACE" if flag == "trace" else as_flag(flag)


def _parser() -> Parser:
    description = (
        "Works out a model's pools and speeds on some GPUs, and replays a trace through the server's own routing and "
        "cache. It needs no GPU and no weights."
    )
    example = "trace.jsonl --model meta-llama/Llama-3.3-70B-Instruct --gpu 8xH100 --hicache-size 0,256GB --timed"
    parser = command_parser("plan", "[TRACE] [options]", description, example)
    add = parser.add_argument
    text = "a Mooncake-format trace, or one from serve's --record-trace, plain or gzipped; - is standard input"
    add("trace", nargs="?", metavar="TRACE", help=text)
    text = f"tokens for each of the trace's hash ids (default: what it says, or {MOONCAKE_BLOCK_SIZE})"
    add("--block-size", type=whole_number, metavar="N", help=text)
    add("--page-size", type=whole_number, metavar="N", help="tokens in a page (default: the block size, or serve's)")
    text = f"as for serve, for a model with windows or a state (default: {CacheConfig().checkpoint_interval})"
    add("--checkpoint-interval", type=whole_number, metavar="N", help=text)
    add("--model", help="a hub name or a folder, of which only config.json is needed")
    text = "as for serve; a quantised checkpoint's scheme is read from its config"
    add("--quantization", "-q", choices=get_args(Quantization), metavar="SCHEME", help=text)
    add("--kv-cache-dtype", choices=["auto", "fp8", "fp8_e4m3"], help="of that model's KV")
    add("--chart", type=chart_path, metavar="FILE", help="draw the results in a .png, .svg or .pdf file")
    _add_hardware(parser)
    _add_sweeps(parser)
    _add_timing(parser)
    return parser


def _add_hardware(parser: Parser) -> None:
    add = parser.add_argument_group("hardware", "With --gpu, the pools default to those that serve makes.").add_argument
    add("--gpu", type=_cards, metavar="[Nx]CARD", help=f"one of {_CARDS}; 8xH100 tries each way to split eight")
    add("--dtype", choices=["auto", "bfloat16", "float16"], help="of the weights, as for serve")
    text = f"as for serve (default: {ReplicaConfig(model='').mem_fraction_static})"
    add("--mem-fraction-static", type=_fraction, metavar="SHARE", help=text)
    add("--host-memory", type=_bytes, metavar="SIZE", help="of a machine, which limits host pools (default: enough)")
    text = f"the length at which speeds are given, with no trace (default: {DEFAULT_PROMPT_TOKENS})"
    add("--prompt-tokens", type=whole_number, metavar="N", help=text)


def _add_sweeps(parser: Parser) -> None:
    group = parser.add_argument_group("configurations", "Each takes a comma list, and every combination is tried.")

    def add(flags: str, read: Callable[[str], object], metavar: str, text: str) -> None:
        group.add_argument(*flags.split(), type=listed(read), metavar=metavar, help=text)

    tp_size, replicas = (partial(whole_number, most=most) for most in (_MAX_TP_SIZE, MAX_REPLICAS))
    add("--tp-size --tensor-parallel-size --tp", tp_size, "N", "GPUs in a replica (default: 1)")
    add("--replicas --dp-size", replicas, "N", "behind one router (default: 1)")
    add("--device-tokens", _tokens, "N", "in each replica's device pool, like 400k or 1.5M (default without --gpu: 1M)")
    add("--host-tokens", _tokens, "N", "in each replica's host pool (default without --gpu: 0)")
    add("--store-tokens", _tokens, "N", "in the store that all replicas share (default: 0)")
    add("--device-size", _bytes, "SIZE", "the device pool in bytes, over a replica's GPUs, like 100GB or 80GiB")
    add("--hicache-size --host-size", _bytes, "SIZE", "the host pool in bytes")
    add("--store-size", _bytes, "SIZE", "the store in bytes")
    for flag, (names, default) in POLICIES.items():
        add(as_flag(flag), partial(_choice, names), "NAME", f"{', '.join(names)} (default: {default})")


def _add_timing(parser: Parser) -> None:
    about = "Speeds are what one replica achieves. With no --model or --calibrate, the model is Llama 3.1 8B."
    add = parser.add_argument_group("first-token times", about).add_argument
    add("--timed", action="store_true", help="follow the trace's clock, in place of one request at a time")
    add("--rate", type=positive_number, metavar="TIMES", help="run that clock this many times as fast")
    add("--calibrate", metavar="URL", help="measure the costs on this idle server")
    add("--admin-api-key", metavar="KEY", help="of that server; also SPILLOVER_ADMIN_API_KEY")
    add("--tflops", type=positive_number, help=f"of arithmetic, without --gpu (default: {DEFAULT_TFLOPS})")
    for flag, text, default in (
        ("--memory-speed", "read from device memory, without --gpu (default", DEFAULT_MEMORY_BYTES_PER_S),
        ("--host-speed", "between host and device (default without --gpu", Costs.host_bytes_per_s),
        ("--store-speed", "between store and host (default", Costs.store_bytes_per_s),
    ):
        add(flag, type=_speed, metavar="SIZE", help=f"a second, {text}: {default / 1e9:g}GB)")
    for flag, most in ("--chunked-prefill-size", Costs.step_tokens), ("--max-running-requests", Costs.running_requests):
        add(flag, type=whole_number, metavar="N", help=f"as for serve (default: {most})")


def _choice(names: Sequence[str], text: str) -> str:
    if text not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
    return text


def _cards(text: str) -> Cards:
    number, name = re.findall(r"(?is)^(?:(\d+) ?[x*] ?)?(.*)", text.strip())[0]
    for gpu in GPUS:
        if gpu.name == name.upper():
            return Cards(gpu, whole_number(number, MAX_REPLICAS) if number else None)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not one of {_CARDS}, alone or with a number like 8xH100; "
        "for another card, give --device-size, --tflops and --memory-speed in place of --gpu"
    )


def _fraction(text: str) -> float:
    if (share := positive_number(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is more than 1")
    return share


def _tokens(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15})|(\d{1,6}(?:\.\d{1,9})?) ?([kmgt])", text.lower())
    if match is None:
        advice = "write it like 4096, 400k or 1.5M"
        if text.lower().endswith("b"):
            advice = f"for bytes, use {', '.join(map(as_flag, SIZES.values()))}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens; {advice}")
    return int(match[1] or Decimal(match[2]) * 1000 ** ("kmgt".index(match[3]) + 1))


def _bytes(text: str) -> int:
    """As for serve's --hicache-size, a bare number is GB."""
    with suppress(ConfigError):
        return parse_size(text, "", bare_unit_bytes=10**9)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it like 200GB or 1.5TiB")


def _speed(text: str) -> int:
    """Parses a speed into bytes a second."""
    if re.search(r"[KMGT]b", text):
        raise argparse.ArgumentTypeError(f"{text!r} looks like bits; give bytes, like 25GB")
    with suppress(argparse.ArgumentTypeError):
        if bytes_per_s := _bytes(text.removesuffix("/s")):
            return bytes_per_s
    raise argparse.ArgumentTypeError(f"{text!r} is not a speed; write it like 25GB or 800MiB/s")
