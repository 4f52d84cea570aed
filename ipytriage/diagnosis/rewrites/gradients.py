"""Rewrites that stop a loop from keeping every step's autograd graph."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from .blocks import wrap
from .cell import CellSource, Edit
from .graphs import AutogradUses
from .nodes import last_name

_LOOPS = (ast.For, ast.While, ast.AsyncFor, ast.ListComp)
_TRAINS = r"backward|grad|step|fit|train"


def detach_kept(cell: CellSource) -> str | None:
    """What a loop sums or collects is detached, unless the total is differentiated later."""
    return cell.rewrite(
        lambda part: [part.replace(v, f"{part.operand(v)}.detach()") for v in _kept(cell, part)]
    )


def kept_with_graph(cell: CellSource) -> str | None:
    """The first statement that keeps a graph from one turn of a loop to the next."""
    for part in cell.parts:
        for value in _kept(cell, part):
            statement = next(node for node in part.ancestors(value) if isinstance(node, ast.stmt))
            return " ".join(part.text(statement).split())
    return None


def without_gradients(cell: CellSource) -> str | None:
    """Only for a cell that does not train."""
    if any(part.calls(_TRAINS) for part in cell.parts) or cell.calls("no_grad|inference_mode"):
        return None
    graph = AutogradUses(cell, cell)
    heavy = [
        statement
        for statement in cell.tree.body
        if not isinstance(statement, (ast.FunctionDef, ast.ClassDef))
        and any(
            isinstance(node, ast.Call) and (graph.made_by(node) or last_name(node) in graph.users)
            for node in ast.walk(statement)
        )
    ]
    if not heavy:
        return None
    return cell.apply(wrap(cell, heavy[0], heavy[-1], "with torch.no_grad():"), cell.imports("torch"))


def in_half_precision(cell: CellSource) -> str | None:
    """Each run of assignments that call a model or a loss goes under autocast."""

    def edits(part: CellSource) -> Iterator[Edit]:
        graph = AutogradUses(cell, part)
        runs: list[list[ast.stmt]] = []
        for node in sorted(part.nodes(ast.Assign), key=part.span):
            forward = any(isinstance(n, ast.Call) and graph.made_by(n) for n in ast.walk(node.value))
            in_class = any(isinstance(outer, ast.ClassDef) for outer in part.ancestors(node))
            if not forward or in_class or part.indentation(node) is None:
                continue
            last = runs[-1][-1] if runs else None
            if last and last.end_lineno == node.lineno - 1 and last.col_offset == node.col_offset:
                runs[-1].append(node)
            else:
                runs.append([node])
        for run in runs:
            yield from wrap(part, run[0], run[-1], 'with torch.autocast("cuda", dtype=torch.bfloat16):')

    if any(part.calls("autocast") for part in cell.parts):
        return None
    return cell.rewrite(edits, needs=cell.imports("torch"))


def _kept(cell: CellSource, part: CellSource) -> Iterator[ast.expr]:
    graph = AutogradUses(cell, part)
    for holder, value in _accumulations(part):
        outer = list(part.ancestors(value))
        in_loop = any(isinstance(node, _LOOPS) for node in (value, *outer))
        switched_off = any(
            isinstance(node, ast.With)
            and last_name(node.items[0].context_expr) in ("no_grad", "inference_mode")
            for node in outer
        )
        if in_loop and not switched_off and not graph.feeds_backward(holder):
            yield from filter(graph.carried_by, _items(value))


def _items(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, (ast.Tuple, ast.List, ast.Dict)):
        members = value.values if isinstance(value, ast.Dict) else value.elts
        return [item for member in members for item in _items(member)]
    return [value.elt] if isinstance(value, ast.ListComp) else [value]


def _accumulations(cell: CellSource) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in cell.nodes(ast.AugAssign):
        yield node.target, node.value
    for statement in cell.nodes(ast.Assign):
        target, value = statement.targets[0], statement.value
        if isinstance(value, ast.BinOp):
            for own, other in ((value.left, value.right), (value.right, value.left)):
                if any(
                    ast.unparse(node) == ast.unparse(target) for node in (own, *ast.iter_child_nodes(own))
                ):
                    yield target, other
                    break
        elif isinstance(target, ast.Subscript):
            yield target.value, value
        elif isinstance(value, ast.ListComp):
            yield target, value
    for call in cell.calls("append"):
        if isinstance(call.func, ast.Attribute) and len(call.args) == 1:
            yield call.func.value, call.args[0]
