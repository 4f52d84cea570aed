"""The report with controls, made of ipywidgets."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from ...report import Report, Workaround
from .. import page, wording
from ..actions import Actions, Progress
from ..page import advice, background
from ..page.markup import Html, join
from ..page.style import STYLE_SHEET
from .explore import stack_browser, timeline_browser
from .parts import Parts
from .prompt import Prompt
from .style import style_sheet

# For front ends that lack our extension. It is a constant, and reads the text from the page.
_COPY = (
    "navigator.clipboard.writeText(this.closest('.ipt-workaround')"
    ".querySelector('.ipt-snippet,.ipt-command').textContent)"
)


class LiveReport:
    """Only the newest is kept. When one is closed, its saved copy shows again."""

    _open: ClassVar[Parts | None] = None

    def __init__(
        self,
        report: Report,
        actions: Actions | None,
        picture: Html,
        saved_marker: str,
        on_change: Callable[[Report], None],
    ) -> None:
        if LiveReport._open:
            LiveReport._open.close()
        self._report, self._actions, self._on_change = report, actions, on_change
        self._parts = LiveReport._open = parts = Parts()
        self._cards: list[Any] = []
        self._opening, self._minimal = parts.html(), parts.html()
        self._advice = parts.box([], "ipt-column")
        self._prompt = Prompt(parts)
        self._buttons = parts.box(self._main_buttons(), "ipt-row", "ipt-actions")
        self._fill()
        children = [
            parts.html(f"<style>{STYLE_SHEET}{style_sheet(saved_marker)}</style>"),
            self._advice,
            *stack_browser(parts, report),
            *timeline_browser(parts, report, picture),
            parts.html(background.closing(report)),
        ]
        self._root = parts.box(children, "ipt-report", "ipt-live", *page.NO_MATH)

    def bundle(self) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def _main_buttons(self) -> list[Any]:
        button, buttons = self._parts.button, []
        if self._actions and self._report.outcome != "finished":
            if any(workaround.cell for workaround in self._report.workarounds):
                buttons.append(button("Verify all", "Try each workaround", partial(self._verify, None)))
            if self._actions.locate:
                buttons.append(button("Locate", "Find the line or the item that caused it", self._locate))
            buttons.append(button("Minimize", "Find the least code that still fails", self._minimize))
            if self._actions.keep and self._report.keepable:
                buttons.append(button("Keep…", "Take variables as they were at the death", self._keep))
        return [*buttons, button("Export", "Write the report to a file", self._export)]

    def _fill(self) -> None:
        """Show the present report. Cards are reused, so that verifying again adds no widgets."""
        self._opening.value = str(advice.opening(self._report))
        self._minimal.value = str(join(advice.minimal_cell(self._report), advice.keepable(self._report)))
        bodies = advice.workaround_bodies(self._report)
        while len(self._cards) < len(bodies):
            self._cards.append(_Card(self._parts, partial(self._verify, len(self._cards))))
        for number, (card, (workaround, body)) in enumerate(zip(self._cards, bodies, strict=False), 1):
            card.fill(self._report, number, workaround, body, can_verify=self._actions is not None)
        self._arrange(prompt_under=None)

    def _arrange(self, prompt_under: int | None) -> None:
        """The prompt goes under the card whose button was pressed, or else under the main buttons."""
        cards = [card.box for card in self._cards[: len(self._report.workarounds)]]
        below = [*cards, self._minimal, self._buttons]
        below.insert(len(below) if prompt_under is None else prompt_under + 1, self._prompt.box)
        self._advice.children = [self._opening, *below]

    def _verify(self, index: int | None) -> None:
        assert self._actions
        verify = self._actions.verify
        chosen = None if index is None else self._report.workarounds[index].id

        def work(progress: Progress) -> str:
            self._replace(verify(progress, chosen))
            return wording.verify_status(self._report)

        self._arrange(prompt_under=index)
        self._prompt.confirm_rerun(self._actions.warning("verify"), work)

    def _minimize(self) -> None:
        assert self._actions
        minimize = self._actions.minimize

        def work(progress: Progress) -> str:
            self._replace(minimize(progress))
            return wording.minimize_status(self._report)

        self._arrange(prompt_under=None)
        self._prompt.confirm_rerun(self._actions.warning("minimize"), work)

    def _locate(self) -> None:
        assert self._actions
        assert self._actions.locate
        locate = self._actions.locate

        def work(progress: Progress) -> str:
            self._replace(locate(progress))
            return (
                "Found: the cause is shown above."
                if self._report.cause
                else "It could not tell. A note above says why."
            )

        self._arrange(prompt_under=None)
        self._prompt.confirm_rerun(self._actions.warning("locate"), work)

    def _keep(self) -> None:
        assert self._actions
        assert self._actions.keep
        self._arrange(prompt_under=None)
        self._prompt.offer_keeping(list(self._report.keepable), self._actions.keep)

    def _export(self) -> None:
        self._arrange(prompt_under=None)
        self._prompt.offer_export(self._report)

    def _replace(self, report: Report) -> None:
        self._report = report
        self._fill()
        self._on_change(report)


class _Card:
    """One workaround and its buttons."""

    def __init__(self, parts: Parts, verify: Callable[[], None]) -> None:
        self._body, self._buttons, self._hint = parts.html("", "ipt-full"), parts.html(), parts.html()
        self._verify = parts.button("Verify", "Re-run the cell with and without this change", verify)
        self.box = parts.box([], "ipt-row", "ipt-workaround")

    def fill(self, report: Report, number: int, workaround: Workaround, body: Html, can_verify: bool) -> None:
        self._body.value = str(body)
        self._buttons.value = str(advice.buttons(body, on_copy=_COPY))
        self._hint.value = str(advice.apply_hint(report, number, workaround))
        verify = [self._verify] if can_verify and workaround.cell else []
        self.box.children = [self._body, self._buttons, *verify, self._hint]
