"""Follows the user's code line by line, in every thread and forked worker, with `sys.settrace`.

A step is a stretch of one line, with all the library and native code that it calls. A line that calls another
function of the user's is several steps.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any

from ...common.user_code import starts_process
from ...monitor import is_user_file
from ...monitor.agent import source
from ...monitor.agent.summaries import is_definition, summarize, summarize_locals
from ...report import Cause, CauseKind
from .journal import Journal

_MOST_LOCALS, _MOST_FRAMES = 16, 4


class Steps:
    """The base of the probes that follow steps. A subclass overrides `start`, `before` or `after`."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.count = 0  # The number of steps that this process has finished.
        self.process = "0"  # Unlike a pid, this is the same in every run: "0.2" is the second fork of "0".
        self.running: dict[int, tuple[types.FrameType, int]] = {}  # Each thread's frame and line.
        self._forks = 0

    def __call__(self, shell: Any) -> None:
        self.journal.open()
        os.register_at_fork(before=self._count_fork, after_in_child=self._enter_fork)
        self.start(shell.user_ns)
        trace_all_threads(self._on_call)

    def start(self, namespace: dict[str, Any]) -> None:
        """The cell is about to begin."""

    def before(self, frame: types.FrameType) -> None:
        """A line is about to begin."""

    def after(self, frame: types.FrameType, line: int, passed: Iterable[Any]) -> None:
        """A step has ended. It `passed` these values to a function of the user's, or returned them."""

    def _count_fork(self) -> None:
        self._forks += 1

    def _enter_fork(self) -> None:
        self.process, self.count, self._forks, self.running = f"{self.process}.{self._forks}", 0, 0, {}

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if not is_user_file(frame.f_code.co_filename):
            return None
        del argument  # It is None, and ReferenceProbe counts the references to None.
        self._end_step(frame.f_locals.values() if frame.f_locals is not frame.f_globals else ())
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        passed = [argument] if event == "return" else []
        del argument
        if event == "line":
            self._end_step(passed)
            self.running[threading.get_ident()] = frame, frame.f_lineno
            self.before(frame)
        elif event == "return":
            self._end_step(passed)
            if caller := next(iter(user_frames(frame.f_back)), None):
                self.running[threading.get_ident()] = caller, caller.f_lineno
        return self._on_line

    def _end_step(self, passed: Iterable[Any]) -> None:
        if step := self.running.pop(threading.get_ident(), None):
            self.count += 1
            # Before Python 3.13 `f_locals` is a copy. Reading it again releases what the step has dropped.
            _ = step[0].f_locals
            self.after(*step, passed)


def trace_all_threads(on_call: Callable[[types.FrameType, str, Any], Any]) -> None:
    """Before Python 3.12 this reaches only the calling thread and those that start later."""
    getattr(threading, "settrace_all_threads", threading.settrace)(on_call)
    sys.settrace(on_call)


def user_frames(frame: types.FrameType | None) -> Iterable[types.FrameType]:
    """Yield the user's frames from this one outwards, but not those that a worker inherited from its parent."""
    for found, _ in traceback.walk_stack(frame) if frame else ():
        if starts_process(found.f_code.co_filename, found.f_code.co_name):
            return
        if is_user_file(found.f_code.co_filename):
            yield found


def cause_at(frame: types.FrameType, line: int, kind: CauseKind, detail: str) -> Cause:
    """Make a cause whose locals are the line's values, then the integers (such as loop counters), then the rest."""
    file = frame.f_code.co_filename
    own = source.values_of(source.paths_at(file, line), frame)
    shown = {name: summarize(value, name=name) for name, value in own.items() if not callable(value)}
    frames = list(itertools.islice(user_frames(frame), _MOST_FRAMES))
    others = {name: text for found in reversed(frames) for name, text in summarize_locals(found).items()}
    shown |= dict(sorted(others.items(), key=lambda item: not item[1].lstrip("-").isdigit()))
    shown = {name: text for name, text in shown.items() if name not in own or not is_definition(own[name])}
    text = source.frame_at(file, line).source
    return Cause(kind, file, line, text, dict(list(shown.items())[:_MOST_LOCALS]), detail, "re-run")


def turn_of(frame: types.FrameType) -> str:
    """List the counters of the loops that are running, as in ", at step = 32"."""
    counters = {
        name: value
        for found in reversed(list(user_frames(frame)))
        for name in source.loop_variables(found)
        if type(value := found.f_locals.get(name)) is int
    }
    listed = ", ".join(f"{name} = {value}" for name, value in list(counters.items())[:4])
    return listed and f", at {listed}"
