"""Reads a kernel process's record, which is a private folder that is named after the kernel and the process."""

import contextlib
import json
import linecache
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..common.logs import suppress
from ..diagnosis import diagnose
from ..monitor import Timeline, report_from_dump
from ..monitor.stacks.cell_lines import as_comments, counted_in_body, header_of
from ..report import Memory, Report, Sample, Thread, from_json

DUMP, CELL, SOURCES, SAMPLES, EXIT = "dump", "cell", "sources", "samples", "exit"
# These files are empty. They say that the kernel loads ipytriage as it starts, and that the report has been shown.
AUTOLOADS, SHOWN = "autoloads", "shown"
SLOTS = 120  # The size of the memory timeline.
_KEPT_FOR = 7 * 86400


@dataclass
class RecordedCell:
    """The cell that is running. The file CELL holds these fields as JSON."""

    source: str
    id: str | None = None  # The front end's id for the cell.
    limit: int | None = None  # The most memory that the kernel could use.
    file: str | None = None  # The name under which IPython compiled the cell.


@dataclass(frozen=True)
class Record:
    path: Path

    @classmethod
    def of(cls, folder: Path, kernel: str, pid: int) -> "Record":
        return cls(folder / f"{kernel}.{pid}")

    @property
    def pid(self) -> int:
        return int(self.path.suffix[1:])

    def text(self, name: str) -> str:
        try:
            return (self.path / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def mark(self, name: str) -> None:
        (self.path / name).touch(0o600)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def lines(self, name: str) -> Iterator[Any]:
        for line in self.text(name).splitlines():
            with suppress(ValueError):  # The kernel may have died in the middle of a line.
                yield json.loads(line)

    @property
    def cell(self) -> RecordedCell | None:
        """The cell that was running at the death, if any was."""
        return next((from_json(RecordedCell, line, CELL) for line in self.lines(CELL)), None)

    @property
    def shows_death(self) -> bool:
        """Whether the server saw the kernel die, or faulthandler did."""
        return bool(self.text(EXIT) or self.text(DUMP))

    def is_dead(self) -> bool:
        if self.text(EXIT) or os.name != "posix":
            return self.pid != os.getpid()
        try:
            os.kill(self.pid, 0)
        except OSError:
            return True
        return False

    def report(self) -> Report | None:
        """Return the diagnosed report, or None if the kernel merely ended between two cells."""
        cell, dump = self.cell, self.text(DUMP)
        status: dict[str, Any] = next(self.lines(EXIT), {})
        if not cell and not dump:
            return None
        timeline = Timeline(SLOTS)
        for sample in self.lines(SAMPLES) if cell else ():
            timeline.add(Sample(**sample))
        memory = Memory(timeline.samples(), cell.limit if cell else None, oom_killed=status.get("oom_killed"))
        sources = dict(self.lines(SOURCES))
        with _sources_known(sources):
            report = report_from_dump(self.pid, status.get("returncode"), dump, memory)
        threads = tuple(filter(None, map(_without_kernel_frames, report.threads)))
        report = replace(report, origin="black-box", threads=threads)
        if cell:
            header = header_of(cell.source)
            body, offset = cell.source[len(header) :], header.count("\n")
            report = replace(report, cell=body, cell_offset=offset, cell_file=cell.file)
            if sources.get(report.cell_file, "").startswith(as_comments(header)):  # The cell was isolated.
                report = counted_in_body(report, header)
        return diagnose(report)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def folder_and_name(connection_file: str) -> tuple[Path, str]:
    """A kernel keeps its connection file across restarts, and the server knows it too."""
    path = Path(connection_file).absolute()
    return path.parent / "ipytriage", path.stem


def dead_records(folder: Path, kernel: str) -> list[Record]:
    """Return this kernel's records of dead processes, oldest first. Remove other kernels' old or empty ones."""
    found = []
    with suppress(OSError):
        for path in sorted(folder.iterdir(), key=os.path.getmtime):
            record = Record(path)
            if not re.fullmatch(r"\.\d+", path.suffix) or path.is_symlink() or not record.is_dead():
                continue
            if path.stem == kernel:
                found.append(record)
            elif time.time() - path.stat().st_mtime > _KEPT_FOR or not (record.cell or record.text(DUMP)):
                record.remove()
    return found


@contextlib.contextmanager
def _sources_known(sources: dict[str, str]) -> Iterator[None]:
    """Let `linecache` find the dead kernel's cells for a while."""
    added = sources.keys() - linecache.cache.keys()
    linecache.cache.update({name: (0, None, sources[name].splitlines(keepends=True), name) for name in added})
    try:
        yield
    finally:
        for name in added:
            linecache.cache.pop(name, None)


def _without_kernel_frames(thread: Thread) -> Thread | None:
    """The kernel's own threads, and its frames around the cell, say nothing of the crash."""
    last = max((index for index, frame in enumerate(thread.frames) if frame.user), default=None)
    if last is None:
        return thread if thread.culprit else None
    return replace(thread, frames=thread.frames[: last + 1])
