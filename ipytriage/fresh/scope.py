"""Tells `state` what to copy to another process: the notebook's variables, and what the user has registered."""

import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..report import Notice
from ..state import Scope

SHELL_NAMES = frozenset({"exit", "quit", "get_ipython", "open"})
PREFIX = "registration "
Registration = tuple[str, str, Any, Any]  # The table's kind and name, the key, and the function.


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


def cache_sources(texts: Mapping[str, str]) -> None:
    """Make code that another process has compiled known to linecache, by its file names."""
    for file, text in texts.items():
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)


def as_notices(notices: Iterable[Any]) -> tuple[Notice, ...]:
    """Convert the notices that `state` gives to those of a report."""
    return tuple(Notice(notice.code, tuple(notice.names), notice.text) for notice in notices)


def registrations(shell: Any) -> dict[str, Registration]:
    """Return the user's own magics, formatters and event hooks, which the shell holds and no variable leads to.

    Each is an extra of its own, so that one which cannot be copied does not lose the rest.
    """
    return {f"{PREFIX}{entry[:3]!r} {id(entry[3])}": entry for entry in _entries(shell)}


def register(shell: Any, extras: Mapping[str, Any]) -> None:
    for name, entry in extras.items():
        if not name.startswith(PREFIX):
            continue
        kind, table, key, function = entry
        if kind == "magic":
            shell.magics_manager.magics[table][key] = function
        elif kind == "printer":
            shell.display_formatter.formatters[table].for_type(key, function)
        elif function not in shell.events.callbacks[table]:
            shell.events.register(table, function)


def _entries(shell: Any) -> Iterator[Registration]:
    for table, magics in shell.magics_manager.magics.items():
        yield from (("magic", table, name, magic) for name, magic in magics.items() if _is_users(magic))
    for mime, formatter in shell.display_formatter.formatters.items():
        printers = formatter.type_printers.items()
        yield from (("printer", mime, kind, printer) for kind, printer in printers if _is_users(printer))
    for event, hooks in shell.events.callbacks.items():
        yield from (("hook", event, None, hook) for hook in hooks if _is_users(hook))


def _is_users(function: object) -> bool:
    return getattr(function, "__module__", None) == "__main__"
