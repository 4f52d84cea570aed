"""The runner's rules: how an attempt at a cell ended, what becomes of its changes, and whether a retry follows.

Each back end only gathers an OutcomeFacts.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..common.logs import log
from ..report import Attempt, Notice, Phase, Report

_STOPS = ("KeyboardInterrupt", "CancelledError")


@dataclass(frozen=True)
class OutcomeFacts:
    completed: bool  # The cell's code came to its end or raised, in a process that was still alive.
    phase: Phase = "running"
    interrupted: bool = False  # The user pressed Stop.
    unanswered: bool = False  # The cell was killed because it did not answer Stop.
    fatal: bool = False  # The cell's error left CUDA unusable.
    has_changes: bool = True  # The kernel has the cell's changes. Under `--discard`, for example, it has not.
    checkpointed: bool = False


def decide(report: Report, facts: OutcomeFacts, may_retry: bool = False) -> tuple[Report, bool]:
    """Give the monitor's report its outcome and its state. Return it, and whether the cell died."""
    if not facts.completed and facts.unanswered:
        report = replace(report, outcome="interrupted", signal=None, phase=facts.phase)
    elif not facts.completed:
        report = replace(report, phase=facts.phase)
    elif facts.fatal:
        report = replace(report, outcome="crashed", phase="running")
    elif facts.interrupted and report.exception and report.exception.type.endswith(_STOPS):
        report = replace(report, outcome="interrupted")
    # If a retry may follow, a worker's death counts as the cell's, so that the retry starts clean.
    died = not facts.completed or facts.fatal or bool(report.signal and may_retry and not facts.interrupted)
    report = (
        _rolled_back(report, facts) if died or not facts.has_changes else replace(report, state="committed")
    )
    log("outcome: %s (signal %s), died: %s, state: %s", report.outcome, report.signal, died, report.state)
    return report, died


def _rolled_back(report: Report, facts: OutcomeFacts) -> Report:
    return replace(report, state="checkpoint" if facts.checkpointed else "rolled-back")


@dataclass
class Decider:
    """Applies the rules to the attempts at one isolated cell. The runner makes one for each such cell."""

    retries: int  # This is the number that `--retry` allows.
    inherits_damage: bool = False  # A standby inherits a damaged heap, and a new interpreter does not.
    attempts: list[Attempt] = field(default_factory=list)  # The attempts that were retried.
    notices: list[Notice] = field(default_factory=list)

    @property
    def may_retry(self) -> bool:
        return len(self.attempts) < self.retries

    def decide(self, report: Report, facts: OutcomeFacts) -> tuple[Report, bool]:
        return decide(report, facts, self.may_retry)

    def after_takeover(self, report: Report, facts: OutcomeFacts, decided: Report | None) -> Report:
        """Return the report of a death. `decided` is the one that the child kernel left, if it ended itself."""
        return _rolled_back(decided, facts) if decided else self.decide(report, facts)[0]

    def retry_follows(self, death: Report, checkpoints: int, interrupted: bool) -> bool:
        """Decide whether another attempt follows this death. If one does, the death is counted."""
        if interrupted or not self.may_retry:
            return False
        frame = death.user_frame
        attempt = Attempt(death.outcome, death.signal, frame.source if frame else None, checkpoints)
        if self.attempts and not checkpoints and attempt == replace(self.attempts[-1], checkpoints=0):
            text = "The same death came twice with no progress between, so the other retries were skipped."
            if self.inherits_damage and any(earlier.checkpoints for earlier in self.attempts):
                text += " If the damage built up before the checkpoint, `--backend fresh` retries without it."
            self.notices.append(Notice("retry-stopped", (), text))
            return False
        self.attempts.append(attempt)
        self.notices += [notice for notice in death.notices if notice.code == "resumed-inexactly"]
        log("retry %d of %d follows, after %d checkpoints", len(self.attempts), self.retries, checkpoints)
        return True

    @property
    def status(self) -> str:
        last = self.attempts[-1]
        return f"Attempt {len(self.attempts)} ended ({last.signal or last.outcome}). Retrying."

    def sum_up(self, last: Report, stayed_in_place: bool = False) -> Report:
        """Return the cell's report, given that of its last attempt.

        `stayed_in_place` says that the cell ended in this process and that no standby has taken over from it.
        """
        if stayed_in_place:
            last = replace(last, state="committed")
        elif last.state == "rolled-back" and any(attempt.checkpoints for attempt in self.attempts):
            last = replace(last, state="checkpoint")
        notices = dict.fromkeys((*last.notices, *self.notices))
        return replace(last, attempts=tuple(self.attempts), notices=tuple(notices))
