"""Finds what a cell can reach: the variables that its code names, and the code and modules behind them."""

import enum
import sys
import types
from collections.abc import Iterable
from typing import Any

from . import mentions
from .graph import Graph
from .module_attributes import attributes, is_owned
from .origins import is_users, module_vars

# Through these, code can get at any variable.
WIDENERS = frozenset({"eval", "exec", "globals", "locals", "vars", "dir", "get_ipython", "breakpoint"})
BACK_DOORS = frozenset({"__main__", "f_globals", "f_locals", "user_ns", "__globals__"})
# Unpickling finds the notebook's classes by name, and `__subclasses__` by their bases.
CLASS_FINDERS = frozenset(
    {"load", "loads", "read_pickle", "Unpickler", "get_type_hints", "load_from_checkpoint", "__subclasses__"}
)
_LONGEST_QUERY = 10_000


class Reach:
    def __init__(self, graph: Graph, source: str) -> None:
        self.graph = graph
        self.variables = graph.scope.variables()
        self.names: set[str] = set()
        self.mentions = mentions.Mentions()
        self.mentions.add(mentions.in_source(source))
        self.owners: dict[int, Any] = {}  # Modules and importable classes, whose attributes are watched.
        # The address of each object that a module keeps, by its id.
        self.homes: dict[int, tuple[str, str]] = {}

    def explore(self, roots: Iterable[object]) -> None:
        graph, pending, seen_words = self.graph, list(roots), -1
        while pending or len(self.mentions.words) != seen_words or self._wanted():
            seen_words = len(self.mentions.words)
            wanted = self._wanted()
            self.names |= wanted
            pending += [self.variables[name] for name in wanted]
            for value in pending:
                if type(value) is str and len(value) <= _LONGEST_QUERY:
                    self.mentions.variables.update(mentions.in_text(value))
            pending += self._named_attributes()
            graph.walk(pending)
            leads, graph.leads = graph.leads, []
            pending = [root for lead in leads for root in self._follow(lead)]
            if leads:
                seen_words = -1

    def reached_variables(self) -> dict[str, Any]:
        return {name: value for name, value in self.variables.items() if name in self.names}

    def at_home(self, module: str, name: str) -> object:
        """Return a module's container, and note that the child must fill its own copy and not replace it."""
        value = module_vars(sys.modules[module])[name]
        self.homes.setdefault(id(value), (module, name))
        return value

    def _wanted(self) -> set[str]:
        mentioned = self.mentions
        # A variable of the user's own may shadow a built-in, but `get_ipython` is always a variable.
        wide = (
            "get_ipython" in mentioned.variables or (WIDENERS & mentioned.variables) - self.variables.keys()
        )
        if wide or self.graph.holds_namespace or BACK_DOORS & mentioned.words:
            return self.variables.keys() - self.names
        wanted = mentioned.variables & self.variables.keys()
        if CLASS_FINDERS & mentioned.words:
            wanted |= {name for name, value in self.variables.items() if issubclass(type(value), type)}
        return wanted - self.names

    def _named_attributes(self) -> list[Any]:
        """The modules that the code imports, and what it names at the top level of a library."""
        found = [sys.modules[name] for name in self.mentions.imports if name in sys.modules]
        for owner in self.owners.values():
            if issubclass(type(owner), type) or is_owned(owner):
                continue
            members = module_vars(owner)
            for name in self.mentions.words & members.keys():
                value = members[name]
                if issubclass(type(value), (type, types.ModuleType)):
                    found.append(value)
                elif type(value) in (dict, list, set) and not name.startswith("_"):
                    found.append(value)
                    self.homes.setdefault(id(value), (members["__name__"], name))
        return [value for value in found if value not in self.graph.table]

    def _follow(self, lead: Any) -> list[Any]:
        """Note what a function, class or module leads to, and return the objects among that."""
        is_function, is_class = type(lead) is types.FunctionType, issubclass(type(lead), type)
        name = lead.__name__ if is_function or is_class else ""
        # Pickle looks a function or a class up by its variable when it is sent to a worker.
        if name in self.variables and self.variables[name] is lead:
            self.mentions.variables.add(name)
        if is_function:
            return self._follow_code(lead.__code__, lead.__globals__)
        if is_class:
            if self.graph.origins.address(lead) is None or issubclass(lead, enum.Enum):
                return []
            self.owners[id(lead)] = lead
            if not is_owned(lead):
                return []
            return [sys.modules[lead.__module__], *lead.__bases__, *attributes(lead).values()]
        return self._follow_module(lead) if issubclass(type(lead), types.ModuleType) else []

    def _follow_code(self, code: types.CodeType, home: dict[str, Any]) -> list[Any]:
        if home is self.graph.scope.namespace or home is vars(self.graph.scope.module):
            self.mentions.add(mentions.in_code(code))
            return []
        module = sys.modules.get(str(home.get("__name__")))
        if not is_users(module):
            return []
        imported = (sys.modules.get(name) for name in mentions.in_code(code).imports)
        return [module, *filter(is_users, imported)]

    def _follow_module(self, module: Any) -> list[Any]:
        self.owners[id(module)] = module
        if not is_owned(module):
            return []
        members = attributes(module)
        for name, value in members.items():
            self.homes.setdefault(id(value), (module.__name__, name))
        return list(members.values())
