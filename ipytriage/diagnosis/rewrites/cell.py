"""A cell's source with its syntax tree, and edits that leave the rest of the text alone."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ...report import Cause, Flaw, Frame, Variable
from .magics import as_python, unindented

Node = TypeVar("Node", bound=ast.AST)
Located = ast.expr | ast.stmt | ast.keyword
SIMPLE_STATEMENTS = (ast.Expr, ast.Assign, ast.AugAssign, ast.Return)
_RESULT = "cell_result"
_SHOWS_ITSELF = ("print", "pprint", "display", "show")


@dataclass(frozen=True)
class Edit:
    """Text that replaces the source between two offsets."""

    start: int
    end: int
    text: str


Editor = Callable[["CellSource"], Iterable[Edit]]
Rewrite = Callable[["CellSource"], str | None]  # It returns None if there is nothing to change.


class CellSource:
    """A cell, or one definition from an earlier cell. A cell's *parts* are itself and those definitions."""

    def __init__(
        self,
        source: str,
        variables: tuple[Variable, ...] = (),
        frames: tuple[Frame, ...] = (),
        cause: Cause | None = None,
        flaws: tuple[Flaw, ...] = (),
    ) -> None:
        self.cause, self.flaws = cause, flaws
        self.source = source = unindented(source)
        self.variables = variables
        self.frames = frames  # The user's frames at the death, with those of the failing thread first.
        python, self._body = as_python(source)
        self._python = python or ""
        self.starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self._python))]
        tree = _parsed(python)
        self.editable = tree is not None
        self.tree = tree or ast.Module([], [])
        self.parent = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def nodes(self, kind: type[Node]) -> list[Node]:
        return [node for node in self.parent if isinstance(node, kind)]

    def calls(self, pattern: str) -> list[ast.Call]:
        """Find the calls of a function whose name matches, also under an alias."""
        names = {
            call: last_name(call) for call in self.nodes(ast.Call) if not isinstance(call.func, ast.Call)
        }
        real = {call: self._aliases.get(name, name).rpartition(".")[2] for call, name in names.items()}
        return [call for call, name in real.items() if re.fullmatch(pattern, name)]

    def all_calls(self, pattern: str) -> list[ast.Call]:
        """Find the matching calls in every part of the cell."""
        return [call for part in self.parts for call in part.calls(pattern)]

    def all_nodes(self, kind: type[Node]) -> list[Node]:
        return [node for part in self.parts for node in part.nodes(kind)]

    def assigned_from(self, pattern: str) -> set[str]:
        """Find the names that are assigned the result of a matching call."""
        calls = self.calls(pattern)
        return {last_name(node.targets[0]) for node in self.nodes(ast.Assign) if node.value in calls}

    def assignments(self) -> Iterator[tuple[ast.expr, ast.expr]]:
        """Pair each target with its value, taking apart assignments such as `a, b = 1, 2`."""
        for node in self.nodes(ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    yield from zip(target.elts, node.value.elts, strict=False)
                else:
                    yield target, node.value

    def dotted(self, node: ast.expr) -> str:
        """Resolve a name or a call, so that `N.Linear(2, 2)` gives `torch.nn.Linear`."""
        if isinstance(node, ast.Call):
            return self.dotted(node.func)
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value)}.{node.attr}"
        return self._aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    @functools.cached_property
    def _aliases(self) -> dict[str, str]:
        found = {v.name: v.facts["__name__"] for v in self.variables if type(v.facts.get("__name__")) is str}
        for item in self.nodes(ast.alias):
            source = getattr(self.parent[item], "module", None)
            if source or item.asname:
                found[item.asname or item.name] = f"{source}.{item.name}" if source else item.name
        return found

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def is_inside(self, node: ast.AST, kinds: tuple[type[ast.AST], ...]) -> bool:
        return any(isinstance(outer, kinds) for outer in self.ancestors(node))

    def is_under(self, node: ast.AST, *managers: str) -> bool:
        """Whether the node is in a `with` block of one of these context managers."""
        blocks = (outer for outer in self.ancestors(node) if isinstance(outer, ast.With))
        return any(last_name(block.items[0].context_expr) in managers for block in blocks)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in self.ancestors(node) if isinstance(outer, ast.stmt))

    def binds(self, name: str) -> bool:
        """Whether the cell's first use of a global name gives it a new value."""
        local = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
        uses = [node for node in self.nodes(ast.Name) if node.id == name and not self.is_inside(node, local)]
        defined = any(getattr(statement, "name", None) == name for statement in self.tree.body)
        first = min(uses, key=self._execution_order, default=None)
        return defined or (first is not None and self._stores(first))

    def _stores(self, name: ast.Name) -> bool:
        return isinstance(name.ctx, ast.Store) and not isinstance(self.parent[name], ast.AugAssign)

    def _execution_order(self, name: ast.Name) -> tuple[int, bool]:
        """An assignment binds its target after it has read all the lines of its value."""
        statement = self.statement_of(name)
        late = self._stores(name) and isinstance(statement, (ast.Assign, ast.AnnAssign))
        return (statement.end_lineno or 0) if late else name.lineno, self._stores(name)

    def inherited(self, type_pattern: str = ".*") -> list[Variable]:
        """Find the variables from earlier cells that have a matching type and that the cell does not replace."""
        return [
            variable
            for variable in self.variables
            if any(re.fullmatch(type_pattern, name.rpartition(".")[2]) for name in variable.types or ("",))
            and variable.name.isidentifier()
            and not self.binds(variable.name)
        ]

    def held(self, type_name: str) -> list[str]:
        """Find the attributes of that type on objects from earlier cells, such as `trainer.loader`."""
        return [
            f"{variable.name}.{key}"
            for variable in self.inherited()
            for key, fact in variable.facts.items()
            if key.isidentifier() and re.fullmatch(rf"<type [\w.]*\.{type_name}>", str(fact))
        ]

    @functools.cached_property
    def definitions(self) -> dict[str, CellSource]:
        """The functions and classes from earlier cells, by name."""
        parts = {}
        for variable in self.inherited():
            part = CellSource(textwrap.dedent(variable.source or "").strip("\n"), self.variables, self.frames)
            if [getattr(statement, "name", None) for statement in part.tree.body] == [variable.name]:
                parts[variable.name] = part
        return parts

    def passed(self) -> Iterator[tuple[str, ast.expr]]:
        """Pair each parameter of the notebook's own functions and classes with each argument that a call gives it."""
        signatures = {}
        for part in self.parts:
            for function in part.nodes(ast.FunctionDef):
                names, owner = [item.arg for item in function.args.args], part.parent[function]
                if isinstance(owner, ast.ClassDef):
                    signatures[owner.name if function.name == "__init__" else function.name] = names[1:]
                else:
                    signatures[function.name] = names
        for call in self.all_nodes(ast.Call):
            if (names := signatures.get(last_name(call), [])) and not isinstance(call.func, ast.Call):
                yield from zip(names, call.args, strict=False)
                yield from ((item.arg, item.value) for item in call.keywords if item.arg)

    @property
    def parts(self) -> list[CellSource]:
        return [self, *self.definitions.values()]

    def span(self, node: Located) -> tuple[int, int]:
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def text(self, node: Located) -> str:
        return self.source[slice(*self.span(node))]

    def operand(self, node: ast.expr) -> str:
        """Write the node so that a dot or an operator can follow it."""
        simple = isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
        return self.text(node) if simple else f"({self.text(node)})"

    def as_argument(self, node: ast.expr) -> str:
        """Write the node so that it can be passed as one argument. A bare tuple gets its brackets."""
        text = self.text(node)
        return f"({text})" if isinstance(node, ast.Tuple) and text[0] + text[-1] != "()" else text

    def replace(self, node: Located, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def set_argument(self, call: ast.Call, name: str, value: str, position: int | None = None) -> Edit:
        if present := argument(call, name, position):
            return self.replace(present, value)
        if spread := next((item.value for item in call.keywords if item.arg is None), None):
            return self.replace(spread, f'{{**{self.operand(spread)}, "{name}": {value}}}')
        if position == 0 and call.args and isinstance(starred := call.args[0], ast.Starred):
            return self.replace(starred, f"{value}, *{self.operand(starred.value)}[1:]")
        items: list[Located] = [*call.args, *call.keywords]
        closing = self.span(call)[1] - 1
        if not items:
            return Edit(closing, closing, f"{name}={value}")
        # The last argument may stand in brackets of its own, and a comment may follow it.
        end = max(self.span(item)[1] for item in items)
        if end > closing:
            return self.replace(items[0], f"({self.text(items[0])}, {name}={value})")
        tail = re.sub(r"#[^\n]*", lambda comment: " " * len(comment[0]), self.source[end:closing])
        end += tail.rfind(")") + 1
        return Edit(end, end, f", {name}={value}")

    def indentation(self, statement: ast.stmt) -> str | None:
        """Read the statement's indentation. It is None if another statement shares its lines."""
        start, end = self.span(statement)
        before = self.source[self.starts[statement.lineno - 1] : start]
        alone = not before.strip() and not re.match(r"[ \t]*;", self.source[end:])
        return before if alone else None

    def append_line(self, statement: ast.stmt, text: str) -> Edit:
        """Insert a statement after this one, below any comment on its line."""
        end, margin = self.span(statement)[1], self.indentation(statement)
        if margin is None:
            return Edit(end, end, f"; {text}")
        end = self.line_end(end)
        return Edit(end, end, f"\n{margin}{text}")

    def ran(self, statement: ast.stmt | ast.expr, frames: Iterable[Frame]) -> bool:
        """Whether one of the frames was on a line of the statement."""
        end = self.span(statement)[1]
        lines = self.source[self.starts[statement.lineno - 1] : self.line_end(end)].splitlines()
        return not {line.strip() for line in lines}.isdisjoint(frame.source for frame in frames)

    def line_end(self, offset: int) -> int:
        return offset + len(re.split(r"[\r\n]", self.source[offset:], maxsplit=1)[0])

    def apply(self, edits: Iterable[Edit] = (), first: Iterable[str] = ()) -> str | None:
        """Make the edits and put the `first` lines on top. The result is None if it is unchanged or invalid."""
        pending = list(dict.fromkeys(edits))
        top, lines = self._place(list(first))
        if prologue := "".join(f"{line}\n" for line in lines):
            pending.insert(0, Edit(top, top, prologue))
        parts, position = [], 0
        for edit in sorted(pending, key=lambda edit: (edit.start, edit.end > edit.start, -edit.end)):
            if edit.start >= position:
                parts += [self.source[position : edit.start], edit.text]
                position = edit.end
        result = "".join([*parts, self.source[position:]])
        sound = self.editable and result != self.source and _parsed(as_python(result)[0])
        return result if sound else None

    def rewrite(self, editor: Editor, first: Iterable[str] = (), needs: Iterable[str] = ()) -> str | None:
        """Edit the cell, and define anew at its top each earlier function or class that the editor changes.

        `first` are lines to put on top. `needs` go there too, but only if something else has changed.
        """
        redefined: list[str] = []
        for part in self.definitions.values():
            if changed := part.apply(editor(part)):
                before = part.tree.body[0]
                if isinstance(before, ast.ClassDef):
                    redefined += _method_patches(before, changed)
                else:
                    redefined.append(f"{changed}\n")
        lines, edits = [*first, *redefined], list(editor(self))
        return self.apply(edits, [*needs, *lines]) if lines or self.apply(edits) else None

    def imports(self, module: str) -> list[str]:
        """Write the import that a module's name needs at the top of the cell, unless an earlier cell made it."""
        return [] if any(v.name == module for v in self.inherited("module")) else [f"import {module}"]

    def _place(self, lines: list[str]) -> tuple[int, list[str]]:
        """New lines go on top, or below the cell's first imports if they need one of those."""
        body = self.tree.body
        imports = list(itertools.takewhile(lambda node: isinstance(node, (ast.Import, ast.ImportFrom)), body))
        own = {self.text(node) for node in imports}
        if own.isdisjoint(lines) or imports == body or body[len(imports)].lineno == imports[-1].end_lineno:
            return self._top, lines
        return self.starts[imports[-1].end_lineno or 0], [line for line in lines if line not in own]

    @property
    def _top(self) -> int:
        """The offset of the first line below any cell magics and `__future__` imports."""
        futures = [node for node in self.nodes(ast.ImportFrom) if node.module == "__future__"]
        line = max((node.end_lineno or 0 for node in futures), default=0)
        return self.starts[line] if 0 < line < len(self.starts) else self._body

    def _offset(self, line: int, column: int) -> int:
        """Convert a position in the tree, whose columns count UTF-8 bytes, to an offset in the source."""
        start = self.starts[line - 1]
        return start + len(self._python[start : start + column].encode()[:column].decode(errors="ignore"))


def _parsed(python: str | None) -> ast.Module | None:
    if python is None:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user saw any SyntaxWarning when the cell ran.
        try:
            return ast.parse(python)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _method_patches(before: ast.ClassDef, changed: str) -> Iterator[str]:
    """Write a function, and its assignment to the class, for each method that differs in the source `changed`.

    A report has the source of a class's methods, but not its bases or attributes, so the class cannot be defined
    again. Assigning a method also reaches the instances that exist already.
    """
    owner, lines = before.name, changed.split("\n")
    old = {ast.dump(method) for method in before.body}
    for method in ast.iter_child_nodes(ast.parse(changed).body[0]):
        if not isinstance(method, (ast.FunctionDef, ast.AsyncFunctionDef)):
            continue
        source = textwrap.dedent("\n".join(lines[method.lineno - 1 : method.end_lineno]))
        # A private name means something else outside its class, and a decorator may need the class's body.
        movable = not (method.decorator_list or re.search(r"\.__\w*[^\W_]\b", source)) and method.args.args
        if movable and ast.dump(method) not in old:
            function = f"{owner}_{method.name.strip('_')}"
            source = source.replace(f"def {method.name}", f"def {function}", 1)
            source = source.replace("super()", f"super({owner}, {method.args.args[0].arg})")
            yield f"{source}\n{owner}.{method.name} = {function}\n"


def wrap(cell: CellSource, first: ast.stmt, last: ast.stmt, header: str) -> list[Edit]:
    """Put the statements from `first` to `last` in a `with` block. Lines inside a string are not indented."""
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1
    start = cell.starts[line]
    margin = re.split(r"[^ \t]", cell.source[start:], maxsplit=1)[0]
    unit = "\t" if re.search(r"^\t", cell.source, re.MULTILINE) else "    "
    strings = [cell.span(n) for n in cell.nodes(ast.expr) if isinstance(n, (ast.Constant, ast.JoinedStr))]
    edits = [Edit(start, start, f"{textwrap.indent(header, margin)}\n")]
    for offset in cell.starts[line : last.end_lineno]:
        if cell.source[offset] not in "\r\n" and not any(a < offset < b for a, b in strings):
            edits.append(Edit(offset, offset, unit))
    return edits + (_show_result(cell) if last.end_lineno == cell.tree.body[-1].end_lineno else [])


def _show_result(cell: CellSource) -> list[Edit]:
    """Repeat the cell's last value after the block, since IPython shows it only if it stands outside any."""
    final = cell.tree.body[-1]
    if isinstance(final, ast.If) and cell.text(final).startswith("%time "):
        final = final.body[-1]
    if not isinstance(final, ast.Expr) or last_name(final.value) in _SHOWS_ITSELF:
        return []
    start, end = cell.span(final)
    if cell.source[start] in "%!?" or re.match(r"[ \t]*;|[\w.*]*\?", cell.source[end:]):
        return []
    end = cell.line_end(end)
    return [Edit(start, start, f"{_RESULT} = "), Edit(end, end, f"\n{_RESULT}")]


def last_name(node: ast.AST) -> str:
    """Read `c` from `a.b.c`, `c(...)` or `a["c"]`. Anything else gives an empty string."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((item for item in call.keywords if item.arg == name), None)


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    if named := keyword(call, name):
        return named.value
    if position is None or any(isinstance(item, ast.Starred) for item in call.args[: position + 1]):
        return None
    return call.args[position] if position < len(call.args) else None


def integer(node: ast.AST | None) -> int | None:
    """Evaluate an integer literal, or a product or small power of such literals."""
    if isinstance(node, ast.BinOp) and (left := integer(node.left)) and (right := integer(node.right)):
        if isinstance(node.op, ast.Pow) and left < 64 > right:
            return int(left**right)
        return left * right if isinstance(node.op, ast.Mult) else None
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None
