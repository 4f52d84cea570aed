"""Choose the frames and threads worth reading, and fold the rest."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from ..common.recursion import abridge, fold_recursion, frames_left_out
from ..common.symbols import short_name
from ..common.user_code import file_name
from ..report import Frame, Report, Thread
from .phrases import count, one_line
from .places import file_label, frame_place, source_lines

Level = Literal["key", "mine", "python", "all"]

KEY_NATIVE_FRAMES = 5
AROUND = 2  # This many lines are shown on each side of a line of the user's.
END_FRAMES = 150  # A deep stack that does not repeat keeps this many frames at each end.

_INTERPRETER = re.compile(r"(lib)?python[\d.]*[dmt]*(\.so.*|\.dylib|\.dll|\.exe)?$|libffi|_ctypes\.")
_PLUMBING = re.compile(
    r"""_?Py(Eval|Run|Vectorcall|Function_Vectorcall|CFunction|Object_(Call|Vectorcall|FastCall|MakeTp))
    | _?Py_(RunMain|BytesMain|Main) | pymain_ | (method|cfunction)_(vectorcall|call) | slot_tp_(call|init)
    | builtin_(exec|eval) | run_(mod|eval_code) | ffi_call | _ctypes_callproc | PyCFuncPtr_call
    | _*(GI_+)?(libc_start|start$|start_thread|clone3?$|pthread_kill|restore_rt|g?signal$|raise$)
    | (thread_run|pythread_wrapper|execute_native_thread_routine)$
    | c10::(impl::|Dispatcher::|KernelFunction::|BoxedKernel::|function_ref|detail::_str)
    | at::_ops:: | at::wrapper_ | torch::(autograd::VariableType|ADInplaceOrView)::
    | pybind11::(cpp_function|detail):: | std::(_Function_handler|function|__invoke|thread::_)
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Selection:
    """The frames that the reader asked for."""

    level: Level = "key"
    search: str = ""


@dataclass(frozen=True)
class Fold:
    """Neighbouring frames that are hidden until the reader opens them."""

    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Gap:
    """A row of text in the place of frames that are not listed."""

    text: str


Row = Frame | Fold | Gap


@dataclass(frozen=True)
class ThreadGroup:
    """Threads whose stacks are the same."""

    threads: tuple[Thread, ...]

    @property
    def first(self) -> Thread:
        return self.threads[0]

    @property
    def title(self) -> str:
        thread = self.first
        parts = [
            thread.rank is not None and f"Rank {thread.rank}",
            thread.role == "worker" and f"Worker {thread.pid or ''}".strip(),
            thread.name or f"Thread {thread.tid or ''}".strip(),
        ]
        title = one_line(" · ".join(part for part in parts if part), 120)
        return title if len(self.threads) == 1 else f"{title} and {len(self.threads) - 1:,} more like it"

    @property
    def members(self) -> str | None:
        if len(self.threads) == 1:
            return None
        names = ", ".join(thread.name or str(thread.tid or "unnamed") for thread in self.threads)
        return f"{count(len(self.threads), 'thread')}: {one_line(names, 400)}"

    def doing(self, report: Report) -> str:
        """Where the threads are, and what they wait for."""
        thread, wait = self.first, self.first.wait
        frame = next((frame for frame in thread.frames if frame.user), None)
        parts = [
            frame_place(report, frame) if frame else thread.frames and f"in {short_name(thread.frames[0])}",
            wait and f"waiting: {wait.detail or wait.kind}",
            wait and wait.tid and f"for {_thread_name(report, wait.tid)}",
            thread.holds_gil and "holds the GIL",
        ]
        return one_line(", ".join(part for part in parts if part), 240)


def _thread_name(report: Report, tid: int) -> str:
    return next((thread.name for thread in report.threads if thread.tid == tid and thread.name), str(tid))


def groups(report: Report) -> list[ThreadGroup]:
    """Group the threads: the culprit first, then those in the user's code, other Python threads and the rest."""
    alike: dict[object, list[Thread]] = {}
    for thread in report.threads:
        stack = tuple(map(_identity, thread.frames))
        alike.setdefault((thread.culprit, thread.role, thread.wait, stack), []).append(thread)

    def rank(group: ThreadGroup) -> tuple[bool, bool, bool]:
        frames = group.first.frames
        return group.first.culprit, any(f.user for f in frames), any(f.kind == "python" for f in frames)

    return sorted((ThreadGroup(tuple(threads)) for threads in alike.values()), key=rank, reverse=True)


