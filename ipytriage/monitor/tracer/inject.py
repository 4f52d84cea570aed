"""Injects system calls into a stopped x86-64 thread."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator

from ...common.logs import suppress
from ...common.maps import Maps, read_maps
from ...common.protocol import MAILBOX_BODY, MAILBOX_SIZE
from ...common.syscalls import Argument
from ..native.machine import X86_64
from ..native.memory import RemoteMemory
from . import ptrace, registers
from .registers import UserRegisters
from .threads import PtraceStop, Stops

EVERY_SIGNAL = 2**64 - 1
_SYSCALL_STOP = signal.SIGTRAP | 0x80  # PTRACE_O_TRACESYSGOOD sets this bit.
_SYSCALL_INSTRUCTION = b"\x0f\x05"
_ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_NUMBERS = {**X86_64.calls, "eventfd": X86_64.calls["eventfd2"]}  # Callers use the C library's names.
_MOST_SEARCHED = 2**18
_ACTION_SIZE, _MASK_SIZE = (
    32,
    8,
)  # The sizes of Linux's `struct sigaction`, which starts with the handler, and of its `sigset_t`.
_RED_ZONE = 128
_STACK_REACH = 2**20


class Tracee:
    """A stopped thread that can make system calls. Unless it belongs to a copy, make them inside `borrowed`."""

    def __init__(self, tid: int, stops: Stops, saved: UserRegisters, instruction: int, mailbox: int) -> None:
        """`instruction` is the address of any `syscall` in the process."""
        self.pid = tid
        self._stops, self._saved, self._instruction, self._mailbox = stops, saved, instruction, mailbox
        self._meanwhile: Callable[[], object] | None = None

    def __call__(self, name: str, *arguments: Argument) -> int:
        """Raises ProcessLookupError if the thread has been killed."""
        values, place = [], self._mailbox + MAILBOX_BODY
        for argument in arguments:
            values.append(argument if isinstance(argument, int) else place)
            if not isinstance(argument, int):
                self.write(place, argument)
                place += len(argument) + -len(argument) % 16
        while (result := self._step(name, values)) == -registers.ERESTARTNOINTR:
            pass
        for argument, address in zip(arguments, values, strict=True):
            if isinstance(argument, bytearray):
                argument[:] = self.read(address, len(argument))
        return result

    def clone(
        self, saved: UserRegisters, flags: int, *arguments: int, meanwhile: Callable[[], object] | None = None
    ) -> Tracee:
        """Make a new thread or process, and leave it stopped. `meanwhile` is called while Linux makes the copy."""
        self._meanwhile = meanwhile
        tid = self("clone", flags, *arguments)
        if tid < 0:
            raise OSError(-tid, os.strerror(-tid))
        self._stops.wait_for(tid)
        return Tracee(tid, self._stops, saved, self._instruction, self._mailbox)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Restore the thread's state after the block. If the monitor dies in the block, the thread is lost."""
        mask = registers.read_signal_mask(self.pid)
        registers.write_signal_mask(self.pid, EVERY_SIGNAL)
        try:
            yield
        finally:
            # Linux restarts the thread's interrupted call only on the way out of another stop.
            ptrace.request(ptrace.PTRACE_INTERRUPT, self.pid)
            with suppress(OSError):
                registers.write(self.pid, self._saved)
                registers.write_signal_mask(self.pid, mask)

    def park(self) -> None:
        """Let the tracee outlive the monitor. It would then sleep in `pause` until another tracer seized it."""
        self.prepare("pause", [])
        ptrace.request(ptrace.PTRACE_SETOPTIONS, self.pid, 0)

    def unpark(self) -> None:
        ptrace.request(ptrace.PTRACE_SETOPTIONS, self.pid, ptrace.FOR_COPIES)

    def exit(self) -> None:
        """End this thread alone."""
        self.prepare("exit", [0])
        ptrace.request(ptrace.PTRACE_DETACH, self.pid)

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, data: bytes | bytearray) -> None:
        if address < self._mailbox + MAILBOX_SIZE < address + len(data):
            raise OSError(errno.E2BIG, "the mailbox is too small")
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def prepare(self, name: str, values: list[int]) -> None:
        """Set the registers so that the thread makes this call when it next runs."""
        call = self._saved.copy()
        call.rip, call.rax, call.orig_rax = self._instruction, _NUMBERS[name], -1
        for register, value in zip(_ARGUMENT_REGISTERS, values, strict=False):
            setattr(call, register, value)
        registers.write(self.pid, call)

    def _step(self, name: str, values: list[int]) -> int:
        self.prepare(name, values)
        self._run_to_next_call_stop()
        meanwhile, self._meanwhile = self._meanwhile, None
        self._run_to_next_call_stop(meanwhile)
        return int(registers.read(self.pid).rax)

    def _run_to_next_call_stop(self, meanwhile: Callable[[], object] | None = None) -> None:
        """The thread stops once as it enters a call, and once as it leaves it."""
        while True:
            # PTRACE_SINGLESTEP would be simpler, but if the monitor died in a step, its trap would kill the tracee.
            ptrace.require(ptrace.PTRACE_SYSCALL, self.pid)
            if meanwhile:
                meanwhile()
                meanwhile = None
            if self._stops.wait_for(self.pid).signal == _SYSCALL_STOP:
                return


