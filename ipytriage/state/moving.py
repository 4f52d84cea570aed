"""Moves all the variables to a process that is to take this one's place. Nothing comes back."""

import ast
import contextlib
import functools
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..common.logs import log
from . import bindings, cuda, mentions
from .decode import Decoder
from .graph import Graph
from .handlers.base import CannotTravelError
from .handlers.opaque import NOT_MOVED, Placeholder, absence_of
from .handlers.stdlib_ctypes import dangling_pointers
from .handlers.torch_storages import Storage
from .kernel_side import KernelSide
from .memory import Block, OtherMemory
from .message import Message
from .notices import Problem, StateNotice
from .origins import import_all as import_quietly
from .origins import is_users, silence
from .packing import PackedMessage, unpack
from .payloads import Payload, pieces_of
from .scope import Scope, StateError, collection_paused

_LONGEST_QUOTE = 60
_PARTLY_MOVED = {
    "graph-cut": "Its value was moved, but backward() cannot go through it.",
    "not-updated": "That transaction was rolled back.",
    "raw-pointer": "It points into the old process, so do not use it.",
}
_ON_HOST = (
    "The GPU's tensors are on the CPU now, because {}. Free that device's memory, and move them back with "
    "`.cuda()`."
)
# What becomes of tensors for which a device has no room.
IfFull = Literal["raise", "use the host", "leave out"]


@dataclass(frozen=True)
class Manifest:
    """What the new process is reported besides the packed variables."""

    libraries: list[str]  # The modules that the cells imported, in order.
    own_modules: list[str]  # The imported modules that the user wrote.
    cautions: dict[int, CannotTravelError]  # What objects lose on the way, by their numbers.
    addresses: list[Problem]


class Move(KernelSide):
    """The old process's side of a move. It changes nothing, and `rollback` must follow if the process goes on."""

    def __init__(self, scope: Scope, extras: Mapping[str, Any], outlives_sender: bool) -> None:
        """With `outlives_sender` the message holds every byte. Otherwise large blocks are read from this process."""
        self._outlives_sender = outlives_sender
        cells = [source for source, _ in _cells(scope.history)]
        # All the cells together name every library whose settings count, and `globals` reaches every variable.
        with collection_paused():
            super().__init__(scope, "get_ipython; globals", extras, None)
            for source in cells:
                self._reach.mentions.add(mentions.in_source(source))
            self._reach.explore([])

    def sizes(self) -> tuple[int, int]:
        """The bytes of the arrays and tensors that belong on the host, and of those that belong on a device."""
        sizes = [0, 0]
        for handler, obj in self._graph.members("block"):
            if (block := handler.block(obj)) and not block.external and not block.borrowed:
                sizes[str(getattr(obj, "device", "cpu")) != "cpu"] += block.size
        return sizes[0], sizes[1]

    def manifest(self) -> Manifest:
        """Describe what was packed. Call this after `pack`."""
        named = self._reach.mentions.imports
        modules = {name: module for name, module in sys.modules.copy().items() if name in named}
        return Manifest(
            [name for name, module in modules.items() if not is_users(module)],
            [name for name, module in modules.items() if is_users(module)],
            self._graph.cautions(),
            dangling_pointers(self._scope.variables()) if self.uses_native_library else [],
        )

    def _carry(self, block: Block) -> Payload:
        return pieces_of(block) if self._outlives_sender else super()._carry(block)


