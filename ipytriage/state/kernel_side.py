"""The kernel's side of a cell's state."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.logs import suppress
from . import bindings, cuda, parking, process, surfaces
from .assigned import ASSIGNED
from .blame import name_problems
from .child_side import ChildSetup
from .decode import Decoder
from .encode import new_batches
from .graph import Graph, Table
from .handlers.base import CannotTravelError
from .handlers.opaque import Placeholder, absence_of
from .handlers.torch_storages import MANAGED
from .history import HISTORY
from .imported import Imported
from .memory import Block, OtherMemory
from .message import Message, Packed
from .notices import StateNotice, describe
from .origins import Origins, silence
from .packing import PackedMessage, Progress, pack, unpack
from .payloads import InKernel, Payload, pieces_of
from .reach import Reach
from .scope import Scope, StateError, collection_paused
from .tokens import DescriptorToken

READ_IN_PLACE = 4 * 2**20  # A fresh child reads blocks of this size straight from the kernel.
_DEAD = "An earlier error has left CUDA unusable in this kernel. `%triage restart` gives it a working GPU."


@dataclass(frozen=True)
class Returned:
    extras: dict[str, Any]
    notices: tuple[StateNotice, ...]


def depart(
    scope: Scope, source: str, extras: Mapping[str, Any], progress: Progress | None = None
) -> "KernelSide":
    """Number what the cell can reach. Exactly one of `commit` and `rollback` must follow."""
    with collection_paused():
        return KernelSide(scope, source, extras, progress)


class KernelSide:
    def __init__(
        self, scope: Scope, source: str, extras: Mapping[str, Any], progress: Progress | None
    ) -> None:
        self._scope, self._extras, self._progress = scope, dict(extras), progress
        self._graph = graph = Graph(scope, Table(scope.fixed_objects()), Origins(scope))
        self._reach = reach = Reach(graph, source)
        HISTORY.read([*scope.history, source])
        ASSIGNED.read(scope.namespace)
        process.registered.look_in(scope.namespace)
        registries = [reach.at_home(*address) for address in process.registries() + ASSIGNED.containers()]
        reach.explore(
            [*extras.values(), *registries, *ASSIGNED.values(), *process.objects(reach.mentions.words)]
        )
        self.names = frozenset(reach.names)
        self.uses_native_library = any(kind.native for kind in graph.groups)
        self._memory: OtherMemory | None = None
        self._undisturbed = False
        self._parking = parking.Parking()
        self.crowded = ""  # Why a child may find too little room on a device.

    def make_way(self, thread: str | None) -> None:
        """Before `pack`, for a child that shares the GPU with this process. A running `thread` may use any tensor."""
        if MANAGED in self._graph.groups:
            raise StateError(f"The cell can reach {MANAGED.what}, which cannot be copied. {MANAGED.remedy}")
        if cuda.device_storages(self._graph) and cuda.cuda_context_is_dead():
            raise StateError(f"The cell was not run, because it uses tensors on the GPU. {_DEAD}")
        storages = parking.crowding(self._graph)
        if storages and thread:
            self.crowded = (
                f"The notebook's own copies stay on the GPU while the thread {thread!r} is running."
            )
        else:
            self._parking.copy(storages)

    def pack(self, undisturbed: bool = True) -> PackedMessage:
        """The child's copy. `undisturbed` says that no thread will write to the kernel's arrays meanwhile."""
        with collection_paused():
            graph, reach = self._graph, self._reach
            settings = process.outward(reach.mentions.words)
            attributes: dict[int, list[surfaces.Change]] = {}
            reach.explore([*ASSIGNED.owners(), *(value for _, _, value in settings)])
            while owners := [owner for key, owner in reach.owners.items() if key not in attributes]:
                for owner in owners:
                    attributes[id(owner)] = list(
                        surfaces.without_baseline(owner, reach.mentions, outward=True)
                    )
                reach.explore([value for owner in owners for _, _, value in attributes[id(owner)]])
            variables = {name: value for name, value in reach.variables.items() if name in reach.names}
            changes = [change for found in attributes.values() for change in found]
            column = bindings.column(variables, changes, settings, self._extras)
            graph.walk(column.parts)
            graph.finish()
            self._memory, self._undisturbed = OtherMemory.open(), undisturbed
            numbers = graph.table.numbers
            message = Message(
                len(graph.table.objects), new_batches(graph, carry=self._carry), Packed.of(column, numbers)
            )
            message.homes = {numbers[key]: home for key, home in reach.homes.items() if key in numbers}
            memory = self._memory and (self._memory.pid, DescriptorToken(self._memory.fd))
            owned = [numbers[key] for key in reach.owners]
            packed = pack((message, self._outline(), owned, memory), self._progress)
        try:
            self._parking.free()
        except BaseException:
            packed.close()
            raise
        return packed

    def commit(self, packed: PackedMessage) -> Returned:
        """Read the whole message, and only then patch the kernel's objects."""
        try:
            if stranded := self._parking.restore(self._progress):
                raise StateError(f"The cell's changes were not brought back. {stranded.text}")
            message, cargo, meter = unpack(packed, self._progress)
            with contextlib.closing(cargo), collection_paused():
                extras, notices, replaced = self._apply(message, Decoder(message, self._graph, None, meter))
        finally:
            self._let_go()
        del message
        return Returned(extras, (*notices, *_still_held(replaced)))

    def rollback(self) -> tuple[StateNotice, ...]:
        try:
            stranded = self._parking.restore(self._progress)
        finally:
            self._let_go()
        return (stranded,) if stranded else ()

    def _outline(self) -> ChildSetup:
        said = self._reach.mentions
        registrars = frozenset(path for path in HISTORY.registrars if path[-1] in said.words)
        return ChildSetup(said, Imported.now().names, registrars)

    def _carry(self, block: Block) -> Payload:
        if copy := self._parking.copy_of(block):
            return InKernel(copy.address, copy.size) if self._memory else pieces_of(copy)
        in_place = self._memory and self._undisturbed and block.on_host and not block.shared
        if in_place and block.size >= READ_IN_PLACE:
            return InKernel(block.address, block.size)
        return pieces_of(block)

    def _apply(
        self, message: Message, decoder: Decoder
    ) -> tuple[dict[str, Any], list[StateNotice], list[Any]]:
        notices = [
            notice for change in message.groundwork for notice in bindings.apply(bindings.SETTING, *change)
        ]
        # The child has shown what the imports print.
        with silence():
            _import(message.imports)
            try:
                decoder.reserve(cuda.Patience(cuda.PATIENCE, self._progress))
            except StateError as error:
                advice = (
                    _DEAD if cuda.cuda_context_is_dead() else "Free some memory, or run it without %%isolate."
                )
                raise StateError(f"The cell ran, but {error}. No variable was changed. {advice}") from None
            decoder.run()
        successors = {id(old): decoder.objects[number] for number, old in decoder.replaced.items()}
        variables = self._scope.variables() if successors else {}
        self._scope.namespace.update(
            {name: successors[id(v)] for name, v in variables.items() if id(v) in successors}
        )
        extras, lost = bindings.bind(self._scope, message.bindings.column(decoder.objects).rows())
        stale = CannotTravelError(
            "an object that cannot be changed in place", "Make it and use it within one cell.", "rebound"
        )
        problems = {**dict.fromkeys(decoder.replaced, stale), **message.cautions, **decoder.failures}
        named = name_problems(
            problems,
            message,
            decoder.objects,
            self._graph.groups.values(),
            self._scope.variables(),
            decoder.replaced,
        )
        names = dict(zip((number for number, error in problems.items() if error.what), named, strict=True))
        for number in decoder.failures.keys() & names.keys():
            if type(decoder.objects[number]) is Placeholder:
                absence_of(decoder.objects[number]).names = tuple(names[number][1])
        notices += [
            *message.notices,
            *lost,
            *describe(problem for problem in named if problem[0] is not stale),
        ]
        return extras, notices, [[old, names[number]] for number, old in decoder.replaced.items()]

    def _let_go(self) -> None:
        """What the cell deleted is freed here."""
        if self._memory:
            self._memory.close()
            self._memory = None
        self._graph.clear()
        self._reach.variables.clear()


def _import(names: list[str]) -> None:
    importlib.invalidate_caches() if names else None
    for name in names:
        # If a variable needs the module, its own notice tells of the error.
        with suppress(Exception, SystemExit):
            importlib.import_module(name)


def _still_held(replaced: list[Any]) -> list[StateNotice]:
    """Takes pairs of an old object and its problem. Letting go of one may free another that it held."""
    unheld = max(sys.getrefcount(pair[0]) for pair in [[object()]])
    for collect in (False, True):
        if collect and replaced:
            gc.collect()
        count = None
        while count != len(replaced):
            count = len(replaced)
            replaced[:] = [pair for pair in replaced if sys.getrefcount(pair[0]) > unheld]
    return describe(problem for _, problem in replaced)
