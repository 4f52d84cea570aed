"""Counts the items that go through loops and datasets, and runs one of them alone."""

from __future__ import annotations

import builtins
import itertools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...monitor import is_user_file
from ...monitor.agent import source
from ...monitor.agent.flaws import as_array, is_sound, with_parts
from ...monitor.agent.summaries import is_definition, is_library_instance, summarize
from .journal import Journal
from .steps import Steps

WRAPPER = "_ipytriage_items"  # The rewritten cell passes each loop's items through this builtin.
_MOST_MAPPED = 20_000
_MOST_PARTS = 6


def describe(values: Mapping[str, Any]) -> dict[str, str]:
    """Summarize the values, with the range of each array, since that is most often how a bad item differs."""
    described = {}
    for name, value in itertools.islice(with_parts(values, depth=1), _MOST_PARTS):
        array = as_array(value) if is_sound(value) else None
        span = f", from {array.min():.6g} to {array.max():.6g}" if array is not None else ""
        if name in values or span:
            described[name] = summarize(value, name=name) + span
    return described


class LoopProbe:
    def __init__(self, journal: Journal, chosen: Mapping[int, range]) -> None:
        """`chosen` maps a loop's number to the indices of the items that it runs. Other loops run every item."""
        self._journal, self._chosen = journal, chosen

    def __call__(self, shell: Any) -> None:
        self._journal.open()
        setattr(builtins, WRAPPER, self._items)

    def _items(self, number: int, items: Iterable[Any], is_map: bool) -> Iterator[Any]:
        chosen = self._chosen.get(number)
        if is_map and chosen is None:
            items = list(items)
            self._journal.put(f"mapped-{number}", [_first_argument(item) for item in items[:_MOST_MAPPED]])
        for index, item in enumerate(itertools.islice(items, chosen.stop if chosen else None)):
            if chosen is None or index in chosen:
                self._journal.put(f"index-{number}", index)
                if chosen:
                    self._journal.put(f"item-{number}", describe({"item": item}))
                yield item
                self._journal.put(f"index-{number}", None)  # Fetching the next item is no part of this one.


def _first_argument(item: Any) -> list[str]:
    """Summarize the item as a worker's first argument would show it under `map`, and under `starmap`."""
    return [summarize(item), *(map(summarize, item[:1]) if type(item) is tuple else ())]


class DatasetProbe(Steps):
    def __init__(self, journal: Journal, line: int | None, alone: tuple[int, int | None] | None) -> None:
        """The probe watches the `__getitem__` that has this line.

        `alone` is an index and a length. The first dataset of that length is then asked for that item instead, with
        no workers, to tell a bad item from a failure that only workers have.
        """
        super().__init__(journal)
        self._line, self._alone = line, alone
        self._values: dict[str, str] | None = None

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if self._alone and code.co_name == "__iter__":
            if is_library_instance(loader := frame.f_locals.get("self"), "torch.utils.data", "DataLoader"):
                vars(loader).update(num_workers=0, timeout=0)
            return None
        if code.co_name != "__getitem__" or code.co_argcount < 2 or not is_user_file(code.co_filename):
            return None
        if self._line not in (line for _, _, line in code.co_lines()):
            return None
        if self._values is not None:
            return self._on_line
        dataset, index = (frame.f_locals[name] for name in code.co_varnames[:2])
        length = len(dataset) if hasattr(type(dataset), "__len__") else None
        if self._alone is None:
            number = index.__index__() if hasattr(type(index), "__index__") else None
            self.journal.put(f"index-{os.getpid()}", [number, type(dataset).__name__, length])
        elif length == self._alone[1]:
            sys.call_tracing(self._try, (dataset, self._alone[0]))
            self.journal.end_run()
        return None

    def _try(self, dataset: Any, index: int) -> None:
        self._values = {}
        self.journal.put("item", self._values)
        sys.settrace(self._on_call)
        try:
            dataset[index]
        except Exception as error:
            self.journal.put("raised", type(error).__name__)
        else:
            self.journal.put("passed", True)

    def before(self, frame: types.FrameType) -> None:
        assert self._values is not None
        values = source.operands(frame).items()
        data = {k: v for k, v in values if not (is_definition(v) or callable(v) or k == "self")}
        self._values |= describe(data)
        self.journal.put("item", self._values)
