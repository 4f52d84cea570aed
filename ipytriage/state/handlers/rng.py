"""Random generators, whose whole state can be read and set."""

import pickle
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..cuda import saved
from .base import Kind, Parts
from .instances import native_base
from .torch_storages import load_torch

if TYPE_CHECKING:
    from ..graph import Graph

TWISTER: Any = random.Random.__base__


@dataclass(frozen=True)
class PythonRandom(Kind):
    def make(self, *recipe: Any) -> Any:
        return TWISTER.__new__(*recipe)

    def contents(self, obj: Any) -> Parts:
        return TWISTER.getstate(obj)  # type: ignore[no-any-return]

    def fill(self, obj: Any, contents: Parts) -> None:
        TWISTER.setstate(obj, tuple(contents))


@dataclass(frozen=True)
class BitGenerator(Kind):
    eager = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj._seed_seq

    def make(self, *recipe: Any) -> Any:
        return recipe[0](recipe[1])

    def contents(self, obj: Any) -> Parts:
        return (pickle.dumps(obj.state),)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.state = pickle.loads(contents[0])


@dataclass(frozen=True)
class NumpyRandom(Kind):
    """A Generator or a RandomState. The second also keeps half of a pair of normal variates."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj._bit_generator

    def make(self, *recipe: Any) -> Any:
        made = native_base(recipe[0]).__new__(recipe[0])
        native_base(recipe[0]).__init__(made, recipe[1])
        return made

    def contents(self, obj: Any) -> Parts:
        return (pickle.dumps(obj.get_state(legacy=False)),) if hasattr(obj, "get_state") else ()

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents:
            obj.set_state(pickle.loads(contents[0]))


@dataclass(frozen=True)
class TorchRandom(Kind):
    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (str(obj.device),)

    def make(self, *recipe: Any) -> Any:
        return load_torch().Generator(recipe[0])

    def contents(self, obj: Any) -> Parts:
        if obj.device.type == "cuda" and (source := saved()):
            return (source.generator_state(obj),)
        return (tensor_bytes(obj.get_state()),)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.set_state(bytes_tensor(contents[0]))


def tensor_bytes(state: Any) -> bytes:
    return bytes(state.tolist())


def bytes_tensor(state: bytes) -> Any:
    torch = load_torch()
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
