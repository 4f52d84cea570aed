"""Widgets keep their model ids, and send nothing while they are made, since the front end has them already."""

import sys
from typing import Any

from .base import Handler, Parts, WalkContext


def _manager(comm: object) -> Any:
    if hasattr(comm, "kernel") and comm.kernel is not None and hasattr(comm.kernel, "comm_manager"):
        return comm.kernel.comm_manager
    return sys.modules["comm"].get_comm_manager()


class Comm(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj.comm_id, obj.target_name

    def make(self, *recipe: Any) -> object:
        cls, comm_id, target = recipe
        made = cls(target_name=target, comm_id=comm_id, primary=False)  # A primary comm would open itself.
        # A comm finds its kernel when it first sends, but ipywidgets sends no change until the comm has a kernel.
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
