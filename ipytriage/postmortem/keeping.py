"""Takes variables out of a post-mortem copy, in one message, so that they still refer to each other."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..common.channel import Channel
from ..common.logs import log
from ..monitor import is_heap_damaged, is_user_file
from ..state import PackedMessage, Scope, StateError, cuda, selection
from ..state.handlers.base import CannotTravelError
from ..state.memory import Block
from .copy import DeathContext
from .requests import served

ON_GPU = (
    "A copy taken at a fault cannot read the GPU. Its tensors can be kept only from a cell that ran in place and "
    "could still answer, as at a timeout or a memory limit."
)
ScopeMaker = Callable[[Any], Scope]  # It receives a shell. It is pickled, so it must be a global function.


@dataclass(frozen=True)
class Kept:
    values: dict[str, Any] = field(
        default_factory=dict
    )  # The chosen variables, and those that their code needs.
    problems: list[tuple[CannotTravelError, list[str]]] = field(default_factory=list)
    is_heap_damaged: bool = False


@dataclass(frozen=True)
class _Reply:
    packed: bytes = b""
    common: tuple[str, ...] = ()  # The classes and functions that both sides have.
    is_heap_damaged: bool = False
    failure: str | None = None


def take(keeper: int, original: int, shell: Any, scope_of: ScopeMaker, names: Sequence[str]) -> Kept:
    """Fetch the variables, but do not bind them. Raises NoCopyError, or StateError with the reason."""
    scope = scope_of(shell)
    variables = scope.variables()
    request = functools.partial(_serve, scope_of, tuple(names), frozenset(variables), _definitions(variables))
    with served(keeper, original, request) as channel:
        try:
            reply, descriptors = channel.receive_with_descriptors()
        except EOFError:
            raise StateError(
                "The copy crashed while it read these variables, so one of them is damaged. Keep them one at a "
                "time to find the others."
            ) from None
    with contextlib.closing(PackedMessage(reply.packed, descriptors)) as packed:
        if reply.failure:
            raise StateError(reply.failure)
        return Kept(*selection.unpack_variables(_sharing(scope, reply.common), packed), reply.is_heap_damaged)


def _serve(
    scope_of: ScopeMaker,
    names: tuple[str, ...],
    known: frozenset[str],
    definitions: Mapping[str, object],
    channel: Channel,
    death: DeathContext,
) -> None:
    """The kernel has the `known` variables, so none of them is sent merely because a function names it."""
    try:
        scope = scope_of(death.shell)
        variables = {**_locals(death), **scope.variables()}
        if missing := [name for name in names if name not in variables]:
            listed = ", ".join(f"`{name}`" for name in missing)
            raise StateError(
                f"There was no variable {listed} at the death. The report lists what is worth keeping."
            )
        own = _definitions(scope.variables())
        common = tuple(name for name, mark in own.items() if definitions.get(name) == mark)
        scope = replace(_sharing(scope, common), ignored=scope.ignored | known)
        is_damaged = is_heap_damaged()
        with cuda.sending_from(_SavedDevices(death)):
            packed = selection.pack_variables(scope, {name: variables[name] for name in names})
        channel.send(_Reply(packed.data, common, is_damaged), packed.fds)
    except Exception as error:  # Taking the variables apart runs their own code, which can raise anything.
        log("the variables could not be sent: %s", type(error).__name__)  # Its message may hold their values.
        plain = isinstance(error, StateError)
        text = str(error) if plain else f"They could not be read ({type(error).__name__}: {error})."
        channel.send(_Reply(failure=text))


def _locals(death: DeathContext) -> dict[str, Any]:
    """Return the locals of the user's running functions. Where names clash, the outer function's value wins."""
    stacks = sorted(death.stacks.items(), key=lambda item: item[0] == death.ident)
    frames = (frame for _, stack in stacks for frame in stack if is_user_file(frame.f_code.co_filename))
    scopes = (frame.f_locals for frame in frames if frame.f_locals is not frame.f_globals)
    return {name: value for scope in scopes for name, value in scope.items()}


def _definitions(variables: Mapping[str, Any]) -> dict[str, object]:
    """Describe each of the notebook's classes and functions by where its code was written, to compare them."""
    found: dict[str, object] = {}
    for name, value in variables.items():
        if issubclass(type(value), (type, types.FunctionType)) and value.__module__ == "__main__":
            members = vars(value) if isinstance(value, type) else {name: value}
            codes = (one.__code__ for one in members.values() if type(one) is types.FunctionType)
            places = [(code.co_filename, code.co_firstlineno) for code in codes]
            found[name] = value.__qualname__, sorted(key for key in members if key[0] != "_"), places
    return found


def _sharing(scope: Scope, common: Sequence[str]) -> Scope:
    """Send the common definitions by name, so that an instance gets the kernel's own class and not a copy of it."""
    shared = {id(scope.namespace[name]): name for name in common}
    anchors = {f"variable {name}": scope.namespace[name] for name in shared.values()}
    return replace(scope, anchors={**scope.anchors, **anchors})


class _SavedDevices:
    """Gives state/ the saved copies of GPU memory, since this process cannot call the GPU."""

    is_fork = True
    current_device = 0

    def __init__(self, death: DeathContext) -> None:
        self.generator_states: dict[int, bytes] = {}
        self._saved, self._unreadable = death.saved_gpu, death.unreadable

    def block(self, storage: Any) -> Block | None:
        start, size, kind = storage.data_ptr(), storage.nbytes(), storage.device.type
        is_unreadable = any(start < gap.stop and gap.start < start + size for gap in self._unreadable)
        if kind == "cpu" and not is_unreadable:
            return None
        copy = (self._saved.copies.find(start, size) if size else 0) if self._saved else None
        if copy is None:
            raise CannotTravelError("tensors on the GPU", ON_GPU)
        return Block(copy, size)

    def generator_state(self, generator: Any) -> bytes:
        if self._saved is None:
            raise CannotTravelError("a random generator on the GPU", ON_GPU)
        return bytes(self._saved.generator_state(generator))
