"""The offsets at which this interpreter keeps its threads, frames, code objects and strings.

Most of them move even between patch releases, so no table lists them. The monitor runs the same interpreter as the
process that it reads, and finds each offset by searching its own structures for a value that it knows.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..common.maps import own_place
from .checks import UnsupportedVersionError

_RUNTIME_SPAN, _INTERPRETER_SPAN, _THREAD_SPAN, FRAME_SPAN = 1024, 16384, 256, 104
CODE_SPAN = types.CodeType.__basicsize__  # From Python 3.11 the bytecode follows at this offset.
# These members lie at the same offsets in every supported version. A string has its `length` at OB_SIZE.
OB_TYPE, OB_SIZE, TP_FLAGS, UNICODE_STATE = 8, 16, 168, 32
Py_TPFLAGS_UNICODE_SUBCLASS = 1 << 28
GIL_LOCKED = 8  # In `struct _gil_runtime_state`, `locked` is this far past `last_holder`.
_F_FRAME, _F_LASTI = 24, 96  # A frame object has the first from Python 3.11, and the second before that.
# The data of a compact string or of a bytes object follows a head of this size.
ASCII_HEAD, BYTES_HEAD = sys.getsizeof("") - 1, sys.getsizeof(b"") - 1
_TEXT_HEAD = sys.getsizeof(chr(200) * 2) - 3
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
TRAMPOLINE_FILES = (
    "<interpreter trampoline>",
    "<shim>",
    "__init__",
)  # The interpreter's own frames name these.
IMMORTAL_COUNT = struct.pack("n", 2**40)  # A reference count that no program runs down.
# Up to 3.12 each call of the interpreter has a `_PyCFrame` on the C stack. These are the offsets of the thread's
# `cframe`, and of that record's `current_frame` and `previous`.
C_FRAMES = {(3, 10): (48, None, 8), (3, 11): (56, 8, 16), (3, 12): (56, 0, 8)}.get(sys.version_info[:2])


@dataclass(frozen=True)
class Layout:
    """Each offset has the C member that it stands for beside it."""

    runtime: tuple[str, int] | None  # The library that holds `_PyRuntime`, and its offset there.
    code_type: int  # The distance from `_PyRuntime` to `PyCode_Type`.
    interpreter: int  # _PyRuntime.interpreters.head
    first_thread: int  # PyInterpreterState.threads.head
    gil_in_interpreter: bool  # Before Python 3.12 the GIL is in `_PyRuntime`.
    gil_holder: int  # gil.last_holder
    next_thread: int  # PyThreadState.next
    ident: int  # PyThreadState.thread_id
    tid: int  # The C library's pthread.tid
    frame: int | None  # PyThreadState.current_frame, or None where the `_PyCFrame` has it.
    code: int  # _PyInterpreterFrame.f_executable
    previous: int  # _PyInterpreterFrame.previous
    instruction: int  # _PyInterpreterFrame.instr_ptr
    filename: int  # PyCodeObject.co_filename
    name: int  # PyCodeObject.co_name
    line_table: int  # PyCodeObject.co_linetable
    first_line: int  # PyCodeObject.co_firstlineno

    def code_of(self, frame: bytes) -> int:
        """The address of the code object, given a frame's first FRAME_SPAN bytes."""
        return word_at(frame, self.code) & ~1  # From 3.14 the low bit is a tag.

    def lasti_of(self, frame: bytes) -> int:
        """How many bytes into its bytecode a frame has come."""
        if sys.version_info < (3, 11):
            return int.from_bytes(frame[self.instruction :][:4], "little", signed=True) * 2
        return word_at(frame, self.instruction) - self.code_of(frame) - CODE_SPAN


def word_at(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 8], "little")


def string_data(head: bytes, most: int) -> tuple[int, int, str]:
    """The offset, size and encoding of a string's first `most` characters, given its first ASCII_HEAD bytes."""
    width, is_ascii = head[UNICODE_STATE] >> 2 & 7, head[UNICODE_STATE] & 0x40
    size = min(word_at(head, OB_SIZE), most) * width
    return ASCII_HEAD if is_ascii else _TEXT_HEAD, size, _ENCODINGS.get(width, "latin-1")


