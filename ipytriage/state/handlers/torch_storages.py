"""torch's storages: the memory that tensors are views of."""

import os
from typing import Any

from ...common.logs import suppress
from ...compat.torch_objects import load_torch, storage_of, unique_storage
from ..cuda import DeviceBlock, is_managed, saved
from ..memory import Block
from .base import CannotTravelError, Handler, Parts, WalkContext
from .opaque import Opaque

MANAGED = Opaque(
    "a tensor in CUDA's managed memory, such as a paged optimiser's state",
    "Use an optimiser that is not paged, or run the cell without %%isolate.",
)


class Storage(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        block = self.block(obj)
        if block and block.borrowed and not saved() and is_managed(block.address):
            raise CannotTravelError(MANAGED.what, MANAGED.remedy)
        return obj.nbytes(), str(obj.device)

    def make(self, *recipe: Any) -> object:
        size, device = recipe
        return unique_storage(load_torch().UntypedStorage(size, device=device))

    def make_inside(self, memory: object, *recipe: Any) -> object:
        torch = load_torch()
        return storage_of(torch.frombuffer(memory, dtype=torch.uint8))

    def contents(self, obj: Any) -> Parts:
        return obj.nbytes(), _is_shared(obj)

    def fill(self, obj: Any, contents: Parts) -> None:
        size, shared = contents
        if obj.nbytes() != size:
            obj.resize_(size)
        if shared and size and _has_descriptors_to_spare():
            with suppress(RuntimeError):  # The values matter more than a place in /dev/shm.
                obj.share_memory_()

    def block(self, obj: Any) -> Block | None:
        if obj.device.type == "meta":
            return None
        if (source := saved()) and (copy := source.block(obj)):
            return copy
        if obj.device.type != "cpu":
            return DeviceBlock(obj.data_ptr(), obj.nbytes(), storage=obj)
        shared = obj.is_shared()
        return Block(obj.data_ptr(), obj.nbytes(), borrowed=not shared and not obj.resizable(), shared=shared)


def _is_shared(storage: Any) -> bool:
    return bool(storage.device.type == "cpu" and storage.is_shared())


def _has_descriptors_to_spare() -> bool:
    """Whether a storage may be shared.

    Each shared storage holds a descriptor, and the batches that a cell kept must not use up the kernel's.
    """
    probe = os.open(os.devnull, os.O_RDONLY)  # A new descriptor gets the lowest free number.
    os.close(probe)
    return probe < min(os.sysconf("SC_OPEN_MAX") // 2, 512)
