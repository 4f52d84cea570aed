"""Keeps ipytriage's own processes away from the debugger, which is there for the cells."""

import contextlib
import sys
from contextlib import AbstractContextManager


def not_followed() -> AbstractContextManager[object]:
    """debugpy would make a Python that is started here wait for a client, and Jupyter never sends one."""
    skip = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    return skip()


def stop_tracing() -> None:
    """debugpy replaces `sys.settrace` with one that prints a warning."""
    if tracing := sys.modules.get("pydevd_tracing"):
        tracing.restore_sys_set_trace_func()
    sys.settrace(None)
