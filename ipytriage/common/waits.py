"""What a thread waits for, judged by the functions that it is in, for live stacks and pasted ones alike.

A wait has a mechanism, such as a futex, and a reason, such as a collective. The tracer reads the mechanism from the
thread's system call, and without a tracer the innermost frames show it. The frames further out give the reason.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

from ..report import FULL_PIPE, Frame, Thread, Wait

# In each table, the first row that matches any of the frames gives the kind of wait.
# These are matched against the names of native functions.
_BUSY_WAITS = {  # These may spin, and so wait without a system call.
    "collective": r"(?:c10d|gloo)::.*(?:[wW]ait|[bB]arrier|synchronize)|nccl[A-Z]|P?MPI_",
    "gpu": r"cu(?:da)?(?:Stream|Device|Ctx|Event)Synchronize",
}
_NATIVE_REASONS = {
    "gil": r"take_gil|PyEval_(?:RestoreThread|AcquireThread)|PyGILState_Ensure|_PyThreadState_Attach"
    r"|pybind11::gil_scoped_acquire",
    "collective": _BUSY_WAITS["collective"],
    "openmp": r"gomp_\w*barrier_wait|gomp_team_end|GOMP_barrier|__kmp_\w*(?:join|barrier|wait|suspend)",
    "gpu": _BUSY_WAITS["gpu"],
}
_MECHANISMS = {
    "join": r"_*pthread_(?:clock|timed)?join|std::\S*thread::join",
    "process": r"_*(?:GI_+)?wait(?:pid|4|id)\b",
    "sleep": r"time_sleep|pysleep|\w*nanosleep|\w*sched_yield",
    "pipe": r"_*(?:GI_+)?(?:libc_)?(?:read|write|recv\w*|p?poll|p?select|epoll_wait|accept4?)(?![\w:])",
    "lock": r"\w*(?:futex|sem_(?:timed|clock)?wait|lll_lock_wait|cond_\w*wait|mutex_lock|pthread_rwlock"
    r"|acquire_lock|semlock_acquire|psynch_)",
}
# These are matched against "file:function" of Python frames, from any of the last three parts of the path on.
_PYTHON_REASONS = {
    "collective": r"distributed_c10d\.py:(?!<)|\w*(?:distributed|nccl|comm)[\w/]*\.py:"
    r"(?:all_reduce|all_gather\w*|barrier|broadcast|reduce_scatter\w*)$",
    "gpu": r"cuda/\w+\.py:synchronize$",
    "worker": r"dataloader\.py:_(?:try_)?get_data|multiprocessing/pool\.py:(?:wait|get|next)$",
    "process": r"subprocess\.py:(?:_?wait|_try_wait|_?communicate)$|popen_fork\.py:(?:poll|wait)$"
    r"|multiprocessing/process\.py:join$",
    "future": r"futures/_base\.py:(?:result|wait|as_completed)$",
    "queue": r"(?:queue|multiprocessing/queues)\.py:(?:get|put|join)$",
    "join": r"threading\.py:(?:join|_shutdown|_wait_for_tstate_lock)$",
    "barrier": r"threading\.py:_wait$",
    "pipe": r"connection\.py:(?:_recv|_recv_bytes|_send|wait)$",
    "lock": r"(?:threading|synchronize|logging/__init__)\.py:(?:acquire|__enter__)$",
    "event": r"(?:threading|synchronize)\.py:wait$",
}
_PYTHON_MECHANISMS = {
    "pipe": r"(?:selectors|socket|ssl)\.py:(?:select|accept|read|readinto|recv\w*)$",
    "lock": r".*:(?:wait|acquire)$",
}
_IDLE_POOL = re.compile(r"gomp_thread_start|__kmp_launch_worker|blas_thread_server")
_SYSTEM_CALL = re.compile(r"_*(?:internal_)?syscall")
_NEAR = 7  # A mechanism is among this many of the innermost frames.
_BUSY_WITHIN = 12  # This is a number of frames.


def wait_from_frames(thread: Thread) -> Wait | None:
    """Refine `thread.wait`, which holds what the thread's system call and the process itself could tell."""
    was_traced = thread.holds_gil is not None
    if thread.wait is None and was_traced and not _spins(thread.frames):
        return None
    return _with_reason(thread.frames, thread.wait) if thread.wait else wait_in(thread.frames)


