"""Objects that cannot be taken apart, and the placeholders that stand for them."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

from ...common.logs import log_exception
from ...compat.checks import UnsupportedVersionError
from .base import CannotTravelError, Handler, Parts, WalkContext, type_name

REMEDY = "Make it and use it within one cell, or run that cell without %%isolate."
UNSUPPORTED = "an object that ipytriage cannot copy in this version of its library"
NOT_MOVED = "not-moved"  # The notice code for what `%triage restart` left behind.


class LeftBehindError(RuntimeError):
    """Code used an object that is in another process."""


class Placeholder:
    """Stands for an object that could not travel, and raises on any use."""

    __slots__ = ("__weakref__", "_left_behind")

    def __init__(self, reason: CannotTravelError) -> None:
        object.__setattr__(self, "_left_behind", Absence(reason))

    def __repr__(self) -> str:
        reason = absence_of(self).reason
        cause = "a restart" if reason.code == NOT_MOVED else "%%isolate"
        return f"<left behind by {cause}: {reason.what or 'a closed object'}>"

    def __getattr__(self, name: str) -> Any:
        # Tools probe any object for private names, as IPython does for `_repr_html_`.
        if name.startswith("_"):
            raise AttributeError(name)
        if not absence_of(self).reason.what and name in ("close", "closed"):
            return name == "closed" or (lambda: None)
        return _refuse(self)


@dataclass
class Absence:
    reason: CannotTravelError
    names: tuple[str, ...] = ()
    used: bool = False


def absence_of(placeholder: Placeholder) -> Absence:
    absence: Absence = object.__getattribute__(placeholder, "_left_behind")
    return absence


def _refuse(placeholder: Placeholder, *args: object, **keywords: object) -> NoReturn:
    __tracebackhide__ = True
    absence = absence_of(placeholder)
    absence.used = True
    subject = f"`{absence.names[0]}` held" if absence.names else "This was"
    way = (
        "to this process" if absence.reason.code == NOT_MOVED else "between the notebook and an isolated cell"
    )
    raise LeftBehindError(
        f"{subject} {absence.reason.what or 'a closed object'}, and it could not be moved {way}. "
        f"{absence.reason.remedy or REMEDY}"
    )


_OPERATIONS = """
    call setattr delattr getitem setitem delitem iter next aiter anext await len contains bool enter exit aenter aexit
    int float index fspath neg lt le gt ge add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow reduce_ex
"""
for _operation in _OPERATIONS.split():
    setattr(Placeholder, f"__{_operation}__", _refuse)


@dataclass(frozen=True)
class Opaque(Handler):
    """An object that stays where it is, as a socket must. The other process gets a placeholder."""

    what: str = ""
    remedy: str = REMEDY
    sealed = True

    @staticmethod
    def because(error: Exception) -> "Opaque":
        if isinstance(error, CannotTravelError) and error.what:
            return Opaque(error.what, error.remedy or REMEDY)
        return Opaque(UNSUPPORTED, str(error)) if isinstance(error, UnsupportedVersionError) else Opaque()

    def is_spent(self, obj: object) -> bool:
        """Whether the object is closed or finished, so that nothing is lost with it."""
        return inspect.getattr_static(obj, "closed", None) is not None and _is_closed(obj)

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        what = self.what or f"an object that cannot be pickled ({type_name(type(obj))})"
        return ("" if self.is_spent(obj) else what), self.remedy

    def make(self, *recipe: Any) -> object:
        raise CannotTravelError(*recipe)

    def renew(self, obj: object, *recipe: Any) -> object:
        what, remedy = recipe
        if what:
            raise CannotTravelError(what, remedy, code="not-updated")
        if hasattr(obj, "close"):
            obj.close()
        return obj

    def fingerprint(self, obj: object, context: WalkContext) -> object:
        """Only a spent object can be made in the child, and it cannot change."""
        return None


def _is_closed(obj: Any) -> bool:
    try:
        return obj.closed is True
    except Exception as error:
        log_exception(error)
        return False


@dataclass(frozen=True)
class HandleHolder(Opaque):
    """An object that would use or free a handle of its own process. See `handles`."""

    what: str = "an object that keeps a native address or a file descriptor as a number"
    remedy: str = "Open it, use it and close it within one cell, or run that cell without %%isolate."

    def is_spent(self, obj: object) -> bool:
        return False

    def error(self) -> CannotTravelError:
        return CannotTravelError(self.what, self.remedy)


class Disposable(Opaque):
    """The interpreter's own machinery, such as a traceback. It stays behind without a notice."""

    def is_spent(self, obj: object) -> bool:
        return True


class LeftBehind(Handler):
    """A placeholder from an earlier cell. It gets no second notice."""

    def recipe(self, obj: Placeholder, context: WalkContext) -> Parts:
        absence = absence_of(obj)
        return (absence.reason.what, absence.reason.remedy, absence.reason.code, *absence.names)

    def make(self, *recipe: Any) -> object:
        placeholder = Placeholder(CannotTravelError(*recipe[:3]))
        absence_of(placeholder).names = recipe[3:]
        return placeholder


@dataclass(frozen=True)
class GeneratorObject(Opaque):
    what: str = "a generator, whose position cannot be copied"
    remedy: str = "Turn it into a list, or make it and use it up within one cell."

    def is_spent(self, obj: object) -> bool:
        return not any(getattr(obj, f"{prefix}_frame", None) for prefix in ("gi", "cr", "ag"))

    def make(self, *recipe: Any) -> object:
        if recipe[0]:
            return super().make(*recipe)
        finished = (None for _ in ())
        finished.close()
        return finished
