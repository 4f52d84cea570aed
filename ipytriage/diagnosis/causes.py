"""Finds the line that did the damage, as far as the first report shows it without a re-run."""

import ast
import functools
import itertools
import re
from dataclasses import dataclass, replace

from ..common.units import size_text
from ..report import Cause, CauseKind, Flaw, FlawKind, Frame, Holder
from . import timeline
from .facts import Facts
from .timeline import MIB, SIZE, size_in

CAUSE_OF_FLAW: dict[FlawKind, CauseKind] = {"stale": "buffer", "callback": "buffer", "read-only": "buffer"}
_REQUESTS = (
    rf"tried to allocate (?:more than )?{SIZE}",
    rf"Unable to allocate {SIZE} for",
    rf"allocation of {SIZE} failed",
)
_LEAST_REQUEST = 96 * MIB
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def flaw_sentence(flaw: Flaw) -> str:
    name, _, place = flaw.name.partition(" in ")
    return f"`{name}`{place and f' in {place}'} {flaw.detail}"


def cause_of_flaw(flaw: Flaw, facts: Facts) -> Cause | None:
    if flaw.made_by is None:
        return None
    shown = facts.report.user_frame.locals if facts.report.user_frame else {}
    known = {name: summary for name, summary in shown.items() if name == flaw.name}
    return at(flaw.made_by, CAUSE_OF_FLAW.get(flaw.kind, "value"), flaw_sentence(flaw), known)


def at(frame: Frame, kind: CauseKind, detail: str, variables: dict[str, str] | None = None) -> Cause:
    """Make a cause at the frame's line. It shows the frame's locals unless `variables` are given."""
    shown = frame.locals if variables is None else variables
    return Cause(kind, frame.file, frame.line, frame.source, shown, detail)


@dataclass(frozen=True)
class Exhaustion:
    """How memory came to run out. At most one of these is set."""

    request: int | None = None  # The size of one huge request.
    holder: Holder | None = None  # A variable that grew, and that holds much of what was used.
    one_call: bool = False  # One call that had not returned took the memory, and no variable holds it.


@functools.lru_cache(maxsize=1)
def exhaustion(facts: Facts) -> Exhaustion:
    memory, frame = facts.report.memory, facts.report.user_frame
    on_gpu = bool(memory.tensors)
    climb = None if on_gpu else timeline.growth(memory.samples, lambda sample: sample.host)
    used = climb.peak - climb.start if climb else sum(holder.size for holder in memory.holders)
    grown = (
        _with_filling_line(one, facts) for one in memory.holders if one.size - (one.before or 0) >= used / 4
    )
    holder = next((one for one in grown if one.filled_by), None)
    if (hit := facts.find(*_REQUESTS)) and (size := size_in(hit.groups[0])) > max(used, _LEAST_REQUEST):
        return Exhaustion(request=size)
    if holder and (on_gpu or holder.largest < holder.size / 2):
        return Exhaustion(holder=holder)
    in_workers = sum(one.peak - one.start for one in timeline.growing_workers(memory.samples).values())
    if climb is None or frame is None or in_workers >= used / 2:
        return Exhaustion(holder=holder)
    # The system hands out a large block at once, and its pages only as they are touched.
    asked = [sample for sample in memory.samples if sample.requested is not None]
    steps = (((b.requested or 0) - (a.requested or 0), b.line, b.file) for a, b in itertools.pairwise(asked))
    jump = max((size for size, *place in steps if place == [frame.line, frame.file]), default=0)
    if max(jump, holder.largest if holder else 0) >= max(0.6 * used, _LEAST_REQUEST):
        return Exhaustion(request=max(jump, holder.largest if holder else 0))
    is_one_call = holder is None and climb.source == frame.source and not _in_loop(facts)
    return Exhaustion(holder=holder, one_call=is_one_call)


def _with_filling_line(holder: Holder, facts: Facts) -> Holder:
    """Blame the loop's call of a cache or a buffer that grew, since no line of the user's adds to it directly."""
    if holder.filled_by or holder.before is None:
        return holder
    cell, name = facts.cell, holder.variable
    calls = (call for call in cell.nodes(ast.Call) if re.match(rf"{re.escape(name)}\b", cell.text(call.func)))
    lines = [call.lineno for call in calls if cell.is_inside(call, _LOOPS)]
    if not lines:
        return holder
    source = cell.source.split("\n")[min(lines) - 1].strip()
    frame = Frame("python", None, facts.report.cell_file, min(lines), source, user=True)
    return replace(holder, filled_by=frame)


def _in_loop(facts: Facts) -> bool:
    cell = facts.cell
    loops = ((part, node) for part in cell.parts for node in part.parent if isinstance(node, _LOOPS))
    return any(part.ran(loop, cell.frames) for part, loop in loops)


def holder_sentence(holder: Holder) -> str:
    sentence = f"`{holder.name}` keeps {size_text(holder.size)} alive"
    in_graphs = f", {size_text(holder.graph)} of it in autograd graphs"
    return sentence + in_graphs if holder.graph >= holder.size / 10 else sentence


def cause_of_memory(facts: Facts) -> Cause | None:
    how, frame = exhaustion(facts), facts.report.user_frame
    if (holder := how.holder) and holder.filled_by:
        return at(holder.filled_by, "memory", holder_sentence(holder), {holder.name: holder.summary})
    if how.request:
        large = (one for one in facts.report.memory.holders if one.largest >= 0.9 * how.request)
        frame = next((one.filled_by for one in large if one.filled_by), frame)
        return at(frame, "memory", f"One request asked for {size_text(how.request)}") if frame else None
    if frame and how.one_call:
        return at(frame, "memory", "This one call took the memory, and had not returned")
    return None
