"""The child's side of a cell's state."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import bindings, cuda, process, surfaces
from .baseline import InitialState, Originals
from .blame import name_problems
from .decode import Decoder
from .encode import batch_of, new_batches
from .graph import Graph, Table
from .handlers.base import UNSET, CannotTravelError
from .handlers.opaque import Placeholder, absence_of
from .handlers.stdlib_ctypes import dangling_pointers
from .history import HISTORY, Path
from .imported import Imported
from .memory import OtherMemory
from .mentions import Mentions
from .message import Batch, Message, Packed
from .notices import StateNotice, describe
from .origins import Origins, is_users, module_vars
from .packing import PackedMessage, pack, unpack
from .payloads import Comparer, Inside, Pieces
from .scope import Scope, age_objects, collection_paused

_PATIENCE = 2.0  # The seconds for which a child waits for a full device.


@dataclass(frozen=True)
class ChildSetup:
    """What the kernel tells a child besides the objects."""

    mentions: Mentions
    modules: frozenset[str]  # Those that the kernel has imported.
    registrars: frozenset[Path]  # Those that the cell may call.


class ChildSide:
    """Remembers the state at the cell's start, and tells what has changed since."""

    def __init__(
        self, baseline: InitialState, outline: ChildSetup, owners: list[Any], extras: dict[str, Any]
    ) -> None:
        self.extras = extras
        self.absent: list[Placeholder] = []
        self.notices: list[StateNotice] = []  # Of the settings that could not be made here.
        self._baseline, self._graph, self._outline = baseline, baseline.graph, outline
        self._variables = self._graph.scope.variables()
        self._surfaces = [(owner, surfaces.snapshot(owner)) for owner in owners]
        HISTORY.registrars |= outline.registrars
        process.registered.look_in(self._graph.scope.namespace)
        self._settings = process.snapshot(outline.mentions.words)
        self._imported = Imported.now()

    def flush(self) -> None:
        """Write out what the known files have buffered, since the child ends without closing them."""
        for kind, obj in self._graph.members("flush"):
            kind.flush(obj)

    def forget(self) -> None:
        """For a cell whose changes are not wanted: let it free the device memory of the tensors that it drops."""
        graph = self._graph
        if cuda.device_storages(graph):
            files = {kind: group for kind, group in graph.groups.items() if kind.defines("flush")}
            graph.clear()
            graph.groups = files
            self._baseline = InitialState(Graph(graph.scope, graph.table, graph.origins), {}, Comparer(None))
            self._variables, self._surfaces = {}, []

    def blame_for(self, error: BaseException | None) -> StateNotice | None:
        """A notice, if the cell ran out of device memory that only the record of its start was holding."""
        lacking, scope = cuda.shortfall(error), self._graph.scope
        if lacking is None or not (known := cuda.device_storages(self._graph)):
            return None
        now = Graph(scope, Table(scope.fixed_objects()), Origins(scope))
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
        """Everything since the cell's start, so that a later parcel makes an earlier one needless.

        The `notices` are given along with the parcel's own, if it is committed.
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
            return packed
        finally:
            if own:
                own.close()
            table.truncate(known)

    def _message(self, extras: Mapping[str, Any]) -> Message:
        scope, table, said = self._graph.scope, self._graph.table, self._outline.mentions
        patches, variables, imports = self._baseline.patches(), self._rebound_variables(), self._imports()
        patched = [change for owner, old in self._surfaces for change in surfaces.changes(owner, old, said)]
        new_owners = [*(sys.modules[name] for name in imports), *self._classes_of(imports)]
        unsure = [
            change for owner in new_owners for change in surfaces.without_baseline(owner, said, outward=False)
        ]
        groundwork, settings = process.changes(self._settings, said.words)

        listed = [owner.__name__ for owner, _ in self._surfaces if is_users(owner)]
        graph = Graph(scope, table, Origins(scope, surfaces.rebound(patched), listed))
        column = bindings.column(variables, patched + unsure, settings, extras)
        graph.walk(column.parts)
        patches = [recorded for patch in patches for recorded in patch.recorded(graph)]
        graph.finish()

        batches = new_batches(graph, self._graph.groups.values())
        batches += [batch_of(patch.group, table.numbers, patch.payloads) for patch in patches]
        message = Message(len(table.objects), batches, Packed.of(column, table.numbers), groundwork, imports)
        homed = ((owner, name, value) for owner, name, value in unsure if is_users(owner) and value in table)
        message.homes = {table.numbers[id(value)]: (owner.__name__, name) for owner, name, value in homed}
        message.cautions = dict(self._cautions(batches))
        native = any(kind.native for kind in (*graph.groups, *self._graph.groups))
        message.notices = describe(self._missed() + (dangling_pointers(variables) if native else []))
        message.notices += self.notices + process.notices()
        return message

    def _rebound_variables(self) -> dict[str, Any]:
        before, now = self._variables, self._graph.scope.variables()
        rebound = {name: value for name, value in now.items() if before.get(name, UNSET) is not value}
        return rebound | dict.fromkeys(before.keys() - now.keys(), UNSET)

    def _missed(self) -> list[tuple[CannotTravelError, list[str]]]:
        """What could not be sent in, and was then used."""
        used = (absence for absence in map(absence_of, self.absent) if absence.used)
        return [(CannotTravelError(a.reason.what, a.reason.remedy, "not-sent"), list(a.names)) for a in used]

    def _imports(self) -> list[str]:
        """New modules that the code names, and the user's own. Libraries import the rest when they need it."""
        said, now = self._outline.mentions, Imported.now()
        unseen = () if now is self._imported else now.names - self._imported.names - self._outline.modules
        loaded = sys.modules.copy() if unseen else sys.modules
        new = [name for name in loaded if name in unseen] if unseen else []
        unknown = [name for name in said.imports if name in loaded and name not in self._outline.modules]
        named = [name for name in new if name in said.imports or name in said.words or is_users(loaded[name])]
        return [name for name in dict.fromkeys(named + unknown) if module_vars(loaded[name]).get("__spec__")]

    def _classes_of(self, imports: list[str]) -> list[type]:
        """The classes of newly imported modules that the cell names."""
        members = (module_vars(sys.modules[name]) for name in imports)
        named = (found[word] for found in members for word in self._outline.mentions.words & found.keys())
        return [cls for cls in named if type(cls) is type and self._graph.origins.address(cls)]

    def _cautions(self, batches: list[Batch]) -> Iterator[tuple[int, CannotTravelError]]:
        for batch in batches:
            for number in batch.numbers if batch.kind.defines("caution") else ():
                if caution := batch.kind.caution(self._graph.table.objects[number]):
                    yield number, caution