def has_handler(pid: int, stop: PtraceStop, stops: Stops, number: int) -> bool | None:
    """Ask a stopped thread whether its process handles a signal, where /proc does not say, as under gVisor.

    The thread calls rt_sigaction, and is then stopped just as it was. None means that it could not be asked.
    """
    if not registers.SUPPORTED or not (stop.signal or stop.is_interrupt):
        return None
    try:
        saved, maps = registers.read(stop.tid), read_maps(pid)
        instruction, room = syscall_instruction(pid, maps), _room(saved.rsp, maps)
        if instruction is None or room is None:
            return None
        tracee = Tracee(stop.tid, stops, saved, instruction, 0)
        before = tracee.read(room, _ACTION_SIZE)
        with stops.set_aside(stop.tid), _stopped_again(pid, stop, stops), tracee.borrowed():
            failed = tracee("rt_sigaction", number, 0, room, _MASK_SIZE)
            handler = int.from_bytes(tracee.read(room, 8), sys.byteorder)
            tracee.write(room, before)
    except OSError:
        return None
    return None if failed else handler > signal.SIG_IGN


def syscall_instruction(pid: int, maps: Maps) -> int | None:
    """Find any `syscall` instruction. The search starts from the end, where the vDSO and the loader are mapped."""
    with RemoteMemory(pid) as memory:
        for mapping in reversed(maps.all()):
            if mapping.permissions.startswith("r-x") and mapping.path not in ("", "[vsyscall]"):
                code = memory.read(mapping.start, min(mapping.end - mapping.start, _MOST_SEARCHED))
                if _SYSCALL_INSTRUCTION in code:
                    return mapping.start + code.index(_SYSCALL_INSTRUCTION)
    return None


def _room(stack_pointer: int, maps: Maps) -> int | None:
    """Find scratch space that no other thread uses: beyond the thread's frames, or at the end of a full stack."""
    wanted = stack_pointer - _RED_ZONE - _ACTION_SIZE
    stacks = (one for one in maps.all() if one.permissions.startswith("rw") and one.end >= stack_pointer)
    stack = next(stacks, None)
    return max(stack.start, wanted) if stack and stack.start < wanted + _STACK_REACH else None


@contextlib.contextmanager
def _stopped_again(pid: int, stop: PtraceStop, stops: Stops) -> Iterator[None]:
    """Running the thread discards the signal that it stopped for, so send that again with its original siginfo."""
    wanted = 1 << stop.signal - 1 if stop.signal else 0
    details = ptrace.raw_signal_info(stop.tid)
    try:
        yield
    finally:
        mask = registers.read_signal_mask(stop.tid)
        registers.write_signal_mask(stop.tid, EVERY_SIGNAL & ~wanted)
        if stop.signal:
            ptrace.signal_thread(pid, stop.tid, stop.signal)
        while ptrace.request(ptrace.PTRACE_CONT, stop.tid) and stops.wait_for(stop.tid).signal != stop.signal:
            pass
        registers.write_signal_mask(stop.tid, mask)
        if stop.signal:
            ptrace.request(ptrace.PTRACE_SETSIGINFO, stop.tid, details)
