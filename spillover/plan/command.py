"""`spillover plan`: works out each configuration that the flags ask for, replays the trace in it, and reports."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, partial

from spillover.hicache.config import CacheConfig
from spillover.plan import flags, timed, untimed
from spillover.plan.assumptions import assumptions
from spillover.plan.limits import clairvoyant_hit_rate
from spillover.plan.miniature import check_size
from spillover.plan.progress import Progress
from spillover.plan.report import describe
from spillover.plan.results import Result, of_configuration, of_replay
from spillover.plan.sweep import Configuration, configurations
from spillover.plan.trace import Trace, read_trace


def main(argv: Sequence[str]) -> int:
    arguments = flags.parse(argv)
    results = []
    with closing(Progress()) as progress:
        trace, length = None, arguments.prompt_tokens or flags.DEFAULT_PROMPT_TOKENS
        if arguments.trace:
            progress.start("reading the trace")
            trace = read_trace(arguments.trace, arguments.block_size, progress.advance).at_rate(arguments.rate or 1)
            length = trace.prompt_tokens // len(trace.requests)
        progress.start("timing the server" if arguments.calibrate else "working out the pools")
        page_size = arguments.page_size or (trace.block_size if trace else CacheConfig().page_size)
        sweep = configurations(arguments, page_size, trace.typical_length if trace else length)
        assumed = list(assumptions(arguments, sweep, trace))
        replays = _replays(trace, sweep, arguments.timed, progress) if trace else ({} for _ in sweep)
        for configuration, replay in zip(sweep, replays, strict=True):
            result = of_configuration(configuration, length, bool(arguments.model or arguments.calibrate)) | replay
            results.append(result)
            if arguments.json:
                progress.close()
                print(json.dumps(result | {"assumed": assumed}), flush=True)
    if not arguments.json:
        print("\n".join(describe(trace, results, assumed)), flush=True)
    if arguments.chart:
        from spillover.charts import save_chart
        from spillover.plan import chart

        save_chart(partial(chart.draw, results), arguments.chart)
    return 0


def _replays(trace: Trace, sweep: list[Configuration], is_timed: bool, progress: Progress) -> Iterator[Result]:
    for each in sweep:
        check_size(trace, each.deployment, each.costs.layout)
    limit = cache(partial(clairvoyant_hit_rate, trace, page_size=sweep[0].deployment.page_size))
    for number, each in enumerate(sweep, 1):
        progress.start(f"replaying configuration {number} of {len(sweep)}", len(trace.requests))
        if is_timed:
            outcome = timed.replay(trace, each.deployment, each.costs, on_progress=progress.advance)
        else:
            outcome = untimed.replay(
                trace, each.deployment, each.costs.kv_bytes, on_progress=progress.advance, layout=each.costs.layout
            )
        progress.start(f"finding the limits of configuration {number} of {len(sweep)}")
        yield of_replay(trace, outcome, each.costs if is_timed else None) | {
            "clairvoyant_hit_rate": limit(each.deployment.capacity_tokens),
            "unbounded_hit_rate": limit(math.inf),
        }
