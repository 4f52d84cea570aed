"""Asks a process what only it can tell, such as its threads' names and locals, once its stacks are safe."""

from __future__ import annotations

import signal
import time
from dataclasses import replace

from ..capture.child.channels import ANSWERED_SIGNAL, INQUIRY_SIGNAL, Channels, Question
from ..capture.child.inquiry import Answer, ThreadAnswer
from ..capture.findings import Scene
from ..capture.system.procfs import thread_ids
from ..report import Frame, Thread, from_json
from . import ptrace
from .blocking import system_call
from .portrait import Portrait
from .threads import FAULTS, Stop, Stops

_DEADLINE = 0.6
_CLOSER_LOOK = 4.0  # Seconds more, for a process that has begun to give a final answer.
_SAVING = 120.0  # Seconds for copying a GPU's memory to the host.
_POLL = 0.002
_STUCK_POLLS = 10


def interview(
    pid: int, stop: Stop, stops: Stops, channels: Channels, question: Question
) -> tuple[Answer | None, Stop | None]:
    """Run the child's handler in one thread. Returns that thread's new stop too."""
    tid = stop.tid
    channels.ask(pid, question)
    if question.is_final:
        ptrace.unblock_signals(tid)
    if not stop.signal:
        ptrace.signal_thread(pid, tid, INQUIRY_SIGNAL)
    ptrace.request(ptrace.CONTINUE, tid, INQUIRY_SIGNAL if stop.signal else 0)
    began, stuck = time.monotonic(), 0
    while stuck < _STUCK_POLLS:
        has_begun = question.is_final and channels.answer_so_far(pid)
        if time.monotonic() - began > _DEADLINE + (_CLOSER_LOOK if has_begun else 0):
            break
        now = stops.take(tid)
        if now is None:
            # For a final question every other thread is held, so a lock that it waits for will never be freed.
            stuck = stuck + 1 if question.is_final and system_call(pid, tid)[0] == "futex" else 0
            channels.drain()
            time.sleep(_POLL)
        elif (
            now.is_end
            or now.event == ptrace.EXITING
            or now.signal in FAULTS
            or (now.signal == ANSWERED_SIGNAL and channels.answer_so_far(pid).get("is_whole"))
        ):
            return _answer(pid, channels), now
        elif now.signal == INQUIRY_SIGNAL or not question.is_final:
            now.resume()
        else:
            ptrace.request(ptrace.CONTINUE, tid)
    stops.hold([tid])
    return _answer(pid, channels), stops.take(tid)


def save_devices(pid: int, stops: Stops, channels: Channels) -> None:
    """Let every thread go on, until Python's own handler for SIGURG has copied the GPU's memory to the host.

    It gives up if the main thread does not come to a bytecode in time.
    """
    channels.ask(pid, Question(save_devices=True))
    channels.stop_answered = False
    ptrace.signal_thread(pid, pid, signal.SIGURG)
    began = time.monotonic()
    while not channels.answer_so_far(pid) and (tids := thread_ids(pid)):
        if time.monotonic() - began > (_SAVING if channels.stop_answered else 2 * _DEADLINE):
            return
        for stop in filter(None, map(stops.take, tids)):
            stop.resume()
            if stop.tid == pid and (stop.is_end or stop.event == ptrace.EXITING):
                return
        time.sleep(_POLL)


def _answer(pid: int, channels: Channels) -> Answer | None:
    parts = channels.answer_so_far(pid)
    return from_json(Answer, parts, "answer") if "threads" in parts else None


def scene_of(portrait: Portrait, answer: Answer | None) -> Scene:
    if answer is None:
        return Scene(portrait.threads, portrait.libraries)
    by_tid = {portrait.idents.get(told.ident): told for told in answer.threads}
    threads = (_told(replace(t, rank=answer.rank), by_tid.get(t.tid), portrait) for t in portrait.threads)
    closer = answer.flaws, answer.holders, answer.keepable
    return Scene(tuple(threads), portrait.libraries, answer.variables, *closer)


def _told(thread: Thread, told: ThreadAnswer | None, portrait: Portrait) -> Thread:
    if told is None:
        return thread
    answers = list(told.frames)

    def with_locals(frame: Frame) -> Frame:
        if answers and (answers[0].file, answers[0].function) == (frame.file, frame.function):
            return replace(frame, locals=answers.pop(0).locals)
        return frame

    wait = thread.wait
    if told.wait and wait and wait.kind != "gil":
        wait = replace(told.wait, tid=portrait.idents.get(told.wait.tid or 0))
    return replace(
        thread, name=told.name or thread.name, frames=tuple(map(with_locals, thread.frames)), wait=wait
    )
