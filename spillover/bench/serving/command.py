"""Makes one run for each load in the sweep. Each is printed and saved as it ends, so Ctrl-C loses only the last."""

import argparse
import gc
import io
import math
import os
import re
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from msgspec import json
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from spillover import __version__
from spillover.bench.serving import report
from spillover.bench.serving.arguments import parse
from spillover.bench.serving.figures import caveats, measure, summarise
from spillover.bench.serving.load import play
from spillover.bench.serving.protocols import BenchPrompt
from spillover.bench.serving.records import Record, append_record, check_appendable, read_records
from spillover.bench.serving.sender import RequestResult, Sender
from spillover.bench.serving.target import Target, find_target
from spillover.bench.serving.traffic.arrivals import draw_schedule
from spillover.bench.serving.traffic.tokenizer import BenchTokenizer, load_tokenizer
from spillover.bench.serving.traffic.workloads import Source
from spillover.errors import SpilloverError

_WARMUP_INPUT_LEN = 16
_WARMUP_OUTPUT_LEN = 4
_SECRET_NAME = re.compile(r"key|secret|passw|auth|credential|salt|(^|[_-])token$", re.IGNORECASE)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label or a server's error may be outside the locale's alphabet.
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments.compare:
        records = [record for path in arguments.compare for record in read_records(path)]
        print("\n".join(report.compare(records)), flush=True)
        if arguments.chart:
            _chart(records, arguments.chart)
        return 0
    file, records = arguments.output_file, []
    if file:
        check_appendable(file)
    try:
        for record in _sweep(arguments):
            records.append(record)
            try:
                if file:
                    append_record(record, file)
            finally:
                text = json.encode(record).decode() if arguments.json else "\n".join([*report.describe(record), ""])
                print(text, flush=True)
    finally:
        if len(records) > 1 and not arguments.json:
            print("\n".join(report.compare(records)), flush=True)
        if records and arguments.chart:
            _chart(read_records(str(file)) if file and file.is_file() else records, arguments.chart)
    return int(any(record.figures.failed for record in records))


def _chart(records: list[Record], path: Path) -> None:
    from spillover.bench.serving.chart import draw
    from spillover.charts import save_chart

    save_chart(lambda: draw(records), path)


def _sweep(arguments: argparse.Namespace) -> Iterator[Record]:
    target = find_target(arguments)
    tokenizer = load_tokenizer(target.tokenizers)
    with suppress(ValueError, OSError):  # Each request in flight has a socket.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loads = list(product(arguments.max_concurrency, arguments.request_rate))
    for number, (limit, rate) in enumerate(loads):
        name = repr([arguments.dataset_name, sorted(_settings(arguments).items()), limit, rate])
        source = Source(tokenizer, arguments.seed, number, name, target.context_length)
        conversations = arguments.workload.make(source)
        schedule = draw_schedule(conversations, arguments.seed, rate, arguments.burstiness, arguments.think_time or 0.0)
        if number == 0:
            uvloop.run(_warm_up(target, tokenizer, arguments))
        if arguments.flush_cache:
            target.flush()
        num_requests = sum(len(each.turns) for each in conversations)
        with _progress(f"run {number + 1} of {len(loads)}", num_requests, arguments.disable_progress) as on_result:
            gc.freeze()  # A full garbage collection would pause the client and inflate every latency.
            try:
                run = uvloop.run(play(target, conversations, schedule, limit, on_result))
            finally:
                gc.unfreeze()
        requests = measure(run, conversations, tokenizer)
        figures = summarise(run, requests, arguments.goodput)
        finite_rate = None if rate == math.inf else rate
        drawn = {1.0: "Poisson", math.inf: "even"}.get(arguments.burstiness, f"gamma {arguments.burstiness:g}")
        yield Record(
            label=arguments.label or arguments.backend,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            version=__version__,
            backend=arguments.backend,
            url=target.url,
            model=target.model,
            dataset_name=arguments.dataset_name,
            workload=_settings(arguments),
            seed=arguments.seed,
            request_rate=finite_rate,
            max_concurrency=limit,
            arrivals=drawn if finite_rate else "trace" if run.is_timed else "all at once",
            stream=target.stream,
            ignore_eos=target.ignore_eos,
            extra_request_body=_masked(target.extra_body, target.client.key),
            goodput_ms=arguments.goodput,
            figures=figures,
            notes=[*source.notes, *caveats(run, conversations, requests, figures, target.ignore_eos)],
            requests=[each._asdict() for each in requests] if arguments.output_details else None,
        )


async def _warm_up(target: Target, tokenizer: BenchTokenizer, arguments: argparse.Namespace) -> None:
    """Sends short requests that share no text with a run. They also expose a wrong key, route or body early."""
    rng = np.random.default_rng([arguments.seed, 4])
    async with aclosing(Sender(target)) as sender:
        for _ in range(arguments.warmup_requests):
            text = tokenizer.random(rng, _WARMUP_INPUT_LEN)
            result = await sender.send(BenchPrompt("", [], text, _WARMUP_OUTPUT_LEN))
            if result.error:
                raise SpilloverError(f"a warm-up request to {target.url} failed: {result.error}")


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The workload settings that have an effect. A dataset's folder is left out, since it differs between machines."""
    settings = {name: value for name, value in asdict(arguments.workload).items() if value}
    if path := settings.get("dataset_path"):
        settings["dataset_path"] = os.fsencode(os.path.basename(os.path.abspath(path))).decode(errors="replace")
        if arguments.dataset_name == "multi-turn":
            del settings["question_len"]
    return settings


def _masked(value: Any, key: str | None) -> Any:
    if isinstance(value, dict):
        return {name: "***" if _SECRET_NAME.search(name) else _masked(item, key) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, key) for item in value]
    return value.replace(key, "***") if key and isinstance(value, str) else value


@contextmanager
def _progress(title: str, num_requests: int, is_hidden: bool) -> Iterator[Callable[[RequestResult], None]]:
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2)
    task, num_failed = bar.add_task("", total=num_requests), 0

    def on_result(result: RequestResult) -> None:
        nonlocal num_failed
        num_failed += result.error is not None
        bar.update(task, advance=1, description=f"{num_failed:,} failed" if num_failed else "")

    if is_hidden or not sys.stderr.isatty():
        yield lambda _: None
    else:
        with bar:
            yield on_result
