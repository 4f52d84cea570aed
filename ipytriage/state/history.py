"""Reads the cells' source for what they do to libraries, which a fresh child imports unchanged."""

import ast
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..common.logs import suppress
from .origins import Address, is_users, module_vars, name_in_sys_modules

Path = tuple[str, ...]  # A variable or a module, and then attributes.
_REGISTERS = re.compile(r"register|addLevelName")
_MAY_MATTER = re.compile(
    rf"\.\w+\s*(?:[-+*|,:]|=(?!=))|\]\s*=|setattr|patch|\bdel\b|\.update|\.add|\.append|{_REGISTERS.pattern}"
)


class History:
    """The paths that cells have written to. They outlast `%reset`, as the libraries do."""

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
                    if path[0] in imported:  # The variable may be local to a function, or deleted by now.
                        paths.add((*imported[path[0]], *path[1:]))


HISTORY = History()


class Assigned:
    """The attributes of libraries that the notebook has set, and their containers that it has filled."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, set[str]]] = {}
        self._containers: set[Address] = set()

    def note(self, owner: object, name: str) -> None:
        if _is_librarys(owner):
            self._found.setdefault(id(owner), (owner, set()))[1].add(name)

    def names(self, owner: object) -> set[str]:
        return self._found.get(id(owner), (owner, set()))[1]

    def owners(self) -> list[Any]:
        return [owner for owner, _ in self._found.values()]

    def values(self) -> list[Any]:
        """The values that were assigned. A library may use any of them, so every cell can reach them."""
        return [members(owner).get(name) for owner, names in self._found.values() for name in names]

    def containers(self) -> list[Address]:
        return [(home, name) for home, name in self._containers if name in members(sys.modules.get(home))]

    def read(self, namespace: Mapping[str, Any]) -> None:
        for owner, name in _places(HISTORY.assigned, namespace):
            self.note(owner, name)
        for owner, name in _places(HISTORY.filled, namespace):
            is_container = type(module_vars(owner).get(name)) in (dict, list, set)
            home = name_in_sys_modules(owner) if is_container else None
            if home and _is_librarys(owner) and home not in sys.stdlib_module_names:
                self._containers.add((home, name))


ASSIGNED = Assigned()


def members(owner: object) -> Mapping[str, Any]:
    """The attributes of a module or a class, read without running any code."""
    if issubclass(type(owner), types.ModuleType):
        return module_vars(owner)
    return vars(type)["__dict__"].__get__(owner) if issubclass(type(owner), type) else {}


def _is_librarys(owner: object) -> bool:
    """Whether a library defines the owner. The user's own modules and classes travel whole instead."""
    home = sys.modules.get(owner.__module__) if issubclass(type(owner), type) else owner
    return not is_users(home) and home is not sys.modules["__main__"]


def _places(paths: set[Path], namespace: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Yield the module or class that each path leads to, and the name of the attribute there."""
    for root, *attributes in paths:
        owner = namespace.get(root, sys.modules.get(root))
        for attribute in attributes[:-1]:
            owner = members(owner).get(attribute)
        if attributes and members(owner):
            yield owner, attributes[-1]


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
    """The path of a registering function. It may be called or be a decorator, so any mention counts."""
    path = _dotted(node)
    return path if path and _REGISTERS.search(path[-1]) else ()


def _dotted(node: ast.AST) -> Path:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()
