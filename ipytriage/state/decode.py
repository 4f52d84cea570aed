"""Make and patch the objects of a message, in an order that lets each one be built.

Most objects are made empty and filled later, which copes with any cycle. They are done first, a whole batch
at a time where that is possible. Those that look inside their parts, or hash them, follow depth first.
Nothing here recurses, and an object that fails costs only itself: a patch that fails is undone. Tensors' memory
is the exception. All of it is taken before anything is patched, and if some is lacking, nothing is.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count, repeat
from operator import not_
from typing import Any

from ..common.logs import log_exception, suppress
from ..compat.checks import UnsupportedVersionError
from . import cuda
from .graph import Graph
from .handlers.base import CannotTravelError, Column, Handler, Parts
from .handlers.containers import Container, Tuple
from .handlers.instances import Bare, Instance
from .handlers.opaque import REMEDY, UNSUPPORTED, Placeholder, absence_of
from .handlers.torch_storages import Storage
from .memory import OtherMemory, window
from .message import Batch, Message, Packed
from .notices import Problem
from .origins import resolve
from .packing import Meter
from .payloads import Inside, Payload, load
from .scope import StateError


@dataclass(slots=True)
class _Node:
    number: int
    handler: Handler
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
        self.replaced: dict[int, Any] = {}  # The objects that were replaced, by number.
        self._message, self._known, self._kernel, self._meter = message, len(known), kernel, meter
        self._unmade = set(range(len(known), message.count))
        self._nodes: dict[int, _Node] = {}
        # These rows are filled already, but lead to other objects.
        self._plain: list[tuple[Batch, list[int]]] = []
        # Keep the handler of each object that has a block, since a new object may lie inside it.
        self._handlers = {graph.table.numbers[id(obj)]: handler for handler, obj in graph.members("block")}
        self._waiting: dict[int, list[_Node]] = defaultdict(list)
        self._retries: list[_Node] = []
        self._graph = graph
        self._reserved: set[int] = set()
        self._touched: set[int] = set()  # The known objects that a patch has begun on.

    def reserve(self, allocator: cuda.RetryingAllocator) -> None:
        """Make the new storages and grow the known ones before `run`, or raise StateError and change nothing."""
        batches = (batch for batch in self._message.batches if type(batch.handler) is Storage)
        grown, device = [], "cpu"
        try:
            for node in (node for batch in batches for node in _nodes_of(batch, None)):
                if node.number < self._known:
                    storage, size = self.objects[node.number], node.contents.atoms[0]
                    if size > (old := storage.nbytes()):
                        device = str(storage.device)
                        grown.append((allocator.allocate(device, storage.resize_, size), old))
                elif not isinstance(node.payload, Inside):
                    device = node.recipe.atoms[1]
                    allocator.allocate(device, self._make, node)
                    self._fill(node)
                    self._reserved.add(node.number)
        except Exception as error:
            log_exception(error)
            cause = cuda.brief(error)
        else:
            self._unmade -= self._reserved
            return
        del self.objects[self._known :]
        for storage, size in grown:
            with suppress(RuntimeError):  # A storage that stays too large does no harm.
                storage.resize_(size)
        raise StateError(f"its tensors could not be put on {device} ({cause})")

    def run(self) -> None:
        for batch in self._message.batches:
            if batch.handler.sealed:
                self._unmade.update(batch.numbers)  # A known object may be replaced.
            if batch.handler.defines("block"):
                self._handlers.update(dict.fromkeys(batch.numbers, batch.handler))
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
            if node.handler.defines("complete") and node.number not in self.failures:
                self._attempt(node, self._complete)

    def name_problems(
        self, problems: Mapping[int, CannotTravelError], variables: Mapping[str, object]
    ) -> dict[int, Problem]:
        """Find the variables that lead to each of these objects. A problem that needs no notice is left out."""
        problems = {number: error for number, error in problems.items() if error.what}
        if not problems:
            return {}
        numbers = {id(obj): number for number, obj in (*enumerate(self.objects), *self.replaced.items())}
        parents: dict[int, list[int]] = defaultdict(list)
        sent = set()
        for batch in self._message.batches:
            sent.update(batch.numbers)
            for node in _nodes_of(batch, None):
                for part in (*node.recipe.numbers, *node.contents.numbers):
                    parents[part].append(node.number)
        for group in self._graph.groups.values():
            for (obj, contents), recipe in zip(group.rows(), group.recipes.rows(), strict=True):
                if (number := numbers.get(id(obj), -1)) not in sent:
                    for part in filter(None, map(numbers.get, map(id, (*recipe, *contents)))):
                        parents[part].append(number)
        names: dict[int, list[str]] = defaultdict(list)
        for name, value in variables.items():
            if id(value) in numbers:
                names[numbers[id(value)]].append(name)
        return {
            number: (error, _nearest_variables(number, parents, names)) for number, error in problems.items()
        }

    def name_placeholders(self, problems: Mapping[int, Problem]) -> None:
        """Tell each new placeholder which variables hold it, for the error that it raises."""
        for number in problems.keys() & self.failures.keys():
            if type(self.objects[number]) is Placeholder:
                absence_of(self.objects[number]).names = tuple(problems[number][1])

    def _make_all(self, batch: Batch) -> bool:
        """Make a batch of plain containers at once."""
        handler, homes = batch.handler, self._message.homes
        if not isinstance(handler, Container) or batch.recipes.numbers:
            return False
        if (made := handler.make_all(batch.recipes.atoms, len(batch.numbers))) is None:
            return False
        if batch.numbers[0] >= self._known:
            for number, obj in zip(batch.numbers, made, strict=True):
                self.objects[number] = obj
            for number in filter(homes.__contains__, batch.numbers) if homes else ():
                contents = handler.contents(self.objects[number])
                self._adopt(number)
                if not any(batch.contents.lengths):  # It arrived with its contents, as `Records` do.
                    handler.fill(self.objects[number], contents)
            self._unmade.difference_update(batch.numbers)
        return True

    def _fill_all(self, batch: Batch) -> list[int]:
        """Fill the objects of a batch that need not wait, and return the rows of the others."""
        handler, column = batch.handler, batch.contents.column(self.objects)
        holding, late = batch.contents.rows_holding(), batch.contents.rows_holding(self._unmade)
        if holding and handler.defines("hashes"):
            rows = compress(enumerate(column.rows()), map((holding - late).__contains__, count()))
            late.update(index for index, row in rows if handler.hashes(row))
        objects = list(map(self.objects.__getitem__, batch.numbers))
        if late:
            ready = list(map(not_, map(late.__contains__, range(len(objects)))))
            parts = compress(column.parts, chain.from_iterable(map(repeat, ready, column.lengths)))
            objects, column = (
                list(compress(objects, ready)),
                Column(list(parts), list(compress(column.lengths, ready))),
            )
        handler.fill_all(objects, column)
        self._plain.append((batch, sorted(holding - late)))
        return sorted(late)

    def _advance(self, first: _Node) -> None:
        """Make and fill a node as far as it can be now, and then whatever waited for it."""
        pending = [first]
        while pending:
            node = pending.pop()
            if node.number in self._unmade:
                if (node.handler.eager and not node.released) or self._waits(node, node.needs()):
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
                except Exception as error:  # In a cycle, a part may not be complete yet.
                    log_exception(error)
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
        handler = node.handler
        return handler.eager or (
            handler.defines("hashes") and handler.hashes(node.contents.parts(self.objects))
        )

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
        # Make the object before its contents, since they may refer back to it.
        if node.handler.eager and node.number in self._unmade and self._unmade.isdisjoint(node.needs()):
            self._attempt(node, self._make)
            self._unmade.discard(node.number)
            self._wake(node.number)
        yield from node.contents.numbers

    def _make(self, node: _Node) -> None:
        number, handler, recipe = node.number, node.handler, node.recipe.parts(self.objects)
        if not isinstance(handler, Tuple):
            for part in recipe:
                if type(part) is Placeholder:
                    raise absence_of(part).reason
        if number < self._known:
            old = self.objects[number]
            if (new := handler.renew(old, *recipe)) is not old:
                self.objects[number], self.replaced[number] = new, old
        elif isinstance(node.payload, Inside):
            owner = self.objects[node.payload.owner]
            block = self._handlers[node.payload.owner].block(owner)
            assert block is not None
            memory = window(owner, block.address + node.payload.offset, node.payload.size)
            self.objects[number] = handler.make_inside(memory, *recipe)
        else:
            self.objects[number] = handler.make(*recipe)
            base = handler.base if type(handler) is Instance else handler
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
            node.handler.check_memory(obj)
            self._touched.add(node.number)
        node.handler.fill(obj, node.contents.parts(self.objects))
        if node.payload and (block := node.handler.block(obj)):
            load(block, node.payload, self._kernel, self._meter)

    def _complete(self, node: _Node) -> None:
        node.handler.complete(self.objects[node.number], node.contents.parts(self.objects))

    def _attempt(self, node: _Node, step: Callable[[_Node], None]) -> None:
        try:
            step(node)
        except CannotTravelError as error:
            self._fail(node, error.with_traceback(None))
        except UnsupportedVersionError as error:
            self._fail(node, CannotTravelError(UNSUPPORTED, str(error)))
        except (Exception, SystemExit) as error:
            log_exception(error)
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
        """Restore an object's earlier contents, and say if that worked.

        Raw bytes and pickled state were not kept, and so cannot be restored.
        """
        obj = self.objects[node.number]
        if node.payload or id(obj) not in self._before:
            return False
        handler, contents = self._before[id(obj)]
        try:
            handler.fill(obj, contents)
            handler.complete(obj, contents)
        except Exception as error:
            log_exception(error)
            return False
        return True

    @functools.cached_property
    def _before(self) -> dict[int, tuple[Handler, Parts]]:
        groups = (group for handler, group in self._graph.groups.items() if not handler.sealed)
        return {id(obj): (group.handler, contents) for group in groups for obj, contents in group.rows()}


def _nodes_of(batch: Batch, rows: Sequence[int] | None) -> Iterator[_Node]:
    rows = range(len(batch.numbers)) if rows is None else rows
    for row, recipe, contents in zip(
        rows, batch.recipes.split(rows), batch.contents.split(rows), strict=True
    ):
        yield _Node(
            batch.numbers[row],
            batch.handler,
            recipe,
            contents,
            batch.payloads[row] if batch.payloads else None,
        )


def _nearest_variables(
    number: int, parents: Mapping[int, Sequence[int]], names: Mapping[int, Sequence[str]]
) -> list[str]:
    """The nearest variables that lead to an object. IPython's own, such as `_`, count only as a last resort."""
    level, seen, hidden = {number}, {number}, list[str]()
    while level:
        found = sorted(name for held in level for name in names.get(held, ()))
        if shown := [name for name in found if not name.startswith("_") and name != "Out"]:
            return shown
        hidden = hidden or found
        level = {parent for held in level for parent in parents.get(held, ())} - seen
        seen |= level
    return hidden