@functools.cache
def mortal_singletons() -> list[tuple[str, int] | None]:
    """The places of the reference counts of None, True and False, on versions where those can reach zero."""
    return [own_place(id(one)) for one in (None, True, False)] if sys.version_info < (3, 12) else []


def _numbers(address: int, span: int, form: Any = ctypes.c_uint64) -> list[int]:
    return list((form * (span // ctypes.sizeof(form))).from_address(address))


def _offset(address: int, span: int, value: int) -> int:
    return [word & ~1 for word in _numbers(address, span)].index(value) * 8  # From 3.14 the low bit is a tag.


def c_api(name: str, *parameters: Any, result: Any = ctypes.c_void_p) -> Callable[..., Any]:
    """A function of the C API with a prototype of our own, since the user may have set types on `pythonapi`."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _data(frame: types.FrameType) -> int:
    return id(frame) if sys.version_info < (3, 11) else _numbers(id(frame) + _F_FRAME, 8)[0]


def discover() -> Layout:
    try:
        return _discover()
    except (ValueError, AttributeError) as error:
        raise UnsupportedVersionError.of("Python", f"its structures have another layout ({error})") from None


def _discover() -> Layout:
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    interpreter, thread = c_api("PyInterpreterState_Head")(), c_api("PyThreadState_Get")()
    first_thread, gil_in_interpreter, gil_holder, next_thread = _thread_offsets(runtime, interpreter, thread)
    frame = sys._getframe()
    caller, code = frame.f_back, frame.f_code
    assert caller is not None
    # The thread's state is read here and not in a helper, so that it points to this frame.
    own = list((ctypes.c_uint64 * (_THREAD_SPAN // 8)).from_address(thread))
    if sys.version_info < (3, 11):
        instruction = _F_LASTI
    else:
        instruction = _offset(_data(caller), FRAME_SPAN, id(caller.f_code) + CODE_SPAN + caller.f_lasti)
    marked = code.replace(co_firstlineno=7654321)
    return Layout(
        runtime=own_place(runtime),
        code_type=id(types.CodeType) - runtime,
        interpreter=_offset(runtime, _RUNTIME_SPAN, interpreter),
        first_thread=first_thread,
        gil_in_interpreter=gil_in_interpreter,
        gil_holder=gil_holder,
        next_thread=next_thread,
        ident=own.index(threading.get_ident()) * 8,
        tid=tid_offset(),
        frame=None if C_FRAMES and C_FRAMES[1] is not None else own.index(_data(frame)) * 8,
        code=_offset(_data(frame), FRAME_SPAN, id(code)),
        previous=_offset(_data(frame), FRAME_SPAN, _data(caller)),
        instruction=instruction,
        filename=_offset(id(code), CODE_SPAN, id(code.co_filename)),
        name=_offset(id(code), CODE_SPAN, id(code.co_name)),
        line_table=_offset(id(code), CODE_SPAN, id(code.co_linetable)),
        first_line=_numbers(id(marked), CODE_SPAN, ctypes.c_int32).index(marked.co_firstlineno) * 4,
    )


def tid_offset() -> int:
    """The offset of a thread's id in the C library's record of it, whose address `threading.get_ident` gives."""
    # In a container's first process, the search would find a flag that is 1 too.
    if threading.get_native_id() == 1:
        found: list[int] = []
        (other := threading.Thread(target=lambda: found.append(tid_offset()))).start()
        other.join()
        return found[0]
    return _numbers(threading.get_ident(), 1024, ctypes.c_int32).index(threading.get_native_id()) * 4


@functools.cache
def drop_request_offsets() -> tuple[list[int], list[int]]:
    """Find the flags, in the interpreter's state and in a thread's, by which a waiting thread asks for the GIL.

    They are the bytes that change while this thread holds the GIL in C code. No bytecode may run between the two
    copies, because it would release the GIL, so all the steps are calls that `map` makes.
    """
    starts = c_api("PyInterpreterState_Head")(), c_api("PyThreadState_Get")()
    holding, gate = ctypes.PyDLL(None), threading.Lock()
    spans = _RUNTIME_SPAN, _THREAD_SPAN
    before, during = ([ctypes.create_string_buffer(span) for span in spans] for _ in range(2))

    def copying(buffers: list[Any]) -> list[functools.partial[Any]]:
        places = zip(buffers, map(ctypes.c_void_p, starts), map(ctypes.c_size_t, spans), strict=True)
        return [functools.partial(holding.memcpy, *place) for place in places]

    gate.acquire()
    helper = threading.Thread(target=gate.acquire)
    helper.start()
    pause = functools.partial(holding.usleep, int(4e6 * sys.getswitchinterval()))
    steps = [*copying(before), functools.partial(gate.release), pause, *copying(during)]
    list(map(functools.partial.__call__, steps))
    helper.join()
    changes = (zip(old.raw, new.raw, strict=True) for old, new in zip(before, during, strict=True))
    in_interpreter, in_thread = (
        [at for at, (old, new) in enumerate(pairs) if at % 4 == 0 and new == old + 1 and new & 1]
        for pairs in changes
    )
    return in_interpreter, in_thread


def _thread_offsets(runtime: int, interpreter: int, main: int) -> tuple[int, bool, int, int]:
    """Find the thread list and the GIL, by comparing the memory while a second thread runs and while it waits.

    The GIL's holder changes between the two, and the head of the list does not.
    """

    def look() -> list[list[int]]:
        return [_numbers(runtime, _RUNTIME_SPAN), _numbers(interpreter, _INTERPRETER_SPAN)]

    def second() -> None:
        seen.append((c_api("PyThreadState_Get")(), look()))
        barrier.wait()
        barrier.wait()

    seen: list[tuple[int, list[list[int]]]] = []
    barrier, helper = threading.Barrier(2), threading.Thread(target=second)
    newest = c_api("PyInterpreterState_ThreadHead", ctypes.c_void_p)(interpreter)
    helper.start()
    barrier.wait()
    try:
        (other, during), after = seen[0], look()
        next_thread = _offset(other, _THREAD_SPAN, newest)
    finally:
        barrier.wait()
        helper.join()
    pairs = [list(zip(old, new, strict=True)) for old, new in zip(during, after, strict=True)]
    for inside in (False, True):
        for index, pair in enumerate(pairs[inside][:-1]):
            # The next member is `locked`.
            if pair == (other, main) and after[inside][index + 1] & 0xFFFFFFFF == 1:
                return pairs[1].index((other, other)) * 8, inside, index * 8, next_thread
    raise ValueError("the GIL was not found")


def self_test() -> None:
    """Read this function's caller and some objects by their offsets, and compare that with what Python says."""
    layout, caller = discover(), sys._getframe(1)
    frame, code = ctypes.string_at(_data(caller), FRAME_SPAN), ctypes.string_at(id(caller.f_code), CODE_SPAN)
    table = word_at(code, layout.line_table)

    def word(address: int) -> int:
        return _numbers(address, 8)[0]

    def string(address: int) -> str:
        offset, size, encoding = string_data(ctypes.string_at(address, ASCII_HEAD), 4096)
        return ctypes.string_at(address + offset, size).decode(encoding)

    results = {
        "frames": (layout.code_of(frame), layout.lasti_of(frame)) == (id(caller.f_code), caller.f_lasti),
        "code objects": string(word_at(code, layout.name)) == caller.f_code.co_name,
        "bytes": ctypes.string_at(table + BYTES_HEAD, word(table + OB_SIZE)) == caller.f_code.co_linetable,
        "strings": all(string(id(text)) == text for text in ("ascii", "größe", "大小", "💥!")),
        "types": word(word(id("") + OB_TYPE) + TP_FLAGS) & Py_TPFLAGS_UNICODE_SUBCLASS,
        "singletons": all(mortal_singletons()),
        "requests to drop the GIL": any(drop_request_offsets()),
    }
    if C_FRAMES:  # The current `_PyCFrame` has an outer one, and from 3.11 it points to a frame.
        record = ctypes.c_uint64.from_address(c_api("PyThreadState_Get")() + C_FRAMES[0]).value
        results["C frames"] = word(record + C_FRAMES[2]) and (
            C_FRAMES[1] is None or word(record + C_FRAMES[1])
        )
    if wrong := [name for name, is_right in results.items() if not is_right]:
        raise UnsupportedVersionError.of("Python", f"its {' and '.join(wrong)} have another layout")
