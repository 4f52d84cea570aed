"""What the catalogue's rules can ask about one thread's frames."""

from __future__ import annotations

import functools
import re

from ..common.symbols import short_name
from ..common.user_code import file_name
from ..common.waits import wait_in
from ..report import Frame, Thread
from .text import Text

_DEEPEST = 400
# These functions deliver a signal or carry out an abort, so the fault is never in them.
_DELIVERY = re.compile(
    r"^(?:_*(?:GI_+)?(?:raise|abort|gsignal|kill|pthread_kill\w*|restore_rt|sigtramp|sigaction)\b"
    r"|faulthandler_|handler_SIG|<signal handler|killpg\b|ucs_(?:debug|handle|error)_\w+"
    r"|\S*FailureSignalHandler|\(anonymous namespace\)::FailureSignalHandler)"
)
_DISPATCHER = "KiUserExceptionDispatcher"
_RUNTIME = re.compile(
    r"^_?Py|^_*(?:libc_)?(?:start|clone)|^(?:t_bootstrap|thread_run|pythread_wrapper|main)\b|^ffi_"
    r"|^c10::(?:Error::Error|detail::torch\w+Fail)|^(?:__rustc::)?rust_begin_unwind|^(?:core|std)::panicking::"
    r"| @ .*(?:\b(?:libc|libm|libpthread|libdl|ld-linux[\w-]*|libffi[\w-]*|libgcc_s|libstdc\+\+|libc\+\+\w*"
    r"|libpython[\d.]*\w?|_ctypes|libsystem_\w+|linux-vdso)[.-]|(?:^|[/ ])[Pp]ython[\d.]*m?(?: |$)"
    r"|\b(?:Objects|Python|Modules|Include|sysdeps|nptl)/|\[vdso\])"
)
_CALLS = re.compile(
    r"_?Py(?:Eval|Object|Function|CFunction|Vectorcall|Method)|\w*(?:call_function|fast_function|function_call"
    r"|vectorcall|function_code|do_call|slot_tp_call|method_call|cfunction_call)|\?\?"
)
_IDLE = r" @ .*(?:threading|queues?|connection|selectors|synchronize|futures/\w+)\.py$"
# A stripped interpreter's frames get the nearest exported name, which can be a built-in module's PyInit_.
IMPORTING = (
    r"^create_module @ .*importlib|^_*dl_(?:init|open)\b|^call_init\b|^_PyImport_LoadDynamic"
    r"|^PyInit_\w+ @ (?!.*libpython).*\.(?:so|pyd|c|cc|cpp)\b|^LdrpCallInitRoutine"
    r"|^_GLOBAL__sub_I_"
)
LAUNCHER = r"^join @ .*torch/multiprocessing/spawn\.py|^launch_agent @ "
AT_EXIT = r"^_*run_exit_handlers|^_*cxa_finalize|^Py_Finalize|^_dl_fini|^finalize_modules"


def is_interpreter(frame: Frame) -> bool:
    """Whether a native frame is one of those that every Python call passes through."""
    return frame.kind == "native" and bool(_CALLS.match(frame.function or ""))


def label(frame: Frame) -> str:
    """What frame patterns are matched against: `function @ library file`."""
    place = " ".join(filter(None, (frame.library, frame.file))).replace("\\", "/")
    return f"{(frame.function or '')[:400]} @ {place[-300:]}"


def describe(frame: Frame) -> str:
    if frame.user and frame.source:
        return f"`{frame.source}`"
    place = file_name(frame.library or frame.file or "")
    if place and frame.line and not frame.library:
        place += f":{frame.line}"
    name = short_name(frame) if frame.function else "an unnamed function"
    return f"{name} ({place})" if place else name


class Stack:
    def __init__(self, thread: Thread | None) -> None:
        self.thread = thread or Thread()
        self.frames = self.thread.frames
        if len(self.frames) > 2 * _DEEPEST:
            self.frames = self.frames[:_DEEPEST] + self.frames[-_DEEPEST:]

    @functools.cached_property
    def _labelled(self) -> list[tuple[str, Frame]]:
        # Windows runs a crash handler on top of the frame that failed, and this function stands between them.
        names = [frame.function for frame in self.frames]
        start = names.index(_DISPATCHER) + 1 if _DISPATCHER in names else 0
        pairs = ((label(frame), frame) for frame in self.frames[start:])
        return [(text, frame) for text, frame in pairs if not _DELIVERY.match(text)]

    def has(self, pattern: str, depth: int | None = None, python_depth: int | None = None) -> Frame | None:
        """The innermost matching frame, among the first `depth` native and as many Python ones."""
        limits = {"native": depth, "python": python_depth or depth}
        search = re.compile(pattern).search
        seen = {"python": 0, "native": 0}
        for text, frame in self._labelled:
            seen[frame.kind] += 1
            if seen[frame.kind] <= (limits[frame.kind] or len(self.frames)) and search(text):
                return frame
        return None

    @functools.cached_property
    def names(self) -> Text:
        """Each frame's label as a line to search."""
        return Text(text for text, _ in self._labelled)

    def quote(self, pattern: str, depth: int | None = None, python_depth: int | None = None) -> str | None:
        frame = self.has(pattern, depth, python_depth)
        return f"{self.title} is in {describe(frame)}" if frame else None

    def quote_top(self, pattern: str) -> str | None:
        """Like `quote`, for the one native frame in which the fault happened."""
        text, frame = next((pair for pair in self._labelled if pair[1].kind == "native"), ("", None))
        return f"{self.title} is in {describe(frame)}" if frame and re.search(pattern, text) else None

    @functools.cached_property
    def idle(self) -> bool:
        """Whether it waits for work or for a signal, as opposed to a lock that guards something."""
        return bool(self.python and re.search(_IDLE, label(self.python[0])))

    @property
    def title(self) -> str:
        thread = self.thread
        if thread.rank is not None:
            return f"Rank {thread.rank}"
        if thread.role == "worker":
            return f"Worker {thread.pid}"
        name = thread.name or thread.tid
        return f"Thread {name}".replace("Thread Thread", "Thread") if name else "The thread"

    @functools.cached_property
    def python(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.kind == "python"]

    @functools.cached_property
    def user(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.user), None)

    @functools.cached_property
    def foreign(self) -> list[Frame]:
        """The native frames that belong to neither the interpreter nor the C and C++ runtimes."""
        return [
            frame
            for text, frame in self._labelled
            if frame.kind == "native" and (frame.function or frame.library) and not _RUNTIME.search(text)
        ]

    @functools.cached_property
    def wait(self) -> str | None:
        """What kind of thing the thread is blocked on; None if it runs or its frames do not tell."""
        wait = self.thread.wait or wait_in([frame for _, frame in self._labelled])
        return wait.kind if wait else None

    @property
    def where(self) -> str | None:
        """The user's line and the native function below it, as far as they are known."""
        places = [describe(frame) for frame in (*self.foreign[:1], self.user) if frame]
        places = places or [describe(frame) for frame in self.python[:1]]
        return f"{self.title} is in {', called from '.join(places)}" if places else None
