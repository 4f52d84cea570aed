"""What the notebook's cells do to libraries, read from their source. A fresh child imports each without it."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator

from ..common.logs import suppress

Path = tuple[str, ...]  # A variable or a module, and then attributes.
_REGISTERS = re.compile(r"register|addLevelName")
_MAY_MATTER = re.compile(
    rf"\.\w+\s*(?:[-+*|,:]|=(?!=))|\]\s*=|setattr|patch|\bdel\b|\.update|\.add|\.append|{_REGISTERS.pattern}"
)


class History:
    """Reads each cell once. What it finds outlasts `%reset`, as the libraries do."""

    def __init__(self) -> None:
        self.assigned: set[Path] = set()  # The last name is the attribute that was set.
        self.filled: set[Path] = set()  # Containers that were given items.
        self.registrars: set[Path] = set()  # Functions whose names say that they register.
        self._cells: set[int] = set()

    def read(self, cells: Iterable[str]) -> None:
        for source in cells:
            if hash(source) in self._cells:
                continue
            self._cells.add(hash(source))
            nodes = _nodes(source)
            imported = dict(pair for node in nodes for pair in _imports(node))
            for paths, find in (
                (self.assigned, _assigned),
                (self.filled, _filled),
                (self.registrars, _registrar),
            ):
                for path in filter(None, map(find, nodes)):
                    paths.add(path)
                    if path[0] in imported:  # The name may be a function's own, or deleted since.
                        paths.add((*imported[path[0]], *path[1:]))


HISTORY = History()


def _nodes(source: str) -> list[ast.AST]:
    if _MAY_MATTER.search(source):
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(ast.walk(ast.parse(source)))
    return []


def _imports(node: ast.AST) -> Iterator[tuple[str, Path]]:
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((name.asname or name.name, (*f"{package}{name.name}".split("."),)) for name in node.names)


def _assigned(node: ast.AST) -> Path:
    path: Path = ()
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            path = _dotted(node)
        case ast.Call(function, [owner, ast.Constant(str(name)), *_]) if _dotted(owner):
            setter = _dotted(function)[-2:] == ("patch", "object") or _dotted(function)[-1:] == ("setattr",)
            path = (*_dotted(owner), name) if setter else ()
        case ast.Call(function, [ast.Constant(str(address)), *_]) if _dotted(function)[-1:] == ("patch",):
            path = tuple(address.split("."))
    return path if len(path) > 1 else ()


def _filled(node: ast.AST) -> Path:
    match node:
        case ast.Subscript(container, ctx=ast.Store() | ast.Del()):
            return _dotted(container)
        case ast.Call(ast.Attribute(container, "update" | "add" | "append")):
            return _dotted(container)
    return ()


def _registrar(node: ast.AST) -> Path:
    """Called or used as a decorator, so any mention counts."""
    path = _dotted(node)
    return path if path and _REGISTERS.search(path[-1]) else ()


def _dotted(node: ast.AST) -> Path:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()
