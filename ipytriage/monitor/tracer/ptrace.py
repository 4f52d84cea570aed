"""The ptrace system call. Its constants have the names that ptrace(2) gives them."""

from __future__ import annotations

import ctypes
import os
import struct
from dataclasses import dataclass

from ..native.machine import THIS
from ..native.unwind import Registers

PTRACE_CONT, PTRACE_GETREGS, PTRACE_SETREGS, PTRACE_DETACH, PTRACE_SYSCALL = 7, 12, 13, 17, 24
PTRACE_SETOPTIONS, PTRACE_GETEVENTMSG, PTRACE_GETSIGINFO, PTRACE_SETSIGINFO = 0x4200, 0x4201, 0x4202, 0x4203
PTRACE_GETREGSET, PTRACE_SETREGSET = 0x4204, 0x4205
PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_LISTEN = 0x4206, 0x4207, 0x4208
PTRACE_GETSIGMASK, PTRACE_SETSIGMASK, PTRACE_GET_RSEQ_CONFIGURATION = 0x420A, 0x420B, 0x420F
PTRACE_EVENT_FORK, PTRACE_EVENT_VFORK, PTRACE_EVENT_EXEC = 1, 2, 4
PTRACE_EVENT_EXIT, PTRACE_EVENT_STOP = 6, 128
PTRACE_O_TRACESYSGOOD, PTRACE_O_TRACEFORK, PTRACE_O_TRACEVFORK, PTRACE_O_TRACECLONE = 0x1, 0x2, 0x4, 0x8
PTRACE_O_TRACEEXEC, PTRACE_O_TRACEEXIT, PTRACE_O_EXITKILL = 0x10, 0x40, 0x100000
NT_PRSTATUS, NT_X86_XSTATE = 0x1, 0x202
WALL = 0x40000000  # This is waitpid's __WALL, which reports threads as well as processes.

# The first two sets of options lack PTRACE_O_EXITKILL, so that the cell goes on if the monitor dies.
# A traced process cannot gain rights, so a set-uid program keeps them only where forks are not followed.
THREADS_ONLY = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT
WHOLE_TREE = THREADS_ONLY | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK
FOR_COPIES = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK | PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long


@dataclass(frozen=True)
class SignalInfo:
    number: int
    code: int  # `si_code` is above 0 if the processor raised the signal.
    address: int  # This is `si_addr` for such a signal. For any other, its low half is `si_pid`.

    @property
    def sender(self) -> int | None:
        return self.address & 0xFFFFFFFF if self.code <= 0 else None


def request(kind: int, tid: int, data: object = 0, address: int = 0) -> bool:
    """Returns False if the request failed. Any request may fail, since a thread can be killed at any moment."""
    return bool(_libc.ptrace(kind, tid, address, data) == 0)


def require(kind: int, tid: int, data: object = 0, address: int = 0) -> None:
    """Make a request, and raise OSError if it fails."""
    if not request(kind, tid, data, address):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def seize(tid: int, options: int = WHOLE_TREE) -> None:
    require(PTRACE_SEIZE, tid, options)


def event_message(tid: int) -> int:
    message = ctypes.c_ulong()
    request(PTRACE_GETEVENTMSG, tid, ctypes.byref(message))
    return message.value


def raw_signal_info(tid: int) -> bytes:
    info = ctypes.create_string_buffer(128)
    request(PTRACE_GETSIGINFO, tid, info)
    return info.raw


def signal_info(tid: int) -> SignalInfo:
    return SignalInfo(*struct.unpack_from("i4xi4xQ", raw_signal_info(tid)))


def registers(tid: int) -> Registers | None:
    words = (ctypes.c_uint64 * 64)()
    span = (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words))
    if THIS is None or not request(PTRACE_GETREGSET, tid, span, NT_PRSTATUS):
        return None
    return {number: words[place] for number, place in THIS.places.items()}


def unblock_signals(tid: int) -> None:
    request(PTRACE_SETSIGMASK, tid, ctypes.byref(ctypes.c_uint64(0)), 8)


def signal_thread(pid: int, tid: int, number: int) -> None:
    assert THIS
    _libc.syscall(*map(ctypes.c_long, (THIS.calls["tgkill"], pid, tid, number)))
