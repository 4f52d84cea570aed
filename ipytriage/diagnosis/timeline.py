"""What the memory samples show, in numbers."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..common.units import size_text
from ..report import GpuUse, Memory, Sample

MIB = 2**20
_SLICES = 4
SIZE = r"(\d[\d.]* ?(?:[KMGTPE]i?B|bytes))"

Measure = Callable[[Sample], int | None]


def size_in(text: str) -> int:
    """The bytes in a match of SIZE. torch writes GB where it means GiB."""
    match = re.match(r"(\d{1,30}(?:\.\d+)?)[\d.]*\s?([KMGTPE]?)", text.upper())
    return int(float(match[1]) * 1024 ** " KMGTPE".index(match[2] or " ")) if match else 0


@dataclass(frozen=True)
class Growth:
    """A series' climb from its lowest level to its peak."""

    start: int
    peak: int
    seconds: float
    steady: bool  # Whether it rose in each quarter of that time.
    source: str | None  # The user's line under which it rose most.

    def describe(self, what: str, unit: Callable[[float], str] = size_text) -> str:
        text = f"{what} rose from {unit(self.start)} to {unit(self.peak)} in {self.seconds:.1f} s"
        if self.steady:
            text += f", steadily, by {_rate((self.peak - self.start) / self.seconds, unit)}"
        return f"{text}, most of it at `{self.source}`" if self.source else text


def _rate(per_second: float, unit: Callable[[float], str]) -> str:
    return f"{unit(per_second)} a second" if per_second >= 1 else f"{unit(per_second * 3600)} an hour"


def growth(samples: Sequence[Sample], measure: Measure, least: int = 48 * MIB) -> Growth | None:
    """The climb of one measure to its peak, or None if it rose by less than `least`."""
    series = [(sample, value) for sample in samples if (value := measure(sample)) is not None]
    if len(series) < 2:
        return None
    top = max(range(len(series)), key=lambda index: series[index][1])
    floor = min(value for _, value in series[: top + 1])
    rise = series[top][1] - floor
    if rise < max(least, 1):
        return None
    # Time spent idle before the climb would hide its steadiness and understate its rate.
    first = max(index for index in range(top) if series[index][1] <= floor + rise / 50)
    climb = series[first : top + 1]
    by_line: collections.Counter[str | None] = collections.Counter()
    for (_, before), (sample, after) in itertools.pairwise(climb):
        by_line[sample.source] += after - before
    source, share = by_line.most_common(1)[0]
    seconds = climb[-1][0].t - climb[0][0].t
    steady = seconds > 0 and _is_steady([(sample.t, value) for sample, value in climb], rise)
    return Growth(climb[0][1], climb[-1][1], seconds, steady, source if share >= rise / 2 else None)


def _is_steady(points: list[tuple[float, int]], rise: int) -> bool:
    """Whether the highest level so far kept rising. The level itself goes up and down in each training step."""
    start, length = points[0][0], points[-1][0] - points[0][0]
    ends = [start + length * part / _SLICES for part in range(_SLICES)] + [points[-1][0]]
    levels = [max(value for t, value in points if t <= end) for end in ends]
    return len(points) > _SLICES and all(b - a >= rise / 20 for a, b in itertools.pairwise(levels))


def growing_workers(samples: Sequence[Sample]) -> dict[str, Growth]:
    def of(pid: str) -> Measure:
        return lambda sample: sample.workers.get(pid)

    fullest = max(samples, key=lambda sample: sample.host, default=None)
    climbs = {pid: growth(samples, of(pid), 24 * MIB) for pid in (fullest.workers if fullest else ())}
    return {pid: climb for pid, climb in climbs.items() if climb}


def fullest_gpu(memory: Memory) -> tuple[str, GpuUse] | None:
    """The device on which the cell held most, and its use at that moment."""
    uses = [item for sample in memory.samples for item in (sample.gpu or {}).items()]
    return max(
        reversed(uses),
        key=lambda item: (item[1].reserved or item[1].process or 0, item[1].used or 0),
        default=None,
    )


def gpu_growth(memory: Memory) -> Growth | None:
    """The fullest GPU's climb. It prefers torch's own count, since the driver's includes torch's cache."""
    fullest = fullest_gpu(memory)
    if fullest is None:
        return None
    device, use = fullest
    series = next((name for name in ("allocated", "process") if getattr(use, name) is not None), "used")
    return growth(memory.samples, lambda sample: getattr((sample.gpu or {}).get(device), series, None))


def peak(samples: Sequence[Sample], measure: Measure) -> int:
    return max((measure(sample) or 0 for sample in samples), default=0)
