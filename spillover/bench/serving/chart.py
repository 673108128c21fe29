"""Draws runs side by side: a row of panels for each workload, with bars by label, or lines if the load was swept.

Runs that agree in label, model and load are repeats, and their median is drawn.
"""

import textwrap
from collections.abc import Callable, Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from spillover.bench.serving.records import Figures, Record
from spillover.bench.serving.report import TIER_NAMES, arrivals_name, by_workload, limit_name, rate_name
from spillover.charts import fit_y_axis, format_time_tick, line_style, style_panel
from spillover.errors import ConfigError
from spillover.terminal import printable
from spillover.units import format_seconds

MAX_WORKLOADS = 12
MAX_LABELS = 40  # for one workload

_TIER_COLORS = {"device": "#0d9488", "host": "#4f6bed", "storage": "#e08a1e", "cached": "0.55"}  # the status page's
_BAR_COLOR = "#64748b"
_LATENCIES = {"ttft": "First token", "tpot": "Per output token", "e2el": "End to end"}
_SWEEPS = {"request_rate": "Requests/s offered", "max_concurrency": "Concurrency limit"}

Read = Callable[[Figures], float | None]


def draw(records: Sequence[Record]) -> Figure:
    groups = by_workload(records)
    sweeps = [_swept(group) for group in groups.values()]
    rows = [_series(group, sweep) for group, sweep in zip(groups.values(), sweeps, strict=True)]
    if len(rows) > MAX_WORKLOADS or max(map(len, rows)) > MAX_LABELS:
        raise ConfigError(f"a chart holds {MAX_WORKLOADS} workloads of {MAX_LABELS} labels each; give it fewer runs")
    heights = [3.6 + len(row) / 16 if sweep else 1.6 + 0.36 * len(row) for row, sweep in zip(rows, sweeps, strict=True)]
    figure = Figure(figsize=(13, sum(heights)), layout=ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.09))
    grid = figure.add_gridspec(len(rows), 1, height_ratios=heights)
    for number, (name, series, sweep) in enumerate(zip(groups, rows, sweeps, strict=True)):
        row = figure.add_subfigure(grid[number])
        title = "; ".join([name, *_shared_load(groups[name], sweep)])
        row.suptitle(textwrap.fill(title, 150, max_lines=2), x=0.005, ha="left", fontsize=10, fontweight="bold")
        is_streamed = any(record.figures.total_latency("tpot") for record in groups[name])
        latencies = ["ttft", "tpot"] if is_streamed else ["e2el"]
        if sweep:
            _draw_lines(row, series, latencies, sweep)
        else:
            _draw_bars(row, series, latencies)
    return figure


def _swept(records: Sequence[Record]) -> str | None:
    """The load setting to put on the x axis: one that every run has, and that varies within some label. Or None."""
    for name in _SWEEPS:
        points = {(record.label, getattr(record, name)) for record in records}
        if all(value for _, value in points) and len(points) > len({label for label, _ in points}):
            return name
    return None


def _load(record: Record, sweep: str | None) -> list[str]:
    names = {
        "request_rate": rate_name(record),
        "arrivals": arrivals_name(record),
        "max_concurrency": limit_name(record),
        "stream": "streamed" if record.stream else "not streamed",
        "ignore_eos": "" if record.ignore_eos else "ending at EOS",
    }
    return [text for name, text in names.items() if text and name != sweep]


def _shared_load(records: Sequence[Record], sweep: str | None) -> list[str]:
    return [text for text in _load(records[0], sweep) if all(text in _load(each, sweep) for each in records)]


def _series(records: Sequence[Record], sweep: str | None) -> dict[str, list[Record]]:
    """Groups runs into series, each named by its label, its model and load where those differ, and any failures."""
    shared, series = _shared_load(records, sweep), dict[str, list[Record]]()
    for record in records:
        has_other_model = any(each.label == record.label and each.model != record.model for each in records)
        own_load = [text for text in _load(record, sweep) if text not in shared]
        name = ", ".join([record.label, *[record.model] * has_other_model, *own_load])
        series.setdefault(name, []).append(record)
    failed = {name: sum(record.figures.failed for record in runs) for name, runs in series.items()}
    return {printable(name) + f" ({failed[name]:,} failed)" * bool(failed[name]): runs for name, runs in series.items()}


def _median(runs: Sequence[Record], read: Read) -> float:
    """A figure's median over repeated runs. If no run has the figure it is NaN, which matplotlib does not draw."""
    return median([value for run in runs if (value := read(run.figures)) is not None] or [float("nan")])


def _seconds(name: str, statistic: str) -> Read:
    return lambda figures: getattr(stats, statistic) / 1000 if (stats := figures.total_latency(name)) else None


