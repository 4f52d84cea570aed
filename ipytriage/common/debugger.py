"""Keeps ipytriage's own processes away from the debugger, which is there for the cells."""

import contextlib
import sys
from contextlib import AbstractContextManager


def not_followed() -> AbstractContextManager[object]:
    """Hide a new Python from debugpy, which would make it wait for a client that Jupyter never starts."""
    skip = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    return skip()


def stop_tracing() -> None:
    """Remove the trace function. debugpy's replacement of `sys.settrace` would print a warning, so it goes first."""
    if tracing := sys.modules.get("pydevd_tracing"):
        tracing.restore_sys_set_trace_func()
    sys.settrace(None)
