"""The private parts of CPython's objects: buffers, instance dicts, abstract classes and `lru_cache`."""

import abc
import ctypes
import functools
import gc
import io
from collections.abc import Sequence
from typing import Any

from .checks import UnsupportedVersionError, private
from .cpython_layout import c_api

LRU_CACHE = type(functools.cache(print))
POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
TYPE_OFFSET = object.__basicsize__ - POINTER_SIZE  # `ob_type` is the last field of every object's header.
# The interpreter keeps these class attributes for itself, or fills them in as a side effect of being asked.
CLASS_BOOKKEEPING = frozenset({"_abc_impl", "__slotnames__", "__annotations_cache__", "__slots__"})
_PYBUF_WRITE = 0x200


class _PyBuffer(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("rest", ctypes.c_void_p * 15))


# These four belong to the stable ABI.
_from_memory = c_api(
    "PyMemoryView_FromMemory", *[ctypes.c_ssize_t] * 2, ctypes.c_int, result=ctypes.py_object
)
_get_buffer = c_api(
    "PyObject_GetBuffer", ctypes.py_object, ctypes.c_void_p, ctypes.c_int, result=ctypes.c_int
)
_release_buffer = c_api("PyBuffer_Release", ctypes.c_void_p, result=None)
_set_dict = c_api(
    "PyObject_GenericSetDict", ctypes.py_object, ctypes.py_object, ctypes.c_void_p, result=ctypes.c_int
)


def view(address: int, size: int) -> memoryview:
    return _from_memory(address, size, _PYBUF_WRITE) if size else memoryview(bytearray())


def address_of(buffer: object) -> int:
    found = _PyBuffer()
    _get_buffer(buffer, ctypes.byref(found), 0)
    address: int = found.address or 0
    _release_buffer(ctypes.byref(found))
    return address


def force_dictionary(obj: object, dictionary: dict[str, Any]) -> None:
    """Replace the `__dict__` of an object whose type lets Python code only read it."""
    _set_dict(ctypes.py_object(obj), dictionary, None)


def virtual_subclasses(cls: type) -> tuple[type, ...]:
    """The classes that were given to an abstract class's `register`."""
    if not isinstance(cls, abc.ABCMeta):
        return ()
    references = private("Python", abc, "_get_dump")(cls)[0]
    return tuple(sorted(filter(None, (reference() for reference in references)), key=id))


def initialise_abstract_class(cls: type) -> None:
    """Do for a class what `ABCMeta.__new__` would have done."""
    private("Python", abc, "_abc_init")(cls)


def cached_calls(cache: Any) -> list[Any]:
    """Each call that an `lru_cache` holds, followed by its result, from the least recently used on.

    A call is the number of positional arguments, those arguments, and then each keyword and its value.
    """
    typed, mark = cache.cache_parameters()["typed"], _keyword_mark()
    return [part for key, result in _entries(cache).items() for part in (_call_of(key, typed, mark), result)]


def refill_cache(cache: Any, calls: Sequence[Any]) -> None:
    """Give a cache the entries that `cached_calls` read, without running its function.

    A cache has no way to write an entry, so each call is made again while a stub replaces the function.
    """
    words, index, results = _words_of(cache), _function_index(), iter(calls[1::2])

    def stub(*_: object, **__: object) -> object:
        return next(results)

    cache.cache_clear()
    # The cache borrows the stub for these calls, and keeps its reference to the real function.
    real, words[index] = words[index], id(stub)
    try:
        for count, *arguments in calls[::2]:
            cache(
                *arguments[:count], **dict(zip(arguments[count::2], arguments[count + 1 :: 2], strict=True))
            )
    finally:
        words[index] = real


def _entries(cache: Any) -> dict[Any, Any]:
    """A cache has no way to read its entries either, but it reports them to the garbage collector."""
    referents = gc.get_referents(cache)[1:]
    if cache.cache_info().maxsize is None:
        return next((each for each in referents if type(each) is dict and each is not vars(cache)), {})
    # A bounded cache reports the key, the result and the link's type for each of its entries.
    size = cache.cache_info().currsize * 3
    return dict(zip(referents[0:size:3], referents[1:size:3], strict=False))


@functools.cache
def _keyword_mark() -> object:
    """The marker between the positional and the keyword arguments in a key. This also checks `_entries`."""
    for maxsize in (2, None):
        probe: Any = functools.lru_cache(maxsize)(dict)
        results = [probe(first=1), probe(second=2)]
        entries = _entries(probe)
        if list(entries.values()) != results or [key[1:] for key in entries] != [("first", 1), ("second", 2)]:
            raise UnsupportedVersionError.of("Python", "its `lru_cache` keeps its entries in another way")
    return next(iter(entries))[0]


def _call_of(key: Any, typed: bool, keyword_mark: object) -> tuple[Any, ...]:
    if type(key) is not tuple:
        return 1, key
    mark = next((index for index, part in enumerate(key) if part is keyword_mark), None)
    if mark is None:
        count = len(key) // 2 if typed else len(key)
        return (count, *key[:count])
    end = mark + 1 + (len(key) - 2 * mark - 1) // 3 * 2 if typed else len(key)
    return (mark, *key[:mark], *key[mark + 1 : end])


def _words_of(cache: object) -> "ctypes.Array[ctypes.c_size_t]":
    return (ctypes.c_size_t * (LRU_CACHE.__basicsize__ // POINTER_SIZE)).from_address(id(cache))


@functools.cache
def _function_index() -> int:
    """The word in which a cache keeps its function, found in a cache whose function is known."""
    probe = functools.cache(abs)
    words = list(_words_of(probe))
    if words.count(id(abs)) != 1:
        raise UnsupportedVersionError.of("Python", "its `lru_cache` keeps its function in another way")
    return words.index(id(abs))


def self_test() -> None:
    data, stream, attributes = bytearray(b"ab"), io.BytesIO(), {"name": 1}
    force_dictionary(stream, attributes)
    abstract = type.__new__(abc.ABCMeta, "Abstract", (), {})
    initialise_abstract_class(abstract)
    abstract.register(int)
    cache, calls = functools.lru_cache(4, typed=True)(print), [(1, "a", "end", "b"), "result"]
    refill_cache(cache, calls)
    found = (
        bytes(view(address_of(data), 2)),
        ctypes.c_size_t.from_address(id(data) + TYPE_OFFSET).value,
        vars(stream) is attributes,
        virtual_subclasses(abstract),
        cached_calls(cache),
    )
    if found != (b"ab", id(bytearray), True, (int,), calls):
        raise UnsupportedVersionError.of("Python", "its objects are laid out in another way")
