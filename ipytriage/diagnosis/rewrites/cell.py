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
from .earlier import method_patches
from .magics import as_python, unindented
from .nodes import argument, last_name

Node = TypeVar("Node", bound=ast.AST)
Located = ast.expr | ast.stmt | ast.keyword


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    text: str


Editor = Callable[["CellSource"], Iterable[Edit]]


class CellSource:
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
        self.frames = frames  # The user's frames at the death, the culprit's first.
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
        """The calls of a function whose name matches, also under an alias."""
        named = (
            (call, last_name(call)) for call in self.nodes(ast.Call) if not isinstance(call.func, ast.Call)
        )
        return [
            call
            for call, name in named
            if re.fullmatch(pattern, self._aliases.get(name, name).rpartition(".")[2])
        ]

    def dotted(self, node: ast.expr) -> str:
        """What a name or a call refers to, such as `torch.nn.Linear` for `N.Linear(2, 2)`."""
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

    def binds(self, name: str) -> bool:
        """Whether the cell's first use of a global name gives it a new value."""
        local = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
        uses = [
            node
            for node in self.nodes(ast.Name)
            if node.id == name and not any(isinstance(outer, local) for outer in self.ancestors(node))
        ]
        defined = any(getattr(statement, "name", None) == name for statement in self.tree.body)
        first = min(uses, key=self._turn, default=None)
        return defined or (first is not None and self._stores(first))

    def _stores(self, name: ast.Name) -> bool:
        return isinstance(name.ctx, ast.Store) and not isinstance(self.parent[name], ast.AugAssign)

    def _turn(self, name: ast.Name) -> tuple[int, bool]:
        """An assignment binds its target after it has read all the lines of its value."""
        statement = next(node for node in self.ancestors(name) if isinstance(node, ast.stmt))
        late = self._stores(name) and isinstance(statement, (ast.Assign, ast.AnnAssign))
        return (statement.end_lineno or 0) if late else name.lineno, self._stores(name)

    def inherited(self, type_pattern: str = ".*") -> list[Variable]:
        """The variables from earlier cells that have a matching type and that the cell does not replace."""
        return [
            variable
            for variable in self.variables
            if any(re.fullmatch(type_pattern, name.rpartition(".")[2]) for name in variable.types or ("",))
            and variable.name.isidentifier()
            and not self.binds(variable.name)
        ]

    def held(self, type_name: str) -> list[str]:
        """The attributes of that type on objects from earlier cells, such as `trainer.loader`."""
        return [
            f"{variable.name}.{key}"
            for variable in self.inherited()
            for key, fact in variable.facts.items()
            if key.isidentifier() and re.fullmatch(rf"<type [\w.]*\.{type_name}>", str(fact))
        ]

    @functools.cached_property
    def definitions(self) -> dict[str, CellSource]:
        """The functions and classes from earlier cells, by name."""
        parts = {
            variable.name: CellSource(
                textwrap.dedent(variable.source).strip("\n"), self.variables, self.frames
            )
            for variable in self.inherited()
            if variable.source
        }
        return {
            name: part
            for name, part in parts.items()
            if [getattr(statement, "name", None) for statement in part.tree.body] == [name]
        }

    def passed(self) -> Iterator[tuple[str, ast.expr]]:
        """Each parameter of the notebook's own functions and classes, with an argument that a call gives it."""
        signatures = {}
        for part in self.parts:
            for function in part.nodes(ast.FunctionDef):
                names, owner = [item.arg for item in function.args.args], part.parent[function]
                if isinstance(owner, ast.ClassDef):
                    signatures[owner.name if function.name == "__init__" else function.name] = names[1:]
                else:
                    signatures[function.name] = names
        for call in (call for part in self.parts for call in part.nodes(ast.Call)):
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
        """The node's text, safe to put a dot or an operator after."""
        simple = isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
        return self.text(node) if simple else f"({self.text(node)})"

    def as_argument(self, node: ast.expr) -> str:
        """The node's text, safe to pass as one argument. A bare tuple gets its brackets."""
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
        """None unless the statement has its lines to itself."""
        start, end = self.span(statement)
        before = self.source[self.starts[statement.lineno - 1] : start]
        alone = not before.strip() and not re.match(r"[ \t]*;", self.source[end:])
        return before if alone else None

    def append_line(self, statement: ast.stmt, text: str) -> Edit:
        """A statement after this one, below any comment on its line."""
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
        """The source with the edits made and the `first` lines on top; None if that changes nothing."""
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
        `needs` are lines that the changed code relies on, which are no change by themselves."""
        redefined: list[str] = []
        for part in self.definitions.values():
            if changed := part.apply(editor(part)):
                before = part.tree.body[0]
                if isinstance(before, ast.ClassDef):
                    redefined += method_patches(before, changed)
                else:
                    redefined.append(f"{changed}\n")
        lines, edits = [*first, *redefined], list(editor(self))
        return self.apply(edits, [*needs, *lines]) if lines or self.apply(edits) else None

    def imports(self, module: str) -> list[str]:
        """The line that makes a module's name usable at the top of the cell, unless it is already."""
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
        futures = [node for node in self.nodes(ast.ImportFrom) if node.module == "__future__"]
        line = max((node.end_lineno or 0 for node in futures), default=0)
        return self.starts[line] if 0 < line < len(self.starts) else self._body

    def _offset(self, line: int, column: int) -> int:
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
