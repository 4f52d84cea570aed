"""Sends a few chosen variables to a process that has its own. No setting travels, and nothing is bound."""

import contextlib
from collections.abc import Mapping
from typing import Any

from . import bindings, cuda
from .decode import Decoder
from .graph import Graph
from .message import encode
from .notices import Problem
from .origins import silence
from .packing import PackedMessage, pack, unpack
from .reach import Reach
from .scope import Scope, collection_paused


def pack_variables(scope: Scope, chosen: Mapping[str, Any]) -> PackedMessage:
    """Pack the chosen values, along with the variables that their classes and functions name."""
    with collection_paused():
        graph = Graph(scope)
        reach = Reach(graph, "")
        reach.explore(chosen.values())
        message = encode(graph, bindings.column({**reach.reached_variables(), **chosen}, (), (), {}))
        message.cautions = graph.cautions()
        return pack(message)


def unpack_variables(scope: Scope, packed: PackedMessage) -> tuple[dict[str, Any], list[Problem]]:
    """Return the variables, and for each object that did not arrive whole, every variable that leads to it."""
    with collection_paused(), silence():
        message, buffers, meter = unpack(packed)
        decoder = Decoder(message, Graph(scope), None, meter)
        with contextlib.closing(buffers):
            decoder.reserve(cuda.RetryingAllocator(cuda.PATIENCE))
            decoder.run()
        values = {name: value for _, _, name, value in message.bindings.column(decoder.objects).rows()}
        problems = {**message.cautions, **decoder.failures}
        named = (
            problem
            for name, value in (values.items() if problems else ())
            for problem in decoder.name_problems(problems, {name: value}).values()
        )
        return values, [problem for problem in named if problem[1]]
