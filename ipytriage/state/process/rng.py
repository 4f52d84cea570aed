"""The global random generators."""

import inspect
import pickle
import random
import sys
from collections.abc import Collection
from typing import Any

from ..cuda import saved
from ..handlers.rng import bytes_tensor, tensor_bytes
from .setting import Setting, Values

SEED = "cuda seed"  # For all devices. A device's own seed or state goes by its index, and comes after this.
# What CUDA's generators are to be given once CUDA is initialised, and the states of devices that are not visible.
_pending: Values = {}


def _read_torch(_: Collection[str]) -> Values:
    torch = sys.modules["torch"]
    states: Values = {"cpu": tensor_bytes(torch.get_rng_state())}
    if (source := saved()) and source.generator_states:
        return states | source.generator_states
    if not torch.cuda.is_initialized():
        return states | _waiting(torch.cuda)
    generators = enumerate(torch.cuda.default_generators)
    return states | _pending | {index: tensor_bytes(generator.get_state()) for index, generator in generators}


def _waiting(cuda: Any) -> Values:
    """`_pending`, and then the seeds that torch itself has put off, which it applies after all else."""
    waiting, tracker = dict(_pending), cuda._lazy_seed_tracker
    for call in filter(None, tracker.get_calls()):
        seed = inspect.getclosurevars(call[0]).nonlocals["seed"]
        waiting = {SEED: seed} if call is tracker.manual_seed_all_cb else waiting | {0: seed}
    return waiting


def _write_torch(key: Any, value: Any) -> None:
    torch = sys.modules["torch"]
    cuda = torch.cuda
    if key == "cpu":
        if value is not None:
            torch.set_rng_state(bytes_tensor(value))
        return
    if not cuda.is_initialized():
        # torch's own seeds are taken over, or they would wipe a state that is newer than they are.
        waiting = _waiting(cuda)
        _pending.clear()
        _pending.update(waiting)
        cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()
    if value is not None:
        if key == SEED:
            _pending.clear()
        _pending[key] = value
    elif (
        key != SEED
    ):  # The seed goes when CUDA is initialised, and still holds for a device that was not seen.
        _pending.pop(key, None)
    if cuda.is_initialized() or all(call is not _apply_pending for call, _ in cuda._queued_calls):
        cuda._lazy_call(_apply_pending)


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
