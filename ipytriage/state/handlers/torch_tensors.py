"""Tensors: each is a way of looking at storages, with its gradient, hooks and attributes."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...common.logs import suppress
from .. import cuda
from . import torch_autograd
from .base import CannotTravelError, Column, Kind, Parts, Varied, flatten, pairs
from .opaque import Opaque, Placeholder, absence_of
from .torch_storages import load_torch, storage_of

if TYPE_CHECKING:
    from ..graph import Graph

HEAD = 7  # The contents that every tensor has.
COMPRESSED = {"csr": ("crow", "col"), "bsr": ("crow", "col"), "csc": ("ccol", "row"), "bsc": ("ccol", "row")}


@contextlib.contextmanager
def undisturbed() -> Iterator[Any]:
    """No subclass, mode or warning of the user's takes part in what we do with a tensor."""
    torch = load_torch()
    with torch._C.DisableTorchFunction(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield torch


def _geometry(tensor: Any) -> list[Any]:
    shape = load_torch().Tensor.size(tensor)  # A lazy module's parameters refuse to tell their `shape`.
    return [storage_of(tensor), tensor.dtype, tensor.storage_offset(), len(shape), *shape, *tensor.stride()]


def _place(blank: Any, parts: Iterator[Any]) -> Any:
    """Read one geometry. `blank` makes an empty tensor of a dtype on a device."""
    storage, dtype, offset, dimensions = (next(parts) for _ in range(4))
    shape, strides = ([next(parts) for _ in range(dimensions)] for _ in range(2))
    size = storage.nbytes()
    tensor = blank(dtype, storage.device).set_(storage, offset, shape, strides)
    if storage.nbytes() != size:  # `set_` has grown a storage that the user had freed.
        storage.resize_(size)
    return tensor


def _dense(parts: Iterator[Any]) -> Any:
    return _place(lambda dtype, device: load_torch().empty(0, dtype=dtype, device=device), parts)


@dataclass(frozen=True)
class Tensor(Varied):
    def divide(self, objects: list[Any], graph: "Graph") -> Any:
        with undisturbed():
            return super().divide(objects, graph)

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        torch = load_torch()
        if obj.is_nested or obj.is_mkldnn:
            return Opaque("a nested or MKL-DNN tensor", "Pad it or make it dense first.")
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and _is_wrapper(obj):
            return WrapperTensor()
        if obj.layout != torch.strided:
            return SparseTensor()
        return QuantizedTensor() if obj.is_quantized else self

    def take_apart(self, objects: list[Any], graph: "Graph") -> tuple[Column, Column]:
        with undisturbed():
            return super().take_apart(objects, graph)

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        """With its storages, so that it is not made at all if one of them cannot be."""
        return type(obj), obj.is_inference(), *self.storages(obj)

    def storages(self, obj: Any) -> Parts:
        return (storage_of(obj),)

    def make(self, *recipe: Any) -> Any:
        with undisturbed() as torch, torch.inference_mode(recipe[1]):
            return torch.Tensor._make_subclass(recipe[0], torch.empty(0, device="cpu"))

    def read(self, objects: list[Any]) -> Column:
        with undisturbed():
            return super().read(objects)

    def contents(self, obj: Any) -> Parts:
        node = obj.grad_fn
        return [
            type(obj),
            vars(obj) or None,
            obj.requires_grad if node is None else type(node).__name__,
            obj.grad if node is None or obj.retains_grad else None,
            obj._backward_hooks if node is None else None,
            getattr(obj, "_post_accumulate_grad_hooks", None),
            0 if obj.is_inference() else obj._version,
            *self.layout(obj),
        ]

    def layout(self, obj: Any) -> Parts:
        return [obj.is_conj(), obj.is_neg(), *_geometry(obj)]

    def build(self, parts: Iterator[Any]) -> Any:
        """A plain tensor from what `layout` gave."""
        conjugate, negative = next(parts), next(parts)
        tensor = _dense(parts)
        load_torch()._C._set_conj(tensor, conjugate)
        load_torch()._C._set_neg(tensor, negative)
        return tensor

    def fill(self, obj: Any, contents: Parts) -> None:
        cls, attributes, history, _, hooks, later_hooks, version = contents[:HEAD]
        for part in contents[HEAD:]:
            if type(part) is Placeholder:
                raise absence_of(part).reason
        with undisturbed() as torch, torch.inference_mode(obj.is_inference()), torch.no_grad():
            if obj.grad_fn is None or obj.retains_grad:
                obj.grad = None
            cut_already = obj.grad_fn is not None and type(obj.grad_fn).__name__ == history
            if not cut_already:
                obj.requires_grad_(False) if obj.grad_fn is None else obj.detach_()
            self._set_data(obj, contents[HEAD:])
            if history is True:
                obj.requires_grad_(True)
            elif history and not cut_already:
                torch_autograd.cut(obj, history)
            if not obj.is_inference():
                _set_version(obj, version)
            if type(obj) is not cls:
                obj.__class__ = cls
            obj.__dict__ = {} if attributes is None else attributes
            if hooks is not None and hooks is not obj._backward_hooks:
                obj._backward_hooks = hooks
            if later_hooks is not None and later_hooks is not obj._post_accumulate_grad_hooks:
                obj._post_accumulate_grad_hooks = later_hooks

    def _set_data(self, obj: Any, layout: Parts) -> None:
        data = self.build(iter(layout))
        if data.layout == obj.layout == load_torch().strided or (data.is_sparse and obj.is_sparse):
            with suppress(RuntimeError):
                obj.data = data
                return
        load_torch()._C._swap_tensor_impl(obj, data)

    def complete(self, obj: Any, contents: Parts) -> None:
        # A gradient is checked against its tensor, so both must have their shapes first.
        if contents[3] is not None and type(contents[3]) is not Placeholder:
            with undisturbed():
                if obj.grad_fn is not None:
                    obj.retain_grad()
                obj.grad = contents[3]

    def reaches(self, objects: list[Any]) -> Iterable[Any]:
        return torch_autograd.leaves(objects)

    def caution(self, obj: Any) -> CannotTravelError | None:
        with undisturbed():
            if obj.grad_fn is None or not torch_autograd.is_live(obj):
                return None
        remedy = (
            "Call backward() in the same cell, or use .detach() or torch.no_grad() if you need no gradient."
        )
        return CannotTravelError("a tensor with an autograd graph", remedy, "graph-cut")


def _set_version(tensor: Any, version: int) -> None:
    """A graph that saved the tensor must notice a change, as it would have in place."""
    if tensor._version != version:
        setter = load_torch()._C._autograd._unsafe_set_version_counter
        try:
            setter((tensor,), (version,))
        except TypeError:  # Before torch 2.7 it took one tensor.
            setter(tensor, version)


def _is_wrapper(tensor: Any) -> bool:
    try:
        return not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


@dataclass(frozen=True)
class CompoundTensor(Tensor):
    def storages(self, obj: Any) -> Parts:
        return [part for part in self.layout(obj) if isinstance(part, load_torch().UntypedStorage)]


@dataclass(frozen=True)
class SparseTensor(CompoundTensor):
    def layout(self, obj: Any) -> Parts:
        name = str(obj.layout).removeprefix("torch.sparse_")
        if name == "coo":
            parts = [obj._indices(), obj._values()]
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
        return made._coalesced_(coalesced) if name == "coo" else made


@dataclass(frozen=True)
class QuantizedTensor(CompoundTensor):
    def layout(self, obj: Any) -> Parts:
        if "per_tensor" in str(obj.qscheme()):
            return [None, obj.q_scale(), obj.q_zero_point(), *_geometry(obj)]
        scales, zeros = obj.q_per_channel_scales(), obj.q_per_channel_zero_points()
        return [obj.q_per_channel_axis(), *_geometry(scales), *_geometry(zeros), obj.dim(), *_geometry(obj)]

    def build(self, parts: Iterator[Any]) -> Any:
        torch, axis = load_torch(), next(parts)
        if axis is None:
            maker, size = torch._empty_affine_quantized, [0]
            options = {"scale": next(parts), "zero_point": next(parts)}
        else:
            maker = torch._empty_per_channel_affine_quantized
            options = {"scales": _dense(parts), "zero_points": _dense(parts), "axis": axis}
            size = [0] * next(parts)
        return _place(lambda dtype, device: maker(size, dtype=dtype, device=device, **options), parts)


@dataclass(frozen=True)
class WrapperTensor(Tensor):
    """A subclass with no memory of its own, which keeps its real tensors in attributes."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj.dtype, str(obj.device), tuple(obj.shape), obj.stride(), obj.storage_offset()

    def make(self, *recipe: Any) -> Any:
        cls, dtype, device, shape, strides, offset = recipe
        maker = load_torch().Tensor._make_wrapper_subclass
        return maker(cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device)

    def layout(self, obj: Any) -> Parts:
        return ()

    def _set_data(self, obj: Any, layout: Parts) -> None:
        pass


@dataclass(frozen=True)
class ScriptedModule(Kind):
    """TorchScript keeps a module in C++. Its code travels saved, and its tensors as any others do."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        if cuda.saved() and any(tensor.is_cuda for tensor in (*obj.parameters(), *obj.buffers())):
            raise CannotTravelError("a TorchScript module on the GPU", "Script or load it again.")
        saved = io.BytesIO()
        with undisturbed() as torch:
            torch.jit.save(obj, saved)
        return (saved.getvalue(),)

    def make(self, *recipe: Any) -> Any:
        with undisturbed() as torch:
            return torch.jit.load(io.BytesIO(recipe[0]))

    def contents(self, obj: Any) -> Parts:
        modes = {
            f"{name}.training": part.training
            for name, part in obj.named_modules()
            if hasattr(part, "training")
        }
        tensors = [*obj.named_parameters(remove_duplicate=False), *obj.named_buffers(remove_duplicate=False)]
        return flatten({**modes, **dict(tensors)})

    def complete(self, obj: Any, contents: Parts) -> None:
        for name, value in pairs(contents):
            path, _, attribute = name.rpartition(".")
            dict(obj.named_modules())[path]._c.setattr(attribute, value)


@dataclass(frozen=True)
class DtypeInfo(Kind):
    """A `torch.finfo` or `torch.iinfo`."""

    constant = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj).__name__, obj.dtype

    def make(self, *recipe: Any) -> Any:
        return getattr(load_torch(), recipe[0])(getattr(load_torch(), recipe[1]))
