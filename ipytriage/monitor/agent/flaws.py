"""Looks for what is wrong with the values that reach a call.

The checks read memory through numpy alone, since torch's kernels would wait for OpenMP threads that are held.
"""

from __future__ import annotations

import ast
import collections
import ctypes
import inspect
import itertools
import math
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...common.logs import log_exception
from ...common.maps import read_maps
from ...common.user_code import is_user_file
from ...compat.cpython_stdlib import FUNCTION_POINTER_BASE, POINTER_BASE
from ...compat.torch_inspection import MODULE_TABLES, SUBMODULE_TABLE, coo_indices
from ...report import Flaw, FlawKind, Frame
from . import source
from .buffers import Buffer, buffer_of, is_dense_tensor, is_mapped
from .summaries import is_library_instance, length_of

_MOST_VALUES, _MOST_PARTS, _MOST_FLAWS = 400, 24, 6
_MOST_READ = 64 * 2**20  # At most this many bytes of an array are read. A larger one is sampled by rows.
_LIBRARY_FRAMES = 12
_NEAR = 2**16  # A bad pointer faults within this many bytes of where it points.
_PAGE = 4096
_LOW_BITS = 2**32 - 1
# A value has these flaws from the moment that it is made. It can acquire the others later.
_FIXED_AT_CREATION = ("cut-pointer", "read-only", "strides", "sparse", "empty")
# An empty one of these is about to be filled if the statement calls its method.
_COLLECTING = (list, set, collections.deque)
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)

Found = tuple[FlawKind, str, bool]  # The kind, the detail, and whether the fault's address belongs to it.


def find_flaws(frames: Sequence[types.FrameType], address: int | None) -> Iterator[Flaw]:
    """Check the values in the user's innermost frame and in the library frames under it. `frames` is innermost first.

    The checks that read no data come first, since reading may fault again.
    """
    own = next((frame for frame in frames if is_user_file(frame.f_code.co_filename)), None)
    if own is None:
        return
    below = list(itertools.takewhile(lambda frame: frame is not own, frames))[-_LIBRARY_FRAMES:]
    running = [*below, *(frame for frame in frames if is_user_file(frame.f_code.co_filename))]
    direct = source.operands(own)
    values = dict(with_parts(direct))
    for frame in reversed(below):
        inner = with_parts(frame.f_locals if frame.f_locals is not frame.f_globals else {}, depth=1)
        values |= {f"{name} in {frame.f_code.co_name}()": value for name, value in inner}
    first_names = {id(value): name for name, value in reversed(values.items())}
    named = [(name, value) for name, value in values.items() if first_names[id(value)] == name]
    broken, count, statement = set(), 0, " ".join(source.paths_at(own.f_code.co_filename, own.f_lineno or 0))
    for check in (memory_flaw, data_flaw):
        for name, value in named[:_MOST_VALUES]:
            found = None if name in broken else try_check(check, value, address)
            # It is normal for a library to hold empty buffers and infinite bounds.
            is_usual = found and name not in direct and (found[0] == "empty" or type(value) is float)
            is_usual = is_usual or (type(value) in _COLLECTING and f"{name}." in statement)
            is_usual = is_usual or (found and found[0] == "nan" and source.is_unfilled(value, running))
            if found and not is_usual and count < _MOST_FLAWS:
                broken.add(name)
                count += 1
                flaw = Flaw(found[0], name, found[1], found[2])
                yield replace(flaw, made_by=_origin(flaw, own, address))
    if frames[0] is own:
        yield from itertools.islice(_lost_callbacks(own), 1)


