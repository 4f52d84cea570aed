"""Reads the stacks of a stopped process, and merges native and Python frames in the order of their calls."""

from __future__ import annotations

import ctypes
import functools
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...common.maps import address_in, own_place, read_maps
from ...common.processes.procfs import read_text
from ...common.recursion import fold
from ...report import Fault, Frame, Library, Thread, Wait
from ..native.images import Images
from ..native.machine import PC, THIS
from ..native.memory import RemoteMemory
from ..native.unwind import Registers, Step, unwind
from ..stacks.python_reader import Interpreter, PythonFrame, Run
from . import ptrace
from .blocking import wait_of

_NULL_PAGES = 2**16
_STACK_REACH = 2**16
SI_KERNEL = 0x80  # This is the `si_code` of a general protection fault, which comes with no address.
_GIL_WAITS = ("take_gil", "PyEval_RestoreThread", "PyEval_AcquireThread", "PyGILState_Ensure")


@dataclass(frozen=True)
class FaultSignal:
    """A fault signal, as it first reached a thread."""

    info: ptrace.SignalInfo
    registers: Registers
    when: int = field(default_factory=time.monotonic_ns)


@dataclass(frozen=True)
class ProcessStacks:
    threads: tuple[Thread, ...]  # The main thread comes first.
    idents: dict[int, int]  # The thread ids, by the values of `threading.get_ident`.
    libraries: tuple[Library, ...]
    has_python: bool
    signal: int | None  # The fault signal that the culprit received.
    fault: Fault | None
    message: str | None

    @property
    def has_gil_waiters(self) -> bool:
        """Whether any thread wants the GIL. One that is between two timed waits shows it only by its frames."""
        names = (frame.function or "" for thread in self.threads for frame in thread.frames[:8])
        waits = (thread.wait.kind for thread in self.threads if thread.wait)
        return "gil" in waits or any(name.startswith(_GIL_WAITS) for name in names)


def read_stacks(
    pid: int, tids: Sequence[int], faults: Mapping[int, Sequence[FaultSignal]], culprit: int | None
) -> ProcessStacks:
    """Read these threads. If any has a fault that it has not recovered from, the earliest replaces `culprit`."""
    assert THIS
    with RemoteMemory(pid) as memory:
        images = Images(pid, read_maps(pid), memory)
        stacks: dict[int, list[Step]] = {}
        faulted: dict[int, FaultSignal] = {}
        for tid in sorted(tids, key=lambda tid: (tid != pid, tid)):
            registers = ptrace.registers(tid)
            steps = unwind(registers, THIS, images, memory) if registers else []
            stacks[tid], received = _from_first_fault(steps, faults.get(tid, ()), images, memory)
            if received:
                faulted[tid] = received
        culprit = min(faulted, key=lambda tid: faulted[tid].when, default=culprit)
        native = images.frames((step.pc, step.inside) for steps in stacks.values() for step in steps)
        interpreter = Interpreter.of(images.maps, memory)
        # A thread that is being started still has its starter's id, so the oldest state with an id must win.
        states = {state.tid: state for state in interpreter.threads()} if interpreter else {}
        holder = next((tid for tid, state in states.items() if state.holds_gil), None)
        python = functools.cache(functools.partial(_python_frame, interpreter))
        threads = []
        for tid, steps in stacks.items():
            runs = interpreter.runs(states[tid]) if interpreter and tid in states else []
            frames = [native[step.pc, step.inside] for step in steps]
            names = [frame.function or "" for frame in frames[:8]]
            wait = wait_of(pid, tid, names, stacks.keys(), memory)
            if wait and holder != tid and any(name.startswith(_GIL_WAITS) for name in names):
                wait = Wait("gil", tid=holder)
            merged = fold(
                [python(f) if isinstance(f, PythonFrame) else f for f in _merge(steps, frames, runs)]
            )
            name = "MainThread" if tid == pid else read_text(f"/proc/{pid}/task/{tid}/comm").strip() or None
            threads.append(Thread(name, pid, tid, tid == culprit, merged, holds_gil=tid == holder, wait=wait))
        if interpreter is None:
            threads = [replace(thread, holds_gil=None) for thread in threads]
        idents = {state.ident: tid for tid, state in states.items() if tid in stacks}
        first = faulted.get(culprit or 0)
        number, fault = (first.info.number, _fault(first, images)) if first else (None, None)
        message = _abort_message(images, memory) if number == signal.SIGABRT else None
        libraries = images.libraries()
        return ProcessStacks(
            tuple(threads), idents, libraries, interpreter is not None, number, fault, message
        )


