"""Binds NVIDIA's management library through ctypes. It reads the driver's counters and never initialises CUDA."""

from __future__ import annotations

import ctypes
import struct
import sys
from dataclasses import dataclass
from typing import Any

NVML_SUCCESS, NVML_ERROR_INSUFFICIENT_SIZE, NVML_ERROR_FUNCTION_NOT_FOUND = 0, 7, 13
NVML_DEVICE_MIG_ENABLE = 1
_ERRORS = {
    1: "it was not initialised",
    2: "it refused an argument",
    3: "this device does not support the query",
    4: "permission was denied",
    6: "the device was not found",
    9: "the NVIDIA driver is not loaded",
    13: "the driver lacks a function",
    15: "the GPU has fallen off the bus",
    18: "the driver and its library are different versions",
    25: "the driver expects another version of a structure",
}
_MEMORY_V2 = 0x02000028  # This is `nvmlMemory_v2`: a version and a structure's size.
_ABSURD = 2**50  # No real size is this large. NVML gives 2**64 - 1 for one that is unknown.
_WIDEST_PROCESS_ENTRY = 32


class NvmlError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed: {_ERRORS.get(code, 'unknown error')} (code {code})")
        self.code = code


@dataclass(frozen=True)
class Gpu:
    """A whole device, or one MIG slice of it."""

    handle: int
    index: str
    name: str | None
    uuid: str | None


@dataclass(frozen=True)
class GpuMemory:
    total: int | None
    used: int | None


class Nvml:
    """Raises OSError if the library is absent, and NvmlError if it does not work."""

    def __init__(self, path: str | None = None) -> None:
        self._library = ctypes.CDLL(path or ("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"))
        self._call("nvmlInit_v2")

    def driver_version(self) -> str | None:
        return self._text("nvmlSystemGetDriverVersion")

    def gpus(self) -> list[Gpu]:
        """List the devices that answer. A device in MIG mode is replaced by its slices."""
        found = []
        for index in range(self._number("nvmlDeviceGetCount_v2")):
            if handle := self._handle("nvmlDeviceGetHandleByIndex_v2", index):
                for label, part in (self._slices(handle, index) or {str(index): handle}).items():
                    device = ctypes.c_void_p(part)
                    name = self._text("nvmlDeviceGetName", device)
                    found.append(Gpu(part, label, name, self._text("nvmlDeviceGetUUID", device)))
        return found

    def memory(self, gpu: Gpu) -> GpuMemory:
        handle = ctypes.c_void_p(gpu.handle)
        buffer = ctypes.create_string_buffer(struct.pack("I", _MEMORY_V2), 40)
        if self._status("nvmlDeviceGetMemoryInfo_v2", handle, buffer) == NVML_SUCCESS:
            total, _reserved, _free, used = struct.unpack_from("4Q", buffer, 8)
        else:
            self._call("nvmlDeviceGetMemoryInfo", handle, buffer)
            total, _free, used = struct.unpack_from("3Q", buffer)
        return GpuMemory(_size(total), _size(used))

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        """The bytes that each pid holds. In a container these may be the host's pids."""
        try:
            # The _v3 function is avoided, because the size of its entries differs between driver releases.
            return self._processes("nvmlDeviceGetComputeRunningProcesses_v2", gpu, 24)
        except NvmlError:
            return self._processes("nvmlDeviceGetComputeRunningProcesses", gpu, 16)

    def utilisation(self, gpu: Gpu) -> int:
        """The percentage of the last sampling period in which the device ran some kernel."""
        rates = (ctypes.c_uint * 2)()
        self._call("nvmlDeviceGetUtilizationRates", ctypes.c_void_p(gpu.handle), rates)
        return int(rates[0])

    def _processes(self, function: str, gpu: Gpu, stride: int) -> dict[int, int | None]:
        room = 16
        for _ in range(3):
            count = ctypes.c_uint(room)
            buffer = ctypes.create_string_buffer(room * _WIDEST_PROCESS_ENTRY)
            code = self._status(function, ctypes.c_void_p(gpu.handle), ctypes.byref(count), buffer)
            if code == NVML_SUCCESS:
                offsets = range(0, min(count.value, room) * stride, stride)
                entries = (struct.unpack_from("IQ", buffer, offset) for offset in offsets)
                return {pid: _size(used) or None for pid, used in entries}
            if code != NVML_ERROR_INSUFFICIENT_SIZE:
                break
            room = min(count.value, 65536) + 16
        raise NvmlError(function, code)

    def _slices(self, handle: int, index: int) -> dict[str, int]:
        device, mode, pending = ctypes.c_void_p(handle), ctypes.c_uint(), ctypes.c_uint()
        count = ctypes.c_uint()
        self._status("nvmlDeviceGetMigMode", device, ctypes.byref(mode), ctypes.byref(pending))
        if mode.value == NVML_DEVICE_MIG_ENABLE:
            self._status("nvmlDeviceGetMaxMigDeviceCount", device, ctypes.byref(count))
        slots = {
            n: self._handle("nvmlDeviceGetMigDeviceHandleByIndex", device, n) for n in range(count.value)
        }
        return {f"{index}/{slot}": part for slot, part in slots.items() if part}

    def _handle(self, function: str, *arguments: Any) -> int | None:
        handle = ctypes.c_void_p()
        return (
            handle.value if self._status(function, *arguments, ctypes.byref(handle)) == NVML_SUCCESS else None
        )

    def _number(self, function: str) -> int:
        number = ctypes.c_uint()
        self._call(function, ctypes.byref(number))
        return number.value

    def _text(self, function: str, *arguments: Any) -> str | None:
        buffer = ctypes.create_string_buffer(96)
        code = self._status(function, *arguments, buffer, len(buffer))
        return buffer.value.decode(errors="replace") if code == NVML_SUCCESS else None

    def _call(self, function: str, *arguments: Any) -> None:
        if code := self._status(function, *arguments):
            raise NvmlError(function, code)

    def _status(self, function: str, *arguments: Any) -> int:
        found = getattr(self._library, function, None)
        return int(found(*arguments)) if found else NVML_ERROR_FUNCTION_NOT_FOUND


def _size(value: int) -> int | None:
    return value if value < _ABSURD else None
