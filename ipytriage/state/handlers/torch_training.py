"""torch's objects other than tensors: optimisers, loaders, random generators and TorchScript modules."""

import io
from dataclasses import dataclass
from typing import Any

from ...compat import torch_objects
from ...compat.torch_objects import load_torch, without_overrides
from ..cuda import saved
from .base import CannotTravelError, Handler, Parts, WalkContext, flatten, pairs
from .instances import Attributes, Bare
from .opaque import Opaque


class Optimizer(Bare):
    """An optimiser is copied as any instance is, but its class may not have been set up in this process."""

    def complete(self, obj: object, contents: Parts) -> None:
        torch_objects.enable_step_hooks(obj)


class DataLoader(Attributes):
    """A DataLoader, without its persistent workers. It starts new ones when it is next iterated over."""

    def attributes(self, obj: object) -> dict[str, Any]:
        return {name: value for name, value in vars(obj).items() if name != torch_objects.LOADER_ITERATOR}

    def fill(self, obj: object, contents: Parts) -> None:
        super().fill(obj, contents)
        vars(obj).setdefault(torch_objects.LOADER_ITERATOR, None)


@dataclass(frozen=True)
class WorkerIterator(Opaque):
    what: str = "a DataLoader's iterator with workers"
    remedy: str = "Make it and finish with it in one cell."

    def is_spent(self, obj: object) -> bool:
        return torch_objects.has_stopped_workers(obj)


class TorchRandom(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return (str(obj.device),)

    def make(self, *recipe: Any) -> object:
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


class ScriptedModule(Handler):
    """TorchScript keeps a module in C++. Its code travels by `torch.jit.save`, and its tensors as any others do."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        if saved() and any(tensor.is_cuda for tensor in (*obj.parameters(), *obj.buffers())):
            raise CannotTravelError("a TorchScript module on the GPU", "Script or load it again.")
        archive = io.BytesIO()
        with without_overrides() as torch:
            torch.jit.save(obj, archive)
        return (archive.getvalue(),)

    def make(self, *recipe: Any) -> object:
        with without_overrides() as torch:
            return torch.jit.load(io.BytesIO(recipe[0]))

    def contents(self, obj: Any) -> Parts:
        modes = {
            f"{name}.training": part.training
            for name, part in obj.named_modules()
            if hasattr(part, "training")
        }
        tensors = [*obj.named_parameters(remove_duplicate=False), *obj.named_buffers(remove_duplicate=False)]
        return flatten({**modes, **dict(tensors)})

    def complete(self, obj: Any, contents: Parts) -> None:
        for name, value in pairs(contents):
            path, _, attribute = name.rpartition(".")
            torch_objects.set_script_attribute(dict(obj.named_modules())[path], attribute, value)


class DtypeInfo(Handler):
    """A `torch.finfo` or `torch.iinfo`."""

    constant = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj).__name__, obj.dtype

    def make(self, *recipe: Any) -> object:
        return getattr(load_torch(), recipe[0])(getattr(load_torch(), recipe[1]))
