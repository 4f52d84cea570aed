"""The child's side of a cell's state."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..common.logs import log
from . import bindings, cuda, module_attributes, process
from .baseline import InitialState, Originals
from .decode import Decoder
from .graph import Graph, Table
from .handlers.base import CannotTravelError
from .handlers.opaque import Placeholder, absence_of
from .handlers.stdlib_ctypes import dangling_pointers
from .history import HISTORY, Path
from .memory import OtherMemory
from .mentions import Mentions
from .message import Batch, Message, Packed, batch_of, new_batches
from .notices import Problem, StateNotice, describe
from .origins import ImportedModules, Origins, is_users, module_vars
from .packing import PackedMessage, pack, unpack
from .payloads import Comparer, Inside, Pieces
from .scope import UNSET, Scope, age_objects, collection_paused

_PATIENCE = 2.0  # The seconds for which a child waits for a full device.


@dataclass(frozen=True)
class ChildSetup:
    """What the kernel tells a child besides the objects."""

    mentions: Mentions
    modules: frozenset[str]  # The modules that the kernel has imported.
    registrars: frozenset[Path]  # The registering functions that the cell may call.


class ChildSide:
    """Remembers the state at the cell's start, and tells what has changed since."""

    def __init__(
        self, baseline: InitialState, setup: ChildSetup, owners: list[Any], extras: dict[str, Any]
    ) -> None:
        self.extras = extras
        self.absent: list[Placeholder] = []
        self.notices: list[StateNotice] = []  # These name the settings that could not be made here.
        self._baseline, self._graph, self._setup = baseline, baseline.graph, setup
        self._variables = self._graph.scope.variables()
        self._attributes_before = [(owner, module_attributes.snapshot(owner)) for owner in owners]
        HISTORY.registrars |= setup.registrars
        process.registered.look_in(self._graph.scope.namespace)
        self._settings = process.snapshot(setup.mentions.words)
        self._imported = ImportedModules.now()

    def flush(self) -> None:
        """Write out what the known files have buffered, since the child ends without closing them."""
        for handler, obj in self._graph.members("flush"):
            handler.flush(obj)

    def forget(self) -> None:
        """Drop the record of the cell's start, so that a discarded cell can free its tensors' device memory."""
        graph = self._graph
        if graph.device_storages():
            files = {handler: group for handler, group in graph.groups.items() if handler.defines("flush")}
            graph.clear()
            graph.groups = files
            self._baseline = InitialState(Graph(graph.scope, graph.table, graph.origins), {}, Comparer(None))
            self._variables, self._attributes_before = {}, []

    def blame_for(self, error: BaseException | None) -> StateNotice | None:
        """A notice, if the cell ran out of device memory that only the record of its start was holding."""
        lacking, scope = cuda.shortfall(error), self._graph.scope
        if lacking is None or not (known := self._graph.device_storages()):
            return None
        now = Graph(scope)
        with collection_paused():
            now.walk([*scope.variables().values(), *self.extras.values()])
        held = sum(storage.nbytes() for storage in known if storage not in now.table)
        if held == 0 or held < lacking:
            return None
        text = (
            f"The cell ran out of GPU memory while {held / 2**20:,.0f} MiB of tensors that it had replaced or "
            "deleted were still held, as the fresh back end holds them until a cell ends. So its changes were not "
            "kept. Delete them in an earlier cell, or run this one without %%isolate."
        )
        return StateNotice("held-on-device", (), text)

    def has_changed_objects(self) -> bool:
        return bool(self._baseline.patches())

    def changes(self, extras: Mapping[str, Any], notices: Iterable[StateNotice] = ()) -> PackedMessage:
        """Pack every change since the cell's start, so that a later message replaces an earlier one.

        The `notices` are shown along with the message's own, if it is committed.
        """
        table = self._graph.table
        known = len(table.objects)
        own = OtherMemory.open()
        try:
            with collection_paused():
                message = self._message(extras)
                message.notices += notices
                packed = pack(message, sender=own)
            packed.kept = table.objects[known:]
            log("packed the cell's changes, with %d new objects", len(table.objects) - known)
            return packed
        finally:
            if own:
                own.close()
            table.truncate(known)

    def _message(self, extras: Mapping[str, Any]) -> Message:
        scope, table, mentioned = self._graph.scope, self._graph.table, self._setup.mentions
        patches, variables, imports = self._baseline.patches(), self._rebound_variables(), self._imports()
        patched = [
            change
            for owner, old in self._attributes_before
            for change in module_attributes.changes(owner, old, mentioned)
        ]
        new_owners = [*(sys.modules[name] for name in imports), *self._classes_of(imports)]
        unsure = [
            change
            for owner in new_owners
            for change in module_attributes.without_baseline(owner, mentioned, outward=False)
        ]
        early_settings, settings = process.changes(self._settings, mentioned.words)

        listed = [owner.__name__ for owner, _ in self._attributes_before if is_users(owner)]
        graph = Graph(scope, table, Origins(scope, module_attributes.rebound(patched), listed))
        column = bindings.column(variables, patched + unsure, settings, extras)
        graph.walk(column.parts)
        patches = [recorded for patch in patches for recorded in patch.recorded(graph)]
        graph.finish()

        batches = new_batches(graph, self._graph.groups.values())
        batches += [batch_of(patch.group, table.numbers, patch.payloads) for patch in patches]
        message = Message(
            len(table.objects), batches, Packed.of(column, table.numbers), early_settings, imports
        )
        homed = ((owner, name, value) for owner, name, value in unsure if is_users(owner) and value in table)
        message.homes = {table.numbers[id(value)]: (owner.__name__, name) for owner, name, value in homed}
        message.cautions = dict(self._cautions(batches))
        native = any(handler.native for handler in (*graph.groups, *self._graph.groups))
        message.notices = describe(self._missed() + (dangling_pointers(variables) if native else []))
        message.notices += self.notices + process.notices()
        return message

    def _rebound_variables(self) -> dict[str, Any]:
        before, now = self._variables, self._graph.scope.variables()
        rebound = {name: value for name, value in now.items() if before.get(name, UNSET) is not value}
        return rebound | dict.fromkeys(before.keys() - now.keys(), UNSET)

    def _missed(self) -> list[Problem]:
        """The objects that could not be sent to this child, and that the cell then used."""
        used = (absence for absence in map(absence_of, self.absent) if absence.used)
        return [(CannotTravelError(a.reason.what, a.reason.remedy, "not-sent"), list(a.names)) for a in used]

    def _imports(self) -> list[str]:
        """The new modules that the cell names or the user wrote. Libraries import the rest when they need them."""
        mentioned, now = self._setup.mentions, ImportedModules.now()
        unseen = () if now is self._imported else now.names - self._imported.names - self._setup.modules
        loaded = sys.modules.copy() if unseen else sys.modules
        new = [name for name in loaded if name in unseen] if unseen else []
        unknown = [name for name in mentioned.imports if name in loaded and name not in self._setup.modules]
        words = mentioned.imports | mentioned.words
        named = [name for name in new if name in words or is_users(loaded[name])]
        return [name for name in dict.fromkeys(named + unknown) if module_vars(loaded[name]).get("__spec__")]

    def _classes_of(self, imports: list[str]) -> list[type]:
        """The classes of newly imported modules that the cell names."""
        members = (module_vars(sys.modules[name]) for name in imports)
        named = (found[word] for found in members for word in self._setup.mentions.words & found.keys())
        return [cls for cls in named if type(cls) is type and self._graph.origins.address(cls)]

    def _cautions(self, batches: list[Batch]) -> Iterator[tuple[int, CannotTravelError]]:
        for batch in batches:
            for number in batch.numbers if batch.handler.defines("caution") else ():
                if caution := batch.handler.caution(self._graph.table.objects[number]):
                    yield number, caution


