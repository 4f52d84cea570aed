"""Functions wrapped by `functools.lru_cache` or `functools.cache`, with what they have cached.

A cache offers no way to read or write its entries. They are read through the garbage collector, and
written by calling the cache while the function under it is told what to answer.
"""

import ctypes
import functools
import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .base import Kind, Parts, Varied
from .named import Named

if TYPE_CHECKING:
    from ..graph import Graph

LRU_CACHE = type(functools.cache(print))


def _keyword_mark() -> object:
    """The marker between the positional and the keyword arguments in a cache's key."""
    probe: Any = functools.cache(dict)
    probe(keyword=0)
    return next(iter(_entries(probe)))[0]


def _entries(cache: Any) -> dict[Any, Any]:
    """What a cache holds, from the least to the most recently used."""
    referents = gc.get_referents(cache)[1:]
    if cache.cache_info().maxsize is None:
        return next(each for each in referents if type(each) is dict and each is not vars(cache))
    # A bounded cache reports the key, the result and the link's type for each of its entries.
    size = cache.cache_info().currsize * 3
    return dict(zip(referents[0:size:3], referents[1:size:3], strict=True))


KEYWORD_MARK = _keyword_mark()


def _call_of(key: Any, typed: bool) -> tuple[Any, ...]:
    """The number of positional arguments, those arguments, and then each keyword and its value."""
    if type(key) is not tuple:
        return 1, key
    mark = next((index for index, part in enumerate(key) if part is KEYWORD_MARK), None)
    if mark is None:
        count = len(key) // 2 if typed else len(key)
        return (count, *key[:count])
    end = mark + 1 + (len(key) - 2 * mark - 1) // 3 * 2 if typed else len(key)
    return (mark, *key[:mark], *key[mark + 1 : end])


def _fields(cache: Any) -> "ctypes.Array[ctypes.c_ssize_t]":
    words = LRU_CACHE.__basicsize__ // ctypes.sizeof(ctypes.c_ssize_t)
    return (ctypes.c_ssize_t * words).from_address(id(cache))


@functools.cache
def _field_indexes() -> tuple[int, int, int]:
    """Where a cache keeps its function, hits and misses, found by looking at one whose values are known."""
    probe = functools.cache(abs)
    for number in [*range(101), *[0] * 203]:
        probe(number)
    words = list(_fields(probe))
    return words.index(id(abs)), words.index(203), words.index(101)


@dataclass(frozen=True)
class Cached(Varied):
    def choose(self, obj: Any, graph: "Graph") -> Kind:
        return Named() if graph.origins.address(obj) else self

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        parameters = obj.cache_parameters()
        return obj.__wrapped__, parameters["maxsize"], parameters["typed"]

    def make(self, *recipe: Any) -> Any:
        function, maxsize, typed = recipe
        return functools.lru_cache(maxsize, typed)(function)

    def contents(self, obj: Any) -> Parts:
        info, typed = obj.cache_info(), obj.cache_parameters()["typed"]
        entries = [part for key, result in _entries(obj).items() for part in (_call_of(key, typed), result)]
        return [vars(obj), info.hits, info.misses, *entries]

    def hashes(self, contents: Parts) -> bool:
        return len(contents) > 3

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.__dict__, hit_count, miss_count, *entries = contents
        function, hits, misses = _field_indexes()
        fields = _fields(obj)
        obj.cache_clear()
        real, answers = fields[function], iter(entries[1::2])

        def answer(*args: Any, **keywords: Any) -> Any:
            return next(answers)

        # The cache borrows `answer` for these calls, and keeps its reference to the real function.
        fields[function] = id(answer)
        try:
            for count, *arguments in entries[::2]:
                obj(*arguments[:count], **dict(_keywords(arguments[count:])))
        finally:
            fields[function] = real
        fields[hits], fields[misses] = hit_count, miss_count


def _keywords(flat: list[Any]) -> Iterable[tuple[str, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)
