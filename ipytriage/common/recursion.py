"""Shortens a recursion to one turn and a count."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..report import Frame
from .user_code import is_user_file

_LONGEST_PERIOD = 48
_FEWEST_TURNS = 4
_KEPT_AT_EACH_END = 250


def fold(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault((f.function, f.file, f.line, f.address), len(numbers)) for f in frames]
    folded: list[Frame] = []
    index = 0
    while index < len(frames):
        period, turns = _recursion_at(keys, index) if len(numbers) < len(keys) else (1, 1)
        folded += frames[index : index + period]
        if turns > 1:
            folded[-1] = replace(folded[-1], repeats=turns - 1, period=period)
        index += period * turns
    return _abridge(folded)


def _recursion_at(keys: list[int], start: int) -> tuple[int, int]:
    """The shortest run of frames that repeats from here, and how often it comes."""
    period = 0
    while keys[start] in (ahead := keys[start + period + 1 : start + _LONGEST_PERIOD + 1]):
        period += ahead.index(keys[start]) + 1
        turn, turns = keys[start : start + period], 1
        while keys[start + turns * period : start + (turns + 1) * period] == turn:
            turns += 1
        if turns >= _FEWEST_TURNS:
            return period, turns
    return 1, 1


def _abridge(frames: list[Frame]) -> tuple[Frame, ...]:
    """An irregular recursion does not fold. Keep its ends, and the user's innermost line."""
    if len(frames) <= 2 * _KEPT_AT_EACH_END + 2:
        return tuple(frames)
    inner, middle = frames[:_KEPT_AT_EACH_END], frames[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]
    line = next(([frame] for frame in middle if is_user_file(frame.file)), [])
    count = sum(1 + frame.repeats * frame.period for frame in middle) - len(line)
    gap = Frame("native", f"({count} frames left out)")
    return (*inner, *(replace(f, repeats=0, period=1) for f in line), gap, *frames[-_KEPT_AT_EACH_END:])
