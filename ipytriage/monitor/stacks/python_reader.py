"""Reads another process's Python threads. The memory may be changing or corrupt, so nothing is trusted."""

from __future__ import annotations

import functools
import os
import struct
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...common.logs import log
from ...common.maps import Maps, address_in, read_maps
from ...compat import cpython_layout as cpython
from ...compat.checks import UnsupportedVersionError
from ...compat.cpython_layout import C_FRAMES, Layout, word_at
from ..native.memory import RemoteMemory

_MOST_THREADS = 20_000
_MOST_FRAMES = 300_000
_LONGEST_TEXT, _LONGEST_TABLE = 4096, 2**22


class RemoteCode(NamedTuple):
    file: str
    name: str
    first_line: int
    line_table: int


class PythonFrame(NamedTuple):
    code: RemoteCode
    instruction: int


# A run is the frames that one call of the interpreter executes, and an address within that call's C frame.
Run = tuple[list[PythonFrame], int | None]


@dataclass(frozen=True)
class PythonThread:
    state: int
    ident: int
    tid: int | None
    holds_gil: bool


class Interpreter:
    """Reads a process at one moment. Use `again` for a later one, since cached code objects may have been freed."""

    def __init__(self, layout: Layout, runtime: int, memory: RemoteMemory) -> None:
        self._layout, self._runtime, self._memory = layout, runtime, memory
        self._codes: dict[int, RemoteCode | None] = {}
        self._lines: dict[PythonFrame, int | None] = {}

    @classmethod
    def of(cls, maps: Maps, memory: RemoteMemory) -> Interpreter | None:
        layout = checked_layout()
        runtime = address_in(maps, layout.runtime) if layout else None
        return cls(layout, runtime, memory) if layout and runtime else None

    def again(self) -> Interpreter:
        return Interpreter(self._layout, self._runtime, self._memory)

    def threads(self) -> list[PythonThread]:
        layout, word = self._layout, self._memory.word
        interpreter = word(self._runtime + layout.interpreter)
        if not interpreter:
            return []
        gil = (interpreter if layout.gil_in_interpreter else self._runtime) + layout.gil_holder
        holder = word(gil) if word(gil + cpython.GIL_LOCKED, 4) == 1 else None
        found: dict[int, PythonThread] = {}
        state = word(interpreter + layout.first_thread)
        while state and state not in found and len(found) < _MOST_THREADS:
            ident = word(state + layout.ident) or 0
            found[state] = PythonThread(state, ident, word(ident + layout.tid, 4), state == holder)
            state = word(state + layout.next_thread)
        return list(found.values())

    def drop_requests(self) -> list[int]:
        """The addresses of the bytes whose lowest bit asks the GIL's holder to drop it."""
        interpreter = self._memory.word(self._runtime + self._layout.interpreter) or 0
        in_interpreter, in_thread = cpython.drop_request_offsets()
        found = [interpreter + offset for offset in in_interpreter]
        return found + [thread.state + offset for thread in self.threads() for offset in in_thread]

    def frames(self, thread: PythonThread) -> Iterator[PythonFrame]:
        return (frame for _, frame in self._chain(thread) if frame)

    def runs(self, thread: PythonThread) -> list[Run]:
        chain = list(self._chain(thread))
        if C_FRAMES is None:  # From 3.13, each run ends in a frame with no code, which is on the C stack.
            runs: list[Run] = [([], None)]
            for address, frame in chain:
                if frame:
                    runs[-1][0].append(frame)
                elif self._is_entry(address):
                    runs[-1:] = [(runs[-1][0], address), ([], None)]
            return runs
        records = list(self._c_frames(thread))
        if C_FRAMES[1] is None:
            return [
                ([frame], records[i] if i < len(records) else None)
                for i, (_, frame) in enumerate(chain)
                if frame
            ]
        starts = {self._memory.word(record + C_FRAMES[1]): record for record in reversed(records)}
        runs = []
        for address, frame in chain:
            if address in starts or not runs:
                runs.append(([], starts.get(address)))
            runs[-1][0].extend([frame] if frame else [])
        return runs

    def line(self, frame: PythonFrame) -> int | None:
        if frame not in self._lines:
            address = frame.code.line_table
            size = self._memory.word(address + cpython.OB_SIZE) or 0
            table = self._memory.read(address + cpython.BYTES_HEAD, size) if size < _LONGEST_TABLE else b""
            # This interpreter is the same as the child's, so it can decode the table itself.
            blank = word_at.__code__.replace(co_linetable=table, co_firstlineno=frame.code.first_line)
            lines = (line for start, end, line in blank.co_lines() if start <= frame.instruction < end)
            self._lines[frame] = next(lines, None) if frame.instruction >= 0 else frame.code.first_line
        return self._lines[frame]

    def _c_frames(self, thread: PythonThread) -> Iterator[int]:
        assert C_FRAMES
        record, seen = self._memory.word(thread.state + C_FRAMES[0]), set[int]()
        while record and record not in seen and len(seen) < _MOST_FRAMES:
            seen.add(record)
            yield record
            record = self._memory.word(record + C_FRAMES[2])

    def _chain(self, thread: PythonThread) -> Iterator[tuple[int, PythonFrame | None]]:
        layout, memory, seen = self._layout, self._memory, set[int]()
        if layout.frame is not None:
            address = memory.word(thread.state + layout.frame)
        else:
            assert C_FRAMES
            address = memory.word(next(self._c_frames(thread), 0) + (C_FRAMES[1] or 0))
        while address and address not in seen and len(seen) < _MOST_FRAMES:
            seen.add(address)
            data = memory.read(address, cpython.FRAME_SPAN)
            at = layout.code_of(data)
            code = self._codes[at] if at in self._codes else self._codes.setdefault(at, self._code(at))
            if code and code.file not in cpython.TRAMPOLINE_FILES:
                yield address, PythonFrame(code, layout.lasti_of(data))
            else:
                yield address, None
            address = word_at(data, layout.previous)

    def _is_entry(self, address: int) -> bool:
        return self._codes.get(self._layout.code_of(self._memory.read(address, cpython.FRAME_SPAN))) is None

    def _code(self, address: int) -> RemoteCode | None:
        layout, data = self._layout, self._memory.read(address, cpython.CODE_SPAN)
        if (
            len(data) < cpython.CODE_SPAN
            or word_at(data, cpython.OB_TYPE) != self._runtime + layout.code_type
        ):
            return None
        (first_line,) = struct.unpack_from("<i", data, layout.first_line)
        file, name = (self._text(word_at(data, offset)) for offset in (layout.filename, layout.name))
        if file is None or name is None:
            return None
        return RemoteCode(file, name, max(first_line, 0), word_at(data, layout.line_table))

    def _text(self, address: int) -> str | None:
        """Return None if there is no string here. A running process may have freed it and reused its memory."""
        head = self._memory.read(address, cpython.ASCII_HEAD)
        flags = self._memory.word(word_at(head, cpython.OB_TYPE) + cpython.TP_FLAGS) or 0
        if len(head) < cpython.ASCII_HEAD or not flags & cpython.Py_TPFLAGS_UNICODE_SUBCLASS:
            return None
        offset, size, encoding = cpython.string_data(head, _LONGEST_TEXT)
        text = self._memory.read(address + offset, size).decode(encoding, "replace")
        return None if "\0" in text else text


