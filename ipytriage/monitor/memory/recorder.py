"""Takes the samples, and says when memory has run out."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from ...common.processes.tree import ProcessTree
from ...report import Frame, Memory, Notice, Sample
from .ceiling import FASTEST_GROWTH, Ceiling
from .gpu import GpuMeter
from .host import HostMeter
from .timeline import Timeline

_EARLY, _EARLY_INTERVAL = 2.0, 0.05  # Samples are closer at first, so that a short cell still gets a curve.
_INTERVAL = 0.15  # This is short enough that a spike of 200 ms cannot fall between two samples.
_SHORTEST_INTERVAL = 0.005
_BLAMELESS_GROWTH = 16 * 2**20  # A cell that has added less did not fill the machine.


class Recorder:
    def __init__(self, tree: ProcessTree, ceiling: Ceiling, gpu: GpuMeter, limit: int | None) -> None:
        self.gpu = gpu
        self.timeline = Timeline()
        self.began = time.monotonic()
        self.interval = _EARLY_INTERVAL  # The time until the next sample, which is shorter near a limit.
        self._tree = tree
        self._ceiling = ceiling
        self._option = limit
        self.enforces_option = True
        self._out_of_room = False
        self.is_at_ceiling = False  # This is set whether or not the cell is to blame.
        self._host = HostMeter(tree)
        self._oom_kills = ceiling.oom_kills()
        self._shm_limit: int | None = None
        self._descriptor_limit: int | None = None
        self._most_descriptors = 0

    @property
    def limit(self) -> int | None:
        return self._option if self._option_applies() else self._ceiling.limit

    def sample(self, user_line: Callable[[], Frame | None] = lambda: None) -> None:
        pids = self._tree.pids
        sizes = self._host.read(pids)
        if not sizes:
            return
        # The line is read after the sizes, so that an allocation is never attributed to an earlier line.
        where = user_line()
        self.timeline.add(
            Sample(
                t=round(time.monotonic() - self.began, 4),
                host=sum(sizes.values()),
                gpu=self.gpu.read(pids),
                workers={str(pid): size for pid, size in sizes.items() if pid != self._tree.root},
                shm=self._shared_memory(),
                descriptors=self._descriptors(pids),
                file=where.file if where else None,
                line=where.line if where else None,
                requested=self._host.requested,
            )
        )
        self._host.audit_if_due(pids)

    def is_over_limit(self) -> bool:
        used = self.timeline.last.host if self.timeline.last else 0
        option = self._option if self.enforces_option else None
        if option is not None and used > option:
            # The sample is an estimate, which can count shared memory twice.
            self._host.audit(self._tree.pids)
            used = sum(self._host.read(self._tree.pids).values())
            if used > option:
                return True
        rooms = [] if option is None else [option - used]
        if (room := self._ceiling.room()) is not None:
            rooms.append(room - self._ceiling.margin)
            self.is_at_ceiling = room < self._ceiling.margin
            self._out_of_room = self.is_at_ceiling and used > _BLAMELESS_GROWTH
        longest = _EARLY_INTERVAL if time.monotonic() - self.began < _EARLY else _INTERVAL
        self.interval = min(max(min(rooms, default=2**62) / FASTEST_GROWTH, _SHORTEST_INTERVAL), longest)
        return self._out_of_room

    def memory(self, killed: bool) -> Memory:
        """`killed` says whether a process may have received a SIGKILL that ipytriage did not send."""
        kills = self._ceiling.oom_kills() if killed else None
        return Memory(
            samples=self.timeline.samples(),
            limit=self.limit,
            limit_source=("option" if self._option_applies() else self._ceiling.source)
            if self.limit
            else None,
            devices=self.gpu.devices(),
            shm_limit=self._shm_limit,
            descriptor_limit=self._descriptor_limit,
            oom_killed=None if kills is None or self._oom_kills is None else kills > self._oom_kills,
        )

    def notices(self) -> tuple[Notice, ...]:
        if not self.gpu.problem:
            return ()
        text = f"The driver's GPU figures are missing: {self.gpu.problem}. Check that `nvidia-smi` works."
        return (Notice("no-gpu-timeline", text=text),)

    def _option_applies(self) -> bool:
        if self._option is None or self._out_of_room:
            return False
        return self._ceiling.limit is None or self._option <= self._ceiling.limit

    def _shared_memory(self) -> int | None:
        try:
            mount = os.statvfs("/dev/shm")
        except (OSError, AttributeError):
            return None
        self._shm_limit = mount.f_blocks * mount.f_frsize or None
        return (mount.f_blocks - mount.f_bfree) * mount.f_frsize

    def _descriptors(self, pids: list[int]) -> int | None:
        """Count the descriptors of the process that has most, since the limit applies to each process."""
        count, pid = max((self._tree.table.descriptors(pid) or 0, pid) for pid in pids)
        if count > self._most_descriptors:
            self._most_descriptors = count
            self._descriptor_limit = self._tree.table.descriptor_limit(pid) or self._descriptor_limit
        return count or None
