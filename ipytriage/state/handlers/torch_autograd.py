"""An autograd graph cannot travel. A tensor that had one gets a node that refuses to go backward."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from .instances import per_class
from .torch_storages import load_torch

_MOST_NODES = 2000  # Looked at, to tell whether a graph has been used.
_SPENT = "Trying to backward through the graph a second time"


@functools.cache
def _cut_function(name: str) -> Any:
    def forward(context: Any, tensor: Any, anchor: Any) -> Any:
        context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "backward() reached a tensor whose graph did not travel between the notebook and an isolated "
            "cell. Run the forward pass and backward() in the same cell."
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (load_torch().autograd.Function,), methods)
    function._backward_cls.__name__ = name  # What the tensor's repr shows.
    function._backward_cls.left_behind = True
    return function


def cut(tensor: Any, name: str) -> None:
    """Make a tensor, in place, the result of a node with this name."""
    torch = load_torch()
    with torch.inference_mode(False), torch.enable_grad():
        _cut_function(name).apply(tensor, torch.zeros((), device="cpu", requires_grad=True))


def is_live(tensor: Any) -> bool:
    """Whether backward() would have worked."""
    for count, node in enumerate(_nodes([tensor.grad_fn])):
        if getattr(node, "left_behind", False) or _is_spent(node):
            return False
        if count > _MOST_NODES:
            break
    return True


def leaves(tensors: Iterable[Any]) -> list[Any]:
    """What backward() would give gradients to."""
    nodes = _nodes([tensor.grad_fn for tensor in tensors])
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def _nodes(roots: list[Any]) -> Iterator[Any]:
    seen, pending = set(), [root for root in roots if root is not None]
    for node in pending:
        if node not in seen and not getattr(node, "left_behind", False):
            pending += [following for following, _ in node.next_functions if following is not None]
        if node not in seen:
            seen.add(node)
            yield node


@per_class
def _saved_names(kind: type) -> list[str]:
    raw = [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
    return [
        "saved_tensors" if name == "_saved_tensors" and hasattr(kind, "saved_tensors") else name
        for name in raw
    ]


def _is_spent(node: Any) -> bool:
    try:
        for name in _saved_names(type(node)):
            getattr(node, name, None)
    except RuntimeError as error:
        return _SPENT in str(error) or "modified by an inplace" in str(error)
    return False
