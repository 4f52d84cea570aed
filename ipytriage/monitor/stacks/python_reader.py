"""Reads another process's Python threads. The memory may be changing or corrupt, so nothing is trusted."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...common.maps import Maps, address_in, read_maps
from ...compat.cpython_layout import C_FRAMES, FRAME_SPAN, Layout, discover, drop_request_offsets
from ..native.memory import RemoteMemory

_MOST_THREADS = 20_000
_MOST_FRAMES = 300_000
_LONGEST_TEXT, _LONGEST_TABLE = 4096, 2**22
_ASCII_HEAD, _TEXT_HEAD, _BYTES_HEAD = (
    sys.getsizeof("") - 1,
    sys.getsizeof(chr(200) * 2) - 3,
    sys.getsizeof(b"") - 1,
)
_CODE_SPAN = types.CodeType.__basicsize__
_FLAGS_OFFSET, _IS_STRING = 168, 1 << 28  # `tp_flags`, and its bit for str and its subclasses.
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_TRAMPOLINES = (
    "<interpreter trampoline>",
    "<shim>",
    "__init__",
)  # The files of the interpreter's own frames.


class RemoteCode(NamedTuple):
    file: str
    name: str
    first_line: int
    line_table: int


class PythonFrame(NamedTuple):
    code: RemoteCode
    instruction: int


# Frames that one call of the interpreter runs, and an address within that call's own C frame.
Run = tuple[list[PythonFrame], int | None]


@dataclass(frozen=True)
class PythonThread:
    state: int
    ident: int
    tid: int | None
    holds_gil: bool


def _word(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 8], "little")


class Interpreter:
    """One look at a process. Make another for the next, since code objects come and go."""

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
        gil = (interpreter if layout.gil[0] else self._runtime) + layout.gil[1]
        holder = word(gil) if word(gil + 8, 4) == 1 else None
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
        in_interpreter, in_thread = drop_request_offsets()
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
            size = self._memory.word(frame.code.line_table + 16) or 0
            table = (
                self._memory.read(frame.code.line_table + _BYTES_HEAD, size) if size < _LONGEST_TABLE else b""
            )
            # This interpreter is the same as the child's, so it can decode the table itself.
            blank = _word.__code__.replace(co_linetable=table, co_firstlineno=frame.code.first_line)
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
            data = memory.read(address, FRAME_SPAN)
            at = _word(data, layout.code) & ~1
            code = self._codes[at] if at in self._codes else self._codes.setdefault(at, self._code(at))
            if sys.version_info < (3, 11):
                instruction = int.from_bytes(data[layout.instruction :][:4], "little", signed=True) * 2
            else:
                instruction = _word(data, layout.instruction) - at - _CODE_SPAN
            yield address, PythonFrame(code, instruction) if code and code.file not in _TRAMPOLINES else None
            address = _word(data, layout.previous)

    def _is_entry(self, address: int) -> bool:
        return self._codes.get((self._memory.word(address + self._layout.code) or 0) & ~1) is None

    def _code(self, address: int) -> RemoteCode | None:
        layout, data = self._layout, self._memory.read(address, _CODE_SPAN)
        if len(data) < _CODE_SPAN or _word(data, 8) != self._runtime + layout.code_type:
            return None
        (first_line,) = struct.unpack_from("<i", data, layout.first_line)
        file, name = (self._text(_word(data, offset)) for offset in (layout.filename, layout.name))
        if file is None or name is None:
            return None
        return RemoteCode(file, name, max(first_line, 0), _word(data, layout.line_table))

    def _text(self, address: int) -> str | None:
        """None if it is no string. A running process may have freed it, and put something else there."""
        head = self._memory.read(address, _ASCII_HEAD)
        kind = self._memory.word(_word(head, 8) + _FLAGS_OFFSET) if len(head) == _ASCII_HEAD else None
        if not kind or not kind & _IS_STRING:
            return None
        width, is_ascii = head[32] >> 2 & 7, head[32] & 0x40
        size = min(_word(head, 16), _LONGEST_TEXT) * width
        data = self._memory.read(address + (_ASCII_HEAD if is_ascii else _TEXT_HEAD), size)
        text = data.decode(_ENCODINGS.get(width, "latin-1"), "replace")
        return None if "\0" in text else text


@functools.cache
def checked_layout() -> Layout | None:
    """The layout, if it reads this process's own stack as Python itself does."""
    try:
        layout = discover()
    except (ValueError, AttributeError):
        return None
    caller, tid, seen = sys._getframe(1), threading.get_native_id(), list[object]()

    def read() -> None:  # From another thread, since reading moves a thread's own stack.
        started.acquire()
        with contextlib.closing(RemoteMemory(os.getpid())) as memory:
            interpreter = Interpreter(layout, address_in(read_maps(os.getpid()), layout.runtime) or 0, memory)
            runs = (
                run
                for thread in interpreter.threads()
                if thread.tid == tid
                for run, _ in interpreter.runs(thread)
            )
            seen.extend(
                (frame.code.file, frame.code.name, interpreter.line(frame)) for run in runs for frame in run
            )
        finished.release()

    started, finished = threading.Lock(), threading.Lock()
    started.acquire()
    finished.acquire()
    threading.Thread(target=read, daemon=True).start()
    started.release()
    finished.acquire(timeout=10)
    return layout if (caller.f_code.co_filename, caller.f_code.co_name, caller.f_lineno) in seen else None
