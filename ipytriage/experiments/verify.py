"""Try each workaround against the unchanged cell."""

from dataclasses import replace

from ..isolation import Cell, IsolationError
from ..report import Baseline, Notice, Report, Verified, Workaround
from .bench import Bench, ExperimentError, OutOfTimeError, Progress, describe, ending, patience
from .odds import FEWEST_RUNS, runs_needed

_MOST_CONTROL_RUNS = 30
_ENOUGH_FAILURES = 8
_CONTROL_SHARE = 0.45  # Of the budget.
_RUN_SHARE = 0.5  # Of the time left, for one run, while other workarounds wait.
_RANKS = {"proven": 0, "unclear": 1, "failed": 3}
_UNTRIED_RANK = 2
_MISTAKES = (
    "NameError",
    "SyntaxError",
    "ImportError",
    "ModuleNotFoundError",
    "LeftBehindError",
)  # Of a rewrite.


def verify(report: Report, bench: Bench, progress: Progress, only: str | None = None) -> Report:
    """The report with counts on its workarounds, proven ones first. After Stop, with the counts so far."""
    candidates = [found for found in report.workarounds if found.cell and only in (None, found.id)]
    trial = _Trial(report, bench, progress, candidates)
    try:
        trial.control()
        trial.attempt_all()
    except OutOfTimeError:
        trial.cut_short(f"The {bench.budget:.0f} s ran out before it could tell. Give more with --budget.")
    except KeyboardInterrupt:
        if not trial.baseline.runs:
            raise ExperimentError("It was stopped before the first re-run had ended.") from None
        trial.cut_short("It was stopped before it could tell.")
    if not trial.baseline.runs:
        raise ExperimentError(
            "Not one re-run was completed. Give more time with `%triage verify --budget SECONDS`."
        )

    def ranked(workarounds: tuple[Workaround, ...]) -> tuple[Workaround, ...]:
        counted = (
            replace(found, verified=trial.results.get(found.id, found.verified)) for found in workarounds
        )
        return tuple(sorted(counted, key=_rank))

    diagnoses = tuple(replace(found, workarounds=ranked(found.workarounds)) for found in report.diagnoses)
    notices = tuple(notice for notice in report.notices if notice.code != "only-control")
    if not any(verified.runs for verified in trial.results.values()):
        notices += (Notice("only-control", (), trial.account_of_control()),)
    return replace(report, baseline=trial.baseline, diagnoses=diagnoses, notices=notices)


def _rank(workaround: Workaround) -> int:
    verified = workaround.verified
    return _RANKS[verified.verdict] if verified and verified.runs else _UNTRIED_RANK


