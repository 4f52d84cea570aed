"""DWARF call frame information: the rules in a library's .eh_frame that lead from an address to its caller's frame.

The names are those of DWARF 5, sections 6.4 and 7.24 (DW_CFA_*) and 2.5 and 7.7.1 (DW_OP_*), and of the Linux
Standard Base's chapter on exception frames (DW_EH_PE_*). The CFA, or canonical frame address, is the value that the
stack pointer had in the caller.
"""

from __future__ import annotations

import bisect
import operator
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

# A pointer's encoding has its format in the low four bits, and what it is relative to in the next three.
DW_EH_PE_absptr, DW_EH_PE_uleb128, DW_EH_PE_sleb128 = 0x00, 0x01, 0x09
DW_EH_PE_udata2, DW_EH_PE_udata4, DW_EH_PE_udata8 = 0x02, 0x03, 0x04
DW_EH_PE_sdata2, DW_EH_PE_sdata4, DW_EH_PE_sdata8 = 0x0A, 0x0B, 0x0C
DW_EH_PE_signed, DW_EH_PE_pcrel, DW_EH_PE_datarel = 0x08, 0x10, 0x30
_FORMAT_BITS, _RELATIVE_BITS = 0x0F, 0x70
_POINTER_SIZES = {
    **dict.fromkeys((DW_EH_PE_udata2, DW_EH_PE_sdata2), 2),
    **dict.fromkeys((DW_EH_PE_udata4, DW_EH_PE_sdata4), 4),
    **dict.fromkeys((DW_EH_PE_udata8, DW_EH_PE_sdata8, DW_EH_PE_absptr), 8),
}

# The first three instructions keep an operand in the low six bits of their opcode.
DW_CFA_advance_loc, DW_CFA_offset, DW_CFA_restore, _OPERAND_BITS = 0x40, 0x80, 0xC0, 0x3F
DW_CFA_nop, DW_CFA_advance_loc1, DW_CFA_advance_loc2, DW_CFA_advance_loc4 = 0x00, 0x02, 0x03, 0x04
DW_CFA_offset_extended, DW_CFA_restore_extended, DW_CFA_undefined = 0x05, 0x06, 0x07
DW_CFA_same_value, DW_CFA_register, DW_CFA_remember_state, DW_CFA_restore_state = 0x08, 0x09, 0x0A, 0x0B
DW_CFA_def_cfa, DW_CFA_def_cfa_register, DW_CFA_def_cfa_offset = 0x0C, 0x0D, 0x0E
DW_CFA_def_cfa_expression, DW_CFA_expression, DW_CFA_offset_extended_sf = 0x0F, 0x10, 0x11
DW_CFA_def_cfa_sf, DW_CFA_def_cfa_offset_sf = 0x12, 0x13
DW_CFA_val_offset, DW_CFA_val_offset_sf, DW_CFA_val_expression = 0x14, 0x15, 0x16
DW_CFA_AARCH64_negate_ra_state, DW_CFA_GNU_args_size = 0x2D, 0x2E
_ADVANCE_SIZES = {DW_CFA_advance_loc1: 1, DW_CFA_advance_loc2: 2, DW_CFA_advance_loc4: 4}

DW_OP_deref, DW_OP_const1u, DW_OP_const8s, DW_OP_constu, DW_OP_consts = 0x06, 0x08, 0x0F, 0x10, 0x11
DW_OP_dup, DW_OP_drop, DW_OP_over, DW_OP_swap = 0x12, 0x13, 0x14, 0x16
DW_OP_and, DW_OP_minus, DW_OP_mul, DW_OP_or, DW_OP_plus = 0x1A, 0x1C, 0x1E, 0x21, 0x22
DW_OP_plus_uconst, DW_OP_shl, DW_OP_shr, DW_OP_xor, DW_OP_bra = 0x23, 0x24, 0x25, 0x27, 0x28
DW_OP_eq, DW_OP_ge, DW_OP_gt, DW_OP_le, DW_OP_lt, DW_OP_ne = 0x29, 0x2A, 0x2B, 0x2C, 0x2D, 0x2E
DW_OP_skip, DW_OP_lit0, DW_OP_lit31 = 0x2F, 0x30, 0x4F
DW_OP_breg0, DW_OP_breg31, DW_OP_bregx = 0x70, 0x8F, 0x92
_BINARY: dict[int, Callable[[int, int], int]] = {
    DW_OP_and: operator.and_,
    DW_OP_minus: operator.sub,
    DW_OP_mul: operator.mul,
    DW_OP_or: operator.or_,
    DW_OP_plus: operator.add,
    DW_OP_shl: lambda value, bits: value << min(bits, 64),
    DW_OP_shr: operator.rshift,
    DW_OP_xor: operator.xor,
    DW_OP_eq: operator.eq,
    DW_OP_ge: operator.ge,
    DW_OP_gt: operator.gt,
    DW_OP_le: operator.le,
    DW_OP_lt: operator.lt,
    DW_OP_ne: operator.ne,
}