@functools.cache
def checked_layout() -> Layout | None:
    """Return the layout, if it reads this process's own stack just as Python itself does."""
    try:
        layout = cpython.discover()
    except UnsupportedVersionError:  # It has been logged, and reports fall back on faulthandler's frames.
        return None
    caller, tid, seen = sys._getframe(1), threading.get_native_id(), list[object]()

    def read() -> None:  # This runs in another thread, since a thread's own stack changes as it reads.
        started.acquire()
        with RemoteMemory(os.getpid()) as memory:
            interpreter = Interpreter(layout, address_in(read_maps(os.getpid()), layout.runtime) or 0, memory)
            own = (thread for thread in interpreter.threads() if thread.tid == tid)
            frames = (frame for thread in own for run, _ in interpreter.runs(thread) for frame in run)
            seen.extend((frame.code.file, frame.code.name, interpreter.line(frame)) for frame in frames)
        finished.release()

    started, finished = threading.Lock(), threading.Lock()
    started.acquire()
    finished.acquire()
    threading.Thread(target=read, daemon=True).start()
    started.release()
    finished.acquire(timeout=10)
    if (caller.f_code.co_filename, caller.f_code.co_name, caller.f_lineno) in seen:
        return layout
    log("the interpreter's layout misreads this process's own stack, so it is not used")
    return None
