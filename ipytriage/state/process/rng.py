"""The global random generators."""

import pickle
import random
import sys
from collections.abc import Collection
from typing import Any

from ...compat import torch_settings
from ..cuda import saved
from ..handlers.torch_training import bytes_tensor, tensor_bytes
from .setting import Setting, Values

# This key holds the seed for all devices. A device's own seed or state is keyed by its index, and overrides it.
SEED = "cuda seed"
# What CUDA's generators are to be given once CUDA is initialised, and the states of devices that are not visible.
_pending: Values = {}


def _read_torch(_: Collection[str]) -> Values:
    torch = sys.modules["torch"]
    states: Values = {"cpu": tensor_bytes(torch.get_rng_state())}
    if (source := saved()) and source.generator_states:
        return states | source.generator_states
    if not torch.cuda.is_initialized():
        return states | _waiting()
    generators = enumerate(torch.cuda.default_generators)
    return states | _pending | {index: tensor_bytes(generator.get_state()) for index, generator in generators}


def _waiting() -> Values:
    """`_pending`, and then the seeds that torch itself has deferred, which it applies last."""
    waiting = dict(_pending)
    for seed, is_for_all in torch_settings.deferred_seeds():
        waiting = {SEED: seed} if is_for_all else waiting | {0: seed}
    return waiting


def _write_torch(key: object, value: Any) -> None:
    torch = sys.modules["torch"]
    if key == "cpu":
        if value is not None:
            torch.set_rng_state(bytes_tensor(value))
        return
    if not torch.cuda.is_initialized():
        # Take over torch's deferred seeds, which would otherwise wipe a state that is newer than they are.
        waiting = _waiting()
        _pending.clear()
        _pending.update(waiting)
        torch_settings.drop_deferred_seeds()
    if value is not None:
        if key == SEED:
            _pending.clear()
        _pending[key] = value
    elif key != SEED:
        # The seed is not dropped here. It disappears when the child initialises CUDA, but still holds for a
        # device that the child could not see.
        _pending.pop(key, None)
    torch_settings.call_when_cuda_is_ready(_apply_pending)


def _apply_pending() -> None:
    seed = _pending.pop(SEED, None)
    for index, generator in enumerate(sys.modules["torch"].cuda.default_generators):
        value = _pending.pop(index, seed)
        if isinstance(value, bytes):
            generator.set_state(bytes_tensor(value))
        elif value is not None:
            generator.manual_seed(value)


TABLES = [
    Setting(
        "random",
        "random",
        lambda _: {"state": pickle.dumps(random.getstate())},
        lambda _, state: random.setstate(pickle.loads(state)),
    ),
    Setting(
        "numpy.random",
        "numpy.random",
        lambda _: {"state": pickle.dumps(sys.modules["numpy.random"].get_state(legacy=False))},
        lambda _, state: sys.modules["numpy.random"].set_state(pickle.loads(state)),
    ),
    Setting("torch.random", "torch", _read_torch, _write_torch),
]
