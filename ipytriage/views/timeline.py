"""The memory samples as panels of curves, for the plot and for the sparklines."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..common.units import duration_text, size_text
from ..report import Device, Report, Sample
from .phrases import one_line
from .places import line_label

MEMORY_FAMILIES = frozenset({"host-oom", "cuda-oom", "shared-memory"})
_BLOCKS = "▁▂▃▄▅▆▇█"
_LIMITS = {"option": "--memory-limit", "cgroup": "container limit", "machine": "machine's memory"}
# The first of these that a device has is the one whose peak is named.
_GPU_CURVES = {
    "allocated": "allocated (torch)",
    "reserved": "reserved (torch)",
    "process": "this cell (NVML)",
    "used": "whole device (NVML)",
    "kernel": "the kernel (NVML)",
}


@dataclass(frozen=True)
class Curve:
    label: str
    points: tuple[tuple[Sample, int], ...]

    @property
    def peak(self) -> tuple[Sample, int]:
        return max(self.points, key=lambda point: point[1])

    def columns(self, number: int) -> list[int]:
        """The highest value in each of so many equal stretches of time, so that no spike is lost."""
        start, span = self.points[0][0].t, self.points[-1][0].t - self.points[0][0].t
        highest: dict[int, int] = {}
        latest: dict[int, int] = {}
        for sample, value in self.points:
            column = max(0, min(number - 1, int((sample.t - start) / span * number))) if span > 0 else 0
            highest[column], latest[column] = max(highest.get(column, 0), value), value
        columns, held = [], 0
        for column in range(number):
            columns.append(highest.get(column, held))
            held = latest.get(column, held)
        return columns


@dataclass(frozen=True)
class Panel:
    title: str
    curves: tuple[Curve, ...]  # The main curve comes first.
    limit: int | None
    limit_label: str


def panels(report: Report) -> list[Panel]:
    """A panel for each GPU that has readings, and then one for the host."""
    memory = report.memory
    if not memory.samples:
        return []
    devices = {device.id: device for device in memory.devices}
    seen = dict.fromkeys(name for sample in memory.samples for name in sample.gpu or ())
    found = [_gpu_panel(devices.get(name, Device(name)), memory.samples) for name in seen]
    curves = [
        _curve("in all", [(sample, sample.host) for sample in memory.samples]),
        _curve("workers", [(s, sum(s.workers.values())) for s in memory.samples]),
        _curve("/dev/shm", [(s, s.shm) for s in memory.samples]),
    ]
    # A curve that hugs the axis is only clutter.
    visible = [c for c in curves[1:] if c.points and c.peak[1] > curves[0].peak[1] / 50]
    host = Panel("Host", (curves[0], *visible), memory.limit, _LIMITS.get(memory.limit_source or "", "limit"))
    return [*(panel for panel in found if panel.curves), host]


def _gpu_panel(device: Device, samples: Sequence[Sample]) -> Panel:
    uses = [(sample, sample.gpu[device.id]) for sample in samples if sample.gpu and device.id in sample.gpu]
    curves = [
        _curve(label, [(sample, getattr(use, field)) for sample, use in uses])
        for field, label in _GPU_CURVES.items()
    ]
    title = one_line(f"GPU {device.id}" + (f" ({device.name})" if device.name else ""), 60)
    measured = [curve for curve in curves if curve.points]
    in_use = [curve for curve in measured if curve.peak[1]]
    return Panel(title, tuple(in_use or measured[:1]), device.total, "device total")


def _curve(label: str, readings: Sequence[tuple[Sample, int | None]]) -> Curve:
    return Curve(label, tuple((sample, value) for sample, value in readings if value is not None))


def whole_run(report: Report) -> tuple[float, float]:
    samples = report.memory.samples
    return min(0.0, samples[0].t), max(samples[-1].t, report.duration or 0, 0.001)


def sparkline(values: Sequence[int]) -> str:
    top = max(values, default=0) or 1
    return "".join(_BLOCKS[round(max(value, 0) / top * (len(_BLOCKS) - 1))] for value in values)


def peak_line(report: Report, sample: Sample) -> str:
    """The peak's line, such as 'line 4 of this cell: batches.append(x)', or as much of that as is known.

    Where memory ran out and a line is known to have filled it, that line stands for the one that was running.
    """
    where = report.cause if report.cause and report.cause.kind == "memory" else sample
    parts = (line_label(report, where.file, where.line), where.source)
    return one_line(": ".join(part for part in parts if part), 120)


def describe(report: Report, panel: Panel) -> str:
    """The panel in a sentence, which is also the picture's alt text."""
    curve = panel.curves[0]
    sample, peak = curve.peak
    source = "" if panel.title == "Host" else f", {curve.label}"
    limit = f" of {size_text(panel.limit)} ({panel.limit_label})" if panel.limit else ""
    line = peak_line(report, sample)
    text = f"{panel.title}{source}: peak {size_text(peak)}{limit} at {duration_text(sample.t)}"
    return f"{text}, {line}" if line else text


def memory_matters(report: Report) -> bool:
    """Whether memory use may explain the outcome, or is all that there is to report."""
    return (
        report.outcome in ("finished", "killed")
        or report.stopped_by == "memory-limit"
        or any(diagnosis.family in MEMORY_FAMILIES for diagnosis in report.diagnoses)
    )
