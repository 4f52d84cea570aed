"""The controls that change what is looked at: which frames, which device, which stretch of time."""

from typing import Any

import ipywidgets

from ...report import Report
from .. import page, timeline
from ..folding import Selection
from ..page import background, stacks
from ..page.markup import Html, join
from .widgets import WidgetSet

_LEVELS = [("Key frames", "key"), ("My code", "mine"), ("Python", "python"), ("All frames", "all")]


def stack_browser(widgets: WidgetSet, report: Report) -> list[Any]:
    if not report.threads:
        return []
    title = widgets.html(background.section_title("Stacks", page.stacks_note(report)), "ipt-grow")
    level = widgets.make(ipywidgets.ToggleButtons, options=_LEVELS)
    search = widgets.make(ipywidgets.Text, placeholder="Search frames")
    listing = widgets.html(stacks.threads(report, Selection()))

    def refresh(_: object) -> None:
        listing.value = str(stacks.threads(report, Selection(level.value, search.value.strip())))

    level.observe(refresh, "value")
    search.observe(refresh, "value")
    return [widgets.box([title, level, search], "ipt-row", "ipt-section"), listing]


def timeline_browser(widgets: WidgetSet, report: Report, picture: Html) -> list[Any]:
    titles = [panel.title for panel in timeline.panels(report)]
    if not titles:
        return [widgets.html(background.memory(report, picture))]
    start, end = timeline.whole_run(report)
    title = widgets.html(background.section_title("Memory", background.memory_note(report)), "ipt-grow")
    device = widgets.make(ipywidgets.Dropdown, options=["All devices", *titles]) if len(titles) > 1 else None
    zoom = widgets.make(
        ipywidgets.FloatRangeSlider,
        description="Zoom (s)",
        value=(start, end),
        min=start,
        max=end,
        step=(end - start) / 200,
        continuous_update=False,
    )
    drawn = widgets.html(join(picture, background.tensors(report)))

    def refresh(_: object) -> None:
        only = device.value if device and device.index else None
        window = zoom.value if zoom.value[0] < zoom.value[1] else None
        drawn.value = str(
            join(background.picture(report, only=only, window=window), background.tensors(report))
        )

    controls = [control for control in (device, zoom) if control]
    for control in controls:
        control.observe(refresh, "value")
    return [widgets.box([title, *controls], "ipt-row", "ipt-section"), drawn]
