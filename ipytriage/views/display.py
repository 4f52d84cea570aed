"""Show a report or notices in whatever front end is there."""

import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..common.logs import log_exception
from ..report import Notice, Report, Workaround
from . import page
from .actions import Actions, is_same_run, workaround_id
from .page import advice, background
from .page.markup import prose, tag
from .text import render_notices, render_text

if TYPE_CHECKING:
    from .live import LiveReport

_MOST_LIVE = 10  # Each has dozens of widgets, all of which a reloaded page fetches.
_SHOWN_AGAIN = "This report's controls have moved to the newer copy of it that `%triage` showed."
_TOO_OLD = f"Only the last {_MOST_LIVE} reports keep their controls. Run this cell again to get them back."
_UNLOADED = "This report's controls ended when ipytriage was unloaded. Run this cell again to get them back."


def in_notebook() -> bool:
    """Whether the front end may be able to show HTML."""
    from IPython.core.getipython import get_ipython

    return getattr(get_ipython(), "kernel", None) is not None


class Output:
    """One display of ours, which appears on the first `set` and is replaced by each later one."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._id = uuid.uuid4().hex
        self.shown = False

    def set(self, text: str, html: str | None = None, **other: Any) -> None:
        from IPython.core.getipython import get_ipython

        shell = get_ipython()
        if shell is None:
            print(text)
            return
        shell.display_pub.publish(
            data={"text/plain": text, **({} if html is None else {"text/html": str(html)}), **other},
            # A reloaded page has forgotten the display id, so the JupyterLab extension goes by this copy of it.
            metadata={"ipytriage": {"kind": self._kind, "id": self._id}},
            transient={"display_id": self._id},
            update=self.shown,
        )
        self.shown = True


class ShownReports:
    """Shows reports, and remembers what their cards and controls need afterwards."""

    def __init__(self) -> None:
        self.workarounds: dict[
            str, Workaround
        ] = {}  # Every workaround that was shown, by the id on its card.
        self._live: list[tuple[LiveReport, Output]] = []

    def show(self, report: Report, actions: Actions | None = None) -> None:
        """Display a copy that is saved with the notebook and, in front of it, one with controls."""
        saved = Output("report")
        self._remember(report)
        if not in_notebook():
            saved.set(render_text(report, loaded=True))
            return
        picture = background.picture(report, quick=background.plot_would_delay(report))
        marker = f"ipt-saved-{uuid.uuid4().hex[:12]}"

        def save(latest: Report) -> None:
            self._remember(latest)
            saved.set(render_text(latest, color=False, width=100), page.whole(latest, picture, marker))

        save(report)
        try:
            from .live import LiveReport
        except ImportError as error:  # Without ipywidgets, the saved copy is the report.
            log_exception(error)
            return
        self._close(_SHOWN_AGAIN, lambda view: is_same_run(view.report, report))
        self._close(_TOO_OLD, lambda view: len(self._live) >= _MOST_LIVE)
        view, controls = LiveReport(report, actions, picture, marker, on_change=save), Output("controls")
        self._live.append((view, controls))
        # The empty HTML is for converters, which would otherwise print the text.
        controls.set("(The report's controls need a running kernel.)", "<span></span>", **view.bundle())

    def close(self) -> None:
        """Take away the controls that need ipytriage to be loaded."""
        self._close(_UNLOADED, lambda view: view.actions is not None)

    def _remember(self, report: Report) -> None:
        self.workarounds |= {workaround_id(one): one for one in report.workarounds if one.cell}

    def _close(self, why: str, is_chosen: Callable[["LiveReport"], bool]) -> None:
        """Close the chosen reports' controls, oldest first. Each saved copy then shows again, above `why`."""
        for view, controls in list(self._live):
            if is_chosen(view):
                self._live.remove((view, controls))
                controls.set(why, page.frame(tag("div", "notice", prose(why))))
                view.close()


def show_notices(notices: Sequence[Notice]) -> None:
    if notices:
        html = page.frame(advice.notices(notices)) if in_notebook() else None
        Output("notices").set(render_notices(notices), html)


def show_text(text: str) -> None:
    Output("message").set(text)
