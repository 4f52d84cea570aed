"""The rows of a message that put objects in their places: variables, attributes, settings and extras."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..common.logs import log_exception
from . import module_attributes, process
from .handlers.base import Column, Parts
from .handlers.opaque import Placeholder, absence_of
from .notices import StateNotice
from .scope import UNSET, Scope

VARIABLE, ATTRIBUTE, SETTING, EXTRA = "variable", "attribute", "setting", "extra"
_SETTING_REMEDY = "Make it in each cell that needs it, or leave out %%isolate."


def column(
    variables: Mapping[str, Any],
    attributes: Iterable[module_attributes.Change],
    settings: Iterable[process.Change],
    extras: Mapping[str, Any],
) -> Column:
    return Column.of(
        [
            *((VARIABLE, None, name, value) for name, value in variables.items()),
            *((ATTRIBUTE, *change) for change in attributes),
            *((SETTING, *change) for change in settings),
            *((EXTRA, None, name, value) for name, value in extras.items()),
        ]
    )


def bind(scope: Scope, rows: Iterable[Parts]) -> tuple[dict[str, Any], list[StateNotice]]:
    """Put the objects in their places. Return the extras, and a notice for each setting that failed."""
    extras, notices = {}, list[StateNotice]()
    for place, owner, name, value in rows:
        if place == VARIABLE:
            _bind_variable(scope.namespace, name, value)
        elif type(value) is Placeholder or type(owner) is Placeholder:
            continue  # Keep this process's own value, which is better than a placeholder.
        elif place == EXTRA:
            extras[name] = value
        else:
            notices += apply(place, owner, name, value)
    return extras, notices


def apply(place: str, owner: Any, name: Any, value: Any) -> Iterator[StateNotice]:
    try:
        (module_attributes.assign if place == ATTRIBUTE else process.assign)(owner, name, value)
    except Exception as error:
        log_exception(error)
        text = f"The setting `{name}` could not be carried over ({error}). {_SETTING_REMEDY}"
        yield StateNotice("setting-lost", (str(name),), text)


def _bind_variable(namespace: dict[str, Any], name: str, value: object) -> None:
    if value is UNSET:
        namespace.pop(name, None)
        return
    namespace[name] = value
    if type(value) is Placeholder and not absence_of(value).names:
        absence_of(value).names = (name,)
