"""Tensors. Each is a view of storages, with its gradient, hooks and attributes."""

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...common.logs import suppress
from ...compat import torch_objects
from ...compat.torch_objects import load_torch, storage_of, without_overrides
from .base import CannotTravelError, ChoosingHandler, Column, Division, Handler, Parts, WalkContext
from .opaque import Opaque, Placeholder, absence_of

HEAD = 7  # Every tensor's contents start with this many parts, and its layout follows.
_MOST_NODES = 2000  # Only this many nodes are searched to tell whether a graph has been used.
COMPRESSED = {"csr": ("crow", "col"), "bsr": ("crow", "col"), "csc": ("ccol", "row"), "bsc": ("ccol", "row")}


def _geometry(tensor: Any) -> list[Any]:
    shape = load_torch().Tensor.size(tensor)  # A lazy module's parameters refuse to tell their `shape`.
    return [storage_of(tensor), tensor.dtype, tensor.storage_offset(), len(shape), *shape, *tensor.stride()]


def _place(blank: Any, parts: Iterator[Any]) -> Any:
    """Make a tensor from the parts that `_geometry` gave. `blank` makes an empty tensor of a dtype on a device."""
    storage, dtype, offset, dimensions = (next(parts) for _ in range(4))
    shape, strides = ([next(parts) for _ in range(dimensions)] for _ in range(2))
    size = storage.nbytes()
    tensor = blank(dtype, storage.device).set_(storage, offset, shape, strides)
    if storage.nbytes() != size:  # `set_` has grown a storage that the user had freed.
        storage.resize_(size)
    return tensor


def _dense(parts: Iterator[Any]) -> Any:
    return _place(lambda dtype, device: load_torch().empty(0, dtype=dtype, device=device), parts)


class Tensor(ChoosingHandler):
    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        with without_overrides():
            return super().divide(objects, context)

    def choose(self, obj: Any, context: WalkContext) -> Handler:
        torch = load_torch()
        if obj.is_nested or obj.is_mkldnn:
            return Opaque("a nested or MKL-DNN tensor", "Pad it or make it dense first.")
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and _is_wrapper(obj):
            return WrapperTensor()
        if obj.layout != torch.strided:
            return SparseTensor()
        return QuantizedTensor() if obj.is_quantized else self

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        with without_overrides():
            return super().take_apart(objects, context)

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        """The recipe includes the storages, so that the tensor is not made at all if one of them cannot be."""
        return type(obj), obj.is_inference(), *self.storages(obj)

    def storages(self, obj: object) -> Parts:
        return (storage_of(obj),)

    def make(self, *recipe: Any) -> object:
        with without_overrides() as torch, torch.inference_mode(recipe[1]):
            return torch_objects.empty_tensor(recipe[0])

    def read(self, objects: list[Any]) -> Column:
        with without_overrides():
            return super().read(objects)

    def contents(self, obj: Any) -> Parts:
        node = obj.grad_fn
        return [
            type(obj),
            vars(obj) or None,
            obj.requires_grad if node is None else type(node).__name__,
            obj.grad if node is None or obj.retains_grad else None,
            *torch_objects.hooks_of(obj),
            0 if obj.is_inference() else torch_objects.version_of(obj),
            *self.layout(obj),
        ]

    def layout(self, obj: Any) -> Parts:
        return [obj.is_conj(), obj.is_neg(), *_geometry(obj)]

    def build(self, parts: Iterator[Any]) -> Any:
        """Make a plain tensor from the parts that `layout` gave."""
        conjugate, negative = next(parts), next(parts)
        tensor = _dense(parts)
        torch_objects.set_view_bits(tensor, conjugate, negative)
        return tensor

    def fill(self, obj: Any, contents: Parts) -> None:
        cls, attributes, history, _, hooks, later_hooks, version = contents[:HEAD]
        for part in contents[HEAD:]:
            if type(part) is Placeholder:
                raise absence_of(part).reason
        with without_overrides() as torch, torch.inference_mode(obj.is_inference()), torch.no_grad():
            if obj.grad_fn is None or obj.retains_grad:
                obj.grad = None
            cut_already = obj.grad_fn is not None and type(obj.grad_fn).__name__ == history
            if not cut_already:
                obj.requires_grad_(False) if obj.grad_fn is None else obj.detach_()
            self._set_data(obj, contents[HEAD:])
            if history is True:
                obj.requires_grad_(True)
            elif history and not cut_already:
                _cut(obj, history)
            if not obj.is_inference():
                # A graph that saved the tensor must notice the change, as it would have in place.
                torch_objects.set_version(obj, version)
            if type(obj) is not cls:
                obj.__class__ = cls
            obj.__dict__ = {} if attributes is None else attributes
            torch_objects.set_hooks(obj, hooks, later_hooks)

    def _set_data(self, obj: Any, layout: Parts) -> None:
        data = self.build(iter(layout))
        if data.layout == obj.layout == load_torch().strided or (data.is_sparse and obj.is_sparse):
            with suppress(RuntimeError):
                obj.data = data
                return
        torch_objects.swap_data(obj, data)

    def complete(self, obj: Any, contents: Parts) -> None:
        # A gradient is checked against its tensor, so both must have their shapes first.
        if contents[3] is not None and type(contents[3]) is not Placeholder:
            with without_overrides():
                if obj.grad_fn is not None:
                    obj.retain_grad()
                obj.grad = contents[3]

    def caution(self, obj: Any) -> CannotTravelError | None:
        with without_overrides():
            if obj.grad_fn is None or not _has_live_graph(obj):
                return None
        remedy = (
            "Call backward() in the same cell, or use .detach() or torch.no_grad() if you need no gradient."
        )
        return CannotTravelError("a tensor with an autograd graph", remedy, "graph-cut")


