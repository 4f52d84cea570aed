"""Asks a stopped thread whether its process handles a signal, where /proc does not say, as under gVisor."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from ...common.maps import Maps, read_maps
from ..native.memory import RemoteMemory
from . import ptrace, registers
from .inject import EVERY_SIGNAL, Tracee
from .threads import PtraceStop, Stops

_SYSCALL = b"\x0f\x05"
_MOST_SEARCHED = 2**18
_ACTION_SIZE = 32  # This is Linux's `struct sigaction`, which starts with the handler.
_MASK_SIZE = 8
_SIG_IGN = 1  # SIG_DFL is 0, and anything higher is a function.
_RED_ZONE = 128
_STACK_REACH = 2**20


def has_handler(pid: int, stop: PtraceStop, stops: Stops, number: int) -> bool | None:
    """The thread calls rt_sigaction, and is then stopped just as it was. None means that it could not be asked."""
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
    return None if failed else handler > _SIG_IGN


def syscall_instruction(pid: int, maps: Maps) -> int | None:
    """The address of any `syscall`. The vDSO and the loader have some, and they are mapped last."""
    with contextlib.closing(RemoteMemory(pid)) as memory:
        for mapping in reversed(maps.all()):
            if mapping.permissions.startswith("r-x") and mapping.path not in ("", "[vsyscall]"):
                code = memory.read(mapping.start, min(mapping.end - mapping.start, _MOST_SEARCHED))
                if _SYSCALL in code:
                    return mapping.start + code.index(_SYSCALL)
    return None


def _room(stack_pointer: int, maps: Maps) -> int | None:
    """A place for the answer that no other thread uses: past the thread's frames, or at the end of a full stack."""
    wanted = stack_pointer - _RED_ZONE - _ACTION_SIZE
    stacks = (one for one in maps.all() if one.permissions.startswith("rw") and one.end >= stack_pointer)
    stack = next(stacks, None)
    return max(stack.start, wanted) if stack and stack.start < wanted + _STACK_REACH else None


@contextlib.contextmanager
def _stopped_again(pid: int, stop: PtraceStop, stops: Stops) -> Iterator[None]:
    """Running the thread discards the signal that it stopped for, so that is sent again with its first details."""
    wanted = 1 << stop.signal - 1 if stop.signal else 0
    details = ptrace.raw_signal_info(stop.tid)
    try:
        yield
    finally:
        mask = registers.read_signal_mask(stop.tid)
        registers.write_signal_mask(stop.tid, EVERY_SIGNAL & ~wanted)
        if stop.signal:
            ptrace.signal_thread(pid, stop.tid, stop.signal)
        while ptrace.request(ptrace.CONTINUE, stop.tid) and stops.wait_for(stop.tid).signal != stop.signal:
            pass
        registers.write_signal_mask(stop.tid, mask)
        if stop.signal:
            ptrace.request(ptrace.SET_SIGNAL_INFO, stop.tid, details)
