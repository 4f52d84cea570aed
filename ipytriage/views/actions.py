"""What a report's buttons and commands can ask of the kernel."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..report import Notice, Report, Workaround

Progress = Callable[
    [int, int, str], None
]  # It takes the runs done, the runs in all, and what is running now.


def run_of(report: Report) -> tuple[str | None, float | None]:
    """What tells one run of a cell from another. It stays the same when a re-run adds to the report."""
    return report.cell, report.duration


def is_same_run(one: Report | None, other: Report) -> bool:
    return one is other or (one is not None and one.cell is not None and run_of(one) == run_of(other))


class Verify(Protocol):
    def __call__(self, progress: Progress, workaround_id: str | None = None, /) -> Report: ...


@dataclass(frozen=True)
class Actions:
    """What the buttons call. Before one that re-runs the cell, the user confirms the text that `warning` gives."""

    verify: Verify
    minimize: Callable[[Progress], Report]
    warning: Callable[[str], str]  # It takes "verify", "minimize" or "locate".
    locate: Callable[[Progress], Report] | None = None
    keep: Callable[[Sequence[str]], Sequence[Notice]] | None = None


def workaround_id(workaround: Workaround) -> str:
    """A hash of the workaround's code. A card's number would mean other code after Verify or the next report."""
    return hashlib.sha256((workaround.cell or "").encode(errors="replace")).hexdigest()[:6]


def apply_command(number: int, workaround: Workaround) -> str:
    return f"%triage apply {number} --id {workaround_id(workaround)}"
