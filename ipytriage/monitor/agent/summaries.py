"""Describes a frame's variables briefly. No user code runs, and no tensor's data is touched."""

from __future__ import annotations

import collections
import ctypes
import itertools
import pathlib
import re
import sys
import types
from typing import Any

from ...common.logs import log_exception
from ...compat.cpython_stdlib import POINTER_BASE

_MOST_VARIABLES = 30
_LONGEST_TEXT = 60
_LONGEST_PATH = 200
_MOST_ITEMS, _MOST_KEYS = 4, 8
_SCALARS = (bool, float, complex, type(None), range)
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque, bytearray, bytes, str)
# In these libraries `len` reads a stored number. Any other class's `len` may compute, block or crash.
_MEASURED = ("array", "collections", "datasets", "pandas", "polars", "pyarrow")
_PATH = re.compile(r"(?:~|\.{0,2})/\S.*|[\w.-]+(?:/[\w .-]+)+")
_SHAPED = (
    *((library, name) for library in ("pandas", "polars") for name in ("DataFrame", "Series")),
    ("scipy.sparse", "spmatrix"),
    ("scipy.sparse", "sparray"),
)
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_SECRET = re.compile(r"passw|secret|credential|api_?key|access_?key|(^|_)token$", re.IGNORECASE)


def summarize_locals(frame: types.FrameType) -> dict[str, str]:
    """Summarize a function's locals or, for a cell or a module, the variables that its code names."""
    variables = frame.f_locals
    names = _names_used(frame) if variables is frame.f_globals else list(variables)
    shown = (
        name
        for name in names
        if name in variables and not name.startswith(("__", ".")) and not is_definition(variables[name])
    )
    return {name: summarize(variables[name], name=name) for name in itertools.islice(shown, _MOST_VARIABLES)}


def is_definition(value: Any) -> bool:
    return _is(value, _DEFINITIONS)


def summarize(value: Any, nested: bool = False, name: str = "") -> str:
    if _SECRET.search(name) and _is(value, (str, bytes)):
        return "(hidden)"
    try:
        return _summarize(value, nested)
    except Exception as error:  # A half-built or unusual object must not hide the other variables.
        log_exception(error)
        return type(value).__name__


def _summarize(value: Any, nested: bool) -> str:
    kind = type(value)
    if kind is int:
        return repr(value) if value.bit_length() < 128 else f"int of {value.bit_length()} bits"
    if kind in _SCALARS:
        return repr(value)
    if _is(value, pathlib.PurePath):
        return f"{kind.__name__}({_path(pathlib.PurePath.__str__(value))})"
    if kind is str and _PATH.fullmatch(value[:_LONGEST_PATH]):
        return _path(value)
    if kind in (str, bytes):
        return repr(value[:_LONGEST_TEXT]) + ("…" if len(value) > _LONGEST_TEXT else "")
    if kind in (list, tuple) and len(value) <= _MOST_ITEMS and not nested:
        items = ", ".join(summarize(item, nested=True) for item in value)
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if _is(value, dict) and 0 < dict.__len__(value) <= _MOST_KEYS and not nested:
        pairs = (
            f"{summarize(key, nested=True)}: {summarize(item, nested=True, name=key if type(key) is str else '')}"
            for key, item in dict.items(value)
        )
        return f"{{{', '.join(pairs)}}}"
    if _is(value, (ctypes.c_void_p, POINTER_BASE)):
        return f"{kind.__name__}({ctypes.c_void_p.from_buffer(value).value or 0:#x})"
    if is_library_instance(value, "torch", "Tensor"):
        return _tensor(value)
    if is_library_instance(value, "torch", "Size"):
        return repr(value)
    if is_library_instance(value, "numpy", "ndarray"):
        return f"{kind.__name__}(shape={value.shape}, dtype={value.dtype})"
    if is_library_instance(value, "numpy", "number"):
        return f"{kind.__name__}({value})"
    if any(is_library_instance(value, *place) for place in _SHAPED):
        return f"{kind.__name__}(shape={value.shape})"
    length = length_of(value)
    return kind.__name__ if length is None else f"{kind.__name__} of {length}"


def length_of(value: Any) -> int | None:
    """Return the length, or None if the value has none or finding it would run the user's code."""
    for base in type(value).__mro__:
        if base in _CONTAINERS:
            return int(base.__len__(value))
        if "__len__" in vars(base) and str(base.__module__).partition(".")[0] in _MEASURED:
            return int(vars(base)["__len__"](value))
    if _is(value, (memoryview, ctypes.Array)) or is_library_instance(value, "torch.nn", "ModuleList"):
        return len(value)
    return None


def _path(text: str) -> str:
    """Shorten a long path from the left, since its end says most."""
    return ("…" if len(text) > _LONGEST_PATH else "") + repr(text[-_LONGEST_PATH:])


def _tensor(tensor: Any) -> str:
    torch = sys.modules["torch"]
    facts = [f"shape={tuple(tensor.shape)}", f"dtype={str(tensor.dtype).removeprefix('torch.')}"]
    facts.append(f"device={tensor.device}")
    if tensor.layout != torch.strided:
        facts.append(f"layout={str(tensor.layout).removeprefix('torch.')}")
    elif tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().nbytes():
        facts.append("storage=0 bytes")
    if tensor.grad_fn is not None:
        facts.append(f"grad_fn={type(tensor.grad_fn).__name__}")
    elif tensor.requires_grad:
        facts.append("requires_grad=True")
    return f"{type(tensor).__name__}({', '.join(facts)})"


def is_library_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance` for a library's class, but it never imports the library."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and _is(value, kind)


def _is(value: Any, kinds: type | tuple[type, ...]) -> bool:
    # `isinstance` would read a wrapper object's `__class__`, which can run the user's code.
    return issubclass(type(value), kinds)


def _names_used(frame: types.FrameType) -> list[str]:
    """The global names that the frame's code uses, starting with those on its current line."""
    line = frame.f_lineno or 0
    cached = getattr(sys.modules.get("linecache"), "cache", {}).get(frame.f_code.co_filename, ())
    lines = cached[2] if len(cached) == 4 else []
    words = set(re.findall(r"\w+", lines[line - 1])) if 0 < line <= len(lines) else set()
    return sorted(frame.f_code.co_names, key=lambda name: name not in words)
