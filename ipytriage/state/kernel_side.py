"""The kernel's side of a cell's state."""

import contextlib
import gc
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.logs import log
from . import bindings, cuda, module_attributes, offloading, process
from .child_side import ChildSetup
from .decode import Decoder
from .graph import Graph
from .handlers.base import CannotTravelError
from .handlers.torch_storages import MANAGED
from .history import ASSIGNED, HISTORY
from .memory import Block, OtherMemory
from .message import Message, encode
from .notices import StateNotice, describe
from .origins import ImportedModules, import_all, silence
from .packing import DescriptorToken, PackedMessage, Progress, pack, unpack
from .payloads import InKernel, Payload, pieces_of
from .reach import Reach
from .scope import Scope, StateError, collection_paused

READ_IN_PLACE = 4 * 2**20  # A fresh child reads blocks of this size straight from the kernel.
_DEAD = "An earlier error has left CUDA unusable in this kernel. `%triage restart` gives it a working GPU."


@dataclass(frozen=True)
class Returned:
    extras: dict[str, Any]
    notices: tuple[StateNotice, ...]


def start_in_kernel(
    scope: Scope, source: str, extras: Mapping[str, Any], progress: Progress | None = None
) -> "KernelSide":
    """Number what the cell can reach. Exactly one of `commit` and `rollback` must follow."""
    with collection_paused():
        return KernelSide(scope, source, extras, progress)


