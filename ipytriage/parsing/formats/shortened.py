"""Stacks that somebody has shortened or retyped.

One such line proves little, so `mark` judges each run of them as a whole. The readers of gdb, lldb, c10 and
tracebacks then take the marked frames that stand among their own, and `read` takes the rest.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ...report import Frame
from ..findings import ParsedFindings, ParsedStack, Part, native_frame, python_frame
from ..text import Line
from ..text.line import EXCEPTION_TYPE
from ..text.sections import heading
from ..text.shorthand import ELISION, FrameCertainty, Shorthand, parse_shorthand

_INTRODUCTION = re.compile(
    r"(?i:(?:stack|trace|frames|dump|py-spy)\w*\b.{0,60}:$|\bbt\b|most recent call)"
    r"|^(?:\* )?(?:Current t|T|t)hread #?\d|received signal|^Fatal Python error|^(?:frame )?#\d+:? 0x"
)
_OUTERMOST_FIRST = re.compile(
    r"(?:most recent(?: call)?|innermost|newest) last|(?:outermost|oldest) first", re.I
)
_INNERMOST_FIRST = re.compile(
    r"(?:most recent(?: call)?|innermost|newest) first|(?:outermost|oldest) last"
    r"|^Fatal Python error|py-spy|^Thread \d",
    re.I,
)
# These start a program or a thread, or only pass a call on, so a stack seldom ends in them.
_OUTER = re.compile(
    r"<module>|_*main|_start|__libc_start\w*|start_thread|clone3?|_bootstrap\w*|_run_\w+|Py_\w*Main"
    r"|\w*_call_impl|decorate_context|wrapper|_?PyEval_\w+|_?PyObject_\w*[cC]all\w*"
)
_TRACEBACK_FRAME = re.compile(r'File "|.*[,:] in ')
_AFTER_TRACEBACK_FRAME = re.compile(rf"{EXCEPTION_TYPE}(?::|$)|(?:(?:-*>|❱) ?)?\d+(?: |$)")
_SOURCE = re.compile(
    r"(?:return|raise|yield|await|import|from|with|for|if|assert) |[\w.\[\], ]+ [-+*]?= |[\w.]+[(\[]"
)
_LOOK_BACK = 3  # This many lines above a run may introduce it.
_MAX_BETWEEN = 50  # A run can continue a stack that began at most this many lines above.
_MAX_STEP = 100  # The numbers of two frames differ by less than this, unlike those of two issues.


@dataclass
class _FrameRun:
    """Neighbouring lines that could be the frames of one stack."""

    start: int  # It and `end` are indices into the writer's lines.
    end: int
    frames: list[tuple[Line, Shorthand]] = field(default_factory=list)
    has_source: bool = False

    @property
    def numbers(self) -> list[int]:
        return [short.number for _, short in self.frames if short.number is not None]


def mark(lines: Sequence[Line], found: ParsedFindings) -> None:
    for run in _runs(lines):
        if _is_stack(run, lines):
            counts_down = _counts_down(run)
            for line, short in run.frames:
                found.shortened[line.number] = (None if counts_down else short.number, _frame(short))


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    if not any(line.number in found.shortened for line in lines):
        return
    numbers = [line.number for line in lines]
    earlier = sorted(
        (s for s in found.stacks if s.line.writer == lines[0].writer), key=lambda s: s.line.number
    )
    for run in _runs(lines):
        run.frames = [(line, short) for line, short in run.frames if line.number in found.shortened]
        if not run.frames or _is_traceback(run, lines):
            continue
        first = run.frames[0][0]
        frames = [found.shortened[line.number][1] for line, _ in run.frames]
        at = bisect.bisect_left(earlier, first.number, key=lambda stack: stack.line.number)
        stack = earlier[at - 1] if at else None
        since = bisect.bisect_right(numbers, stack.line.number) if stack else 0
        if not (stack and run.start - since <= _MAX_BETWEEN and _goes_on(stack, lines[since : run.start])):
            stack = found.add_stack("shortened", ParsedStack(first, Part.SHOWN))
            if _is_outermost_first(run, frames, lines):
                frames.reverse()
        elif _counts_down(run):
            frames.reverse()
        stack.frames += frames
        found.claim(*(line for line, _ in run.frames))


def _runs(lines: Sequence[Line]) -> Iterator[_FrameRun]:
    run: _FrameRun | None = None
    for at, line in enumerate(lines):
        if short := parse_shorthand(line.text):
            if run and _starts_again(run, short):
                yield run
                run = None
            run = run or _FrameRun(at, at)
            run.frames.append((line, short))
            run.end = at + 1
        elif run and ELISION.fullmatch(line.text):
            run.end = at + 1
        elif (
            run
            and run.frames[-1][0] is lines[at - 1]
            and run.frames[-1][1].is_python
            and _SOURCE.match(line.text)
        ):
            run.end, run.has_source = at + 1, True
        elif run:
            yield run
            run = None
    if run:
        yield run


def _starts_again(run: _FrameRun, short: Shorthand) -> bool:
    """Whether the numbers, which rise or fall through a stack, stop doing so."""
    first, last = run.frames[0][1].number, run.frames[-1][1].number
    if short.number is None or first is None or last is None:
        return False
    return short.number == last or (short.number - last) * (last - first) < 0


def _counts_down(run: _FrameRun) -> bool:
    return len(run.numbers) > 1 and run.numbers[0] > run.numbers[-1]


def _above(run: _FrameRun, lines: Sequence[Line]) -> list[str]:
    """The few lines before a run, the nearest first."""
    return [line.text[:300] for line in reversed(lines[max(run.start - _LOOK_BACK, 0) : run.start])]


def _is_stack(run: _FrameRun, lines: Sequence[Line]) -> bool:
    shorts = [short for _, short in run.frames]
    best = max(short.evidence for short in shorts)
    if best == FrameCertainty.ENOUGH:
        return True
    above = next((text for text in _above(run, lines) if not ELISION.fullmatch(text)), "")
    introduced = bool(_INTRODUCTION.search(above) or heading(above))
    # A list that somebody has numbered from 0 has ordinary words, and no heading of a stack.
    code_like = sum(
        bool(short.line or re.search(r"_|::|[a-z][A-Z]", short.function or "")) for short in shorts
    )
    if best == FrameCertainty.SOME:
        return introduced or (len(shorts) > 1 and code_like > 0)
    near = all(0 < after - before < _MAX_STEP for before, after in pairwise([-1, *run.numbers]))
    return introduced and near and code_like > 0


def _is_traceback(run: _FrameRun, lines: Sequence[Line]) -> bool:
    """Whether to leave the run to the reader of tracebacks, which joins it to its source and its exception."""
    if not all(short.is_python for _, short in run.frames):
        return False
    after = lines[run.end].text if run.end < len(lines) else ""
    return bool(
        run.has_source
        or _AFTER_TRACEBACK_FRAME.match(after)
        or any("Traceback (most" in text for text in _above(run, lines))
        or any(
            line.text.startswith(("File ", "Cell ")) and ", in " in line.text for line, _ in run.frames[-1:]
        )
    )


def _goes_on(stack: ParsedStack, between: Sequence[Line]) -> bool:
    """Whether frames belong to a stack that another reader began. `between` has the unclaimed lines since then."""
    others = [line for line in between if not ELISION.fullmatch(line.text)]
    return (not others and stack.part != Part.RAISED) if stack.frames else len(others) < _LOOK_BACK


def _is_outermost_first(run: _FrameRun, frames: Sequence[Frame], lines: Sequence[Line]) -> bool:
    """Judge the order by the surest clue. With no clue, it is that of the tool whose wording was kept."""
    if len(run.numbers) > 1:
        return _counts_down(run)
    for text in _above(run, lines):
        if (outermost := _OUTERMOST_FIRST.search(text)) or _INNERMOST_FIRST.search(text):
            return bool(outermost)
    first, last = (bool(_OUTER.fullmatch(frame.function or "")) for frame in (frames[0], frames[-1]))
    if first != last:
        return first
    later = [short for _, short in run.frames[1:]]
    if all(short.calls for short in later) or all(short.called for short in later):
        return any(short.calls for short in later)
    if frames[0].user != frames[-1].user:  # The user's code calls a library far more often than the reverse.
        return frames[0].user
    return bool(_TRACEBACK_FRAME.match(run.frames[0][0].text))


def _frame(short: Shorthand) -> Frame:
    if short.file and short.is_python:
        return python_frame(
            short.file, short.line, short.function and short.function.partition("(")[0].strip()
        )
    return native_frame(
        short.function, library=short.library, file=short.file, line=short.line, address=short.address
    )
