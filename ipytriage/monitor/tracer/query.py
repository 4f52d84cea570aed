"""Asks a process for what only it knows, such as its threads' names and locals, after its stacks have been read."""

from __future__ import annotations

import os
import signal
import time
from dataclasses import replace

from ...common.logs import log, suppress
from ...common.maps import address_in, read_maps
from ...common.processes.procfs import thread_ids
from ...compat.cpython_layout import IMMORTAL_COUNT, mortal_singletons
from ...report import Frame, Thread, from_json
from ..agent.channels import ANSWERED_SIGNAL, QUERY_SIGNAL, Channels, Query
from ..agent.query_handler import QueryAnswer, ThreadAnswer
from ..findings import Observation
from ..native.memory import RemoteMemory
from ..stacks.python_reader import Interpreter
from . import ptrace
from .blocking import system_call
from .process_stacks import ProcessStacks
from .threads import FAULTS, PtraceStop, Stops

_DEADLINE = 0.6
_FINAL_EXTRA = 4.0  # A process that has begun its answer to a final query gets this many seconds more.
_SAVING = 120.0  # A process gets this many seconds to copy its GPU's memory to the host.
_POLL = 0.002
_STUCK_POLLS = 10


def run_query(
    pid: int, stop: PtraceStop, stops: Stops, channels: Channels, question: Query
) -> tuple[QueryAnswer | None, PtraceStop | None]:
    """Run the child's query handler in one thread. Returns the answer and that thread's new stop."""
    tid = stop.tid
    channels.ask(pid, question)
    if question.is_final:
        ptrace.unblock_signals(tid)
    if not stop.signal:
        ptrace.signal_thread(pid, tid, QUERY_SIGNAL)
    ptrace.request(ptrace.PTRACE_CONT, tid, QUERY_SIGNAL if stop.signal else 0)
    began, stuck = time.monotonic(), 0
    while stuck < _STUCK_POLLS:
        has_begun = question.is_final and channels.answer_so_far(pid)
        if time.monotonic() - began > _DEADLINE + (_FINAL_EXTRA if has_begun else 0):
            break
        now = stops.take(tid)
        if now is None:
            # For a final question every other thread is held, so a lock that it waits for will never be freed.
            stuck = stuck + 1 if question.is_final and system_call(pid, tid)[0] == "futex" else 0
            channels.drain()
            time.sleep(_POLL)
        elif (
            now.is_ending
            or now.signal in FAULTS
            or (now.signal == ANSWERED_SIGNAL and channels.answer_so_far(pid).get("is_whole"))
        ):
            return _answer(pid, channels), now
        elif now.signal == QUERY_SIGNAL or not question.is_final:
            now.resume()
        else:
            ptrace.request(ptrace.PTRACE_CONT, tid)
    log(
        "thread %s did not finish its answer: it is %s",
        tid,
        "deadlocked" if stuck >= _STUCK_POLLS else "late",
    )
    stops.hold([tid])
    return _answer(pid, channels), stops.take(tid)


def save_devices(pid: int, stops: Stops, channels: Channels) -> None:
    """Let every thread go on, until Python's own handler for SIGURG has copied the GPU's memory to the host.

    This gives up if the main thread does not reach a bytecode in time.
    """
    channels.ask(pid, Query(save_devices=True))
    channels.stop_answered = False
    ptrace.signal_thread(pid, pid, signal.SIGURG)
    began = time.monotonic()
    while not channels.answer_so_far(pid) and (tids := thread_ids(pid)):
        if time.monotonic() - began > (_SAVING if channels.stop_answered else 2 * _DEADLINE):
            return
        for stop in filter(None, map(stops.take, tids)):
            stop.resume()
            if stop.tid == pid and stop.is_ending:
                return
        time.sleep(_POLL)


def _answer(pid: int, channels: Channels) -> QueryAnswer | None:
    parts = channels.answer_so_far(pid)
    return from_json(QueryAnswer, parts, "answer") if "threads" in parts else None


def observation_of(stacks: ProcessStacks, answer: QueryAnswer | None) -> Observation:
    if answer is None:
        return Observation(stacks.threads, stacks.libraries)
    by_tid = {stacks.idents.get(reply.ident): reply for reply in answer.threads}
    threads = (_with_answer(replace(t, rank=answer.rank), by_tid.get(t.tid), stacks) for t in stacks.threads)
    details = answer.flaws, answer.holders, answer.keepable
    return Observation(tuple(threads), stacks.libraries, answer.variables, *details)


def _with_answer(thread: Thread, reply: ThreadAnswer | None, stacks: ProcessStacks) -> Thread:
    if reply is None:
        return thread
    answers = list(reply.frames)

    def with_locals(frame: Frame) -> Frame:
        if answers and (answers[0].file, answers[0].function) == (frame.file, frame.function):
            return replace(frame, locals=answers.pop(0).locals)
        return frame

    wait = thread.wait
    if reply.wait and wait and wait.kind != "gil":
        wait = replace(reply.wait, tid=stacks.idents.get(reply.wait.tid or 0))
    return replace(
        thread, name=reply.name or thread.name, frames=tuple(map(with_locals, thread.frames)), wait=wait
    )


def repair_interpreter(pid: int, has_gil_waiters: bool) -> None:
    """Change a dying interpreter's memory so that one thread can run Python while the others are held."""
    maps = read_maps(pid)
    with (
        suppress(OSError),
        open(f"/proc/{pid}/mem", "r+b", buffering=0) as file,
        RemoteMemory(pid) as memory,
    ):
        # A process that has died of deallocating None would die again at its next bytecode.
        for address in filter(None, (address_in(maps, place) for place in mortal_singletons())):
            os.pwrite(file.fileno(), IMMORTAL_COUNT, address)
        # If the GIL's holder saw a request to drop it, it would wait for ever for a held thread to take it.
        interpreter = Interpreter.of(maps, memory) if has_gil_waiters else None
        for address in interpreter.drop_requests() if interpreter else ():
            os.pwrite(file.fileno(), bytes([(memory.word(address, 1) or 0) & ~1]), address)
