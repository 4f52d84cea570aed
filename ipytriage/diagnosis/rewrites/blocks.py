"""Putting statements of a cell in a `with` block."""

from __future__ import annotations

import ast
import re
import textwrap

from .cell import CellSource, Edit
from .nodes import last_name

_RESULT = "cell_result"
_SHOWS_ITSELF = ("print", "pprint", "display", "show")


def wrap(cell: CellSource, first: ast.stmt, last: ast.stmt, header: str) -> list[Edit]:
    """Lines inside a string are not indented."""
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1
    start = cell.starts[line]
    margin = re.split(r"[^ \t]", cell.source[start:], maxsplit=1)[0]
    unit = "\t" if re.search(r"^\t", cell.source, re.MULTILINE) else "    "
    strings = [cell.span(n) for n in cell.nodes(ast.expr) if isinstance(n, (ast.Constant, ast.JoinedStr))]
    edits = [Edit(start, start, f"{textwrap.indent(header, margin)}\n")]
    for offset in cell.starts[line : last.end_lineno]:
        if cell.source[offset] not in "\r\n" and not any(a < offset < b for a, b in strings):
            edits.append(Edit(offset, offset, unit))
    return edits + (_show_result(cell) if last.end_lineno == cell.tree.body[-1].end_lineno else [])


def _show_result(cell: CellSource) -> list[Edit]:
    """IPython shows the cell's last expression only if it stands outside any block."""
    final = cell.tree.body[-1]
    if isinstance(final, ast.If) and cell.text(final).startswith("%time "):
        final = final.body[-1]
    if not isinstance(final, ast.Expr) or last_name(final.value) in _SHOWS_ITSELF:
        return []
    start, end = cell.span(final)
    if cell.source[start] in "%!?" or re.match(r"[ \t]*;|[\w.*]*\?", cell.source[end:]):
        return []
    end = cell.line_end(end)
    return [Edit(start, start, f"{_RESULT} = "), Edit(end, end, f"\n{_RESULT}")]