def selected_rows(report: Report, group: ThreadGroup, selection: Selection) -> list[Row] | None:
    """The rows to show for a group of threads.

    A search gives the frames that show its text. If only another of the group's lines shows it, the search gives
    the whole stack, and if none does, None.
    """
    listed = rows(group.first, selection.level)
    if not selection.search:
        return listed
    wanted = _plain(selection.search)
    frames = fold_recursion(group.first.frames)
    if found := [frame for frame in frames if wanted in _plain(*_texts(report, frame))]:
        return [_frame_or_gap(frame) for frame in abridge(found, END_FRAMES)]
    heading = [group.title, "culprit" if group.first.culprit else None, group.doing(report), group.members]
    labels = (label(report, row) for row in listed if not isinstance(row, Frame))
    return listed if wanted in _plain(*heading, *labels) else None


def rows(thread: Thread, level: Level = "key") -> list[Row]:
    """The thread's stack, innermost first. What the level leaves out is in folds."""
    items = list(_with_gaps(thread.frames))
    frames = {index: item for index, item in enumerate(items) if isinstance(item, Frame)}
    shown = _chosen(frames, level)
    result: list[Row] = []
    for listed, run in groupby(range(len(items)), lambda index: index in shown or index not in frames):
        if listed:
            result += [items[index] for index in run]
        else:
            result.append(Fold(tuple(frames[index] for index in run)))
    return result


def label(report: Report, fold: Fold | Gap) -> str:
    """The row's text, such as '12 frames in torch, the interpreter'."""
    if isinstance(fold, Gap):
        return fold.text
    owners = Counter(_owner(report, frame) for frame in fold.frames)
    names = ", ".join(owner for owner, _ in owners.most_common(3) if owner)
    return one_line(count(len(fold.frames), "frame") + (f" in {names}" if names else ""), 160)


def _owner(report: Report, frame: Frame) -> str:
    if frame.kind == "python":
        return file_label(report, frame.file or "").split("/")[0]
    return "the interpreter" if _in_interpreter(frame) else file_name(frame.library or "").split(".so")[0]


def _chosen(frames: dict[int, Frame], level: Level) -> set[int]:
    if level == "all":
        return set(frames)
    python = [index for index, frame in frames.items() if frame.kind == "python"]
    if level == "python":
        return set(python)
    mine = {index for index, frame in frames.items() if frame.user}
    if level == "mine":
        return mine
    return mine | _key_native(frames) | set(python[: 2 if mine else 5])


def _key_native(frames: dict[int, Frame]) -> set[int]:
    """The innermost native frames that do more than pass a call along, or else the innermost frame."""
    chosen: list[int] = []
    below_python = False
    for index, frame in frames.items():
        below_python |= frame.kind == "python"
        if frame.kind == "python" or _is_plumbing(frame):
            continue
        # The interpreter's own frames matter only when the fault is inside it.
        if _in_interpreter(frame) and (below_python or len(chosen) >= 3):
            continue
        if chosen and frame.function is None and frames[chosen[-1]].library == frame.library:
            continue
        chosen.append(index)
        if len(chosen) == KEY_NATIVE_FRAMES:
            break
    return set(chosen or list(frames)[:1])


def facts(frame: Frame) -> dict[str, str]:
    """What an opened frame shows below its code and its variables."""
    full_name = frame.function if frame.function != short_name(frame) else None
    found = {"full name": full_name, "library": frame.library, "build id": frame.build_id}
    return {name: value for name, value in found.items() if value}


def _texts(report: Report, frame: Frame) -> list[str | None]:
    """All that an opened frame shows, in order, and its file's whole path."""
    lines = source_lines(report, frame, AROUND if frame.user else 0)
    pairs = [*frame.locals.items(), *facts(frame).items()]
    shown = [*(text for _, text, _ in lines), *(f"{name} {value}" for name, value in pairs)]
    return [short_name(frame), frame_place(report, frame), *shown, frame.file, frame.source]


def _plain(*texts: str | None) -> str:
    """The texts as a search compares them: without case, spacing or the mark at which one was cut."""
    return " ".join(" ".join(filter(None, texts)).casefold().split()).strip("… ")


def _identity(frame: Frame) -> object:
    return frame.function, frame.file, frame.line, frame.library, frame.offset, frame.repeats


def _with_gaps(frames: Sequence[Frame]) -> Iterator[Frame | Gap]:
    """The frames, with a row that counts each recursion's other turns and each part that is left out."""
    for frame in abridge(fold_recursion(frames), END_FRAMES):
        yield _frame_or_gap(frame)
        if frame.repeats:
            above = (
                "the frame above repeats" if frame.period == 1 else f"the {frame.period} frames above repeat"
            )
            yield Gap(f"{above} {count(frame.repeats, 'more time')}")


def _frame_or_gap(frame: Frame) -> Frame | Gap:
    left_out = frames_left_out(frame)
    return Gap(f"{count(left_out, 'frame')} left out") if left_out else frame


def _is_plumbing(frame: Frame) -> bool:
    """Whether a native frame only passes a call along, as the interpreter and torch's dispatcher do."""
    return bool(_PLUMBING.match(short_name(frame)))


def _in_interpreter(frame: Frame) -> bool:
    return bool(_INTERPRETER.match(file_name(frame.library or "")))
