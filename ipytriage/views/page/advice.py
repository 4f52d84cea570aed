"""The report's first screen: what happened, where, why, and what to do."""

from collections.abc import Sequence

from ...report import Diagnosis, Notice, Report, Workaround
from .. import actions, wording
from ..phrases import clip, is_web_address, one_line
from ..places import in_this_cell, line_label
from .markup import Html, code_line, details, highlighted, join, pairs, prose, tag, weight, within
from .stacks import excerpt

_TONES = {"finished": "calm", "hung": "caution", "interrupted": "caution", "unknown": "caution"}
_CHIPS = {"certain": "chip-green", "likely": "chip-amber", "proven": "chip-green", "did not help": "chip-red"}
_MOST_WORKAROUNDS = 12
_ALL_WORKAROUNDS = 90_000  # The code on all the cards may take this many bytes.
_LONGEST_SNIPPET = 30_000
# This is Copy's script in front ends that lack our extension. It reads the text from the page, so that no
# report's text ever becomes part of a script.
_COPY = (
    "navigator.clipboard.writeText(this.closest('.ipt-workaround')"
    ".querySelector('.ipt-snippet,.ipt-command').textContent)"
)


def opening(report: Report) -> Html:
    """Everything above the workarounds."""
    attempts = [wording.attempt_line(n, attempt) for n, attempt in enumerate(report.attempts[:20], 1)]
    return join(
        _banner(report),
        _user_lines(report),
        notices(report.notices),
        _bullets(attempts) if attempts else None,
        _located(report),
        _causes(report),
        tag("div", "label", "What to try") if report.workarounds else None,
    )


def notices(found: Sequence[Notice]) -> Html:
    lines = (tag("div", "notice", prose(line)) for line in wording.notice_lines(found))
    return within(20_000, lines, "There are more notices in ipytriage.last().notices.")


def _banner(report: Report) -> Html:
    consequence = wording.consequence(report)
    rest = tag("span", "", f"; {consequence}", style="font-weight:400") if consequence else None
    rerun = tag("button", "primary rerun", "Re-run isolated", type="button")
    return tag(
        "div",
        _TONES.get(report.outcome, "alarm"),
        tag("div", "headline", wording.event(report), rest, role="heading", **{"aria-level": "3"}),
        tag("div", "", (join(tag("span", "chip", fact), " ") for fact in wording.facts(report))),
        (tag("div", "message", line) for line in wording.fatal_lines(report)),
        tag("div", "buttons", rerun) if report.origin == "black-box" and report.cell else None,
    )


def _user_lines(report: Report) -> Html | None:
    frame = report.blamed_frame
    caller = wording.cell_frame(report) if frame == report.user_frame else None
    if frame is None or report.outcome == "finished":
        return None
    if caller is None or in_this_cell(report, frame.file):
        return excerpt(report, frame, around=2)
    reached = tag("div", "muted", f"reached from {line_label(report, caller.file, caller.line)}")
    return join(excerpt(report, frame, around=2), reached, excerpt(report, caller, around=0))


def _located(report: Report) -> Html | None:
    if report.cause is None or not (heading := wording.cause_heading(report)):
        return None
    return join(
        tag("div", "label", heading),
        excerpt(report, report.cause.frame, around=1),
        _variables(report.cause.locals),
    )


def _variables(summaries: dict[str, str]) -> Html:
    return pairs((one_line(name, 60), one_line(text, 200)) for name, text in list(summaries.items())[:10])


def keepable(report: Report) -> Html:
    if not report.keepable:
        return join()
    hint = f"`{wording.keep_command(report)}` takes them, and `%debug` opens the frames, until another cell dies."
    label = tag("div", "label", "Worth keeping, as they were at the death")
    return join(label, _variables(report.keepable), tag("div", "muted", prose(hint)))


def _causes(report: Report) -> Html | None:
    if not report.diagnoses:
        return None
    best, *others = report.diagnoses
    also = (details("thread", ["Also: ", _title(other, "strong")], _reasons(other)) for other in others)
    return join(
        tag("div", "label", "Why"),
        tag("div", "", _title(best, "title")),
        _reasons(best),
        within(20_000, also, "More causes are in the JSON form."),
    )


def _title(diagnosis: Diagnosis, role: str) -> Html:
    return join(tag("span", role, prose(diagnosis.title, 300)), " ", _chip(diagnosis.confidence))


def _reasons(diagnosis: Diagnosis) -> Html:
    next_step = diagnosis.next_step and [tag("b", "", "Next: "), prose(diagnosis.next_step)]
    return join(
        tag("div", "paragraph", prose(diagnosis.explanation)) if diagnosis.explanation else None,
        _bullets(diagnosis.evidence[:8]) if diagnosis.evidence else None,
        tag("div", "paragraph", next_step) if next_step else None,
        tag("div", "muted", "Known from ", _link(diagnosis.source)) if diagnosis.source else None,
    )


