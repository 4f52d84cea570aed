"""The notebook's variables, as `state` needs them described."""

import sys
from typing import Any

from ..state import Scope

SHELL_NAMES = frozenset({"exit", "quit", "get_ipython", "open"})


def scope_of(shell: Any) -> Scope:
    anchors = {"shell": shell, "stdout": sys.stdout, "stderr": sys.stderr}
    anchors |= {"raw stdout": sys.__stdout__, "raw stderr": sys.__stderr__, "stdin": sys.stdin}
    if kernel := getattr(shell, "kernel", None):
        anchors["kernel"] = kernel
    hidden = shell.user_ns_hidden
    # The user may have a variable of their own by one of these names.
    ignored = {name for name in SHELL_NAMES if name in hidden and hidden[name] is shell.user_ns.get(name)}
    history = shell.history_manager.input_hist_parsed
    return Scope(shell.user_module, shell.user_ns, anchors, frozenset(ignored), history)
