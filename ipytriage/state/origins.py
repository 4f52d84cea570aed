"""Where an object comes from: the notebook, one of the user's own modules, or a library."""

import contextlib
import functools
import importlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import ModuleType
from typing import Any, ClassVar

from ..common.logs import suppress
from ..common.user_code import is_user_file
from .scope import Scope

Address = tuple[str, str]  # A module's name, and a dotted path within it.
PACKAGE = __name__.partition(".")[0]


def module_vars(module: object) -> dict[str, Any]:
    """A module's attributes, read without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    attributes: dict[str, Any] = vars(ModuleType)["__dict__"].__get__(module)
    return attributes


def instance_attributes(value: object) -> dict[str, Any]:
    """A copy of an object's attributes, read without running its code. A class or a module gives none."""
    if issubclass(type(value), (type, ModuleType)):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def name_in_sys_modules(module: object) -> str | None:
    name = module_vars(module).get("__name__")
    if isinstance(name, str) and sys.modules.get(name) is module:
        return name
    return next((name for name, other in sys.modules.copy().items() if other is module), None)


def is_users(module: object) -> bool:
    """Whether a module is Python source outside the standard library and the installed packages."""
    attributes = module_vars(module)
    path, name = attributes.get("__file__"), str(attributes.get("__name__"))
    return isinstance(path, str) and name.partition(".")[0] != PACKAGE and _is_users_file(path)


def is_users_home(name: str) -> bool:
    """Whether a module's name is that of the notebook, or of one of the user's own."""
    return name == "__main__" or is_users(sys.modules.get(name))


@functools.cache
def _is_users_file(path: str) -> bool:
    path = os.path.realpath(path)
    return path.endswith(".py") and is_user_file(path)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop what is printed. The streams stay in place, since an import may keep one for a logging handler."""
    streams = [stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "__dict__")]
    saved = [vars(stream).get("write") for stream in streams]
    for stream in streams:
        vars(stream)["write"] = io.StringIO().write
    try:
        yield
    finally:
        for stream, write in zip(streams, saved, strict=True):
            vars(stream).pop("write", None)
            if write:
                vars(stream)["write"] = write


def import_all(names: Sequence[str]) -> None:
    """Import modules quietly. If a variable needs one that fails, that variable's notice gives the error."""
    if names:
        importlib.invalidate_caches()
    with silence():  # The other process has shown what the imports print.
        for name in names:
            with suppress(Exception, SystemExit):
                importlib.import_module(name)


def resolve(module: str, path: str) -> Any:
    """The object at an address, importing its module if need be."""
    if not (found := sys.modules.get(module)):
        with silence():  # The other process has shown what the import prints.
            found = importlib.import_module(module)
    return functools.reduce(getattr, path.split("."), found) if path else found


@dataclass(frozen=True)
class ImportedModules:
    """The names of the modules that this process has imported."""

    names: frozenset[str]
    mark: tuple[int, str]  # The number of modules, and the name of the latest.
    _last: ClassVar["ImportedModules | None"] = None

    @classmethod
    def now(cls) -> "ImportedModules":
        """Return the same object until the next import, which spares listing and comparing the names."""
        # Read the latest name in one call into C, so that no other thread can import in between.
        mark = len(sys.modules), next(chain.from_iterable(map(reversed, [sys.modules])))
        if cls._last is None or cls._last.mark != mark:
            cls._last = cls(frozenset(sys.modules), mark)
        return cls._last


class Origins:
    """Finds the address at which the other process has its own copy of an object."""

    def __init__(self, scope: Scope, rebound: Iterable[Address] = (), listed: Iterable[str] = ()) -> None:
        self._scope = scope
        # The cell has rebound these addresses, so the kernel has other objects there.
        self._rebound = set(rebound)
        # The kernel has numbered all the code in these modules, so anything else in them is new.
        self._listed = set(listed)
        self._indexes: dict[str, dict[int, str]] = {}
        self._kept_anywhere = 0, set[int]()  # How many modules there were, and the ids of their attributes.

    def address(self, obj: object, path: str | None = None) -> Address | None:
        """The address that a class or function gives for itself, if it can really be found there."""
        module = getattr(obj, "__module__", None)
        path = path or getattr(obj, "__qualname__", None)
        if not isinstance(module, str) or not isinstance(path, str) or module in self._listed:
            return None
        found = sys.modules.get(module)
        if found is None:  # numpy names `numpy.rec` as a class's module long before importing it.
            return self._find(obj, _packages(module))
        if found is self._scope.module or not module_vars(found).get("__spec__", True):
            return None
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is obj and (module, path) not in self._rebound:
            return module, path
        return self._find(obj, _packages(module))

    def is_notebooks(self, cls: type) -> bool:
        return cls.__module__ == self._scope.module.__name__

    def is_own(self, cls: type) -> bool:
        """Whether the user wrote a class, in the notebook or in a module."""
        return self.is_notebooks(cls) or is_users(sys.modules.get(cls.__module__))

    def singleton(self, obj: object) -> Address | None:
        """The address at which a library keeps this instance of its own class, if it does."""
        return self._find(obj, _packages(type(obj).__module__))

    def has_singletons(self, objects: list[Any]) -> bool:
        indexes = map(self._index, _packages(type(objects[0]).__module__))
        return any(not index.keys().isdisjoint(map(id, objects)) for index in indexes)

    def anywhere(self, obj: object) -> Address | None:
        """The address at which any module keeps an object. This is slow, so it is a last resort."""
        if self._kept_anywhere[0] != len(sys.modules):
            self._kept_anywhere = len(sys.modules), set().union(*map(self._index, self._modules()))
        # A library that defines an object is imported before the modules that take it from there.
        return self._find(obj, self._modules()) if id(obj) in self._kept_anywhere[1] else None

    def _modules(self) -> list[str]:
        return [name for name, module in sys.modules.copy().items() if module is not self._scope.module]

    def _find(self, obj: object, modules: Iterable[str]) -> Address | None:
        for module in modules:
            name = self._index(module).get(id(obj))
            if name and (module, name) not in self._rebound and resolve(module, name) is obj:
                return module, name
        return None

    def _index(self, module: str) -> dict[int, str]:
        if module not in self._indexes:
            # `builtins._` is the last result shown, not a constant.
            attributes = {} if module == "builtins" else module_vars(sys.modules.get(module)).copy()
            self._indexes[module] = dict(zip(map(id, attributes.values()), attributes, strict=True))
        return self._indexes[module]


@functools.cache
def _packages(module: str) -> list[str]:
    """A module and its packages. For an accelerator such as `_abc`, the module that it serves is added."""
    names = str(module).split(".")
    packages = [".".join(names[:length]) for length in range(len(names), 0, -1)]
    return [*packages, names[0][1:]] if names[0].startswith("_") and names[0] != "__main__" else packages
