"""DWARF expressions, by which signal frames and functions that realign the stack say where things are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from .cursor import Cursor, MalformedError

MASK = 2**64 - 1
_MOST_STEPS = 200
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda value, bits: value << min(bits, 64),
    0x25: operator.rshift,
    0x27: operator.xor,
    0x29: operator.eq,
    0x2A: operator.ge,
    0x2B: operator.gt,
    0x2C: operator.le,
    0x2D: operator.lt,
    0x2E: operator.ne,
}


def evaluate(
    code: bytes, registers: Mapping[int, int], load: Callable[[int], int | None], *start: int
) -> int:
    cursor, stack = Cursor(code), list(start)
    try:
        for _ in range(_MOST_STEPS):
            if cursor.done:
                return stack[-1]
            _step(cursor, stack, registers, load)
    except (IndexError, KeyError):
        raise MalformedError from None
    raise MalformedError


def _step(
    cursor: Cursor, stack: list[int], registers: Mapping[int, int], load: Callable[[int], int | None]
) -> None:
    code = cursor.number(1)
    if 0x30 <= code <= 0x4F:  # A literal.
        value: int | None = code - 0x30
    elif 0x70 <= code <= 0x8F or code == 0x92:  # A register, and an offset.
        value = registers[cursor.leb() if code == 0x92 else code - 0x70] + cursor.leb(signed=True)
    elif 0x08 <= code <= 0x0F:
        value = cursor.number(1 << (code - 8) // 2, signed=bool(code & 1))
    elif code in (0x10, 0x11):
        value = cursor.leb(signed=code == 0x11)
    elif code == 0x06:
        value = load(stack.pop())
    elif code in (0x12, 0x14):  # dup and over
        value = stack[-1 if code == 0x12 else -2]
    elif code == 0x16:  # swap
        value = stack.pop(-2)
    elif code == 0x23:
        value = stack.pop() + cursor.leb()
    elif code in _BINARY:
        value = _BINARY[code](stack.pop(-2), stack.pop())
    elif code == 0x13:  # drop
        stack.pop()
        return
    elif code in (0x28, 0x2F):  # A branch, and a jump.
        distance = cursor.number(2, signed=True)
        cursor.at += distance if code == 0x2F or stack.pop() else 0
        return
    else:
        value = None
    if value is None:
        raise MalformedError
    stack.append(value & MASK)
