"""Finds the names that a cell lacks in a restarted kernel. The JupyterLab extension asks before it re-runs one."""

from __future__ import annotations

import ast
import builtins
import dis
import json
import re
import types
import urllib.parse
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import Pretty

# These magics run the Python that follows them.
_WRAPPERS = re.compile(
    r"^(?:[ \t]*%%(?:isolate|time|timeit|prun|capture)\b.*|([ \t]*(?:\w+ *= *)?)%(?:time|timeit|prun) +(?!-))",
    re.MULTILINE,
)


def answer(question: str) -> Pretty:
    """The question is URL-encoded JSON: the cell's text, and the texts of the cells above it.

    The answer is JSON too: the names that the cell lacks, and whether each cell above has run in this kernel.
    """
    shell: Any = get_ipython()
    cell, above = json.loads(urllib.parse.unquote(question))
    history = {text.strip() for text in shell.history_manager.input_hist_raw}
    source = shell.transform_cell(_WRAPPERS.sub(r"\1", cell))
    missing = missing_names(source, shell.user_ns)
    return Pretty(json.dumps({"missing": missing, "ran": [text.strip() in history for text in above]}))


def missing_names(source: str, namespace: Mapping[str, Any]) -> list[str]:
    """Return the unbound names that the code reads, either itself or through a function of the notebook."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    needed, pending = set[str](), list(_unbound(code))
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            value = namespace.get(name)
            if type(value) is types.FunctionType and value.__globals__ is namespace:
                pending += set(_unbound(value.__code__)) - _bound(code)
    return sorted(name for name in needed if name not in namespace and not hasattr(builtins, name))


def _unbound(code: types.CodeType) -> Iterator[str]:
    """Yield the names that the code reads before it binds them.

    A function's body runs later, so it may use all that the code around it binds. A comprehension runs at once.
    """
    bound = {"__annotations__"}
    for step in dis.get_instructions(code):
        if step.opname in ("STORE_NAME", "STORE_GLOBAL"):
            bound.add(step.argval)
        elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME") and step.argval not in bound:
            yield step.argval
        elif isinstance(step.argval, types.CodeType) and step.argval.co_name.endswith(("comp>", "<genexpr>")):
            yield from set(_unbound(step.argval)) - bound
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from set(_unbound(constant)) - bound


def _bound(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
