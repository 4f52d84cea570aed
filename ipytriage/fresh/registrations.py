"""The user's own magics, formatters and event hooks. The shell holds them, so no variable leads to them."""

from collections.abc import Iterator, Mapping
from typing import Any

PREFIX = "registration "
Registration = tuple[str, str, Any, Any]  # The table's kind and name, the key, and the function.


def registrations(shell: Any) -> dict[str, Registration]:
    """As extras for a parcel: one entry each, so that one that cannot travel costs only itself."""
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
