"""Ranks the user's variables by the memory that they keep alive, on the host or on a GPU."""

from __future__ import annotations

import collections
import gc
import inspect
import itertools
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...common.logs import suppress
from ...compat.torch_inspection import saved_tensors
from ...report import Holder, LiveTensor
from . import source
from .buffers import is_dense_tensor, root_of
from .summaries import is_library_instance, summarize

HOST, DEVICES = ("cpu",), ("cuda", "mps")
_MOST_SHOWN = 10
_SMALLEST = 2**20
_SAMPLED = 300  # A longer container's size is estimated from about this many items.
_SECONDS, _SECONDS_EACH = 1.5, 0.4
_STEPS = 256  # The clock is read once for this many objects.
_LATE_SAMPLED, _LATE_ROUNDS = 64, 8
_MAIN_PART = 0.7  # An attribute that has this share of an object's memory is reported instead of the object.
_UNNAMED = "(held by no variable)"
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType, types.CodeType)

# An object, how many objects it stands for, and whether an autograd graph holds it.
_Entry = tuple[Any, float, bool]


@dataclass
class _Tally:
    size: float = 0
    graph: float = 0
    largest: int = 0
    tensors: float = 0
    largest_tensor: str = ""
    parts: dict[str, tuple[_Tally, Any]] = field(default_factory=dict)

    def describe_tensors(self) -> str:
        return f"{self.tensors:.0f} tensors, the largest " * (self.tensors > 1) + self.largest_tensor


class Census:
    """Measures the variables. Each object and each buffer counts once, for the first variable that leads to it."""

    def __init__(
        self, frames: Sequence[types.FrameType], namespace: Mapping[str, Any], devices: Sequence[str]
    ) -> None:
        """`frames` are the user's, innermost first."""
        self._frames, self._devices, self._on_host = frames, devices, "cpu" in devices
        self._seen: dict[Any, Any] = {id(vars(sys.modules["__main__"])): None}
        self._seen |= {id(namespace): namespace}  # The dict keeps its objects alive, so that no id is reused.
        self._deadline = self._last_deadline = time.monotonic() + _SECONDS
        scopes = [namespace, *(frame.f_locals for frame in reversed(frames))]
        variables = [item for scope in scopes for item in list(scope.items()) if type(item[0]) is str]
        # In this order, an optimiser is charged only for its own state, and IPython's `_` only for what no variable
        # of the user's holds.
        variables.sort(
            key=lambda item: (
                item[0].startswith(("_", ".")) or item[0] in ("Out", "self"),
                not _is_model(item[1]),
                not _is_tensor(item[1]),
            )
        )
        # A graph leads to the weights of its model, which is why models come before tensors.
        self._tallies = [(name, self._count_variable(value), value) for name, value in variables]
        if not self._on_host:
            others = [value for value in gc.get_objects() if _is_tensor(value)]
            self._tallies.append((_UNNAMED, self._count(others), None))
        self._tallies.sort(key=lambda entry: -entry[1].size)

    def holders(self) -> tuple[Holder, ...]:
        found: list[Holder] = []
        for name, tally, value in self._tallies[:_MOST_SHOWN]:
            for path, (part, inner) in tally.parts.items():
                if part.size > _MAIN_PART * tally.size:
                    name, value = name + path, inner
            if tally.size >= _SMALLEST:
                filler = source.filler(name, self._frames) if name != _UNNAMED and len(found) < 3 else None
                summary = "" if value is None else summarize(value)
                sizes = int(tally.graph), tally.largest
                found.append(Holder(name, int(tally.size), summary, *sizes, filler.frame if filler else None))
        return tuple(found)

    def sizes(self) -> dict[str, int]:
        return {name: int(tally.size) for name, tally, _ in self._tallies}

    def tensors(self) -> tuple[LiveTensor, ...]:
        """A model or a list counts as one, with its total."""
        shown = ((name, tally) for name, tally, _ in self._tallies[:_MOST_SHOWN] if tally.tensors)
        return tuple(LiveTensor(name, int(tally.size), tally.describe_tensors()) for name, tally in shown)

    def _count_variable(self, value: Any) -> _Tally:
        self._deadline = min(time.monotonic() + _SECONDS_EACH, self._last_deadline)
        named = {} if id(value) in self._seen else _named_parts(value)
        parts = {path: (self._count([part]), part) for path, part in named.items()}
        total = self._count([value])
        for part, _ in parts.values():
            total.size, total.graph = total.size + part.size, total.graph + part.graph
            total.tensors += part.tensors
            if part.largest > total.largest:
                total.largest, total.largest_tensor = part.largest, part.largest_tensor
        total.parts = parts
        return total

    def _count(self, roots: list[Any]) -> _Tally:
        """Add up what the roots lead to. Past the deadline the queue is sampled, which gives a rougher total."""
        tally, queue = _Tally(), collections.deque((root, 1.0, False) for root in roots)
        late_rounds = 0
        for step in itertools.count(1):
            if step % _STEPS == 0 and time.monotonic() > self._deadline:
                late_rounds += 1
                queue = collections.deque(_thinned(queue))
            if not queue or late_rounds > _LATE_ROUNDS:
                break
            value, weight, in_graph = queue.popleft()
            if id(value) in self._seen or _is_shared(value):
                continue
            self._seen[id(value)] = value
            # Sparse tensors, freed graphs and half-built objects raise errors for some of these attributes.
            with suppress(RuntimeError, AttributeError, TypeError, ValueError, NotImplementedError):
                size = self._own_size(value, tally, weight)
                tally.size += size * weight
                tally.graph += size * weight * in_graph
                tally.largest = max(tally.largest, size)
                in_graph = in_graph or _is_node(value)
                inside, factor = _sample(_inside(value), _SAMPLED)
                queue.extend((part, weight * factor, in_graph) for part in inside)
        return tally

    def _own_size(self, value: Any, tally: _Tally, weight: float) -> int:
        if is_dense_tensor(value):
            storage = value.untyped_storage()
            key, size = (value.device.type, storage.data_ptr()), int(storage.nbytes())
            if value.device.type not in self._devices or key in self._seen:
                return 0
            self._seen[key] = None
            tally.tensors += weight
            if size >= tally.largest:
                tally.largest_tensor = summarize(value)
            return size
        if not self._on_host:
            return 0
        if is_library_instance(value, "numpy", "ndarray"):
            root = root_of(value)
            is_counted_at_root = is_library_instance(root, "numpy", "ndarray") or _is_tensor(root)
            is_file = type(root).__name__ == "mmap" or type(root) in (bytes, bytearray)
            return int(value.nbytes) if value is root or not (is_counted_at_root or is_file) else 0
        library = str(type(value).__module__).partition(".")[0]
        if library == "pyarrow" and hasattr(type(value), "get_total_buffer_size"):
            return int(value.get_total_buffer_size())
        if library == "polars" and hasattr(type(value), "estimated_size"):
            return int(value.estimated_size())
        if is_library_instance(value, "PIL.Image", "Image"):
            return int(value.size[0] * value.size[1] * (1 if len(value.mode) == 1 else 4))
        # Another class's `__sizeof__` may be slow, or may count the objects that it holds.
        is_builtin = library in ("builtins", "collections", "array", "_io")
        return sys.getsizeof(value) if is_builtin else int(type(value).__basicsize__)


