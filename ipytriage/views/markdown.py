"""The report as Markdown, to paste into a bug tracker."""

import re

from ..report import Diagnosis, Report, Workaround
from . import timeline, wording
from .phrases import clip, is_web_address, one_line, printable
from .places import source_lines
from .text import Page, write_stacks


def render_markdown(report: Report) -> str:
    blocks = [f"# {_text(wording.headline(report))}", _text(" · ".join(wording.facts(report)))]
    if fatal := wording.fatal_lines(report):
        blocks.append(_fence("\n".join(fatal)))
    if report.blamed_frame and report.outcome != "finished":
        lines = source_lines(report, report.blamed_frame, around=2)
        blocks.append(
            _fence("\n".join(f"{'>' if own else ' '}{n or '':>4} | {text}" for n, text, own in lines))
        )
    blocks.append(_list(wording.notice_lines(report.notices)))
    blocks.append(_list([wording.attempt_line(n, attempt) for n, attempt in enumerate(report.attempts, 1)]))
    if report.cell:
        blocks += ["## Cell", _fence(wording.whole_cell(report), "python")]
    if report.minimal_cell is not None:
        needs = ", ".join(report.minimal_needs)
        blocks += ["## Minimal cell", _fence(report.minimal_cell, "python")]
        blocks.append("Line numbers in this report refer to the whole cell above." if report.cell else "")
        blocks.append(needs and _text(f"It needs these variables from the notebook: {needs}"))
    if report.cause and (heading := wording.cause_heading(report)):
        shown = [
            report.cause.source or "",
            *(f"# {name} = {one_line(text)}" for name, text in report.cause.locals.items()),
        ]
        blocks += [f"## {_text(heading)}", _fence("\n".join(shown), "python")]
    if report.diagnoses:
        blocks += ["## Diagnosis", *(block for found in report.diagnoses for block in _diagnosis(found))]
    if report.workarounds:
        blocks.append("## Workarounds and what was tried")
    for number, workaround in enumerate(report.workarounds, 1):
        blocks += _workaround(report, number, workaround)
    stacks = Page(color=False, width=160)
    write_stacks(stacks, report, most=30)
    if stacks.lines:
        blocks += ["## Stacks", _fence(str(stacks).strip("\n"))]
    memory = [timeline.describe(report, panel) for panel in timeline.panels(report)]
    memory += [f"{amount}, {what}" for amount, what in wording.holder_rows(report)]
    if memory:
        blocks += ["## Memory", _list(memory)]
    if report.output:
        blocks += ["## Last output", _fence("\n".join(clip(line, 1000) for line in report.output[-60:]))]
    if rows := wording.environment(report):
        blocks += ["## Environment", _fence("\n".join(f"{name}: {value}" for name, value in rows))]
    if report.libraries:
        listed = "\n".join(f"{library.path} {library.build_id or ''}".strip() for library in report.libraries)
        blocks += ["<details><summary>Loaded native libraries</summary>", _fence(listed), "</details>"]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _diagnosis(diagnosis: Diagnosis) -> list[str]:
    return [
        f"### {_text(f'{diagnosis.title} ({diagnosis.confidence}, {diagnosis.code})')}",
        _text(diagnosis.explanation),
        _list(list(diagnosis.evidence)),
        _text(f"Next: {diagnosis.next_step}") if diagnosis.next_step else "",
        f"Known from {_link(diagnosis.source)}" if diagnosis.source else "",
    ]


def _workaround(report: Report, number: int, workaround: Workaround) -> list[str]:
    diff = "\n".join(f"{sign}{line}" for sign, line in wording.changes(report, workaround))
    return [
        f"### {number}. {_text(f'{workaround.title} ({wording.traits(workaround)})')}",
        _text(wording.trial(report, workaround)),
        _text(f"Cost: {workaround.cost}") if workaround.cost else "",
        _fence(diff, "diff") if diff else _fence(workaround.cell or "", "python"),
        _fence(workaround.shell or "", "sh"),
    ]


def _link(address: str) -> str:
    return f"<{address}>" if is_web_address(address) else _text(address)


def _list(lines: list[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _text(text: str) -> str:
    """One line in which nothing is markup, but for code between single backticks."""
    parts = re.split(r"(?<!`)(`[^`]+`)(?!`)", printable(one_line(text, 3000)))
    # An underscore inside a word is never emphasis, and names are easier to search for unescaped.
    special = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )")
    return "".join(part if index % 2 else special.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


def _fence(code: str, language: str = "text") -> str:
    """A code block whose fence is longer than any run of backticks inside."""
    code = printable(code).rstrip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return code and f"{fence}{language}\n{code}\n{fence}"
