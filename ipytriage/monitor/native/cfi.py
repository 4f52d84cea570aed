"""Call frame information: from a library's .eh_frame, the rule that leads from an address to its caller."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .cursor import Cursor, MalformedError

Read = Callable[[int, int], bytes]
# How a register is recovered, and the offset, register or expression for that.
SAVED, VALUE, REGISTER, SAVED_BY, VALUE_BY, UNDEFINED = range(6)
Recovery = tuple[int, int, bytes]

_SORTED_TABLE = 0x3B  # Pairs of 32-bit offsets from the header, the only form that linkers write.
_LONGEST_ENTRY = 2**20


@dataclass
class Rule:
    start: int  # Of the function, from the library's load address.
    return_column: int
    is_signal_frame: bool
    base: int = -1  # The frame's address is this register plus `offset`, unless there is an `expression`.
    offset: int = 0
    expression: bytes = b""
    registers: dict[int, Recovery] = field(default_factory=dict)


@dataclass(frozen=True)
class _Common:
    code_unit: int
    data_unit: int
    return_column: int
    encoding: int
    augmentation: bytes
    program: bytes


def find_rule(read: Read, header: int, offset: int) -> Rule | None:
    """`read` and both numbers count from the library's load address."""
    try:
        entry = _search(read, header, offset)
        if entry is None:
            return None
        cursor = _entry(read, entry)
        common = _common(_entry(read, cursor.address - cursor.number(4)))
        start, size = cursor.pointer(common.encoding), cursor.pointer(common.encoding & 0x0F)
        if not start <= offset < start + size:
            return None
        if common.augmentation.startswith(b"z"):
            cursor.take(cursor.leb())
        rule = Rule(start, common.return_column, b"S" in common.augmentation)
        rule = _run(Cursor(common.program), common, rule, {}, offset)
        return _run(Cursor(cursor.rest()), common, rule, dict(rule.registers), offset)
    except (MalformedError, struct.error):
        return None


def _search(read: Read, header: int, offset: int) -> int | None:
    cursor = Cursor(read(header, 24), header)
    version, pointer_form, count_form, table_form = cursor.take(4)
    if version != 1 or table_form != _SORTED_TABLE:
        return None
    cursor.pointer(pointer_form)
    count, table = min(cursor.pointer(count_form), 2**31), header + cursor.at

    def pair(index: int) -> tuple[int, ...]:
        return struct.unpack("<ii", read(table + index * 8, 8))

    index = bisect.bisect_right(range(count), offset - header, key=lambda index: pair(index)[0])
    return header + pair(index - 1)[1] if index else None


def _entry(read: Read, address: int) -> Cursor:
    size = Cursor(read(address, 4)).number(4)
    if size > _LONGEST_ENTRY:
        raise MalformedError
    return Cursor(read(address + 4, size), address + 4)


def _common(cursor: Cursor) -> _Common:
    cursor.take(4)
    version, augmentation = cursor.number(1), cursor.text()
    code_unit, data_unit = cursor.leb(), cursor.leb(signed=True)
    column, encoding = cursor.number(1) if version == 1 else cursor.leb(), 0
    if augmentation.startswith(b"z"):
        data = Cursor(cursor.take(cursor.leb()))
        for letter in augmentation.decode("latin-1"):
            if letter == "R":
                encoding = data.number(1)
            elif letter == "L":
                data.take(1)
            elif letter == "P":
                data.pointer(data.number(1))
    return _Common(code_unit, data_unit, column, encoding, augmentation, cursor.rest())


def _run(cursor: Cursor, common: _Common, rule: Rule, initial: dict[int, Recovery], target: int) -> Rule:
    location, remembered = rule.start, []
    while not cursor.done:
        code = cursor.number(1)
        if code >> 6 == 1 or code in (2, 3, 4):
            location += common.code_unit * (code & 63 if code >> 6 else cursor.number(1 << code - 2))
            if location > target:
                break
        elif code >> 6 == 3 or code in (6, 8):  # As at the function's start, or unchanged.
            register = code & 63 if code >> 6 else cursor.leb()
            rule.registers.pop(register, None)
            if code != 8 and register in initial:
                rule.registers[register] = initial[register]
        elif code == 0x0A:
            remembered.append(replace(rule, registers=dict(rule.registers)))
        elif code == 0x0B and remembered:
            rule = remembered.pop()
        elif code in (0x0C, 0x0D, 0x0E, 0x0F, 0x12, 0x13):
            _define_frame(code, cursor, common, rule)
        elif code == 0x2E:  # The size of the arguments.
            cursor.leb()
        elif code not in (0, 0x2D):  # Padding, and the signing of a return address.
            register = code & 63 if code >> 6 else cursor.leb()
            rule.registers[register] = _recovery(5 if code >> 6 else code, cursor, common)
    return rule


def _define_frame(code: int, cursor: Cursor, common: _Common, rule: Rule) -> None:
    if code == 0x0F:
        rule.expression = cursor.take(cursor.leb())
    if code in (0x0C, 0x0D, 0x12):
        rule.base, rule.expression = cursor.leb(), b""
    if code in (0x0C, 0x0E):
        rule.offset = cursor.leb()
    if code in (0x12, 0x13):
        rule.offset = cursor.leb(signed=True) * common.data_unit


def _recovery(code: int, cursor: Cursor, common: _Common) -> Recovery:
    if code in (0x05, 0x11, 0x14, 0x15):
        return (
            SAVED if code < 0x14 else VALUE,
            cursor.leb(signed=code in (0x11, 0x15)) * common.data_unit,
            b"",
        )
    if code in (0x10, 0x16):
        return SAVED_BY if code == 0x10 else VALUE_BY, 0, cursor.take(cursor.leb())
    if code == 0x09:
        return REGISTER, cursor.leb(), b""
    if code == 0x07:
        return UNDEFINED, 0, b""
    raise MalformedError
