"""Where this interpreter keeps its threads, frames and code.

The offsets move even between patch releases, so they are not tabled: the monitor runs the same interpreter as
the child, and finds each by searching its own structures for a value that it knows.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..common.maps import own_place

_RUNTIME_SPAN, _INTERPRETER_SPAN, _THREAD_SPAN, FRAME_SPAN = 1024, 16384, 256, 104
_FRAME_DATA = 24  # In a frame object, from Python 3.11: the pointer to the frame itself.
# Up to 3.12 each call of the interpreter has a record on the C stack. These are the offsets of the thread's
# pointer to it, and within it, of its frame and of the record before.
C_FRAMES = {(3, 10): (48, None, 8), (3, 11): (56, 8, 16), (3, 12): (56, 0, 8)}.get(sys.version_info[:2])


@dataclass(frozen=True)
class Layout:
    runtime: tuple[str, int] | None
    code_type: int  # From the runtime.
    interpreter: int
    first_thread: int
    gil: tuple[
        bool, int
    ]  # Whether it is in the interpreter, as against the runtime, and where its holder is.
    next_thread: int
    ident: int
    tid: int  # In the C library's record of a thread.
    frame: int | None  # None where the record on the C stack has it.
    code: int
    previous: int
    instruction: int
    filename: int
    name: int
    line_table: int
    first_line: int


def _numbers(address: int, span: int, form: Any = ctypes.c_uint64) -> list[int]:
    return list((form * (span // ctypes.sizeof(form))).from_address(address))


def _offset(address: int, span: int, value: int) -> int:
    return [word & ~1 for word in _numbers(address, span)].index(value) * 8  # From 3.14 the low bit is a tag.


def _api(name: str) -> Callable[[], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)((name, ctypes.pythonapi))


def _data(frame: types.FrameType) -> int:
    return id(frame) if sys.version_info < (3, 11) else _numbers(id(frame) + _FRAME_DATA, 8)[0]


def discover() -> Layout:
    """Raises ValueError on an interpreter that is laid out in some other way."""
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    interpreter, thread = _api("PyInterpreterState_Head")(), _api("PyThreadState_Get")()
    first_thread, gil, next_thread = _thread_offsets(runtime, interpreter, thread)
    frame = sys._getframe()
    caller, code = frame.f_back, frame.f_code
    assert caller is not None
    own = list(
        (ctypes.c_uint64 * (_THREAD_SPAN // 8)).from_address(thread)
    )  # Read while this frame is current.
    if sys.version_info < (3, 11):
        instruction = 96
    else:
        position = id(caller.f_code) + types.CodeType.__basicsize__ + caller.f_lasti
        instruction = _offset(_data(caller), FRAME_SPAN, position)
    span = types.CodeType.__basicsize__
    return Layout(
        runtime=own_place(runtime),
        code_type=id(types.CodeType) - runtime,
        interpreter=_offset(runtime, _RUNTIME_SPAN, interpreter),
        first_thread=first_thread,
        gil=gil,
        next_thread=next_thread,
        ident=own.index(threading.get_ident()) * 8,
        tid=tid_offset(),
        frame=None if C_FRAMES and C_FRAMES[1] is not None else own.index(_data(frame)) * 8,
        code=_offset(_data(frame), FRAME_SPAN, id(code)),
        previous=_offset(_data(frame), FRAME_SPAN, _data(caller)),
        instruction=instruction,
        filename=_offset(id(code), span, id(code.co_filename)),
        name=_offset(id(code), span, id(code.co_name)),
        line_table=_offset(id(code), span, id(code.co_linetable)),
        first_line=_first_line_offset(code, span),
    )


def _first_line_offset(code: types.CodeType, span: int) -> int:
    marked = code.replace(co_firstlineno=7654321)
    return _numbers(id(marked), span, ctypes.c_int32).index(7654321) * 4


def tid_offset() -> int:
    """Where the C library keeps a thread's id, from the address that `threading.get_ident` gives."""
    if threading.get_native_id() == 1:  # A container's first process would find a flag of the same value.
        found: list[int] = []
        (other := threading.Thread(target=lambda: found.append(tid_offset()))).start()
        other.join()
        return found[0]
    return _numbers(threading.get_ident(), 1024, ctypes.c_int32).index(threading.get_native_id()) * 4


@functools.cache
def drop_request_offsets() -> tuple[list[int], list[int]]:
    """In the interpreter and in a thread: the flags that a thread sets once it has waited for the GIL.

    They are what changes while this thread holds it in C. No bytecode runs in between, or it would let go.
    """
    starts = _api("PyInterpreterState_Head")(), _api("PyThreadState_Get")()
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


def _thread_offsets(runtime: int, interpreter: int, main: int) -> tuple[int, tuple[bool, int], int]:
    """Look while a second thread runs, and again while it waits: the GIL's holder changes, the list does not."""

    def look() -> list[list[int]]:
        return [_numbers(runtime, _RUNTIME_SPAN), _numbers(interpreter, _INTERPRETER_SPAN)]

    def second() -> None:
        seen.append((_api("PyThreadState_Get")(), look()))
        barrier.wait()
        barrier.wait()

    seen: list[tuple[int, list[list[int]]]] = []
    barrier, helper = threading.Barrier(2), threading.Thread(target=second)
    newest = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        ("PyInterpreterState_ThreadHead", ctypes.pythonapi)
    )(interpreter)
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
            if pair == (other, main) and after[inside][index + 1] & 0xFFFFFFFF == 1:  # `locked` follows.
                return pairs[1].index((other, other)) * 8, (inside, index * 8), next_thread
    raise ValueError("the GIL was not found")
