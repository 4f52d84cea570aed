"""Whether a re-run would start from the variables that the cell started from."""

import re
from collections.abc import Collection, Mapping
from typing import Any


class Drift:
    """Made just after a cell has failed."""

    def __init__(self, shell: Any, names: Collection[str], committed: bool) -> None:
        self._shell, self._committed = shell, committed
        self._marks = _marks(shell.user_ns, names)
        self._cells_run = len(shell.history_manager.input_hist_raw)

    def unchanged(self) -> list[str]:
        return [
            name
            for name, mark in _marks(self._shell.user_ns, self._marks).items()
            if self._marks[name] == mark
        ]

    def accept(self, names: Collection[str]) -> None:
        """These variables have been replaced by exact copies."""
        self._marks |= _marks(self._shell.user_ns, names)

    def warning(self) -> str | None:
        now = _marks(self._shell.user_ns, self._marks)
        if changed := sorted(name for name, mark in self._marks.items() if now[name] != mark):
            return f"{_listed(changed)} changed since the cell failed, so the re-runs may differ from it."
        cells = self._shell.history_manager.input_hist_raw[self._cells_run :]
        words = set(
            re.findall(r"\w+", "\n".join(cell for cell in cells if not cell.lstrip().startswith("%triage")))
        )
        if used := sorted(name for name in words & self._marks.keys() if self._marks[name][0]):
            return (
                f"Cells that use {_listed(used)} have run since the cell failed, and may have changed them."
            )
        return (
            "The failed cell's own changes were kept, so the re-runs start from those."
            if self._committed
            else None
        )


def _marks(namespace: Mapping[str, Any], names: Collection[str]) -> dict[str, tuple[bool, int, int | None]]:
    """Whether each value could change in place, its identity, and its length. None of its code is run."""

    def mark(value: Any) -> tuple[bool, int, int | None]:
        fixed = value is None or type(value).__name__ in (
            "int",
            "float",
            "bool",
            "str",
            "module",
            "function",
            "type",
        )
        return not fixed, id(value), len(value) if type(value) in (list, dict, set) else None

    return {name: mark(namespace.get(name)) for name in names if name[0] != "_" and name not in ("In", "Out")}


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:6]) + (" and others" if len(names) > 6 else "")
