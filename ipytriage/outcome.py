"""The one place that decides how a cell ended, what becomes of its changes, and whether it is run again.

Each back end only gathers the facts.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .report import Attempt, Notice, Phase, Report, State

_STOPS = ("KeyboardInterrupt", "CancelledError")


@dataclass(frozen=True)
class OutcomeFacts:
    completed: bool  # The cell's code came to its end or raised, in a process that was still alive.
    phase: Phase = "running"
    interrupted: bool = False  # The user pressed Stop.
    unanswered: bool = False  # The cell was killed for not answering that.
    fatal: bool = False  # The cell's error left CUDA unusable.
    retries_left: bool = False
    discard: bool = False
    checkpointed: bool = False


def decide(report: Report, facts: OutcomeFacts) -> tuple[Report, bool]:
    """Takes what was seen of the processes. Returns the report with its outcome, and whether the cell died."""
    if not facts.completed and facts.unanswered:
        report = replace(report, outcome="interrupted", signal=None, phase=facts.phase)
    elif not facts.completed:
        report = replace(report, phase=facts.phase)
    elif facts.fatal:
        report = replace(report, outcome="crashed", phase="running")
    elif facts.interrupted and report.exception and report.exception.type.endswith(_STOPS):
        report = replace(report, outcome="interrupted")
    # With retries left, a worker's death counts as the cell's, so that the retry starts clean.
    died = not facts.completed or facts.fatal or bool(report.signal and facts.retries_left)
    state: State = "rolled-back" if died or facts.discard else "committed"
    return replace(report, state="checkpoint" if died and facts.checkpointed else state), died


@dataclass
class Retries:
    """`--retry`."""

    allowed: int
    inherits_damage: bool = False  # A standby does, and a new interpreter does not.
    attempts: list[Attempt] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    @property
    def are_left(self) -> bool:
        return len(self.attempts) < self.allowed

    def follow(self, death: Report, checkpoints: int, interrupted: bool) -> bool:
        """Whether another attempt follows this death. If so, it is counted."""
        if interrupted or not self.are_left:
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
        return True

    @property
    def status(self) -> str:
        last = self.attempts[-1]
        return f"Attempt {len(self.attempts)} ended ({last.signal or last.outcome}). Retrying."

    def sum_up(self, last: Report) -> Report:
        if last.state == "rolled-back" and any(attempt.checkpoints for attempt in self.attempts):
            last = replace(last, state="checkpoint")
        notices = dict.fromkeys((*last.notices, *self.notices))
        return replace(last, attempts=tuple(self.attempts), notices=tuple(notices))
