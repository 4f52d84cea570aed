"""Draw a panel of the timeline with matplotlib, apart from pyplot and the user's settings.

The picture has no text in it, since that would shrink with the pane. The page writes the labels around it.
"""

import io
from dataclasses import dataclass

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..common.units import SIZE_UNITS, size_exponent, size_text
from ..report import Report
from .phrases import clip
from .timeline import Panel, peak_line, whole_run

# Mid-tones on a transparent ground read on light and dark pages alike.
_INK, _RED = "#7d8590", "#e5484d"
_COLORS = ("#3b82f6", "#c77d0a", "#1f9d6b", "#a366e0", "#d6609a")
_SIZE = (6.0, 1.2)  # The figure's width and height in inches.
_LAST_TICK = 0.93  # A label that started further to the right would not fit.


@dataclass(frozen=True)
class Plot:
    png: bytes
    key: list[tuple[str, str]]  # What the lines mean, each with its colour.
    sizes: list[str]  # The labels of the evenly spaced grid lines, from the top edge to the bottom one.
    times: list[tuple[float, str]]  # The time labels, each with its place as a fraction of the width.


def draw(report: Report, panel: Panel, window: tuple[float, float] | None = None) -> Plot:
    """Draw the panel between the two times in `window`, or over the whole run."""
    start, end = window or whole_run(report)
    right = end + (end - start) * 0.015
    in_view = [[p for p in curve.points if start <= p[0].t <= end] or curve.points for curve in panel.curves]
    highest = max(value for points in in_view for _, value in points) or 1
    # A limit far above the curves would flatten them, so it is then only named.
    limit = panel.limit if panel.limit and panel.limit <= 8 * highest else None
    top = max(highest, limit or 0) * 1.03
    exponent = size_exponent(top)
    unit = 1024**exponent
    sizes = _round_values(0, top / unit, 5)
    sample, peak = max(in_view[0], key=lambda point: point[1])
    death = whole_run(report)[1]
    key = []

    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        figure = Figure(figsize=_SIZE, dpi=200, facecolor="none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(start, right), ylim=(0, sizes[-1] * unit))
        axes.set_axis_off()
        axes.hlines([value * unit for value in sizes], start, right, color=_INK, alpha=0.25, linewidth=0.6)
        for curve, color in zip(panel.curves, _COLORS, strict=False):
            times, values = [s.t for s, _ in curve.points], [value for _, value in curve.points]
            main = curve is panel.curves[0]
            axes.plot(times, values, color=color, linewidth=1.6 if main else 1.1)
            if main:
                axes.fill_between(times, values, color=color, alpha=0.14, linewidth=0)
            if len(panel.curves) > 1 or panel.title != "Host":
                key.append((f"━ {curve.label}", color))
        if limit:
            axes.axhline(limit, color=_RED, linewidth=0.9, linestyle=(0, (4, 3)))
        if panel.limit:
            key.append((f"{panel.limit_label} {size_text(panel.limit)}", _RED if limit else _INK))
        if report.outcome != "finished" and death <= right:
            axes.axvline(death, color=_RED, linewidth=1.4)
            key.append((f"┃ {clip(report.signal or report.outcome, 20)}", _RED))
        axes.plot([sample.t], [peak], "o", color=_COLORS[0], markersize=5)
        line = peak_line(report, sample)
        key.append((clip(f"● peak {size_text(peak)}" + (line and f" · {line}"), 80), _COLORS[0]))
        image = io.BytesIO()
        FigureCanvasAgg(figure).print_png(image)
    labels = [f"{value:g} {SIZE_UNITS[exponent]}" for value in reversed(sizes)]
    return Plot(image.getvalue(), key, labels, _time_labels(start, right))


def _time_labels(start: float, end: float) -> list[tuple[float, str]]:
    unit, name = (3600, "h") if end - start > 7200 else (60, "min") if end - start > 180 else (1, "s")
    ticks = _round_values(start / unit, end / unit, 5)
    placed = (((tick * unit - start) / (end - start), f"{tick:g} {name}") for tick in ticks)
    return [(place, label) for place, label in placed if 0 <= place <= _LAST_TICK]


def _round_values(low: float, high: float, most_steps: int) -> list[float]:
    """Evenly spaced round values that reach at least from `low` to `high`."""
    return list(map(float, MaxNLocator(most_steps, steps=[1, 2, 5, 10]).tick_values(low, high)))
