"""Reconciles a standby, whose memory is from an earlier time, with files and connections that have moved on.

What can be restored is restored. A descriptor that may be out of step is *fenced*: it is replaced by a dead one,
so that using it fails instead of corrupting a file or reading the reply to another request.
"""

from __future__ import annotations

import fcntl
import os
import select
import socket
import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..common.logs import log
from ..common.maps import Mapping, Maps, read_maps
from ..common.processes.procfs import ProcTable
from ..common.processes.tree import is_janitor
from ..common.protocol import Losses
from ..common.syscalls import Syscalls, memory_file, move_descriptor, open_path, put_dead_descriptor
from . import descriptors, shared_memory
from .descriptors import Descriptor, FileLock, Table, main_file

EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD = 1, 2, 3
_EPOLL_EVENT = struct.Struct("=IQ" if os.uname().machine == "x86_64" else "IQ")
_FLOCK = struct.Struct("hhqqi4x")


@dataclass(frozen=True)
class FenceRecord:
    """A process's descriptors and shared memory at the moment of a snapshot."""

    table: Table
    kept: frozenset[int]  # These descriptors, such as stdout and ipytriage's own, are never fenced.
    maps: Maps
    contents: dict[Mapping, bytes]

    @classmethod
    def take(
        cls,
        call: Syscalls,
        kept: Collection[int],
        table: Table | None = None,
        most_saved: int = shared_memory.MOST_SAVED,
        pinned: Collection[int] = (),
    ) -> FenceRecord:
        """Pass `table` if it was read already. The mappings at `pinned` are saved with the GPU's memory instead."""
        table = table or descriptors.read_table(call.pid)
        descriptors.add_contents(call, table, kept)
        maps = read_maps(call.pid)
        shared = (mapping for mapping in maps.shared() if mapping.start not in pinned)
        contents = shared_memory.save_contents(call.pid, shared, most_saved)
        return cls(table, frozenset(kept), maps, contents)


@dataclass(frozen=True)
class Others:
    """The pipes, sockets and shared memory that other processes also have."""

    # The identities of the files, pipes and sockets that they have open.
    held: frozenset[descriptors.Identity]
    mapped: frozenset[int]  # The inodes of the shared memory that they have mapped.

    @classmethod
    def find(cls, holders: Iterable[int], mappers: Iterable[int]) -> Others:
        held = (found.identity for pid in holders for found in descriptors.read_table(pid).values())
        mapped = (mapping.inode for pid in mappers for mapping in read_maps(pid).shared())
        return cls(frozenset(held), frozenset(mapped))


class _Fence:
    def __init__(self, call: Syscalls, record: FenceRecord, others: Others, awaited: Collection[int]) -> None:
        """`awaited` are the descriptors on which the threads that will be revived are blocked."""
        self.call, self.record, self.others = call, record, others
        self.losses = Losses()
        self.recorded = [found for number, found in record.table.items() if number not in record.kept]
        self._mapped = {mapping.inode for mapping in record.maps.shared()}
        self._served = {*awaited, *(number for found in self.recorded for number in found.watches)}

    def fence(self, found: Descriptor) -> None:
        put_dead_descriptor(self.call, found.number)
        self.losses.fenced[found.number] = found.target

    def fence_database(self, path: str) -> None:
        """Fence a file together with its journal or log, since neither makes sense alone."""
        for found in self.recorded:
            if found.kind == "file" and main_file(found.target) == path:
                self.fence(found)
                self.detach_if_locked(found)

    def detach_if_locked(self, found: Descriptor) -> None:
        """Make a locked file's mappings private, since they are a database's index. A memmap must stay shared."""
        for mapping in self.record.maps.shared() if found.locks else ():
            if mapping.inode == found.identity[1]:
                shared_memory.detach(self.call, mapping)

    def may_be_cached(self, found: Descriptor) -> bool:
        """Whether the process may have cached this file's contents, and may write to it on that basis."""
        is_memory = found.identity[1] in self._mapped and not found.locks
        return found.kind == "file" and found.access == os.O_RDWR and not is_memory

    def internal_ends(self, table: Table) -> dict[int, int]:
        """Find the pipes and sockets that have both ends in this process. Both their ends go back in time together.

        A forked worker holds every descriptor, so one on which a thread here waits still counts as internal.
        """
        ends = descriptors.other_ends(self.call, table)
        return {
            one: other
            for one, other in ends.items()
            if {one, other} & self._served
            or not {table[one].identity, table[other].identity} & self.others.held
        }

    def reopen(self, found: Descriptor, path: str, flags: int) -> bool:
        new = open_path(self.call, path, flags & ~(os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW))
        if new >= 0:
            move_descriptor(self.call, new, found.number, found.inheritable)
            self.call("lseek", found.number, found.offset, os.SEEK_SET)
        return new >= 0

    def send(self, writer: Descriptor, data: bytes) -> None:
        if data:
            self.call("write", writer.number, data, len(data))

    def watch(self, epoll: Descriptor, present: Collection[int]) -> None:
        for number, event in epoll.watches.items():
            operation = EPOLL_CTL_MOD if number in present else EPOLL_CTL_ADD
            self.call("epoll_ctl", epoll.number, operation, number, _EPOLL_EVENT.pack(*event))


