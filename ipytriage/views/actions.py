"""What the report's buttons can ask of the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..report import Notice, Report

Progress = Callable[[int, int, str], None]  # Runs done, runs in all, and what is running now.


def run_of(report: Report) -> tuple[str | None, float | None]:
    """What tells one run of a cell from another. It stays the same when a re-run adds to the report."""
    return report.cell, report.duration


def is_same_run(one: Report | None, other: Report) -> bool:
    return one is other or (one is not None and one.cell is not None and run_of(one) == run_of(other))


class Verify(Protocol):
    def __call__(self, progress: Progress, workaround_id: str | None = None, /) -> Report: ...


@dataclass(frozen=True)
class Actions:
    """`verify`, `minimize` and `locate` re-run the cell, so the user first confirms the text that `warning` gives."""

    verify: Verify
    minimize: Callable[[Progress], Report]
    warning: Callable[[str], str]  # It takes "verify", "minimize" or "locate".
    locate: Callable[[Progress], Report] | None = None
    keep: Callable[[Sequence[str]], Sequence[Notice]] | None = None
