"""Sends torch's own counts of GPU memory to the monitor as they change, since a crash would lose them."""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_INTERVAL = 0.05
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # These are NVIDIA's, WSL's and AMD's.


@dataclass(frozen=True)
class AllocatorReading:
    pid: int
    device: str  # torch's name for the device, such as "cuda:0".
    allocated: int
    reserved: int
    name: str | None = None
    uuid: str | None = None
    total: int | None = None


def start_stream(send: Callable[[AllocatorReading], None]) -> None:
    """Start the thread only where there may be a GPU, because Python warns at every fork of a threaded process."""
    if sys.platform == "darwin" or any(map(os.path.exists, _DRIVER_FILES)):
        # Using `_thread` keeps this thread out of the user's `threading.enumerate()`.
        _thread.start_new_thread(stream, (send,))


def stream(send: Callable[[AllocatorReading], None]) -> None:
    reader = AllocatorReader()
    last: dict[str, AllocatorReading] = {}
    while True:
        time.sleep(_INTERVAL)
        try:
            readings = reader.read(sys.modules.get("torch"))
        except (AttributeError, RuntimeError):  # torch is half imported, or its CUDA context is dead.
            continue
        for reading in readings:
            if last.get(reading.device) != reading:
                last[reading.device] = reading
                send(reading)


class AllocatorReader:
    """Reads only the devices that are already in use, so that it never initialises one."""

    def __init__(self) -> None:
        self._peaks: dict[tuple[int, str], int] = {}

    def read(self, torch: Any) -> list[AllocatorReading]:
        if torch is None:
            return []
        if torch.cuda.is_initialized():
            return list(self._cuda(torch.cuda))
        if sys.platform == "darwin" and torch.backends.mps.is_available():
            allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
            return [AllocatorReading(os.getpid(), "mps", allocated, reserved)] if allocated else []
        return []

    def _cuda(self, cuda: Any) -> Iterator[AllocatorReading]:
        for index in range(cuda.device_count()):
            stats = cuda.memory_stats_as_nested_dict(index)
            if not stats or not stats["reserved_bytes"]["all"]["peak"]:
                continue
            allocated = self._highest(index, "allocated_bytes", stats)
            reserved = self._highest(index, "reserved_bytes", stats)
            card = cuda.get_device_properties(index)
            uuid = str(card.uuid) if hasattr(card, "uuid") else None
            yield AllocatorReading(
                os.getpid(), f"cuda:{index}", allocated, reserved, card.name, uuid, card.total_memory
            )

    def _highest(self, index: int, counter: str, stats: Any) -> int:
        """Return the current value, or the peak if a new one was reached since the last reading."""
        numbers = stats[counter]["all"]
        rose = numbers["peak"] > self._peaks.get((index, counter), 0)
        self._peaks[index, counter] = numbers["peak"]
        return int(numbers["peak" if rose else "current"])
