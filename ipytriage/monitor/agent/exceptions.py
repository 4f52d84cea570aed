"""Describes an ordinary exception while its frames are still alive."""

from __future__ import annotations

import errno
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.logs import log, suppress
from ...common.maps import read_maps
from ...common.recursion import fold
from ...common.user_code import is_user_file
from ...report import ExceptionInfo, Frame, Library, Thread
from ..environment import relevant_variables
from ..findings import Observation, Raised
from .holders import DEVICES, HOST, Census
from .summaries import summarize_locals

_GPU_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP|MPS backend|CUDA error:) out of memory|_STATUS_ALLOC_FAILED")
_HOST_OUT_OF_MEMORY = re.compile(r"MemoryError|DefaultCPUAllocator")
_MOST_CAUSES = 8
_MOST_FRAMES_WITH_LOCALS = 20
_LONGEST_MESSAGE = 20_000


def describe_exception(exception: BaseException, namespace: Mapping[str, Any]) -> Raised:
    steps = list(traceback.walk_tb(exception.__traceback__))[::-1]
    user_frames = [frame for frame, _ in steps if is_user_file(frame.f_code.co_filename)]
    described = user_frames[:_MOST_FRAMES_WITH_LOCALS]
    frames = fold([_frame(frame, line, frame in described) for frame, line in steps])
    name = threading.current_thread().name
    thread = Thread(name, os.getpid(), threading.get_native_id(), culprit=True, frames=frames)
    causes = tuple(f"{type(cause).__name__}: {_message(cause)}" for cause in _causes(exception))
    info = ExceptionInfo(type(exception).__name__, _message(exception), causes)
    words = " ".join((info.type, info.message, *causes))
    on_gpu, census = _GPU_OUT_OF_MEMORY.search(words), None
    if on_gpu or _HOST_OUT_OF_MEMORY.search(words):
        with suppress(MemoryError):
            census = Census(described, namespace, DEVICES if on_gpu else HOST)
    holders = census.holders() if census else ()
    libraries = tuple(Library(path) for path in read_maps(os.getpid()).libraries())
    return Raised(
        info,
        Observation((thread,), libraries, relevant_variables(os.environ), holders=holders),
        census.tensors() if census and on_gpu else (),
        *_descriptors(),
    )


def _frame(frame: types.FrameType, line: int | None, with_locals: bool) -> Frame:
    variables = summarize_locals(frame) if with_locals else {}
    return Frame("python", frame.f_code.co_name, frame.f_code.co_filename, line, locals=variables)


def _causes(exception: BaseException) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        cause = exception.__cause__ or (None if exception.__suppress_context__ else exception.__context__)
        if cause is None:
            return
        yield cause
        exception = cause


def _message(exception: BaseException) -> str:
    try:
        text = str(exception)
    except Exception as error:  # The user's own `__str__` has failed.
        log("str() of the exception raised %s", type(error).__name__)
        return "<str() failed>"
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} … {text[-half:]}"


def _descriptors() -> tuple[int | None, int | None]:
    """Return how many descriptors are open, and how many may be."""
    if sys.platform == "win32":
        return None, None
    limit = os.sysconf("SC_OPEN_MAX")
    try:
        return len(os.listdir("/dev/fd")) - 1, limit
    except OSError as error:
        return limit if error.errno == errno.EMFILE else None, limit
