"""Probes that turn on numba's debugging modes, even in a process that has compiled its functions already."""

from __future__ import annotations

import os
import sys
from typing import Any

from ...monitor.agent.summaries import is_library_instance


def check_bounds(shell: Any) -> None:
    _set("BOUNDSCHECK")
    for function in _jitted(shell.user_ns).values():
        function.recompile()


def interpret(shell: Any) -> None:
    """numba's error has no line. As plain Python the function is slow, but its traceback has one."""
    _set("DISABLE_JIT")
    if data := sys.modules.get("torch.utils.data"):  # A worker's traceback would arrive only as text.
        iterate = data.DataLoader.__iter__

        def without_workers(loader: Any) -> Any:
            vars(loader).update(num_workers=0, timeout=0)
            return iterate(loader)

        data.DataLoader.__iter__ = without_workers
    shell.user_ns.update({name: function.py_func for name, function in _jitted(shell.user_ns).items()})


def _set(switch: str) -> None:
    os.environ[f"NUMBA_{switch}"] = "1"
    if numba := sys.modules.get("numba"):
        setattr(numba.config, switch, 1)


def _jitted(namespace: dict[str, Any]) -> dict[str, Any]:
    jitted = ("numba.core.registry", "CPUDispatcher")
    return {name: value for name, value in namespace.items() if is_library_instance(value, *jitted)}
