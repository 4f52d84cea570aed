"""Makes system calls through one interface, so that the same code can repair this process or a stopped tracee."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Protocol

# Bytes and bytearrays are passed by address, and a bytearray is read back after the call.
Argument = int | bytes | bytearray

AT_FDCWD = -100
PR_SET_PDEATHSIG, PR_SET_NAME, PR_GET_CHILD_SUBREAPER, PR_SET_PTRACER = 1, 15, 37, 0x59616D61
PROT_NONE, MAP_FIXED, MAP_NORESERVE, MAP_FIXED_NOREPLACE = 0, 0x10, 0x4000, 0x100000
MFD_CLOEXEC, F_SETFD = 1, 2
_RETURN_LONG = frozenset({"lseek", "mmap", "read", "recvfrom", "sendto", "tee", "write"})


class Syscalls(Protocol):
    pid: int

    def __call__(self, name: str, *arguments: Argument) -> int:
        """Make the call that the C library has under this name. A failure returns minus its errno."""


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


class OwnSyscalls:
    def __init__(self) -> None:
        self.pid = os.getpid()

    def __call__(self, name: str, *arguments: Argument) -> int:
        function = libc()[name]
        function.restype = ctypes.c_long if name in _RETURN_LONG else ctypes.c_int
        result: int = function(*map(_for_ctypes, arguments))
        return -ctypes.get_errno() if result == -1 else result


def _for_ctypes(argument: Argument) -> object:
    if isinstance(argument, bytearray):
        return (ctypes.c_char * len(argument)).from_buffer(argument)
    return ctypes.c_long(argument) if isinstance(argument, int) else argument


def open_path(call: Syscalls, path: str, flags: int) -> int:
    return call("openat", AT_FDCWD, os.fsencode(path) + b"\0", flags | os.O_CLOEXEC, 0)


def memory_file(call: Syscalls) -> int:
    """Open an empty file that has no name. conda's builds of Python lack `os.memfd_create`."""
    return call("memfd_create", b"ipytriage\0", MFD_CLOEXEC)


def move_descriptor(call: Syscalls, source: int, number: int, inheritable: bool = False) -> None:
    """Move `source`, which must be a close-on-exec descriptor, to this number."""
    if source != number:
        call("dup3", source, number, 0 if inheritable else os.O_CLOEXEC)
        call("close", source)
    elif inheritable:
        call("fcntl", number, F_SETFD, 0)


def put_dead_descriptor(call: Syscalls, number: int) -> None:
    """Occupy this number with a descriptor on which every read, write and lock fails.

    It names a file that is not empty, because SQLite deletes a journal whose descriptor reports no size.
    """
    move_descriptor(call, open_path(call, "/proc/self/exe", os.O_PATH), number)
