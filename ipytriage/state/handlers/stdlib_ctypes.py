"""ctypes: libraries and their functions, plain data, and pointers, which cannot travel."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...common.maps import Maps, read_maps
from ...compat import cpython_ctypes
from ...compat.cpython_concurrency import is_shared_value, new_shared_value
from ..memory import Block
from ..notices import Problem
from .base import CannotTravelError, ChoosingHandler, Handler, Parts, WalkContext, flatten, pairs
from .opaque import Opaque

POINTER_REMEDY = "Open it, use it and close it within one cell."
_LOWEST_ADDRESS = 2**32
_BOXES = (ctypes.c_char_p, ctypes.c_wchar_p, ctypes.py_object)


class CtypesLibrary(Handler):
    """A library is opened again by its path, so its own variables start afresh."""

    native = True

    def recipe(self, obj: ctypes.CDLL, context: WalkContext) -> Parts:
        return type(obj), *cpython_ctypes.library_arguments(obj)

    def make(self, *recipe: Any) -> object:
        made = object.__new__(recipe[0])
        ctypes.CDLL.__init__(made, recipe[1], use_errno=recipe[2])
        return made

    def contents(self, obj: ctypes.CDLL) -> Parts:
        machinery = cpython_ctypes.LIBRARY_MACHINERY
        return flatten({name: value for name, value in vars(obj).items() if name not in machinery})

    def fill(self, obj: ctypes.CDLL, contents: Parts) -> None:
        vars(obj).update(pairs(contents))


class ForeignFunction(Handler):
    """A library's function with its signature, or a callback."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        if (source := cpython_ctypes.source_of(obj)) is None:
            raise CannotTravelError("a pointer to native code", POINTER_REMEDY)
        return (source, obj.__name__) if isinstance(source, ctypes.CDLL) else (type(obj), source)

    def make(self, *recipe: Any) -> object:
        return recipe[0][recipe[1]] if isinstance(recipe[1], str) else recipe[0](recipe[1])

    def contents(self, obj: Any) -> Parts:
        return obj.restype, obj.errcheck, obj.argtypes is not None, *(obj.argtypes or ())

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.restype, check, typed, *arguments = contents
        obj.argtypes = arguments if typed else None
        if check:
            obj.errcheck = check


class Data(ChoosingHandler):
    """ctypes data. If it has no pointers, it travels as its bytes."""

    def choose(self, obj: object, context: WalkContext) -> Handler:
        if type(obj) in _BOXES and cpython_ctypes.kept_alive(obj) is not None:
            return Boxed()
        if cpython_ctypes.has_pointers(type(obj)):
            return Pointer()
        return SharedData() if is_shared_value(obj) else self

    def make(self, *recipe: Any) -> object:
        return recipe[0].__new__(recipe[0])

    def make_inside(self, memory: object, *recipe: Any) -> object:
        return recipe[0].from_buffer(memory)

    def block(self, obj: Any) -> Block | None:
        return Block(ctypes.addressof(obj), ctypes.sizeof(obj), borrowed=not cpython_ctypes.owns_memory(obj))


class SharedData(Handler):
    """A `RawValue` or `RawArray` gets shared memory again, since workers would otherwise write to copies."""

    def make(self, *recipe: Any) -> object:
        return new_shared_value(recipe[0])

    def block(self, obj: Any) -> Block:
        return Block(ctypes.addressof(obj), ctypes.sizeof(obj), shared=True)


class Boxed(Handler):
    """A pointer to a Python string or object, which is set from its value."""

    def make(self, *recipe: Any) -> object:
        return recipe[0]()

    def contents(self, obj: Any) -> Parts:
        return (obj.value,)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.value = contents[0]


@dataclass(frozen=True)
class Pointer(Opaque):
    what: str = "a raw pointer"
    remedy: str = POINTER_REMEDY

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return (self.what, self.remedy) if any(bytes(obj)) else (type(obj),)

    def make(self, *recipe: Any) -> object:
        return super().make(*recipe) if len(recipe) > 1 else recipe[0].__new__(recipe[0])

    def renew(self, obj: Any, *recipe: Any) -> object:
        if len(recipe) > 1:
            return super().renew(obj, *recipe)
        ctypes.memset(ctypes.addressof(obj), 0, ctypes.sizeof(obj))
        return obj

    def fingerprint(self, obj: Any, context: WalkContext) -> object:
        return bytes(obj)


class DerivedType(Handler):
    """A class that ctypes makes on request and then keeps: an array, a pointer or a function's prototype."""

    def recipe(self, obj: type, context: WalkContext) -> Parts:
        return cpython_ctypes.describe_type(obj)

    def make(self, *recipe: Any) -> object:
        return cpython_ctypes.derive_type(*recipe)


def dangling_pointers(variables: Mapping[str, Any]) -> list[Problem]:
    """Find the variables that hold an address.

    ctypes returns a `void *` as a plain number, so only its value gives it away.
    """
    suspects = {
        name: value for name, value in variables.items() if type(value) is int and value > _LOWEST_ADDRESS
    }
    maps = read_maps(os.getpid()) if suspects else Maps("")
    names = [name for name, value in suspects.items() if maps.at(value)]
    return [(CannotTravelError("a native address", POINTER_REMEDY, "raw-pointer"), names)]
