"""Turn recorded objects into the batches of a message."""

import functools
from collections.abc import Callable, Iterable, Iterator

from .graph import Graph, Group
from .memory import Block
from .message import Batch, Packed
from .payloads import Owners, Payload, pieces_of


def _blocks_of(groups: Iterable[Group], numbers: dict[int, int]) -> Iterator[tuple[int, Block]]:
    for group in groups:
        if group.kind.defines("block"):
            blocks = ((numbers[id(obj)], group.kind.block(obj)) for obj in group.objects)
            yield from ((number, block) for number, block in blocks if block)


def batch_of(group: Group, numbers: dict[int, int], payloads: list[Payload] | None) -> Batch:
    own = list(map(numbers.__getitem__, map(id, group.objects)))
    return Batch(
        group.kind, own, Packed.of(group.recipes, numbers), Packed.of(group.contents, numbers), payloads
    )


def new_batches(
    graph: Graph, known: Iterable[Group] = (), carry: Callable[[Block], Payload] = pieces_of
) -> list[Batch]:
    """Everything in the graph, by value. A borrowed block may lie inside one of the `known` objects."""
    numbers, groups = graph.table.numbers, list(graph.groups.values())
    owners = functools.cache(lambda: Owners(_blocks_of([*known, *groups], numbers)))

    def payload(group: Group, obj: object) -> Payload:
        block = group.kind.block(obj)
        if block is None or block.external:
            return None
        return (owners().of(numbers[id(obj)], block) if block.borrowed else None) or carry(block)

    def payloads(group: Group) -> list[Payload] | None:
        return [payload(group, obj) for obj in group.objects] if group.kind.defines("block") else None

    return [batch_of(group, numbers, payloads(group)) for group in groups]
