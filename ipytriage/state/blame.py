"""Find the variables behind the objects of a message that did not arrive whole."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from .graph import Group
from .handlers.base import CannotTravelError
from .message import Message
from .notices import holders


def name_problems(
    problems: Mapping[int, CannotTravelError],
    message: Message,
    objects: list[Any],
    groups: Iterable[Group],
    variables: Mapping[str, Any],
    replaced: Mapping[int, object],
) -> list[tuple[CannotTravelError, list[str]]]:
    problems = {number: error for number, error in problems.items() if error.what}
    if not problems:
        return []
    numbers = {id(obj): number for number, obj in (*enumerate(objects), *replaced.items())}
    parents: dict[int, list[int]] = defaultdict(list)
    sent = set()
    for batch in message.batches:
        sent.update(batch.numbers)
        for number, recipe, contents in zip(
            batch.numbers, batch.recipes.split(), batch.contents.split(), strict=True
        ):
            for part in (*recipe.numbers, *contents.numbers):
                parents[part].append(number)
    for group in groups:
        for (obj, held), made_from in zip(group.rows(), group.recipes.rows(), strict=True):
            if (number := numbers.get(id(obj), -1)) not in sent:
                parts = (*made_from, *held, *group.kind.reaches([obj]))
                for part in filter(None, map(numbers.get, map(id, parts))):
                    parents[part].append(number)
    names: dict[int, list[str]] = defaultdict(list)
    for name, value in variables.items():
        if id(value) in numbers:
            names[numbers[id(value)]].append(name)
    return [(error, holders(number, parents, names)) for number, error in problems.items()]
