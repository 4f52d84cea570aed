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

# The globals that `torch.compile` adds for its own code.
_COMPILED = re.compile(r"__import_\w+|__\w+_\d+(_[0-9a-f_]+)?|\w*_\d{9,}_c\d.*")


class _Unset:
    """The value of an empty slot or cell, or of a name that has been deleted."""


UNSET = _Unset()


class StateError(Exception):
    """The cell's state cannot be moved. The message says why, and what to do."""


@dataclass(frozen=True)
class Scope:
    module: ModuleType
    namespace: dict[str, Any]
    # Each process has its own copy of these objects. They travel by name, and are never walked or patched.
    anchors: Mapping[str, object]
    # Variables that are never sent or patched.
    ignored: frozenset[str]
    history: Sequence[str] = ()  # The earlier cells, as Python.

    def fixed_objects(self) -> list[object]:
        """The objects that both processes have before anything is sent, in the order in which both number them."""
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
    """Leave out the globals that `torch.compile` added.

    Each process numbers these names alike, and torch refuses a name that exists already.
    """
    if "torch._dynamo" not in sys.modules:
        return members
    return {name: value for name, value in members.items() if not _COMPILED.fullmatch(str(name))}


def age_objects() -> None:
    """Move every object to the oldest generation, so that a child's next young collection is quick."""
    gc.freeze()
    gc.unfreeze()


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan all the new records again and again and free none."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
