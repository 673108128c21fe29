"""Draws hit rate, and first-token time if there is one, against capacity."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from spillover.errors import SpilloverError
from spillover.plan.report import Result, format_seconds, format_tokens

_SIZES = ("store_tokens", "host_tokens", "device_tokens", "replicas")
_MARKERS = "osD^v"


def save_chart(results: Sequence[Result], path: Path) -> None:
    try:
        draw(results).savefig(path, dpi=130)
    except OSError as error:
        raise SpilloverError(f"cannot write the chart {path}: {error.strerror}") from None


def draw(results: Sequence[Result]) -> Figure:
    is_timed = any(result.first_token_s for result in results)
    figure = Figure(figsize=(11.5 if is_timed else 7, 4.8), layout="constrained")
    panels: list[Axes] = [figure.add_subplot(1, 1 + is_timed, number + 1) for number in range(1 + is_timed)]
    hits = panels[0]
    for number, (label, series) in enumerate(_series(results).items()):
        color, marker = f"C{number % 10}", _MARKERS[number % len(_MARKERS)]
        hits.plot(_capacities(series), [each.hit_rate for each in series], color=color, marker=marker, label=label)
        timed = [(each.deployment.capacity_tokens, times) for each in series if (times := each.first_token_s)]
        for name, dashes, width in [("median", "-", 1.5), ("p90", ":", 1.0)] if timed else []:
            capacities, seconds = [capacity for capacity, _ in timed], [times[name] for _, times in timed]
            panels[1].plot(capacities, seconds, dashes, color=color, marker=marker, linewidth=width, ms=4 * width)

    ordered = sorted(results, key=lambda result: result.deployment.capacity_tokens)
    best = [each.clairvoyant_hit_rate for each in ordered]
    hits.plot(_capacities(ordered), best, "--", color="0.45", marker=".", label="clairvoyant", zorder=1.5)
    hits.axhline(results[0].unbounded_hit_rate, color="0.1", linewidth=0.8, label="unbounded", zorder=1)
    hits.set_title("Prompt tokens hit", loc="left")
    hits.set_ylim(0, max(0.01, 1.08 * max(results[0].unbounded_hit_rate, *(each.hit_rate for each in results))))
    hits.yaxis.set_major_formatter(PercentFormatter(1.0))
    if is_timed:
        _style_time_axis(panels[1])
    for panel in panels:
        _style_capacity_axis(panel)
    figure.legend(loc="outside lower center", ncols=4 if is_timed else 2, frameon=False)
    return figure


def _series(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Groups results into lines. Each runs along the size with the most values, and is named by what else varies."""
    num_values = {key: len({result.settings[key] for result in results}) for key in results[0].settings}
    along = max(_SIZES, key=num_values.__getitem__)
    varied = [key for key, number in num_values.items() if number > 1 and key != along] or ["radix_eviction_policy"]
    series: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.settings[along]):
        series.setdefault(", ".join(_name(key, result.settings[key]) for key in varied), []).append(result)
    return series


def _name(key: str, value: int | str) -> str:
    if isinstance(value, str):
        return value
    if key == "replicas":
        return f"{value} replica{'s' * (value > 1)}"
    return f"{key.removesuffix('_tokens')} {format_tokens(value)}"


def _capacities(results: Sequence[Result]) -> list[int]:
    return [result.deployment.capacity_tokens for result in results]


def _style_time_axis(panel: Axes) -> None:
    panel.set_title("First token, simulated: median, and p90 dotted", loc="left")
    least, most = panel.dataLim.intervaly
    if most > 30 * least > 0:  # An overloaded configuration would flatten all the others.
        panel.set_yscale("log")
    else:
        panel.set_ylim(0, 1.08 * most)
    panel.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds) if seconds else "0"))


def _style_capacity_axis(panel: Axes) -> None:
    least, most = panel.dataLim.intervalx
    margin = max(1.15, (3 * least / most) ** 0.5)  # so that there are always ticks
    panel.set_xscale("log")
    panel.set_xlim(least / margin, most * margin)
    panel.set_xlabel("Capacity in tokens, over all tiers and replicas")
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 1000 * least else (1,)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda num_tokens, _: format_tokens(num_tokens)))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.grid(color="0.92")
    for side in "top", "right":
        panel.spines[side].set_visible(False)
