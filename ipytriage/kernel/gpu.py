"""Standbys of a child kernel that has initialised CUDA. Such a standby cannot use the GPU.

    child kernel   save ──> fork ──> run the cell ──> it dies, or its context does
    standby                  └── release the driver's devices ────> wait ──> send the variables, and end
    new child kernel                                                          └── finish the request

The standby is a plain fork, since that is the one kind of copy whose calls the driver is known to refuse cleanly.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ..common.logs import log, suppress
from ..common.syscalls import Syscalls
from ..common.units import size_text
from ..compat import cpython, torch_cuda
from ..fencing import devices, fence
from ..fresh.child.rng_states import held_objects
from ..state import StateError, cuda
from ..state.handlers.base import CannotTravelError
from ..state.memory import Block
from .gpu_memory import Copies
from .recovery import threads_in_users_code

_RUN_AGAIN = "Run the cell that made it again."
_UNSAVED = "{} of which no copy was saved"
_OVER_LIMIT = f"{_UNSAVED} (outside `%%isolate`, `TriageMagics.gpu_copy_limit` bounds the copies)"
_NO_ROOM = "saving them needs {} of host memory, and {} are free"
_NO_RESTART = (
    "The GPU's tensors would be lost, because {}. Delete those that you can do without, and try again."
)
DEAD_CONTEXT = "an earlier error has left CUDA unusable, which `%triage restart` cures"
_TOKENIZERS = "TOKENIZERS_PARALLELISM"
_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class DeadContextError(OSError):
    """An earlier error has left CUDA unusable in this process, so nothing can be saved. That error is the cause."""


class _Saved:
    """The GPU as it was at the last `save`, for state/ to read in place of the device."""

    def __init__(self) -> None:
        self.copies = Copies()
        self.generator_states: dict[int, bytes] = {}
        self.current_device = 0
        # The key is the generator's id. The value holds the generator, so that the id is not reused.
        self.own_generators: dict[int, tuple[Any, bytes]] = {}
        self.why_unsaved = _UNSAVED
        self.is_fork = False
        self.unreadable: list[range] = []

    def block(self, storage: Any) -> Block | None:
        address, size, kind = storage.data_ptr(), storage.nbytes(), storage.device.type
        if kind == "meta" or (kind == "cpu" and not self._is_unreadable(address, size)):
            return None
        if (copy := self.copies.find(address, size) if size else 0) is None:
            what = "a tensor in the GPU driver's memory" if kind == "cpu" else "a GPU tensor"
            raise CannotTravelError(self.why_unsaved.format(what), _RUN_AGAIN)
        return Block(copy, size)

    def generator_state(self, generator: Any) -> bytes:
        if id(generator) not in self.own_generators:
            raise CannotTravelError("a CUDA random generator whose state was not saved", _RUN_AGAIN)
        return self.own_generators[id(generator)][1]

    def read_generators(self, variables: Mapping[str, Any]) -> None:
        torch = torch_cuda.initialised()
        defaults = torch.cuda.default_generators
        self.generator_states = dict(enumerate(map(torch_cuda.generator_state, defaults)))
        held = (one for _, one in held_objects(variables) if type(one) is torch.Generator)
        self.own_generators = {
            id(one): (one, torch_cuda.generator_state(one))
            for one in (*defaults, *held)
            if one.device.type == "cuda"
        }

    def _is_unreadable(self, address: int, size: int) -> bool:
        return any(address < lost.stop and lost.start < address + size for lost in self.unreadable)


_saved = _Saved()


def is_started() -> bool:
    """Whether a copy of this process could not use the GPU. `torch.cuda.is_available()` is enough for that."""
    return _saved.is_fork or cuda.cuda_fork_hazard() is not None


def is_out_of_reach() -> bool:
    """Whether this process is a copy that cannot use the GPU."""
    return _saved.is_fork


def may_start() -> bool:
    """Whether this machine has a GPU for a cell to initialise."""
    if is_started() or any(map(os.path.exists, _DRIVER_NODES)):
        return True
    try:
        return bool(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY))
    except OSError:
        return False


def save(variables: Mapping[str, Any], limit: int | None) -> str | None:
    """Copy the GPU's memory to the host, before a standby is taken. Return why that failed, or None if it did not.

    With no `limit`, everything is saved.
    """
    if not (torch := torch_cuda.initialised()):  # A fork cannot change the GPU, so its copies stay current.
        return None
    _saved.why_unsaved = _UNSAVED if limit is None else _OVER_LIMIT
    try:
        if torch_cuda.is_capturing():
            raise RuntimeError("a CUDA graph is being captured")
        torch_cuda.synchronise()
        _saved.current_device = torch.cuda.current_device()
        with torch_cuda.undisturbed():
            _saved.read_generators(variables)
            has_threads = bool(threads_in_users_code())
            shortage = _saved.copies.update(limit, has_threads) if torch_cuda.used_devices() else None
    except (RuntimeError, OSError, MemoryError) as error:
        log("the GPU's memory could not be saved: %s", _first_line(error))
        _saved.copies.clear()
        _saved.generator_states, _saved.own_generators, _saved.why_unsaved = {}, {}, _UNSAVED
        if cuda.cuda_context_is_dead():
            raise DeadContextError(DEAD_CONTEXT) from error
        return f"they could not be saved ({_first_line(error)})"
    if shortage is None:
        return None
    _saved.why_unsaved = _UNSAVED
    return _NO_ROOM.format(size_text(shortage.needed), size_text(shortage.room))


def save_at_death(variables: Mapping[str, Any]) -> _Saved | None:
    """Save the GPU for the post-mortem copy of a cell that is being stopped. Return None unless all was saved."""
    with suppress(DeadContextError):
        if torch_cuda.initialised() and save(variables, None) is None:
            return _saved
    return None


def pinned_addresses() -> set[int]:
    return {span.address for span in _saved.copies.pinned}


def fork() -> int:
    """Fork a standby. This happens for every cell, so libraries such as tokenizers are kept from warning of it.

    The fork collects no garbage, since freeing a tensor may call the driver, and torch aborts if that fails.
    """
    is_silenced = "tokenizers" in sys.modules and _TOKENIZERS not in os.environ
    collects, parent = gc.isenabled(), os.getpid()
    gc.disable()
    if is_silenced:
        os.putenv(_TOKENIZERS, "true")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return cpython.fork_as_is()
    finally:
        if is_silenced:
            os.unsetenv(_TOKENIZERS)
        if collects and os.getpid() == parent:
            gc.enable()


def release_devices(call: Syscalls, record: fence.FenceRecord) -> None:
    """Close a new standby's devices, which would keep the child kernel's GPU memory allocated after a death."""
    _saved.unreadable += devices.let_go(call, record.table, record.maps, pinned_addresses())
    _saved.is_fork = True


@contextlib.contextmanager
def sending(shell: Any) -> Iterator[bool]:
    """Let the variables be sent to a new process within the block. Yield whether this one still holds a device."""
    if not is_started():
        yield False
        return
    with suppress(DeadContextError):
        if failure := save(shell.user_ns, None):
            raise StateError(_NO_RESTART.format(failure))
    with cuda.sending_from(_saved):
        yield not _saved.is_fork


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
