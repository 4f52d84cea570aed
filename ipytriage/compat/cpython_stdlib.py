"""The private parts of the standard library that ipytriage uses inside a watched process."""

from __future__ import annotations

import ctypes
import runpy
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..common.logs import log
from .checks import UnsupportedVersionError, private

# These are the base classes of all that `ctypes.POINTER` and `ctypes.CFUNCTYPE` make, `_Pointer` and `_CFuncPtr`.
# They are found through their subclasses, so their names do not matter.
POINTER_BASE: Any = ctypes.POINTER(ctypes.c_char).__mro__[1]
FUNCTION_POINTER_BASE: Any = ctypes.CFUNCTYPE(None).__mro__[1]


def thread_names() -> dict[int | None, str]:
    """The threads' names by ident. `threading.enumerate` would take a lock that a stopped thread may hold."""
    if (active := getattr(threading, "_active", None)) is None:
        log("threading has no _active, so threads keep the names that the system gives them")
    return {thread.ident: thread.name for thread in list((active or {}).values())}


def lock_owner(lock: object) -> int | None:
    """The ident of the thread that holds an RLock, which only its repr gives. Other locks have no owner."""
    _, found, rest = repr(lock).partition(" owner=")
    return int(rest.split()[0]) if found else None


def keep_forever(value: object) -> None:
    """Leak a reference, so that the object outlasts even the interpreter's shutdown."""
    private("Python", ctypes.pythonapi, "Py_IncRef")(ctypes.py_object(value))


def module_runner() -> Callable[..., object]:
    """The function that `python -m` itself calls. The public `runpy.run_module` would replace `__main__`."""
    runner: Callable[..., object] = private("Python", runpy, "_run_module_as_main")
    return runner


def self_test() -> None:
    kept, lock = object(), threading.RLock()
    references = sys.getrefcount(kept)
    keep_forever(kept)
    with lock:
        owner = lock_owner(lock)
    results = {
        "ctypes' pointers have no common base": isinstance(ctypes.pointer(ctypes.c_int()), POINTER_BASE),
        "ctypes' callbacks have no common base": issubclass(ctypes.PYFUNCTYPE(None), FUNCTION_POINTER_BASE),
        "`threading._active` lacks a thread": threading.current_thread().name in thread_names().values(),
        "an RLock's repr does not give its owner": owner == threading.get_ident(),
        "`Py_IncRef` adds no reference": sys.getrefcount(kept) == references + 1,
        "`runpy._run_module_as_main` takes no `alter_argv`": "alter_argv"
        in module_runner().__code__.co_varnames,
    }
    for problem, is_fine in results.items():
        if not is_fine:
            raise UnsupportedVersionError.of("Python", problem)
