"""numpy's objects. An array that owns its memory carries the bytes, and a view is a place within its owner."""

import array
import mmap
import pickle
import warnings
from typing import Any

from ..memory import Block, address_of
from .base import ChoosingHandler, Handler, Parts, WalkContext
from .instances import attributes_of, layout_of, native_base, set_slots

BUFFERS = (bytes, bytearray, mmap.mmap, array.array)


def _numpy() -> Any:
    import numpy

    return numpy


def _plain(obj: object) -> Any:
    """The same memory as a plain ndarray, so that no subclass can alter its shape or items."""
    ndarray = _numpy().ndarray
    return obj if type(obj) is ndarray else ndarray.view(obj, ndarray)


def _address(obj: Any) -> int:
    address: int = obj.ctypes.data
    return address


def _extent(obj: Any) -> tuple[int, int]:
    """The bytes before an array's first item, and all the bytes that it spans."""
    if not obj.size:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(obj.shape, obj.strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + obj.itemsize


def _owner(obj: Any) -> Any:
    """The last array in the chain of bases, or the Python buffer under it."""
    ndarray, last, base = _numpy().ndarray, obj, obj.base
    while base is not None:
        if type(base) in BUFFERS:
            return base
        if isinstance(base, ndarray):
            last, base = base, base.base
        elif type(base) is memoryview:
            base = base.obj
        else:  # `as_strided` puts an object of its own between a view and the array.
            base = base.base if type(base).__name__ == "DummyArray" else None
    return last


class _Interface:
    """Lays an array over any memory, whatever its items are."""

    def __init__(self, base: object, address: int, dtype: Any, shape: Parts, strides: Parts) -> None:
        self.base = base
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": "|O" if dtype.hasobject else f"|V{dtype.itemsize}",
            "shape": tuple(shape),
            "strides": tuple(strides),
        }


_Interface.__name__ = "DummyArray"  # `_owner` follows it by this name, as it does numpy's own.


def _over(cls: type, owner: object, offset: int, dtype: Any, shape: Parts, strides: Parts) -> Any:
    numpy = _numpy()
    if isinstance(owner, numpy.ndarray):
        plain = _plain(owner)
        if dtype.hasobject or not plain.flags.forc or plain.dtype.hasobject:
            made = numpy.asarray(_Interface(owner, _address(plain) + offset, dtype, shape, strides))
            return (made if dtype.hasobject else made.view(dtype)).view(cls)
        owner = plain.reshape(-1, order="A").view(numpy.uint8)
    return numpy.ndarray.__new__(cls, tuple(shape), dtype, owner, offset, tuple(strides))


def _halves(numbers: Parts) -> tuple[Parts, Parts]:
    return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]