def _hits(*tiers: str) -> Read:
    return lambda figures: sum(rates.get(tier, 0) for tier in tiers) if (rates := figures.hit_rates) else None


def _rates(series: dict[str, list[Record]]) -> dict[str, Read]:
    rates: dict[str, Read] = {"Output tokens/s": lambda figures: figures.output_throughput}
    if any(run.figures.request_goodput is not None for runs in series.values() for run in runs):
        rates["Goodput, requests/s"] = lambda figures: figures.request_goodput
    return rates


def _draw_bars(row: SubFigure, series: dict[str, list[Record]], latencies: list[str]) -> None:
    def medians(read: Read) -> list[float]:
        return [_median(runs, read) for runs in series.values()]

    def bars(panel: Axes, title: str, values: list[float], ends: list[float], texts: list[str]) -> None:
        panel.barh(places, values, 0.62, color=_BAR_COLOR)
        for place, end, text in zip(places, ends, texts, strict=True):
            if end >= 0:
                panel.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center", fontsize=9)
        panel.set_xlim(0, max((end for end in ends if end > 0), default=1) * (1 + max(map(len, texts)) / 20))
        panel.xaxis.set_major_locator(MaxNLocator(3))
        style_panel(panel, title, "x")

    rates, places = _rates(series), range(len(series))
    panels = list(row.subplots(1, len(rates) + len(latencies) + 1, sharey=True))
    panels[0].set_yticks(places, [textwrap.fill(name, 32, max_lines=2) for name in series])
    panels[0].set_ylim(len(series) - 0.5, -0.5)
    for panel, (title, read) in zip(panels, rates.items(), strict=False):
        values = medians(read)
        bars(panel, title, values, values, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values])
    for panel, name in zip(panels[len(rates) :], latencies, strict=False):
        middles, tails = medians(_seconds(name, "p50")), medians(_seconds(name, "p99"))
        texts = [f"{format_seconds(p50)} / {format_seconds(p99)}" for p50, p99 in zip(middles, tails, strict=True)]
        bars(panel, f"{_LATENCIES[name]}, p50 / p99", middles, tails, texts)
        panel.barh(places, tails, 0.62, color=_BAR_COLOR, alpha=0.25)
        panel.xaxis.set_major_formatter(format_time_tick)
    hits, ends = panels[-1], [0.0] * len(series)
    for tier, color in _TIER_COLORS.items():
        if any(shares := [share if share > 0 else 0.0 for share in medians(_hits(tier))]):
            hits.barh(places, shares, 0.62, left=ends, color=color, label=TIER_NAMES[tier])
            ends = [end + share for end, share in zip(ends, shares, strict=True)]
    for place, end, total in zip(places, ends, medians(_hits(*_TIER_COLORS)), strict=True):
        text = f"{total:.0%}" if total >= 0 else "not reported"
        hits.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center", fontsize=9)
    hits.set_xlim(0, 1.15)
    hits.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    style_panel(hits, "Input tokens hit", "x")
    if any(ends):
        row.legend(loc="outside lower right", ncols=4, frameon=False, handlelength=1, borderpad=0)


def _draw_lines(row: SubFigure, series: dict[str, list[Record]], latencies: list[str], sweep: str) -> None:
    reads = {title: [read] for title, read in _rates(series).items()}
    times = {f"{_LATENCIES[n]}, p99 dotted": [_seconds(n, "p50"), _seconds(n, "p99")] for n in latencies}
    reads |= times | {"Input tokens hit": [_hits(*_TIER_COLORS)]}
    panels = list(row.subplots(1, len(reads), sharex=True))
    loads = sorted({getattr(run, sweep) for runs in series.values() for run in runs})
    for panel, title in zip(panels, reads, strict=True):
        for number, runs in enumerate(series.values()):
            own = sorted({getattr(run, sweep) for run in runs})
            for read, dashes, size in zip(reads[title], ("-", ":"), (5, 3), strict=False):
                values = [_median([run for run in runs if getattr(run, sweep) == load], read) for load in own]
                panel.plot(own, values, dashes, ms=size, clip_on=False, **line_style(number))
        fit_y_axis(panel, is_time=title in times)
        panel.set_xscale("log" if loads[-1] >= 8 * loads[0] else "linear")
        ticks = loads[:: -(-len(loads) // 7)]
        panel.set_xticks(ticks, [f"{load:g}" for load in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xlabel(_SWEEPS[sweep])
        style_panel(panel, title, "y")
    panels[-1].set_ylim(0, 1)
    panels[-1].yaxis.set_major_formatter(PercentFormatter(1.0))
    names = [textwrap.fill(name, 40, max_lines=2) for name in series]
    row.legend(panels[0].lines, names, loc="outside lower center", ncols=4, frameon=False)
