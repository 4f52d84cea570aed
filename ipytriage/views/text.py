"""The report as text, for terminals and for the text/plain form of a display."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Protocol, TextIO

from ..common.symbols import short_name
from ..report import Diagnosis, Frame, Notice, Report, Workaround
from . import actions, folding, timeline, wording
from .phrases import clip, count, one_line, printable
from .places import frame_place, source_lines

_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36", "alarm": "1;31"}
_MOST_GROUPS, _MOST_ROWS, _MOST_CODE_LINES, _OUTPUT_LINES = 8, 40, 40, 12


class DoctorRow(Protocol):
    """One finding of `doctor`."""

    @property
    def name(self) -> str: ...
    @property
    def ok(self) -> bool | None: ...
    @property
    def detail(self) -> str | None: ...
    @property
    def remedy(self) -> str | None: ...


class Page:
    """Lines of a set width. Whatever is written to it is made printable first."""

    def __init__(self, color: bool | None = None, width: int | None = None) -> None:
        self.color = wants_color() if color is None else color
        self.width = max(width or shutil.get_terminal_size((100, 24)).columns, 24)
        self.lines: list[str] = []

    def prose(self, text: str, indent: int = 0, style: str = "", bullet: str = "") -> None:
        first, later = " " * indent + bullet, " " * (indent + len(bullet))
        for paragraph in printable(clip(text, 2000)).split("\n"):
            wrapped = textwrap.wrap(
                paragraph, self.width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
            )
            self.lines += [self._paint(line, style) for line in wrapped]
            first = later

    def verbatim(self, text: str, indent: int = 0, style: str = "") -> None:
        """Write code without wrapping it, so that it can be copied."""
        lines = printable(text).split("\n")
        self.lines += [self._paint(" " * indent + clip(line, 500), style) for line in lines]

    def cut(self, text: str, indent: int = 0, style: str = "") -> None:
        line = " " * indent + printable(text).replace("\n", " ").expandtabs(4)
        self.lines.append(self._paint(clip(line, self.width), style))

    def heading(self, text: str) -> None:
        self.lines.append("")
        self.prose(text, style="bold")

    def _paint(self, line: str, style: str) -> str:
        return f"\x1b[{_CODES[style]}m{line}\x1b[0m" if self.color and style else line

    def __str__(self) -> str:
        return "\n".join(self.lines)


def wants_color(stream: TextIO | None = None) -> bool:
    stream = stream or sys.stdout
    if os.environ.get("NO_COLOR"):
        return False
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def render_text(
    report: Report, *, color: bool | None = None, width: int | None = None, loaded: bool = False
) -> str:
    """The report as text. `color` and `width` suit stdout by default, and `loaded` means that `%triage` exists."""
    page = Page(color, width)
    page.prose(wording.headline(report), style="bold" if report.outcome == "finished" else "alarm")
    page.prose(" · ".join(wording.facts(report)), style="dim")
    for line in wording.fatal_lines(report):
        page.prose(line, 2, "red")
    if report.blamed_frame and report.outcome != "finished":
        _source(page, report, report.blamed_frame, around=2, indent=2)
    _notices(page, report.notices)
    for number, attempt in enumerate(report.attempts[:20], 1):
        page.prose(wording.attempt_line(number, attempt), 2)
    if report.cause and (heading := wording.cause_heading(report)):
        page.heading(heading)
        _source(page, report, report.cause.frame, around=1, indent=2)
        for name, summary in list(report.cause.locals.items())[:8]:
            page.cut(f"{name} = {one_line(summary)}", 8, "dim")
    for index, diagnosis in enumerate(report.diagnoses[:5]):
        _diagnosis(page, diagnosis, first=index == 0)
    if report.workarounds:
        page.heading("What to try")
    for number, workaround in enumerate(report.workarounds[:12], 1):
        _workaround(page, report, number, workaround)
        if workaround.cell and (report.origin == "cell" or (report.origin == "black-box" and loaded)):
            page.prose(f"{actions.apply_command(number, workaround)} puts it in a new cell.", 5, "dim")
    if report.minimal_cell is not None:
        page.heading("The least that still fails")
        page.verbatim(clip(report.minimal_cell, 10_000), 2)
        if report.minimal_needs:
            page.prose("It needs: " + ", ".join(report.minimal_needs), 2, "dim")
    if report.keepable:
        page.heading("Worth keeping, as they were at the death")
        for name, summary in list(report.keepable.items())[:12]:
            page.cut(f"{name} = {one_line(summary)}", 2, "dim")
        keep = wording.keep_command(report)
        page.prose(f"{keep} takes them, and %debug opens the frames, until another cell dies.", 2)
    write_stacks(page, report)
    _memory(page, report)
    if report.output:
        page.heading("Last output")
        for line in report.output[-_OUTPUT_LINES:]:
            page.prose(clip(line, 500), 2)
    if rows := wording.environment(report):
        page.heading("Environment")
        page.prose(" · ".join(f"{name} {value}" for name, value in rows), 2, "dim")
    return str(page)


def render_notices(notices: Sequence[Notice]) -> str:
    page = Page()
    _notices(page, notices)
    return str(page)


def render_checks(checks: Iterable[DoctorRow]) -> str:
    page = Page()
    marks = {True: ("ok  ", "green"), False: ("NO  ", "red"), None: ("--  ", "")}
    for check in checks:
        mark, style = marks[check.ok]
        page.prose(": ".join(filter(None, [check.name, check.detail])), style=style, bullet=mark)
        if check.remedy and not check.ok:
            page.prose(check.remedy, len(mark))
    return str(page)


def _notices(page: Page, notices: Sequence[Notice]) -> None:
    for line in wording.notice_lines(notices):
        page.prose(line, style="yellow", bullet="Note: ")


def _source(page: Page, report: Report, frame: Frame, around: int, indent: int) -> None:
    for number, text, current in source_lines(report, frame, around):
        page.cut(f"{'>' if current else ' '}{number or '':>4} | {text}", indent, "bold" if current else "dim")


def _diagnosis(page: Page, diagnosis: Diagnosis, first: bool) -> None:
    page.heading(f"{'Why' if first else 'Also'} ({diagnosis.confidence}): {diagnosis.title}")
    page.prose(diagnosis.explanation, 2)
    for evidence in diagnosis.evidence[:8]:
        page.prose(evidence, 2, bullet="- ")
    if diagnosis.next_step:
        page.prose(diagnosis.next_step, 2, bullet="Next: ")
    if diagnosis.source:
        page.verbatim(f"Known from {one_line(diagnosis.source, 300)}", 2, "dim")


def _workaround(page: Page, report: Report, number: int, workaround: Workaround) -> None:
    page.prose(f"{workaround.title} ({wording.traits(workaround)})", 2, "cyan", f"{number}. ")
    page.prose(wording.trial(report, workaround), 5)
    if workaround.cost:
        page.prose(workaround.cost, 5, "dim", "Cost: ")
    if changes := wording.changes(report, workaround):
        for sign, line in changes[:_MOST_CODE_LINES]:
            page.verbatim(f"{sign} {line}", 5, {"+": "green", "-": "red"}.get(sign, "dim"))
        if len(changes) > _MOST_CODE_LINES:
            page.cut("…", 5)
    elif workaround.cell:
        page.verbatim(clip(workaround.cell.rstrip(), 5000), 5, "green")
    if workaround.shell:
        page.verbatim(f"$ {clip(workaround.shell, 2000)}", 5, "green")


def write_stacks(page: Page, report: Report, most: int = _MOST_GROUPS) -> None:
    groups = [group for group in folding.groups(report) if group.first.frames]
    for group in groups[:most]:
        page.heading(group.title + (" (culprit, innermost frame first)" if group.first.culprit else ""))
        if group.first.wait or group.first.holds_gil:
            page.prose(group.doing(report), 2, "dim")
        rows = folding.rows(group.first)
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS - 10 : -10] = [folding.Gap("more frames are in the JSON form")]
        for row in rows:
            if isinstance(row, Frame):
                _frame(page, report, row)
            else:
                page.cut(f"… {folding.label(report, row)}", 2, "dim")
    if rest := sum(len(group.threads) for group in groups[most:]):
        page.heading(f"… and {count(rest, 'more thread')}")


def _frame(page: Page, report: Report, frame: Frame) -> None:
    place = frame_place(report, frame)
    page.prose(short_name(frame) + (place and f"  ({place})"), 2, "cyan" if frame.user else "")
    if frame.source:
        page.cut(frame.source, 6, "bold" if frame.user else "dim")
    for name, summary in list(frame.locals.items())[:12]:
        page.cut(f"{name} = {one_line(summary)}", 8, "dim")


def _memory(page: Page, report: Report) -> None:
    panels = timeline.panels(report)
    holders = wording.holder_rows(report)
    if panels or holders:
        page.heading("Memory")
    for panel in panels:
        page.prose(timeline.describe(report, panel), 2)
        page.cut(timeline.sparkline(panel.curves[0].columns(min(48, page.width - 2))), 2, "cyan")
    for amount, what in holders[:10]:
        page.cut(f"{amount:>10}  {what}", 2)
