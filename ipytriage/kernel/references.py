"""Finds what the user's variables lead to. It follows references as the garbage collector does, and runs no code."""

from __future__ import annotations

import ctypes
import gc
import logging
import mmap
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ..state.mentions import in_code, in_source
from ..state.reach import WIDENERS

_MOST_OBJECTS, _DEEPEST, _LONGEST = 2000, 8, 1000
_SHARED = (types.ModuleType, types.CodeType, logging.Logger)
_LEAVES = frozenset({str, bytes, int, float, bool, type(None)})
_LARGE = 2**20


def reachable(root: object, namespace: Mapping[str, Any], stop: Collection[int] = ()) -> Iterator[Any]:
    """Yield the objects nearest to `root`, nearest first. Libraries' classes and functions are not entered."""
    seen, queue = {id(root), id(namespace), *stop}, deque([(root, 0)] if id(root) not in stop else [])
    while queue:
        found, depth = queue.popleft()
        yield found
        for inner in _inside(found, namespace) if depth < _DEEPEST and len(seen) < _MOST_OBJECTS else ():
            if id(inner) not in seen and (type(inner) not in _LEAVES or type(inner) is bytes):
                seen.add(id(inner))
                queue.append((inner, depth + 1))


def _inside(found: Any, namespace: Mapping[str, Any]) -> list[Any]:
    kind = type(found)
    if issubclass(kind, _SHARED) or kind.__module__.startswith(("IPython.", "ipykernel.")):
        return []
    if kind is types.FunctionType and found.__globals__ is not namespace:
        return []
    if issubclass(kind, type) and type.__getattribute__(found, "__dict__").get("__module__") != "__main__":
        return []
    if kind in (list, tuple) and len(found) > _LONGEST:
        return list(found[:_LONGEST])
    if kind in (dict, set, deque) and len(found) > 100 * _LONGEST:
        return []
    return gc.get_referents(found)[:_LONGEST]


def names_used(source: str, namespace: Mapping[str, Any]) -> frozenset[str]:
    """Return the variables that some code names, and those named by the notebook's functions that they lead to."""
    names = list(in_source(source).variables)
    if WIDENERS.intersection(names):  # A magic or `eval` has its code in a string.
        names = list(set(re.findall(r"\w+", source)))
    for name in names:
        for found in reachable(namespace.get(name), namespace):
            if type(found) is types.FunctionType and found.__globals__ is namespace:
                names += in_code(found.__code__).variables.difference(names)
    return frozenset(names)


def holders(
    variables: Mapping[str, Any],
    namespace: Mapping[str, Any],
    label: Callable[[Any], str | None],
    stop: Collection[int],
) -> dict[str, list[str]]:
    """Return, for each label that an object has, the variables that lead to such an object."""
    names: dict[str, list[str]] = {}
    for name, value in variables.items():
        is_code = issubclass(type(value), (type, types.FunctionType))
        if not is_code and (found := next(filter(None, map(label, reachable(value, namespace, stop))), None)):
            names.setdefault(found, []).append(name)
    return names


def all_objects() -> Iterator[object]:
    """Yield the objects that the collector tracks, and the untracked ones that those hold."""
    tracked = gc.get_objects()
    yield from tracked
    level, seen = tracked, set[int]()
    while level:
        inner = (found for found in gc.get_referents(*level) if type(found) not in _LEAVES)
        new = {id(found): found for found in inner if not gc.is_tracked(found) and id(found) not in seen}
        seen.update(new)
        yield from (level := list(new.values()))


def discard_buffers(namespace: Mapping[str, Any]) -> None:
    """In the proxy, free the contents of the user's large arrays without running their finalisers."""
    advise = ctypes.CDLL(None).madvise
    for value in list(namespace.values()):
        for start, size in filter(None, map(_buffer, reachable(value, namespace))):
            lead = -start % mmap.PAGESIZE
            whole = (size - lead) // mmap.PAGESIZE * mmap.PAGESIZE
            if size >= _LARGE:
                advise(ctypes.c_void_p(start + lead), ctypes.c_size_t(whole), mmap.MADV_DONTNEED)


def _buffer(found: Any) -> tuple[int, int] | None:
    kind = type(found)
    if kind is bytes:
        return ctypes.cast(found, ctypes.c_void_p).value or 0, len(found)
    if kind is bytearray and found:
        return ctypes.addressof(ctypes.c_char.from_buffer(found)), len(found)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        owner = found.base if type(found.base) is kind else found
        is_plain = owner.flags.owndata and not owner.dtype.hasobject
        return (owner.ctypes.data, owner.nbytes) if is_plain else None
    torch = sys.modules.get("torch")
    if (
        torch
        and kind in (torch.Tensor, torch.nn.Parameter)
        and found.is_cpu
        and found.layout == torch.strided
    ):
        try:
            return found.untyped_storage().data_ptr(), found.untyped_storage().nbytes()
        except RuntimeError:  # This tensor only wraps another.
            return None
    return None
