"""Threads and their frames, as nested `<details>`."""

from collections.abc import Iterator

from ...common.symbols import short_name
from ...report import Frame, Report
from .. import folding
from ..folding import Fold, Row, Selection, ThreadGroup
from ..phrases import clip, one_line
from ..places import frame_place, source_lines
from .markup import Html, code_line, details, join, pairs, tag, weight, within

# These budgets are in bytes. A live report holds the stacks twice, and all of it must stay under a megabyte.
_FIRST_GROUP, _OTHER_GROUP, _ALL_GROUPS = 110_000, 25_000, 190_000
_IN_JSON = "an export as JSON has"


def threads(report: Report, selection: Selection) -> Html:
    found = within(_ALL_GROUPS, _groups(report, selection), f"More threads are left out; {_IN_JSON} them.")
    return found or tag("div", "muted", f"No frame mentions “{one_line(selection.search, 80)}”.")


def excerpt(report: Report, frame: Frame, around: int) -> Html:
    lines = [
        code_line("line-current" if current else "line", str(number or ""), text)
        for number, text, current in source_lines(report, frame, around)
    ]
    return tag("div", "code", lines) if lines else join()


def _groups(report: Report, selection: Selection) -> Iterator[Html]:
    for index, group in enumerate(folding.groups(report)):
        rows = folding.selected_rows(report, group, selection)
        if rows is not None:
            members = tag("div", "muted", group.members) if group.members else None
            body = _rows(report, rows, _OTHER_GROUP if index else _FIRST_GROUP)
            yield details(
                "thread",
                _group_summary(report, group),
                tag("div", "frames", members, body or tag("div", "muted", "No frames were read.")),
                opened=index == 0 or bool(selection.search),
            )


def _group_summary(report: Report, group: ThreadGroup) -> Html:
    culprit = tag("span", "chip-red", "culprit") if group.first.culprit else None
    return join(tag("span", "strong", group.title), culprit, " ", tag("span", "muted", group.doing(report)))


def _rows(report: Report, rows: list[Row], budget: int) -> Html:
    """Write the rows within a budget of bytes. Listed frames go first, from both ends inwards, and then folds."""
    written: dict[int, Html] = {}
    first_mine = next((row for row in rows if isinstance(row, Frame) and row.user), None)
    for index in sorted(range(len(rows)), key=lambda i: (rows[i] is not first_mine, min(i, len(rows) - i))):
        row = rows[index]
        if isinstance(row, Frame):
            markup = _frame(report, row, roomy=row is first_mine or budget > _OTHER_GROUP)
        else:
            markup = _gap(folding.label(report, row))
        if weight(markup) > budget:
            break
        written[index] = markup
        budget -= weight(markup)
    for index, row in enumerate(rows):
        if isinstance(row, Fold) and index in written and budget > 0:
            frames = (_frame(report, frame, roomy=False) for frame in row.frames)
            inside = tag("div", "frames", within(budget, frames, f"… {_IN_JSON} the rest."))
            written[index] = details("frame", tag("span", "muted", folding.label(report, row)), inside)
            budget -= weight(inside)
    if missing := [index for index in range(len(rows)) if index not in written]:
        written[missing[0]] = _gap(f"frames are left out here; {_IN_JSON} them")
    return join(written[index] for index in sorted(written))


def _gap(text: str) -> Html:
    return tag("div", "leaf muted", f"… {text}")


def _frame(report: Report, frame: Frame, roomy: bool) -> Html:
    title = join(
        tag("span", "mono strong" if frame.user else "mono", short_name(frame)),
        " ",
        tag("span", "muted", frame_place(report, frame)),
    )
    facts = [(label, value) for label, value in folding.facts(frame).items() if roomy or label == "full name"]
    variables = list(frame.locals.items())[: 20 if roomy else 4]
    inside = join(
        excerpt(report, frame, around=folding.AROUND if roomy and frame.user else 0),
        pairs((one_line(variable, 60), one_line(summary, 200)) for variable, summary in variables),
        pairs((label, clip(value, 4000 if roomy else 600)) for label, value in facts),
    )
    if not inside:
        return tag("div", "mine" if frame.user else "leaf", title)
    return details("mine" if frame.user else "frame", title, inside, opened=frame.user)
