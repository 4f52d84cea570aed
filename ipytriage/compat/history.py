"""Lets the proxy write IPython's history file, so that no standby is taken in the middle of a transaction."""

from __future__ import annotations

import functools
import os
import queue
import sqlite3
from collections.abc import Callable
from typing import Any

from ..common.logs import suppress
from ..common.protocol import HistoryRows
from .checks import UnsupportedVersionError, require
from .cpython import start_hidden_thread
from .ipython_shell import current_shell

_CACHE = (
    "db_input_cache",
    "db_output_cache",
    "db_input_cache_lock",
    "db_output_cache_lock",
    "writeout_cache",
)


class HistoryFile:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.path = os.path.realpath(manager.hist_file) if manager else ""
        self._is_used = getattr(manager, "using_thread", getattr(manager, "save_thread", None) is not None)
        self._thread = getattr(manager, "save_thread", None)
        self._rows: queue.SimpleQueue[tuple[HistoryRows, Callable[[], object]]] | None = None
        if self._is_used:
            require("IPython", manager, *_CACHE, "connection_options")

    def stop_saving(self) -> None:
        if self._is_used and self._manager.save_thread:
            self._manager.save_thread.stop()

    def resume_saving(self) -> None:
        """Undo `stop_saving`, after a handover that has failed."""
        if self._is_used:
            from IPython.core.history import HistorySavingThread

            self._manager.save_thread = HistorySavingThread(self._manager)
            self._manager.save_thread.start()

    def send_to(self, tell: Callable[[HistoryRows], object], ask: Callable[[HistoryRows], object]) -> None:
        """Make the child kernel send its rows to the proxy. IPython calls `writeout_cache` before any read."""
        if not self._is_used:
            return
        manager = self._manager
        self._is_used = manager.using_thread = False
        # IPython forgets its thread at a fork, and would start another. This one has stopped.
        manager.save_thread = self._thread

        def take() -> HistoryRows:
            with manager.db_input_cache_lock, manager.db_output_cache_lock:
                rows = HistoryRows(manager.session_number, manager.db_input_cache, manager.db_output_cache)
                manager.db_input_cache, manager.db_output_cache = [], []
            return rows

        def store(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
            original(*arguments, **named)
            if (rows := take()).inputs or rows.outputs:
                tell(rows)

        manager.writeout_cache = lambda conn=None: ask(take())
        for name in ("store_inputs", "store_output"):
            setattr(manager, name, functools.partial(store, getattr(manager, name)))

    def write(self, rows: HistoryRows, then: Callable[[], object]) -> None:
        """In the proxy, write the rows in the background, and then call `then`."""
        if self._rows is None:
            self._rows = queue.SimpleQueue()
            start_hidden_thread("ipytriage history", self._write_all)
        self._rows.put((rows, then))

    def _write_all(self) -> None:
        assert self._rows
        connection = None
        while True:
            rows, then = self._rows.get()
            # As in IPython itself, a history file that cannot be written does not stop the notebook.
            with suppress(sqlite3.Error):
                connection = connection or sqlite3.connect(self.path, **self._manager.connection_options)
                with connection:
                    for table, found in (("history", rows.inputs), ("output_history", rows.outputs)):
                        for row in found:
                            marks = ", ?" * len(row)
                            connection.execute(
                                f"INSERT OR IGNORE INTO {table} VALUES (?{marks})", (rows.session, *row)
                            )
            then()


def self_test() -> None:
    manager = current_shell().history_manager
    require("IPython", manager, *_CACHE, "connection_options", "save_thread")
    manager.writeout_cache()
    for table, columns in (("history", 4), ("output_history", 3)):
        if len(manager.db.execute(f"PRAGMA table_info({table})").fetchall()) != columns:
            raise UnsupportedVersionError.of(
                "IPython", f"the table `{table}` of its history has other columns"
            )
