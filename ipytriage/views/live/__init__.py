"""The report with controls, made of ipywidgets."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...report import Report, Workaround
from .. import page, wording
from ..actions import Actions, Progress
from ..page import advice, background
from ..page.markup import Html, join, tag
from ..page.style import STYLE_SHEET
from .explore import stack_browser, timeline_browser
from .prompt import Prompt
from .widgets import WidgetSet, style_sheet

_KERNEL_GONE = "This report's controls ended with its kernel. Run this cell again to get them back."


class LiveReport:
    """One report's widgets. They hide the report's saved copy until they are closed."""

    def __init__(
        self,
        report: Report,
        actions: Actions | None,
        picture: Html,
        saved_marker: str,
        on_change: Callable[[Report], None],
    ) -> None:
        self.report, self.actions, self._on_change = report, actions, on_change
        self._widgets = widgets = WidgetSet()
        self._cards: list[_Card] = []
        self._prompted: str | None = None  # The id of the workaround whose card holds the prompt.
        self._has_changed = False
        self._opening, self._minimal = widgets.html(), widgets.html()
        self._advice = widgets.box([], "ipt-column")
        self._prompt = Prompt(widgets)
        self._buttons = widgets.box(self._main_buttons(), "ipt-row", "ipt-actions")
        self._fill()
        children = [
            widgets.html(f"<style>{STYLE_SHEET}{style_sheet(saved_marker)}</style>"),
            widgets.html(tag("div", "notice", _KERNEL_GONE), "ipt-gone"),
            self._advice,
            *stack_browser(widgets, report),
            *timeline_browser(widgets, report, picture),
            widgets.html(background.closing(report)),
        ]
        self._root = widgets.box(children, "ipt-report", "ipt-live", *page.NO_MATH)
        self._root.on_msg(self._resend)

    def close(self) -> None:
        self._widgets.close()

    def _resend(self, *_: object) -> None:
        """Update the saved copy when the JupyterLab extension connects, since the notebook's file may be stale."""
        if self._has_changed:
            self._on_change(self.report)

    def bundle(self) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def _main_buttons(self) -> list[Any]:
        button, buttons = self._widgets.button, []
        if self.actions and self.report.outcome != "finished":
            if any(workaround.cell for workaround in self.report.workarounds):
                buttons.append(button("Verify all", "Try each workaround", partial(self._verify, None)))
            if self.actions.locate:
                buttons.append(button("Locate", "Find the line or the item that caused it", self._locate))
            buttons.append(button("Minimize", "Find the least code that still fails", self._minimize))
            if self.actions.keep and self.report.keepable:
                buttons.append(button("Keep…", "Take variables as they were at the death", self._keep))
        return [*buttons, button("Export", "Write the report to a file", self._export)]

    def _fill(self) -> None:
        """Show the present report. Cards are reused, so that verifying again adds no widgets."""
        self._opening.value = str(advice.opening(self.report))
        self._minimal.value = str(
            join(advice.minimal_cell(self.report, live=True), advice.keepable(self.report))
        )
        bodies = advice.workaround_bodies(self.report)
        while len(self._cards) < len(bodies):
            self._cards.append(_Card(self._widgets, partial(self._verify, len(self._cards))))
        for number, (card, (workaround, body)) in enumerate(zip(self._cards, bodies, strict=False), 1):
            card.fill(self.report, number, workaround, body, can_verify=self.actions is not None)
        self._move_prompt(self._prompted)

    def _move_prompt(self, workaround_id: str | None) -> None:
        """Put the prompt in a workaround's card, wherever Verify has sorted that, or else under the main buttons."""
        self._prompted = workaround_id
        cards, unplaced = [], [self._prompt.box]
        for card, workaround in zip(self._cards, self.report.workarounds, strict=False):
            card.box.children = [
                *card.contents,
                *([unplaced.pop()] if workaround.id == workaround_id else []),
            ]
            cards.append(card.box)
        self._advice.children = [self._opening, *cards, self._minimal, self._buttons, *unplaced]

    def _verify(self, index: int | None) -> None:
        assert self.actions
        verify = self.actions.verify
        chosen = None if index is None else self.report.workarounds[index].id
        status = partial(wording.verify_status, only=chosen)
        self._rerun("verify", lambda progress: verify(progress, chosen), status, chosen)

    def _minimize(self) -> None:
        assert self.actions
        self._rerun("minimize", self.actions.minimize, wording.minimize_status)

    def _locate(self) -> None:
        assert self.actions
        assert self.actions.locate
        self._rerun("locate", self.actions.locate, wording.locate_status)

    def _rerun(
        self,
        name: str,
        run: Callable[[Progress], Report],
        status: Callable[[Report], str],
        workaround_id: str | None = None,
    ) -> None:
        """Ask before re-running the cell, and then show the new report and how the run ended."""
        assert self.actions

        def work(progress: Progress) -> str:
            self.report, self._has_changed = run(progress), True
            self._fill()
            self._on_change(self.report)
            return status(self.report)

        self._move_prompt(workaround_id)
        self._prompt.confirm_rerun(self.actions.warning(name), work)

    def _keep(self) -> None:
        assert self.actions
        assert self.actions.keep
        self._move_prompt(None)
        self._prompt.offer_keeping(list(self.report.keepable), self.actions.keep)

    def _export(self) -> None:
        self._move_prompt(None)
        self._prompt.offer_export(self.report)


class _Card:
    """One workaround and its buttons."""

    def __init__(self, widgets: WidgetSet, verify: Callable[[], None]) -> None:
        self._body, self._buttons, self._hint = widgets.html("", "ipt-full"), widgets.html(), widgets.html()
        self._verify = widgets.button("Verify", "Re-run the cell with and without this change", verify)
        self.contents: list[Any] = []
        self.box = widgets.box([], "ipt-row", "ipt-workaround")

    def fill(self, report: Report, number: int, workaround: Workaround, body: Html, can_verify: bool) -> None:
        self._body.value = str(body)
        self._buttons.value = str(advice.buttons(body, live=True))
        self._hint.value = str(advice.apply_hint(report, number, workaround, live=True))
        verify = [self._verify] if can_verify and workaround.cell else []
        self.contents = [self._body, self._buttons, *verify, self._hint]
