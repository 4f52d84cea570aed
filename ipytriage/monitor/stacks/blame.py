"""Which thread of a stuck or stopped tree to show first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...report import Thread

# A thread in one of these waits for the work of another, which is the one to look at.
_DELEGATING = ("join", "future", "worker", "process", "queue", "event", "pipe", "lock", "futex", "poll")
# How much a wait says about a hang, most first. None is a thread that runs.
_TELLING = ("collective", "openmp", "gpu", "barrier", "lock", None)


def blame(threads: Sequence[Thread]) -> tuple[Thread, ...]:
    """The same threads, with one culprit in front. The child's main thread must come first."""
    if not threads:
        return ()
    chosen = _choose(threads)
    return (replace(chosen, culprit=True), *(thread for thread in threads if thread is not chosen))


def has_user_frame(thread: Thread) -> bool:
    return any(frame.user for frame in thread.frames)


def _choose(threads: Sequence[Thread]) -> Thread:
    main = threads[0]
    by_tid = {thread.tid: thread for thread in threads if thread.tid}
    chain = [main]
    while (wait := chain[-1].wait) and wait.tid in by_tid:
        following = by_tid[wait.tid]
        if any(following is thread for thread in chain):
            cycle = chain[chain.index(following) :]
            return next(filter(has_user_frame, cycle), main)
        chain.append(following)
    last = next(filter(has_user_frame, reversed(chain)), main)
    if last is not main or not main.wait or main.wait.kind not in _DELEGATING:
        return last
    others = [thread for thread in threads[1:] if has_user_frame(thread)]
    if main.wait.kind in ("lock", "futex", "poll", "pipe", "event", "queue"):
        # These may as well be waits for the outside world, so a thread that merely sleeps is no suspect.
        others = [thread for thread in others if _rank(thread) < len(_TELLING)]
    return min(others, key=_rank, default=main)


def _rank(thread: Thread) -> int:
    kind = thread.wait.kind if thread.wait else None
    return _TELLING.index(kind) if kind in _TELLING else len(_TELLING)
