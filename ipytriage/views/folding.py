"""Choose the frames and threads worth reading, and fold the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from ..report import Frame, Report, Thread
from .phrases import count, file_name, one_line
from .places import file_label, frame_place, source_lines
from .symbols import in_interpreter, is_plumbing, short_name

Level = Literal["key", "mine", "python", "all"]

KEY_NATIVE_FRAMES = 5
AROUND = 2  # The lines that are shown on each side of a line of the user's.
LONGEST_CYCLE = 64
END_FRAMES = 150  # Of a deeper stack that does not repeat, this many are kept at each end.


@dataclass(frozen=True)
class Selection:
    """The frames that the reader asked for."""

    level: Level = "key"
    search: str = ""


@dataclass(frozen=True)
class Fold:
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Gap:
    """Stands for frames that are not listed."""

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
    """The culprit first, then threads in the user's code, then other Python threads, then the rest."""
    alike: dict[object, list[Thread]] = {}
    for thread in report.threads:
        stack = tuple(map(_identity, thread.frames))
        alike.setdefault((thread.culprit, thread.role, thread.wait, stack), []).append(thread)

    def rank(group: ThreadGroup) -> tuple[bool, bool, bool]:
        frames = group.first.frames
        return group.first.culprit, any(f.user for f in frames), any(f.kind == "python" for f in frames)

    return sorted((ThreadGroup(tuple(threads)) for threads in alike.values()), key=rank, reverse=True)


def selected_rows(report: Report, group: ThreadGroup, selection: Selection) -> list[Row] | None:
    """A search gives the frames that show its text, else the whole stack if another of its lines does, else None."""
    listed = rows(group.first, selection.level)
    if not selection.search:
        return listed
    wanted = _plain(selection.search)
    frames = (item for item in _without_repeats(group.first.frames) if isinstance(item, Frame))
    if found := [frame for frame in frames if wanted in _plain(*_texts(report, frame))]:
        return [*_ends(found)]
    heading = [group.title, "culprit" if group.first.culprit else None, group.doing(report), group.members]
    labels = (label(report, row) for row in listed if not isinstance(row, Frame))
    return listed if wanted in _plain(*heading, *labels) else None


def rows(thread: Thread, level: Level = "key") -> list[Row]:
    """The thread's stack, innermost first. What the level leaves out is in folds."""
    items = _ends(_without_repeats(thread.frames))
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
    """'12 frames in torch, the interpreter'"""
    if isinstance(fold, Gap):
        return fold.text
    owners = Counter(_owner(report, frame) for frame in fold.frames)
    names = ", ".join(owner for owner, _ in owners.most_common(3) if owner)
    return one_line(count(len(fold.frames), "frame") + (f" in {names}" if names else ""), 160)


def _owner(report: Report, frame: Frame) -> str:
    if frame.kind == "python":
        return file_label(report, frame.file or "").split("/")[0]
    return "the interpreter" if in_interpreter(frame) else file_name(frame.library or "").split(".so")[0]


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
    """The innermost native frames that say something. The very first is where it happened."""
    chosen: list[int] = []
    below_python = False
    for index, frame in frames.items():
        below_python |= frame.kind == "python"
        if frame.kind == "python" or is_plumbing(frame):
            continue
        # The interpreter's own frames matter only when the fault is inside it.
        if in_interpreter(frame) and (below_python or len(chosen) >= 3):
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
    """Case and spacing do not count in a search, and nor does the mark at which a text was cut."""
    return " ".join(" ".join(filter(None, texts)).casefold().split()).strip("… ")


def _identity(frame: Frame) -> object:
    return frame.function, frame.file, frame.line, frame.library, frame.offset, frame.repeats


def _without_repeats(frames: Sequence[Frame]) -> list[Frame | Gap]:
    """Each cycle of a recursion once, followed by how often it came again."""
    numbers: dict[object, int] = {}
    keys = [numbers.setdefault(_identity(frame), len(numbers)) for frame in frames]
    items: list[Frame | Gap] = []
    start = 0
    while start < len(frames):
        period, repeats = _cycle_at(keys, start)
        for frame in frames[start : start + period]:
            items += [frame, _repeat(frame.period, frame.repeats)] if frame.repeats else [frame]
        if repeats:
            items.append(_repeat(period, repeats))
        start += period * (repeats + 1)
    return items


def _cycle_at(keys: list[int], start: int) -> tuple[int, int]:
    """The period and further repeats of a cycle that begins here and comes at least three times."""
    window = keys[start + 1 : start + 1 + LONGEST_CYCLE]
    if keys[start] in window:
        for period in (distance for distance, key in enumerate(window, 1) if key == keys[start]):
            cycle, end = keys[start : start + period], start + period
            while keys[end : end + period] == cycle:
                end += period
            if end - start >= 3 * period:
                return period, (end - start) // period - 1
    return 1, 0


def _repeat(period: int, repeats: int) -> Gap:
    subject = "the frame above repeats" if period == 1 else f"the {period} frames above repeat"
    return Gap(f"{subject} {count(repeats, 'more time')}")


def _ends(items: Sequence[Frame | Gap]) -> list[Frame | Gap]:
    """Both ends of a deep stack, and the user's innermost frame wherever it is."""
    if len(items) <= 2 * END_FRAMES + 1:
        return list(items)
    inner, middle, outer = items[:END_FRAMES], items[END_FRAMES:-END_FRAMES], items[-END_FRAMES:]
    mine = next((at for at, item in enumerate(middle) if isinstance(item, Frame) and item.user), None)
    if mine is None:
        return [*inner, *_left_out(len(middle)), *outer]
    return [*inner, *_left_out(mine), middle[mine], *_left_out(len(middle) - mine - 1), *outer]


def _left_out(number: int) -> list[Gap]:
    return [Gap(f"{count(number, 'frame')} left out")] if number else []
