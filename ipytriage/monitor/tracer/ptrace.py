"""The ptrace system call."""

from __future__ import annotations

import ctypes
import os
import struct
from dataclasses import dataclass

from ..native.machine import THIS
from ..native.unwind import Registers

CONTINUE, DETACH = 7, 17
SET_OPTIONS, SET_SIGNAL_INFO, SEIZE, INTERRUPT, LISTEN = 0x4200, 0x4203, 0x4206, 0x4207, 0x4208
_EVENT_MESSAGE, _SIGNAL_INFO, _REGISTER_SET, _SET_MASK = 0x4201, 0x4202, 0x4204, 0x420B
FORKED, VFORKED, CLONED, EXECUTED, EXITING, STOPPED = 1, 2, 3, 4, 6, 128
# Without EXITKILL, so that the cell goes on if the monitor dies.
_TRACESYSGOOD, _EXITKILL = 1, 1 << 20
# A traced process cannot gain rights, so a set-uid program keeps them only where forks are not followed.
THREADS_ONLY = _TRACESYSGOOD | sum(1 << event for event in (CLONED, EXECUTED, EXITING))
WHOLE_TREE = THREADS_ONLY | 1 << FORKED | 1 << VFORKED
FOR_COPIES = _TRACESYSGOOD | 1 << FORKED | 1 << CLONED | _EXITKILL
ALL_THREADS = 0x40000000  # For waitpid.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long


@dataclass(frozen=True)
class SignalInfo:
    number: int
    code: int  # Above 0 if the processor raised it.
    address: int  # Then the fault's address; otherwise its low half is the sender's pid.

    @property
    def sender(self) -> int | None:
        return self.address & 0xFFFFFFFF if self.code <= 0 else None


def request(kind: int, tid: int, data: object = 0, address: int = 0) -> bool:
    """False if it failed, as any request may: a thread can be killed at any moment."""
    return bool(_libc.ptrace(kind, tid, address, data) == 0)


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def seize(tid: int, options: int = WHOLE_TREE) -> None:
    if not request(SEIZE, tid, options):
        raise last_error()


def event_message(tid: int) -> int:
    message = ctypes.c_ulong()
    request(_EVENT_MESSAGE, tid, ctypes.byref(message))
    return message.value


def raw_signal_info(tid: int) -> bytes:
    info = ctypes.create_string_buffer(128)
    request(_SIGNAL_INFO, tid, info)
    return info.raw


def signal_info(tid: int) -> SignalInfo:
    return SignalInfo(*struct.unpack_from("i4xi4xQ", raw_signal_info(tid)))


def registers(tid: int) -> Registers | None:
    words = (ctypes.c_uint64 * 64)()
    span = (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words))
    if THIS is None or not request(_REGISTER_SET, tid, span, 1):
        return None
    return {number: words[place] for number, place in THIS.places.items()}


def unblock_signals(tid: int) -> None:
    request(_SET_MASK, tid, ctypes.byref(ctypes.c_uint64(0)), 8)


def signal_thread(pid: int, tid: int, number: int) -> None:
    assert THIS
    _libc.syscall(*map(ctypes.c_long, (THIS.tgkill, pid, tid, number)))
