"""What the charts of `plan` and `bench serving` share. Import it late, since matplotlib is slow to load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from spillover.errors import SpilloverError
from spillover.units import format_seconds


def save_chart(draw: Callable[[], Figure], path: Path) -> None:
    try:
        with rc_context({"text.parse_math": False}):  # A label's dollar signs are text.
            draw().savefig(path, dpi=130)
    except OSError as error:
        raise SpilloverError(f"cannot write the chart {path}: {error.strerror}") from None


def line_style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": "osD^v"[number % 5]}


def style_panel(panel: Axes, title: str, grid_axis: Literal["x", "y", "both"]) -> None:
    panel.set_title(title, loc="left", fontsize=10)
    panel.grid(axis=grid_axis, color="0.92")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)


def fit_y_axis(panel: Axes, is_time: bool) -> None:
    least, most = panel.dataLim.intervaly
    if is_time and most > 100 * least > 0:  # One overloaded point would flatten all the others.
        panel.set_yscale("log")
        panel.yaxis.set_minor_locator(NullLocator())
    else:
        panel.set_ylim(0, 1.08 * most if most > 0 else 1)
    if is_time:
        panel.yaxis.set_major_formatter(format_time_tick)


def format_time_tick(seconds: float, _position: float) -> str:
    return format_seconds(seconds) if seconds else "0"
