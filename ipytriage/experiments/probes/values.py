"""Follows one kind of flaw from the line that makes it to the line that failed."""

from __future__ import annotations

import ast
import ctypes
import linecache
import threading
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from ...common.logs import suppress
from ...monitor.agent import source
from ...monitor.agent.buffers import buffer_of
from ...monitor.agent.flaws import has_flaw, with_parts
from ...monitor.agent.summaries import is_library_instance
from ...report import Cause, CauseKind, FlawKind, Frame
from .journal import Journal
from .steps import Steps, cause_at, turn_of

_MOST_WATCHED = 400
_MOST_REREAD = 2**23  # After each step, this many bytes of the watched arrays are searched for NaN.
_MOST_ORIGINS = 2000
_LOWEST_POINTER = 2**40
_POINTER_CLASS = type(ctypes.POINTER(ctypes.c_char))  # Every pointer type of ctypes has this metaclass.
_VERBS = {"stale": "freed, resized or closed its memory", "nan": "first made it"}


class ValueProbe(Steps):
    def __init__(
        self, journal: Journal, flaw: FlawKind, kind: CauseKind, target: Frame, names: Collection[str]
    ) -> None:
        """The run ends when a value with the flaw reaches `target`. The cell can reach the variables in `names`."""
        super().__init__(journal)
        self._flaw, self._kind, self._target, self._names = flaw, kind, target, names
        # Each flawed value is held beside its cause, so that no other object can get its id.
        self._origins: dict[int, tuple[Any, Cause]] = {}
        self._watched: dict[
            int, Any
        ] = {}  # A line can spoil a value that it does not name, so these are checked.
        self._asked: set[tuple[int, int]] = set()
        self._inherited: dict[
            int, Cause | None
        ] = {}  # The cause of the flaw that each thread's line has read.

    def start(self, namespace: dict[str, Any]) -> None:
        for path, value in with_parts({name: namespace[name] for name in self._names if name in namespace}):
            self._judge(value, path)

    def before(self, frame: types.FrameType) -> None:
        origins = (self._judge(value, path) for path, value in with_parts(source.operands(frame)))
        origin = self._inherited[threading.get_ident()] = next(iter(list(filter(None, origins))), None)
        here = frame.f_lineno, linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if origin and here == (self._target.line, self._target.source):
            self.journal.put_cause(origin)
            self.journal.end_run()

    def after(self, frame: types.FrameType, line: int, passed: Iterable[Any]) -> None:
        file, inherited = frame.f_code.co_filename, self._inherited.get(threading.get_ident())
        on_line = source.values_of(source.paths_at(file, line), frame)
        named = [value for _, value in with_parts(on_line, depth=1)]
        given = [value for _, value in with_parts(dict(enumerate(passed)), depth=1)]  # type: ignore[arg-type]
        new = [value for value in (*named, *given, *self._watched_values()) if self._is_new(value)]
        for value in new:
            # A weight is spoilt by its gradient, which no line names.
            grad = value.grad if is_library_instance(value, "torch.nn", "Parameter") else None
            origin = inherited if self._flaw != "stale" or _key(value) not in self._watched else None
            origin = origin or self._origins.get(id(grad), (None, None))[1] or self._made_at(frame, line)
            self._remember(value, origin)
        known = (self._origins.get(_key(value), (None, None))[1] for value in given)
        self._inherited[threading.get_ident()] = next(filter(None, known), inherited)

    def _made_at(self, frame: types.FrameType, line: int) -> Cause:
        statement = source.statement_at(frame.f_code.co_filename, line)
        # A `for` only takes the value out of the data.
        if isinstance(statement, ast.For) and self._flaw != "stale":
            return Cause("value", detail=f"It came with the items of `{ast.unparse(statement.iter)}`")
        verb = _VERBS.get(self._flaw, "made it so")
        return cause_at(frame, line, self._kind, f"This line {verb}{turn_of(frame)}")

    def _judge(self, value: Any, path: str) -> Cause | None:
        """Return the cause of the value's flaw, if it has one. If no line made the flaw, the cause has no line."""
        if self._is_new(value):
            detail = f"It comes from `{path}`, which was so before any line of this cell touched it"
            self._remember(value, Cause("value", detail=detail))
        return self._origins.get(_key(value), (None, None))[1]

    def _is_new(self, value: Any) -> bool:
        """Whether the value has the flaw and did not before. A sound value is watched from now on."""
        key = _key(value)
        is_pointer = type(value) is int and value > _LOWEST_POINTER
        if has_flaw(value, self._flaw, value if is_pointer else self._new_address(value)):
            return key not in self._origins
        if self._flaw != "read-only":
            self._origins.pop(key, None)
        if len(self._watched) < _MOST_WATCHED and key not in self._watched and self._flaw in _VERBS:
            with suppress(TypeError, RuntimeError):
                if (
                    is_pointer
                    or isinstance(value, ctypes.c_void_p)
                    or isinstance(type(value), _POINTER_CLASS)
                ):
                    self._watched[key] = lambda: value
                # numpy refuses to resize an array that is weakly referenced, and only its views can go stale.
                elif buffer_of(value) and getattr(value, "base", True) is not None:
                    self._watched[key] = weakref.ref(value, lambda _: self._watched.pop(key, None))
        return False

    def _new_address(self, value: Any) -> int | None:
        """It is slow to find out whether memory is writable, so return each value's address only once."""
        buffer = buffer_of(value) if self._flaw == "read-only" else None
        if buffer is None or (place := (id(value), buffer.reach.start)) in self._asked:
            return None
        self._asked.add(place)
        return buffer.reach.start

    def _watched_values(self) -> Iterable[Any]:
        room = _MOST_REREAD
        for value in [reference() for reference in list(self._watched.values())]:
            room -= getattr(value, "nbytes", 0) if self._flaw == "nan" else 0
            if value is not None and room >= 0:
                is_weight = self._flaw == "nan" and is_library_instance(value, "torch.nn", "Parameter")
                yield from (value.grad, value) if is_weight else (value,)

    def _remember(self, value: Any, origin: Cause) -> None:
        if len(self._origins) >= _MOST_ORIGINS:
            del self._origins[next(iter(self._origins))]
        self._origins[_key(value)] = value, origin


def _key(value: Any) -> int:
    return value if type(value) is int else id(value)
