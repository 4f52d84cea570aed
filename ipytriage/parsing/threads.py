"""Turns the stacks in a paste into the report's threads, and chooses the culprit among them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..common.recursion import fold
from ..common.waits import wait_in
from ..report import Frame, Outcome, Thread
from .findings import Ending, ParsedException, ParsedFindings, ParsedStack, Part

_MAX_THREADS = 256
_INTERPRETER = re.compile(r"_?PyEval_EvalFrame")


def seems_stuck(stacks: Sequence[ParsedStack]) -> bool:
    """Whether somebody took stacks from outside and found them waiting."""
    taken = [stack for stack in stacks if stack.part != Part.RAISED and stack.frames]
    shown = [stack for stack in taken if stack.part > Part.BYSTANDER] or taken
    return bool(shown) and all(wait_in(stack.frames) for stack in shown)


def build_threads(
    found: ParsedFindings, outcome: Outcome, raised: ParsedException | None, death: Ending | None
) -> tuple[Thread, ...]:
    stacks = sorted(found.stacks, key=lambda stack: stack.line.number)
    stacks = [stack for stack in stacks if stack.frames or stack.name]
    culprit = None if found.paused and not death else _culprit(stacks, outcome, raised, death)
    threads: dict[object, Thread] = {}
    if culprit:
        stacks.remove(culprit)
        if half := _other_half(culprit, stacks, raised):
            stacks.remove(half)
            culprit.frames = _interleaved([*culprit.frames, *half.frames])
        stacks.insert(0, culprit)
    for stack in stacks:
        thread = _thread(stack, outcome)
        places = tuple((frame.function, frame.file, frame.line) for frame in thread.frames)
        key = (thread.name, thread.pid, thread.tid, thread.rank, stack.line.writer.title, places)
        threads.setdefault(key, replace(thread, culprit=stack is culprit))
        if len(threads) == _MAX_THREADS:
            break
    return tuple(threads.values())


def _culprit(
    stacks: Sequence[ParsedStack], outcome: Outcome, raised: ParsedException | None, death: Ending | None
) -> ParsedStack | None:
    faulted = any(stack.part == Part.FAULTED for stack in stacks)
    if raised and raised.stack in stacks and outcome in ("raised", "interrupted") and not (death and faulted):
        return raised.stack
    # The traceback of a launcher, or of a rank that outlived the dead one, is not where it happened.
    excepted = [stack for stack in stacks if stack.part == Part.RAISED and not _is_native(stack)]
    candidates = [stack for stack in stacks if stack.part > Part.BYSTANDER and stack not in excepted]
    if not candidates and raised and raised.stack in stacks and not _in_launcher(raised.stack):
        return raised.stack
    rank = death and (death.rank if death.rank is not None else death.line.writer.rank)
    return max(
        candidates,
        key=lambda stack: (
            stack.part,
            _is_native(stack),
            stack.line.writer.rank == rank,
            len(stack.frames) > 1,
        ),
        default=None,
    )


def _in_launcher(stack: ParsedStack | None) -> bool:
    return bool(stack and any(frame.function == "launch_agent" for frame in stack.frames))


def _is_native(stack: ParsedStack) -> bool:
    return bool(stack.frames) and all(frame.kind == "native" for frame in stack.frames)


def _other_half(
    culprit: ParsedStack, others: Sequence[ParsedStack], raised: ParsedException | None
) -> ParsedStack | None:
    """The culprit's stack in the other language, such as faulthandler's beside gdb's, or c10's in a traceback."""
    kinds = {frame.kind for frame in culprit.frames}
    halves = [
        stack
        for stack in others
        if stack.part == culprit.part
        and stack.line.writer == culprit.line.writer
        and stack.frames
        and not kinds & {frame.kind for frame in stack.frames}
    ]
    if culprit.part == Part.RAISED:
        is_traceback = raised and raised.stack is culprit
        halves = [s for s in halves if raised and is_traceback and 0 < s.line.number - raised.line.number < 8]
    return min(halves, key=lambda stack: abs(stack.line.number - culprit.line.number), default=None)


def _interleaved(frames: Sequence[Frame]) -> list[Frame]:
    """Put the Python frames where the native stack first enters the interpreter."""
    native = [frame for frame in frames if frame.kind == "native"]
    python = [frame for frame in frames if frame.kind == "python"]
    at = next((i for i, frame in enumerate(native) if _INTERPRETER.match(frame.function or "")), len(native))
    return [*native[:at], *python, *native[at:]]


def _thread(stack: ParsedStack, outcome: Outcome) -> Thread:
    frames = fold(stack.frames)
    running = stack.part >= Part.RAISED and outcome not in ("hung", "interrupted")
    writer = stack.line.writer
    return Thread(
        name=stack.name or (writer.title if writer.rank is None and not writer.pid else None) or None,
        pid=stack.pid or writer.pid,
        tid=stack.tid,
        frames=frames,
        rank=writer.rank,
        holds_gil=stack.holds_gil,
        wait=None if running else wait_in(frames),
    )
