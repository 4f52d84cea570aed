"""Widgets keep their model ids, and say nothing while they are made: the front end has them already."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .base import Kind, Parts

if TYPE_CHECKING:
    from ..graph import Graph


def _manager(comm: Any) -> Any:
    if hasattr(comm, "kernel") and comm.kernel is not None and hasattr(comm.kernel, "comm_manager"):
        return comm.kernel.comm_manager
    return sys.modules["comm"].get_comm_manager()


@dataclass(frozen=True)
class Comm(Kind):
    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj.comm_id, obj.target_name

    def make(self, *recipe: Any) -> Any:
        cls, comm_id, target = recipe
        made = cls(target_name=target, comm_id=comm_id, primary=False)  # A primary one would open itself.
        # A comm finds its kernel when it first speaks, and ipywidgets sends no change until it has one.
        kernels = getattr(sys.modules.get("ipykernel.kernelbase"), "Kernel", None)
        if getattr(made, "kernel", True) is None and kernels and kernels.initialized():
            made.kernel = kernels.instance()
        return made

    def contents(self, obj: Any) -> Parts:
        return obj._closed, obj._msg_callback, obj._close_callback

    def fill(self, obj: Any, contents: Parts) -> None:
        obj._closed, obj._msg_callback, obj._close_callback = contents
        if obj._closed:
            _manager(obj).comms.pop(obj.comm_id, None)
        else:
            _manager(obj).register_comm(obj)


def registry() -> dict[str, Any]:
    """Every open widget, by model id."""
    module = sys.modules["ipywidgets.widgets.widget"]
    found: dict[str, Any] = module._instances if hasattr(module, "_instances") else module.Widget.widgets
    return found
