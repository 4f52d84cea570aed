"""Prepares raw stacks for a report: removes the frames around the cell, adds the source, and picks the culprit."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...common.user_code import is_own_file, is_user_file
from ...common.waits import wait_from_frames
from ...report import Frame, Sample, Thread

_CONTEXT = 3
_RUNNERS = re.compile(r"[/\\](IPython|ipykernel|asyncio)[/\\]|runpy")
# A thread in one of these waits depends on another thread's work, so the other is the one to show.
_DELEGATING = ("join", "future", "worker", "process", "queue", "event", "pipe", "lock", "futex", "poll")
# These waits are the likeliest causes of a hang, in that order. None stands for a thread that is running.
_SUSPICIOUS = ("collective", "openmp", "gpu", "barrier", "lock", None)


def tidy(threads: Iterable[Thread], child: int | None) -> tuple[Thread, ...]:
    """Add the source and cut ipytriage's own frames. Threads that serve only ipytriage are dropped."""
    tidied = []
    for thread in threads:
        is_main = thread.tid == thread.pid
        if not is_main and not thread.culprit and _is_own_thread(thread.frames):
            continue
        frames = _cut(thread.frames, is_main, thread.pid == child)
        kept = tuple(_with_source(frame) for frame in frames if not is_own_file(frame.file))
        tidied.append(replace(thread, frames=kept, role="child" if thread.pid == child else "worker"))
    return tuple(tidied)


def with_waits(threads: Iterable[Thread]) -> tuple[Thread, ...]:
    """Work out what each live thread waits for. This needs the source lines that `tidy` adds."""
    return tuple(replace(thread, wait=wait_from_frames(thread)) for thread in threads)


def stuck_threads(threads: Iterable[Thread], child: int | None) -> tuple[Thread, ...]:
    """Prepare the threads of a tree that was stopped or has stalled, with the culprit first."""
    return blame(with_waits(tidy(threads, child)))


def sample_with_source(sample: Sample) -> Sample:
    if sample.file is None or sample.line is None:
        return sample
    return replace(sample, source=linecache.getline(sample.file, sample.line).strip() or None)


def _is_own_thread(frames: Sequence[Frame]) -> bool:
    return any(is_own_file(f.file) for f in frames) and not any(is_user_file(f.file) for f in frames)


def _cut(frames: Sequence[Frame], is_main: bool, is_child: bool) -> Sequence[Frame]:
    """Remove the outer frames that a fork's main thread has inherited from its parent."""
    if not is_main:
        return frames
    if not is_child:
        for index, frame in enumerate(frames):
            if frame.function == "_bootstrap" and (frame.file or "").endswith("process.py"):
                # The next Python frame tells a fork from a spawn.
                outer = (n for n in range(index + 1, len(frames)) if frames[n].kind == "python")
                return frames[: next(outer, index) + 1]
    own = [index for index, frame in enumerate(frames) if is_own_file(frame.file)]
    if not own:
        return frames
    top_level = next((index for index, frame in enumerate(frames) if _is_top_level(frame)), len(frames))
    # A widget's callback or a completion has no top level, and ends where the kernel called it.
    users = next((index for index, frame in enumerate(frames) if is_user_file(frame.file)), len(frames))
    end = next((index for start in (top_level, users) for index in own if index > start), own[0])
    if top_level < end:
        while end > top_level + 1 and not is_user_file((outermost := frames[end - 1]).file):
            if outermost.file and not _RUNNERS.search(outermost.file):
                break
            end -= 1
    return frames[:end]


def _is_top_level(frame: Frame) -> bool:
    return is_user_file(frame.file) and (frame.function or "").startswith(("<module>", "<cell line"))


def _with_source(frame: Frame) -> Frame:
    if frame.kind != "python" or frame.file is None:
        return frame
    user, line = is_user_file(frame.file), frame.line or 0
    if user:
        linecache.checkcache(frame.file)
    lines = linecache.getlines(frame.file)
    if not 0 < line <= len(lines):
        return replace(frame, user=user)
    frame = replace(frame, user=user, source=lines[line - 1].strip())
    if not user:
        return frame
    start = max(line - _CONTEXT, 1)
    context = tuple(text.rstrip() for text in lines[start - 1 : line + _CONTEXT])
    return replace(frame, context=context, context_start=start)


def blame(threads: Sequence[Thread]) -> tuple[Thread, ...]:
    """Mark one thread as the culprit and move it to the front. The child's main thread must be given first."""
    if not threads:
        return ()
    chosen = _choose(threads)
    return (replace(chosen, culprit=True), *(thread for thread in threads if thread is not chosen))


def _has_user_frame(thread: Thread) -> bool:
    return any(frame.user for frame in thread.frames)


def _choose(threads: Sequence[Thread]) -> Thread:
    main = threads[0]
    by_tid = {thread.tid: thread for thread in threads if thread.tid}
    chain = [main]
    while (wait := chain[-1].wait) and wait.tid in by_tid:
        following = by_tid[wait.tid]
        if any(following is thread for thread in chain):
            cycle = chain[chain.index(following) :]
            return next(filter(_has_user_frame, cycle), main)
        chain.append(following)
    last = next(filter(_has_user_frame, reversed(chain)), main)
    if last is not main or not main.wait or main.wait.kind not in _DELEGATING:
        return last
    others = [thread for thread in threads[1:] if _has_user_frame(thread)]
    if main.wait.kind in ("lock", "futex", "poll", "pipe", "event", "queue"):
        # These could equally be waits for something outside the tree, so a thread that only sleeps is not a suspect.
        others = [thread for thread in others if _rank(thread) < len(_SUSPICIOUS)]
    return min(others, key=_rank, default=main)


def _rank(thread: Thread) -> int:
    kind = thread.wait.kind if thread.wait else None
    return _SUSPICIOUS.index(kind) if kind in _SUSPICIOUS else len(_SUSPICIOUS)
