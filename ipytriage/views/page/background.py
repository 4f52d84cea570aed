"""The parts below the stacks: memory, the last output and the environment."""

import base64
import sys

from ...report import Report
from .. import timeline, wording
from ..phrases import clip, count, one_line, size
from ..sketch import sketch
from .markup import Content, Html, details, join, pairs, tag, within

_MOST_PANELS = 5
_BRIEF = 3.0  # Seconds.
_LARGEST_PLOT = 110_000  # Bytes.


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
    """The timeline, of the panel titled `only` or of all, with its reading in words."""
    panels = [panel for panel in timeline.panels(report) if only in (None, panel.title)]
    # The fullest devices are the ones drawn, and the host is always among them.
    fullest = sorted(panels, key=lambda panel: (panel is not panels[-1], -panel.curves[0].peak[1]))
    drawn = [panel for panel in panels if any(panel is other for other in fullest[:_MOST_PANELS])]
    if not drawn:
        return join()
    readings = [timeline.describe(report, panel) for panel in panels[:20]]
    png = None if quick else _plot(report, drawn, window)
    if png and len(png) <= _LARGEST_PLOT * 2:
        return join(_image("plot", png, ". ".join(readings)), (tag("div", "muted", r) for r in readings))
    return join(
        join(_image("sketch", sketch(panel.curves[0].columns(760)), reading), tag("div", "muted", reading))
        for panel, reading in zip(panels, readings, strict=False)
    )


def _plot(report: Report, panels: list[timeline.Panel], window: tuple[float, float] | None) -> bytes | None:
    try:
        from ..plot import draw
    except ImportError:  # A broken native install is one of the things that a report is about.
        return None
    return draw(report, panels, window)


def _image(role: str, png: bytes, reading: str) -> Html:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("img", role, src=source, alt=f"Memory over time. {reading}")


def tensors(report: Report) -> Html:
    rows = wording.holder_rows(report)
    label = "Largest live tensors" if report.memory.tensors else "What holds the memory"
    return join(tag("div", "label", label), pairs(rows)) if rows else join()


def memory_note(report: Report) -> str:
    peaks = (f"{panel.title} peak {size(panel.curves[0].peak[1])}" for panel in timeline.panels(report))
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
