"""Reads a GPU's memory by address, through torch. No function here imports torch or creates a CUDA context."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import struct
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..common.logs import suppress
from .checks import UnsupportedVersionError, private

PIECE = 4 * 2**20  # One checksum covers at most this many bytes.
SEGMENT_ALIGNMENT = 2 * 2**20  # torch asks the driver for multiples of this, and gets them so aligned.
_WORD = 4


class Span(NamedTuple):
    address: int
    size: int
    device: int | None  # This is None for pinned host memory.

    @property
    def end(self) -> int:
        return self.address + self.size


def initialised() -> Any:
    """Return the module `torch` if this process has initialised CUDA through it. A fork of such a process has not."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return sys.modules["torch"] if is_initialized and is_initialized() else None


def used_devices() -> list[int]:
    """Return the devices that have a context. Almost any call on another would create one, which is costly."""
    if not (torch := initialised()):
        return []
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", torch.cuda.memory_reserved)
    return list(filter(has_context, range(torch.cuda.device_count())))


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Synchronising with the device would invalidate the capture."""
    try:
        return bool(used_devices() and initialised().cuda.is_current_stream_capturing())
    except RuntimeError:  # The context is dead.
        return False


def synchronise() -> None:
    for device in used_devices():
        initialised().cuda.synchronize(device)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Turn off the user's torch function modes, and the garbage collector, which would free listed blocks."""
    torch = sys.modules["torch"]
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(private("torch", torch, "_C.DisableTorchFunction")())
        for device in used_devices()[:1]:
            stack.enter_context(torch.cuda.device(device))
        yield


def live_blocks() -> list[Span]:
    """Return the blocks that torch's allocator has handed out and not got back, in the order of their addresses."""
    snapshot = initialised().cuda.memory_snapshot
    options = {"include_traces": False} if "include_traces" in inspect.signature(snapshot).parameters else {}
    try:
        segments = snapshot(**options)
    except RuntimeError:  # cudaMallocAsync and pluggable allocators keep no list.
        return _blocks_of_tensors()
    found = []
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                found.append(Span(address, block["size"], segment["device"]))
            address += block["size"]
    return sorted(found)


def _blocks_of_tensors() -> list[Span]:
    torch, found = initialised(), set()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    for tensor in (*tensors, *(one.grad for one in tensors if one.is_leaf and one.grad is not None)):
        with suppress(RuntimeError):  # A sparse tensor or a wrapper has no storage of its own.
            storage = tensor.untyped_storage()
            if storage.device.type == "cuda" and storage.data_ptr() and storage.nbytes():
                found.add(Span(storage.data_ptr(), storage.nbytes(), storage.device.index))
    return sorted(found)


def is_pinned(address: int) -> bool:
    return bool(_bytes_at(Span(address, 1, None)).is_pinned())


def read(span: Span, target: memoryview) -> None:
    torch = sys.modules["torch"]
    torch.frombuffer(target, dtype=torch.uint8).copy_(_bytes_at(span))


def checksums(pieces: Sequence[Span]) -> list[int]:
    """Compute the pieces' checksums on their device. This raises RuntimeError if the device has no room.

    Each is the sum of the piece's 32-bit words, each times a random 64-bit weight. Any one change, be it a
    swap or a change of signs, leaves that the same with a chance of at most one in 2**33.
    """
    torch = initialised()
    device, words = torch.device("cuda", pieces[0].device), max(piece.size for piece in pieces) // _WORD + 1
    weights = torch.empty(words, dtype=torch.int64, device=device)
    weights.copy_(torch.frombuffer(_weights(), dtype=torch.int64, count=words))
    products = torch.empty(words, dtype=torch.int64, device=device)
    staged = torch.empty(words * _WORD, dtype=torch.uint8, device=device)
    sums = torch.empty(len(pieces), dtype=torch.int64, device=device)
    for index, piece in enumerate(pieces):
        count = -(-piece.size // _WORD)
        if piece.size % _WORD:
            staged[piece.size : count * _WORD].zero_()
        # If another thread has given the memory back, a copy is refused, where a kernel would kill the context.
        staged[: piece.size].copy_(_bytes_at(piece))
        torch.mul(staged.view(torch.int32)[:count], weights[:count], out=products[:count])
        torch.sum(products[:count], 0, out=sums[index])
    return list(sums.tolist())


def generator_state(generator: Any) -> bytes:
    if not used_devices():  # Nothing has been drawn, and asking for the offset would create a context.
        return struct.pack("Qq", generator.initial_seed(), 0)
    return bytes(generator.get_state().tolist())


@functools.cache
def _weights() -> bytearray:
    return bytearray(os.urandom(8 * (PIECE // _WORD + 1)))


def _bytes_at(span: Span) -> Any:
    """Return a tensor that views the memory without owning it."""
    torch = sys.modules["torch"]
    device = torch.device("cpu") if span.device is None else torch.device("cuda", span.device)
    storage = private("torch", torch, "_C._construct_storage_from_data_pointer")(
        span.address, device, span.size
    )
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, [span.size], [1])


def self_test() -> None:
    import torch

    source, target = torch.tensor([1, 2, 3], dtype=torch.uint8), memoryview(bytearray(3))
    with undisturbed():
        read(Span(source.data_ptr(), 3, None), target)
    if target.tolist() != [1, 2, 3]:
        raise UnsupportedVersionError.of("torch", "its memory cannot be read by address")
