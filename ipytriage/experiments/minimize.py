"""`%triage minimize` shrinks a cell to the least that still dies in the same way.

A cell without some of its statements is another program, which nobody has read. So it is kept from doing what
the whole cell did not: `probes.reach` ends it before any line or file that the whole cell did not reach, and
either `scratch` confines its writes, or `inert` proves that what was removed made no difference.
"""

import math
import os
import shlex
import tempfile
from dataclasses import dataclass, replace

from ..common.logs import log, suppress
from ..report import Notice, Report
from . import landlock
from .inert import Proof
from .probes.reach import CELL, Place, ReachProbe
from .rerunner import ExperimentError, OutOfTimeError, Progress, Rerunner, describe, ending, rerun_timeout
from .scratch import Scratch
from .statements import Outline, Statement
from .unreached import beyond_the_failure

_STEADY_RUNS, _MOST_RUNS = 3, 12
_MISS = (
    0.05  # The accepted chance that a needless statement stays because an intermittent crash did not come.
)
_NOTICES = {
    "minimize-unfinished": "The search was cut short, so a smaller cell may exist.",
    "minimize-in-place": "The cell needs its own directories, so it was re-run there.",
    "minimize-careful": "Its runs could write to your files, so Minimize removed only what provably has no "
    "effect on the rest. A smaller cell may exist.",
    "minimize-needs-writes": "The cell does not fail without writing outside a scratch folder ({}), so only what "
    "it never reached is left out. `%triage minimize --allow-writes` lets it write.",
}


def _signature(report: Report) -> tuple[object, ...]:
    """Two runs died in the same way if they share the ending, the user's line and the innermost native frames."""
    frames = report.culprit.frames if report.culprit and report.signal not in (None, "SIGKILL") else ()
    line = report.user_frame.source if report.user_frame and report.outcome != "killed" else None
    native = [frame.function or frame.library for frame in frames[:3] if frame.kind == "native"]
    return ending(report), line, native


def minimize(report: Report, rerunner: Rerunner, progress: Progress, allow_writes: bool = False) -> Report:
    """Return the report with its `minimal_cell`. If the search is cut short, that is the smallest found so far."""
    dying = {frame.function or "" for frame in report.culprit.frames if frame.user} if report.culprit else ()
    try:
        outline = Outline(report.cell or "", dying)
    except SyntaxError as error:
        raise ExperimentError(
            f"The cell cannot be split into statements: {error.msg}. Simplify it by hand."
        ) from None
    codes, confined = [], landlock.is_available() and not allow_writes
    log("minimizing %d statements, with writes confined: %s", len(outline.statements), confined)
    with tempfile.TemporaryDirectory(prefix="ipytriage-", ignore_cleanup_errors=True) as folder:
        scratch = Scratch(os.path.join(os.path.realpath(folder), "run"), _working_directory(), confined)
        search = _Minimizer(report, rerunner, progress, outline, scratch)
        try:
            if search.calibrate():
                if search.scratch != scratch:
                    codes.append("minimize-in-place")
                if not confined:
                    codes.append("minimize-careful")
                search.shrink()
            else:
                codes.append("minimize-needs-writes")
        except (OutOfTimeError, KeyboardInterrupt) as stop:
            if not search.tries:
                if isinstance(stop, KeyboardInterrupt):
                    raise ExperimentError("It was stopped before the cell had failed again.") from None
                raise ExperimentError(
                    "The cell was not reproduced in time. Give more with --budget."
                ) from None
            codes.append("minimize-unfinished")
    notices = [notice for notice in report.notices if notice.code not in _NOTICES]
    notices += [Notice(code, (), _NOTICES[code].format(search.refusal)) for code in codes]
    magic = shlex.join(["%%isolate", *report.options])
    return replace(
        report,
        minimal_cell=f"{magic}\n{outline.header}{outline.text(search.dropped)}",
        minimal_needs=tuple(sorted(outline.needs(search.dropped))),
        notices=tuple(notices),
    )


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


@dataclass(frozen=True)
class _ProbedRun:
    report: Report
    reached: frozenset[Place]
    went_further: bool  # The probe ended the run before a line or a file that the failed run did not reach.
    refused_at: int | None  # A refused write ended the run at this line of the cell, or elsewhere if it is 0.

    @property
    def ended_itself(self) -> bool:
        return not self.went_further and self.refused_at is None

    @property
    def survived(self) -> bool:
        return self.went_further or self.report.outcome == "finished"


