"""Rewrites that stop a loop from keeping every step's autograd graph."""

import ast
from collections.abc import Iterator

from .cell import CellSource, Edit, last_name, wrap
from .graphs import AutogradUses

_LOOPS = (ast.For, ast.While, ast.AsyncFor, ast.ListComp)
_TRAINS = r"backward|grad|step|fit|train"


def detach_kept(cell: CellSource) -> str | None:
    """Detach what a loop sums or collects, unless the total is differentiated later."""
    return cell.rewrite(
        lambda part: [part.replace(v, f"{part.operand(v)}.detach()") for v in _kept(cell, part)]
    )


def kept_with_graph(cell: CellSource) -> str | None:
    """Quote the first statement that keeps a graph from one iteration of a loop to the next."""
    for part in cell.parts:
        for value in _kept(cell, part):
            return " ".join(part.text(part.statement_of(value)).split())
    return None


def without_gradients(cell: CellSource) -> str | None:
    """Run the statements that call a model under no_grad, provided that the cell does not train."""
    if cell.all_calls(_TRAINS) or cell.calls("no_grad|inference_mode"):
        return None
    graph = AutogradUses(cell, cell)
    heavy = [
        statement
        for statement in cell.tree.body
        if not isinstance(statement, (ast.FunctionDef, ast.ClassDef))
        and any(
            isinstance(node, ast.Call) and (graph.made_by(node) or last_name(node) in graph.model_callers)
            for node in ast.walk(statement)
        )
    ]
    if not heavy:
        return None
    return cell.apply(wrap(cell, heavy[0], heavy[-1], "with torch.no_grad():"), cell.imports("torch"))


def in_half_precision(cell: CellSource) -> str | None:
    """Put each run of assignments that call a model or a loss under autocast."""

    def edits(part: CellSource) -> Iterator[Edit]:
        graph = AutogradUses(cell, part)
        runs: list[list[ast.stmt]] = []
        for node in sorted(part.nodes(ast.Assign), key=part.span):
            forward = any(isinstance(n, ast.Call) and graph.made_by(n) for n in ast.walk(node.value))
            if not forward or part.is_inside(node, (ast.ClassDef,)) or part.indentation(node) is None:
                continue
            last = runs[-1][-1] if runs else None
            if last and last.end_lineno == node.lineno - 1 and last.col_offset == node.col_offset:
                runs[-1].append(node)
            else:
                runs.append([node])
        for run in runs:
            yield from wrap(part, run[0], run[-1], 'with torch.autocast("cuda", dtype=torch.bfloat16):')

    if cell.all_calls("autocast"):
        return None
    return cell.rewrite(edits, needs=cell.imports("torch"))


def _kept(cell: CellSource, part: CellSource) -> Iterator[ast.expr]:
    """Find the expressions with a graph that a loop keeps."""
    graph = AutogradUses(cell, part)
    for holder, value in _accumulations(part):
        in_loop = isinstance(value, _LOOPS) or part.is_inside(value, _LOOPS)
        switched_off = part.is_under(value, "no_grad", "inference_mode")
        if in_loop and not switched_off and not graph.feeds_backward(holder):
            yield from filter(graph.carried_by, _items(value))


def _items(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, (ast.Tuple, ast.List, ast.Dict)):
        members = value.values if isinstance(value, ast.Dict) else value.elts
        return [item for member in members for item in _items(member)]
    return [value.elt] if isinstance(value, ast.ListComp) else [value]


def _accumulations(cell: CellSource) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Pair each total or container with the value that is added to it."""
    for node in cell.nodes(ast.AugAssign):
        yield node.target, node.value
    for statement in cell.nodes(ast.Assign):
        target, value = statement.targets[0], statement.value
        if isinstance(value, ast.BinOp):
            for own, other in ((value.left, value.right), (value.right, value.left)):
                if ast.unparse(target) in map(ast.unparse, (own, *ast.iter_child_nodes(own))):
                    yield target, other
                    break
        elif isinstance(target, ast.Subscript):
            yield target.value, value
        elif isinstance(value, ast.ListComp):
            yield target, value
    for call in cell.calls("append"):
        if isinstance(call.func, ast.Attribute) and len(call.args) == 1:
            yield call.func.value, call.args[0]