class _Trial:
    def __init__(
        self, report: Report, bench: Bench, progress: Progress, candidates: list[Workaround]
    ) -> None:
        self.baseline = Baseline(0, 0)
        self.results: dict[str, Verified] = {}
        self._report, self._bench, self._progress = report, bench, progress
        self._candidates, self._untried = candidates, len(candidates)
        self._other_ending: str | None = None

    def control(self) -> None:
        cell = self._bench.original(self._report)
        while not self._control_is_done():
            self._show(max(FEWEST_RUNS - self.baseline.runs, 1), "the unchanged cell")
            run = self._bench.run(self._prepared(cell, self.baseline.runs))
            same = ending(run) == ending(self._report) or run.outcome == self._report.outcome == "crashed"
            if not same and run.outcome != "finished":
                self._other_ending = describe(run)
            self.baseline = Baseline(self.baseline.runs + 1, self.baseline.failed + same)

    def attempt_all(self) -> None:
        for candidate in self._candidates:
            self._untried -= 1
            try:
                self._attempt(candidate)
            except OutOfTimeError:
                if not self._untried or self._bench.spent >= self._bench.budget:
                    raise
                self._leave(candidate, "One run took half of the time left. Give more with --budget.")

    def cut_short(self, why: str) -> None:
        for candidate in self._candidates:
            self._leave(candidate, why)

    def account_of_control(self) -> str:
        runs, failed = self.baseline.runs, self.baseline.failed
        parts = [f"Unchanged, the cell failed {failed} of {runs} runs."]
        if self._other_ending:
            parts.append(f"In another run it {self._other_ending}.")
        if not self._candidates:
            parts.append("No workaround changes the cell, so there was none to try.")
        if 0 < failed < runs and (needed := runs_needed(self.baseline)):
            parts.append(f"A fix of your own needs {needed} clean runs in a row to rule out luck.")
        elif 0 < failed < runs:
            parts.append("That is so seldom that clean runs of a fix of your own would prove little.")
        elif failed:
            parts.append("`%triage minimize` finds the statements that it needs to fail.")
        return " ".join(parts)

    def _attempt(self, workaround: Workaround) -> None:
        needed, cell = runs_needed(self.baseline), self._bench.parse(workaround.cell or "")
        for runs in range(1, (needed or FEWEST_RUNS) + 1):
            self._show((needed or FEWEST_RUNS) - runs + 1, workaround.title)
            run = self._run(self._prepared(cell, runs - 1))
            if workaround.effect == "reveals" and not isinstance(run, str):
                self.results[workaround.id] = self._revelation(workaround, run, runs)
                if run.outcome != "finished" or self.results[workaround.id].verdict == "proven":
                    return
                continue
            if isinstance(run, str) or ending(run) != ("finished", None):
                failure = run if isinstance(run, str) else f"It {describe(run)}."
                self.results[workaround.id] = Verified(runs, runs - 1, "failed", failure)
                return
            self.results[workaround.id] = Verified(runs, runs)
        done = self.results[workaround.id]
        if workaround.effect != "reveals":
            self.results[workaround.id] = (
                replace(done, verdict="proven") if needed else replace(done, detail=self._doubt())
            )

    def _revelation(self, workaround: Workaround, run: Report, runs: int) -> Verified:
        """It has succeeded if the run says more than the failure did: a clear error, or a death on another line."""
        here, there = run.user_frame, self._report.user_frame
        place = f", at `{here.source}`" if here and here.source else ""
        if run.outcome == "finished":
            listed = [notice.text for notice in run.notices if notice.code == "worker-died"]
            if workaround.id == "list-bad-items" and listed:
                return Verified(
                    runs, 1, "proven", "It finished, and found bad items. Run it to see the list."
                )
            return Verified(runs, 0, "failed", "It finished, with no error to show.")
        error = run.exception if not run.signal else None
        is_new = error is not None and (
            ending(run) != ending(self._report) or error != self._report.exception
        )
        is_clear = is_new and error is not None and error.type not in _MISTAKES
        has_moved = run.outcome == "crashed" and here and there and here.source != there.source
        # Only with synchronous launches is the line of a CUDA error known to be the right one.
        if is_clear or has_moved or (error and workaround.id == "launch-blocking"):
            shown = replace(run, outcome="raised") if error else run
            return Verified(runs, 1, "proven", f"It {describe(shown)}{place}.")
        return Verified(runs, 0, "failed", f"It {describe(run)}{place}.")

    def _run(self, cell: Cell) -> Report | str:
        """The text says why the cell could not be run."""
        retries = cell.options.retry > self._bench.original(self._report).options.retry
        rerun = self._bench.run_with_retries if retries else self._bench.run
        try:
            return rerun(cell, share=_RUN_SHARE if self._untried else 1)
        except IsolationError as error:
            return str(error)

    def _prepared(self, cell: Cell, number: int) -> Cell:
        cell = cell.with_options(timeout=cell.options.timeout or patience(self._report))
        return self._bench.reseeded(cell, number)

    def _leave(self, workaround: Workaround, why: str) -> None:
        """Say why it has no verdict. One from an earlier verify stays, unless it was being tried again."""
        found = self.results.get(workaround.id) or workaround.verified or Verified(0, 0)
        if found.verdict == "unclear" and not found.detail:
            self.results[workaround.id] = replace(found, detail=why)

    def _control_is_done(self) -> bool:
        runs, failed = self.baseline.runs, self.baseline.failed
        if runs >= 3 and self._bench.spent > self._bench.budget * _CONTROL_SHARE:
            return True
        if failed == runs or (self._other_ending and not failed):
            return runs >= FEWEST_RUNS
        return runs >= _MOST_CONTROL_RUNS or (failed >= _ENOUGH_FAILURES and runs >= 20)

    def _doubt(self) -> str:
        if self._other_ending:
            return f"It could not tell: the unchanged cell now ends in another way (it {self._other_ending})."
        return "It could not tell: the unchanged cell failed too seldom to rule out luck."

    def _show(self, left_here: int, text: str) -> None:
        each = runs_needed(self.baseline) or FEWEST_RUNS
        self._progress(self._bench.runs, self._bench.runs + left_here + self._untried * each, text)
