"""Measures GPU memory from two sources, NVML and the child's own allocator, and joins them by device."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ...common.logs import log, suppress
from ...report import Device, GpuUse
from ..agent.allocator import AllocatorReading
from .nvml import Gpu, Nvml, NvmlError

_INTERVAL = 0.05
_BUSY_SHARE = 0.2  # At most this share of the time is spent in the driver, whose locks the cell needs too.
_DETAIL_GAP = 0.25


@dataclass(frozen=True)
class _Reading:
    total: int | None = None
    used: int | None = None
    processes: dict[int, int | None] = field(default_factory=dict)
    busy: bool = False


@functools.cache
def open_nvml() -> Nvml | NvmlError | None:
    """Return the library, or the error that keeps it from working, or None where there is no NVIDIA driver."""
    try:
        return Nvml()
    except NvmlError as error:
        log("NVML does not work: %s", error)
        return error
    except OSError:
        return None


def has_driver() -> bool:
    """Whether there may be a driver. Once NVML is known to be missing, a cell needs no thread to poll it."""
    return not open_nvml.cache_info().currsize or open_nvml() is not None


class GpuMeter:
    """Polls NVML from its own thread, because the first call can take seconds and a hung driver never answers."""

    def __init__(self, kernel: int, use_nvml: bool, visible: str | None = None) -> None:
        """`visible` is the value of CUDA_VISIBLE_DEVICES."""
        self.problem: str | None = None
        self.driver: str | None = None
        self._kernel, self._visible = kernel, visible
        self._readings: dict[Gpu, _Reading] = {}
        self._allocators: dict[tuple[int, str], AllocatorReading] = {}
        self._devices: dict[str, Device] = {}
        self._closed = threading.Event()
        if use_nvml:
            threading.Thread(target=self._poll, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def record(self, reading: AllocatorReading) -> None:
        self._allocators[reading.pid, reading.device] = reading

    def devices(self) -> tuple[Device, ...]:
        return tuple(self._devices.values())

    def is_busy(self, pids: Collection[int]) -> bool:
        """Whether a device that these processes use is computing."""
        return any(reading.busy and self._uses(gpu, pids) for gpu, reading in self._readings.items())

    def read(self, pids: Collection[int]) -> dict[str, GpuUse] | None:
        uses = {}
        readings = self._readings
        for gpu, reading in readings.items():
            if gpu.index in self._devices or self._uses(gpu, pids) or _is_visible(gpu, self._visible):
                self._devices[gpu.index] = Device(gpu.index, gpu.name, gpu.uuid, reading.total)
                ours = sum(reading.processes.get(pid) or 0 for pid in pids)
                kernel = reading.processes.get(self._kernel)
                uses[gpu.index] = GpuUse(reading.used, ours or None, kernel=kernel)
        self._allocators = {key: found for key, found in self._allocators.items() if found.pid in pids}
        for found in self._allocators.values():
            name = next((gpu.index for gpu in readings if _is_same(gpu, found, len(readings))), found.device)
            self._devices.setdefault(name, Device(name, found.name, found.uuid, found.total))
            use = uses.get(name, GpuUse())
            allocated, reserved = (use.allocated or 0) + found.allocated, (use.reserved or 0) + found.reserved
            uses[name] = replace(use, allocated=allocated, reserved=reserved)
        return uses or None

    def _uses(self, gpu: Gpu, pids: Collection[int]) -> bool:
        listed = any(pid in pids for pid in self._readings[gpu].processes)
        return listed or any(_is_same(gpu, found, len(self._readings)) for found in self._allocators.values())

    def _poll(self) -> None:
        nvml = open_nvml()
        if not isinstance(nvml, Nvml):
            self.problem = str(nvml) if nvml else None
            return
        self.driver = nvml.driver_version()
        try:
            gpus = nvml.gpus()
        except NvmlError as error:
            self.problem = str(error)
            return
        detailed_at = -_DETAIL_GAP
        while True:
            began = time.monotonic()
            detailed = began - detailed_at >= _DETAIL_GAP
            detailed_at = began if detailed else detailed_at
            self._readings = {gpu: self._ask(nvml, gpu, detailed) for gpu in gpus}
            if self._closed.wait(max(_INTERVAL, (time.monotonic() - began) / _BUSY_SHARE)):
                return

    def _ask(self, nvml: Nvml, gpu: Gpu, detailed: bool) -> _Reading:
        last = self._readings.get(gpu, _Reading())
        try:
            memory = nvml.memory(gpu)
        except NvmlError as error:
            self.problem = f"on GPU {gpu.index}, {error}"
            return _Reading(last.total)
        reading = replace(last, total=memory.total, used=memory.used)
        if detailed or memory.used != last.used:
            # Many containers and MIG slices refuse these two queries, but the device's totals are still right.
            with suppress(NvmlError):
                reading = replace(reading, processes=nvml.processes(gpu))
            with suppress(NvmlError):
                reading = replace(reading, busy=nvml.utilisation(gpu) > 0)
        return reading


def _is_same(gpu: Gpu, reading: AllocatorReading, count: int) -> bool:
    """Whether both name one device. CUDA and NVML number devices differently, so several are matched by UUID."""
    if count == 1:
        return reading.device.startswith("cuda")
    return bool(gpu.uuid and reading.uuid and gpu.uuid.endswith(reading.uuid))


def _is_visible(gpu: Gpu, allowed: str | None) -> bool:
    """Whether CUDA_VISIBLE_DEVICES seems to allow this device. One that the cell uses is shown in any case."""
    if allowed is None:
        return True
    names = [name.strip() for name in allowed.split(",") if name.strip()]
    return any(name == gpu.index.split("/")[0] or (gpu.uuid or "").startswith(name) for name in names)
