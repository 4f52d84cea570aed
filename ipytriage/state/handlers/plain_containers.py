"""Plain lists and dicts, with quick ways for a dataset's: a long list, and many dicts of numbers and strings."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, compress
from operator import not_
from typing import TYPE_CHECKING, Any

from ..tokens import Bulk
from .base import PLAIN, Column, Division, Kind, Parts
from .containers import Dict, List

if TYPE_CHECKING:
    from ..graph import Graph

MANY = 200
LONG = 2000


@dataclass(frozen=True)
class PlainList(List):
    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        if max(map(len, objects)) < LONG:
            return [(self, objects)]
        long, short = ([one for one in objects if (len(one) >= LONG) == side] for side in (True, False))
        return [(kind, members) for kind, members in ((LongList(), long), (self, short)) if members]


@dataclass(frozen=True)
class LongList(List):
    """Long lists get a batch of their own, since one that holds only atoms is packed much more quickly."""


@dataclass(frozen=True)
class PlainDict(Dict):
    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        if len(objects) < MANY:
            return [(self, objects)]
        # The collector leaves alone a dict that holds no container.
        tracked = list(map(gc.is_tracked, objects))
        flat = list(compress(objects, map(not_, tracked))) if any(tracked) else objects
        if len(flat) < MANY or not _hold_plain_values(flat):
            return [(self, objects)]
        return [
            (Records(), flat),
            *([(self, list(compress(objects, tracked)))] if flat is not objects else []),
        ]


@dataclass(frozen=True)
class Records(Dict):
    """They travel ready made, so the sender does not record their contents."""

    def take_apart(self, objects: list[Any], graph: "Graph") -> tuple[Column, Column]:
        return Column([Bulk(objects)], [1] + [0] * (len(objects) - 1)), Column([], [0] * len(objects))

    def make_all(self, recipes: Parts, count: int) -> Iterable[Any]:
        return chain.from_iterable(recipes)

    def fill_all(self, objects: list[Any], column: Column) -> None:
        pass

    def once_changed(self) -> Kind:
        return PlainDict()


def _hold_plain_values(dicts: list[Any]) -> bool:
    parts = chain(chain.from_iterable(dicts), chain.from_iterable(map(dict.values, dicts)))
    return PLAIN.issuperset(map(type, parts))  # One call into C, so no other thread can resize a dict.
