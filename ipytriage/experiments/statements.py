"""Splits a cell into statements, and gives the cell's own text without some of them."""

import ast
import builtins
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ..diagnosis.rewrites.magics import as_python, unindented

_EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Assert)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (*FUNCTIONS, ast.Lambda)
_TESTERS = (ast.If, ast.While, ast.Assert, ast.IfExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Statement:
    """A statement occupies the whole of its lines, which are counted from 1."""

    first: int
    last: int
    block: int  # The number of the block that it is in. The top level is 0.
    guards: bool  # It can leave the block early, which keeps the statements after it from running.
    binds: frozenset[str]
    node: ast.stmt = field(compare=False)

    def holds(self, other: "Statement") -> bool:
        return self.first <= other.first and other.last <= self.last


class Outline:
    def __init__(self, body: str, dying: Collection[str] = ()) -> None:
        """`dying` names the functions that were running at the death. Raises SyntaxError if it is not Python."""
        body = unindented(body.replace("\r\n", "\n")).rstrip()
        python, start = as_python(body, with_names=True)
        if python is None:
            raise SyntaxError("its cell magic does not run Python")
        self.header = body[:start]  # The cell magics above the code, such as %%time.
        above = body[: len(body) - len(body[start:].lstrip())].count("\n")  # Blank lines count too.
        body, python = body.split("\n", above)[-1], python.split("\n", above)[-1]
        written, lines, pythons = zip(*_one_statement_a_line(body, python), strict=True)
        self._lines: list[str] = list(lines)
        self._python: list[str] = list(pythons)
        self.tree = tree = parse("\n".join(self._python))
        # `a; b` becomes two lines here. This maps each line, as IPython numbered it, to the last of its parts.
        counted = self._as_ipython_counts(range(1, len(lines) + 1))
        self.numbers = list({written[n - 1]: n for n in counted}.values())
        self._while_loops = [
            range(n.lineno, n.end_lineno or 0) for n in ast.walk(tree) if isinstance(n, ast.While)
        ]
        functions = (node for node in ast.walk(tree) if isinstance(node, FUNCTIONS))
        # A function that dies never comes to its last `return`, which therefore guards nothing.
        self._unreached = [node.body[-1] for node in functions if node.name in dying]
        self.statements: list[Statement] = []
        for number, block in enumerate(block for node in ast.walk(tree) for block in _own_blocks(node)):
            self.statements += self._statements(block, number)
        self.statements.sort(key=lambda statement: (statement.first, -statement.last))
        self._needs = self.needs(())

    def kept(self, dropped: Collection[Statement]) -> list[Statement]:
        return [found for found in self.statements if not any(gone.holds(found) for gone in dropped)]

    def text(self, dropped: Collection[Statement]) -> str:
        return self._render(self._lines, dropped)

    def origins(self, dropped: Collection[Statement]) -> list[int]:
        """Map each line of `text`, as IPython will number it, to its number here. An added `pass` gets 0."""
        return self._as_ipython_counts(number for number, _ in self._remaining(self._lines, dropped))

    def has_magic(self, statement: Statement) -> bool:
        lines = slice(statement.first - 1, statement.last)
        return self._lines[lines] != self._python[lines]

    def around(self, line: int) -> list[Statement]:
        """Return the statements that hold this line, innermost first."""
        return [found for found in reversed(self.statements) if found.first <= line <= found.last]

    def with_dependents(self, dropped: list[Statement]) -> list[Statement]:
        """Add the statements that read a name which only the dropped statements bind."""
        while lost := self.needs(dropped) - self._needs:
            lines = (n.lineno for n in ast.walk(self.tree) if isinstance(n, ast.Name) and n.id in lost)
            if not (readers := {self.around(line)[0] for line in lines}.intersection(self.kept(dropped))):
                break
            dropped = [*dropped, *readers]
        return dropped

    def needs(self, dropped: Collection[Statement]) -> set[str]:
        """Return the names that are read before the cell has bound them."""
        return _free_names(parse(self._render(self._python, dropped))) - {"get_ipython"}

    def is_safe(self, dropped: Collection[Statement]) -> bool:
        """Whether the remaining statements keep every guard, condition and binding that they depend on."""
        kept = self.kept(dropped)
        try:
            tree = parse(self._render(self._python, dropped))
        except SyntaxError:
            return False
        tests = (node.test for node in ast.walk(tree) if isinstance(node, _TESTERS))
        tested = {node.id for test in tests for node in ast.walk(test) if isinstance(node, ast.Name)}
        for gone in dropped:
            # A statement inside one that was dropped too has nothing left to guard.
            if any(other != gone and other.holds(gone) for other in dropped):
                continue
            outermost = min((s for s in self.statements if s.holds(gone)), key=lambda s: (s.first, -s.last))
            later = [s for s in kept if s.first > gone.last]
            ends_loop = any(gone.first - 1 in loop for loop in self._while_loops)
            if gone.guards and (later or ends_loop):
                return False
            if gone.binds & tested and (later or outermost != gone):
                return False
        # A name that the cell no longer binds would silently be the notebook's.
        return self.needs(dropped) <= self._needs

    def _statements(self, block: list[ast.stmt], number: int) -> list[Statement]:
        found = []
        for node in block:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            guards = _guards(node) and not (isinstance(node, ast.Return) and node in self._unreached)
            is_under_magic = self._python[node.lineno - 1].encode()[: node.col_offset].strip()
            if is_under_magic or re.match(r"\s*elif\b", self._python[first - 1]):
                return []
            last = node.end_lineno or first
            binds = frozenset(filter(None, map(binding, _within(node))))
            found.append(Statement(first, last, number, guards, binds, node))
        return found

    def _as_ipython_counts(self, numbers: Iterable[int]) -> list[int]:
        """Leave out the lines that continue a magic after a backslash, since IPython joins them into one."""
        in_magic = [line != python for line, python in zip(self._lines, self._python, strict=True)]
        ends = (n for n, line in enumerate(self._lines[:-1]) if line.endswith("\\"))
        continuations = {n + 2 for n in ends if in_magic[n] and in_magic[n + 1]}
        return [n for n in numbers if n not in continuations]

    def _render(self, lines: list[str], dropped: Collection[Statement]) -> str:
        return "".join(f"{line}\n" for _, line in self._remaining(lines, dropped))

    def _remaining(self, lines: list[str], dropped: Collection[Statement]) -> list[tuple[int, str]]:
        """Number the lines that stay. A statement takes its comments with it, and an emptied block gets a `pass`."""
        result: list[tuple[int, str] | None] = list(enumerate(lines, 1))
        kept_blocks = {statement.block for statement in self.kept(dropped)}
        for gone in sorted(dict.fromkeys(dropped), key=lambda statement: statement.last - statement.first):
            result[gone.first - 1 : gone.last] = [None] * (gone.last - gone.first + 1)
            above = gone.first - 2
            while (
                above >= 0 and not self._ends_statement(above + 1) and lines[above].strip()[:1] in ("", "#")
            ):
                result[above], above = None, above - 1
            if gone.block not in kept_blocks and above >= 0 and lines[above].strip() == "else:":
                result[above] = None
                kept_blocks.add(gone.block)
            elif gone.block and gone.block not in kept_blocks:
                kept_blocks.add(gone.block)
                line = lines[gone.first - 1]
                result[gone.first - 1] = 0, f"{_indentation(line)}pass"
        return list(itertools.dropwhile(lambda found: not found[1].strip(), filter(None, result)))

    def _ends_statement(self, line: int) -> bool:
        return any(statement.last == line for statement in self.statements)


def _one_statement_a_line(body: str, python: str) -> Iterator[tuple[int, str, str]]:
    """Split `a; b` and `if a: b`. Yield each line's old number, its text as written, and its text as Python."""
    lines, pythons = body.split("\n"), python.split("\n")
    cuts: dict[int, list[tuple[int, str]]] = {}
    for parent in ast.walk(parse(python)):
        for block in _own_blocks(parent):
            header = getattr(getattr(parent, "pattern", parent), "lineno", 0)
            indent = f"{_indentation(lines[header - 1])}    " if header else ""
            for node in block:
                line = pythons[node.lineno - 1]
                if not (before := line.encode()[: node.col_offset].decode()).strip():
                    indent = before
                elif line == lines[node.lineno - 1]:
                    cuts.setdefault(node.lineno, []).append((len(before), indent))
    for number, (line, as_code) in enumerate(zip(lines, pythons, strict=True), 1):
        start, indent = 0, ""
        for end, next_indent in sorted(cuts.get(number, ())):
            part = indent + line[start:end].rstrip().removesuffix(";").rstrip()
            yield number, part, part
            start, indent = end, next_indent
        yield number, indent + line[start:], indent + as_code[start:]


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def parse(python: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user saw any SyntaxWarning when the cell ran.
        return ast.parse(python)


def _own_blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, name, None), list) and block:
            yield block