def after_death(
    call: Syscalls, record: FenceRecord, others: Others, awaited: Collection[int], rewind: bool
) -> Losses:
    """Restore or fence a standby's descriptors before its threads run. `rewind` also truncates the logs that grew."""
    fence = _TakeoverFence(call, record, others, awaited)
    fence.restore_table()
    fence.restore_files(rewind)
    fence.restore_connections()
    fence.restore_events()
    fence.restore_memory()
    log("fenced descriptors %s of standby %s", sorted(fence.losses.fenced), call.pid)
    return fence.losses


class _TakeoverFence(_Fence):
    def restore_table(self) -> None:
        """Close what the dead cell opened, and reopen what it closed where that is possible."""
        call, now = self.call, descriptors.read_table(self.call.pid)
        replaced = [old for old in self.record.table.values() if not old.is_same_as(now.get(old.number))]
        untouchable = {found.number for found in replaced}
        for found in replaced[:]:
            # A cell that redirects stdout keeps the original under another number.
            duplicates = (n for n, other in now.items() if n not in untouchable and found.is_same_as(other))
            if (
                found.kind in ("pipe", "socket", "device")
                and (duplicate := next(duplicates, None)) is not None
            ):
                call("dup3", duplicate, found.number, found.flags & os.O_CLOEXEC)
                replaced.remove(found)
        for number in now.keys() - self.record.table.keys():
            call("close", number)
        for found in replaced:
            version = descriptors.version_of(found.target) if found.kind in ("file", "device") else None
            is_same_file = version and version[0] == found.identity[1]
            if not (is_same_file and self.reopen(found, found.target, found.flags)):
                self.fence(found)

    def restore_files(self, rewind: bool) -> None:
        now = descriptors.read_table(self.call.pid)
        stale = set()
        for found in self.record.table.values():
            current = now.get(found.number)
            if found.kind != "file" or current is None:
                continue
            if found.number in self.record.kept:
                self._restore_locks(found, current)
                continue
            changed = (found.size, found.modified) != (current.size, current.modified)
            if self.may_be_cached(found) and not found.target.endswith("-shm"):
                changed |= found.companions != descriptors.companion_versions(found.target)
                if changed or current.deleted != found.deleted:
                    stale.add(main_file(found.target))
                    continue
            if found.number in self.losses.fenced:
                continue
            if not self._restore_locks(found, current):
                stale.add(main_file(found.target))
            elif found.access == os.O_WRONLY and changed:
                self._restore_log(found, current, rewind)
            else:
                self.call("lseek", found.number, found.offset, os.SEEK_SET)
        for path in stale:
            self.fence_database(path)

    def restore_connections(self) -> None:
        kinds = ("pipe", "socket")
        table = {f.number: f for f in self.recorded if f.kind in kinds and f.number not in self.losses.fenced}
        internal = self.internal_ends(table)
        for number, found in table.items():
            if number in internal and found.unread is not None:
                if found.access != os.O_WRONLY and descriptors.peek(self.call, found) != found.unread:
                    self._drain(number)
                    self.send(table[internal[number]], found.unread)
            elif not self._is_unused(found):
                self.fence(found)

    def restore_events(self) -> None:
        now = descriptors.read_table(self.call.pid)
        for found in self.recorded:
            current = now.get(found.number)
            if current and current.kind == found.kind == "epoll":
                for number in current.watches.keys() - found.watches.keys():
                    self.call("epoll_ctl", found.number, EPOLL_CTL_DEL, number, 0)
                self.watch(found, current.watches)
            elif current and current.kind == found.kind == "eventfd" and current.count != found.count:
                if current.count:
                    self.call("read", found.number, bytearray(8), 8)
                self.send(found, struct.pack("Q", found.count) if found.count else b"")

    def restore_memory(self) -> None:
        now = read_maps(self.call.pid)
        for mapping in filter(shared_memory.is_unnamed, self.record.maps.shared()):
            if (there := now.at(mapping.start)) is None or there.inode != mapping.inode:
                continue  # The mapping was excluded from forks, and another may have its addresses now.
            if mapping in self.record.contents and mapping.inode not in self.others.mapped:
                shared_memory.restore_contents(self.call.pid, mapping, self.record.contents[mapping])
            else:
                self.losses.still_shared += mapping.size
        self.losses.unmapped = self.record.maps.size_missing_from(now)

    def _restore_log(self, found: Descriptor, current: Descriptor, rewind: bool) -> None:
        # If the file extends past this descriptor's position, another process wrote its end.
        ours = current.offset in (current.size, found.offset) or not found.flags & os.O_APPEND
        if rewind and ours and current.size >= found.size:
            self.call("ftruncate", found.number, found.size)
            self.call("lseek", found.number, found.offset, os.SEEK_SET)
        else:
            self.call("lseek", found.number, 0, os.SEEK_END)
            self.losses.written[found.number] = found.size

    def _restore_locks(self, found: Descriptor, current: Descriptor) -> bool:
        """Put the old locks back. Returns False if another process has taken one of them meanwhile."""
        if current.locks == found.locks:
            return True
        for lock in current.locks:
            self._set_lock(found.number, lock, held=False)
        return all(self._set_lock(found.number, lock, held=True) for lock in found.locks)

    def _set_lock(self, number: int, lock: FileLock, held: bool) -> bool:
        if lock.family == "FLOCK":
            operation = (fcntl.LOCK_EX if lock.exclusive else fcntl.LOCK_SH) if held else fcntl.LOCK_UN
            return self.call("flock", number, operation | fcntl.LOCK_NB) == 0
        mode = (fcntl.F_WRLCK if lock.exclusive else fcntl.F_RDLCK) if held else fcntl.F_UNLCK
        command = fcntl.F_SETLK if lock.family == "POSIX" else fcntl.F_OFD_SETLK
        request = _FLOCK.pack(mode, os.SEEK_SET, lock.start, lock.length, 0)
        return self.call("fcntl", number, command, request) == 0

    def _drain(self, number: int) -> None:
        while size := min(descriptors.unread_size(self.call, number), descriptors.MOST_UNREAD):
            if self.call("read", number, bytearray(size), size) <= 0:
                break

    def _is_unused(self, found: Descriptor) -> bool:
        """Whether a connection is known to be untouched since the snapshot.

        Only TCP counts its bytes. Any other kind is safe only if it listens, or if its peer has hung up.
        """
        if found.kind == "socket":
            if descriptors.socket_option(self.call, found.number, socket.SO_ACCEPTCONN):
                return True
            peer = descriptors.socket_option(self.call, found.number, socket.SO_PEERCRED)
            if is_janitor(ProcTable().command(peer)):
                return True  # No request to torch's shared-memory manager depends on an earlier one.
        if found.traffic is not None:
            return found.traffic == descriptors.tcp_traffic(self.call, found.number)
        poll = bytearray(struct.pack("ihh", found.number, 0, 0))
        self.call("poll", poll, 1, 0)
        hung_up = bool(struct.unpack("ihh", poll)[2] & select.POLLHUP)
        return hung_up and found.unread is not None and descriptors.peek(self.call, found) == found.unread


