"""The warnings that the user reads before agreeing to re-runs: of side effects, and of changed variables."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from . import landlock

_EFFECTS = "what the cell does to files and the network happens each time."
_CONFINED = (
    "your files are read-only to these runs, which write in a scratch folder. What the cell does on the network, "
    "or through other programs that are running, happens each time."
)
_CAREFUL = "So it removes only statements that provably have no effect on the rest."
_CONSTANT_TYPES = ("NoneType", "int", "float", "bool", "str", "module", "function", "type")


def warning(command: str, budget: float, allow_writes: bool = False) -> str:
    opening = (
        f"This runs the cell again many times, for up to {budget / 60:.3g} minutes. "
        "Your variables stay as they are,"
    )
    if command != "minimize":
        return f"{opening} but {_EFFECTS}"
    if allow_writes:
        return f"{opening} but {_EFFECTS} You have allowed it to write. {_CAREFUL}"
    if landlock.is_available():
        return f"{opening} and {_CONFINED}"
    return f"{opening} but {_EFFECTS} This system has no Landlock to protect your files. {_CAREFUL}"


class Drift:
    """Tells whether a cell's variables have changed since it failed. It is created just after the failure."""

    def __init__(self, shell: Any, names: Collection[str], committed: bool) -> None:
        self._shell, self._committed = shell, committed
        self._versions = _versions(shell.user_ns, names)
        self._cells_run = len(shell.history_manager.input_hist_raw)

    def unchanged(self) -> list[str]:
        now = _versions(self._shell.user_ns, self._versions)
        return [name for name, version in self._versions.items() if now[name] == version]

    def accept(self, names: Collection[str]) -> None:
        """Count these variables as unchanged, because a restart has replaced them by exact copies."""
        self._versions |= _versions(self._shell.user_ns, names)

    def warning(self) -> str | None:
        if changed := sorted(self._versions.keys() - self.unchanged()):
            return f"{_listed(changed)} changed since the cell failed, so the re-runs may differ from it."
        cells = self._shell.history_manager.input_hist_raw[self._cells_run :]
        code = "\n".join(cell for cell in cells if not cell.lstrip().startswith("%triage"))
        mutable = {name for name, version in self._versions.items() if version.is_mutable}
        if used := sorted(mutable.intersection(re.findall(r"\w+", code))):
            return (
                f"Cells that use {_listed(used)} have run since the cell failed, and may have changed them."
            )
        if self._committed:
            return "The failed cell's own changes were kept, so the re-runs start from those."
        return None


class _ValueVersion(NamedTuple):
    """What can be learnt about a value without running any of its code."""

    is_mutable: bool
    identity: int
    length: int | None


def _versions(namespace: Mapping[str, Any], names: Collection[str]) -> dict[str, _ValueVersion]:
    def version(value: Any) -> _ValueVersion:
        length = len(value) if type(value) in (list, dict, set) else None
        return _ValueVersion(type(value).__name__ not in _CONSTANT_TYPES, id(value), length)

    own = (name for name in names if name[0] != "_" and name not in ("In", "Out"))
    return {name: version(namespace.get(name)) for name in own}


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:6]) + (" and others" if len(names) > 6 else "")
