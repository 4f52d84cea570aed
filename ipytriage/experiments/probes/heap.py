"""Checks the heap between steps. A check is slow, so each run only narrows down the steps for the next run."""

from __future__ import annotations

import math
import os
import sys
import time
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...common.syscalls import libc
from ...monitor.agent.source import frame_at
from ...monitor.native import arenas
from ...monitor.native.heap import heap_damage
from .journal import Journal
from .steps import Steps, cause_at, turn_of

_M_MMAP_MAX = -4
_CHECKS_IN_STRETCH = 6
_SECONDS = 20.0  # The time limit for one walk of the heap.


@dataclass(frozen=True)
class Stretch:
    """In one process, the heap was whole after step `good`, and was damaged or the process dead by step `bad`."""

    process: str
    good: int
    bad: int

    def includes(self, step: int) -> bool:
        """Whether the heap is to be checked after this step. The checks are spread evenly over the stretch."""
        length = self.bad - self.good
        stride = 1 if length <= _CHECKS_IN_STRETCH + 2 else math.ceil(length / _CHECKS_IN_STRETCH)
        return self.good <= step <= self.bad and ((step - self.good) % stride == 0 or step == self.bad)


class HeapProbe(Steps):
    def __init__(self, journal: Journal, stretch: Stretch | None) -> None:
        super().__init__(journal)
        self._stretch, self._good, self._due = stretch, {"0": 0}, 0.0

    def start(self, namespace: dict[str, Any]) -> None:
        # Keep malloc from using mmap, so that large blocks lie in the heap too, where their headers are checked.
        libc().mallopt(_M_MMAP_MAX, 0)
        if self._stretch is None and (damage := heap_damage(_SECONDS)):
            self.journal.put("earlier", damage.description)
            self.journal.end_run()

    def after(self, frame: types.FrameType, line: int, passed: Iterable[Any]) -> None:
        step, good = self.count, self._good.setdefault(self.process, 0)
        if self._is_due():
            began = time.monotonic()
            if damage := heap_damage(_SECONDS):
                arenas.start_afresh()  # Describing the line allocates, and must not run into the damage.
                self.journal.put("damaged", [self.process, good, step])
                if good == step - 1:
                    detail = f"The heap was whole before this line{turn_of(frame)}. "
                    detail += f"After it, {damage.description}{self._meanwhile()}"
                    self.journal.put_cause(cause_at(frame, line, "heap", detail))
                self.journal.end_run()
            self._good[self.process] = good = step
            self._due = (
                2 * time.monotonic() - began
            )  # Wait as long as the check took, so checks get half the time.
        self.journal.put(f"progress-{os.getpid()}", [self.process, good, step])

    def _is_due(self) -> bool:
        stretch = self._stretch
        if stretch and stretch.process == self.process and self.count <= stretch.bad:
            return stretch.includes(self.count)
        return time.monotonic() >= self._due and (stretch is None or stretch.process == self.process)

    def _meanwhile(self) -> str:
        """Name the other threads that are in a native call from the user's code, and may have done the damage."""
        tops = sys._current_frames()
        others = [
            frame_at(frame.f_code.co_filename, line)
            for ident, (frame, line) in list(self.running.items())
            if tops.get(ident) is frame
        ]
        return "".join(f". Another thread was meanwhile at `{other.source}`" for other in others[:2])