def for_copy(
    call: Syscalls, table: Table, kept: Collection[int], others: Others, awaited: Collection[int]
) -> Losses:
    """Separate a throwaway copy from the child kernel, so that nothing it does can affect the child kernel.

    `table` is the child kernel's own, since the copy's does not show the POSIX locks.
    """
    fence = _CopyFence(call, FenceRecord.take(call, kept, table, most_saved=0), others, awaited)
    fence.separate_memory()
    fence.separate_files()
    fence.separate_connections()
    fence.separate_events()
    return fence.losses


class _CopyFence(_Fence):
    def separate_memory(self) -> None:
        """Move unnamed shared memory into new files, whose descriptors torch can send to the copy's own workers."""
        unnamed = list(filter(shared_memory.is_unnamed, self.record.maps.shared()))
        for inode in {mapping.inode for mapping in unnamed}:
            mappings = [mapping for mapping in unnamed if mapping.inode == inode]
            holders = [found for found in self.recorded if found.deleted and found.identity[1] == inode]
            file = memory_file(self.call)
            size = holders[0].size if holders else max(one.offset + one.size for one in mappings)
            self.call("ftruncate", file, size)
            for mapping in mappings:
                shared_memory.detach(self.call, mapping, file if file >= 0 else None)
            for found in holders:
                self.call("dup3", file, found.number, os.O_CLOEXEC)
            self.call("close", file)

    def separate_files(self) -> None:
        busy = set()
        for found in self.recorded:
            if found.kind != "file":
                continue
            if found.access == os.O_WRONLY:
                self.losses.written[found.number] = found.size
            elif any(lock.exclusive and lock.family == "POSIX" for lock in found.locks):
                busy.add(main_file(found.target))  # Such a database also writes to its journal by name.
            elif found.access == os.O_RDONLY or self.may_be_cached(found):
                self.detach_if_locked(found)
                if not self.reopen(found, f"/proc/self/fd/{found.number}", os.O_RDONLY):
                    self.fence(found)
        for path in busy:
            self.fence_database(path)

    def separate_connections(self) -> None:
        table = {found.number: found for found in self.recorded if found.kind in ("pipe", "socket")}
        internal, made = self.internal_ends(table), {}
        for number, other in internal.items():
            if _end(table[number]) not in made:
                made.update(self._new_pair(table[number], table[other]))
        for number, found in table.items():
            if (new := made.get(_end(found))) is None:
                self.fence(found)
                continue
            self.call("dup3", new, number, found.flags & os.O_CLOEXEC)
            self.call("fcntl", number, fcntl.F_SETFL, found.flags & os.O_NONBLOCK)
        for new in made.values():
            self.call("close", new)

    def separate_events(self) -> None:
        for found in self.recorded:
            if found.kind in ("eventfd", "epoll"):
                if found.kind == "eventfd":
                    new = self.call("eventfd", found.count, os.O_CLOEXEC | found.flags & os.O_NONBLOCK)
                else:
                    new = self.call("epoll_create1", os.O_CLOEXEC)
                move_descriptor(self.call, new, found.number, found.inheritable)
            elif found.target in ("anon_inode:inotify", "anon_inode:[timerfd]", "anon_inode:[io_uring]"):
                self.fence(found)
        for found in self.recorded:
            self.watch(found, present=())

    def _new_pair(self, one: Descriptor, other: Descriptor) -> dict[object, int]:
        ends, olds = bytearray(8), sorted((one, other), key=lambda found: found.access)
        if one.kind == "pipe":
            failed = self.call("pipe2", ends, os.O_CLOEXEC | os.O_NONBLOCK)
        else:
            kind = descriptors.socket_option(self.call, one.number, socket.SO_TYPE)
            failed = self.call("socketpair", socket.AF_UNIX, kind | os.O_CLOEXEC | os.O_NONBLOCK, 0, ends)
        if failed:
            return {}
        news = struct.unpack("ii", ends)
        for old, writer in zip(olds, reversed(news), strict=True):
            if old.unread:
                self.call("write", writer, old.unread, len(old.unread))
        return dict(zip(map(_end, olds), news, strict=True))


def _end(found: Descriptor) -> object:
    return found.identity, found.access


def let_go(call: Syscalls, record: FenceRecord) -> None:
    """Release the descriptors of a forked standby, which would otherwise keep open whatever the cell closes."""
    for found in record.table.values():
        if found.number not in record.kept and found.kind in ("pipe", "socket", "file") and not found.deleted:
            put_dead_descriptor(call, found.number)