def arrive(scope: Scope, packed: PackedMessage) -> ChildSide:
    """In a fresh child: make the kernel's objects, and put them in their places."""
    with collection_paused():
        (message, outline, owned, kernel), _, meter = unpack(packed)
        memory = OtherMemory(kernel[0], os.dup(kernel[1].fd)) if kernel else None
        decoder = Decoder(message, Graph(scope, Table(scope.fixed_objects()), Origins(scope)), memory, meter)
        decoder.reserve(cuda.Patience(_PATIENCE))
        decoder.run()
        extras, lost = bindings.bind(scope, message.bindings.column(decoder.objects).rows())
        objects, failures = decoder.objects, decoder.failures
        graph = Graph(scope, Table(objects), Origins(scope))
        originals: Originals = {}
        for batch in message.batches:
            if members := [objects[number] for number in batch.numbers if number not in failures]:
                graph.watch(batch.kind, members)
            for number, payload in zip(batch.numbers, batch.payloads or (), strict=False):
                if payload and not isinstance(payload, Inside):
                    originals[number] = payload.pieces[0][1] if isinstance(payload, Pieces) else payload
        owners = [objects[number] for number in owned if number not in failures]
        child_side = ChildSide(InitialState(graph, originals, Comparer(memory)), outline, owners, extras)
        named = name_problems(failures, message, objects, (), scope.variables(), {})
        child_side.absent = [objects[number] for number, error in failures.items() if error.what]
        for absent, (_, names) in zip(child_side.absent, named, strict=True):
            absence_of(absent).names = tuple(names)
        child_side.notices = lost
        age_objects()
        return child_side
