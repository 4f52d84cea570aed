"""Which of a log's Python exceptions is the one to report."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..report import ExceptionInfo
from .findings import ParsedException

LAUNCHER_ERROR = re.compile(r"ChildFailedError|SignalException|DeadKernelError")

# What a process raises because another one failed first.
_ECHO = re.compile(
    r"Connection (?:reset|closed|refused)|Broken ?[Pp]ipe|EOFError|KeyboardInterrupt|SystemExit|Empty:"
    r"|remote process exited|communicator was aborted|CalledProcessError|ProcessRaisedException"
    r"|killed by signal: Terminated"
)
_LOST = re.compile(r"\bdied\b|Died|Dead|\b[Kk]illed|SIGKILL|unexpectedly|abruptly")
_GRAVE = re.compile(r"cuda|cudnn|cublas|nccl|memory|DataLoader worker|symbol|\.so\b|DLL|open files", re.I)
_MAX_CAUSES = 10


def first_cause(exceptions: Sequence[ParsedException]) -> ParsedException | None:
    """The end of a chain: the earliest of those that tell most."""
    causes = {raised.cause for raised in exceptions}
    return min((raised for raised in exceptions if raised not in causes), key=_order, default=None)


def _order(raised: ParsedException) -> tuple[int, ...]:
    text = f"{raised.type}: {raised.message}"
    return (
        bool(LAUNCHER_ERROR.search(raised.type)),
        raised.ignored,
        bool(_ECHO.search(text)),
        not _GRAVE.search(text),
        raised.stack is None,
        raised.line.number,
    )


def is_own_failure(raised: ParsedException) -> bool:
    """Whether it ended its process for a reason of its own, and not because another had gone."""
    text = f"{raised.type}: {raised.message}"
    return not (
        raised.ignored or LAUNCHER_ERROR.search(raised.type) or _ECHO.search(text) or _LOST.search(text)
    )


def describe(raised: ParsedException) -> ExceptionInfo:
    causes: list[str] = []
    cause = raised.cause
    while cause and len(causes) < _MAX_CAUSES:
        causes.append(f"{cause.type}: {cause.message}".removesuffix(": "))
        cause = cause.cause
    return ExceptionInfo(raised.type, raised.message, tuple(causes))
