"""Finds which Python locks a thread holds, and which one it waits for.

A `threading.Lock` does not know its owner, so this reads the source: a frame holds the locks of the `with`
blocks around its line and those that it has called `acquire` on, and wants the one on the line itself.
"""

from __future__ import annotations

import _thread
import ast
import linecache
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...common.user_code import is_user_file
from .source import evaluate, nodes_of_function, tree_of

_LOCK_TYPES = (_thread.LockType, _thread.RLock)
_TAKES_LOCK = re.compile(r"^\s*with |(?<!waiter)\.(acquire|__enter__)\((?!block, timeout)")
_LIBRARY_DEPTH = 3  # Beyond this depth, only the user's own frames are worth parsing.


@dataclass
class LockUse:
    held: list[Any] = field(default_factory=list)
    wanted: Any = None
    wanted_name: str | None = None


def lock_uses(stacks: dict[int, list[types.FrameType]]) -> dict[int, LockUse]:
    """Return each thread's use of locks. Parsing is slow, so it is skipped unless some thread's line takes a lock."""
    tops = [frames[0] for frames in stacks.values() if frames]
    lines = (linecache.getline(top.f_code.co_filename, top.f_lineno or 0) for top in tops)
    if not any(map(_TAKES_LOCK.search, lines)):
        return {}
    return {ident: _lock_use(frames) for ident, frames in stacks.items()}


def _lock_use(frames: list[types.FrameType]) -> LockUse:
    use = LockUse()
    for depth, frame in enumerate(frames):
        if not is_user_file(frame.f_code.co_filename) and depth > _LIBRARY_DEPTH:
            continue
        for node, is_current in _acquisitions(frame):
            lock = evaluate(node, frame)
            if type(lock) not in _LOCK_TYPES or not repr(lock).startswith("<locked"):
                continue
            if is_current and depth == 0:
                # In `with a, b:`, the thread is taken to wait for the last lock that is locked.
                use.held += [use.wanted] if use.wanted is not None else []
                use.wanted, use.wanted_name = lock, ast.unparse(node)
            else:
                use.held.append(lock)
    return use


def _acquisitions(frame: types.FrameType) -> Iterator[tuple[ast.expr, bool]]:
    """Yield the expressions that the frame has locked up to its line, and whether each is on that line."""
    line = frame.f_lineno or 0
    calls: list[tuple[int, str, ast.expr]] = []
    for node in nodes_of_function(tree_of(frame.f_code.co_filename), line):
        if isinstance(node, ast.With) and node.lineno <= line <= (node.end_lineno or 0):
            entering = line == node.lineno or line < node.body[0].lineno
            yield from ((item.context_expr, entering) for item in node.items)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.lineno <= line:
            calls.append((node.lineno, node.func.attr, node.func.value))
    acquired = {}
    for number, method, target in sorted(calls, key=lambda call: call[0]):
        if method in ("acquire", "__enter__"):
            acquired[ast.unparse(target), number == line] = target
        elif method == "release":
            acquired.pop((ast.unparse(target), False), None)
    yield from ((target, is_current) for (_, is_current), target in acquired.items())
