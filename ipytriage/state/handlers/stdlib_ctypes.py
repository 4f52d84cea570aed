"""ctypes: libraries and their functions, plain data, and pointers, which cannot travel."""

import ctypes
import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..memory import Block, regions
from .base import CannotTravelError, Kind, Parts, Varied, flatten, pairs
from .opaque import Opaque

if TYPE_CHECKING:
    from ..graph import Graph

FUNCTION: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
POINTER_REMEDY = "Open it, use it and close it within one cell."
_LOWEST_ADDRESS = 2**32


@dataclass(frozen=True)
class CtypesLibrary(Kind):
    """Opened again by its path. The library's own variables start afresh."""

    native = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj._name, bool(obj._FuncPtr._flags_ & ctypes._FUNCFLAG_USE_ERRNO)  # type: ignore[attr-defined]

    def make(self, *recipe: Any) -> Any:
        made = object.__new__(recipe[0])
        ctypes.CDLL.__init__(made, recipe[1], use_errno=recipe[2])
        return made

    def contents(self, obj: Any) -> Parts:
        return flatten(
            {name: value for name, value in vars(obj).items() if name not in ("_name", "_FuncPtr", "_handle")}
        )

    def fill(self, obj: Any, contents: Parts) -> None:
        vars(obj).update(pairs(contents))


@dataclass(frozen=True)
class ForeignFunction(Kind):
    """A library's function with its signature, or a callback."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        source = next(iter(obj._objects.values()), None) if isinstance(obj._objects, dict) else None
        if isinstance(source, ctypes.CDLL) and hasattr(obj, "__name__"):
            return source, obj.__name__
        if type(source).__name__ == "CThunkObject":
            # A thunk holds its type, its converters, the callable and the result's type, in that order.
            return type(obj), next(
                part for part in gc.get_referents(source) if callable(part) and type(part) is not type
            )
        raise CannotTravelError("a pointer to native code", POINTER_REMEDY)

    def make(self, *recipe: Any) -> Any:
        return recipe[0][recipe[1]] if isinstance(recipe[1], str) else recipe[0](recipe[1])

    def contents(self, obj: Any) -> Parts:
        return obj.restype, obj.errcheck, obj.argtypes is not None, *(obj.argtypes or ())

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.restype, check, typed, *arguments = contents
        obj.argtypes = arguments if typed else None
        if check:
            obj.errcheck = check


@dataclass(frozen=True)
class Data(Varied):
    def choose(self, obj: Any, graph: "Graph") -> Kind:
        if type(obj) in (ctypes.c_char_p, ctypes.c_wchar_p, ctypes.py_object) and obj._objects is not None:
            return Boxed()
        return Pointer() if _has_pointers(type(obj)) else self

    def make(self, *recipe: Any) -> Any:
        return recipe[0].__new__(recipe[0])

    def lodge(self, memory: Any, *recipe: Any) -> Any:
        return recipe[0].from_buffer(memory)

    def block(self, obj: Any) -> Block | None:
        return Block(ctypes.addressof(obj), ctypes.sizeof(obj), borrowed=not obj._b_needsfree_)


@dataclass(frozen=True)
class Boxed(Kind):
    """A pointer to a Python string or object, which is set from its value."""

    def make(self, *recipe: Any) -> Any:
        return recipe[0]()

    def contents(self, obj: Any) -> Parts:
        return (obj.value,)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.value = contents[0]


@dataclass(frozen=True)
class Pointer(Opaque):
    what: str = "a raw pointer"
    remedy: str = POINTER_REMEDY

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (self.what, self.remedy) if any(bytes(obj)) else (type(obj),)

    def make(self, *recipe: Any) -> Any:
        return super().make(*recipe) if len(recipe) > 1 else recipe[0].__new__(recipe[0])

    def renew(self, obj: Any, *recipe: Any) -> Any:
        if len(recipe) > 1:
            return super().renew(obj, *recipe)
        ctypes.memset(ctypes.addressof(obj), 0, ctypes.sizeof(obj))
        return obj

    def fingerprint(self, obj: Any, graph: "Graph") -> object:
        return bytes(obj)


def _has_pointers(cls: Any) -> bool:
    if issubclass(cls, ctypes.Array):
        return _has_pointers(cls._type_)
    if issubclass(cls, (ctypes.Structure, ctypes.Union)):
        return any(
            _has_pointers(field[1]) for base in cls.__mro__ for field in vars(base).get("_fields_", ())
        )
    return not issubclass(cls, ctypes._SimpleCData) or cls._type_ in "PzZO"


@dataclass(frozen=True)
class DerivedType(Kind):
    """A class that ctypes makes on request and then keeps: an array, a pointer or a function's prototype."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        if issubclass(obj, ctypes.Array):
            return "array", obj._type_, obj._length_
        if issubclass(obj, FUNCTION):
            return "function", obj._restype_, obj._flags_, *obj._argtypes_
        return "pointer", obj._type_

    def make(self, *recipe: Any) -> Any:
        form, item, *rest = recipe
        if form != "function":
            return item * rest[0] if rest else ctypes.POINTER(item)
        if rest[0] & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
            return ctypes.PYFUNCTYPE(item, *rest[1:])
        return ctypes.CFUNCTYPE(item, *rest[1:], use_errno=bool(rest[0] & ctypes._FUNCFLAG_USE_ERRNO))  # type: ignore[attr-defined]


def derived_type_kind(cls: Any) -> Kind | None:
    generated = "_Array_" in cls.__name__ or cls.__name__.startswith("LP_") or cls.__name__ == "CFunctionType"
    return DerivedType() if generated else None


def dangling_pointers(variables: Mapping[str, Any]) -> list[tuple[CannotTravelError, list[str]]]:
    """ctypes returns a `void *` as a plain number, which only its value gives away."""
    suspects = {
        name: value for name, value in variables.items() if type(value) is int and value > _LOWEST_ADDRESS
    }
    mapped = regions() if suspects else []
    names = [
        name for name, value in suspects.items() if any(part.start <= value < part.end for part in mapped)
    ]
    return [(CannotTravelError("a native address", POINTER_REMEDY, "raw-pointer"), names)]
