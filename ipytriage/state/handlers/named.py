"""Objects that the other process has its own copy of, which travel as an address."""

import sys
import types
from dataclasses import dataclass
from typing import Any

from ..origins import is_users, module_vars, name_in_sys_modules, resolve
from .base import (
    CannotTravelError,
    ChoosingHandler,
    Division,
    Handler,
    Parts,
    WalkContext,
    flatten,
    pairs,
    type_name,
)


class Named(Handler):
    """A class or function that can be imported."""

    constant = True
    leads_on = True

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        address = context.origins.address(obj) or context.origins.anywhere(obj)
        if address is None:
            raise CannotTravelError(f"{obj!r}, which is compiled code that cannot be imported by name")
        return address

    def make(self, *recipe: Any) -> Any:
        return resolve(*recipe)


class Singleton(Named):
    """An instance that a library keeps at its top level, such as `os.environ` or `dataclasses.MISSING`."""

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return (*(context.origins.singleton(obj) or ()), type(obj).__name__)

    def make(self, *recipe: Any) -> object:
        module, path, class_name = recipe
        found = resolve(module, path)
        if type(found).__name__ != class_name:
            raise CannotTravelError(f"{module}.{path}, which that library set up in another process")
        return found


@dataclass(frozen=True)
class OrSingleton(Handler):
    """Sends by address the instances that their library keeps, and leaves the rest to another handler."""

    otherwise: Handler

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        if context.origins.has_singletons(objects):
            kept = {id(obj): obj for obj in objects if context.origins.singleton(obj)}
            yield Singleton(), list(kept.values())
            objects = [obj for obj in objects if id(obj) not in kept]
        if objects:
            yield from self.otherwise.divide(objects, context)


class Sentinel(Handler):
    """A bare `object()`, whose only property is its identity."""

    constant = True

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return context.origins.anywhere(obj) or ()

    def make(self, *recipe: Any) -> object:
        return resolve(*recipe) if recipe else object()


class ImportedModule(Named):
    def recipe(self, obj: object, context: WalkContext) -> Parts:
        if name := name_in_sys_modules(obj):
            return name, ""
        return super().recipe(obj, context)


class Module(ChoosingHandler):
    """A module that no import would find, such as one loaded from a path, travels whole."""

    def choose(self, obj: types.ModuleType, context: WalkContext) -> Handler:
        return ImportedModule() if is_importable(obj) else self

    def recipe(self, obj: types.ModuleType, context: WalkContext) -> Parts:
        return obj.__name__, sys.modules.get(obj.__name__) is obj

    def make(self, *recipe: Any) -> object:
        name, registered = recipe
        module = types.ModuleType(name)
        if registered:
            sys.modules[name] = module
        return module

    def contents(self, obj: types.ModuleType) -> Parts:
        return flatten(vars(obj))

    def fill(self, obj: types.ModuleType, contents: Parts) -> None:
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


class Attribute(Handler):
    """A native method or a descriptor, which is looked up again on its owner."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        if hasattr(obj, "__objclass__") and not hasattr(obj, "__self__"):
            # From Python 3.15, all classes share the descriptors of `__dict__` and `__weakref__`. They name
            # `object` as their class, which does not have them.
            shared = vars(Handler).get(obj.__name__) is obj
            return Handler if shared else obj.__objclass__, obj.__name__, True
        owner = obj.__self__
        if owner is not None and getattr(owner, obj.__name__, None) is not None:
            return owner, obj.__name__, False
        raise CannotTravelError(f"a {type_name(type(obj))} that cannot be imported by name")

    def make(self, *recipe: Any) -> object:
        owner, name, unbound = recipe
        return vars(owner)[name] if unbound else getattr(owner, name)


class NativeFunction(Named):
    leads_on = False

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        for obj in objects:
            owner = obj.__self__
            free = owner is None or isinstance(owner, types.ModuleType) or not hasattr(owner, obj.__name__)
            yield (self if free else Attribute()), [obj]

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        # A function that has been replaced in its module is still found there by a process that has
        # not yet applied the replacement.
        address = context.origins.address(obj, obj.__name__) or context.origins.anywhere(obj)
        if address is None and obj.__module__ in sys.modules:
            return obj.__module__, obj.__name__
        return address or obj.__reduce__()[1]

    def make(self, *recipe: Any) -> object:
        return resolve(*recipe) if isinstance(recipe[0], str) else getattr(*recipe)
