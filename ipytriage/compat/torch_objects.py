"""The private parts of torch's storages, tensors, autograd nodes, optimisers and loaders."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from .checks import UnsupportedVersionError, private

LOADER_ITERATOR = "_iterator"  # The attribute in which a DataLoader keeps its persistent workers.
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
# Older versions of torch wrap one storage in a new object each time that it is asked for.
_wrappers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def load_torch() -> Any:
    import torch

    return torch


def _part(owner: object, path: str) -> Any:
    return private("torch", owner, path)


@contextlib.contextmanager
def without_overrides() -> Iterator[Any]:
    """Yield torch, with the user's tensor subclasses, function modes, gradients and warnings switched off."""
    torch = load_torch()
    with _part(torch, "_C.DisableTorchFunction")(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield torch


def unique_storage(storage: object) -> Any:
    """The one Python object that stands for a storage."""
    return _wrappers.setdefault(_part(storage, "_cdata"), storage)


def storage_of(tensor: Any) -> Any:
    return unique_storage(tensor.untyped_storage())


def empty_tensor(cls: type) -> Any:
    """An empty tensor of a subclass, made without the subclass's constructor."""
    torch = load_torch()
    return _part(torch, "Tensor._make_subclass")(cls, torch.empty(0, device="cpu"))


def wrapper_tensor(cls: type, shape: object, **options: object) -> Any:
    """A tensor of a subclass that has no storage."""
    return _part(load_torch(), "Tensor._make_wrapper_subclass")(cls, shape, **options)


def empty_quantized(size: list[int], **options: object) -> Any:
    name = "_empty_per_channel_affine_quantized" if "axis" in options else "_empty_affine_quantized"
    return _part(load_torch(), name)(size, **options)


def set_view_bits(tensor: object, conjugate: bool, negative: bool) -> None:
    _part(load_torch(), "_C._set_conj")(tensor, conjugate)
    _part(load_torch(), "_C._set_neg")(tensor, negative)


def swap_data(tensor: object, other: object) -> None:
    """Exchange all that two tensors hold. Unlike setting `.data`, this works across layouts."""
    _part(load_torch(), "_C._swap_tensor_impl")(tensor, other)


def coo_parts(tensor: object) -> list[Any]:
    """A sparse tensor's indices and values, which the public methods give only if it is coalesced."""
    return [_part(tensor, "_indices")(), _part(tensor, "_values")()]


def mark_coalesced(tensor: object, coalesced: bool) -> Any:
    return _part(tensor, "_coalesced_")(coalesced)


def version_of(tensor: object) -> int:
    return int(_part(tensor, "_version"))


def set_version(tensor: object, version: int) -> None:
    if version_of(tensor) != version:
        setter = _part(load_torch(), "_C._autograd._unsafe_set_version_counter")
        try:
            setter((tensor,), (version,))
        except TypeError:  # Before torch 2.7 it took one tensor.
            setter(tensor, version)


def hooks_of(tensor: Any) -> tuple[object, object]:
    """A leaf's tables of backward hooks and of post-accumulate hooks. Older versions lack the second."""
    backward = _part(tensor, _HOOK_TABLES[0]) if tensor.grad_fn is None else None
    return backward, getattr(tensor, _HOOK_TABLES[1], None)


def set_hooks(tensor: object, *tables: object) -> None:
    for name, table in zip(_HOOK_TABLES, tables, strict=True):
        if table is not None and table is not _part(tensor, name):
            setattr(tensor, name, table)


def node_class(function: type) -> Any:
    """The class of the graph nodes that an `autograd.Function` makes."""
    return _part(function, "_backward_cls")


def is_spent(node: Any) -> bool:
    """Whether a graph node's saved tensors have been freed by `backward()`, or changed in place."""
    try:
        for name in _saved_names(node.__class__):
            getattr(node, name, None)
    except RuntimeError as error:
        return "through the graph a second time" in str(error) or "modified by an inplace" in str(error)
    return False


@functools.lru_cache(maxsize=2048)
def _saved_names(cls: Any) -> list[str]:
    names = [name.removeprefix("_raw") for name in dir(cls) if name.startswith("_raw_saved_")]
    is_function = hasattr(cls, "saved_tensors")
    return ["saved_tensors" if name == "_saved_tensors" and is_function else name for name in names]


def enable_step_hooks(optimizer: object) -> None:
    """Wrap `step` in the optimiser's class, as its constructor does. No step hook is called without that."""
    if "_zero_grad_profile_name" in vars(optimizer):  # A wrapper of another optimiser skips the constructor.
        _part(optimizer, "_patch_step_function")()


def set_script_attribute(module: object, name: str, value: object) -> None:
    _part(module, "_c.setattr")(name, value)


def has_stopped_workers(loader_iterator: object) -> bool:
    return vars(loader_iterator).get("_shutdown") is True


def self_test() -> None:
    with without_overrides() as torch:
        tensor, scripted = empty_tensor(torch.Tensor), torch.jit.trace(torch.nn.ReLU(), torch.ones(1))
        swap_data(tensor, torch.ones(2, dtype=torch.cfloat))
        set_view_bits(tensor, True, True)
        set_version(tensor, 7)
        set_script_attribute(scripted, "training", False)
        sparse = mark_coalesced(torch.eye(2).to_sparse(), False)
        empty_quantized([0], scale=1, zero_point=0, dtype=torch.qint8)
        empty_quantized([0], scales=torch.ones(0), zero_points=torch.ones(0), axis=0, dtype=torch.qint8)
        wrapper_tensor(type("Wrapper", (torch.Tensor,), {"__torch_dispatch__": classmethod(print)}), [2])
    leaf, other = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    leaf.register_hook(abs)
    set_hooks(other, *hooks_of(leaf))
    with torch.enable_grad():
        square = leaf * leaf
    was_spent = is_spent(square.grad_fn)
    square.backward()
    node_class(type("Function", (torch.autograd.Function,), {}))
    _part(torch.optim.Optimizer, "_patch_step_function")
    _part(torch.utils.data.DataLoader([]), LOADER_ITERATOR)
    if not (
        storage_of(tensor) is storage_of(tensor)
        and (tensor.is_conj(), tensor.is_neg(), version_of(tensor)) == (True, True, 7)
        and len(coo_parts(sparse)[1]) == 2
        and hooks_of(other)[0] is hooks_of(leaf)[0] is not None
        and (was_spent, is_spent(square.grad_fn), scripted.training) == (False, True, False)
    ):
        raise UnsupportedVersionError.of("torch", "its tensors keep their state in another way")