_LONGEST_ENTRY = 2**20
_MOST_OPERATIONS = 200

Read = Callable[[int, int], bytes]  # It takes an offset and a size.
Load = Callable[[int], int | None]  # It gives the word at an address, or None if that cannot be read.
# The DW_CFA_* instruction that says how a register is recovered, its offset or register, and its expression.
RegisterRule = tuple[int, int, bytes]


class MalformedError(Exception):
    """A table is cut short, or holds something that this reader does not know."""


@dataclass
class Rule:
    """The row of the call frame table that applies at one address."""

    start: int  # The function's offset from the library's load address.
    return_column: int
    is_signal_frame: bool
    # The CFA is the value of the expression if there is one, and otherwise this register plus this offset.
    cfa_register: int = -1
    cfa_offset: int = 0
    cfa_expression: bytes = b""
    registers: dict[int, RegisterRule] = field(default_factory=dict)

    def cfa(self, registers: Mapping[int, int], load: Load) -> int:
        if self.cfa_expression:
            return evaluate(self.cfa_expression, registers, load)
        return registers[self.cfa_register] + self.cfa_offset

    def apply(self, registers: Mapping[int, int], stack_pointer: int, load: Load) -> dict[int, int]:
        """Return the caller's registers, leaving out those that cannot be recovered."""
        cfa = self.cfa(registers, load)
        caller = {**registers, stack_pointer: cfa}
        for register, (kind, number, expression) in self.registers.items():
            if kind == DW_CFA_offset:
                value = load(cfa + number)
            elif kind == DW_CFA_val_offset:
                value = cfa + number
            elif kind == DW_CFA_register:
                value = registers.get(number)
            elif kind == DW_CFA_undefined:
                value = None
            else:
                value = evaluate(expression, registers, load, cfa)
                value = load(value) if kind == DW_CFA_expression else value
            if value is None:
                caller.pop(register, None)
            else:
                caller[register] = value
        return caller


@dataclass(frozen=True)
class _Cie:
    """A common information entry, which holds what the entries of many functions share."""

    code_alignment: int
    data_alignment: int
    return_column: int
    encoding: int
    augmentation: bytes
    initial_instructions: bytes


