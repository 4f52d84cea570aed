"""Examines the code around a `resumable()` for what a replay would get wrong.

An `enumerate` or `zip` does not see the items that a retry skips. A `with` block is entered twice and left once.
A call that opens a file for writing empties it when it runs again.
"""

import ast
import dis
import functools
import gc
import inspect
import itertools
import linecache
import os
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...compat.cpython import advance_count
from ...monitor import is_user_file

_WRAPPERS = (enumerate, zip, itertools.islice)
_ENDS_LOOP = ("JUMP", "END_FOR", "POP_TOP", "POP_ITER", "EXTENDED_ARG", "NOP")
_OPENER = re.compile(r"open|file|store|writer|dataset|memmap", re.IGNORECASE)
_WRITE_MODE = re.compile(r"w[bt+]*([:|]\w*)?")
_READ_MODES = ("'r'", "'rb'", "'rt'")


def skip(items: Iterator[Any], count: int) -> None:
    next(itertools.islice(items, count, count), None)


def catch_up(own: types.FrameType, skipped: int, came_advanced: Callable[[object], bool]) -> bool:
    """Advance the iterators that wrap the generator which runs in `own`, and return whether that was exact.

    A for loop keeps its iterator where Python cannot look, so the wrappers are found on the heap.
    """
    frames = [own]  # The generators that pass its items on, as tqdm's does, are added.
    while (caller := frames[-1].f_back) and caller.f_code.co_flags & inspect.CO_GENERATOR:
        frames.append(caller)
    one_for_one = not any(is_user_file(frame.f_code.co_filename) for frame in frames)
    objects: list[Any] = [obj for obj in gc.get_objects() if type(obj) in (types.GeneratorType, *_WRAPPERS)]
    chain = [o for o in objects if type(o) is types.GeneratorType and o.gi_running and o.gi_frame in frames]
    exact = caller is None or _in_for_statement(caller)
    for link in chain:  # The chain grows as wrappers are found.
        for wrapper in (obj for obj in objects if type(obj) in _WRAPPERS):
            first, *others = _sources(wrapper) or [None]
            if not any(source is link for source in (first, *others)):
                continue
            chain.append(wrapper)
            if not one_for_one or first is not link or type(wrapper) is itertools.islice:
                exact = False  # A zip has already taken an item from each source before ours.
            elif type(wrapper) is enumerate:
                exact &= advance_count(wrapper, skipped)
            for source in itertools.filterfalse(came_advanced, others if first is link else ()):
                skip(source, skipped)
    return exact


def _in_for_statement(frame: types.FrameType) -> bool:
    """Whether a `for` statement takes the items. A comprehension or `sum` loses what the skipped ones gave it."""
    instructions = list(dis.get_instructions(frame.f_code))
    running = [step for step in instructions if step.offset <= frame.f_lasti][-1]
    if running.opname != "FOR_ITER":
        return False
    body = [step.opname for step in instructions if running.offset <= step.offset < running.argval]
    last = next(name for name in reversed(body) if not name.startswith(_ENDS_LOOP))
    return last not in ("LIST_APPEND", "SET_ADD", "MAP_ADD")


def _sources(wrapper: Any) -> list[Any]:
    if type(wrapper) is itertools.islice:
        return [found for found in gc.get_referents(wrapper) if found is not itertools.islice]
    arguments = wrapper.__reduce__()[1]
    return list(arguments if type(wrapper) is zip else arguments[:1])


def open_blocks(frame: types.FrameType, grad_enabled: bool) -> tuple[str, ...]:
    """Describe the `with` blocks that the frame is in, except those that are known to leave nothing behind.

    `grad_enabled` says that torch's grad mode was on when the cell's statement began.
    """
    return _open_blocks(frame.f_code.co_filename, frame.f_code, frame.f_lineno, grad_enabled)


def overwriting_call(frame: types.FrameType, statement: int) -> str | None:
    """Return any call that overwrites a file, in the lines that lead up to where the frame is.

    `statement` is the line at which the cell's running statement starts.
    """
    code = frame.f_code
    first = statement if code.co_name.startswith("<") else code.co_firstlineno
    return _overwriting_call(code.co_filename, first, frame.f_lineno)


def overwriting_calls(statements: Iterable[ast.AST]) -> Iterator[ast.Call]:
    """Find such calls by their name and mode, as in `h5py.File(path, "w")`. No audit event shows a native `open`."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and _OPENER.search(_callee(node)):
            given = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "mode")]
            if any(isinstance(one, ast.Constant) and _WRITE_MODE.fullmatch(str(one.value)) for one in given):
                yield node


@functools.cache
def _overwriting_call(file: str, first: int, line: int) -> str | None:
    calls = overwriting_calls(tree.body if (tree := _parse(file)) else ())
    return next((ast.unparse(call) for call in calls if first <= call.lineno <= line), None)


@functools.cache
def _open_blocks(file: str, code: types.CodeType, line: int, grad_enabled: bool) -> tuple[str, ...]:
    if all(step.opname != "WITH_EXCEPT_START" for step in dis.get_instructions(code)):
        return ()
    if not (tree := _parse(file)):
        return ("what seems to be a `with` block",)
    managers: list[ast.expr] = []
    for node in ast.walk(tree):  # Outer nodes come first.
        if not isinstance(node, ast.stmt) or not node.lineno <= line <= (node.end_lineno or 0):
            continue
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            managers.clear()  # A block around a function's definition is not around its call.
        elif isinstance(node, ast.With | ast.AsyncWith):
            managers += (item.context_expr for item in node.items)
    place = "" if is_user_file(file) else f" in {code.co_name} ({os.path.basename(file)})"
    return tuple(
        f"`with {ast.unparse(one)}`{place}" for one in managers if not _is_harmless(one, grad_enabled)
    )


def _is_harmless(manager: ast.expr, grad_enabled: bool) -> bool:
    if not isinstance(manager, ast.Call):
        return False
    name = _callee(manager)
    if ast.unparse(manager.func) == "open":
        modes = [*manager.args[1:2], *(word.value for word in manager.keywords if word.arg in ("mode", None))]
        return all(ast.unparse(mode) in _READ_MODES for mode in modes)
    return name in ("tqdm", "trange") or (name == "enable_grad" and grad_enabled)


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


@functools.cache
def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except SyntaxError:  # The file has been edited since it was imported.
        return None
