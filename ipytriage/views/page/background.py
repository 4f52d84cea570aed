"""The parts below the stacks: memory, the last output and the environment."""

import base64
import io
import itertools
import sys
from typing import TYPE_CHECKING

from ...common.logs import log_exception
from ...common.units import size_text
from ...report import Report
from .. import timeline, wording
from ..phrases import clip, count, one_line
from .markup import Content, Html, details, join, pairs, tag, within

if TYPE_CHECKING:
    from ..plot import Plot

_MOST_PANELS = 5
_BRIEF = 3.0  # A cell that ran for fewer seconds than this may get a sketch instead of a plot.
_LARGEST_PLOTS = 220_000  # Plots that take more bytes than this are replaced by sketches.
_HEIGHT, _LINE = 120, 16  # The heights of a plot and of a label, in pixels.
_SKETCH_WIDTH, _SKETCH_HEIGHT = 760, 72  # These are pixels, twice as many as are shown.


def section(title: str, note: str, *contents: Content, opened: bool = False) -> Html:
    return details("section", section_title(title, note), *contents, opened=opened)


def section_title(title: str, note: str) -> Html:
    return join(tag("span", "strong", title), " ", tag("span", "muted", note))


def plot_would_delay(report: Report) -> bool:
    """Whether importing matplotlib would be most of the wait, for a picture that explains nothing."""
    brief = (report.duration or 0) < _BRIEF
    return brief and not timeline.memory_matters(report) and "matplotlib.figure" not in sys.modules


def picture(
    report: Report, *, quick: bool = False, only: str | None = None, window: tuple[float, float] | None = None
) -> Html:
    """The memory timeline with its summary in words, for the panel titled `only` or else for all."""
    panels = [panel for panel in timeline.panels(report) if only in (None, panel.title)]
    # The fullest devices are the ones drawn, and the host is always among them.
    fullest = sorted(panels, key=lambda panel: (panel is not panels[-1], -panel.curves[0].peak[1]))
    drawn = [panel for panel in panels if any(panel is other for other in fullest[:_MOST_PANELS])]
    if not drawn:
        return join()
    readings = [timeline.describe(report, panel) for panel in panels[:20]]
    plots = [] if quick else _plots(report, drawn, window)
    if plots and sum(len(plot.png) for plot in plots) <= _LARGEST_PLOTS:
        # The first picture's alt text reads them all.
        charts = map(_chart, drawn, plots, itertools.chain([". ".join(readings)], itertools.repeat("")))
        return join(charts, (tag("div", "muted", reading) for reading in readings))
    return join(
        join(_sketch(panel.curves[0], reading), tag("div", "muted", reading))
        for panel, reading in zip(panels, readings, strict=False)
    )


def _sketch(curve: timeline.Curve, reading: str) -> Html:
    """A bare area chart from zero to the peak, for when importing matplotlib would take longer than the cell did."""
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        log_exception(error)
        return tag("div", "call", timeline.sparkline(curve.columns(48)))
    values = curve.columns(_SKETCH_WIDTH)
    scale = (_SKETCH_HEIGHT - 3) / (max(values) or 1)
    points = [(x, _SKETCH_HEIGHT - 2 - round(value * scale)) for x, value in enumerate(values)]
    image, png = Image.new("RGBA", (_SKETCH_WIDTH, _SKETCH_HEIGHT)), io.BytesIO()
    pen = ImageDraw.Draw(image)
    pen.polygon([(0, _SKETCH_HEIGHT), *points, image.size], fill="#3b82f624")
    pen.line(points, fill="#3b82f6", width=3)
    image.save(png, "PNG")
    return _image("sketch", png.getvalue(), reading)


def _plots(report: Report, panels: list[timeline.Panel], window: tuple[float, float] | None) -> "list[Plot]":
    try:
        from ..plot import draw
    except ImportError as error:  # The report may be about the very installation that broke matplotlib.
        log_exception(error)
        return []
    return [draw(report, panel, window) for panel in panels]


def _chart(panel: timeline.Panel, plot: "Plot", reading: str) -> Html:
    """A plot with its labels. The picture stretches with the pane, and the labels are text that keeps its size.

    It uses only the inline styles that an untrusted notebook keeps.
    """
    key = (
        tag("span", "", text, style=f"color:{color};margin-right:12px;min-width:0")
        for text, color in plot.key
    )
    step = f"height:{_HEIGHT / (len(plot.sizes) - 1):.2f}px"
    sizes = [
        *(tag("div", "", label, style=step) for label in plot.sizes[:-1]),
        tag("div", "", plot.sizes[-1]),
    ]
    places = [0.0, *(place for place, _ in plot.times), 1.0]
    gap, *widths = (f"flex-shrink:0;width:{right - left:.2%}" for left, right in itertools.pairwise(places))
    mark = "box-sizing:border-box;border-left:1px solid;padding-left:3px"
    times = [
        tag("div", "", label, style=f"{width};{mark}")
        for width, (_, label) in zip(widths, plot.times, strict=True)
    ]
    fitted = f"width:100%;height:{_HEIGHT}px;margin:{_LINE // 2}px 0 0"
    area = join(
        _image("plot", plot.png, reading, fitted),
        tag("div", "line muted", tag("div", "", style=gap), times),
    )
    return tag(
        "div",
        "chart",
        tag("div", "pair", tag("span", "strong", panel.title), key),
        tag(
            "div",
            "line",
            tag(
                "div", "muted", sizes, style="flex-shrink:0;min-width:52px;padding-right:6px;text-align:right"
            ),
            tag("div", "", area, style="width:100%;min-width:0"),
            style="white-space:nowrap;padding:4px 24px 0 0",
        ),
        style=f"max-width:760px;margin:8px 0;font-size:12px;line-height:{_LINE}px",
    )


def _image(role: str, png: bytes, reading: str, style: str = "") -> Html:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("img", role, style=style, src=source, alt=f"Memory over time. {reading}" if reading else True)


def tensors(report: Report) -> Html:
    rows = wording.holder_rows(report)
    label = "Largest live tensors" if report.memory.tensors else "What holds the memory"
    return join(tag("div", "label", label), pairs(rows)) if rows else join()


def memory_note(report: Report) -> str:
    peaks = (f"{panel.title} peak {size_text(panel.curves[0].peak[1])}" for panel in timeline.panels(report))
    return one_line(" · ".join(peaks), 160)


def memory(report: Report, drawn: Html) -> Html:
    if not drawn and not wording.holder_rows(report):
        return join()
    return section("Memory", memory_note(report), drawn, tensors(report), opened=True)


def closing(report: Report) -> Html:
    """The last output and the environment."""
    output = [clip(line, 500) for line in report.output[-40:]]
    rows = wording.environment(report)
    versions = " · ".join(f"{name} {value}" for name, value in rows if name in ("python", "torch", "cuda"))
    paths = "\n".join(library.path for library in report.libraries)
    libraries = details(
        "frame",
        tag("span", "muted", f"Native libraries loaded: {len(report.libraries)}"),
        tag("div", "block", clip(paths, 12_000)),
    )
    return join(
        section(
            "Last output", count(len(output), "line"), tag("div", "block", clip("\n".join(output), 15_000))
        )
        if output
        else None,
        section(
            "Environment",
            one_line(versions, 120),
            within(20_000, (pairs([row]) for row in rows), "…"),
            libraries if paths else None,
        )
        if rows or paths
        else None,
    )
