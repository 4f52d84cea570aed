"""The private parts of ctypes: how its libraries, functions and derived types were made."""

import ctypes
import gc
from typing import Any

from .checks import UnsupportedVersionError, private

LIBRARY_MACHINERY = ("_name", "_FuncPtr", "_handle")  # `CDLL.__init__` sets these attributes.


def _part(owner: object, path: str) -> Any:
    return private("Python", owner, path)


def library_arguments(library: ctypes.CDLL) -> tuple[str | None, bool]:
    """The path that a library was opened by, and its `use_errno`."""
    flags = _part(library, "_FuncPtr._flags_")
    return _part(library, "_name"), bool(flags & _part(ctypes, "_FUNCFLAG_USE_ERRNO"))


def kept_alive(data: object) -> Any:
    """The Python objects that ctypes data points to, or None."""
    return _part(data, "_objects")


def owns_memory(data: object) -> bool:
    return bool(_part(data, "_b_needsfree_"))


def source_of(function: object) -> object:
    """The library that a function pointer came from, the callable behind a callback, or None."""
    kept = kept_alive(function)
    source = next(iter(kept.values()), None) if isinstance(kept, dict) else None
    if type(source).__name__ == "CThunkObject":
        # A thunk holds its type, its converters, the callable and the result's type, in that order.
        return next(part for part in gc.get_referents(source) if callable(part) and type(part) is not type)
    return source if isinstance(source, ctypes.CDLL) and hasattr(function, "__name__") else None


def has_pointers(cls: type) -> bool:
    if issubclass(cls, ctypes.Array):
        return has_pointers(_part(cls, "_type_"))
    if issubclass(cls, (ctypes.Structure, ctypes.Union)):
        return any(has_pointers(field[1]) for base in cls.__mro__ for field in vars(base).get("_fields_", ()))
    return not issubclass(cls, _part(ctypes, "_SimpleCData")) or _part(cls, "_type_") in "PzZO"


def is_derived_type(cls: type) -> bool:
    """Whether ctypes made this class on request, as an array, a pointer or a function's prototype."""
    return "_Array_" in cls.__name__ or cls.__name__.startswith("LP_") or cls.__name__ == "CFunctionType"


def describe_type(cls: type) -> tuple[Any, ...]:
    """The arguments for which `derive_type` gives this class."""
    if issubclass(cls, ctypes.Array):
        return "array", _part(cls, "_type_"), _part(cls, "_length_")
    if issubclass(cls, _part(ctypes, "_CFuncPtr")):
        return "function", _part(cls, "_restype_"), _part(cls, "_flags_"), *_part(cls, "_argtypes_")
    return "pointer", _part(cls, "_type_")


def derive_type(form: str, item: Any, *rest: Any) -> Any:
    if form != "function":
        return item * rest[0] if rest else ctypes.POINTER(item)
    flags, *arguments = rest
    if flags & _part(ctypes, "_FUNCFLAG_PYTHONAPI"):
        return ctypes.PYFUNCTYPE(item, *arguments)
    return ctypes.CFUNCTYPE(item, *arguments, use_errno=bool(flags & _part(ctypes, "_FUNCFLAG_USE_ERRNO")))


def self_test() -> None:
    library, prototype = ctypes.CDLL(None, use_errno=True), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
    derived: list[type] = [ctypes.c_int * 2, ctypes.POINTER(ctypes.c_int), prototype]
    if not (
        vars(library).keys() == set(LIBRARY_MACHINERY)
        and library_arguments(library) == (None, True)
        and (source_of(library.getpid), source_of(prototype(abs))) == (library, abs)
        and owns_memory(ctypes.c_int())
        and [derive_type(*describe_type(cls)) for cls in derived if is_derived_type(cls)] == derived
        and list(map(has_pointers, derived)) == [False, True, True]
    ):
        raise UnsupportedVersionError.of("Python", "its ctypes objects are made in another way")