def with_earlier_sizes(holders: Sequence[Holder], namespace: Mapping[str, Any]) -> tuple[Holder, ...]:
    """Add each holder's size from before the cell, to show which ones the cell filled."""
    names = (holder.variable for holder in holders)
    sizes = Census((), {name: namespace[name] for name in names if name in namespace}, HOST).sizes()
    return tuple(replace(holder, before=sizes.get(holder.variable, 0)) for holder in holders)


def _sample(items: Sequence[Any], count: int) -> tuple[Sequence[Any], float]:
    """Choose about `count` of many items, or all of a few. Also returns how many items each one stands for."""
    if len(items) <= 2 * count:
        return items, 1.0
    stride = len(items) // count | 1  # The stride is odd, since a dict's keys and values alternate.
    chosen = items[::stride]
    return chosen, len(items) / len(chosen)


def _thinned(queue: Iterable[_Entry]) -> Iterator[_Entry]:
    """Sample the queue. An entry stands only for others of its own type and of about its weight."""
    alike = collections.defaultdict(list)
    for value, weight, in_graph in queue:
        alike[id(type(value)), int(weight).bit_length()].append((value, weight, in_graph))
    for entries in alike.values():
        chosen, factor = _sample(entries, _LATE_SAMPLED)
        yield from ((value, weight * factor, in_graph) for value, weight, in_graph in chosen)


def _named_parts(value: Any) -> dict[str, Any]:
    """An object's attributes or a small dict's entries, each under its suffix, such as ".cache" or "['x']"."""
    if _is_shared(value) or _is_tensor(value):
        return {}
    if issubclass(type(value), dict):
        is_record = dict.__len__(value) <= 20 and all(type(k) is str and k.isidentifier() for k in value)
        return {f"[{key!r}]": item for key, item in dict.items(value)} if is_record else {}
    attributes = inspect.getattr_static(value, "__dict__", None)
    if type(attributes) is not types.GetSetDescriptorType:
        return {}
    return {f".{k}": item for k, item in attributes.__get__(value).items() if not str(k).startswith("_")}


def _inside(value: Any) -> Sequence[Any]:
    if _is_tensor(value):
        return [value.grad_fn, value.grad if value.is_leaf else None]
    if _is_node(value):
        return [*(node for node, _ in value.next_functions), *saved_tensors(value)]
    if is_library_instance(value, "numpy", "ndarray"):
        return value.ravel() if value.dtype == object and value.flags.forc else [root_of(value)]
    return value if type(value) in (list, tuple) else gc.get_referents(value)


def _is_shared(value: Any) -> bool:
    """Whether it belongs to no one variable. That includes IPython's objects, which lead to every variable."""
    kind = type(value)
    return issubclass(kind, _SHARED) or str(kind.__module__).startswith(("IPython", "ipykernel", "ipytriage"))


def _is_node(value: Any) -> bool:
    return hasattr(type(value), "next_functions")


def _is_tensor(value: Any) -> bool:
    return is_library_instance(value, "torch", "Tensor")


def _is_model(value: Any) -> bool:
    return is_library_instance(value, "torch.nn", "Module")
