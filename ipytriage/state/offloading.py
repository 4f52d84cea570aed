"""Keeps the kernel's device memory on the host while a cell runs, where two copies would crowd the device."""

import gc
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..common.logs import log
from ..compat.torch_objects import load_torch, set_view_bits, storage_of, without_overrides
from . import cuda
from .graph import Graph
from .handlers.torch_tensors import CompoundTensor, Tensor
from .memory import Block, Host
from .notices import StateNotice
from .packing import Progress, no_room

CONTEXT = 600 * 2**20  # The bytes that a child's own CUDA context takes.


def crowding(graph: Graph) -> list[Any]:
    """The storages that would leave a child too little of their device, and that can be offloaded."""
    by_device = defaultdict(list)
    for storage in graph.device_storages():
        if storage.device.type == "cuda":
            by_device[storage.device].append(storage)
    # Gradients, an optimiser's state and activations take several times the weights.
    crowded = [
        storage
        for device, members in by_device.items()
        if sum(member.nbytes() for member in members) * 4 + CONTEXT > cuda.free_memory(device)
        for storage in members
    ]
    if not crowded:
        return []
    # Only a dense tensor can be pointed at the host's copy, should the device not take it back.
    dense, other = set[int](), set[int]()
    for handler, group in graph.groups.items():
        if isinstance(handler, Tensor):
            (other if isinstance(handler, CompoundTensor) else dense).update(map(id, group.recipes.parts))
    return [one for one in crowded if one.resizable() and id(one) in dense and id(one) not in other]


class Offloader:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # Each storage and its copy on the host, by its id.

    def copy(self, storages: Sequence[Any]) -> None:
        size = sum(storage.nbytes() for storage in storages)
        try:
            Host.require(size)
            for storage in storages:
                host = load_torch().UntypedStorage(storage.nbytes(), device="cpu")
                self._copies[id(storage)] = storage, host.copy_(storage)
        except (OSError, RuntimeError) as error:
            raise no_room(size, error) from None

    def copy_of(self, block: Block) -> Block | None:
        """The host's copy of a block. The child reads this copy, so that the host holds the bytes only once."""
        found = self._copies.get(id(block.storage)) if isinstance(block, cuda.DeviceBlock) else None
        return Block(found[1].data_ptr(), block.size) if found else None

    def free(self) -> None:
        for storage, _ in self._copies.values():
            storage.resize_(0)
        if self._copies:
            log("offloaded %d storages to the host", len(self._copies))
            load_torch().cuda.empty_cache()

    def restore(self, progress: Progress | None) -> StateNotice | None:
        """Put every storage back. Tensors that no longer fit stay on the CPU, and the notice says so."""
        copies, self._copies = self._copies, {}
        allocator, stranded, cause = cuda.RetryingAllocator(cuda.PATIENCE, progress), {}, ""
        for storage, host in copies.values():
            if storage.nbytes() != host.nbytes():
                try:
                    allocator.allocate(storage.device, storage.resize_, host.nbytes()).copy_(host)
                except RuntimeError as error:
                    stranded[id(storage)], cause = host, cuda.brief(error)
        if not stranded:
            return None
        _move_to_host(stranded)
        return StateNotice(
            "moved-to-cpu",
            (),
            f"{sum(host.nbytes() for host in stranded.values()) / 2**20:,.0f} MiB of the notebook's tensors could "
            f"not be put back on the GPU ({cause}). They are now on the CPU, with their values. Free the GPU's "
            "memory, and move them back with `.cuda()`.",
        )


def _move_to_host(copies: dict[int, Any]) -> None:
    """Point every tensor over these storages at the host's copy, whether or not the cell could reach it."""
    with without_overrides() as torch:
        found = [obj for obj in gc.get_objects() if issubclass(type(obj), torch.Tensor)]
        gradients = [tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None]
        for tensor in itertools.chain(found, gradients):
            try:
                host = copies.get(id(storage_of(tensor))) if tensor.is_cuda else None
            except RuntimeError:  # It has no storage.
                continue
            if host is not None:
                with torch.inference_mode(tensor.is_inference()):
                    moved = torch.empty(0, dtype=tensor.dtype, device="cpu")
                    moved.set_(host, tensor.storage_offset(), tensor.size(), tensor.stride())
                    set_view_bits(moved, tensor.is_conj(), tensor.is_neg())
                    tensor.data = moved
