"""The global random generators."""

import pickle
import random
import sys
from collections.abc import Collection
from typing import Any

from ..cuda import saved
from ..kinds.generators import bytes_tensor, tensor_bytes
from .setting import Setting, Values

# CUDA states that were set before CUDA was initialised, with the seed that torch had then.
_pending: dict[int, tuple[int, bytes]] = {}


def _read_torch(_: Collection[str]) -> Values:
    torch = sys.modules["torch"]
    states: Values = {"cpu": tensor_bytes(torch.get_rng_state())}
    if (source := saved()) and source.generator_states:
        return states | source.generator_states
    if torch.cuda.is_initialized():
        return states | {
            index: tensor_bytes(g.get_state()) for index, g in enumerate(torch.cuda.default_generators)
        }
    if getattr(getattr(torch.cuda, "_lazy_seed_tracker", None), "manual_seed_all_cb", None):
        states["cuda seed"] = torch.initial_seed()
    return states | {
        index: state for index, (seed, state) in _pending.items() if seed == torch.initial_seed()
    }


def _write_torch(key: Any, value: Any) -> None:
    """torch queues what it is told about CUDA's generators until CUDA is initialised."""
    torch = sys.modules["torch"]
    if value is None:
        return
    if key == "cpu":
        torch.set_rng_state(bytes_tensor(value))
    elif key == "cuda seed":
        torch.cuda.manual_seed_all(value)
    else:
        _pending[key] = torch.initial_seed(), value
        torch.cuda.set_rng_state(bytes_tensor(value), key)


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
