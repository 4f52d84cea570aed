"""Finds, from its last stack, the lines that the failed run cannot have reached."""

import ast
import linecache
from collections.abc import Iterator

from ..report import Frame, Report
from .probes.reach import CELL, Place, is_top_level
from .statements import FUNCTIONS, LOOPS, Outline, parse

_REPEATERS = (*LOOPS, ast.comprehension, ast.Lambda)


def beyond_the_failure(report: Report, outline: Outline) -> dict[Place, tuple[Place, ...]]:
    """Map each line that comes after the point of failure to its callers at that point, innermost first.

    The search goes inwards from the cell's own line. It stops at the first loop, whose whole body may have run.
    """
    found: dict[Place, tuple[Place, ...]] = {}
    callers: tuple[Place, ...] = ()
    frames = _stack(report, outline)
    for frame, callee in zip(frames, [*frames[1:], None], strict=False):
        file, line = frame.file or "", frame.line or 0
        if file == frames[0].file and 0 < line <= len(outline.numbers):
            file, line, tree = CELL, outline.numbers[line - 1], outline.tree
        else:
            try:
                tree = parse("".join(linecache.getlines(file)))
            except (SyntaxError, ValueError):
                break
        scope = _function(tree, frame.function, line) if callers else tree
        if scope is None:
            break
        later: list[ast.stmt] = []
        statement = _descend(scope.body, line, later, unwinds=report.outcome == "raised")
        found |= {(file, n): callers for node in later for n in range(node.lineno, _last(node) + 1)}
        if not (statement and callee and _calls_once(statement, callee.function)):
            break
        callers = ((file, line), *callers)
    return found


def _stack(report: Report, outline: Outline) -> list[Frame]:
    """Return the user's frames in the thread that ran the cell, outermost first."""
    for thread in report.threads:
        frames = [frame for frame in reversed(thread.frames) if frame.user and frame.kind == "python"]
        if frames and frames[0].file == report.cell_file and is_top_level(frames[0].function):
            # Each cell magic adds a frame. Its body is a file of its own, which under %%prun is not the user's.
            frames = frames[outline.header.count("%%") :]
            return frames if frames and is_top_level(frames[0].function) else []
    return []


def _function(tree: ast.Module, name: str | None, line: int) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Find a function's definition. Return None for a generator or a decorated one, which one call can run twice."""
    for node in ast.walk(tree):
        if isinstance(node, FUNCTIONS) and node.name == name and node.lineno <= line <= _last(node):
            yields = any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in ast.walk(node))
            return None if yields or node.decorator_list else node
    return None


def _descend(block: list[ast.stmt], line: int, later: list[ast.stmt], unwinds: bool) -> ast.stmt | None:
    """Add the statements after the line to `later`. Return the line's own statement, unless it is in a loop."""
    holder = next((node for node in block if node.lineno <= line <= _last(node)), None)
    if holder is None:
        return None
    later += block[block.index(holder) + 1 :]
    if isinstance(holder, _REPEATERS):
        return None
    for inner in (blocks := list(_blocks(holder))):
        if inner[0].lineno <= line <= _last(inner[-1]):
            # An exception does run the `except` and `finally` blocks on its way out.
            if not (unwinds and hasattr(holder, "finalbody")):
                later += [node for other in blocks for node in other if node.lineno > _last(inner[-1])]
            return _descend(inner, line, later, unwinds)
    return None if blocks else holder


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for _, value in ast.iter_fields(node):
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            yield value
        elif isinstance(value, list):
            yield from (part.body for part in value if isinstance(part, (ast.ExceptHandler, ast.match_case)))


def _calls_once(statement: ast.stmt, name: str | None) -> bool:
    parts = list(ast.walk(statement))
    called = [
        getattr(n.func, "id", None) or getattr(n.func, "attr", None) for n in parts if isinstance(n, ast.Call)
    ]
    return called.count(name) == 1 and not any(isinstance(part, _REPEATERS) for part in parts)


def _last(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno
