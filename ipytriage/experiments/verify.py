"""`%triage verify` tries each workaround against the unchanged cell, which is the control.

The two take turns, and the control has the first run and the last. So a crash that stops by itself, or a
notebook that has changed, shows in the control, and is not put down to a workaround.
"""

from dataclasses import dataclass, replace

from ..fresh import IsolationError
from ..options import IsolatedCell
from ..report import Baseline, Notice, Report, Verified, Workaround
from .odds import FEWEST_RUNS, RUNS_TO_GIVE_UP, is_hopeless, rules_out_luck, runs_needed
from .rerunner import ExperimentError, OutOfTimeError, Progress, Rerunner, describe, ending, rerun_timeout

_ENOUGH_FAILURES, _ENOUGH_RUNS = 8, 20  # This many are enough to tell how often an intermittent crash comes.
_CONTROL_SHARE = 0.45  # With no workaround left to try, the control stops at this share of the budget.
_RUN_SHARE = 0.5  # One run of a workaround may take this share of the time left.
_RANKS = {"proven": 0, "unclear": 1, "failed": 3}
_UNTRIED_RANK = 2
# A workaround that raises one of these was rewritten wrongly, and has revealed nothing.
_MISTAKES = ("NameError", "SyntaxError", "ImportError", "ModuleNotFoundError", "LeftBehindError")
_NOTICES = ("only-control", "verify-unfinished", "verify-could-not-tell")


def verify(report: Report, rerunner: Rerunner, progress: Progress, only: str | None = None) -> Report:
    """Return the report with counts on its workarounds, proven ones first. Stop keeps the counts so far."""
    chosen = [found for found in report.workarounds if found.cell and only in (None, found.id)]
    trial, cut_short = _Trial(report, rerunner, progress, chosen), None
    try:
        trial.run()
    except OutOfTimeError:
        if not trial.baseline.runs:
            raise ExperimentError(
                "Not one re-run was completed. Give more time with `%triage verify --budget SECONDS`."
            ) from None
        cut_short = f"The {rerunner.budget:.0f} s ran out before it could tell. Give more with --budget."
    except KeyboardInterrupt:
        if not trial.baseline.runs:
            raise ExperimentError("It was stopped before the first re-run had ended.") from None
        cut_short = "It was stopped before it could tell."

    results = trial.results(cut_short)
    # A trial that could not tell leaves an earlier verdict as it was, with the counts that it rests on.
    standing = [
        found.id
        for found in chosen
        if results[found.id].verdict == "unclear" and found.verified and found.verified.verdict != "unclear"
    ]
    results = {name: verified for name, verified in results.items() if name not in standing}

    def ranked(workarounds: tuple[Workaround, ...]) -> tuple[Workaround, ...]:
        counted = (replace(found, verified=results.get(found.id, found.verified)) for found in workarounds)
        return tuple(sorted(counted, key=_rank))

    notices = [notice for notice in report.notices if notice.code not in _NOTICES]
    stays = " Earlier verdicts stay, with their own counts." if standing else ""
    if cut_short:
        notices.append(Notice("verify-unfinished", (), f"Verify did not finish. {cut_short}{stays}"))
    elif standing or trial.has_changed:
        notices.append(Notice("verify-could-not-tell", (), f"Verify {trial.caveat()}.{stays}"))
    elif not any(verified.runs for verified in results.values()):
        notices.append(Notice("only-control", (), trial.control_summary()))
    return replace(
        report,
        baseline=report.baseline if standing and not results else trial.baseline,
        diagnoses=tuple(replace(found, workarounds=ranked(found.workarounds)) for found in report.diagnoses),
        notices=tuple(notices),
    )


def _rank(workaround: Workaround) -> int:
    verified = workaround.verified
    return _RANKS[verified.verdict] if verified and verified.runs else _UNTRIED_RANK


@dataclass
class _Candidate:
    workaround: Workaround
    clean_runs: int = 0
    control: Baseline | None = None  # The runs of the unchanged cell just before and after its own.
    result: Verified | None = None  # A workaround that has a result is not run again.
    has_same_failure: bool = False


