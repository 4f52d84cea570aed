"""The parts of a long log that are worth reading line by line.

A substring search runs hundreds of times faster than the readers do. So a long log is cut into blocks, and
the blocks that hold a clue are kept, with their neighbours. Each clue gets its turn, from both ends of the
log, so a warning repeated a million times cannot crowd out the one fatal line.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, zip_longest

READ_WHOLE = 2 * 2**20
_BLOCK = 8192
_CLUES = (
    *("traceback", "most recent call", "fatal", "error", "exception", "warn", "assert", "terminate"),
    *("segmentation", "segfault", "abort", "core dump", "bus error", "illegal", "signal", "sigsegv"),
    *("killed", "of memory", "oom-", "exit", "died", "crash", "timeout", "watchdog", "nccl", "xid"),
    *("free(", "alloc(", "corrupt", "cuda error", "runtimeerror", "importerror", "omp:", "undefined symbol"),
    *("#0 ", "#1 ", "0x0", "0x7f", 'file "', "current thread", "shared memory", "open files", "version"),
)


def excerpt(text: str) -> str:
    """`text` itself if it is short enough, else at most about READ_WHOLE characters of it."""
    if len(text) <= READ_WHOLE:
        return text
    edges = list(_edges(text))
    count = len(edges) - 1
    holders: dict[str, list[int]] = {clue: [] for clue in _CLUES}
    for index in range(count):
        block = text[edges[index] : edges[index + 1]].lower()
        for clue in filter(block.__contains__, _CLUES):
            holders[clue].append(index)

    turns = chain.from_iterable(zip_longest(*map(_from_both_ends, holders.values())))
    kept: set[int] = set()
    for turn in chain((0, count - 1), turns):
        if len(kept) * _BLOCK >= READ_WHOLE:
            break
        if turn is not None:
            kept.update(range(max(turn - 1, 0), min(turn + 2, count)))
    return "".join(
        text[edges[index] : edges[index + 1]] + ("" if index + 1 in kept else "\n") for index in sorted(kept)
    )


def _edges(text: str) -> Iterator[int]:
    """Where blocks start, after a line's end or else a word's, and then where the text ends."""
    start = 0
    while start < len(text):
        yield start
        middle, end = start + _BLOCK // 2, start + _BLOCK
        start = text.rfind("\n", middle, end) + 1 or text.rfind(" ", middle, end) + 1 or end
    yield len(text)


def _from_both_ends(indices: list[int]) -> Iterator[int]:
    return chain.from_iterable(zip(indices, reversed(indices), strict=True))
