"""Reads the process table from the `ps` program, on macOS and other systems without /proc."""

from __future__ import annotations

import subprocess
import time
from dataclasses import dataclass

from .base import ProcessEntry, ProcessTable, Resident

_COLUMNS = ("pid", "ppid", "pgid", "rss", "time", "state", "lstart", "args")
_FRESH_FOR = 0.2


@dataclass(frozen=True)
class _Row:
    entry: ProcessEntry
    resident: int
    command: str


class PsTable(ProcessTable):
    def __init__(self) -> None:
        self._rows: dict[int, _Row] = {}
        self._read_at = -_FRESH_FOR

    def pids(self) -> set[int]:
        self._rows, self._read_at = _run_ps(), time.monotonic()
        return set(self._rows)

    def entry(self, pid: int) -> ProcessEntry | None:
        row = self._row(pid)
        return row.entry if row else None

    def resident(self, pid: int) -> Resident | None:
        row = self._row(pid)
        return Resident(row.resident) if row and not row.entry.zombie else None

    def command(self, pid: int) -> str:
        row = self._row(pid)
        return row.command if row else ""

    def _row(self, pid: int) -> _Row | None:
        if time.monotonic() - self._read_at > _FRESH_FOR:
            self.pids()
        return self._rows.get(pid)


def _run_ps() -> dict[int, _Row]:
    command = ["ps", "-A", *(f"-o{column}=" for column in _COLUMNS)]
    environment = {"LC_ALL": "C", "PATH": "/bin:/usr/bin"}
    try:
        listing = subprocess.run(command, capture_output=True, env=environment, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = {}
    for line in listing.decode(errors="replace").splitlines():
        fields = line.split(None, 11)  # The start time is five words.
        if len(fields) == 12 and fields[0].isdigit():
            pid, parent, group, kib = map(int, fields[:4])
            entry = ProcessEntry(
                parent, group, " ".join(fields[6:11]), _seconds(fields[4]), fields[5][0] == "Z"
            )
            rows[pid] = _Row(entry, kib * 1024, fields[11])
    return rows


def _seconds(clock: str) -> float:
    """Parse a time in the form [[days-]hours:]minutes:seconds."""
    parts = reversed(clock.replace("-", ":").split(":"))
    return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
