"""Whether and how often a standby may be taken for ordinary cells. One costs about 10 ms for each GiB in use."""

from __future__ import annotations

import functools
import os
import time
from collections import deque

from ..common.processes.procfs import ProcTable, read_text
from ..common.units import size_text
from ..monitor import Ceiling

_SHARE = 0.1  # At most this share of the time goes to standbys that are not cheap.
_CREDIT = 1.0  # This many seconds may be spent at once, however costly standbys are.


class Pace:
    cheap = 0.25  # Seconds. Up to this cost, every cell gets a standby of its own.

    def __init__(self) -> None:
        self._costs: deque[float] = deque(maxlen=3)
        self._credit, self._counted = _CREDIT, time.monotonic()

    @property
    def cost(self) -> float:
        """The least of the last few costs, so that one slow moment of the machine does not count."""
        return min(self._costs, default=0.0)

    @property
    def is_cheap(self) -> bool:
        return self.cost <= self.cheap

    def wait(self, now: float) -> float:
        """Return the seconds until another standby is affordable."""
        return max(self.cost - self._credit_at(now), 0.0) / _SHARE

    def spend(self, began: float, ended: float) -> None:
        self._costs.append(ended - began)
        self._credit, self._counted = max(self._credit_at(began) - self.cost, 0.0), ended

    def _credit_at(self, now: float) -> float:
        return min(self._credit + (now - self._counted) * _SHARE, max(_CREDIT, self.cost))


def check_room() -> None:
    """Raise OSError if a standby, which has page tables of its own, could be what makes memory run out."""
    ceiling, is_strict = _limits()
    if is_strict:
        raise OSError("the system does not overcommit memory, and a standby would count twice")
    room, resident = ceiling.room(), ProcTable().resident(os.getpid())
    if room is not None and room < ceiling.margin // 2 + (resident.page_tables if resident else 0):
        raise OSError(f"only {size_text(max(room, 0))} of memory are free")


@functools.cache
def _limits() -> tuple[Ceiling, bool]:
    return Ceiling.find(), read_text("/proc/sys/vm/overcommit_memory").strip() == "2"
