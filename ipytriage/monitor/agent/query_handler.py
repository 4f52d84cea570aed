"""Answers the monitor's query with the threads' names, their locals, what each waits for, and any flawed values.

It runs as a C signal handler, so it works in a thread that is in the middle of native code. The monitor
has the stacks already and sets a deadline. The answer goes in parts, the safest first, so little is lost if
this crashes or blocks on a broken heap.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from ...common.logs import suppress
from ...common.syscalls import libc
from ...common.user_code import is_own_file, is_user_file, starts_process
from ...compat.cpython_stdlib import keep_forever, lock_owner, thread_names
from ...report import Flaw, Holder, Wait, to_json
from ..environment import relevant_variables
from ..native import arenas
from .channels import ANSWERED_SIGNAL, QUERY_SIGNAL, Query, Sender
from .flaws import find_flaws
from .holders import HOST, Census
from .keepable import keepable
from .locks import LockUse, lock_uses
from .summaries import summarize_locals

SA_ONSTACK, SA_RESTART = 0x08000000, 0x10000000
_STACK_SIZE = 2**23  # A post-mortem copy's debugger runs on it too.
_MOST_FRAMES = 200
_MOST_FRAMES_WITH_LOCALS = 10
_MOST_ATTEMPTS = 4
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)

Stacks = dict[int, list[types.FrameType]]  # Each thread's frames, innermost first, by the thread's ident.
Copier = Callable[[Stacks, Query], None]  # A function that takes a post-mortem copy of this process.


@dataclass(frozen=True)
class FrameAnswer:
    file: str
    function: str
    locals: dict[str, str]


@dataclass(frozen=True)
class ThreadAnswer:
    ident: int  # The value of `threading.get_ident()` in the thread.
    name: str | None = None
    frames: tuple[FrameAnswer, ...] = ()  # The user's frames, innermost first.
    wait: Wait | None = None  # Its `tid` is an ident.


@dataclass(frozen=True)
class QueryAnswer:
    threads: tuple[ThreadAnswer, ...] = ()
    rank: int | None = None
    variables: dict[str, str] = field(default_factory=dict)  # The environment variables.
    # Only a final query fills the remaining fields.
    keepable: dict[str, str] = field(default_factory=dict)
    flaws: tuple[Flaw, ...] = ()
    holders: tuple[Holder, ...] = ()
    is_whole: bool = False


class _SigAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalStack(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


def has_handler(number: int) -> bool:
    """Whether this process handles a signal. `signal.getsignal` does not know of handlers that native code set."""
    action = _SigAction()
    libc().sigaction(number, None, ctypes.byref(action))
    return (ctypes.cast(action.handler, ctypes.c_void_p).value or 0) > signal.SIG_IGN


def install(sender: Sender, copier: Copier | None = None) -> None:
    arenas.layout()  # Fill the cache now, while the heap is intact.
    # After a stack overflow the handler needs another stack, and faulthandler's is too small for Python.
    stack = mmap.mmap(-1, _STACK_SIZE, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(stack))
    libc().sigaltstack(ctypes.byref(_SignalStack(start, 0, _STACK_SIZE)), None)
    answers = _answers(sender, copier)
    next(answers)
    handler = _Handler(answers.send)
    action = _SigAction(handler=handler, flags=SA_ONSTACK | SA_RESTART)
    # These are blocked because Python would run their handlers inside this one, and lose what they raise.
    for number in (signal.SIGINT, signal.SIGALRM, signal.SIGCHLD, signal.SIGURG):
        action.mask[0] |= 1 << number - 1
    libc().sigaction(QUERY_SIGNAL, ctypes.byref(action), None)
    for kept in (stack, handler):  # The handler stays installed while the interpreter shuts down.
        keep_forever(kept)


def _answers(sender: Sender, copier: Copier | None) -> Generator[None, int, None]:
    """Each `send` to this generator answers one query.

    A thread that is stuck in native code may have a Stop pending, which Python raises at the first bytecode that it
    runs. A function would be aborted by that, but a generator resumes inside a block that catches it.
    """
    while True:
        question = None
        # Discarding that Stop is safe, because only a process that is about to die is asked in that state.
        with suppress(KeyboardInterrupt, Exception):
            yield
        for _ in range(_MOST_ATTEMPTS):
            with suppress(BaseException):
                question = question or sender.question()
                _answer(sender, question, copier)
                break
        with suppress(BaseException):
            sender.send("answer", {"is_whole": True})
            signal.pthread_kill(threading.get_ident(), ANSWERED_SIGNAL)  # The monitor holds the thread here.


def _answer(sender: Sender, question: Query, copier: Copier | None) -> None:
    collecting, interval = gc.isenabled(), sys.getswitchinterval()
    gc.disable()  # A collection would walk the objects that the crash has damaged.

    def send(**parts: Any) -> None:
        sender.send("answer", to_json(parts))

    try:
        if question.is_final:
            sys.settrace(None)
            sys.setrecursionlimit(sys.getrecursionlimit() + 500)
            sys.setswitchinterval(10)
            arenas.start_afresh()
        stacks = {ident: _frames(top) for ident, top in sys._current_frames().items()}
        send(threads=_threads(stacks), rank=_rank(), variables=relevant_variables(os.environ))
        if question.is_final:
            _answer_details(stacks, question, copier, send)
    finally:
        sys.setswitchinterval(interval)
        if collecting:
            gc.enable()


def _answer_details(
    stacks: Stacks, question: Query, copier: Copier | None, send: Callable[..., None]
) -> None:
    working = [frames for _, frames in sorted(stacks.items(), key=lambda item: item[0] != question.ident)]
    working = [frames for frames in working if _users(frames)]
    if not working:
        return
    users = [frame for frames in working for frame in _users(frames)]
    namespace = vars(sys.modules["__main__"])
    namespace = next((frame.f_globals for frame in users if "get_ipython" in frame.f_globals), namespace)
    if copier and question.wants_copy:
        copier(stacks, question)
        send(keepable=keepable(users, namespace))
    if question.holders:
        send(holders=Census(users, namespace, HOST).holders())
    elif question.flaws:
        flaws = []
        for flaw in find_flaws(working[0], question.address):
            flaws.append(flaw)
            send(flaws=flaws)


def _threads(stacks: Stacks) -> tuple[ThreadAnswer, ...]:
    names, uses = thread_names(), lock_uses(stacks)
    return tuple(
        ThreadAnswer(ident, names.get(ident), _user_frames(frames), _join(frames) or _lock(ident, uses))
        for ident, frames in stacks.items()
    )


def _frames(top: types.FrameType) -> list[types.FrameType]:
    frames: list[types.FrameType] = []
    for frame, _ in traceback.walk_stack(top):
        code = frame.f_code
        if len(frames) == _MOST_FRAMES or starts_process(code.co_filename, code.co_name):
            break
        frames += [] if is_own_file(code.co_filename) else [frame]
    return frames


def _users(frames: list[types.FrameType]) -> list[types.FrameType]:
    return [frame for frame in frames if is_user_file(frame.f_code.co_filename)]


def _user_frames(frames: list[types.FrameType]) -> tuple[FrameAnswer, ...]:
    return tuple(
        FrameAnswer(frame.f_code.co_filename, frame.f_code.co_name, summarize_locals(frame))
        for frame in _users(frames)[:_MOST_FRAMES_WITH_LOCALS]
    )


def _join(frames: list[types.FrameType]) -> Wait | None:
    for frame in frames[:2]:
        if frame.f_code is threading.Thread.join.__code__:
            return Wait("join", tid=frame.f_locals["self"].ident)
    return None


def _lock(ident: int, uses: dict[int, LockUse]) -> Wait | None:
    use = uses.get(ident)
    if use is None or use.wanted is None:
        return None
    holders = (other for other in sorted(uses, key=ident.__eq__) if use.wanted in uses[other].held)
    return Wait("lock", use.wanted_name, lock_owner(use.wanted) or next(holders, None))


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return int(distributed.get_rank())
    return None