class Array(ChoosingHandler):
    """An array's contents are a subclass's attributes, whether it is writeable, its dtype and its shape."""

    def choose(self, obj: object, context: WalkContext) -> Handler:
        dtype = _plain(obj).dtype
        if dtype.hasobject and dtype.kind != "O":
            return ValueArray()
        if _owner(obj) is not obj:
            return ArrayView()
        return ObjectArray() if dtype.hasobject else self

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        plain = _plain(obj)
        return (type(obj), plain.dtype, *_extent(plain), *plain.shape, *plain.strides)

    def make(self, *recipe: Any) -> object:
        cls, dtype, lead, size, *numbers = recipe
        numpy, (shape, strides) = _numpy(), _halves(numbers)
        for order in "CF":  # Prefer an array that owns its memory.
            made = numpy.ndarray.__new__(cls, tuple(shape), dtype, order=order)
            if not size or _is_laid_out(_plain(made), strides):
                return made
        if dtype.hasobject:
            return _over(cls, numpy.empty(size // dtype.itemsize, dtype), lead, dtype, shape, strides)
        return _over(cls, numpy.empty(size, numpy.uint8), lead, dtype, shape, strides)

    def make_inside(self, memory: object, *recipe: Any) -> object:
        cls, dtype, lead, _, *numbers = recipe
        return _over(cls, memory, lead, dtype, *_halves(numbers))

    def block(self, obj: Any) -> Block | None:
        plain = _plain(obj)
        lead, size = (0, plain.nbytes) if plain.flags.forc else _extent(plain)
        return Block(_address(plain) - lead, size, borrowed=obj.base is not None)

    def contents(self, obj: object) -> Parts:
        plain = _plain(obj)
        attributes = () if plain is obj else attributes_of(obj)
        return [*attributes, plain.flags.writeable, plain.dtype, plain.ndim, *plain.shape]

    def fill(self, obj: object, contents: Parts) -> None:
        self._fill_layout(obj, contents)

    def _fill_layout(self, obj: Any, contents: Parts) -> Parts:
        """Set the attributes, dtype, shape and flags, and return the rest of the contents."""
        ndarray = _numpy().ndarray
        if type(obj) is not ndarray:
            layout = layout_of(type(obj))
            if layout.dictionary:
                layout.dictionary.__set__(obj, contents[0])
            set_slots(obj, contents[1 : 1 + len(layout.slots)])
            contents = contents[1 + len(layout.slots) :]
        writeable, dtype, dimensions, *rest = contents
        shape = tuple(rest[:dimensions])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if _plain(obj).dtype != dtype:
                ndarray.dtype.__set__(obj, dtype)
            if _plain(obj).shape != shape and _plain(obj).size == _numpy().prod(shape):
                ndarray.shape.__set__(obj, shape)
            elif _plain(obj).shape != shape:
                ndarray.resize(obj, shape, refcheck=False)
        if not writeable or (not obj.flags.writeable and _may_unlock(obj)):
            ndarray.setflags(obj, write=writeable)
        return rest[dimensions:]


def _is_laid_out(made: Any, strides: Parts) -> bool:
    pairs = zip(made.shape, made.strides, strides, strict=True)
    return all(length == 1 or ours == theirs for length, ours, theirs in pairs)


def _may_unlock(obj: Any) -> bool:
    return not isinstance(obj.base, _numpy().ndarray) or bool(obj.base.flags.writeable)


class ArrayView(Array):
    def recipe(self, obj: object, context: WalkContext) -> Parts:
        owner, plain = _owner(obj), _plain(obj)
        start = address_of(owner) if type(owner) in BUFFERS else _address(_plain(owner))
        offset = _address(plain) - start if plain.size else 0
        return (type(obj), owner, offset, plain.dtype, *plain.shape, *plain.strides)

    def make(self, *recipe: Any) -> object:
        cls, owner, offset, dtype, *numbers = recipe
        if isinstance(owner, _numpy().ndarray) and not owner.flags.writeable and owner.base is None:
            owner.setflags(write=True)  # A view made before its owner was locked stays writeable.
            try:
                return _over(cls, owner, offset, dtype, *_halves(numbers))
            finally:
                owner.setflags(write=False)
        return _over(cls, owner, offset, dtype, *_halves(numbers))

    block = Handler.block


class ObjectArray(Array):
    def contents(self, obj: object) -> Parts:
        return [*super().contents(obj), *_plain(obj).flat]

    def fill(self, obj: object, contents: Parts) -> None:
        items = self._fill_layout(obj, contents)
        plain = _plain(obj)
        target = _over(_numpy().ndarray, plain, 0, plain.dtype, plain.shape, plain.strides)
        target[...] = _numpy().fromiter(items, object, len(items)).reshape(plain.shape)

    block = Handler.block


class ValueArray(Array):
    """Variable-length strings, or records with objects in them. Only numpy can copy their items."""

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return (type(obj), _plain(obj).dtype, *_plain(obj).shape)

    def make(self, *recipe: Any) -> object:
        return _numpy().empty(recipe[2:], recipe[1]).view(recipe[0])

    def contents(self, obj: object) -> Parts:
        return [*super().contents(obj), pickle.dumps(_plain(obj).tolist())]

    def fill(self, obj: object, contents: Parts) -> None:
        _plain(obj)[...] = _numpy().array(pickle.loads(contents[-1]), _plain(obj).dtype)
        self._fill_layout(obj, contents)

    block = Handler.block


class BitGenerator(Handler):
    eager = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj._seed_seq

    def make(self, *recipe: Any) -> object:
        return recipe[0](recipe[1])

    def contents(self, obj: Any) -> Parts:
        return (pickle.dumps(obj.state),)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.state = pickle.loads(contents[0])


class NumpyRandom(Handler):
    """A Generator or a RandomState. A RandomState also keeps the second of a pair of normal variates."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj._bit_generator

    def make(self, *recipe: Any) -> object:
        made = native_base(recipe[0]).__new__(recipe[0])
        native_base(recipe[0]).__init__(made, recipe[1])
        return made

    def contents(self, obj: object) -> Parts:
        return (pickle.dumps(obj.get_state(legacy=False)),) if hasattr(obj, "get_state") else ()

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents:
            obj.set_state(pickle.loads(contents[0]))