def _lost_callbacks(frame: types.FrameType) -> Iterator[Flaw]:
    """Find ctypes callbacks that the source makes from a Python function and keeps in no global or attribute."""

    def is_prototype(node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            return ast.unparse(node.func).endswith("FUNCTYPE")
        kind = source.evaluate(node, frame)
        return isinstance(kind, type) and issubclass(kind, FUNCTION_POINTER_BASE)

    for file in source.user_files([frame.f_code.co_filename]):
        for call in source.unkept_calls(file):
            made = len(call.args) == 1 and not call.keywords and is_prototype(call.func)
            if made and type(source.evaluate(call.args[0], frame)) is not int:
                detail = "is a callback that no variable keeps, so it was freed"
                yield Flaw("callback", ast.unparse(call), detail, made_by=source.frame_at(file, call.lineno))


def try_check(
    check: Callable[[Any, int | None], Found | None], value: Any, address: int | None
) -> Found | None:
    try:
        return check(value, address)
    except Exception as error:  # A half-built or unusual object must not stop the other checks.
        log_exception(error)
        return None


def with_parts(values: Mapping[str, Any], depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield each value, and then the contents of small containers, objects and models."""
    level = [(name, value) for name, value in values.items() if not issubclass(type(value), _OPAQUE)]
    yield from level
    for _ in range(depth):
        parts = (part for name, value in level for part in _parts(name, value))
        level = list(itertools.islice(parts, _MOST_VALUES))
        yield from level


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    items: Iterable[tuple[str, Any]] = ()
    if is_library_instance(value, "torch.nn", "Module"):
        yield from _weights(name, value)
    elif kind in (list, tuple):
        items = ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif issubclass(kind, dict):
        items = ((f"{name}[{key!r}]", item) for key, item in dict.items(value) if type(key) in (str, int))
    elif not _is_sparse(value) and not str(kind.__module__).startswith(("IPython", "ipykernel", "ipytriage")):
        attributes = inspect.getattr_static(value, "__dict__", None)
        if type(attributes) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            items = ((f"{name}.{key}", item) for key, item in attributes.__get__(value).items())
    for part in itertools.islice(items, _MOST_PARTS):
        if not issubclass(type(part[1]), _OPAQUE):
            yield part


def _weights(name: str, module: Any) -> Iterator[tuple[str, Any]]:
    for key, value in vars(module).items():
        if key in MODULE_TABLES:
            for inner, part in value.items():
                path = f"{name}[{inner}]" if inner.isdigit() else f"{name}.{inner}"
                yield from (
                    _weights(path, part) if key == SUBMODULE_TABLE and part is not None else [(path, part)]
                )
        elif is_library_instance(value, "torch", "Tensor"):
            yield f"{name}.{key}", value


def _origin(flaw: Flaw, frame: types.FrameType, address: int | None) -> Frame | None:
    """Find the line that made a flawed value, by following assignments back while their inputs have the same flaw."""
    name, made = flaw.name if flaw.kind in _FIXED_AT_CREATION and flaw.name.isidentifier() else None, None
    seen = set()
    while name and name not in seen and (binding := source.only_binding(name, frame)):
        seen.add(name)
        made, read = binding.frame, source.paths_in([getattr(binding.node, "value", ast.Pass())])
        values = source.values_of({text: node for text, node in read.items() if text.isidentifier()}, frame)
        name = next((text for text, value in values.items() if has_flaw(value, flaw.kind, address)), None)
    return made


def is_sound(value: Any) -> bool:
    """Whether its data can be read without a fault."""
    return try_check(memory_flaw, value, None) is None


def has_flaw(value: Any, kind: FlawKind, address: int | None = None) -> bool:
    found = try_check(memory_flaw, value, address)
    if not found and kind in ("sparse", "nan", "empty"):
        found = try_check(data_flaw, value, address)
    return found is not None and found[0] == kind


def memory_flaw(value: Any, address: int | None) -> Found | None:
    if buffer := buffer_of(value):
        return _buffer_flaw(buffer, getattr(value, "is_cpu", True), address)
    if type(value) is int:
        return _pointer_flaw(value, address) if address is not None else None
    if isinstance(value, (ctypes.c_void_p, POINTER_BASE)):
        return _pointer_flaw(ctypes.c_void_p.from_buffer(value).value or 0, address)
    return None


def _buffer_flaw(buffer: Buffer, on_host: bool, address: int | None) -> Found | None:
    reach, owned = buffer.reach, buffer.owned
    at_fault = address is not None and reach.start - _PAGE <= address < reach.stop + _PAGE
    if not reach:
        return None
    if buffer.is_closed:
        return "stale", "is a view of a mapping that has been closed", at_fault
    if owned is not None and not owned:
        return "stale", f"needs {len(reach):,} bytes, but its storage has been resized to 0", at_fault
    if owned is not None and reach.start not in owned and reach.stop - 1 not in owned:
        return "stale", "points at memory that its base has since freed, resized or moved", at_fault
    if owned is not None and (reach.start < owned.start or reach.stop > owned.stop):
        detail = (
            f"has a shape and strides that span {max(reach.stop, owned.start) - min(reach.start, owned.start):,} "
            f"bytes, but its buffer has {len(owned):,}; its itemsize is {buffer.itemsize}"
        )
        return "strides", detail, at_fault
    if on_host and not is_mapped(reach):
        return _unmapped(reach.start, at_fault)
    mapping = read_maps(os.getpid()).at(address) if on_host and address and address in reach else None
    if mapping and mapping.permissions.startswith("r-"):
        where = f", a mapping of {os.path.basename(mapping.path)}" if mapping.path.startswith("/") else ""
        return "read-only", f"lies in read-only memory{where}", True
    return None


def _pointer_flaw(pointer: int, address: int | None) -> Found | None:
    """A number counts as a pointer only if the fault was where it points."""
    if abs(pointer) < _NEAR or abs(pointer) >= 2**64:
        return None
    cut = ctypes.c_int32(pointer & _LOW_BITS).value % 2**64
    if address is not None and -_PAGE <= address - cut < _NEAR:
        if -(2**31) <= pointer <= _LOW_BITS or pointer == cut:
            # A small number could equally be a size or a constant.
            is_remnant = _could_be_cut(pointer)
            return ("cut-pointer", "is a pointer that was cut to 32 bits", True) if is_remnant else None
        return "cut-pointer", "is a 64-bit pointer, of which the call got only the low 32 bits", True
    is_near = address is None or -_PAGE <= address - pointer < _NEAR
    if is_near and pointer > _LOW_BITS and not is_mapped(range(pointer, pointer + 1)):
        return _unmapped(pointer, address is not None)
    return None


def _unmapped(start: int, at_fault: bool) -> Found:
    """Describe an unmapped address. A worker also lacks memory that a library has kept out of forks."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing and at_fault else None
    if parent and read_maps(parent.pid).at(start):
        detail = "points at memory that the parent process has, and this worker does not"
        return "not-inherited", detail, at_fault
    return "stale", "points at memory that has been freed or unmapped", at_fault


def _could_be_cut(number: int) -> bool:
    """Whether some mapped address has these low bits."""
    starts = {mapping.start >> 32 for mapping in read_maps(os.getpid()).all()}
    wholes = (high << 32 | number & _LOW_BITS for start in starts for high in (start, start + 1) if high)
    return any(is_mapped(range(whole, whole + 1)) for whole in wholes)


def data_flaw(value: Any, address: int | None) -> Found | None:
    if type(value) is float or is_library_instance(value, "numpy", "floating"):
        return None if math.isfinite(value) else ("nan", f"is {'NaN' if math.isnan(value) else 'inf'}", False)
    if _is_sparse(value):
        detail = _sparse_detail(value)
        return ("sparse", detail, False) if detail else None
    shape = getattr(value, "shape", None) if buffer_of(value) else None
    if shape is not None and 0 in shape:
        return "empty", f"is empty: its shape is {tuple(shape)}", False
    if shape is None and length_of(value) == 0 and not issubclass(type(value), (dict, str)):
        return "empty", "is empty: it has length 0", False
    if (array := as_array(value)) is None:
        return None
    if array.dtype.kind == "c":
        array = array.real
    if array.dtype.kind == "i" and array.itemsize >= 4 and array.min() == -(2 ** (8 * array.itemsize - 1)):
        detail = "holds the most negative integer, which is what NaN and inf become when they are cast"
        return "nan", detail, False
    if array.dtype.kind != "f":
        return None
    low, high = float(array.min()), float(array.max())
    if math.isnan(low):
        return "nan", "holds NaN", False
    return ("nan", "holds inf", False) if math.isinf(low) or math.isinf(high) else None


def as_array(value: Any) -> Any:
    """Return a plain numpy view of an array or a CPU tensor, sampled by rows if it is large, or else None."""
    numpy = sys.modules.get("numpy")
    if numpy and is_dense_tensor(value) and value.is_cpu and not value.is_quantized:
        torch, value = sys.modules["torch"], value.detach()
        if value.dtype == torch.bfloat16:  # numpy has no bfloat16, which is the upper half of a float32.
            return (_sampled_rows(value.view(torch.int16).numpy()).astype("i4") << 16).view("f4")
        value = value.numpy()
    if not numpy or not is_library_instance(value, "numpy", "ndarray") or not value.size:
        return None
    return _sampled_rows(numpy.ndarray.view(value, numpy.ndarray)) if value.dtype.kind in "iufc" else None


def _sampled_rows(array: Any) -> Any:
    return array[:: -(-array.nbytes // _MOST_READ)] if array.nbytes > _MOST_READ else array


def _is_sparse(value: Any) -> bool:
    if is_library_instance(value, "torch", "Tensor"):
        return "sparse" in str(value.layout)
    return any(is_library_instance(value, "scipy.sparse", name) for name in ("spmatrix", "sparray"))


def _sparse_detail(matrix: Any) -> str | None:
    is_torch = is_library_instance(matrix, "torch", "Tensor")
    for what, indices, limit in _torch_indices(matrix) if is_torch else _scipy_indices(matrix):
        if (array := as_array(indices)) is not None:
            worst = int(array.min()) if array.min() < 0 else int(array.max())
            if not 0 <= worst < limit:
                allowed = f"its shape {tuple(matrix.shape)} allows 0 to {limit - 1:,}"
                return f"has {what} out of range: {worst:,}, where {allowed}"
    return None


def _torch_indices(matrix: Any) -> list[tuple[str, Any, int]]:
    layout = str(matrix.layout).rpartition("_")[2]
    if layout == "coo":
        rows = coo_indices(matrix)
        return [(f"indices of dimension {n}", rows[n], matrix.shape[n]) for n in range(matrix.sparse_dim())]
    by_row = layout.endswith("r")
    starts = matrix.crow_indices() if by_row else matrix.ccol_indices()
    plain = matrix.col_indices() if by_row else matrix.row_indices()
    length = matrix.shape[plain.dim() - (not by_row)]
    return [
        ("column indices" if by_row else "row indices", plain, length),
        ("offsets", starts, plain.shape[-1] + 1),
    ]


def _scipy_indices(matrix: Any) -> list[tuple[str, Any, int]]:
    if matrix.format == "coo":
        return [
            ("row indices", matrix.row, matrix.shape[0]),
            ("column indices", matrix.col, matrix.shape[-1]),
        ]
    if matrix.format not in ("csr", "csc", "bsr"):
        return []
    what, length = ("row", matrix.shape[0]) if matrix.format == "csc" else ("column", matrix.shape[-1])
    return [(f"{what} indices", matrix.indices, length), ("offsets", matrix.indptr, len(matrix.indices) + 1)]
