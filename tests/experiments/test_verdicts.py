"""Verify's verdicts over thousands of trials, with a cell whose endings follow a script instead of being run."""

import random

import pytest

from ipytriage.experiments import verify
from ipytriage.experiments.rerunner import OutOfTimeError
from ipytriage.options import IsolatedCell, Options
from ipytriage.report import Diagnosis, ExceptionInfo, Report, Workaround
from ipytriage.views import wording

pytestmark = pytest.mark.quick

CRASHED, FINISHED = Report("crashed", signal="SIGSEGV"), Report("finished")
NAME_ERROR = Report("raised", exception=ExceptionInfo("NameError", "name 'x' is not defined"))


class ScriptedRerunner:
    """`ending` gets the name of the cell and the number of the run, and gives the run's report."""

    budget, spent = 300, 0

    def __init__(self, ending):
        self.ending, self.order = ending, []

    runs = property(lambda self: len(self.order))

    def original(self, report):
        return IsolatedCell("unchanged")

    def parse(self, text):
        return IsolatedCell(text, Options())

    def reseeded(self, cell, seed):
        return cell

    def run(self, cell, share=1):
        self.order.append(cell.body)
        return self.ending(cell.body, self.runs)


def failure(*names):
    workarounds = tuple(Workaround(name, name, name, effect="fixes") for name in names)
    return Report(
        "crashed", signal="SIGSEGV", cell="", diagnoses=(Diagnosis("c", "f", "t", workarounds=workarounds),)
    )


def tried(report, ending, only=None, progress=lambda *_: None):
    return verify(report, ScriptedRerunner(ending), progress, only)


def verdicts(report):
    return {found.id: found.verified.verdict for found in report.workarounds}


def only_a_helps(cell, run):
    return FINISHED if cell == "a" else CRASHED


def test_the_control_runs_first_last_and_between():
    rerunner = ScriptedRerunner(only_a_helps)
    assert verdicts(verify(failure("a", "b"), rerunner, lambda *_: None)) == {"a": "proven", "b": "failed"}
    assert "".join(name[0] for name in rerunner.order) == "uabuauauaau"


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_crash_that_stops_by_itself_is_never_a_proof(count):
    for last in range(60):
        report = tried(
            failure(*"abcde"[:count]), lambda _, run, last=last: CRASHED if run <= last else FINISHED
        )
        assert "proven" not in verdicts(report).values()


class SlowRerunner(ScriptedRerunner):
    """Its budget is enough for fifteen runs."""

    spent = property(lambda self: 20 * self.runs)

    def run(self, cell, share=1):
        if self.spent >= self.budget:
            raise OutOfTimeError
        return super().run(cell)


def test_with_little_time_the_best_workarounds_are_finished():
    rerunner = SlowRerunner(lambda cell, run: CRASHED if cell == "unchanged" else FINISHED)
    report = verify(failure(*"abcd"), rerunner, lambda *_: None)
    assert (verdicts(report)["a"], verdicts(report)["d"]) == ("proven", "unclear")
    assert "ran out" in wording.verify_status(report)


def test_a_workaround_that_never_ends_leaves_time_for_the_next():
    def ending(cell, run):
        if cell == "endless":
            raise OutOfTimeError
        return only_a_helps(cell, run)

    assert verdicts(tried(failure("endless", "a"), ending)) == {"a": "proven", "endless": "unclear"}


def proofs(rate, helps, trials):
    generator = random.Random(rate)

    def ending(cell, run):
        return CRASHED if generator.random() < rate and not (helps and cell == "a") else FINISHED

    return sum(verdicts(tried(failure("a"), ending))["a"] == "proven" for _ in range(trials))


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.4, 0.6, 0.9])
def test_a_useless_workaround_is_seldom_proven(rate):
    assert proofs(rate, helps=False, trials=1000) <= 4


@pytest.mark.parametrize("rate", [0.3, 0.6, 1])
def test_a_real_fix_is_nearly_always_proven(rate):
    assert proofs(rate, helps=True, trials=200) >= 194


@pytest.mark.parametrize("first_error", range(1, 12))
def test_a_notebook_that_changes_in_mid_trial_refutes_nothing(first_error):
    def ending(cell, run):
        return NAME_ERROR if run >= first_error else only_a_helps(cell, run)

    report = tried(failure("a"), ending)
    assert verdicts(report)["a"] == ("proven" if first_error > 10 else "unclear")
    assert ("could not tell" in wording.verify_status(report)) == (first_error <= 10)
    assert verdicts(tried(tried(failure("a"), only_a_helps), ending))["a"] == "proven"


@pytest.mark.parametrize("stop_at", range(2, 11))
def test_a_stopped_trial_is_not_done_and_mixes_no_counts(stop_at):
    def ending(cell, run):
        if run == stop_at:
            raise KeyboardInterrupt
        return only_a_helps(cell, run)

    report = tried(tried(failure("a", "b"), only_a_helps, only="a"), ending)
    assert "Done" not in wording.verify_status(report)
    proven = report.workarounds[0]
    assert wording.trial(report, proven) == "Unchanged, the cell failed 5 of 5 runs; with this, 0 of 5."


def test_the_status_counts_only_what_was_tried_this_time():
    report = tried(tried(failure("a", "b"), only_a_helps, only="a"), only_a_helps, only="b")
    assert wording.verify_status(report, "b").startswith("Done: 0 proven of 1 tried")


@pytest.mark.parametrize("rate", [0.3, 0.9, 1])
def test_the_total_is_one_number_or_none(rate):
    generator, shown = random.Random(1), []

    def ending(cell, run):
        return CRASHED if cell != "a" and generator.random() < rate else FINISHED

    tried(failure("a", "b"), ending, progress=lambda done, total, text: shown.append((done, total)))
    totals = [total for _, total in shown]
    assert totals[0] == 15 and set(totals) <= {15, 0} and totals == sorted(totals, reverse=True)
    assert all(done < total for done, total in shown if total)


def test_a_refuted_workaround_no_longer_claims_to_fix():
    helped, refuted = tried(failure("a", "b"), only_a_helps).workarounds
    assert (wording.traits(helped), wording.traits(refuted)) == ("fixes the bug, proven", "did not help")
