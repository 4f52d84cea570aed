"""Finds the line that loses references.

Counts rise and fall all the time. A loss is proven by a *shortfall*: an object's count is below the number of
references to it that can be seen. The line to blame is the one whose falls add up to the shortfall.
"""

from __future__ import annotations

import collections
import gc
import inspect
import itertools
import linecache
import sys
import threading
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...monitor.agent import source
from ...report import Cause
from .journal import Journal
from .steps import Steps, cause_at, user_frames

# From Python 3.12 these objects are immortal, so their counts need no following.
_SINGLETONS = (None, True, False, Ellipsis, NotImplemented, ()) if sys.version_info < (3, 12) else ()
_NEW_LOW = 0.8  # A singleton's references are counted each time that its count has fallen to this share.
_MOST_AUDITS = 60
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Place = tuple[str, int]


@dataclass(slots=True)
class _Named:
    """An object on the line that is running, as it was when the line began."""

    path: str
    value: Any
    count: int = 0
    shortfall: int | None = None


class ReferenceProbe(Steps):
    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self._runs: collections.Counter[Place] = collections.Counter()
        self._falls: collections.Counter[tuple[int | str, Place]] = collections.Counter()
        self._shortfalls: list[list[tuple[Place, int]]] = [[] for _ in _SINGLETONS]
        self._named: dict[int, list[_Named]] = {}  # The objects on each thread's current line.
        # Each suspect is a name and a line. Its shortfall is counted before and after the line runs.
        self._suspects: set[tuple[str, Place]] = set()
        self._fallen: set[int] = set()  # The ids of the objects whose count has fallen.
        # These hold each singleton's count after the first step, after the last step and at its last audit.
        self._first: list[int] = []
        self._last: list[int] = []
        self._audited: list[int] = []

    def before(self, frame: types.FrameType) -> None:
        place = frame.f_code.co_filename, frame.f_lineno
        self._runs[place] += 1
        runs, values = self._runs[place], source.values_of(source.paths_at(*place), frame)
        named = [_Named(path, value) for path, value in values.items() if not callable(value)]
        del values
        self._named[threading.get_ident()] = named
        for one in named:
            if (one.path, place) in self._suspects and (runs < _MOST_AUDITS or runs & (runs - 1) == 0):
                one.shortfall = _shortfall(one)
        for one in named:
            one.count = sys.getrefcount(one.value)

    def after(self, frame: types.FrameType, line: int, passed: Iterable[Any]) -> None:
        place = frame.f_code.co_filename, line
        self._follow_named(frame, place)  # This must come first, as it releases what the line has dropped.
        self._follow_singletons(frame, place, passed)

    def _follow_named(self, frame: types.FrameType, place: Place) -> None:
        for one in self._named.pop(threading.get_ident(), []):
            key, lost = (one.path, place), one.count - sys.getrefcount(one.value)
            if lost <= 0 or source.evaluate(source.paths_at(*place)[one.path], frame) is not one.value:
                continue
            self._falls[key] += 1
            if self._falls[key] == 1:
                # The line may not run again, so blame it now if no other line has lowered this count.
                if id(one.value) not in self._fallen and _shortfall(one) > 0:
                    self._conclude(frame, place, one.path, lost)
                self._fallen.add(id(one.value))
                self._suspects.add(key)
            elif one.shortfall is not None:
                missing = _shortfall(one)
                if missing <= one.shortfall:  # The line only dropped a reference that it owned.
                    self._suspects.discard(key)
                elif missing > 0:
                    self._conclude(frame, place, one.path, missing - one.shortfall)

    def _follow_singletons(self, frame: types.FrameType, place: Place, passed: Iterable[Any]) -> None:
        returned = passed if type(passed) is list else ()  # The interpreter and that list each hold it.
        counts = [sys.getrefcount(one) - 2 * any(one is other for other in returned) for one in _SINGLETONS]
        if not self._first:
            self._first, self._last, self._audited = counts, counts, list(counts)
        for index, (now, before) in enumerate(zip(counts, self._last, strict=True)):
            if now != before:
                self._falls[index, place] += before - now
            is_followed = 0 < len(self._shortfalls[index]) < _MOST_AUDITS
            if is_followed or now < self._audited[index] * _NEW_LOW:
                self._audited[index] = now
                missing = _shortfall(_Named("", _SINGLETONS[index]))
                missing += any(_SINGLETONS[index] is one for one in returned)
                if missing > 0:
                    self._shortfalls[index].append((place, missing))
                    self._blame(index, self._first[index] - now, frame)
        self._last = counts

    def _blame(self, index: int, lost: int, frame: types.FrameType) -> None:
        """One line may free what another allocates, so blame the line whose falls come to about the loss.

        A line may also do both. So the shortfall is counted after each of the next steps, which is slow but exact.
        """
        totals = {place: total for (key, place), total in self._falls.items() if key == index}
        counted = self._shortfalls[index][:_MOST_AUDITS]
        steps = collections.Counter((place, b - a) for (_, a), (place, b) in itertools.pairwise(counted))
        each = {place: loss for (place, loss), times in steps.items() if times > 2 and loss > 0}
        estimates = totals | {place: loss * self._runs[place] for place, loss in each.items()}
        place = min(estimates, key=lambda place: abs(estimates[place] - lost))
        if lost / 1.5 <= estimates[place] <= 1.5 * lost:
            loss_per_run = estimates[place] / max(self._runs[place], 1)
            self._conclude(frame, place, repr(_SINGLETONS[index]), loss_per_run)

    def _conclude(self, frame: types.FrameType, place: Place, name: str, each: float) -> None:
        amount = f"{each:.2g}" if each < 10 else f"{each:,.0f}"
        detail = f"`{name}` loses {amount} reference{'s' * (amount != '1')} each time that this line runs"
        cause = Cause("refcount", *place, linecache.getline(*place).strip(), detail=detail, found_by="re-run")
        # The frame has the line's variables only if the line is in its function.
        if place in ((frame.f_code.co_filename, line) for _, _, line in frame.f_code.co_lines()):
            cause = cause_at(frame, place[1], "refcount", detail)
        self.journal.put_cause(cause)
        self.journal.end_run()


def _shortfall(named: _Named) -> int:
    """Return how many more references to the object can be seen than its count says.

    The object is passed inside `named`, because a local variable that held it would be one more reference.
    """
    holders = gc.get_referrers(named.value)
    seen = sum(found is named.value for found in gc.get_referents(*holders))
    # The collector does not look into the frames of functions that are running.
    for frame in [frame for top in sys._current_frames().values() for frame in user_frames(top)]:
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDING and frame not in holders:
            names = set(code.co_varnames) - set(code.co_cellvars)
            seen += sum(frame.f_locals.get(name, named) is named.value for name in names)
    return int(seen) - (sys.getrefcount(named.value) - 1)