def _link(address: str) -> Html:
    if not is_web_address(address):
        return join(one_line(address, 300))
    return tag("a", "link", address, href=address, target="_blank", rel="noopener noreferrer")


def _bullets(lines: Sequence[str]) -> Html:
    return tag("ul", "list", (tag("li", "", prose(line, 500)) for line in lines))


def _chip(text: str) -> Html:
    return join(tag("span", _CHIPS.get(text, "chip"), text), " ")


def workaround_bodies(report: Report) -> list[tuple[Workaround, Html]]:
    """Each workaround's card without its buttons. When room runs out, the later ones lose their code."""
    bodies, room = [], _ALL_WORKAROUNDS
    for number, workaround in enumerate(report.workarounds[:_MOST_WORKAROUNDS], 1):
        code = _code(report, workaround, opened=number == 1)
        if weight(code) > room:
            code = join()
        room -= weight(code)
        bodies.append((workaround, join(_workaround_title(report, number, workaround), code)))
    return bodies


def _workaround_title(report: Report, number: int, workaround: Workaround) -> Html:
    trial, effect = wording.trial(report, workaround), wording.effect(workaround)
    return join(
        tag("span", "strong", f"{number}. ", prose(workaround.title, 300)),
        " ",
        _chip(effect) if effect else None,
        tag("span", "chip-red", "unsafe") if workaround.unsafe else None,
        _chip(wording.verdict(workaround)) if workaround.verified or workaround.cell else None,
        tag("div", "", prose(trial)) if trial else None,
        tag("div", "muted", "Cost: ", prose(workaround.cost, 400)) if workaround.cost else None,
    )


def _code(report: Report, workaround: Workaround, opened: bool) -> Html:
    roles = {"+": "line-added", "-": "line-removed"}
    changes = wording.changes(report, workaround)
    lines = (code_line(roles.get(sign, "line"), sign, clip(line)) for sign, line in changes)
    diff = tag("div", "code", within(15_000, lines, "…")) if changes else None
    cell = _snippet(workaround.cell) if workaround.cell else None
    command = None
    if workaround.shell:
        text = tag("div", "block command", clip(workaround.shell, 4000))
        command = join(tag("div", "muted", "In a terminal:"), text)
    if diff is None:
        return join(cell, command)
    whole = details("frame", tag("span", "muted", "The whole cell"), cell) if cell else None
    if opened or len(changes) <= 4:
        return join(diff, whole, command)
    return join(details("frame", tag("span", "muted", "The change"), diff), whole, command)


def _snippet(cell: str) -> Html | None:
    """The element from which the buttons take a cell's code. A cell that is too long is left out, never cut."""
    return tag("div", "block snippet", highlighted(cell)) if len(cell) <= _LONGEST_SNIPPET else None


def buttons(body: Html, live: bool = False) -> Html:
    """The Insert cell and Copy buttons for the code that `body` holds."""
    has_cell = '<div class="ipt-block ipt-snippet"' in body
    has_command = '<div class="ipt-block ipt-command"' in body
    return join(
        tag("button", "primary insert", "Insert cell", type="button") if has_cell else None,
        tag("button", "button copy", "Copy", type="button", onclick=live and _COPY)
        if has_cell or has_command
        else None,
    )


def apply_hint(report: Report, number: int, workaround: Workaround, live: bool = False) -> Html:
    """The hint that names `%triage apply`. A saved black-box report has none, as ipytriage may not be loaded."""
    if not workaround.cell or report.origin == "script" or (report.origin == "black-box" and not live):
        return join()
    return tag("span", "muted", prose(f"`{actions.apply_command(number, workaround)}` puts it in a new cell"))


def workarounds(report: Report) -> Html:
    return join(
        tag(
            "div", "workaround", body, tag("div", "buttons", buttons(body), apply_hint(report, n, workaround))
        )
        for n, (workaround, body) in enumerate(workaround_bodies(report), 1)
    )


def minimal_cell(report: Report, live: bool = False) -> Html:
    if report.minimal_cell is None:
        return join()
    body = _snippet(report.minimal_cell) or tag("div", "muted", "It is in ipytriage.last().minimal_cell.")
    needs = one_line(", ".join(report.minimal_needs), 1000)
    below = tag("div", "buttons", buttons(body, live), tag("span", "muted", needs and f"It needs: {needs}"))
    return join(
        tag("div", "label", "The least that still fails"),
        tag("div", "workaround", body, below),
    )
