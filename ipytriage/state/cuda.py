"""What this package knows about GPUs. Nothing here initialises CUDA."""

import contextlib
import ctypes
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..compat.torch_settings import was_cuda_initialised
from .memory import Block, window

CUDA_ERROR_NOT_INITIALIZED = 3
CU_POINTER_ATTRIBUTE_IS_MANAGED = 8
PATIENCE = 10.0  # The seconds for which the kernel waits for a full device.
_RETRY_INTERVAL = 0.1
_SIZE = r"(\d+(?:\.\d+)?) ([bKMG])(?:ytes|iB)"
# After one of these errors, only a new process can use the GPU.
_STICKY = re.compile(
    r"illegal memory access|launch timed out and was terminated|device-side assert triggered|hardware stack error"
    r"|illegal instruction was encountered|misaligned address|invalid program counter|unspecified launch failure"
    r"|operation not supported on global/shared address space|uncorrectable NVLink error"
)


def _started_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1", getattr(os, "RTLD_NOLOAD", 0) | getattr(os, "RTLD_LAZY", 0))
        return (
            driver
            if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED
            else None
        )
    except (OSError, AttributeError):
        return None


def _started_torch() -> Any:
    """`torch.cuda`, if this process has initialised it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and getattr(cuda, "is_initialized", bool)() else None


def cuda_fork_hazard() -> str | None:
    """Why a fork could not use the GPU, if it could not.

    The driver is asked directly, because `torch.cuda.is_available()` and even a `backward()` on the CPU initialise
    it.
    """
    if _started_driver() or was_cuda_initialised():  # The second covers ROCm.
        return "the CUDA driver is initialised, and a fork could not use it"
    return None


def pending_cuda_error() -> RuntimeError | None:
    """Wait for the work that torch has queued on its devices, and return the error that this brings out."""
    cuda = _started_torch()
    try:
        for device in range(cuda.device_count()) if cuda else ():
            if cuda.memory_reserved(device):  # Synchronising an unused device would give it a context.
                cuda.synchronize(device)
    except RuntimeError as error:
        # CUDA refuses to synchronise while a graph is being captured, and that is no fault.
        return None if "captur" in str(error) else error.with_traceback(None)
    return None


def cuda_context_is_dead() -> bool:
    """Whether torch can no longer use the GPU here. Only a sticky error is raised twice in a row."""
    return pending_cuda_error() is not None and pending_cuda_error() is not None


def is_sticky_cuda_error(error: BaseException | None) -> bool:
    """Whether CUDA is unusable after this error. Its text decides only where torch cannot be asked."""
    if error is not None and _started_torch():
        return cuda_context_is_dead()
    for _ in range(20):
        if error is None:
            break
        text = " ".join(part for part in error.args if isinstance(part, str))
        if re.search(r"CUDA|cuda|HIP|Triton", text) and _STICKY.search(text):
            return cuda_fork_hazard() is not None
        error = error.__cause__ or error.__context__
    return False


class Saved(Protocol):
    """What a process that cannot call CUDA knows of its devices."""

    generator_states: dict[int, bytes]  # The states of the default generators, by device.
    current_device: int
    is_fork: bool  # Whether the process is a fork, in which no library can read a device.

    def block(self, storage: Any) -> Block | None:
        """The storage's bytes on the host, or None for ordinary memory. It may raise CannotTravelError."""

    def generator_state(self, generator: Any) -> bytes:
        """The state of a CUDA generator. It may raise CannotTravelError."""


_sources: list[Saved] = []


@contextlib.contextmanager
def sending_from(source: Saved) -> Iterator[None]:
    """Within this block, read device memory from `source` and do not call CUDA."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.pop()


def saved() -> Saved | None:
    return _sources[-1] if _sources else None


@dataclass(frozen=True)
class DeviceBlock(Block):
    """A storage on a device, read and written through the host a piece at a time."""

    storage: Any = field(default=None, compare=False)

    @property
    def on_host(self) -> bool:
        return False

    def read(self, start: int, stop: int) -> memoryview:
        return _bytes_of(self._slice(start, stop).cpu())

    @contextlib.contextmanager
    def writing(self, start: int, stop: int) -> Iterator[memoryview]:
        torch = sys.modules["torch"]
        staged = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        yield _bytes_of(staged)
        self._slice(start, stop).copy_(staged)

    def _slice(self, start: int, stop: int) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(
            self.storage, start, [stop - start]
        )


def _bytes_of(tensor: Any) -> memoryview:
    return memoryview(window(tensor, tensor.data_ptr(), tensor.numel())).cast("B")


def free_memory(device: object) -> int:
    cuda = sys.modules["torch"].cuda
    cuda.empty_cache()  # Release torch's cached blocks, which another process could not use.
    return int(cuda.mem_get_info(device)[0])


def is_managed(address: int) -> bool:
    """Whether this is CUDA's managed memory, which torch takes for host memory."""
    driver, answer = _started_driver(), ctypes.c_uint()
    ask = getattr(driver, "cuPointerGetAttribute", None)
    if not ask or ask(ctypes.byref(answer), CU_POINTER_ATTRIBUTE_IS_MANAGED, ctypes.c_uint64(address)):
        return False
    return bool(answer.value)


def shortfall(error: BaseException | None) -> int | None:
    """The bytes that an out-of-memory error lacked, 0 if it does not say, or None for any other error."""
    text = " ".join(part for part in error.args if isinstance(part, str)) if error is not None else ""
    if not re.search(r"(CUDA|HIP|MPS).{0,20} out of memory", text):
        return None
    sizes = (re.search(pattern, text) for pattern in (f"Tried to allocate {_SIZE}", f"{_SIZE} (is )?free"))
    wanted, free = (float(size[1]) * 1024 ** "bKMG".index(size[2]) if size else 0 for size in sizes)
    return max(int(wanted - free), 0)


def brief(error: BaseException) -> str:
    """The first sentence of an error, without the advice that torch appends."""
    return re.split(r"\n|\. ", str(error).strip())[0][:120]


class RetryingAllocator:
    """Retries allocations on a full device.

    A killed process and its workers hold their device memory until the last of them has ended.
    """

    def __init__(self, seconds: float, progress: Callable[[str], None] | None = None) -> None:
        self._left, self._progress = seconds, progress

    def allocate(self, device: object, call: Callable[..., Any], *arguments: Any) -> Any:
        while True:
            try:
                return call(*arguments)
            except RuntimeError as error:
                if self._left <= 0 or shortfall(error) is None:
                    raise
            if self._progress:
                self._progress(f"Waiting for memory on {device}")
            self._left -= _RETRY_INTERVAL
            time.sleep(_RETRY_INTERVAL)
