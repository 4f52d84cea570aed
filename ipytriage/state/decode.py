"""Make and patch the objects of a message, in an order that lets each one be built.

Most objects are made empty and filled later, which copes with any cycle. They are done first, a whole batch
at a time where that is possible. Those that look inside their parts, or hash them, follow depth first.
Nothing here recurses, and an object that fails costs only itself: a patch that fails is undone. Tensors' memory
is the exception. All of it is taken before anything is patched, and if some is lacking, nothing is.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count, repeat
from operator import not_
from typing import Any

from ..common.logs import suppress
from . import cuda
from .graph import Graph
from .handlers.base import CannotTravelError, Column, Kind, Parts
from .handlers.containers import Container, Tuple
from .handlers.instances import Bare, Instance
from .handlers.opaque import REMEDY, Placeholder, absence_of
from .handlers.torch_storages import Storage
from .memory import OtherMemory, window
from .message import Batch, Message, Packed
from .origins import resolve
from .packing import Meter
from .payloads import Inside, Payload, load
from .scope import StateError


@dataclass(slots=True)
class _Node:
    number: int
    kind: Kind
    recipe: Packed
    contents: Packed
    payload: Payload
    filled: bool = False
    released: bool = False  # Its turn has come, if it had to wait for one.
    missing: list[int] = field(default_factory=list)  # The parts that it is waiting for.

    def needs(self) -> list[int]:
        return (
            [*self.recipe.numbers, self.payload.owner]
            if type(self.payload) is Inside
            else self.recipe.numbers
        )


class Decoder:
    def __init__(self, message: Message, graph: Graph, kernel: OtherMemory | None, meter: Meter) -> None:
        known = graph.table.objects
        self.objects = known + [None] * (message.count - len(known))
        self.failures: dict[int, CannotTravelError] = {}
        self.replaced: dict[int, Any] = {}  # The old objects.
        self._message, self._known, self._kernel, self._meter = message, len(known), kernel, meter
        self._unmade = set(range(len(known), message.count))
        self._nodes: dict[int, _Node] = {}
        self._plain: list[tuple[Batch, list[int]]] = []  # Rows that are done, but that lead to other objects.
        # Of the objects that have blocks, since a new object may lie inside one.
        self._kinds = {graph.table.numbers[id(obj)]: kind for kind, obj in graph.members("block")}
        self._waiting: dict[int, list[_Node]] = defaultdict(list)
        self._retries: list[_Node] = []
        self._graph = graph
        self._reserved: set[int] = set()
        self._touched: set[int] = set()  # The known objects that a patch has begun on.

    def reserve(self, patience: cuda.Patience) -> None:
        """Before `run`: make the new storages and grow the known ones, or raise StateError and change nothing."""
        batches = (batch for batch in self._message.batches if type(batch.kind) is Storage)
        grown, device = [], "cpu"
        try:
            for node in (node for batch in batches for node in _nodes_of(batch, None)):
                if node.number < self._known:
                    storage, size = self.objects[node.number], node.contents.atoms[0]
                    if size > (old := storage.nbytes()):
                        device = str(storage.device)
                        grown.append((patience.allocate(device, storage.resize_, size), old))
                elif not isinstance(node.payload, Inside):
                    device = node.recipe.atoms[1]
                    patience.allocate(device, self._make, node)
                    self._fill(node)
                    self._reserved.add(node.number)
        except Exception as error:
            cause = cuda.brief(error)
        else:
            self._unmade -= self._reserved
            return
        del self.objects[self._known :]
        for storage, size in grown:
            with suppress(RuntimeError):  # One that is too large does no harm.
                storage.resize_(size)
        raise StateError(f"its tensors could not be put on {device} ({cause})")

    def run(self) -> None:
        for batch in self._message.batches:
            if batch.kind.sealed:
                self._unmade.update(batch.numbers)  # A known one may be replaced.
            if batch.kind.defines("block"):
                self._kinds.update(dict.fromkeys(batch.numbers, batch.kind))
        plain = list(map(self._make_all, self._message.batches))
        for batch, is_made in zip(self._message.batches, plain, strict=True):
            self._nodes.update(
                (node.number, node) for node in _nodes_of(batch, self._fill_all(batch) if is_made else None)
            )
        for number in self._reserved:
            self._nodes[number].filled = True
        for node in self._nodes.values():
            self._advance(node)
        self._release_in_order()
        for node in self._nodes.values():
            if node.number in self._unmade:
                self._fail(node, CannotTravelError("an object that is needed to make itself", REMEDY))
                self._wake(node.number)
        for node in self._retries:
            self._attempt(node, self._fill)
        for node in self._nodes.values():
            if node.kind.defines("complete") and node.number not in self.failures:
                self._attempt(node, self._complete)

    def _make_all(self, batch: Batch) -> bool:
        """Make a batch of plain containers at once."""
        kind, homes = batch.kind, self._message.homes
        if not isinstance(kind, Container) or batch.recipes.numbers:
            return False
        if (made := kind.make_all(batch.recipes.atoms, len(batch.numbers))) is None:
            return False
        if batch.numbers[0] >= self._known:
            for number, obj in zip(batch.numbers, made, strict=True):
                self.objects[number] = obj
            for number in filter(homes.__contains__, batch.numbers) if homes else ():
                contents = kind.contents(self.objects[number])
                self._adopt(number)
                if not any(batch.contents.lengths):  # It came ready made.
                    kind.fill(self.objects[number], contents)
            self._unmade.difference_update(batch.numbers)
        return True

    def _fill_all(self, batch: Batch) -> list[int]:
        """Fill those of a batch that need not wait, and return the rows of the rest."""
        kind, column = batch.kind, batch.contents.column(self.objects)
        holding, late = batch.contents.rows_holding(), batch.contents.rows_holding(self._unmade)
        if holding and kind.defines("hashes"):
            rows = compress(enumerate(column.rows()), map((holding - late).__contains__, count()))
            late.update(index for index, row in rows if kind.hashes(row))
        objects = list(map(self.objects.__getitem__, batch.numbers))
        if late:
            ready = list(map(not_, map(late.__contains__, range(len(objects)))))
            parts = compress(column.parts, chain.from_iterable(map(repeat, ready, column.lengths)))
            objects, column = (
                list(compress(objects, ready)),
                Column(list(parts), list(compress(column.lengths, ready))),
            )
        kind.fill_all(objects, column)
        self._plain.append((batch, sorted(holding - late)))
        return sorted(late)

    def _advance(self, first: _Node) -> None:
        """Make and fill a node as far as it can be now, and then whatever waited for it."""
        pending = [first]
        while pending:
            node = pending.pop()
            if node.number in self._unmade:
                if (node.kind.eager and not node.released) or self._waits(node, node.needs()):
                    continue
                self._attempt(node, self._make)
                self._unmade.discard(node.number)
                pending += self._waiting.pop(node.number, ())
            if node.filled or node.number in self.failures or self._waits(node, node.contents.numbers):
                continue
            if node.released or not self._fills_late(node):
                node.filled = True
                try:
                    self._fill(node)
                except Exception:  # In a cycle, a part may not be complete yet.
                    self._retries.append(node)

    def _wake(self, number: int) -> None:
        for node in self._waiting.pop(number, ()):
            self._advance(node)

    def _waits(self, node: _Node, numbers: list[int]) -> bool:
        # A long list may be woken by each of its items, so it goes on from where it last stopped.
        missing = node.missing
        while missing and missing[-1] not in self._unmade:
            missing.pop()
        if not missing:
            missing += filter(self._unmade.__contains__, numbers)
        if missing:
            self._waiting[missing[-1]].append(node)
        return bool(missing)

    def _fills_late(self, node: _Node) -> bool:
        kind = node.kind
        return kind.eager or (kind.defines("hashes") and kind.hashes(node.contents.parts(self.objects)))

    def _release_in_order(self) -> None:
        left = [node for node in self._nodes.values() if not node.filled and node.number not in self.failures]
        if not left:
            return
        links = {node.number: node for plain in self._plain for node in _nodes_of(*plain)} | self._nodes
        for root in left:
            stack: list[tuple[_Node | None, Iterator[int]]] = [(None, iter([root.number]))]
            while stack:
                node, parts = stack[-1]
                if following := next((links.pop(number) for number in parts if number in links), None):
                    stack.append((following, self._parts_of(following)))
                    continue
                stack.pop()
                if node and node.number in self._nodes:
                    node.released = True
                    self._advance(node)

    def _parts_of(self, node: _Node) -> Iterator[int]:
        yield from node.needs()
        # Made before its contents are visited, since they may refer back to it.
        if node.kind.eager and node.number in self._unmade and self._unmade.isdisjoint(node.needs()):
            self._attempt(node, self._make)
            self._unmade.discard(node.number)
            self._wake(node.number)
        yield from node.contents.numbers

    def _make(self, node: _Node) -> None:
        number, kind, recipe = node.number, node.kind, node.recipe.parts(self.objects)
        if not isinstance(kind, Tuple):
            for part in recipe:
                if type(part) is Placeholder:
                    raise absence_of(part).reason
        if number < self._known:
            old = self.objects[number]
            if (new := kind.renew(old, *recipe)) is not old:
                self.objects[number], self.replaced[number] = new, old
        elif isinstance(node.payload, Inside):
            owner = self.objects[node.payload.owner]
            block = self._kinds[node.payload.owner].block(owner)
            assert block is not None
            memory = window(owner, block.address + node.payload.offset, node.payload.size)
            self.objects[number] = kind.lodge(memory, *recipe)
        else:
            self.objects[number] = kind.make(*recipe)
            base = kind.base if type(kind) is Instance else kind
            if number in self._message.homes and isinstance(base, (Container, Bare)):
                self._adopt(number)

    def _adopt(self, number: int) -> None:
        """Fill a module's own copy of an object, which its functions may hold, instead of a new one."""
        try:
            own = resolve(*self._message.homes[number])
        except (AttributeError, ImportError):
            return
        if type(own) is type(self.objects[number]):
            self.objects[number] = own

    def _fill(self, node: _Node) -> None:
        obj = self.objects[node.number]
        if node.number < self._known:
            node.kind.check_memory(obj)
            self._touched.add(node.number)
        node.kind.fill(obj, node.contents.parts(self.objects))
        if node.payload and (block := node.kind.block(obj)):
            load(block, node.payload, self._kernel, self._meter)

    def _complete(self, node: _Node) -> None:
        node.kind.complete(self.objects[node.number], node.contents.parts(self.objects))

    def _attempt(self, node: _Node, step: Callable[[_Node], None]) -> None:
        try:
            step(node)
        except CannotTravelError as error:
            self._fail(node, error.with_traceback(None))
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
            self._fail(node, CannotTravelError(f"an object that could not be rebuilt ({cause})", REMEDY))

    def _fail(self, node: _Node, error: CannotTravelError) -> None:
        if node.number < self._known:
            intact = node.number not in self._touched or self._undo(node)
            error = CannotTravelError(error.what, error.remedy, "not-updated" if intact else "half-updated")
        else:
            self.objects[node.number] = Placeholder(error)
        self.failures[node.number] = error
        self._unmade.discard(node.number)

    def _undo(self, node: _Node) -> bool:
        """Give an object the contents that it had when it was sent. Raw bytes and pickled state are not kept."""
        obj = self.objects[node.number]
        if node.payload or id(obj) not in self._before:
            return False
        kind, contents = self._before[id(obj)]
        try:
            kind.fill(obj, contents)
            kind.complete(obj, contents)
        except Exception:
            return False
        return True

    @functools.cached_property
    def _before(self) -> dict[int, tuple[Kind, Parts]]:
        groups = (group for kind, group in self._graph.groups.items() if not kind.sealed)
        return {id(obj): (group.kind, contents) for group in groups for obj, contents in group.rows()}


def _nodes_of(batch: Batch, rows: Sequence[int] | None) -> Iterator[_Node]:
    rows = range(len(batch.numbers)) if rows is None else rows
    for row, recipe, contents in zip(
        rows, batch.recipes.split(rows), batch.contents.split(rows), strict=True
    ):
        yield _Node(
            batch.numbers[row], batch.kind, recipe, contents, batch.payloads[row] if batch.payloads else None
        )
