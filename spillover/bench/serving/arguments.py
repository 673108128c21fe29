"""The flags of `spillover bench serving`. A flag that would have no effect is refused."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from difflib import get_close_matches
from functools import partial
from typing import Any

from msgspec import DecodeError, json

from spillover.bench.serving.protocols import BACKENDS
from spillover.bench.serving.traffic.datasets import read_text
from spillover.bench.serving.traffic.workloads import WORKLOADS
from spillover.client import Json
from spillover.errors import ConfigError
from spillover.options.flag_types import chart_path, listed, output_path, positive_number, whole_number
from spillover.options.flags import Parser, as_flag, command_parser

MAX_RUNS = 100

_from_zero = partial(whole_number, least=0)


def _number_from_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0+(\.0*)?", text) else positive_number(text)


def _ratio(text: str) -> float:
    if (ratio := _number_from_zero(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to 1")
    return ratio


def _number_or_inf(text: str) -> float:
    return math.inf if text.lower() == "inf" else positive_number(text)


def _path(text: str) -> str:
    if not text:  # as from a shell variable that is not set
        raise argparse.ArgumentTypeError("it is empty")
    return os.path.expanduser(text)


# A flag for each field of a workload: its parser, its help text and its aliases.
_WORKLOAD_FLAGS: dict[str, tuple[Callable[[str], Any], str, list[str]]] = {
    "dataset_path": (_path, "conversations, documents or a trace", []),
    "num_prompts": (whole_number, "requests in a run", []),
    "output_len": (whole_number, "of an answer", ["--random-output-len", "--sharegpt-output-len", "--gsp-output-len"]),
    "random_input_len": (whole_number, "of a prompt", ["--input-len"]),
    "random_range_ratio": (_ratio, "lengths are uniform from this share of them up to all, as in SGLang", []),
    "random_prefix_len": (_from_zero, "of a prefix that all prompts share", []),
    "gsp_num_groups": (whole_number, "different prefixes", []),
    "gsp_prompts_per_group": (whole_number, "requests for each", []),
    "system_prompt_len": (_from_zero, "of a shared prefix", ["--gsp-system-prompt-len"]),
    "question_len": (whole_number, "of a made-up question", ["--gsp-question-len"]),
    "num_conversations": (whole_number, "in a run", []),
    "num_documents": (whole_number, "in a run", []),
    "document_len": (whole_number, "of a document; a file's is cut to this", []),
    "num_turns": (whole_number, "questions in a conversation, or about a document", []),
    "think_time": (_number_from_zero, "mean seconds between an answer and the next question", []),
    "mooncake_block_size": (whole_number, "tokens for each hash id, if not 512 or the trace's", ["--block-size"]),
    "mooncake_length_scale": (positive_number, "multiplies prompts, blocks and outputs", []),
    "mooncake_slowdown_factor": (positive_number, "multiplies the time between arrivals", []),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses and checks the flags. Except under `--compare`, it also builds `arguments.workload`."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(_for_unknown(unknown[0], [as_flag(name) for name in vars(arguments)]))
    given = [name for name, value in vars(arguments).items() if value != parser.get_default(name)]
    if arguments.compare:
        for name in sorted(set(given) - {"compare", "chart"}):
            parser.error(f"--compare runs nothing, so it takes no {as_flag(name)}")
        return arguments
    name = arguments.dataset_name
    settings = {each: getattr(arguments, each) for each in _WORKLOAD_FLAGS if each in given}
    own = {each.name: each.default for each in fields(WORKLOADS[name])}
    for each in sorted(settings.keys() - own.keys()):
        parser.error(f"{as_flag(each)} is not for --dataset-name {name}, which takes {', '.join(map(as_flag, own))}")
    if own.get("dataset_path") is MISSING and not arguments.dataset_path:
        parser.error(f"--dataset-name {name} needs --dataset-path")
    arguments.workload = WORKLOADS[name](**settings)
    arguments.backend = arguments.backend or ("spillover-chat" if name == "multi-turn" else "spillover")
    arguments.goodput = dict(each for targets in arguments.goodput or [] for each in targets)
    arguments.extra_request_body = _extra_body(arguments.extra_request_body)
    for is_wrong, message in _mistakes(arguments, given):
        if is_wrong:
            parser.error(message)
    return arguments


def _for_unknown(argument: str, flags: list[str]) -> str:
    """The error for an unknown argument. It never repeats a value, which might be an API key."""
    if not (flag := argument.partition("=")[0]).startswith("-"):
        return "a value has no flag"
    nearest = ["--base-url"] if flag in ("--host", "--port", "--url") else get_close_matches(flag, flags, 1, 0.8)
    return f"unknown flag {flag}" + "".join(f" (did you mean {each}?)" for each in nearest)


def _mistakes(arguments: argparse.Namespace, given: list[str]) -> list[tuple[object, str]]:
    rates, backend = arguments.request_rate, arguments.backend
    is_chat_file = arguments.dataset_name == "multi-turn" and arguments.dataset_path
    return [
        (len(rates) * len(arguments.max_concurrency) > MAX_RUNS, f"the lists make over {MAX_RUNS} runs"),
        ("burstiness" in given and set(rates) <= {None, math.inf}, "--burstiness needs a finite --request-rate"),
        ({"request_rate", "mooncake_slowdown_factor"} <= set(given), "--request-rate replaces the trace's clock"),
        (is_chat_file and "question_len" in given, "--question-len is for made-up questions, not a file's"),
        (arguments.disable_stream and arguments.goodput.keys() - {"e2el"}, "without a stream, --goodput takes e2el"),
        (arguments.flush_cache and not BACKENDS[backend].flush_route, f"{backend} has no route for --flush-cache"),
        ("admin_api_key" in given and not arguments.flush_cache, "--admin-api-key needs --flush-cache"),
        (arguments.output_details and not (arguments.output_file or arguments.json), "--output-details needs a file"),
        ("stream" in arguments.extra_request_body, "--disable-stream sets stream, not --extra-request-body"),
    ]


def _parser() -> Parser:
    description = "Puts a load on a running server, and reports throughput, latency and cache hits."
    example = "--dataset-name multi-turn --max-concurrency 1,4,16 --chart sweep.png"
    parser = command_parser("bench serving", "[options]", description, example)
    for add_group in _add_server, _add_workload, _add_load, _add_output:
        add_group(parser)
    return parser


def _add_server(parser: Parser) -> None:
    add = parser.add_argument_group("server").add_argument
    text = f"{', '.join(BACKENDS)} (default: spillover, or for multi-turn spillover-chat)"
    add("--backend", choices=BACKENDS, metavar="NAME", help=text)
    add("--base-url", metavar="URL", help="default: the backend's usual port on this machine")
    add("--endpoint", type=_route, metavar="ROUTE", help="in place of the backend's")
    add("--model", type=_text, help="default: the first in /v1/models, or for trt, ensemble")
    add("--tokenizer", metavar="FOLDER", help="or a hub name (default: the model's)")
    add("--context-length", type=partial(whole_number, most=1 << 24), metavar="N", help="default: the server's")
    add("--api-key", metavar="KEY", help="also SPILLOVER_API_KEY")
    add("--flush-cache", action="store_true", help="empty the device and host pools before each run")
    add("--admin-api-key", metavar="KEY", help="for that; also SPILLOVER_ADMIN_API_KEY")


def _add_workload(parser: Parser) -> None:
    add = parser.add_argument_group("workload", "Lengths are in tokens. Brackets give who takes a flag.").add_argument
    add("--dataset-name", choices=WORKLOADS, default="random", metavar="NAME", help=", ".join(WORKLOADS))
    for name, (read, text, aliases) in _WORKLOAD_FLAGS.items():
        takers = [
            workload if each.default in (None, MISSING) else f"{workload}: {each.default}"
            for workload, kind in WORKLOADS.items()
            for each in fields(kind)
            if each.name == name
        ]
        metavar = "PATH" if name == "dataset_path" else "N"
        add(as_flag(name), *aliases, type=read, metavar=metavar, help=f"{text} [{', '.join(takers)}]")
    seed = partial(_from_zero, most=10**9 - 1)
    add("--seed", type=seed, default=0, metavar="N", help="of text, lengths and arrivals (default: 0)")


def _add_load(parser: Parser) -> None:
    group = parser.add_argument_group("load", "Comma lists sweep: every combination is a run.")
    add, eos = group.add_argument, group.add_mutually_exclusive_group().add_argument
    rates, limits = listed(_number_or_inf), listed(whole_number)
    add("--request-rate", type=rates, default=[None], metavar="N,...", help="a second (default: inf, or the trace's)")
    add("--max-concurrency", type=limits, default=[None], metavar="N,...", help="requests at a time (default: all)")
    add("--burstiness", type=_number_or_inf, default=1.0, metavar="N", help="1 is Poisson, less is burstier, inf even")
    add("--warmup-requests", type=_from_zero, default=1, metavar="N", help="short ones, not counted (default: 1)")
    add("--disable-stream", action="store_true", help="ask for whole replies")
    eos("--disable-ignore-eos", action="store_true", help="let the model end its answers")
    eos("--ignore-eos", action="store_true", help="answers have their full length (the default)")
    add("--extra-request-body", "--extra-body", metavar="JSON", help="or @FILE; merged into each request")
    add("--request-timeout", type=positive_number, default=3600.0, metavar="SECONDS", help="default: 3600")


def _add_output(parser: Parser) -> None:
    add = parser.add_argument_group("output").add_argument
    example = "like ttft:500 tpot:50 e2el:9000"
    add("--goodput", type=_targets, nargs="+", action="extend", metavar="NAME:MS", help=example)
    add("--label", "--tag", type=_text, help="names the runs in records and charts (default: the backend)")
    add("--output-file", type=output_path, metavar="FILE", help="append a JSON line a run")
    add("--output-details", action="store_true", help="with each request's figures")
    add("--chart", type=chart_path, metavar="FILE", help="a .png, .svg or .pdf of these runs, or of all in the file")
    add("--compare", nargs="+", type=os.path.expanduser, metavar="FILE", help="run nothing; compare the runs in these")
    add("--disable-progress", "--disable-tqdm", action="store_true", help="show no progress bar")


def _targets(text: str) -> list[tuple[str, float]]:
    pairs = [each.partition(":") for each in text.lower().replace(",", " ").split()]
    if not pairs or any(name not in ("ttft", "tpot", "e2el") for name, _, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not ttft, tpot or e2el with milliseconds, like ttft:500")
    return [(name, positive_number(most.removesuffix("ms"))) for name, _, most in pairs]


def _extra_body(text: str | None) -> Json:
    if text is None:
        return {}
    content = read_text(os.path.expanduser(text[1:])) if text.startswith("@") else text
    try:
        return json.decode(content.encode(errors="replace"), type=Json)
    except (DecodeError, RecursionError) as error:
        raise ConfigError(f'--extra-request-body should be a JSON object, like {{"top_k": 1}}: {error}') from None


def _route(text: str) -> str:
    if not re.fullmatch(r"/[\w./:%~-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError("should be a path with no query, like /v1/completions")
    return text


def _text(text: str) -> str:
    if not text.isprintable() or not 0 < len(text) <= 1024:
        raise argparse.ArgumentTypeError("should be one line of text, of at most 1,024 characters")
    return text
