"""Find native addresses and file descriptors that objects keep as plain numbers.

Such a number means something else in another process, where the object would use it or free it. Only objects
that could do so are searched: those with a finaliser, and the user's own that call a native library.
"""

import collections
import ctypes
import functools
import mmap
import os
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

from ..common.maps import read_maps
from ..compat.cpython_objects import POINTER_SIZE, TYPE_OFFSET
from .handlers.base import PLAIN
from .handlers.instances import attributes_of, layout_of
from .memory import Block
from .origins import Origins, module_vars

Field = tuple[object, Any]  # A name, key or None, and the value there.

_DEPTH = 5
_WIDTH = 200  # Only this many items of a container are searched.
_FOREIGN = frozenset({"ctypes", "_ctypes", "cffi", "_cffi_backend"})
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_DESCRIPTOR_NAME = re.compile(r"(.*_)?(fd|fileno|descriptor)")
# The heap of an interpreter that is not position-independent lies between these, among ordinary counts.
_LOW, _HIGH = 2**22, 2**32


class Handles:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._callers: dict[type, bool] = {}

    def holders(self, objects: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Yield each instance that holds a handle, along with the parts that lead to the handle."""
        classes = {cls for cls in set(map(type, objects)) if _has_destructor(cls) or self._calls_native(cls)}
        if classes or any(map(weakref.getweakrefcount, objects)):
            for obj in objects:
                arguments = _finalizer_arguments(obj)
                if type(obj) in classes or arguments:
                    search = self._search(obj, bool(arguments))
                    if search.finds([*_attributes(obj), *arguments]):
                        yield obj, search.trail

    def are_among(self, parts: Iterable[Any], owner: object) -> bool:
        """Whether the parts that stand for an object in a message hold one of its handles."""
        finalized = bool(_finalizer_arguments(owner))
        suspect = finalized or _has_destructor(type(owner)) or self._calls_native(type(owner))
        return suspect and self._search(owner, finalized).finds(zip(repeat(None), parts))

    def _search(self, obj: object, finalized: bool) -> "_HandleSearch":
        frees = finalized or _has_destructor(type(obj))
        return _HandleSearch(obj, frees, frees and self._calls_native(type(obj)))

    def _calls_native(self, cls: type) -> bool:
        """Whether a method of the class names ctypes, cffi or an object of theirs."""
        if cls not in self._callers:
            searched = cls is not object and (self._origins.is_own(cls) or _has_destructor(cls))
            methods = [value for value in vars(cls).copy().values() if type(value) is types.FunctionType]
            named = (f.__globals__.get(name) for f in methods for name in f.__code__.co_names)
            self._callers[cls] = searched and (
                any(map(_is_foreign, named)) or any(map(self._calls_native, cls.__bases__))
            )
        return self._callers[cls]


class _HandleSearch:
    """Looks through an object's containers, and through the helper objects of its own module."""

    def __init__(self, owner: object, frees: bool, calls_native: bool) -> None:
        self.trail: list[Any] = []
        self._module, self._seen = type(owner).__module__, {id(owner)}
        self._frees, self._calls_native = frees, calls_native

    def finds(self, fields: Iterable[Field], depth: int = _DEPTH) -> bool:
        fields = list(fields)
        self._calls_native |= self._frees and any(_is_foreign(value) for _, value in fields)
        found = False
        for name, value in fields:
            if (number := _as_number(value)) is not None:
                leads = self._is_handle(name, number)
            elif type(value) in PLAIN or not depth or id(value) in self._seen:
                continue
            else:
                self._seen.add(id(value))
                leads = self.finds(self._fields(value), depth - 1)
            if leads:
                self.trail.append(value)
                found = True
        return found

    def _fields(self, value: Any) -> Iterable[Field]:
        cls = type(value)
        if issubclass(cls, dict):
            return islice(dict.items(value), _WIDTH)
        if base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
            return zip(repeat(None), islice(base.__iter__(value), _WIDTH))
        return _attributes(value) if cls.__module__ == self._module and not issubclass(cls, type) else ()

    def _is_handle(self, name: object, number: int) -> bool:
        if self._frees and 2 < number < _LOW and type(name) is str and _DESCRIPTOR_NAME.fullmatch(name):
            return os.path.exists(f"/dev/fd/{number}")
        if number % POINTER_SIZE or not (_LOW if self._calls_native else _HIGH) <= number <= sys.maxsize:
            return False
        if not _is_mapped(number) or number in sys._current_frames() or _is_python_object(number):
            return False
        return number >= _HIGH or (
            (region := read_maps(os.getpid()).at(number)) is not None and not region.inode
        )


def _has_destructor(cls: type) -> bool:
    """Whether the class has a `__del__` in Python. A native destructor frees nothing in the attributes."""
    return any(type(vars(base).get("__del__")) is types.FunctionType for base in cls.__mro__)


def _finalizer_arguments(obj: object) -> list[Field]:
    callbacks = (ref.__callback__ for ref in weakref.getweakrefs(obj) if type(ref) is weakref.ref)
    pending = (callback.peek() for callback in callbacks if type(callback) is weakref.finalize)
    return [(None, part) for call in pending if call for part in call[1:]]


def _attributes(obj: object) -> list[Field]:
    names = chain([None], (slot.__name__ for slot in layout_of(type(obj)).slots))
    return list(zip(names, attributes_of(obj), strict=True))


def _as_number(value: Any) -> int | None:
    cls = type(value)
    if issubclass(cls, int):
        return int.__index__(value)
    if cls in (ctypes.c_size_t, ctypes.c_ssize_t):
        return int(value.value)
    return int(value) if cls.__module__ == "numpy" and cls.__name__ in ("int64", "uint64") else None


def _is_foreign(value: object) -> bool:
    cls = value if issubclass(type(value), type) else type(value)
    return str(module_vars(value).get("__name__", cls.__module__)).partition(".")[0] in _FOREIGN


@functools.cache
def _msync() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("msync", ctypes.CDLL(None)))


def _is_mapped(address: int) -> bool:
    """Whether the address is mapped, even if unreadable as device memory is. MS_ASYNC writes nothing now."""
    ms_async = 1
    return bool(_msync()(address - address % mmap.PAGESIZE, 1, ms_async) == 0)


def _is_python_object(address: int) -> bool:
    """Whether the number is an `id()`, which nothing frees. If so, the type of its type is a metaclass."""
    for _ in range(2):
        field = Block(address + TYPE_OFFSET, POINTER_SIZE)
        if not 0 < field.address < sys.maxsize or not field.is_readable():
            return False
        address = int.from_bytes(field.read(0, POINTER_SIZE), sys.byteorder)
    metaclasses = [type]
    for metaclass in metaclasses:
        metaclasses += type.__subclasses__(metaclass)
    return address in map(id, metaclasses)
