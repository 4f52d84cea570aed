"""Proves that statements have no effect on the others. Minimize needs this when it cannot confine a run's writes.

A call can do anything, so the proof is narrow. An *inert* statement only prints, defines a function, imports
a module that is loaded, or computes with the cell's own literals. It may be dropped if no kept code mentions a name
that it binds or changes. So may a statement that never ran, and one after which no kept code can run.
"""

import ast
import re
import sys
from collections.abc import Callable, Collection

from ..state.reach import WIDENERS
from .statements import FUNCTIONS, LOOPS, Outline, Statement, binding

_BUILTINS = {
    *("abs", "bool", "dict", "enumerate", "float", "int", "len", "list", "max", "min", "range", "repr"),
    *("round", "set", "sorted", "str", "sum", "tuple", "zip"),
}
_CONTAINERS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_EXPRESSIONS = (
    *_CONTAINERS,
    *(ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript),
    *(ast.Slice, ast.JoinedStr, ast.FormattedValue),
)
_MUTATORS = ("append", "extend", "add", "update", "insert")
_SCOPES = (*FUNCTIONS, ast.ClassDef)


class Proof:
    def __init__(
        self,
        outline: Outline,
        reached: Collection[int],
        variables: Collection[str],
        names_used: Callable[[str], Collection[str]],
    ) -> None:
        """`reached` has the lines that ran. `names_used` gives the names that code reads, also through functions."""
        self._outline, self._reached, self._names_used = outline, reached, names_used
        # This lists every expression that the cell assigns to each name. None stands for an unknown value.
        self._values: dict[str, list[ast.expr | None]] = {}
        given: dict[ast.AST, ast.expr] = {}
        for node in ast.walk(outline.tree):
            if isinstance(node, ast.Assign) and len(node.targets) == 1:
                given |= _pairs(node.targets[0], node.value)
            elif isinstance(node, ast.AugAssign):
                before = ast.Name(getattr(node.target, "id", ""), ast.Load())
                given[node.target] = ast.BinOp(before, node.op, node.value)
            elif isinstance(node, (ast.For, ast.comprehension)):
                given[node.target] = ast.Subscript(node.iter, ast.Constant(0), ast.Load())
            if name := binding(node):
                from_magic = any(map(outline.has_magic, outline.around(getattr(node, "lineno", 0))[:1]))
                self._values.setdefault(name, []).append(None if from_magic else given.get(node))
        self._builtins = {*_BUILTINS, "print"}.difference(variables, self._values)
        # A name is plain if every value that it gets is computed from literals and other plain names.
        self._plain = self._values.keys() - outline.needs(())
        while impure := {name for name in self._plain if not all(map(self._is_plain, self._values[name]))}:
            self._plain -= impure

    def allows(self, dropped: Collection[Statement]) -> bool:
        kept, text = self._outline.kept(dropped), self._outline.text(dropped)
        mentioned = {*re.findall(r"\w+", text), *self._names_used(text)}
        for gone in dropped:
            around = self._outline.around(gone.first)
            holders = [found for found in around if found.holds(gone) and found != gone]
            if not set(holders) <= set(kept) or self._never_ran(gone, holders):
                continue
            repeats = any(isinstance(found.node, (*_SCOPES, *LOOPS)) for found in holders)
            # A `with` block's exit, like a `finally` block, runs after its last statement.
            exits = any(isinstance(found.node, (ast.With, ast.AsyncWith)) for found in holders)
            if not (repeats or exits or any(found.first > gone.last for found in kept)):
                continue
            changed = None if self._outline.has_magic(gone) else self._changed([gone.node])
            if changed is None or changed & mentioned:
                return False
            # Code that calls `globals()`, `eval` or the like can read a name without mentioning it.
            if changed and mentioned & (WIDENERS - {"get_ipython"}):
                return False
        return True

    def _never_ran(self, statement: Statement, holders: list[Statement]) -> bool:
        """If no line of a function was traced, it may still have run as compiled code or in a spawned process."""

        def ran(first: int, last: int) -> bool:
            return any(line in self._reached for line in range(first, last + 1))

        bodies = [found.node.body for found in holders if isinstance(found.node, _SCOPES)]
        was_seen = not bodies or ran(bodies[0][0].lineno, bodies[0][-1].end_lineno or 0)
        return was_seen and not ran(statement.first, statement.last)

    def _changed(self, block: list[ast.stmt]) -> set[str] | None:
        """Return the names that these statements bind or change, or None if one of them may do more than that."""
        names: set[str] = set()
        for node in block:
            if (own := self._changed_by(node)) is None:
                return None
            names |= own
        return names

    def _changed_by(self, node: ast.stmt) -> set[str] | None:
        match node:
            case ast.Pass():
                return set()
            case ast.Expr(ast.Call(ast.Name("print"), values, [])) if "print" in self._builtins:
                return set() if all(isinstance(v, ast.Name) or self._is_plain(v) for v in values) else None
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method), values, [])) if method in _MUTATORS:
                return {name} if self._is_own_container(name) and all(map(self._is_plain, values)) else None
            case ast.Expr(value):
                return set() if self._is_plain(value) else None
            case ast.Assign([ast.Name() | ast.Tuple() as target], value):
                names = {binding(part) or "" for part in _pairs(target, value)}
                return names if names <= self._plain else None
            case ast.AugAssign(ast.Name(name), _, value) if name in self._plain:
                # `+=` changes a list in place, so the name must never have been an alias of another.
                first = (given for given in self._values[name] if not _is_update(given, name))
                is_own = all(isinstance(given, (ast.Constant, *_CONTAINERS)) for given in first)
                return {name} if is_own else None
            case ast.Assign([ast.Subscript(ast.Name(name), index)], value):
                is_inert = self._is_own_container(name) and self._is_plain(index) and self._is_plain(value)
                return {name} if is_inert else None
            case ast.Import(aliases) if all(alias.name in sys.modules for alias in aliases):
                return set(filter(None, map(binding, aliases)))
            case ast.FunctionDef(name, arguments, _, []):
                defaults = filter(None, [*arguments.defaults, *arguments.kw_defaults])
                return {name} if all(map(self._is_plain, defaults)) else None
            case ast.If(test, body, orelse) if self._is_plain(test):
                return self._changed([*body, *orelse])
            case ast.For(ast.Name(name), _, body, orelse) if name in self._plain:
                inner = self._changed([*body, *orelse])
                return None if inner is None else {name, *inner}
        return None

    def _is_own_container(self, name: str) -> bool:
        """Whether the name only ever means a list, dict or set that was made for it."""
        return name in self._plain and all(isinstance(value, _CONTAINERS) for value in self._values[name])

    def _is_plain(self, node: ast.AST | None) -> bool:
        """Whether the expression computes with literals, plain names and built-in functions alone."""
        if isinstance(node, ast.Name):
            return node.id in self._plain
        if isinstance(node, ast.Call):
            is_builtin = isinstance(node.func, ast.Name) and node.func.id in self._builtins - {"print"}
            return is_builtin and all(map(self._is_plain, [*node.args, *(k.value for k in node.keywords)]))
        if node is None or (isinstance(node, ast.expr) and not isinstance(node, _EXPRESSIONS)):
            return False
        return all(map(self._is_plain, ast.iter_child_nodes(node)))


def _pairs(target: ast.expr, value: ast.expr) -> dict[ast.AST, ast.expr]:
    """Pair an assignment's target with its value. `a, b = 1, 2` gives two pairs."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        return dict(zip(target.elts, value.elts, strict=True))
    return {target: value}


def _is_update(value: ast.expr | None, name: str) -> bool:
    return isinstance(value, ast.BinOp) and isinstance(value.left, ast.Name) and value.left.id == name
