"""One table of a process's settings."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

Values = dict[Any, Any]
Switches = dict[str, tuple[Any, Any]]  # A getter and a setter for each name.


@dataclass(frozen=True)
class Setting:
    name: str
    module: str  # The table exists once this module is imported.
    read: Callable[[Collection[str]], Values]  # It is given the words in the cell's code.
    write: Callable[[Any, Any], object]  # It is given a key, and its value or None.
    early: bool = False  # Its values are plain, and are set before anything is imported.
    outward: bool = True  # A fresh child must be sent it, since it does not inherit it.
    holds_objects: bool = False
    # If cues are given, the table is read only for code that has a word which starts with one of them.
    cues: tuple[str, ...] = ()

    def may_change(self, words: Collection[str]) -> bool:
        return not self.cues or any(word.startswith(self.cues) for word in words)


def switches(name: str, module: str, pairs: Callable[[], Switches]) -> Setting:
    """Make a table from getters and setters. A setter is called only for a change, since some have side effects."""

    def write(key: str, value: Any) -> None:
        getter, setter = pairs()[key]
        if getter() != value:
            setter(value)

    return Setting(name, module, lambda _: {key: getter() for key, (getter, _) in pairs().items()}, write)


def attribute(owner: object, name: str) -> tuple[Any, Any]:
    return (lambda: getattr(owner, name)), (lambda value: setattr(owner, name, value))