def import_all(names: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The old process has shown the warnings.
        import_quietly(names)


def settle(
    scope: Scope, packed: PackedMessage, manifest: Manifest, if_full: IfFull
) -> tuple[dict[str, Any], list[StateNotice]]:
    """Make the variables in the new process. Return the extras, and notices of what did not arrive."""
    import_all(manifest.own_modules)
    with collection_paused(), silence():
        (message, _, _, sender), buffers, meter = unpack(packed)
        memory = OtherMemory(sender[0], sender[1].fd) if sender else None
        graph, notices = Graph(scope), []
        decoder = Decoder(message, graph, memory, meter)
        with contextlib.closing(buffers):
            try:
                if if_full != "leave out":
                    decoder.reserve(cuda.RetryingAllocator(cuda.PATIENCE))
            except StateError as shortage:
                if if_full == "raise":
                    raise
                log("the GPU has no room, so the tensors go to the host")
                notices.append(StateNotice("moved-to-host", (), _ON_HOST.format(shortage)))
                decoder = Decoder(_for_host(message), graph, memory, meter)
            decoder.run()
        objects = decoder.objects
        extras, lost = bindings.bind(scope, message.bindings.column(objects).rows())
        failures = {number: error for number, error in decoder.failures.items() if error.what}
        named = decoder.name_problems({**manifest.cautions, **failures}, scope.variables())
        decoder.name_placeholders(named)
    defining = _DefiningCells(scope.history)
    for number, (error, names) in named.items():
        if type(objects[number]) is Placeholder:
            absence_of(objects[number]).reason = CannotTravelError(
                error.what, defining.remedy(names), NOT_MOVED
            )
    notices += _describe([*named.values(), *manifest.addresses], defining)
    # Drop the remedy from these notices, since it is meant for an isolated cell.
    notices += [replace(one, text=one.text.partition(" Make it in")[0]) for one in lost]
    return extras, notices


def _for_host(message: Message) -> Message:
    for batch in message.batches:
        if type(batch.handler) is Storage:
            atoms = batch.recipes.atoms
            atoms[:] = ["cpu" if type(atom) is str and atom != "meta" else atom for atom in atoms]
    return message


def _describe(problems: Iterable[Problem], defining: "_DefiningCells") -> Iterator[StateNotice]:
    """Give one notice for the variables that have the same fault and come from the same cells.

    IPython's own variables get none.
    """
    groups: dict[tuple[str, str, tuple[int, ...]], list[str]] = defaultdict(list)
    reported = set()
    for error, names in sorted(problems, key=lambda problem: problem[0].code in _PARTLY_MOVED):
        for name in names:
            if name not in reported and not re.fullmatch(r"_+\d*|Out|_oh", name):
                reported.add(name)
                ending = _PARTLY_MOVED.get(error.code, "It could not be moved.")
                groups[error.what, ending, tuple(defining.cells(name))].append(name)
    for (what, ending, _), names in groups.items():
        subject = ", ".join(f"`{name}`" for name in names) + (" each" if len(names) > 1 else "")
        yield StateNotice(
            NOT_MOVED, tuple(names), f"{subject} held {what}. {ending} {defining.remedy(names)}"
        )


class _DefiningCells:
    """Finds the cells that made a variable: the last to bind it, and the later ones that put something in it."""

    def __init__(self, history: Sequence[str]) -> None:
        self._history = history

    def cells(self, name: str) -> dict[int, str]:
        """The cells that made a variable, by number, each with the line that did it."""
        return self._found.get(name, {})

    def remedy(self, names: Sequence[str]) -> str:
        cells = self.cells(names[0]) if names else None
        if not cells:
            return "Run the code that made it again."
        listed = " and ".join(f"cell [{number}] (`{line}`)" for number, line in list(cells.items())[:3])
        return f"It was made by {listed}. Run that again."

    @functools.cached_property
    def _found(self) -> dict[str, dict[int, str]]:
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for number, cell in enumerate(self._history):
            for source, tree in _cells([cell]):
                lines = source.splitlines()
                for node in _outside_functions(tree):
                    name, binds = _target(node)
                    if name and binds:
                        found[name].clear()
                    if name:
                        found[name].setdefault(number, _shortened(lines[getattr(node, "lineno", 1) - 1]))
        return found


def _cells(history: Iterable[str]) -> Iterator[tuple[str, ast.Module]]:
    """Parse the cells that are valid Python, and the code that they give to magics such as `%%isolate`."""
    for source in history:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            continue
        yield source, tree
        for node in tree.body:
            match node:
                case ast.Expr(
                    ast.Call(
                        ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [*_, ast.Constant(str(code))]
                    )
                ):
                    yield from _cells([re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", code)])


def _outside_functions(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        if not isinstance(
            node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
        ):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _target(node: ast.AST) -> tuple[str | None, bool]:
    """The variable that a node binds or fills, and whether it binds it."""
    match node:
        case (
            ast.Name(name, ast.Store())
            | ast.FunctionDef(name)
            | ast.AsyncFunctionDef(name)
            | ast.ClassDef(name)
        ):
            return name, True
        case ast.alias(name, other):
            return other or name.partition(".")[0], True
        case (
            ast.Attribute(inner, _, ast.Store())
            | ast.Subscript(inner, _, ast.Store())
            | ast.Call(ast.Attribute(inner, "append" | "add" | "extend" | "update"))
        ):
            while isinstance(inner, (ast.Attribute, ast.Subscript)):
                inner = inner.value
            return getattr(inner, "id", None), False
    return None, False


def _shortened(line: str) -> str:
    line = line.strip().replace("`", "'")
    return line if len(line) <= _LONGEST_QUOTE else f"{line[: _LONGEST_QUOTE - 1]}…"
