"""Everything that state knows about devices. Nothing here initialises CUDA."""

import contextlib
import ctypes
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from .memory import Block, window

if TYPE_CHECKING:
    from .graph import Graph

NOT_INITIALISED = 3
IS_MANAGED = 8  # An attribute of a pointer.
PATIENCE = 10.0  # The seconds for which the kernel waits for a full device.
_RETRY_INTERVAL = 0.1
_SIZE = r"(\d+(?:\.\d+)?) ([bKMG])(?:ytes|iB)"
# After one of these, only a new process can use the GPU.
_STICKY = re.compile(
    r"illegal memory access|launch timed out and was terminated|device-side assert triggered|hardware stack error"
    r"|illegal instruction was encountered|misaligned address|invalid program counter|unspecified launch failure"
    r"|operation not supported on global/shared address space|uncorrectable NVLink error"
)


def _started_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1", getattr(os, "RTLD_NOLOAD", 0) | getattr(os, "RTLD_LAZY", 0))
        return driver if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != NOT_INITIALISED else None
    except (OSError, AttributeError):
        return None


def _started_torch() -> Any:
    """`torch.cuda`, if this process has initialised it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and getattr(cuda, "is_initialized", bool)() else None


def cuda_fork_hazard() -> str | None:
    """Asks the driver itself: `torch.cuda.is_available()` and even a CPU `backward()` initialise it."""
    if _started_driver() or getattr(sys.modules.get("torch.cuda"), "_initialized", False):  # Or ROCm's.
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
        # While a graph is being captured, it is only the waiting that is refused.
        return None if "captur" in str(error) else error.with_traceback(None)
    return None


def cuda_context_is_dead() -> bool:
    """Whether torch can no longer use the GPU in this process. Any other error is reported only once."""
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

    generator_states: dict[int, bytes]  # Of the default generators, by device.
    current_device: int
    is_fork: bool  # Whether the process is a fork, in which no library can read a device.

    def block(self, storage: Any) -> Block | None:
        """The storage's bytes on the host, or None for ordinary memory. It may raise CannotTravelError."""

    def generator_state(self, generator: Any) -> bytes:
        """Of a CUDA generator. It may raise CannotTravelError."""


_sources: list[Saved] = []


@contextlib.contextmanager
def sending_from(source: Saved) -> Iterator[None]:
    """Meanwhile, all that lies on a device is read from `source`, and CUDA is not called."""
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


def device_storages(graph: "Graph") -> list[Any]:
    blocks = (kind.block(obj) for kind, obj in graph.members("block")) if "torch" in sys.modules else ()
    return [block.storage for block in blocks if isinstance(block, DeviceBlock)]


def free_memory(device: Any) -> int:
    cuda = sys.modules["torch"].cuda
    cuda.empty_cache()  # What this process has only reserved would be of no use to another.
    return int(cuda.mem_get_info(device)[0])


def is_managed(address: int) -> bool:
    """Whether the driver moves this memory between the host and a device. torch takes it for the host's."""
    driver, answer = _started_driver(), ctypes.c_uint()
    ask = getattr(driver, "cuPointerGetAttribute", None)
    return bool(ask and not ask(ctypes.byref(answer), IS_MANAGED, ctypes.c_uint64(address)) and answer.value)


def shortfall(error: BaseException | None) -> int | None:
    """For a device's out-of-memory error, the bytes that were lacking, or 0 if it does not say."""
    text = " ".join(part for part in error.args if isinstance(part, str)) if error is not None else ""
    if not re.search(r"(CUDA|HIP|MPS).{0,20} out of memory", text):
        return None
    sizes = (re.search(pattern, text) for pattern in (f"Tried to allocate {_SIZE}", f"{_SIZE} (is )?free"))
    wanted, free = (float(size[1]) * 1024 ** "bKMG".index(size[2]) if size else 0 for size in sizes)
    return max(int(wanted - free), 0)


def brief(error: BaseException) -> str:
    """Without the advice that torch appends."""
    return re.split(r"\n|\. ", str(error).strip())[0][:120]


class Patience:
    """A killed process and its workers hold their device memory until the last of them has ended."""

    def __init__(self, seconds: float, progress: Callable[[str], None] | None = None) -> None:
        self._left, self._progress = seconds, progress

    def allocate(self, device: Any, call: Callable[..., Any], *arguments: Any) -> Any:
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
