"""Records a process's open descriptors, in enough detail to tell later what has happened to each."""

from __future__ import annotations

import os
import re
import socket
import stat
import struct
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..common.logs import suppress
from ..common.processes.procfs import read_text
from ..common.syscalls import OwnSyscalls, Syscalls

Kind = Literal["file", "device", "pipe", "socket", "epoll", "eventfd", "other"]
Identity = tuple[int, int]  # The device and the inode.
Version = tuple[int, int, int] | None  # A file's inode, size and modification time, or None if it is absent.

# A database keeps part of its state in files whose names are its own with one of these endings.
COMPANIONS = ("-journal", "-wal", "-shm", ".wal")
MOST_UNREAD = 2**17
FIONREAD, SPLICE_F_NONBLOCK = 0x541B, 2
_CLOCK_TICK = 0.011  # Many file systems stamp all writes within one tick of the system's clock alike.
_ANONYMOUS: dict[str, Kind] = {"anon_inode:[eventpoll]": "epoll", "anon_inode:[eventfd]": "eventfd"}
_LOCK = re.compile(r"^lock:\s+\d+: (FLOCK|POSIX|OFDLCK) +\w+ +(\w+) +\S+ \S+ (\d+) (\w+)", re.MULTILINE)
_WATCH = re.compile(r"^tfd: +(\d+) events: +(\w+) data: +(\w+)", re.MULTILINE)
_COUNT = re.compile(r"eventfd-count: +(\w+)")
# These are tcpi_bytes_acked, tcpi_bytes_received, tcpi_notsent_bytes and tcpi_bytes_sent of `struct tcp_info`.
_TCP_COUNTERS = struct.Struct("120xQQ8xI52xQ")
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, UDIAG_SHOW_PEER, UNIX_DIAG_PEER = 4, 20, 4, 2


@dataclass(frozen=True)
class FileLock:
    family: str  # This is FLOCK, POSIX or OFDLCK, as in /proc/PID/fdinfo.
    exclusive: bool
    start: int
    length: int  # A length of 0 reaches to the end of the file.


@dataclass
class Descriptor:
    number: int
    kind: Kind
    identity: Identity
    target: str
    flags: int = 0
    offset: int = 0
    size: int = 0
    modified: int = 0
    deleted: bool = False
    locks: frozenset[FileLock] = frozenset()
    # An epoll set's events and data, by descriptor.
    watches: dict[int, tuple[int, int]] = field(default_factory=dict)
    count: int = 0  # The counter of an eventfd.
    companions: tuple[Version, ...] = ()
    unread: bytes | None = b""  # The data that waits in a pipe or socket, or None if that is unknown.
    traffic: tuple[int, ...] | None = None  # The numbers of bytes read from and written to a TCP socket.

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE

    @property
    def inheritable(self) -> bool:
        return not self.flags & os.O_CLOEXEC

    def is_same_as(self, other: Descriptor | None) -> bool:
        if other is None:
            return False
        return (self.kind, self.identity, self.access) == (other.kind, other.identity, other.access)


Table = dict[int, Descriptor]


