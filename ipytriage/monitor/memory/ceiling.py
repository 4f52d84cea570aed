"""Finds the memory limit that the system enforces, which is the tightest cgroup's or else the machine's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...common.logs import suppress
from ...common.processes.procfs import number_after, read_text

_MIB = 2**20
FASTEST_GROWTH = 8 * 2**30  # Several threads that touch new pages can add this many bytes a second.


@dataclass(frozen=True)
class _CgroupFiles:
    """The names of the files in one version of cgroups."""

    limit: str
    usage: str
    events: str
    cache: tuple[str, ...]  # The lines of memory.stat that count what can be reclaimed.


_V1 = _CgroupFiles(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.oom_control",
    ("total_inactive_file", "total_active_file"),
)
_V2 = _CgroupFiles(
    "memory.max", "memory.current", "memory.events", ("inactive_file", "active_file", "slab_reclaimable")
)


@dataclass(frozen=True)
class _Cgroup:
    folder: Path
    files: _CgroupFiles

    def text(self, name: str) -> str:
        return read_text(f"{self.folder}/{name}")

    def number(self, name: str) -> int | None:
        text = self.text(name).strip()
        return int(text) if text.isdigit() else None

    def room(self, limit: int, swap_free: int, plenty: int) -> int:
        room = limit - (self.number(self.files.usage) or 0)
        if room > plenty:
            return room
        stat = self.text("memory.stat")
        cache = sum(number_after(name, stat) or 0 for name in self.files.cache)
        return room + cache + (swap_free and min(swap_free, self._swap_room(room, swap_free)))

    def _swap_room(self, room: int, unlimited: int) -> int:
        if self.files is _V2:
            allowed, used = self.number("memory.swap.max"), self.number("memory.swap.current")
            return unlimited if allowed is None else allowed - (used or 0)
        allowed, used = self.number("memory.memsw.limit_in_bytes"), self.number("memory.memsw.usage_in_bytes")
        return unlimited if allowed is None else allowed - (used or 0) - room


class Ceiling:
    def __init__(self, proc: str, groups: list[_Cgroup]) -> None:
        self._proc = proc
        self._own = groups[0] if groups else None
        machine = _machine_memory(proc)
        limits = [(group, group.number(group.files.limit)) for group in groups]
        self._limited = [(group, limit) for group, limit in limits if limit and limit < (machine or 2**62)]
        self.limit = min((limit for _, limit in self._limited), default=machine)
        self.source: Literal["cgroup", "machine"] = "cgroup" if self._limited else "machine"
        # The margin leaves room for a fast allocation between two samples, and for reading the stacks.
        self.margin = min(max((self.limit or 0) // 25, 64 * _MIB), 512 * _MIB)

    @classmethod
    def find(cls, proc: str = "/proc") -> Ceiling:
        """Find this process's limit, which its children inherit."""
        return cls(proc, list(_groups(proc)))

    def room(self) -> int | None:
        """The bytes that can still be allocated. Caches count as free, and so does swap."""
        meminfo = read_text(f"{self._proc}/meminfo")
        available = number_after("MemAvailable", meminfo)
        if available is None:
            return None
        swap = (number_after("SwapFree", meminfo) or 0) * 1024
        rooms = [group.room(limit, swap, self.margin + 1024 * _MIB) for group, limit in self._limited]
        return min([available * 1024 + swap, *rooms])

    def oom_kills(self) -> int | None:
        """How many processes the OOM killer has killed in this cgroup or, if that is unknown, on the machine."""
        count = number_after("oom_kill", self._own.text(self._own.files.events)) if self._own else None
        return number_after("oom_kill", read_text(f"{self._proc}/vmstat")) if count is None else count


def _machine_memory(proc: str) -> int | None:
    if kib := number_after("MemTotal", read_text(f"{proc}/meminfo")):
        return kib * 1024
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _groups(proc: str) -> Iterator[_Cgroup]:
    """Yield this process's memory cgroup, and then its ancestors as far as they are mounted."""
    paths = {}
    for line in read_text(f"{proc}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    files, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get("", "/"))
    for line in read_text(f"{proc}/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if files is _V1:
            found = filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(",")
        else:
            found = filesystem[0] == "cgroup2"
        if found:
            # A container mounts its own cgroup as the root, so the host's path for it may not exist there.
            inside = Path(os.path.relpath(path, mount[3]))
            if ".." in inside.parts or not os.path.isdir(Path(mount[4], inside)):
                inside = Path()
            yield from (_Cgroup(mount[4] / folder, files) for folder in (inside, *inside.parents))
            return
