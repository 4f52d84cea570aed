"""Reads the user's source to find which values a frame's statement uses, and which lines made them.

None of the user's code is run. Values are reached through names, stored attributes and plain containers.
"""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import linecache
import re
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.user_code import is_user_file
from ...compat.torch_inspection import MODULE_TABLES
from ...report import Frame

BINDS, ADDS = 1, 2  # What a statement can do to a variable, in order of strength.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_PATHS = (ast.Name, ast.Attribute, ast.Subscript)
_ADDING = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "write"}
)
# These leave their memory uninitialised.
_ALLOCATING = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})
_MAGIC = re.compile(r"^(\s*)(?:%timei?t? +(?!-)|(?:\w+ *= *)?[%!].*)")


@dataclass(frozen=True)
class FrameStatement:
    file: str
    node: ast.stmt
    in_loop: bool = False

    @property
    def frame(self) -> Frame:
        return frame_at(self.file, self.node.lineno)


def frame_at(file: str, line: int) -> Frame:
    return Frame("python", None, file, line, linecache.getline(file, line).strip() or None, user=True)


_trees: dict[str, tuple[list[str], ast.Module]] = {}


def tree_of(file: str) -> ast.Module:
    """Parse a file, or reuse its tree. linecache makes a new list of lines whenever the file changes."""
    lines = linecache.getlines(file)
    if file not in _trees or _trees[file][0] is not lines:
        _trees[file] = lines, _parse("".join(lines))
    return _trees[file][1]


@functools.lru_cache(maxsize=64)
def _parse(source: str) -> ast.Module:
    """A cell's text may hold magics, which are blanked if it does not parse with them."""
    plain = "\n".join(_MAGIC.sub(_without_magic, line) for line in source.split("\n"))
    for text in (source, plain):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            continue
    return ast.Module([], [])


def _without_magic(match: re.Match[str]) -> str:
    return match[1] if match[0].lstrip().startswith("%time") and match[0].endswith(" ") else f"{match[1]}pass"


def nodes_of_function(scope: ast.AST, line: int) -> list[ast.AST]:
    """The nodes of the innermost function around the line, without those of the functions inside it."""
    nodes, pending = [], list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if not isinstance(node, _FUNCTIONS):
            nodes.append(node)
            pending.extend(ast.iter_child_nodes(node))
        elif node.lineno <= line <= (node.end_lineno or 0):
            return nodes_of_function(node, line)
    return nodes


def evaluate(node: ast.expr, frame: types.FrameType) -> Any:
    """Return an expression's value, or None if finding it would run code."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        number = evaluate(node.operand, frame)
        return -number if type(number) is int else None
    if isinstance(node, ast.Name):
        variables = frame.f_locals
        return variables[node.id] if node.id in variables else frame.f_globals.get(node.id)
    if isinstance(node, ast.Attribute):
        return _attribute(evaluate(node.value, frame), node.attr)
    if isinstance(node, ast.Subscript):
        container, key = evaluate(node.value, frame), evaluate(node.slice, frame)
        if issubclass(type(container), dict) and type(key) in (int, str):
            return dict.get(container, key)
        is_sequence = type(container) in (list, tuple, collections.deque)
        if is_sequence and type(key) is int and -len(container) <= key < len(container):
            return container[key]
    return None


def _attribute(owner: Any, name: str) -> Any:
    value = inspect.getattr_static(owner, name, None) if owner is not None else None
    if type(value) is types.MemberDescriptorType:
        return getattr(owner, name, None)
    if value is None and owner is not None:
        tables = (inspect.getattr_static(owner, table, None) for table in MODULE_TABLES)
        return next((table[name] for table in tables if isinstance(table, dict) and name in table), None)
    return value


def statement_at(file: str, line: int) -> ast.stmt | None:
    return _statement_on(tree_of(file), line)


@functools.lru_cache(maxsize=4096)
def _statement_on(tree: ast.Module, line: int) -> ast.stmt | None:
    around = (n for n in ast.walk(tree) if isinstance(n, ast.stmt))
    return max((n for n in around if n.lineno <= line <= (n.end_lineno or 0)), key=_depth, default=None)


def _depth(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def paths_at(file: str, line: int) -> dict[str, ast.expr]:
    """The names, attributes and items in the statement on a line, by their text. A block's body is left out."""
    return _paths_of(statement_at(file, line))


