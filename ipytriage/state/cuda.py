"""Everything that state knows about devices. Nothing here initialises CUDA."""

import contextlib
import ctypes
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .memory import Block, window
from .scope import StateError

NOT_INITIALISED = 3
CONTEXT = 600 * 2**20  # What a child's own CUDA context takes.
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


def _free_memory(device: Any) -> int | None:
    if device.type != "cuda":
        return None
    cuda = sys.modules["torch"].cuda
    cuda.empty_cache()  # What the kernel has only reserved would be of no use to the child.
    return int(cuda.mem_get_info(device)[0])


class Parking:
    """Keeps the kernel's copies on the host while a cell runs, where two copies would crowd the device."""

    def __init__(self, free_memory: Callable[[Any], int | None] = _free_memory) -> None:
        self._free_memory = free_memory
        self._parked: list[tuple[Any, Any]] = []

    def make_room(self, storages: Sequence[Any]) -> None:
        by_device = defaultdict(list)
        for storage in storages:
            by_device[storage.device].append(storage)
        for device, members in by_device.items():
            needed, free = sum(storage.nbytes() for storage in members), self._free_memory(device)
            # Gradients, an optimiser's state and activations take several times the weights.
            if free is None or needed * 4 + CONTEXT <= free:
                continue
            for storage in members:
                if storage.resizable():
                    host = sys.modules["torch"].UntypedStorage(storage.nbytes(), device="cpu")
                    self._parked.append((storage, host.copy_(storage)))
                    storage.resize_(0)
            if needed + CONTEXT > (free := self._free_memory(device) or 0):
                self.restore()
                raise StateError(
                    f"The cell needs {(needed + CONTEXT) >> 20:,} MiB on {device} to start, and {free >> 20:,} MiB "
                    "are free. Delete tensors that you no longer need, or run it without %%isolate."
                )

    def restore(self) -> None:
        while self._parked:
            storage, host = self._parked.pop()
            try:
                storage.resize_(host.nbytes()).copy_(host)
            except RuntimeError as error:
                self._parked.append((storage, host))
                UNRESTORED.append(self)
                raise StateError(
                    f"The notebook's tensors could not be put back on {storage.device} ({error}). They are safe on "
                    "the host: free that device's memory and run an empty %%isolate cell before you use them."
                ) from error


UNRESTORED: list[Parking] = []


def restore_parked() -> None:
    while UNRESTORED:
        UNRESTORED.pop().restore()
