"""Whose code a file holds: the user's, a library's or ipytriage's own."""

from __future__ import annotations

import functools
import os
import re

_OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_CELL = re.compile(r"<(ipython-input|cell|isolate|ipytriage|timed |magic-|stdin)")
_LIBRARY = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]torchinductor_|[/\\]lib[/\\]python3\.\d+t?[/\\]"
    r"|\.(pyx|pxd|pxi|c|cpp)$"
)


def is_own_file(file: str | None) -> bool:
    return file is not None and file.startswith(_OWN)


def starts_process(file: str, function: str) -> bool:
    """Beyond this frame, a throwaway copy still has the frames of the kernel, and a worker those of its parent."""
    if function == "_serve":
        return is_own_file(file)
    return function == "_bootstrap" and file.endswith("process.py")


@functools.lru_cache(maxsize=4096)
def is_user_file(file: str | None) -> bool:
    if not file:
        return False
    if file.startswith("<"):
        return bool(_CELL.match(file))
    return not file.startswith((_OWN, _STANDARD_LIBRARY)) and not _LIBRARY.search(file)