class KernelSide:
    """Holds the objects that a cell can reach, from before they are sent until they are patched."""

    def __init__(
        self, scope: Scope, source: str, extras: Mapping[str, Any], progress: Progress | None
    ) -> None:
        self._scope, self._extras, self._progress = scope, dict(extras), progress
        self._graph = graph = Graph(scope)
        self._reach = reach = Reach(graph, source)
        HISTORY.read([*scope.history, source])
        ASSIGNED.read(scope.namespace)
        process.registered.look_in(scope.namespace)
        registries = [reach.at_home(*address) for address in process.registries() + ASSIGNED.containers()]
        reach.explore(
            [*extras.values(), *registries, *ASSIGNED.values(), *process.objects(reach.mentions.words)]
        )
        self.names = frozenset(reach.names)
        self.uses_native_library = any(handler.native for handler in graph.groups)
        self._memory: OtherMemory | None = None
        self._undisturbed = False
        self._offloader = offloading.Offloader()
        self.crowded = ""  # Why a child may find too little room on a device.

    def make_way(self, thread: str | None) -> None:
        """Make room on the GPU for the child, before `pack`.

        No tensor is moved while `thread` is running, since it may use any of them.
        """
        if MANAGED in self._graph.groups:
            raise StateError(f"The cell can reach {MANAGED.what}, which cannot be copied. {MANAGED.remedy}")
        if self._graph.device_storages() and cuda.cuda_context_is_dead():
            raise StateError(f"The cell was not run, because it uses tensors on the GPU. {_DEAD}")
        storages = offloading.crowding(self._graph)
        if storages and thread:
            self.crowded = (
                f"The notebook's own copies stay on the GPU while the thread {thread!r} is running."
            )
        else:
            self._offloader.copy(storages)

    def pack(self, undisturbed: bool = True) -> PackedMessage:
        """Pack the child's copy. `undisturbed` says that no thread will write to the kernel's arrays meanwhile."""
        with collection_paused():
            graph, reach = self._graph, self._reach
            settings = process.outward(reach.mentions.words)
            attributes: dict[int, list[module_attributes.Change]] = {}
            reach.explore([*ASSIGNED.owners(), *(value for _, _, value in settings)])
            while owners := [owner for key, owner in reach.owners.items() if key not in attributes]:
                for owner in owners:
                    attributes[id(owner)] = list(
                        module_attributes.without_baseline(owner, reach.mentions, outward=True)
                    )
                reach.explore([value for owner in owners for _, _, value in attributes[id(owner)]])
            changes = [change for found in attributes.values() for change in found]
            column = bindings.column(reach.reached_variables(), changes, settings, self._extras)
            self._memory, self._undisturbed = OtherMemory.open(), undisturbed
            message = encode(graph, column, self._carry)
            numbers = graph.table.numbers
            log("packing %d variables, with %d objects", len(reach.names), message.count)
            message.homes = {numbers[key]: home for key, home in reach.homes.items() if key in numbers}
            memory = self._memory and (self._memory.pid, DescriptorToken(self._memory.fd))
            owned = [numbers[key] for key in reach.owners]
            packed = pack((message, self._child_setup(), owned, memory), self._progress)
        try:
            self._offloader.free()
        except BaseException:
            packed.close()
            raise
        return packed

    def commit(self, packed: PackedMessage) -> Returned:
        """Read the whole message, and only then patch the kernel's objects."""
        try:
            if stranded := self._offloader.restore(self._progress):
                raise StateError(f"The cell's changes were not brought back. {stranded.text}")
            message, buffers, meter = unpack(packed, self._progress)
            with contextlib.closing(buffers), collection_paused():
                extras, notices, replaced = self._apply(message, Decoder(message, self._graph, None, meter))
        finally:
            self._release()
        del message
        return Returned(extras, (*notices, *_still_held(replaced)))

    def rollback(self) -> tuple[StateNotice, ...]:
        try:
            stranded = self._offloader.restore(self._progress)
        finally:
            self._release()
        return (stranded,) if stranded else ()

    def _child_setup(self) -> ChildSetup:
        mentioned = self._reach.mentions
        registrars = frozenset(path for path in HISTORY.registrars if path[-1] in mentioned.words)
        return ChildSetup(mentioned, ImportedModules.now().names, registrars)

    def _carry(self, block: Block) -> Payload:
        if copy := self._offloader.copy_of(block):
            return InKernel(copy.address, copy.size) if self._memory else pieces_of(copy)
        in_place = self._memory and self._undisturbed and block.on_host and not block.shared
        if in_place and block.size >= READ_IN_PLACE:
            return InKernel(block.address, block.size)
        return pieces_of(block)

    def _apply(
        self, message: Message, decoder: Decoder
    ) -> tuple[dict[str, Any], list[StateNotice], list[Any]]:
        notices = [
            notice
            for change in message.early_settings
            for notice in bindings.apply(bindings.SETTING, *change)
        ]
        import_all(message.imports)
        with silence():  # The child has already shown whatever making these objects prints.
            try:
                decoder.reserve(cuda.RetryingAllocator(cuda.PATIENCE, self._progress))
            except StateError as error:
                advice = (
                    _DEAD if cuda.cuda_context_is_dead() else "Free some memory, or run it without %%isolate."
                )
                raise StateError(f"The cell ran, but {error}. No variable was changed. {advice}") from None
            decoder.run()
        log("applied the changes, of which %d failed", len(decoder.failures))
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
        named = decoder.name_problems(problems, self._scope.variables())
        decoder.name_placeholders(named)
        notices += [*message.notices, *lost, *describe(one for one in named.values() if one[0] is not stale)]
        return extras, notices, [[old, named[number]] for number, old in decoder.replaced.items()]

    def _release(self) -> None:
        """Drop the references to the kernel's objects, which frees those that the cell deleted."""
        if self._memory:
            self._memory.close()
            self._memory = None
        self._graph.clear()
        self._reach.variables.clear()


def _still_held(replaced: list[Any]) -> list[StateNotice]:
    """Give a notice for each replaced object that something still holds.

    Each item is an old object and its problem. Dropping one object may free another, so the search repeats.
    """
    unheld = max(sys.getrefcount(pair[0]) for pair in [[object()]])
    for collect in (False, True):
        if collect and replaced:
            gc.collect()
        count = None
        while count != len(replaced):
            count = len(replaced)
            replaced[:] = [pair for pair in replaced if sys.getrefcount(pair[0]) > unheld]
    return describe(problem for _, problem in replaced)