def _within(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and its parts in the order in which they run, but not the bodies of functions."""
    yield node
    if isinstance(node, _SCOPES + _COMPREHENSIONS):
        return
    children = list(ast.iter_child_nodes(node))
    value = getattr(node, "iter", None) or getattr(node, "value", None)
    for child in sorted(children, key=lambda child: child is not value):
        yield from _within(child)


def _guards(statement: ast.stmt, in_loop: bool = False) -> bool:
    if isinstance(statement, _EXITS):
        return not (in_loop and isinstance(statement, (ast.Break, ast.Continue)))
    if isinstance(statement, ast.Expr):
        return bool(re.match(r"(sys\.|os\._)?(exit|quit)\(", ast.unparse(statement)))
    if isinstance(statement, _SCOPES):
        return False
    in_loop = in_loop or isinstance(statement, LOOPS)
    # An `except` clause or a `case` is no statement itself, but holds statements.
    children = ast.iter_child_nodes(statement)
    parts = (p for c in children for p in ([c] if isinstance(c, ast.stmt) else ast.iter_child_nodes(c)))
    return any(_guards(part, in_loop) for part in parts if isinstance(part, ast.stmt))


def binding(node: ast.AST) -> str | None:
    """Return the name that this node binds, if it binds one."""
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)


def _free_names(tree: ast.Module) -> set[str]:
    free: set[str] = set()
    bound: set[str | None] = set()
    later: set[str] = set()  # Functions read these when they are called, so any statement may bind them.
    for node in _within(tree):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            free |= {node.target.id} - bound
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store) and node.id not in bound:
            free.add(node.id)
        if isinstance(node, _SCOPES + _COMPREHENSIONS):
            inner = list(ast.walk(node))
            names = {part.id for part in inner if isinstance(part, ast.Name)} - set(map(binding, inner))
            (later if isinstance(node, _SCOPES) else free).update(names - bound)
        bound.add(binding(node))
    return (free | (later - bound)) - vars(builtins).keys()
