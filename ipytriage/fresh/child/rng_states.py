"""The random generators that a retry winds back: the global ones, and those that the user's variables hold."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...compat.dataloader import has_persistent_workers
from ...state import instance_attributes, restore_random, save_random

Place = tuple[str, str | None]  # A variable, and the attribute or key in it.
Access = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]
_SMALL_DICT = 100  # A larger dict holds data, and is not searched for generators.


@dataclass(frozen=True)
class RngStates:
    """The generators' states. Each is known by its place, since the code before a loop may make it anew."""

    shared: Any
    own: dict[Place, bytes]
    started: frozenset[Place]  # These loaders have persistent workers, and draw no further seed.

    @classmethod
    def read(cls, variables: Mapping[str, Any]) -> "RngStates":
        own = {place: pickle.dumps(get(found)) for place, found, (get, _) in _generators(variables)}
        return cls(save_random(), own, started_loaders(variables))

    def write(self, variables: Mapping[str, Any]) -> None:
        start_workers(self.started, variables)
        restore_random(self.shared)
        for place, found, (_, put) in _generators(variables):
            if place in self.own:
                put(found, pickle.loads(self.own[place]))

    @property
    def holders(self) -> set[str]:
        return {name for name, _ in self.own}


def started_loaders(variables: Mapping[str, Any]) -> frozenset[Place]:
    return frozenset(
        place for place, loader in _loaders(variables) if has_persistent_workers(instance_attributes(loader))
    )


def start_workers(started: frozenset[Place], variables: Mapping[str, Any]) -> None:
    for place, loader in _loaders(variables):
        if place in started and not has_persistent_workers(instance_attributes(loader)):
            iter(loader)


def _generators(variables: Mapping[str, Any]) -> Iterator[tuple[Place, Any, Access]]:
    kinds = _kinds()
    return (
        (place, found, kinds[type(found)]) for place, found in held_objects(variables) if type(found) in kinds
    )


def _loaders(variables: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    if kind := getattr(sys.modules.get("torch.utils.data"), "DataLoader", None):
        for place, found in held_objects(variables):
            if issubclass(type(found), kind):
                yield place, found


def held_objects(variables: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Yield the variables, and the attributes or items of each."""
    for name, value in variables.items():
        yield (name, None), value
        members = value if type(value) is dict and len(value) <= _SMALL_DICT else instance_attributes(value)
        yield from (((name, key), found) for key, found in list(members.items()) if type(key) is str)


def _kinds() -> dict[type, Access]:
    kinds: dict[type, Access] = {random.Random: (random.Random.getstate, random.Random.setstate)}
    if numpy := sys.modules.get("numpy.random"):
        kinds[numpy.RandomState] = (lambda found: found.get_state(legacy=False), numpy.RandomState.set_state)
        kinds[numpy.Generator] = (
            lambda found: found.bit_generator.state,
            lambda found, state: setattr(found.bit_generator, "state", state),
        )
    if torch := sys.modules.get("torch"):
        kinds[torch.Generator] = (
            lambda found: bytearray(found.get_state().tolist()),
            lambda found, state: found.set_state(torch.frombuffer(state, dtype=torch.uint8)),
        )
    return kinds
