"""Finds where an array's or a tensor's data lies, and whether it still owns that memory. No data is read."""

from __future__ import annotations

import ctypes
import errno
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...common.syscalls import libc
from .summaries import is_library_instance

MS_ASYNC = 1
_LONGEST_CHAIN = 20


@dataclass(frozen=True)
class Buffer:
    reach: range  # The addresses that its shape and strides lead to.
    owned: range | None  # The addresses of the memory that it is a view of, if they are known.
    itemsize: int
    is_closed: bool = False  # Its owner is an mmap that has been closed.


def buffer_of(value: Any) -> Buffer | None:
    """Returns None for anything but a numpy array or a dense tensor. A GPU tensor's addresses are the device's."""
    if is_library_instance(value, "numpy", "ndarray"):
        reach = _reach(_address(value), value.shape, value.strides, value.itemsize)
        owner = root_of(value)
        return Buffer(reach, _owned_by(owner), value.itemsize, type(owner) is mmap.mmap and owner.closed)
    if is_dense_tensor(value):
        storage, size = value.untyped_storage(), value.element_size()
        start = storage.data_ptr() + value.storage_offset() * size
        reach = _reach(start, value.shape, [stride * size for stride in value.stride()], size)
        return Buffer(reach, _owned_by(value), size)
    return None


def is_dense_tensor(value: Any) -> bool:
    """Whether it is a tensor with a storage. Wrapper subclasses, meta tensors and nested tensors have none."""
    if not is_library_instance(value, "torch", "Tensor"):
        return False
    torch = sys.modules["torch"]
    is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return bool(is_plain and value.layout == torch.strided and not value.is_meta and not value.is_nested)


def root_of(array: Any) -> Any:
    """The object at the end of an array's chain of bases. `as_strided` puts a helper of its own in the chain."""
    for _ in range(_LONGEST_CHAIN):
        if type(array) is memoryview:
            return array if _is_released(array) else array.obj
        is_link = is_library_instance(array, "numpy", "ndarray") or type(array).__name__ == "DummyArray"
        if not is_link or array.base is None:
            break
        array = array.base
    return array


def _is_released(view: memoryview) -> bool:
    return repr(view).startswith("<released")


def _owned_by(owner: Any) -> range | None:
    if is_library_instance(owner, "numpy", "ndarray"):
        return range(_address(owner), _address(owner) + owner.nbytes) if owner.flags.owndata else None
    if is_dense_tensor(owner):
        storage = owner.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    if type(owner) in (bytes, bytearray) or (type(owner) is mmap.mmap and not owner.closed):
        whole = sys.modules["numpy"].frombuffer(owner, "u1")
        return range(_address(whole), _address(whole) + whole.nbytes)
    return None


def _address(array: Any) -> int:
    return int(sys.modules["numpy"].ndarray.__array_interface__.__get__(array)["data"][0])


def _reach(start: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> range:
    if 0 in shape:
        return range(start, start)
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return range(start + low, start + high + itemsize)


def is_mapped(addresses: range) -> bool:
    """Whether all these addresses are mapped. `msync` fails with ENOMEM if not, and otherwise changes nothing."""
    start = addresses.start - addresses.start % mmap.PAGESIZE
    if sys.platform != "linux" or not addresses:
        return True
    failed = libc().msync(ctypes.c_size_t(start), ctypes.c_size_t(addresses.stop - start), MS_ASYNC)
    return not (failed and ctypes.get_errno() == errno.ENOMEM)
