"""Widgets keep their model ids, and send nothing while they are made, since the front end has them already."""

import sys
from typing import Any

from ...compat import comms
from .base import Handler, Parts, WalkContext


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
        return comms.state_of(obj)

    def fill(self, obj: Any, contents: Parts) -> None:
        comms.set_state(obj, tuple(contents))
