"""Unwinds a thread's native stack, from its registers to the addresses of its frames."""

from __future__ import annotations

from typing import NamedTuple

from .dwarf import MalformedError, Rule
from .images import Images
from .machine import PC, Machine
from .memory import RemoteMemory

Registers = dict[int, int]

_MOST_FRAMES = 300_000
_MOST_SIGNAL_FRAMES = 16
_ARM_SIGRETURN = bytes.fromhex(
    "681180d2010000d4"
)  # These bytes are `mov x8, #__NR_rt_sigreturn` and `svc #0`.
# In aarch64's `struct rt_sigframe`, the registers follow siginfo, the head of ucontext and the fault's address.
_ARM_SAVED_REGISTERS = 312


class Step(NamedTuple):
    pc: int
    sp: int
    inside: int  # An address within the function. A return address may already be in the next one.


def unwind(registers: Registers, machine: Machine, images: Images, memory: RemoteMemory) -> list[Step]:
    """List the frames, innermost first. A damaged stack ends the list early."""
    steps: list[Step] = []
    interrupted, signals = True, 0
    while len(steps) < _MOST_FRAMES and signals < _MOST_SIGNAL_FRAMES:
        pc, sp = registers[PC], registers[machine.sp]
        steps.append(Step(pc, sp, pc if interrupted else pc - 1))
        rule = images.locate(steps[-1].inside)[1]
        try:
            if machine.link and not interrupted and memory.read(pc, 8) == _ARM_SIGRETURN:
                caller, is_signal = _arm_signal_frame(sp, memory), True
            elif rule:
                caller, is_signal = _by_rule(rule, registers, machine, memory), rule.is_signal_frame
            else:
                caller, is_signal = _by_guess(registers, machine, images, memory, interrupted), False
        except (MalformedError, KeyError):
            break
        # Each caller is further up the stack, which is what makes this loop end.
        stays = caller[machine.sp] == sp and interrupted
        if not is_signal and (not caller[PC] or not (caller[machine.sp] > sp or stays)):
            break
        if not is_signal and not images.locate(caller[PC] - 1)[0] and not images.is_code(caller[PC] - 1):
            break
        registers, interrupted, signals = caller, is_signal, signals + is_signal
    return steps


def _by_rule(rule: Rule, registers: Registers, machine: Machine, memory: RemoteMemory) -> Registers:
    caller = rule.apply(registers, machine.sp, memory.stack_word)
    caller[PC] = caller.pop(rule.return_column) & machine.address_mask
    if machine.sp not in caller:
        raise MalformedError
    return caller


def _by_guess(
    registers: Registers, machine: Machine, images: Images, memory: RemoteMemory, interrupted: bool
) -> Registers:
    """With no table, assume a call that has just been made, as through a null pointer, or else a frame pointer."""
    sp = registers[machine.sp]
    if interrupted:
        address = registers[machine.link] if machine.link else memory.stack_word(sp)
        if address and images.is_code(address):
            return {**registers, PC: address, machine.sp: sp if machine.link else sp + 8}
    frame = registers[machine.fp]
    outer, address = memory.stack_word(frame), memory.stack_word(frame + 8)
    if outer is None or address is None:
        raise MalformedError
    return {PC: address & machine.address_mask, machine.sp: frame + 16, machine.fp: outer}


def _arm_signal_frame(sp: int, memory: RemoteMemory) -> Registers:
    """Read the registers that Linux saved for a signal handler, since its aarch64 trampoline has no unwind table."""
    values = (memory.stack_word(sp + _ARM_SAVED_REGISTERS + 8 * index) or 0 for index in range(33))
    return dict(zip([*range(32), PC], values, strict=True))
