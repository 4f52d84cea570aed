"""Follows a process and all of its descendants."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Container

from ..logs import suppress
from .base import ProcessEntry, ProcessTable

# These helpers remove a dead process's shared memory and then exit, so they must not be killed.
_CLEANUP_COMMAND = re.compile(r"resource_tracker import main|torch_shm_manager")
_KILL_ROUNDS = 5


class ProcessTree:
    """The tree remembers its members, so a worker still belongs to it after its parent has died."""

    def __init__(self, root: int, table: ProcessTable) -> None:
        self.root = root
        self.table = table
        self.members: dict[int, ProcessEntry] = {}
        self._outsiders: set[int] = set()
        self.add(root)
        # The origin is the process that still has the root's memory as it was at the start.
        self.origin = self.members[root].parent if self.members else None
        self.earlier: Container[int] = ()  # The members that are older than the work that is being watched.

    @property
    def pids(self) -> list[int]:
        return [self.root, *(pid for pid in self.members if pid != self.root)]

    def add(self, pid: int) -> None:
        if entry := self.table.entry(pid):
            self.members[pid] = entry

    def refresh(self) -> None:
        """Forget the dead, bring the entries up to date, and find new members."""
        alive = self.table.pids()
        self._outsiders &= alive
        current = {pid: self._current(pid) for pid in self.members}
        self.members = {pid: entry for pid, entry in current.items() if entry}
        unseen = alive - self._outsiders - self.members.keys()
        new = {pid: entry for pid in unseen if (entry := self.table.entry(pid)) and not entry.zombie}
        while joining := [pid for pid, entry in new.items() if self._belongs(entry)]:
            self.members.update((pid, new.pop(pid)) for pid in joining)
        self._outsiders.update(new)

    def kill(self) -> list[str]:
        """Kill every member, and those that they start meanwhile. Returns their command lines."""
        if sys.platform == "win32":
            send_signal(self.root, signal.SIGTERM)
            return []
        commands: dict[int, str] = {}
        for _ in range(_KILL_ROUNDS):
            self.refresh()
            found = {pid: self.table.command(pid) for pid in self.members if pid not in commands}
            if not found:
                break
            commands.update(found)
            for pid, command in found.items():
                if pid == self.root or not is_janitor(command):
                    self._kill_one(pid)
        return [command for command in commands.values() if command and not is_janitor(command)]

    def has_survivors(self) -> bool:
        """Whether any member may outlive the reaped root. This is cheaper than reading the whole table."""
        if sys.platform == "win32":
            return False
        return send_signal(-self.root, 0) or any(self._current(pid) for pid in self.members)

    def _kill_one(self, pid: int) -> None:
        send_signal(pid, signal.SIGKILL)

    def _current(self, pid: int) -> ProcessEntry | None:
        entry = self.table.entry(pid)
        return entry if entry and entry.started == self.members[pid].started and not entry.zombie else None

    def _belongs(self, entry: ProcessEntry) -> bool:
        return entry.parent in self.members or entry.group == self.root or entry.group in self.members


def is_janitor(command: str) -> bool:
    """Whether this command line is multiprocessing's resource tracker or torch's shared-memory manager."""
    return bool(_CLEANUP_COMMAND.search(command))


def send_signal(pid: int, number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
        return True
    return False