@functools.cache
def _cut_function(name: str) -> Any:
    """An autograd graph cannot travel, so a tensor that had one gets a node that refuses to go backward."""

    def forward(ctx: Any, tensor: Any, anchor: Any) -> Any:
        ctx.mark_dirty(tensor)
        return tensor

    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "backward() reached a tensor whose graph did not travel between the notebook and an isolated "
            "cell. Run the forward pass and backward() in the same cell."
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (load_torch().autograd.Function,), methods)
    torch_objects.node_class(function).__name__ = name  # The tensor's repr shows this name.
    torch_objects.node_class(function).left_behind = True
    return function


def _cut(tensor: object, name: str) -> None:
    """Make a tensor, in place, the result of a node with this name."""
    torch = load_torch()
    with torch.inference_mode(False), torch.enable_grad():
        _cut_function(name).apply(tensor, torch.zeros((), device="cpu", requires_grad=True))


def _has_live_graph(tensor: Any) -> bool:
    """Whether backward() would have worked."""
    seen, pending = {tensor.grad_fn}, [tensor.grad_fn]
    for node in islice(pending, _MOST_NODES):
        if getattr(node, "left_behind", False) or torch_objects.is_spent(node):
            return False
        following = {one for one, _ in node.next_functions if one is not None} - seen
        seen |= following
        pending += following
    return True


def _is_wrapper(tensor: Any) -> bool:
    try:
        return not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


class CompoundTensor(Tensor):
    def storages(self, obj: object) -> Parts:
        return [part for part in self.layout(obj) if isinstance(part, load_torch().UntypedStorage)]


class SparseTensor(CompoundTensor):
    def layout(self, obj: Any) -> Parts:
        name = str(obj.layout).removeprefix("torch.sparse_")
        if name == "coo":
            parts = torch_objects.coo_parts(obj)
        else:
            parts = [*(getattr(obj, f"{axis}_indices")() for axis in COMPRESSED[name]), obj.values()]
        geometries = [number for part in parts for number in _geometry(part)]
        return [name, name == "coo" and obj.is_coalesced(), obj.dim(), *obj.shape, *geometries]

    def build(self, parts: Iterator[Any]) -> Any:
        torch, name, coalesced = load_torch(), next(parts), next(parts)
        shape = [next(parts) for _ in range(next(parts))]
        *indices, values = (_dense(parts) for _ in range(2 if name == "coo" else 3))
        options = {"device": values.device, "check_invariants": False}
        made = getattr(torch, f"sparse_{name}_tensor")(*indices, values, shape, **options)
        return torch_objects.mark_coalesced(made, coalesced) if name == "coo" else made


class QuantizedTensor(CompoundTensor):
    def layout(self, obj: Any) -> Parts:
        if "per_tensor" in str(obj.qscheme()):
            return [None, obj.q_scale(), obj.q_zero_point(), *_geometry(obj)]
        scales, zeros = obj.q_per_channel_scales(), obj.q_per_channel_zero_points()
        return [obj.q_per_channel_axis(), *_geometry(scales), *_geometry(zeros), obj.dim(), *_geometry(obj)]

    def build(self, parts: Iterator[Any]) -> Any:
        if (axis := next(parts)) is None:
            options, size = {"scale": next(parts), "zero_point": next(parts)}, [0]
        else:
            options = {"scales": _dense(parts), "zero_points": _dense(parts), "axis": axis}
            size = [0] * next(parts)
        blank = torch_objects.empty_quantized
        return _place(lambda dtype, device: blank(size, dtype=dtype, device=device, **options), parts)


class WrapperTensor(Tensor):
    """A subclass with no memory of its own, which keeps its real tensors in attributes."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj.dtype, str(obj.device), tuple(obj.shape), obj.stride(), obj.storage_offset()

    def make(self, *recipe: Any) -> object:
        cls, dtype, device, shape, strides, offset = recipe
        return torch_objects.wrapper_tensor(
            cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
        )

    def layout(self, obj: object) -> Parts:
        return ()

    def _set_data(self, obj: object, layout: Parts) -> None:
        pass
