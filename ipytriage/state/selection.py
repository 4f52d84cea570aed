"""Sends a few chosen variables to a process that has its own. No setting travels, and nothing is bound."""

import contextlib
from collections.abc import Mapping
from typing import Any

from . import bindings, cuda
from .blame import name_problems
from .decode import Decoder
from .encode import new_batches
from .graph import Graph, Table
from .handlers.base import CannotTravelError
from .message import Message, Packed
from .origins import Origins, silence
from .packing import PackedMessage, pack, unpack
from .payloads import pieces_of
from .reach import Reach
from .scope import Scope, collection_paused


def pack_variables(scope: Scope, chosen: Mapping[str, Any]) -> PackedMessage:
    """The scope's variables that their classes and functions name go with them."""
    with collection_paused():
        graph = Graph(scope, Table(scope.fixed_objects()), Origins(scope))
        reach = Reach(graph, "")
        reach.explore(chosen.values())
        needed = {name: value for name, value in reach.variables.items() if name in reach.names}
        column = bindings.column({**needed, **chosen}, (), (), {})
        graph.walk(column.parts)
        graph.finish()
        numbers = graph.table.numbers
        message = Message(
            len(graph.table.objects), new_batches(graph, carry=pieces_of), Packed.of(column, numbers)
        )
        cautions = ((numbers[id(obj)], kind.caution(obj)) for kind, obj in graph.members("caution"))
        message.cautions = {number: caution for number, caution in cautions if caution}
        return pack(message)


def unpack_variables(
    scope: Scope, packed: PackedMessage
) -> tuple[dict[str, Any], list[tuple[CannotTravelError, list[str]]]]:
    """Returns the variables, and for each object that did not arrive whole, every variable that leads to it."""
    with collection_paused(), silence():
        message, cargo, meter = unpack(packed)
        decoder = Decoder(message, Graph(scope, Table(scope.fixed_objects()), Origins(scope)), None, meter)
        with contextlib.closing(cargo):
            decoder.reserve(cuda.Patience(cuda.PATIENCE))
            decoder.run()
        values = {name: value for _, _, name, value in message.bindings.column(decoder.objects).rows()}
        problems = {**message.cautions, **decoder.failures}
        named = (
            problem
            for name, value in (values.items() if problems else ())
            for problem in name_problems(problems, message, decoder.objects, (), {name: value}, {})
        )
        return values, [problem for problem in named if problem[1]]
