"""Keeps the record up to date from inside the kernel, at the cost of a few small writes for each cell."""

import atexit
import contextlib
import faulthandler
import hashlib
import json
import linecache
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..common.logs import log, suppress
from ..compat.applications import application_of
from ..compat.cpython import start_hidden_thread
from ..monitor import Ceiling, Timeline, is_user_file, process_table
from ..report import Latest, Report, Sample
from . import record
from .record import Record, RecordedCell, dead_records

_INTERVAL = 0.25
_MOST_SAMPLES = 10_000
_MOST_SOURCE = 16 * 2**20


class _BlackBox:
    current: "_BlackBox | None" = None
    kept_in_forks = False
    autoloads = False  # Whether ipytriage was loaded as the kernel started, as it will be after a restart.

    def __init__(self, shell: Any, own: Record) -> None:
        self._shell, self._record, self._limit = shell, own, Ceiling.find().limit
        own.remove()
        own.path.mkdir(0o700)
        if _BlackBox.autoloads:
            own.mark(record.AUTOLOADS)
        names = (record.DUMP, record.CELL, record.SOURCES, record.SAMPLES)
        self._files = {
            name: os.open(own.path / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600) for name in names
        }
        self._lock, self._closed = threading.Lock(), threading.Event()
        # An Event will not do, because a KeyboardInterrupt in the middle of `Event.set` leaves its lock held.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._cells: list[RecordedCell] = []  # A magic may run a cell within a cell.
        self._began, self._logged = 0.0, dict[str, int]()
        for name, entry in linecache.cache.copy().items():
            if len(entry) == 4 and entry[1] is None and is_user_file(name):  # A cell has no time of change.
                self._log_source(name)
        self._was_enabled = faulthandler.is_enabled()
        faulthandler.enable(self._files[record.DUMP], all_threads=True)
        self._cache = shell.compile.cache
        shell.compile.cache = self._cache_and_log
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)
        self._sampler = start_hidden_thread("ipytriage black box", self._sample)

    @property
    def descriptors(self) -> list[int]:
        return list(self._files.values())

    def take_over(self) -> str:
        dump = self._record.text(record.DUMP)
        self._write(record.DUMP)
        self._write(record.CELL, *map(asdict, self._cells[:1]))
        if not self._sampler.is_alive():
            self._lock, self._wakeups = threading.Lock(), queue.SimpleQueue()
            self._sampler = start_hidden_thread("ipytriage black box", self._sample)
        return dump

    def detach(self) -> None:
        if vars(self._shell.compile).get("cache") == self._cache_and_log:
            self._shell.compile.cache = self._cache
        self._shell.events.unregister("pre_run_cell", self._begin)
        self._shell.events.unregister("post_run_cell", self._end)
        faulthandler.enable(2, all_threads=True) if self._was_enabled else faulthandler.disable()
        while self._files:
            os.close(self._files.popitem()[1])

    def close(self) -> None:
        self._closed.set()
        self._wakeups.put(None)
        self._sampler.join()
        self.detach()
        self._record.remove()

    def _begin(self, info: Any) -> None:
        self._cells.append(RecordedCell(info.raw_cell, getattr(info, "cell_id", None), self._limit))
        if len(self._cells) == 1:
            with self._lock:
                self._began = time.monotonic()
                self._write(record.SAMPLES)
            self._wakeups.put(None)

    def _end(self, _: Any) -> None:
        del self._cells[-1:]
        if not self._cells:
            self._write(record.CELL)

    def _cache_and_log(self, *arguments: Any, **named: Any) -> str:
        name: str = self._cache(*arguments, **named)
        self._log_source(name)
        if self._cells and self._cells[0].file is None:
            self._cells[0].file = name
            self._write(record.CELL, asdict(self._cells[0]))
        return name

    def _log_source(self, name: str) -> None:
        # A name can get new text, since an isolated cell's body replaces the call of its magic.
        text = "".join(linecache.getlines(name))
        if self._logged.get(name) == hash(text) or not self._files:
            return
        if os.fstat(self._files[record.SOURCES]).st_size > _MOST_SOURCE:
            self._logged.clear()
            self._write(record.SOURCES)
        self._logged[name] = hash(text)
        self._write(record.SOURCES, [name, text], replace=False)

    def _write(self, name: str, *values: Any, replace: bool = True) -> None:
        with suppress(OSError, KeyError):  # A full disk must not fail the user's cell.
            if replace and os.fstat(self._files[name]).st_size:
                os.ftruncate(self._files[name], 0)
            if values:
                os.write(self._files[name], "".join(f"{json.dumps(value)}\n" for value in values).encode())

    def _wait_for_sample(self, interval: float) -> bool:
        """Sleep until a cell runs, and then for the interval. Return False once the recorder is closed."""
        while not self._cells and not self._closed.is_set():
            self._wakeups.get()
        return not self._closed.wait(interval)

    def _sample(self) -> None:
        table, began, timeline, count = process_table(), None, Timeline(record.SLOTS), 0
        while self._wait_for_sample(_INTERVAL if table.quick else 2):
            resident = table.resident(os.getpid())
            with self._lock:
                if began != self._began:
                    began, timeline = self._began, Timeline(record.SLOTS)
                if resident and self._cells:
                    now = Sample(round(time.monotonic() - began, 3), resident.size, **_user_line())
                    timeline.add(now)
                    # Writing the whole timeline each time would look like progress to `--hang`.
                    count += 1
                    thin = count % _MOST_SAMPLES == 0
                    fields, samples = ("t", "host", "file", "line"), timeline.samples() if thin else [now]
                    rows = ({name: getattr(sample, name) for name in fields} for sample in samples)
                    self._write(record.SAMPLES, *rows, replace=thin)


