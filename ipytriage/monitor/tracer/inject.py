"""Makes a stopped x86-64 thread run system calls of our choosing."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Iterator

from ...common.logs import suppress
from ...common.protocol import MAILBOX_BODY, MAILBOX_SIZE
from ...common.syscalls import Argument
from . import ptrace, registers
from .registers import Registers
from .threads import Stops

# A single step would be simpler, but if the monitor died in one, its trap would kill the child kernel.
PTRACE_SYSCALL = 24
_SYSCALL_STOP = signal.SIGTRAP | 0x80
EVERY_SIGNAL = 2**64 - 1
_ERESTARTNOINTR = 513
_ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_NUMBERS = {
    "read": 0,
    "write": 1,
    "close": 3,
    "poll": 7,
    "lseek": 8,
    "mmap": 9,
    "rt_sigaction": 13,
    "ioctl": 16,
    "recvfrom": 45,
    "getsockname": 51,
    "getpeername": 52,
    "socketpair": 53,
    "getsockopt": 55,
    "clone": 56,
    "exit": 60,
    "fcntl": 72,
    "flock": 73,
    "ftruncate": 77,
    "sigaltstack": 131,
    "prctl": 157,
    "epoll_ctl": 233,
    "openat": 257,
    "set_robust_list": 273,
    "tee": 276,
    "eventfd": 290,
    "epoll_create1": 291,
    "dup3": 292,
    "pipe2": 293,
    "memfd_create": 319,
    "rseq": 334,
    "pause": 34,
}


class Tracee:
    """A thread whose stop has been taken. It is `borrowed` for its calls, unless it is a copy's."""

    def __init__(self, tid: int, stops: Stops, saved: Registers, instruction: int, mailbox: int) -> None:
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
        while (result := self._step(name, values)) == -_ERESTARTNOINTR:
            pass
        for argument, address in zip(arguments, values, strict=True):
            if isinstance(argument, bytearray):
                argument[:] = self.read(address, len(argument))
        return result

    def clone(
        self, saved: Registers, flags: int, *arguments: int, meanwhile: Callable[[], object] | None = None
    ) -> Tracee:
        """A new thread or process, not yet started. We do `meanwhile` while Linux copies."""
        self._meanwhile = meanwhile
        tid = self("clone", flags, *arguments)
        if tid < 0:
            raise OSError(-tid, os.strerror(-tid))
        self._stops.wait_for(tid)
        return Tracee(tid, self._stops, saved, self._instruction, self._mailbox)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """For a thread that goes on afterwards. If we die meanwhile it cannot, so keep this short."""
        mask = registers.read_signal_mask(self.pid)
        registers.write_signal_mask(self.pid, EVERY_SIGNAL)
        try:
            yield
        finally:
            # Linux restarts the call that it was in only on the way out of another interrupt.
            ptrace.request(ptrace.INTERRUPT, self.pid)
            with suppress(OSError):
                registers.write(self.pid, self._saved)
                registers.write_signal_mask(self.pid, mask)

    def park(self) -> None:
        """If we die now, it sleeps until another tracer comes. While it is in use, it would die with us."""
        self._prepare("pause", [])
        ptrace.request(ptrace.SET_OPTIONS, self.pid, 0)

    def unpark(self) -> None:
        ptrace.request(ptrace.SET_OPTIONS, self.pid, ptrace.FOR_COPIES)

    def exit(self) -> None:
        """End this thread alone."""
        self._prepare("exit", [0])
        ptrace.request(ptrace.DETACH, self.pid)

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, data: bytes | bytearray) -> None:
        if address < self._mailbox + MAILBOX_SIZE < address + len(data):
            raise OSError(errno.E2BIG, "the mailbox is too small")
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def _prepare(self, name: str, values: list[int]) -> None:
        call = self._saved.copy()
        call.rip, call.rax, call.orig_rax = self._instruction, _NUMBERS[name], -1
        for register, value in zip(_ARGUMENT_REGISTERS, values, strict=False):
            setattr(call, register, value)
        registers.write(self.pid, call)

    def _step(self, name: str, values: list[int]) -> int:
        self._prepare(name, values)
        self._run_to_next_call_stop()
        meanwhile, self._meanwhile = self._meanwhile, None
        self._run_to_next_call_stop(meanwhile)
        return int(registers.read(self.pid).rax)

    def _run_to_next_call_stop(self, meanwhile: Callable[[], object] | None = None) -> None:
        """The thread stops once as it enters a call, and once as it leaves it."""
        while True:
            if not ptrace.request(PTRACE_SYSCALL, self.pid):
                raise ptrace.last_error()
            if meanwhile:
                meanwhile()
                meanwhile = None
            if self._stops.wait_for(self.pid).signal == _SYSCALL_STOP:
                return
