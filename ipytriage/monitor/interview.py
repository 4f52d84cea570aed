"""Asks a doomed process for its threads' names and locals, once its stacks are safe."""

from __future__ import annotations

import time
from dataclasses import replace

from ..capture.child.channels import INQUIRY_SIGNAL, Channels
from ..capture.child.inquiry import Answer, ThreadAnswer
from ..capture.findings import Scene
from ..report import Frame, Thread, from_json
from . import ptrace
from .blocking import system_call
from .portrait import Portrait
from .threads import FAULTS, Stop, Stops

_DEADLINE = 0.6
_POLL = 0.002
_STUCK_POLLS = 10


def interview(pid: int, stop: Stop, stops: Stops, channels: Channels) -> tuple[Answer | None, Stop | None]:
    """Run the child's handler in one thread, with all the others held. Returns that thread's new stop too."""
    tid = stop.tid
    ptrace.unblock_signals(tid)
    if not stop.signal:
        ptrace.signal_thread(pid, tid, INQUIRY_SIGNAL)
    delivered = bool(stop.signal)
    ptrace.request(ptrace.CONTINUE, tid, INQUIRY_SIGNAL if delivered else 0)
    deadline, stuck = time.monotonic() + _DEADLINE, 0
    while time.monotonic() < deadline and stuck < _STUCK_POLLS:
        channels.drain()
        now = stops.take(tid)
        if now is None:
            # Every other thread is held, so a lock that it waits for will never be freed.
            stuck = stuck + 1 if system_call(pid, tid)[0] == "futex" else 0
            time.sleep(_POLL)
        elif now.signal == INQUIRY_SIGNAL and not delivered:
            delivered = True
            now.resume()
        elif now.is_end or now.event == ptrace.EXITING or now.signal in (INQUIRY_SIGNAL, *FAULTS):
            answer = channels.take_answer(pid)
            return answer and from_json(Answer, answer, "answer"), now
        else:
            ptrace.request(ptrace.CONTINUE, tid)
    stops.hold([tid])
    return None, stops.take(tid)


def scene_of(portrait: Portrait, answer: Answer | None) -> Scene:
    if answer is None:
        return Scene(portrait.threads, portrait.libraries)
    by_tid = {portrait.idents.get(told.ident): told for told in answer.threads}
    threads = (_told(replace(t, rank=answer.rank), by_tid.get(t.tid), portrait) for t in portrait.threads)
    return Scene(tuple(threads), portrait.libraries, answer.variables)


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
