"""The notebook as this package sees it."""

import builtins
import contextlib
import gc
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .handlers.base import UNSET

# The globals that `torch.compile` adds for its own code.
_COMPILED = re.compile(r"__import_\w+|__\w+_\d+(_[0-9a-f_]+)?|\w*_\d{9,}_c\d.*")


class StateError(Exception):
    """The cell's state cannot be moved. The message says why, and what to do."""


@dataclass(frozen=True)
class Scope:
    module: ModuleType
    namespace: dict[str, Any]
    # Objects that each side has its own copy of. They travel by name, and are never walked or patched.
    anchors: Mapping[str, object]
    # Variables that are never sent or patched.
    ignored: frozenset[str]
    history: Sequence[str] = ()  # The earlier cells, as Python.

    def fixed_objects(self) -> list[object]:
        """What both sides have before anything is sent, in the order in which both number it."""
        interpreter = [UNSET, NotImplemented, vars(builtins), sys.modules, sys.path, sys.meta_path]
        streams = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
        named = [self.anchors[name] for name in sorted(self.anchors)]
        return [self.module, self.namespace, vars(self.module), *interpreter, *streams, *named]

    def variables(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in without_compiled(self.namespace.copy()).items()
            if isinstance(name, str) and name not in self.ignored
        }


def without_compiled(members: dict[str, Any]) -> dict[str, Any]:
    """Each process compiles for itself and numbers these names alike, and torch refuses one that exists."""
    if "torch._dynamo" not in sys.modules:
        return members
    return {name: value for name, value in members.items() if not _COMPILED.fullmatch(str(name))}


def age_objects() -> None:
    """In a child: make every object old, so that the next small collection does not visit all its records."""
    gc.freeze()
    gc.unfreeze()


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Each collection would visit all that has been made so far, and none of it is garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
