"""A bounded series of samples that never loses a peak."""

from __future__ import annotations

from collections.abc import Iterator

from ...report import Sample

_Peaks = dict[str, tuple[int, Sample]]  # Each series' highest value, with the sample that had it.


class Timeline:
    """Cuts time into slots, and keeps from each the samples at which some series was highest.

    When the slots run out they are joined in pairs. Only real samples are kept, so each peak keeps
    its own time and source line.
    """

    def __init__(self, slots: int = 400, width: float = 0.01) -> None:
        self._capacity = slots
        self._width = width
        self._slots: dict[int, _Peaks] = {}
        self._first: Sample | None = None
        self.last: Sample | None = None

    def add(self, sample: Sample) -> None:
        self._first = self._first or sample
        self.last = sample
        peaks = {name: (value, sample) for name, value in _series(sample) if value is not None}
        _keep_higher(self._slots.setdefault(int(sample.t / self._width), {}), peaks)
        while len(self._slots) > self._capacity:
            narrow, self._slots = self._slots, {}
            self._width *= 2
            for index, peaks in narrow.items():
                _keep_higher(self._slots.setdefault(index // 2, {}), peaks)

    def samples(self) -> tuple[Sample, ...]:
        peaks = [sample for slot in self._slots.values() for _, sample in slot.values()]
        kept = {id(sample): sample for sample in (self._first, *peaks, self.last) if sample}
        return tuple(sorted(kept.values(), key=lambda sample: sample.t))


def _keep_higher(slot: _Peaks, peaks: _Peaks) -> None:
    for name, peak in peaks.items():
        if name not in slot or peak[0] > slot[name][0]:
            slot[name] = peak


def _series(sample: Sample) -> Iterator[tuple[str, int | None]]:
    yield "host", sample.host
    yield "shm", sample.shm
    yield "descriptors", sample.descriptors
    for device, use in (sample.gpu or {}).items():
        for name, value in vars(use).items():
            yield f"{device} {name}", value
