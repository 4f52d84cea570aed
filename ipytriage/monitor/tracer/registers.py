"""Reads and writes an x86-64 thread's state through ptrace, and tracks the system call in which it was stopped."""

from __future__ import annotations

import ctypes
import errno
import time

from ..native.machine import THIS, X86_64
from . import ptrace

SUPPORTED = THIS is X86_64
SYSCALL_SIZE = 2  # The length of the `syscall` instruction.
# A call that a stop has interrupted has one of these internal errors of Linux, from <linux/errno.h>.
ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK = 512, 513, 514, 516
_RESTARTS = (-ERESTARTSYS, -ERESTARTNOINTR, -ERESTARTNOHAND, -ERESTART_RESTARTBLOCK)
_RESTART_SYSCALL = X86_64.calls["restart_syscall"]
_EPOLL_WAITS = ("epoll_wait", "epoll_pwait")
# signal(7) lists these calls as failing with EINTR after a stop, along with I/O on a socket that has a timeout.
_NOT_RESTARTED = {*_EPOLL_WAITS, "epoll_pwait2", "rt_sigtimedwait", "semop", "semtimedop"}
_NOT_RESTARTED |= {"recvmmsg", "sendmmsg", "io_getevents", "io_uring_enter"}
_OUR_RESTART = 0x7E57 << 32  # It marks the unused half of the register that holds epoll_wait's timeout.
_XSTATE_BV, _XFEATURE_MASK_XTILE = 512, 0b11 << 17  # The offset of XSAVE's bitmap, and its bits for AMX.
_NAMES = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss fs_base gs_base "
    "ds es fs gs"
)
_vector_buffer = ctypes.create_string_buffer(2**14)
# This holds the call that each thread was last stopped in, and when. Linux does not say which one it restarts.
_last_calls: dict[int, tuple[int, float]] = {}


class UserRegisters(ctypes.Structure):
    """The general registers, as in `struct user_regs_struct`."""

    _fields_ = tuple((name, ctypes.c_long) for name in _NAMES.split())

    def copy(self) -> UserRegisters:
        return UserRegisters.from_buffer_copy(self)

    @property
    def is_waiting(self) -> bool:
        return bool(self.orig_rax >= 0 and self.rax in _RESTARTS)


def read(tid: int) -> UserRegisters:
    registers = UserRegisters()
    ptrace.require(ptrace.PTRACE_GETREGS, tid, ctypes.byref(registers))
    return registers


def write(tid: int, registers: UserRegisters) -> None:
    ptrace.require(ptrace.PTRACE_SETREGS, tid, ctypes.byref(registers))


def read_unnoticed(tid: int) -> UserRegisters:
    """Read the registers, and make an interrupted call restart, so that the thread does not notice the stop."""
    registers = read(tid)
    number, now = registers.orig_rax, time.monotonic()
    name = X86_64.call_name(number) if registers.rax == -errno.EINTR else ""
    if name and (name in _NOT_RESTARTED or X86_64.call_kind(number) == "io"):
        # With ERESTARTNOHAND, Linux starts the call again unless a signal handler runs first.
        registers.rax, timeout = -ERESTARTNOHAND, ctypes.c_int(registers.r10).value
        if name in _EPOLL_WAITS and timeout > 0:
            # Each restart would otherwise wait for the whole timeout again, so frequent stops would make it endless.
            if registers.r10 - timeout == _OUR_RESTART and tid in _last_calls:
                timeout = max(timeout - int(1000 * (now - _last_calls[tid][1])), 0)
            registers.r10 = _OUR_RESTART + timeout
        write(tid, registers)
    if registers.is_waiting and number != _RESTART_SYSCALL:
        _last_calls[tid] = number, now
    return registers


def call_of(tid: int, registers: UserRegisters) -> int | None:
    """The number of the system call in which the thread waits, if it does and that is known."""
    if not registers.is_waiting:
        return None
    if registers.orig_rax != _RESTART_SYSCALL:
        return int(registers.orig_rax)
    return _last_calls[tid][0] if tid in _last_calls else None


def for_new_thread(registers: UserRegisters, call: int | None) -> UserRegisters:
    """Set a new thread up to make the interrupted call again, since Linux restarts only a thread's own call."""
    new = registers.copy()
    if call is not None:
        new.rip, new.rax = new.rip - SYSCALL_SIZE, call
    elif registers.is_waiting:
        new.rax = -errno.EINTR
    new.orig_rax = -1
    return new


def forget_threads_but(tids: set[int]) -> None:
    for tid in _last_calls.keys() - tids:
        del _last_calls[tid]


def read_vector_state(tid: int) -> bytes:
    span = (ctypes.c_size_t * 2)(ctypes.addressof(_vector_buffer), len(_vector_buffer))
    ptrace.require(ptrace.PTRACE_GETREGSET, tid, span, ptrace.NT_X86_XSTATE)
    return ctypes.string_at(_vector_buffer, span[1])


def write_vector_state(tid: int, state: bytes) -> None:
    buffer = ctypes.create_string_buffer(state, len(state))
    span = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(state))
    if not ptrace.request(ptrace.PTRACE_SETREGSET, tid, span, ptrace.NT_X86_XSTATE):
        # A new thread has no room for AMX tiles until it uses them. The ABI lets any call clobber them.
        ctypes.c_uint64.from_buffer(buffer, _XSTATE_BV).value &= ~_XFEATURE_MASK_XTILE
        ptrace.require(ptrace.PTRACE_SETREGSET, tid, span, ptrace.NT_X86_XSTATE)


def read_signal_mask(tid: int) -> int:
    mask = ctypes.c_uint64()
    ptrace.require(ptrace.PTRACE_GETSIGMASK, tid, ctypes.byref(mask), 8)
    return mask.value


def write_signal_mask(tid: int, mask: int) -> None:
    ptrace.require(ptrace.PTRACE_SETSIGMASK, tid, ctypes.byref(ctypes.c_uint64(mask)), 8)
