"""Chooses the variables that are worth keeping after a crash, from the source of the code that was running."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import source
from .summaries import is_definition, is_library_instance, summarize

_MOST_SHOWN = 8
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_STATEFUL = source.ADDS + 1


def keepable(frames: Sequence[types.FrameType], namespace: Mapping[str, Any]) -> dict[str, str]:
    """Models and optimisers come first, then what the code adds to, then what the cell has bound.

    `frames` are the user's, innermost first. A running function's own variables count too.
    """
    variables = {name: value for frame in frames for name, value in frame.f_locals.items()} | dict(namespace)
    ranks: dict[str, int] = {}
    for statement, is_top_level in _running(frames):
        for name in {node.id for node in source.names_in(statement.node)}:
            value = variables.get(name)
            if value is None or name.startswith("_") or name == "self" or is_definition(value):
                continue
            is_parameter = is_library_instance(value, "torch.nn", "Parameter")
            is_stateful = is_parameter or hasattr(type(value), "load_state_dict")
            rank = _STATEFUL if is_stateful else source.fills(statement.node, name)
            is_counter = isinstance(statement.node, ast.For) and type(value) is int
            if is_top_level and is_counter and name in source.targets(statement.node):
                rank = source.ADDS
            # A constant is quicker to type again, and a variable that a loop binds lasts for only one iteration.
            lasts = name in namespace and is_top_level and not statement.in_loop
            if rank != source.BINDS or (lasts and type(value) not in _PLAIN):
                ranks[name] = max(rank, ranks.get(name, 0))
    # A function's parameter is often a global variable under another name.
    own = {id(value) for name, value in namespace.items() if name in ranks}
    names = (n for n in sorted(ranks) if ranks[n] and (n in namespace or id(variables[n]) not in own))
    best = sorted(names, key=lambda name: -ranks[name])[:_MOST_SHOWN]
    # A loop's counter is worth keeping only along with the loop's results.
    if all(type(variables[name]) is int for name in best):
        return {}
    return {name: summarize(variables[name], name=name) for name in best}


def _running(frames: Sequence[types.FrameType]) -> Iterator[tuple[source.FrameStatement, bool]]:
    """Yield the statements of the running cell and functions, and whether each is at the top level."""
    for frame in frames:
        file = frame.f_code.co_filename
        scope = set(source.nodes_of_function(source.tree_of(file), frame.f_lineno or 0))
        for statement in source.statements(file, source.tree_of(file)):
            if statement.node in scope:
                yield statement, frame.f_locals is frame.f_globals