class _Trial:
    def __init__(
        self, report: Report, rerunner: Rerunner, progress: Progress, chosen: list[Workaround]
    ) -> None:
        self.baseline = Baseline(0, 0)
        self._report, self._rerunner, self._progress = report, rerunner, progress
        self._candidates = [_Candidate(workaround) for workaround in chosen]
        self._other_ending: str | None = None
        self._other_endings_in_a_row = 0

    @property
    def has_changed(self) -> bool:
        """Whether the unchanged cell now keeps failing in another way."""
        return self._other_endings_in_a_row >= FEWEST_RUNS

    def run(self) -> None:
        failed = self._run_control()
        while not self._is_done():
            trying = [] if self._other_endings_in_a_row else self._affordable()
            for candidate in trying:
                candidate.control = candidate.control or Baseline(1, failed)
                candidate.result = self._run_candidate(candidate)
                # The control has one run more, as it runs first and last. One extra run here evens the counts.
                if candidate.result is None and candidate.control.runs == FEWEST_RUNS - 1:
                    candidate.result = self._run_candidate(candidate)
            failed = self._run_control()
            for candidate in trying:
                self._judge(candidate, failed)

    def _affordable(self) -> list[_Candidate]:
        """Where time is short, it is better to finish the best workarounds than to begin them all."""
        waiting = self._open()
        runs_left = (self._rerunner.budget / max(self._rerunner.spent, 1e-9) - 1) * self._rerunner.runs
        turns_left = FEWEST_RUNS - waiting[0].clean_runs if waiting else 0
        return waiting[: max(int(runs_left / turns_left) - 1, 1)] if turns_left > 0 else waiting

    def _judge(self, candidate: _Candidate, control_failed: bool) -> None:
        """Update the candidate with the control's run that followed the candidate's own."""
        assert candidate.control
        candidate.control = Baseline(candidate.control.runs + 1, candidate.control.failed + control_failed)
        runs = candidate.clean_runs
        if self._other_endings_in_a_row:  # Whatever has changed the control may have changed this run too.
            if not candidate.has_same_failure and candidate.result and candidate.result.verdict != "unclear":
                candidate.result = None
        elif candidate.result is None and rules_out_luck(candidate.control, runs):
            candidate.result = Verified(runs, runs, "proven", baseline=candidate.control)
            if candidate.workaround.effect == "reveals":
                candidate.result = Verified(runs, 0, "failed", "It finished, with no error to show.")

    def results(self, cut_short: str | None) -> dict[str, Verified]:
        results, caveat = {}, cut_short or f"It {self.caveat()}."
        for candidate in self._candidates:
            runs, found = candidate.clean_runs, candidate.result
            if found is None:
                found = Verified(runs, 0 if candidate.workaround.effect == "reveals" else runs, detail=caveat)
            elif found.verdict == "failed" and not (self.baseline.failed or candidate.has_same_failure):
                found = replace(found, verdict="unclear", detail=f"{found.detail} {caveat}")
            results[candidate.workaround.id] = replace(found, baseline=found.baseline or self.baseline)
        return results

    def caveat(self) -> str:
        """Say why there is no verdict, in words that can follow "It"."""
        if self.has_changed or (self._other_ending and not self.baseline.failed):
            return f"could not tell: the unchanged cell now ends in another way (it {self._other_ending})"
        if not self.baseline.failed:
            return f"could not tell: the unchanged cell did not fail in {self.baseline.runs} runs"
        if not self._open():
            return "could not tell in the time that it had"
        return "could not tell: the unchanged cell failed too seldom to rule out luck"

    def control_summary(self) -> str:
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

    def _open(self) -> list[_Candidate]:
        return [candidate for candidate in self._candidates if candidate.result is None]

    def _is_done(self) -> bool:
        runs, failed = self.baseline.runs, self.baseline.failed
        if self.has_changed or self._open():
            return self.has_changed or is_hopeless(self.baseline)
        if runs >= 3 and self._rerunner.spent > self._rerunner.budget * _CONTROL_SHARE:
            return True
        if failed == runs or any(c.result and c.result.verdict == "proven" for c in self._candidates):
            return runs >= FEWEST_RUNS
        return runs >= RUNS_TO_GIVE_UP or (failed >= _ENOUGH_FAILURES and runs >= _ENOUGH_RUNS)

    def _is_same_failure(self, run: Report) -> bool:
        return ending(run) == ending(self._report) or run.outcome == self._report.outcome == "crashed"

    def _run_control(self) -> bool:
        """Run the unchanged cell, and return whether it failed as it did in the report."""
        self._show("the unchanged cell")
        run = self._rerunner.run(self._prepared(self._rerunner.original(self._report), self.baseline.runs))
        same = self._is_same_failure(run)
        if same or run.outcome == "finished":
            self._other_endings_in_a_row = 0
        else:
            self._other_ending = describe(run)
            self._other_endings_in_a_row += 1
        self.baseline = Baseline(self.baseline.runs + 1, self.baseline.failed + same)
        return same

    def _run_candidate(self, candidate: _Candidate) -> Verified | None:
        """Run a workaround once. Return its result, or None after a clean run, which settles nothing."""
        workaround, passed = candidate.workaround, candidate.clean_runs
        self._show(workaround.title)
        cell = self._prepared(self._rerunner.parse(workaround.cell or ""), passed)
        retries = cell.options.retry > self._rerunner.original(self._report).options.retry
        try:
            run = (self._rerunner.run_with_retries if retries else self._rerunner.run)(cell, share=_RUN_SHARE)
        except IsolationError as error:
            return Verified(passed + 1, passed, "failed", str(error))
        except OutOfTimeError:
            if self._rerunner.spent >= self._rerunner.budget:
                raise
            detail = "One run took half of the time left. Give more with --budget."
            return Verified(passed, passed, detail=detail)
        candidate.has_same_failure = self._is_same_failure(run)
        if workaround.effect == "reveals":
            result = self._judge_revealing(workaround, run, passed + 1)
        elif ending(run) != ("finished", None):
            result = Verified(passed + 1, passed, "failed", f"It {describe(run)}.")
        else:
            result = None
        candidate.clean_runs += result is None
        return result

    def _judge_revealing(self, workaround: Workaround, run: Report, runs: int) -> Verified | None:
        """A workaround that reveals has succeeded if its run ends in a clear error, or dies on another line."""
        here, there = run.user_frame, self._report.user_frame
        place = f", at `{here.source}`" if here and here.source else ""
        if run.outcome == "finished":
            if workaround.id == "list-bad-items" and any(n.code == "worker-died" for n in run.notices):
                detail = "It finished, and found bad items. Run it to see the list."
                return Verified(runs, 1, "proven", detail)
            return None
        error = run.exception if not run.signal else None
        is_new = ending(run) != ending(self._report) or error != self._report.exception
        is_clear = error and is_new and error.type not in _MISTAKES
        has_moved = run.outcome == "crashed" and here and there and here.source != there.source
        # Only with synchronous launches is the line of a CUDA error known to be the right one.
        if is_clear or has_moved or (error and workaround.id == "launch-blocking"):
            shown = replace(run, outcome="raised") if error else run
            return Verified(runs, 1, "proven", f"It {describe(shown)}{place}.")
        return Verified(runs, 0, "failed", f"It {describe(run)}{place}.")

    def _prepared(self, cell: IsolatedCell, number: int) -> IsolatedCell:
        cell = cell.with_options(timeout=cell.options.timeout or rerun_timeout(self._report))
        return self._rerunner.reseeded(cell, number)

    def _show(self, text: str) -> None:
        """Show progress. Only a crash that comes every time has a known total of runs. Otherwise the total is 0."""
        done, total = self._rerunner.runs, FEWEST_RUNS * (1 + len(self._candidates))
        is_known = self.baseline.failed == self.baseline.runs and done < total
        self._progress(done, total if is_known else 0, text)
