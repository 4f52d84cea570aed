"""The private parts of torch through which a report looks at modules, sparse tensors and autograd graphs.

Nothing here runs the user's code. A report is still worth having without these details, so its callers log an
UnsupportedVersionError and go on.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..common.logs import suppress
from .checks import UnsupportedVersionError, private

# A module keeps its parameters, buffers and submodules in these dicts, and `Module.__getattr__` looks there.
SUBMODULE_TABLE = "_modules"
MODULE_TABLES = ("_parameters", "_buffers", SUBMODULE_TABLE)


def coo_indices(tensor: Any) -> Any:
    """The public `indices()` refuses a tensor that is not coalesced, and coalescing a bad one may crash."""
    return private("torch", tensor, "_indices")()


def saved_tensors(node: Any) -> Iterator[Any]:
    """Yield what an autograd node keeps for the backward pass, without unpacking anything that has a hook.

    Unpacking runs the hook, and an activation checkpoint's hook runs the whole forward pass again.
    """
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # The backward pass has freed it.
                saved = getattr(node, name)
                for one in saved if isinstance(saved, tuple) else [saved]:
                    if hasattr(one, "data"):
                        yield one.data
                    elif not getattr(one, "unpack_hook", None):
                        yield private("torch", node, name.removeprefix("_raw"))


def self_test() -> None:
    import torch

    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    tables = [vars(module[0]).get(name, {}) for name in MODULE_TABLES]
    if not {"weight", "running_mean"} <= set().union(*tables) or "0" not in vars(module).get(
        SUBMODULE_TABLE, {}
    ):
        raise UnsupportedVersionError.of("torch", f"a module does not keep its attributes in {MODULE_TABLES}")
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=False)
    if coo_indices(sparse).tolist() != [[1, 1]]:
        raise UnsupportedVersionError.of("torch", "`Tensor._indices` does not give a sparse tensor's indices")
    with torch.enable_grad():
        source = torch.ones(3, requires_grad=True)
        node = source.sin().grad_fn
    if [saved.data_ptr() for saved in saved_tensors(node)] != [source.data_ptr()]:
        raise UnsupportedVersionError.of("torch", "an autograd node does not show its saved tensors")