def start_in_child(scope: Scope, packed: PackedMessage) -> ChildSide:
    """Make the kernel's objects in a fresh child, and put them in their places."""
    with collection_paused():
        (message, setup, owned, kernel), _, meter = unpack(packed)
        memory = OtherMemory(kernel[0], os.dup(kernel[1].fd)) if kernel else None
        decoder = Decoder(message, Graph(scope), memory, meter)
        decoder.reserve(cuda.RetryingAllocator(_PATIENCE))
        decoder.run()
        extras, lost = bindings.bind(scope, message.bindings.column(decoder.objects).rows())
        objects, failures = decoder.objects, decoder.failures
        graph = Graph(scope, Table(objects))
        originals: Originals = {}
        for batch in message.batches:
            if members := [objects[number] for number in batch.numbers if number not in failures]:
                graph.watch(batch.handler, members)
            for number, payload in zip(batch.numbers, batch.payloads or (), strict=False):
                if payload and not isinstance(payload, Inside):
                    originals[number] = payload.pieces[0][1] if isinstance(payload, Pieces) else payload
        owners = [objects[number] for number in owned if number not in failures]
        child_side = ChildSide(InitialState(graph, originals, Comparer(memory)), setup, owners, extras)
        named = decoder.name_problems(failures, scope.variables())
        decoder.name_placeholders(named)
        child_side.absent = [objects[number] for number in named]
        child_side.notices = lost
        age_objects()
        return child_side