def wait_in(frames: Sequence[Frame]) -> Wait | None:
    """What the frames alone show. None means that the thread runs, or that they do not tell."""
    named = (frame for frame in frames if frame.function and not _SYSTEM_CALL.match(frame.function))
    near = list(itertools.islice(named, _NEAR))
    if not _is_blocked(near[:2]) and not _spins(frames):
        return None
    kind = _kind(_MECHANISMS, _native_names(near)) or _kind(_PYTHON_MECHANISMS, _python_places(near[:2]))
    return _with_reason(frames, Wait(kind) if kind else None)


def _is_blocked(innermost: Sequence[Frame]) -> bool:
    names, places = _native_names(innermost), _python_places(innermost)
    return any(_kind(table, names) for table in (_MECHANISMS, _NATIVE_REASONS)) or any(
        _kind(table, places) for table in (_PYTHON_MECHANISMS, _PYTHON_REASONS)
    )


def _spins(frames: Sequence[Frame]) -> bool:
    return _kind(_BUSY_WAITS, _native_names(frames[:_BUSY_WITHIN])) is not None


def _with_reason(frames: Sequence[Frame], mechanism: Wait | None) -> Wait | None:
    names = _native_names(frames)
    if any(map(_IDLE_POOL.match, names)) and not any("_omp_fn" in name for name in names):
        return Wait("idle")
    tid = mechanism.tid if mechanism else None
    # A stripped libgomp shows only the function that starts the parallel region.
    in_region = mechanism and any(name.startswith("GOMP_parallel") for name in names)
    if kind := _kind(_NATIVE_REASONS, names) or (in_region and "openmp"):
        return Wait(kind, _collective(frames) if kind == "collective" else None, tid)
    if tid or not (kind := _kind(_PYTHON_REASONS, _python_places(frames))):
        return mechanism
    is_full = mechanism is not None and mechanism.detail == FULL_PIPE
    detail = _collective(frames) if kind == "collective" else FULL_PIPE if is_full else None
    return Wait(kind, detail)


def _kind(table: dict[str, str], texts: Sequence[str]) -> str | None:
    return next((kind for kind, row in table.items() if any(map(re.compile(row).match, texts))), None)


def _native_names(frames: Iterable[Frame]) -> list[str]:
    """The native functions that the innermost Python code has called."""
    names = (frame.function or "" for frame in itertools.takewhile(lambda f: f.kind == "native", frames))
    return list(itertools.takewhile(lambda name: "PyEval_EvalFrame" not in name, names))


def _library_frames(frames: Iterable[Frame]) -> list[Frame]:
    """The Python frames that the user's innermost line has called."""
    return [frame for frame in itertools.takewhile(lambda f: not f.user, frames) if frame.kind == "python"]


def _python_places(frames: Iterable[Frame]) -> list[str]:
    """Each library frame in three forms: "c.py:function", "b/c.py:function" and "a/b/c.py:function"."""
    paths = ((re.split(r"[/\\]", frame.file or ""), frame.function) for frame in _library_frames(frames))
    return [f"{'/'.join(parts[-size:])}:{function}" for parts, function in paths for size in (1, 2, 3)]


def _collective(frames: Iterable[Frame]) -> str | None:
    """The name of the outermost torch.distributed function, such as all_reduce."""
    names = [f.function for f in _library_frames(frames) if (f.file or "").endswith("distributed_c10d.py")]
    return names[-1] if names else None