def _user_line() -> dict[str, Any]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return {"file": frame.f_code.co_filename, "line": frame.f_lineno} if frame else {}


def _place(shell: Any) -> tuple[Path, str]:
    """Return the folder of the records, and a name that this kernel keeps across restarts."""
    connection = getattr(getattr(getattr(shell, "kernel", None), "parent", None), "abs_connection_file", None)
    if not connection:  # In a terminal, the next IPython in the same session counts as the restarted kernel.
        session = os.getsid(0) if hasattr(os, "getsid") else os.getppid()
        return Path(shell.profile_dir.security_dir, "ipytriage"), f"terminal-{session}"
    folder, name = record.folder_and_name(connection)
    # VS Code makes a new connection file at each start, so there the notebook's path gives the name.
    if notebook := shell.user_ns.get("__vsc_ipynb_file__"):
        name = "notebook-" + hashlib.sha256(str(notebook).encode(errors="replace")).hexdigest()[:16]
    return folder, name


def install(shell: Any, pid: int) -> Report | None:
    """Start recording, and return the report of this kernel's last death if nobody has seen it.

    A report that the user has seen only becomes the last report, for `%triage`. `pid` is the process that Jupyter
    started, which is the proxy if there is one.
    """
    uninstall()
    _BlackBox.autoloads |= _loads_at_start(shell)
    try:
        folder, name = _place(shell)
        folder.mkdir(0o700, exist_ok=True)
        facts = folder.lstat()
        if hasattr(os, "getuid") and (facts.st_uid != os.getuid() or facts.st_mode & 0o077):
            log("no black box, because other users could read or replace the records in %s", folder)
            return None
        dead = dead_records(folder, name)
        reports = [(found.report(), found.has(record.SHOWN)) for found in dead]
        for found in dead:
            found.remove()
        _BlackBox.current = _BlackBox(shell, Record.of(folder, name, pid))
    except OSError as error:  # The rest of ipytriage works without a black box.
        log("no black box: %s", error)
        return None
    for report, is_shown in reports:
        Latest.report = report if report and is_shown else Latest.report
    return next((report for report, is_shown in reversed(reports) if report and not is_shown), None)


def _loads_at_start(shell: Any) -> bool:
    """Whether the configuration names ipytriage, or start-up code is loading it before any request has come."""
    app = application_of(shell)
    if app and "ipytriage" in (*app.extensions, *app.extra_extensions):
        return True
    return shell.execution_count == 1 and not getattr(shell, "parent_header", None)


def uninstall() -> None:
    recorder, _BlackBox.current = _BlackBox.current, None
    if recorder:
        recorder.close()


def descriptors() -> list[int]:
    return _BlackBox.current.descriptors if _BlackBox.current else []


def take_over() -> str:
    """Go on recording in a standby that has become the child kernel. Return faulthandler's dump of the death."""
    return _BlackBox.current.take_over() if _BlackBox.current else ""


@contextlib.contextmanager
def kept_in_forks() -> Iterator[None]:
    """A fork that is made in this block goes on recording, because it will become the kernel."""
    _BlackBox.kept_in_forks = True
    try:
        yield
    finally:
        _BlackBox.kept_in_forks = False


def disown() -> None:
    """Stop recording in a copy of the kernel, whose death must not be taken for the kernel's."""
    if _BlackBox.kept_in_forks:
        return
    recorder, _BlackBox.current = _BlackBox.current, None
    if recorder:
        recorder.detach()


atexit.register(uninstall)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=disown)