def _python_frame(interpreter: Interpreter | None, frame: PythonFrame) -> Frame:
    assert interpreter
    return Frame("python", frame.code.name, frame.code.file, interpreter.line(frame))


def _from_first_fault(
    steps: list[Step], faults: Sequence[FaultSignal], images: Images, memory: RemoteMemory
) -> tuple[list[Step], FaultSignal | None]:
    """Cut the stack back to the first fault, since handlers such as faulthandler's only raise the signal again."""
    assert THIS
    places = [(step.pc, step.sp) for step in steps[:100]]
    for received in faults:
        if (place := (received.registers[PC], received.registers[THIS.sp])) in places:
            if received is faults[-1] and received.info.code <= 0 and len(faults) > 1 and len(steps) < 8:
                earlier = faults[-2]  # The earlier fault's handler has no unwind table.
                return unwind(earlier.registers, THIS, images, memory), earlier
            return steps[places.index(place) :], received
    return steps, None


def _merge(steps: list[Step], frames: list[Frame], runs: list[Run]) -> list[Frame | PythonFrame]:
    """Put each run of Python frames just inside the C frame that holds the run's address."""
    merged: list[Frame | PythonFrame] = []
    done = 0
    for step, outer, frame in zip(steps, [*steps[1:], None], frames, strict=False):
        # The innermost run may not have recorded its address yet.
        for ahead in range(done, min(done + 2, len(runs))):
            address = runs[ahead][1]
            if outer and address and step.sp <= address < outer.sp and not _is_other_stack(step, outer):
                merged += [python for run, _ in runs[done : ahead + 1] for python in run]
                done = ahead + 1
        merged.append(frame)
    return merged + [python for run, _ in runs[done:] for python in run]


def _is_other_stack(step: Step, outer: Step) -> bool:
    # The outer frame was interrupted by a signal, whose handler may have its own stack.
    return outer.pc == outer.inside


def _fault(received: FaultSignal, images: Images) -> Fault | None:
    assert THIS
    info = received.info
    if info.code <= 0 or info.number not in (signal.SIGSEGV, signal.SIGBUS):
        return None
    if info.code == SI_KERNEL:
        return Fault(None, "invalid-address")
    mapping = images.maps.at(info.address)
    path = mapping.path if mapping and mapping.path.startswith("/") else None
    inaccessible = mapping is None or mapping.permissions.startswith("---")
    if info.address < _NULL_PAGES:
        kind = "null"
    elif info.number == signal.SIGBUS:
        kind = "truncated-mapping" if path else "misaligned"
    elif inaccessible and abs(info.address - received.registers[THIS.sp]) < _STACK_REACH:
        kind = "guard-page"
    else:
        kind = "protected" if mapping else "unmapped"
    return Fault(info.address, kind, path)


@functools.cache
def _abort_message_place() -> tuple[str, int] | None:
    try:
        return own_place(ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(None), "__abort_msg")))
    except ValueError:  # The C library is not glibc.
        return None


def _abort_message(images: Images, memory: RemoteMemory) -> str | None:
    """Read the message that glibc stores in `__abort_msg` before it aborts, wherever stderr may lead."""
    address = address_in(images.maps, _abort_message_place())
    record = memory.word(address) if address else None
    text = memory.read(record + 4, 1024).partition(b"\0")[0] if record else b""
    return text.decode(errors="replace").strip() or None
