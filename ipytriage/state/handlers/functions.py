"""Functions, and the things that wrap them."""

import functools
import linecache
import marshal
import sys
import types
from dataclasses import dataclass
from typing import Any

from ...compat.cpython_objects import cached_calls, refill_cache
from ..origins import is_users, module_vars
from ..scope import UNSET
from .base import ChoosingHandler, Handler, Parts, WalkContext
from .named import Attribute, Named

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


class Function(ChoosingHandler):
    """A function that cannot be imported. It uses the live globals of whichever process it is in."""

    leads_on = True

    def choose(self, obj: types.FunctionType, context: WalkContext) -> Handler:
        in_notebook = obj.__globals__ is vars(context.scope.module)
        if in_notebook or not context.origins.address(obj):
            return self
        return Editable() if is_users(sys.modules.get(str(obj.__globals__.get("__name__")))) else Named()

    def recipe(self, obj: types.FunctionType, context: WalkContext) -> Parts:
        home = obj.__globals__
        for module in (context.scope.module, sys.modules.get(str(home.get("__name__")))):
            if module_vars(module) is home:
                return (obj.__code__, module, *(obj.__closure__ or ()))
        return (obj.__code__, home, *(obj.__closure__ or ()))

    def make(self, *recipe: Any) -> object:
        code, home, *cells = recipe
        home = home if isinstance(home, dict) else module_vars(home)
        return types.FunctionType(code, home, closure=tuple(cells))

    def contents(self, obj: types.FunctionType) -> Parts:
        # From Python 3.14, reading `__annotations__` would evaluate them.
        annotations = getattr(obj, "__annotate__", None) or obj.__annotations__
        return [*[getattr(obj, name) for name in FUNCTION_FIELDS], annotations]

    def fill(self, obj: types.FunctionType, contents: Parts) -> None:
        *fields, annotations = contents
        for name, value in zip(FUNCTION_FIELDS, fields, strict=True):
            setattr(obj, name, value)
        setattr(obj, "__annotate__" if callable(annotations) else "__annotations__", annotations)


class Editable(Named):
    """A function of the user's own module. Its code goes too, since the file may have been edited."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return (*super().recipe(obj, context), marshal.dumps(obj.__code__))

    def make(self, *recipe: Any) -> object:
        function, code = super().make(*recipe[:-1]), marshal.loads(recipe[-1])
        own = getattr(function, "__code__", code)
        if own != code and (own.co_freevars, own.co_argcount) == (code.co_freevars, code.co_argcount):
            function.__code__ = code
        return function


class CodeObject(Handler):
    """A code object, with the cell that it came from, so that tracebacks and `inspect` find its source."""

    constant = True

    def recipe(self, obj: types.CodeType, context: WalkContext) -> Parts:
        entry: Any = linecache.cache.get(obj.co_filename, ())
        # Only an entry with no modification time has no file to be read from again.
        lines = entry[2] if len(entry) == 4 and entry[1] is None else None
        return marshal.dumps(obj), lines

    def make(self, *recipe: Any) -> object:
        data, lines = recipe
        code = marshal.loads(data)
        if lines is not None:
            entry = (sum(map(len, lines)), None, lines, code.co_filename)
            linecache.cache.setdefault(code.co_filename, entry)
        return code


class ClosureCell(Handler):
    exact = True

    def recipe(self, obj: types.CellType, context: WalkContext) -> Parts:
        return ()

    def make(self, *recipe: Any) -> object:
        return types.CellType()

    def contents(self, obj: types.CellType) -> Parts:
        try:
            return (obj.cell_contents,)
        except ValueError:
            return (UNSET,)

    def fill(self, obj: types.CellType, contents: Parts) -> None:
        obj.cell_contents = contents[0]
        if contents[0] is UNSET:
            del obj.cell_contents


class Method(ChoosingHandler):
    def choose(self, obj: types.MethodType, context: WalkContext) -> Handler:
        """Send a method of a stream or of the shell by name, since each process has its own."""
        anchored = any(obj.__self__ is anchor for anchor in context.scope.anchors.values())
        return Attribute() if anchored and hasattr(obj.__self__, getattr(obj, "__name__", "")) else self

    def recipe(self, obj: types.MethodType, context: WalkContext) -> Parts:
        return obj.__func__, obj.__self__

    def make(self, *recipe: Any) -> object:
        return types.MethodType(*recipe)


@dataclass(frozen=True)
class Wrapper(Handler):
    """A property, classmethod or staticmethod: its constructor's arguments are fields of it."""

    base: Any
    fields: tuple[str, ...]

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return (type(obj), *[getattr(obj, name) for name in self.fields])

    def make(self, *recipe: Any) -> object:
        made = self.base.__new__(*recipe)
        self.base.__init__(made, *recipe[1:])
        return made


class Partial(Handler):
    def make(self, *recipe: Any) -> object:
        return functools.partial.__new__(recipe[0], print)

    def contents(self, obj: functools.partial[Any]) -> Parts:
        return obj.func, obj.args, obj.keywords

    def fill(self, obj: functools.partial[Any], contents: Parts) -> None:
        functools.partial.__setstate__(obj, (*contents, vars(obj)))  # type: ignore[attr-defined]


class Cached(ChoosingHandler):
    """An `lru_cache` travels with its entries. Refilling it starts its counts of hits and misses anew."""

    def choose(self, obj: object, context: WalkContext) -> Handler:
        return Named() if context.origins.address(obj) else self

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        parameters = obj.cache_parameters()
        return obj.__wrapped__, parameters["maxsize"], parameters["typed"]

    def make(self, *recipe: Any) -> object:
        function, maxsize, typed = recipe
        return functools.lru_cache(maxsize, typed)(function)

    def contents(self, obj: object) -> Parts:
        return [vars(obj), *cached_calls(obj)]

    def hashes(self, contents: Parts) -> bool:
        return len(contents) > 1

    def fill(self, obj: object, contents: Parts) -> None:
        obj.__dict__ = contents[0]
        refill_cache(obj, contents[1:])
