"""Makes a report's widgets, so that they can be closed together and look like the rest of the report."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from ..page.style import ROLES


class WidgetSet:
    """Every widget of one report. They share layouts and styles, each of which is a widget too."""

    def __init__(self) -> None:
        self._layout = ipywidgets.Layout()
        self._styles: dict[type, Any] = {}
        self._made: list[Any] = []

    def make(self, kind: Any, *classes: str, **traits: Any) -> Any:
        if kind in self._styles:
            traits["style"] = self._styles[kind]
        widget = kind(layout=self._layout, _dom_classes=classes, **traits)
        if hasattr(widget, "style"):
            self._styles[kind] = widget.style
        self._made.append(widget)
        return widget

    def html(self, markup: str = "", *classes: str) -> Any:
        return self.make(ipywidgets.HTML, *classes, value=str(markup))

    def box(self, children: list[Any], *classes: str) -> Any:
        return self.make(ipywidgets.Box, *classes, children=children)

    def button(self, label: str, tooltip: str, action: Callable[[], None], *classes: str) -> Any:
        button = self.make(ipywidgets.Button, *classes, description=label, tooltip=tooltip)
        button.on_click(lambda _: action())
        return button

    def close(self) -> None:
        for widget in (*reversed(self._made), *self._styles.values(), self._layout):
            widget.close()


_SHEET = f"""
.ipt-live.ipt-report{{display:block;{ROLES["report"]};width:100%;margin:0;overflow:visible;
  color:var(--jp-content-font-color1,inherit)}}
.ipt-live .widget-box{{overflow:visible;margin:0}}
.ipt-live .ipt-column{{display:block}}
.ipt-live .widget-html{{display:block;margin:0;min-width:0;color:inherit;overflow:visible}}
.ipt-live .widget-html>.widget-html-content{{line-height:1.5;font-size:13px}}
.ipt-live .ipt-row{{display:flex;flex-flow:row wrap;align-items:center;gap:6px 0}}
.ipt-live .ipt-grow{{flex:1 1 220px}}
.ipt-live .ipt-full{{flex:1 1 100%}}
.ipt-live .widget-box.ipt-workaround{{{ROLES["workaround"]}}}
.ipt-live .widget-box.ipt-section{{{ROLES["section"]}}}
.ipt-live .widget-box.ipt-actions{{margin-top:8px}}
.ipt-live .widget-box.ipt-prompt:not(:empty){{margin:8px 0;padding:8px 12px;border-radius:6px;
  background:rgba(59,130,246,.1)}}
.ipt-live .ipt-workaround>.widget-box.ipt-prompt:not(:empty){{flex:1 1 100%;margin:0}}
.ipt-live .jupyter-button{{{ROLES["button"]};box-shadow:none;width:auto;height:auto}}
.ipt-live :is(.jupyter-button,.ipt-primary,.ipt-button){{line-height:18px;font-family:inherit}}
.ipt-live :is(.jupyter-button,.ipt-copy){{display:inline-block!important}}
.ipt-live .jupyter-button:is(:hover,:focus,:active){{box-shadow:none!important}}
.ipt-live .jupyter-button:is(.mod-active,.ipt-confirm){{color:#fff!important;background:#2563eb!important}}
.ipt-live .widget-toggle-buttons{{margin:0;line-height:normal}}
.ipt-live .widget-toggle-buttons .jupyter-button{{margin:0 3px 0 0;padding:3px 9px}}
.ipt-live :is(.widget-text,.widget-dropdown){{width:170px;margin:0 6px 0 3px}}
.ipt-live :is(input[type=text],select){{border-radius:5px;font-size:12px}}
.ipt-live .widget-hslider{{width:340px;max-width:100%;margin:0}}
"""
# ipywidgets gives this class to the widgets of a kernel that was restarted. Our extension removes them instead.
_DISCONNECTED = """
.ipt-live:not(.jupyter-widgets-disconnected) .widget-html.ipt-gone{display:none}
.ipt-live.jupyter-widgets-disconnected :is(button.jupyter-button,.widget-text,.widget-dropdown,.widget-hslider,
  .ipt-prompt),.ipt-live::before,.ipt-live .jupyter-widgets-disconnected::before{display:none!important}
"""


def style_sheet(saved_marker: str) -> str:
    """The widgets' CSS. Its last rule hides the saved copy for exactly as long as the live one is on the page."""
    return f"{_SHEET}{_DISCONNECTED}.{saved_marker}{{display:none}}"
