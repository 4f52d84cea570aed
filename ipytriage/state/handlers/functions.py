"""Functions, and the things that wrap them."""

import functools
import linecache
import marshal
import sys
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..origins import is_users, module_vars
from .base import UNSET, Kind, Parts, Varied
from .named import Attribute, Named

if TYPE_CHECKING:
    from ..graph import Graph

FUNCTION_FIELDS = (
    "__code__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    *(["__type_params__"] if sys.version_info >= (3, 12) else []),
)


@dataclass(frozen=True)
class Function(Varied):
    """A function that cannot be imported. Its globals are the live ones, on whichever side it is."""

    leads_on = True

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        in_notebook = obj.__globals__ is vars(graph.scope.module)
        if in_notebook or not graph.origins.address(obj):
            return self
        return Editable() if is_users(sys.modules.get(str(obj.__globals__.get("__name__")))) else Named()

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        home = obj.__globals__
        for module in (graph.scope.module, sys.modules.get(str(home.get("__name__")))):
            if module_vars(module) is home:
                return (obj.__code__, module, *(obj.__closure__ or ()))
        return (obj.__code__, home, *(obj.__closure__ or ()))

    def make(self, *recipe: Any) -> Any:
        code, home, *cells = recipe
        home = home if isinstance(home, dict) else module_vars(home)
        return types.FunctionType(code, home, closure=tuple(cells))

    def contents(self, obj: Any) -> Parts:
        # From Python 3.14, reading `__annotations__` would evaluate them.
        annotations = getattr(obj, "__annotate__", None) or obj.__annotations__
        return [*[getattr(obj, name) for name in FUNCTION_FIELDS], annotations]

    def fill(self, obj: Any, contents: Parts) -> None:
        *fields, annotations = contents
        for name, value in zip(FUNCTION_FIELDS, fields, strict=True):
            setattr(obj, name, value)
        setattr(obj, "__annotate__" if callable(annotations) else "__annotations__", annotations)


@dataclass(frozen=True)
class Editable(Named):
    """A function of the user's own module. Its code goes too, since the file may have been edited."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (*super().recipe(obj, graph), marshal.dumps(obj.__code__))

    def make(self, *recipe: Any) -> Any:
        function, code = super().make(*recipe[:-1]), marshal.loads(recipe[-1])
        own = getattr(function, "__code__", code)
        if own != code and (own.co_freevars, own.co_argcount) == (code.co_freevars, code.co_argcount):
            function.__code__ = code
        return function


@dataclass(frozen=True)
class CodeObject(Kind):
    """A code object, with the cell that it came from, so that tracebacks and `inspect` find its source."""

    constant = True
    leads_on = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        entry: Any = linecache.cache.get(obj.co_filename, ())
        # Only an entry with no modification time has no file to be read from again.
        lines = entry[2] if len(entry) == 4 and entry[1] is None else None
        return marshal.dumps(obj), lines

    def make(self, *recipe: Any) -> Any:
        data, lines = recipe
        code = marshal.loads(data)
        if lines is not None:
            entry = (sum(map(len, lines)), None, lines, code.co_filename)
            linecache.cache.setdefault(code.co_filename, entry)
        return code


@dataclass(frozen=True)
class ClosureCell(Kind):
    exact = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return ()

    def make(self, *recipe: Any) -> Any:
        return types.CellType()

    def contents(self, obj: Any) -> Parts:
        try:
            return (obj.cell_contents,)
        except ValueError:
            return (UNSET,)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.cell_contents = contents[0]
        if contents[0] is UNSET:
            del obj.cell_contents


@dataclass(frozen=True)
class Method(Varied):
    def choose(self, obj: Any, graph: "Graph") -> Kind:
        """Each side's streams and shell have methods of their own."""
        anchored = any(obj.__self__ is anchor for anchor in graph.scope.anchors.values())
        return Attribute() if anchored and hasattr(obj.__self__, getattr(obj, "__name__", "")) else self

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return obj.__func__, obj.__self__

    def make(self, *recipe: Any) -> Any:
        return types.MethodType(*recipe)


@dataclass(frozen=True)
class Wrapper(Kind):
    """A property, classmethod or staticmethod: its constructor's arguments are fields of it."""

    base: Any
    fields: tuple[str, ...]

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (type(obj), *[getattr(obj, name) for name in self.fields])

    def make(self, *recipe: Any) -> Any:
        made = self.base.__new__(*recipe)
        self.base.__init__(made, *recipe[1:])
        return made


@dataclass(frozen=True)
class Partial(Kind):
    def make(self, *recipe: Any) -> Any:
        return functools.partial.__new__(recipe[0], print)

    def contents(self, obj: Any) -> Parts:
        return obj.func, obj.args, obj.keywords

    def fill(self, obj: Any, contents: Parts) -> None:
        functools.partial.__setstate__(obj, (*contents, vars(obj)))  # type: ignore[attr-defined]
