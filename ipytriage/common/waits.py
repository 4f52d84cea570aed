"""What a thread waits for, told from the functions that it is in."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace

from ..report import FULL_PIPE, Frame, Thread, Wait

# The first match wins. Each pattern is searched for in the native frames inside the innermost Python frame.
_NATIVE = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("gil", r"^(take_gil|PyEval_(RestoreThread|AcquireThread)|PyGILState_Ensure|_PyThreadState_Attach)"),
        ("collective", r"^c10d::.*(::wait|[bB]arrier|synchronize)|^nccl[A-Z]|^P?MPI_"),
        (
            "openmp",
            r"^(gomp_(team_)?barrier_wait|gomp_team_end|GOMP_(barrier|parallel)|__kmp_(join|barrier))",
        ),
        ("gpu", r"^cu(da)?(Stream|Device|Ctx|Event)Synchronize"),
    )
]
_IDLE_POOL = re.compile(r"^(gomp_thread_start|__kmp_launch_worker|blas_thread_server)")
# By the end of a file's path and a function, among the library frames inside the user's line.
_PYTHON = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("collective", r"distributed/distributed_c10d\.py:(?!<)"),
        ("worker", r"data/dataloader\.py:_(try_)?get_data|multiprocessing/pool\.py:(wait|get|next)$"),
        ("process", r"subprocess\.py:(_?wait|_?communicate)$|multiprocessing/process\.py:join$"),
        ("future", r"futures/_base\.py:(result|wait|as_completed)$"),
        ("queue", r"(/queue|multiprocessing/queues)\.py:(get|put|join)$"),
        ("join", r"/threading\.py:(join|_shutdown)$"),
        ("barrier", r"/threading\.py:_wait$"),
        ("pipe", r"multiprocessing/connection\.py:(_recv|_send|wait)$"),
        ("lock", r"(/threading|multiprocessing/synchronize)\.py:(acquire|__enter__)$"),
        ("event", r"(/threading|multiprocessing/synchronize)\.py:wait$"),
    )
]


def wait_from_frames(thread: Thread) -> Wait | None:
    """Refines `thread.wait`, which holds what the system call and the process itself could tell."""
    seen = thread.wait
    if thread.holds_gil is not None and seen is None and not _spins(thread):
        return None
    inner = [f.function or "" for f in itertools.takewhile(lambda f: f.kind == "native", thread.frames)]
    if seen and any(map(_IDLE_POOL.match, inner)) and not any("_omp_fn" in name for name in inner):
        return Wait("idle")
    for kind, pattern in _NATIVE:
        if any(map(pattern.search, inner)):
            detail = _collective(thread) if kind == "collective" else None
            return Wait(kind, detail, seen.tid if seen else None)
    if seen and seen.tid:
        return seen
    places = [_place(frame) for frame in _library_frames(thread)]
    for kind, pattern in _PYTHON:
        if any(map(pattern.search, places)):
            is_full = seen is not None and seen.detail == FULL_PIPE
            detail = _collective(thread) if kind == "collective" else FULL_PIPE if is_full else None
            return replace(seen, kind=kind, detail=detail) if seen else Wait(kind, detail)
    return seen


def _spins(thread: Thread) -> bool:
    """Some libraries wait without a system call."""
    names = [frame.function or "" for frame in thread.frames[:12] if frame.kind == "native"]
    spinning = (pattern for kind, pattern in _NATIVE if kind in ("collective", "gpu"))
    return any(pattern.search(name) for pattern in spinning for name in names)


def _library_frames(thread: Thread) -> list[Frame]:
    inside = itertools.takewhile(lambda frame: not frame.user, thread.frames)
    return [frame for frame in inside if frame.kind == "python"]


def _place(frame: Frame) -> str:
    return f"{frame.file}:{frame.function}".replace("\\", "/")


def _collective(thread: Thread) -> str | None:
    """The name of the outermost torch.distributed function, such as all_reduce."""
    names = [f.function for f in _library_frames(thread) if (f.file or "").endswith("distributed_c10d.py")]
    return names[-1] if names else None
