"""Objects that the other process has its own copy of, which travel as an address."""

import sys
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..origins import is_users, module_vars, name_in_sys_modules, resolve
from .base import CannotTravelError, Division, Kind, Parts, Varied, flatten, pairs, type_name

if TYPE_CHECKING:
    from ..graph import Graph


@dataclass(frozen=True)
class Named(Kind):
    """A class or function that can be imported."""

    constant = True
    leads_on = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        address = graph.origins.address(obj) or graph.origins.anywhere(obj)
        if address is None:
            raise CannotTravelError(f"{obj!r}, which is compiled code that cannot be imported by name")
        return address

    def make(self, *recipe: Any) -> Any:
        return resolve(*recipe)


@dataclass(frozen=True)
class Singleton(Named):
    """An instance that a library keeps at its top level, such as `os.environ` or `dataclasses.MISSING`."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (*(graph.origins.singleton(obj) or ()), type(obj).__name__)

    def make(self, *recipe: Any) -> Any:
        module, path, class_name = recipe
        found = resolve(module, path)
        if type(found).__name__ != class_name:
            raise CannotTravelError(f"{module}.{path}, which that library set up in another process")
        return found


@dataclass(frozen=True)
class OrSingleton(Kind):
    """Instances of a library's class, any of which the library may be keeping as its own."""

    otherwise: Kind

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        if graph.origins.has_singletons(objects):
            kept = {id(obj): obj for obj in objects if graph.origins.singleton(obj)}
            yield Singleton(), list(kept.values())
            objects = [obj for obj in objects if id(obj) not in kept]
        if objects:
            yield from self.otherwise.divide(objects, graph)


@dataclass(frozen=True)
class Sentinel(Kind):
    """A bare `object()`, whose only property is its identity."""

    constant = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return graph.origins.anywhere(obj) or ()

    def make(self, *recipe: Any) -> Any:
        return resolve(*recipe) if recipe else object()


@dataclass(frozen=True)
class ImportedModule(Named):
    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        if name := name_in_sys_modules(obj):
            return name, ""
        return super().recipe(obj, graph)


@dataclass(frozen=True)
class Module(Varied):
    """A module that no import would find, such as one loaded from a path, travels whole."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        return ImportedModule() if is_importable(obj) else self

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return obj.__name__, sys.modules.get(obj.__name__) is obj

    def make(self, *recipe: Any) -> Any:
        name, registered = recipe
        module = types.ModuleType(name)
        if registered:
            sys.modules[name] = module
        return module

    def contents(self, obj: Any) -> Parts:
        return flatten(vars(obj))

    def fill(self, obj: Any, contents: Parts) -> None:
        vars(obj).clear()
        vars(obj).update(pairs(contents))


def is_importable(module: object) -> bool:
    attributes = module_vars(module)
    name = str(attributes.get("__name__"))
    if type(module) is not types.ModuleType or (attributes.get("__file__") and not is_users(module)):
        return True
    if name_in_sys_modules(module) is None:
        return "." in name and not is_users(module)
    return "." in name or attributes.get("__spec__") is not None


@dataclass(frozen=True)
class Attribute(Kind):
    """What `getattr` gives each time that it is asked: a native method, bound or not, or a descriptor."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        if hasattr(obj, "__objclass__") and not hasattr(obj, "__self__"):
            # From Python 3.15, all classes share the descriptors of `__dict__` and `__weakref__`. They name
            # `object` as their class, which does not have them.
            shared = vars(Kind).get(obj.__name__) is obj
            return Kind if shared else obj.__objclass__, obj.__name__, True
        owner = obj.__self__
        if owner is not None and getattr(owner, obj.__name__, None) is not None:
            return owner, obj.__name__, False
        raise CannotTravelError(f"a {type_name(type(obj))} that cannot be imported by name")

    def make(self, *recipe: Any) -> Any:
        owner, name, unbound = recipe
        return vars(owner)[name] if unbound else getattr(owner, name)


@dataclass(frozen=True)
class NativeFunction(Named):
    leads_on = False

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        for obj in objects:
            owner = obj.__self__
            free = owner is None or isinstance(owner, types.ModuleType) or not hasattr(owner, obj.__name__)
            yield (self if free else Attribute()), [obj]

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        # A function that has been replaced in its module is still found there by a process that has
        # not yet applied the replacement.
        address = graph.origins.address(obj, obj.__name__) or graph.origins.anywhere(obj)
        if address is None and obj.__module__ in sys.modules:
            return obj.__module__, obj.__name__
        return address or obj.__reduce__()[1]

    def make(self, *recipe: Any) -> Any:
        return resolve(*recipe) if isinstance(recipe[0], str) else getattr(*recipe)