@functools.lru_cache(maxsize=4096)
def _paths_of(statement: ast.stmt | None) -> dict[str, ast.expr]:
    parts = ast.iter_child_nodes(statement) if statement else ()
    return paths_in(part for part in parts if not isinstance(part, (ast.stmt, ast.excepthandler)))


def paths_in(parts: Iterable[ast.AST]) -> dict[str, ast.expr]:
    found = [node for part in parts for node in ast.walk(part) if isinstance(node, _PATHS)]
    paths: dict[str, ast.expr] = {}
    # A path that is both read and written counts as read.
    for node in sorted(found, key=lambda node: isinstance(node.ctx, ast.Store)):
        paths.setdefault(ast.unparse(node), node)
    return paths


def values_of(paths: dict[str, ast.expr], frame: types.FrameType) -> dict[str, Any]:
    values = ((text, evaluate(node, frame)) for text, node in paths.items())
    return {text: value for text, value in values if value is not None}


def operands(frame: types.FrameType) -> dict[str, Any]:
    """The values that the frame's statement reads. If it reads only a known part of a value, that part is given."""
    paths = paths_at(frame.f_code.co_filename, frame.f_lineno or 0)
    values = values_of({text: node for text, node in paths.items() if _is_read(node, frame)}, frame)
    parts = (paths[text] for text, value in values.items() if not _is_method(value))
    wholes = {ast.unparse(node.value) for node in parts if isinstance(node, (ast.Attribute, ast.Subscript))}
    return {text: value for text, value in values.items() if text not in wholes and not _is_method(value)}


def _is_read(node: ast.expr, frame: types.FrameType) -> bool:
    if not isinstance(getattr(node, "ctx", None), ast.Store):
        return True
    return isinstance(statement_at(frame.f_code.co_filename, frame.f_lineno or 0), ast.AugAssign)


def _is_method(value: Any) -> bool:
    """Whether it is a method or another descriptor, through which the statement uses the whole object."""
    return hasattr(type(value), "__get__")


def loop_variables(frame: types.FrameType) -> list[str]:
    """The variables of the `for` loops around the frame's line, the outermost first."""
    line = frame.f_lineno or 0
    loops = (n for n in nodes_of_function(tree_of(frame.f_code.co_filename), line) if isinstance(n, ast.For))
    around = sorted((loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)), key=_depth)
    return [node.id for loop in around for node in ast.walk(loop.target) if isinstance(node, ast.Name)]


def only_binding(name: str, frame: types.FrameType, is_array: bool = False) -> FrameStatement | None:
    """The statement that gave a variable its value, if the source leaves just one possibility.

    With `is_array`, an augmented assignment such as `+=` does not count, since it keeps the same array.
    """
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    scope = [node for node in nodes_of_function(tree_of(file), line) if isinstance(node, ast.stmt)]
    current = statement_at(file, line)
    # A later line can have run only in a loop around this one.
    last = max([line, *(n.end_lineno or 0 for n in scope if isinstance(n, _LOOPS) and n.lineno <= line)])
    ran = (n for n in scope if n.lineno <= last and not (is_array and isinstance(n, ast.AugAssign)))
    found = [FrameStatement(file, node) for node in ran if name in targets(node) and node is not current]
    if not found and (frame.f_locals is frame.f_globals or name not in frame.f_locals):
        cells = (other for other in user_files([]) if other != file or frame.f_locals is not frame.f_globals)
        found = [FrameStatement(cell, n) for cell in cells for n in tree_of(cell).body if name in targets(n)]
        # A cell that has been run twice appears twice, so identical statements count once.
        found = list({ast.dump(one.node): one for one in reversed(found)}.values())
    return found[0] if len(found) == 1 and isinstance(found[0].node, (ast.Assign, ast.AnnAssign)) else None