def open_numbers(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/fd")]
    except OSError:
        return []


def read_table(pid: int) -> Table:
    """Describe each descriptor, as far as /proc does."""
    table = {}
    for number in open_numbers(pid):
        with suppress(OSError, ValueError):  # The descriptor that listed the folder is closed by now.
            table[number] = _describe(pid, number)
    return table


def add_contents(call: Syscalls, table: Table, kept: Collection[int]) -> None:
    """Add what is needed to detect later use: unread data, traffic and journals. Those in `kept` are skipped."""
    newest = 0
    for found in table.values():
        if found.number in kept:
            continue
        if found.kind == "file" and found.access == os.O_RDWR:
            found.companions = companion_versions(found.target)
            newest = max(newest, found.modified, *(version[2] for version in found.companions if version))
        elif found.kind in ("pipe", "socket") and found.access != os.O_WRONLY:
            found.unread = peek(call, found)
            found.traffic = tcp_traffic(call, found.number) if found.kind == "socket" else None
    if 0 < (wait := newest / 1e9 + _CLOCK_TICK - time.time()) <= _CLOCK_TICK:
        time.sleep(wait)


def version_of(path: str) -> Version:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def companion_versions(path: str) -> tuple[Version, ...]:
    """The versions of a database's journals. SQLite's `-shm` index is left out, since readers write to it too."""
    return tuple(version_of(path + ending) for ending in COMPANIONS if ending != "-shm")


def main_file(path: str) -> str:
    return next((path.removesuffix(ending) for ending in COMPANIONS if path.endswith(ending)), path)


def unread_size(call: Syscalls, number: int) -> int:
    size = bytearray(4)
    return 0 if call("ioctl", number, FIONREAD, size) < 0 else int(struct.unpack("i", size)[0])


def peek(call: Syscalls, found: Descriptor) -> bytes | None:
    """Return the data that waits to be read, without consuming it."""
    size = unread_size(call, found.number)
    if not 0 < size <= MOST_UNREAD:
        return None if size else b""
    data, ends = bytearray(size), bytearray(8)
    if found.kind == "socket":
        got = call("recvfrom", found.number, data, size, socket.MSG_PEEK | socket.MSG_DONTWAIT, 0, 0)
    elif (got := call("pipe2", ends, os.O_CLOEXEC | os.O_NONBLOCK)) == 0:
        reader, writer = struct.unpack("ii", ends)
        call("tee", found.number, writer, size, SPLICE_F_NONBLOCK)
        got = call("read", reader, data, size)
        call("close", reader)
        call("close", writer)
    return bytes(data) if got == size else None


def tcp_traffic(call: Syscalls, number: int) -> tuple[int, ...] | None:
    info, size = bytearray(_TCP_COUNTERS.size), bytearray(struct.pack("I", _TCP_COUNTERS.size))
    if call("getsockopt", number, socket.IPPROTO_TCP, socket.TCP_INFO, info, size) < 0:
        return None
    acknowledged, received, unsent, sent = _TCP_COUNTERS.unpack(info)
    return (received - unread_size(call, number), sent + unsent) if sent or not acknowledged > 1 else None


def socket_option(call: Syscalls, number: int, option: int) -> int:
    value = bytearray(4)
    call("getsockopt", number, socket.SOL_SOCKET, option, value, bytearray(struct.pack("I", 4)))
    return int(struct.unpack("i", value)[0])


def other_ends(call: Syscalls, table: Table) -> dict[int, int]:
    """Map each pipe or socket to its other end, where that end is in the table too."""
    owners: dict[object, int] = {}
    wanted: dict[int, list[object]] = {}
    for number, found in table.items():
        if found.kind == "pipe":
            owners[found.identity, found.access == os.O_RDONLY] = number
            wanted[number] = [(found.identity, found.access != os.O_RDONLY)]
        elif found.kind == "socket" and (peer := _address(call, "getpeername", number)):
            own = _address(call, "getsockname", number)
            if socket_option(call, number, socket.SO_DOMAIN) == socket.AF_UNIX:
                owners[found.identity[1]] = number
                wanted[number] = [*_unix_peers(found.identity[1], unnamed=own == peer)]
            else:
                owners[own, peer] = number
                wanted[number] = [(peer, own)]
    return {number: owners[key] for number, keys in wanted.items() for key in keys if key in owners}


def own_address(number: int) -> str | int | None:
    """The path or the port to which a socket of this process is bound."""
    address = _address(OwnSyscalls(), "getsockname", number)
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_UNIX:
        return os.fsdecode(address[2:].partition(b"\0")[0])
    return int.from_bytes(address[2:4], "big") if family in (socket.AF_INET, socket.AF_INET6) else None


def _address(call: Syscalls, name: str, number: int) -> bytes:
    address, size = bytearray(128), bytearray(struct.pack("I", 128))
    return b"" if call(name, number, address, size) < 0 else bytes(address[: struct.unpack("I", size)[0]])


def _unix_peers(inode: int, unnamed: bool) -> Iterator[int]:
    """Yield the peer's inode. If sock_diag does not answer, guess: a socket pair's inodes are consecutive."""
    question = struct.pack("BBxxIIIq", socket.AF_UNIX, 0, 2**32 - 1, inode, UDIAG_SHOW_PEER, -1)
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as link,
    ):
        link.send(struct.pack("IHH8x", 16 + len(question), SOCK_DIAG_BY_FAMILY, 1) + question)
        kind, attribute, peer = struct.unpack_from("4xH28xHI", link.recv(256))
        if kind == SOCK_DIAG_BY_FAMILY:
            yield from [peer] if attribute == UNIX_DIAG_PEER else []
            return
    yield from (inode - 1, inode + 1) if unnamed else ()


def _describe(pid: int, number: int) -> Descriptor:
    link = f"/proc/{pid}/fd/{number}"
    facts, target, info = os.stat(link), os.readlink(link), read_text(f"/proc/{pid}/fdinfo/{number}")
    _, offset, _, flags, *_ = info.split(None, 4)
    found = Descriptor(number, "other", (facts.st_dev, facts.st_ino), target, int(flags, 8), int(offset))
    if found.flags & os.O_PATH:
        return found
    if target.startswith("anon_inode:"):
        found.kind = _ANONYMOUS.get(target, "other")
        found.watches = {int(fd): (int(on, 16), int(data, 16)) for fd, on, data in _WATCH.findall(info)}
        found.count = int(count[1], 16) if (count := _COUNT.search(info)) else 0
    elif stat.S_ISFIFO(facts.st_mode):
        found.kind = "pipe"
    elif stat.S_ISSOCK(facts.st_mode):
        found.kind = "socket"
    else:
        found.kind = "file" if stat.S_ISREG(facts.st_mode) else "device"
        found.size, found.modified, found.deleted = facts.st_size, facts.st_mtime_ns, not facts.st_nlink
        found.locks = frozenset(
            FileLock(family, mode == "WRITE", int(start), 0 if end == "EOF" else int(end) - int(start) + 1)
            for family, mode, start, end in _LOCK.findall(info)
        )
    return found
