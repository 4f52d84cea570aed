"""Shortens deep stacks, whether they were read live, pasted or saved.

A recursion becomes one turn and a count. A stack that is still too deep then loses its middle.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..report import Frame
from .user_code import is_user_file

_LONGEST_PERIOD = 64
_FEWEST_TURNS = 4
_GAP = re.compile(r"\((\d{1,18}) frames left out\)")


def fold(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """The stack as a report holds it."""
    return abridge(fold_recursion(frames), 250)


def fold_recursion(frames: Sequence[Frame]) -> list[Frame]:
    """Keep one turn of each recursion, and count the other turns in its last frame."""
    keys = _keys(frames)
    if len(set(keys)) == len(keys):
        return list(frames)
    folded: list[Frame] = []
    index = 0
    while index < len(frames):
        period, turns = _recursion_at(keys, index)
        folded += frames[index : index + period]
        if turns > 1:
            folded[-1] = replace(folded[-1], repeats=turns - 1, period=period)
        index += period * turns
    return folded


def _keys(frames: Sequence[Frame]) -> list[int]:
    """A number for each frame, which is equal for frames at the same place in the code."""
    numbers: dict[Hashable, int] = {}
    keys = [
        numbers.setdefault((f.function, f.file, f.line, f.library, f.offset, f.address), len(numbers))
        for f in frames
    ]
    # Counts cannot nest, so the frames of a turn that is already folded get keys that match no other.
    turn_start = len(frames)
    for index in reversed(range(len(frames))):
        if frames[index].repeats:
            turn_start = min(turn_start, index + 1 - frames[index].period)
        if index >= turn_start:
            keys[index] = -1 - index
    return keys


def _recursion_at(keys: list[int], start: int) -> tuple[int, int]:
    """The period and the number of turns of the recursion that covers the most frames from `start` on."""
    best, covered, period = (1, 1), 1, 0
    # Once a recursion covers two of the longest periods, any other period here is a multiple of its own.
    while covered < 2 * _LONGEST_PERIOD:
        ahead = keys[start + period + 1 : start + _LONGEST_PERIOD + 1]
        if keys[start] not in ahead:
            break
        period += ahead.index(keys[start]) + 1
        turn, turns = keys[start : start + period], 1
        while keys[start + turns * period : start + (turns + 1) * period] == turn:
            turns += 1
        if turns >= _FEWEST_TURNS and period * turns > covered:
            best, covered = (period, turns), period * turns
    return best


def abridge(frames: Sequence[Frame], kept: int) -> tuple[Frame, ...]:
    """Keep this many frames at each end, and the user's innermost frame between them. Gaps count the rest."""
    if len(frames) <= 2 * kept + 3:
        return tuple(frames)
    middle = frames[kept:-kept]
    # A live stack is folded before `Frame.user` is set, so the file's name is asked too.
    users = (i for i, f in enumerate(middle) if f.kind == "python" and (f.user or is_user_file(f.file)))
    if (at := next(users, None)) is None:
        return (*frames[:kept], *_gap(middle), *frames[-kept:])
    mine, beyond = replace(middle[at], repeats=0, period=1), middle[at + 1 :]
    return (*frames[:kept], *_gap(middle[:at]), mine, *_gap(beyond, _depth(middle[at]) - 1), *frames[-kept:])


def frames_left_out(frame: Frame) -> int | None:
    """How many frames this one stands for, if it is a gap that `abridge` left."""
    gap = _GAP.fullmatch(frame.function or "")
    return int(gap[1]) if gap else None


def _gap(frames: Sequence[Frame], more: int = 0) -> list[Frame]:
    count = sum(map(_depth, frames)) + more
    return [Frame("native", f"({count} frames left out)")] if count else []


def _depth(frame: Frame) -> int:
    return frames_left_out(frame) or 1 + frame.repeats * frame.period