def is_unfilled(value: Any, frames: Sequence[types.FrameType]) -> bool:
    """Whether it comes from a call such as `empty`, and only the running statements have used it since.

    Such a buffer waits for a call's output, and holds whatever lay in its memory before.
    """
    held = [(name, frame) for frame in frames for name, one in frame.f_locals.items() if one is value]
    bindings = [(name, frame, only_binding(name, frame, is_array=True)) for name, frame in held]
    if not any(binding and _allocates(binding.node) for _, _, binding in bindings):
        return False
    current = (statement_at(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames)
    running = {node for statement in current if statement for node in names_in(statement)}
    return not any(
        node.id == name and isinstance(node.ctx, ast.Load) and node not in running
        for name, frame, binding in bindings
        for node in _names_since(binding, frame)
    )


def _allocates(node: ast.stmt) -> bool:
    match getattr(node, "value", None):
        case ast.Call(ast.Name(function) | ast.Attribute(_, function)):
            return function in _ALLOCATING
    return False


def _names_since(binding: FrameStatement | None, frame: types.FrameType) -> Iterator[ast.Name]:
    """Yield the names in all code that may have used a variable between its binding and the frame's line."""
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    start = binding.node.lineno if binding and binding.file == file else 0
    scope = nodes_of_function(tree_of(file), line)
    yield from (node for node in scope if isinstance(node, ast.Name) and start <= node.lineno < line)
    if frame.f_locals is frame.f_globals:  # Functions and other cells reach a global variable too.
        files = [file] if start else user_files([file])
        elsewhere = {node for one in files for node in ast.walk(tree_of(one))}.difference(scope)
        yield from (node for node in elsewhere if isinstance(node, ast.Name))


def names_in(node: ast.stmt) -> Iterator[ast.Name]:
    """Yield the names in a statement, leaving out the body of a block."""
    parts = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt))
    return (found for part in parts for found in ast.walk(part) if isinstance(found, ast.Name))


def targets(node: ast.stmt) -> set[str]:
    return {found.id for found in names_in(node) if isinstance(found.ctx, ast.Store)}


def filler(path: str, frames: Sequence[types.FrameType]) -> FrameStatement | None:
    """Find the statement that adds to a variable or an attribute, or failing that, the one that binds it.

    Running code is preferred to other cells. An attribute is sought by its own name, and then by its owner's.
    """
    running = [frame.f_code.co_filename for frame in frames]
    names = re.findall(r"[^\W\d]\w*", path)[::-1]
    ranked = (
        ((-strength, depth, file not in running, not one.in_loop), one)
        for depth, name in enumerate(names)
        for file in user_files(running)
        if name in "".join(linecache.getlines(file))
        for one in statements(file, tree_of(file))
        if (strength := fills(one.node, name)) > (file not in running or depth > 0)
    )
    return min(ranked, key=lambda pair: pair[0], default=(None, None))[1]


def unkept_calls(file: str) -> Iterator[ast.Call]:
    """Yield the calls whose result is only passed to another call, or held in a function's local variable."""
    for node in ast.walk(tree_of(file)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) not in _ADDING:
            yield from (one for one in node.args if isinstance(one, ast.Call))
        elif isinstance(node, ast.FunctionDef) and not any(isinstance(n, ast.Global) for n in ast.walk(node)):
            assignments = (one for one in ast.walk(node) if isinstance(one, ast.Assign))
            local = (one.value for one in assignments if isinstance(one.targets[0], ast.Name))
            yield from (value for value in local if isinstance(value, ast.Call))


def fills(node: ast.stmt, name: str) -> int:
    """Return ADDS if the statement adds to what has this name, BINDS if it binds the name, and otherwise 0."""

    def is_named(expression: ast.AST) -> bool:
        while isinstance(expression, ast.Subscript) and getattr(expression.slice, "value", None) != name:
            expression = expression.value
        own = getattr(expression, "id", None) or getattr(expression, "attr", None)
        return own == name or isinstance(expression, ast.Subscript)

    match node:
        case ast.AugAssign(target) if is_named(target):
            return ADDS
        case ast.Assign([one, *_], value) | ast.AnnAssign(one, _, ast.expr() as value) if is_named(one):
            is_item = isinstance(one, ast.Subscript) and getattr(one.slice, "value", None) != name
            return ADDS if is_item or ast.unparse(one) in map(ast.unparse, ast.walk(value)) else BINDS
        case ast.Expr() | ast.Assign() | ast.Return():
            methods = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
            adding = (one.value for one in methods if isinstance(one, ast.Attribute) and one.attr in _ADDING)
            return ADDS if any(map(is_named, adding)) else BINDS if name in targets(node) else 0
    return 0


def statements(file: str, parent: ast.AST, in_loop: bool = False) -> Iterator[FrameStatement]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            yield FrameStatement(file, node, in_loop)
        if not isinstance(node, ast.expr):
            yield from statements(file, node, in_loop or isinstance(node, _LOOPS))


def user_files(first: Iterable[str]) -> list[str]:
    """List these files, and then the user's cells from the latest to the earliest."""
    return list(dict.fromkeys([*first, *filter(is_user_file, reversed(list(linecache.cache)))]))