class _Minimizer:
    def __init__(
        self, report: Report, rerunner: Rerunner, progress: Progress, outline: Outline, scratch: Scratch
    ) -> None:
        self.scratch = scratch
        self.dropped: list[Statement] = []
        self.tries = (
            0  # How many runs a smaller cell gets in which to die. It is 0 until the whole cell has died.
        )
        self.refusal: str | None = None  # The error of the last write that was refused.
        self._report, self._rerunner, self._progress, self._outline = report, rerunner, progress, outline
        self._beyond = beyond_the_failure(report, outline)
        self._unreached = [
            found for found in outline.statements if self._beyond.get((CELL, found.node.lineno)) == ()
        ]
        self._reached: frozenset[Place] = frozenset()
        self._signatures = [_signature(report)]
        self._timeout = rerun_timeout(report)
        self._survivors: set[str] = set()

    def calibrate(self) -> bool:
        """Find where the whole cell dies, how often, and what it reaches. Return False if it must write."""
        run = self._count_deaths()
        if not self.tries and self.scratch.original:  # The cell may need its real working directory.
            self.scratch, self.dropped = replace(self.scratch, original=None), []
            run = self._count_deaths()
        if self.tries:
            return True
        if self.refusal:
            self.dropped = self._unreached
            return False
        how = "got past the place where it had failed" if run.went_further else describe(run.report)
        raise ExperimentError(f"The whole cell did not fail in the same way again: it {how}.")

    def _count_deaths(self) -> _ProbedRun:
        """Run the whole cell to set `tries`. Drop each statement whose write is refused, and its dependents."""
        runs = deaths = 0
        while True:
            run = self._run(self.dropped, "the whole cell", allowed=None)
            if run.refused_at is not None and not deaths:
                choices = (
                    self._outline.with_dependents([*self.dropped, found])
                    for found in self._outline.around(run.refused_at)
                )
                dropped = next(filter(self._outline.is_safe, choices), None)
                if not dropped or not self._outline.kept(dropped):
                    return run
                self.dropped = dropped
                continue
            same = run.ended_itself and ending(run.report) == ending(self._report)
            runs, deaths = runs + 1, deaths + same
            if same:
                self._signatures.append(_signature(run.report))
                self._reached |= run.reached
            if same and run.report.stopped_by != "timeout":
                self._timeout = max(self._timeout or 0, 3 * (run.report.duration or 0) + 5)
            if not deaths and (runs == _MOST_RUNS or (not run.survived and self.scratch.original)):
                return run
            if runs == (_STEADY_RUNS if deaths == runs else _MOST_RUNS):
                needed = math.log(_MISS) / math.log(1 - deaths / runs) if deaths < runs else 1
                self.tries = min(math.ceil(needed), _MOST_RUNS)
                return run

    def shrink(self) -> None:
        """Try to drop ever smaller groups of statements, until no single statement can be dropped."""
        proof = None
        if not self.scratch.confined:
            lines = {line for file, line in self._reached if file == CELL}
            proof = Proof(self._outline, lines, self._rerunner.namespace, self._rerunner.names_used)
        if self._is_allowed([*self.dropped, *self._unreached], proof):
            self.dropped = [*self.dropped, *self._unreached]
        size = max(len(self._outline.kept(self.dropped)) // 2, 1)
        while True:
            before, kept = len(self.dropped), self._outline.kept(self.dropped)
            # Start at the end, since a statement can be dropped only after those that use it.
            for end in range(len(kept), 0, -size):
                self._try(kept[max(end - size, 0) : end], proof)
            if size == 1 and proof:  # The proof drops a variable only with every statement that uses it.
                for found in self._outline.kept(self.dropped):
                    self._try(self._outline.with_dependents([*self.dropped, found]), proof)
            if size == 1 and len(self.dropped) == before:
                return
            size = max(size // 2, 1)

    def _is_allowed(self, dropped: list[Statement], proof: Proof | None) -> bool:
        return self._outline.is_safe(dropped) and (proof is None or proof.allows(dropped))

    def _try(self, statements: list[Statement], proof: Proof | None) -> None:
        kept = self._outline.kept(self.dropped)
        dropped = self.dropped + [statement for statement in statements if statement in kept]
        if len(dropped) == len(self.dropped) or not self._is_allowed(dropped, proof):
            return
        text = self._outline.text(dropped)
        if text in self._survivors or not text.strip():
            return
        for _ in range(self.tries):
            run = self._run(dropped, f"{len(kept)} statements left", self._reached)
            if run.ended_itself and _signature(run.report) in self._signatures:
                self.dropped = dropped
                return
            if not run.survived:
                break
        self._survivors.add(text)

    def _run(self, dropped: list[Statement], text: str, allowed: frozenset[Place] | None) -> _ProbedRun:
        self._progress(self._rerunner.runs, 0, text)
        cell = self._rerunner.original(self._report, self._outline.text(dropped))
        cell = cell.with_options(timeout=cell.options.timeout or self._timeout)
        probe = ReachProbe(
            self.scratch, self._outline.origins(dropped), self._beyond, allowed, self._report.exception
        )
        with self.scratch.prepared():
            report, journal = self._rerunner.run(cell, probe=probe), probe.journal
            if problem := journal.get("unsafe"):
                raise ExperimentError(
                    f"Your files could not be protected, so nothing was run: {problem}. "
                    "`%triage minimize --allow-writes` runs without that protection."
                )
            line, refusal = journal.get("refused") or (None, None)
            if refusal and allowed is None:
                self.refusal = refusal.strip().split("\n")[0][:200]
            reached = frozenset((file, line) for file, line in journal.added("reached"))
            return _ProbedRun(report, reached, bool(journal.get("went-further")), line)