class _ByteCursor:
    def __init__(self, data: bytes, address: int = 0) -> None:
        self.data, self.address, self.at = data, address, 0

    @property
    def done(self) -> bool:
        return self.at >= len(self.data)

    def take(self, size: int) -> bytes:
        if size < 0 or self.at < 0 or self.at + size > len(self.data):
            raise MalformedError
        self.at += size
        return self.data[self.at - size : self.at]

    def rest(self) -> bytes:
        return self.take(len(self.data) - self.at)

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb128(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise MalformedError

    def block(self) -> bytes:
        return self.take(self.leb128())

    def string(self) -> bytes:
        return self.take(self.data.find(0, self.at) + 1 - self.at)[:-1]

    def pointer(self, encoding: int) -> int:
        bases = {DW_EH_PE_pcrel: self.address + self.at, DW_EH_PE_datarel: self.address}
        base, form = bases.get(encoding & _RELATIVE_BITS, 0), encoding & _FORMAT_BITS
        signed = bool(form & DW_EH_PE_signed)
        if form in (DW_EH_PE_uleb128, DW_EH_PE_sleb128):
            return base + self.leb128(signed)
        if form not in _POINTER_SIZES:
            raise MalformedError
        return base + self.number(_POINTER_SIZES[form], signed)


def find_rule(read: Read, header: int, offset: int) -> Rule | None:
    """`header` is the place of .eh_frame_hdr. It, `offset` and `read` count from the library's load address."""
    try:
        address = _find_fde(read, header, offset)
        if address is None:
            return None
        fde = _entry(read, address)
        cie = _parse_cie(_entry(read, fde.address - fde.number(4)))
        start, size = fde.pointer(cie.encoding), fde.pointer(cie.encoding & _FORMAT_BITS)
        if not start <= offset < start + size:
            return None
        if cie.augmentation.startswith(b"z"):
            fde.block()
        rule = Rule(start, cie.return_column, b"S" in cie.augmentation)
        rule = _run(_ByteCursor(cie.initial_instructions), cie, rule, {}, offset)
        return _run(_ByteCursor(fde.rest()), cie, rule, dict(rule.registers), offset)
    except (MalformedError, struct.error):
        return None


def _find_fde(read: Read, header: int, offset: int) -> int | None:
    """Search the header's sorted table for the frame description entry of the last function that starts in time."""
    cursor = _ByteCursor(read(header, 24), header)
    version, pointer_encoding, count_encoding, table_encoding = cursor.take(4)
    if version != 1 or table_encoding != DW_EH_PE_datarel | DW_EH_PE_sdata4:  # Linkers write no other form.
        return None
    cursor.pointer(pointer_encoding)
    count, table = min(cursor.pointer(count_encoding), 2**31), header + cursor.at

    def pair(index: int) -> tuple[int, ...]:
        return struct.unpack("<ii", read(table + index * 8, 8))

    index = bisect.bisect_right(range(count), offset - header, key=lambda index: pair(index)[0])
    return header + pair(index - 1)[1] if index else None


def _entry(read: Read, address: int) -> _ByteCursor:
    size = _ByteCursor(read(address, 4)).number(4)
    if size > _LONGEST_ENTRY:
        raise MalformedError
    return _ByteCursor(read(address + 4, size), address + 4)


def _parse_cie(cursor: _ByteCursor) -> _Cie:
    cursor.take(4)
    version, augmentation = cursor.number(1), cursor.string()
    code_alignment, data_alignment = cursor.leb128(), cursor.leb128(signed=True)
    column, encoding = cursor.number(1) if version == 1 else cursor.leb128(), DW_EH_PE_absptr
    if augmentation.startswith(b"z"):
        data = _ByteCursor(cursor.block())
        for letter in augmentation.decode("latin-1"):
            if letter == "R":
                encoding = data.number(1)
            elif letter == "L":
                data.take(1)
            elif letter == "P":
                data.pointer(data.number(1))
    return _Cie(code_alignment, data_alignment, column, encoding, augmentation, cursor.rest())


def _run(cursor: _ByteCursor, cie: _Cie, rule: Rule, initial: dict[int, RegisterRule], target: int) -> Rule:
    """Follow call frame instructions until they pass the address `target`."""
    location, remembered = rule.start, []
    while not cursor.done:
        opcode, operand = cursor.number(1), 0
        if opcode > _OPERAND_BITS:
            opcode, operand = opcode & ~_OPERAND_BITS, opcode & _OPERAND_BITS
        if opcode == DW_CFA_advance_loc or opcode in _ADVANCE_SIZES:
            delta = operand if opcode == DW_CFA_advance_loc else cursor.number(_ADVANCE_SIZES[opcode])
            location += cie.code_alignment * delta
            if location > target:
                break
        elif opcode in (DW_CFA_restore, DW_CFA_restore_extended, DW_CFA_same_value):
            register = operand if opcode == DW_CFA_restore else cursor.leb128()
            rule.registers.pop(register, None)
            if opcode != DW_CFA_same_value and register in initial:
                rule.registers[register] = initial[register]
        elif opcode == DW_CFA_remember_state:
            remembered.append(replace(rule, registers=dict(rule.registers)))
        elif opcode == DW_CFA_restore_state and remembered:
            rule = remembered.pop()
        elif opcode in (DW_CFA_def_cfa, DW_CFA_def_cfa_sf, DW_CFA_def_cfa_register):
            rule.cfa_register, rule.cfa_expression = cursor.leb128(), b""
            if opcode != DW_CFA_def_cfa_register:
                rule.cfa_offset = _cfa_offset(cursor, cie, opcode == DW_CFA_def_cfa_sf)
        elif opcode in (DW_CFA_def_cfa_offset, DW_CFA_def_cfa_offset_sf):
            rule.cfa_offset = _cfa_offset(cursor, cie, opcode == DW_CFA_def_cfa_offset_sf)
        elif opcode == DW_CFA_def_cfa_expression:
            rule.cfa_expression = cursor.block()
        elif opcode == DW_CFA_GNU_args_size:
            cursor.leb128()
        elif opcode not in (DW_CFA_nop, DW_CFA_AARCH64_negate_ra_state):
            register = operand if opcode == DW_CFA_offset else cursor.leb128()
            rule.registers[register] = _register_rule(opcode, cursor, cie)
    return rule


def _cfa_offset(cursor: _ByteCursor, cie: _Cie, is_factored: bool) -> int:
    return cursor.leb128(signed=True) * cie.data_alignment if is_factored else cursor.leb128()


def _register_rule(opcode: int, cursor: _ByteCursor, cie: _Cie) -> RegisterRule:
    if opcode in (DW_CFA_offset, DW_CFA_offset_extended, DW_CFA_offset_extended_sf):
        return DW_CFA_offset, cursor.leb128(opcode == DW_CFA_offset_extended_sf) * cie.data_alignment, b""
    if opcode in (DW_CFA_val_offset, DW_CFA_val_offset_sf):
        return DW_CFA_val_offset, cursor.leb128(opcode == DW_CFA_val_offset_sf) * cie.data_alignment, b""
    if opcode in (DW_CFA_expression, DW_CFA_val_expression):
        return opcode, 0, cursor.block()
    if opcode == DW_CFA_register:
        return opcode, cursor.leb128(), b""
    if opcode == DW_CFA_undefined:
        return opcode, 0, b""
    raise MalformedError


def evaluate(expression: bytes, registers: Mapping[int, int], load: Load, *pushed: int) -> int:
    """Evaluate a DWARF expression. Signal frames have them, and so do functions that realign the stack."""
    cursor, stack = _ByteCursor(expression), list(pushed)
    try:
        for _ in range(_MOST_OPERATIONS):
            if cursor.done:
                return stack[-1]
            _operate(cursor, stack, registers, load)
    except (IndexError, KeyError):
        raise MalformedError from None
    raise MalformedError


def _operate(cursor: _ByteCursor, stack: list[int], registers: Mapping[int, int], load: Load) -> None:
    opcode = cursor.number(1)
    value: int | None = None
    if DW_OP_lit0 <= opcode <= DW_OP_lit31:
        value = opcode - DW_OP_lit0
    elif DW_OP_breg0 <= opcode <= DW_OP_breg31 or opcode == DW_OP_bregx:
        register = cursor.leb128() if opcode == DW_OP_bregx else opcode - DW_OP_breg0
        value = registers[register] + cursor.leb128(signed=True)
    elif DW_OP_const1u <= opcode <= DW_OP_const8s:  # These come in pairs, for 1, 2, 4 and 8 bytes.
        power, signed = divmod(opcode - DW_OP_const1u, 2)
        value = cursor.number(2**power, bool(signed))
    elif opcode in (DW_OP_constu, DW_OP_consts):
        value = cursor.leb128(signed=opcode == DW_OP_consts)
    elif opcode == DW_OP_deref:
        value = load(stack.pop())
    elif opcode in (DW_OP_dup, DW_OP_over):
        value = stack[-1 if opcode == DW_OP_dup else -2]
    elif opcode == DW_OP_swap:
        value = stack.pop(-2)
    elif opcode == DW_OP_plus_uconst:
        value = stack.pop() + cursor.leb128()
    elif opcode in _BINARY:
        value = _BINARY[opcode](stack.pop(-2), stack.pop())
    elif opcode == DW_OP_drop:
        stack.pop()
        return
    elif opcode in (DW_OP_bra, DW_OP_skip):
        distance = cursor.number(2, signed=True)
        cursor.at += distance if opcode == DW_OP_skip or stack.pop() else 0
        return
    if value is None:
        raise MalformedError
    stack.append(value % 2**64)
