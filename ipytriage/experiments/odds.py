"""How many clean runs prove a workaround: enough that Fisher's exact test rules out luck."""

from math import comb

from ..report import Baseline

FEWEST_RUNS, MOST_RUNS = 5, 80
STEADY_LUCK = 1 / 250  # Five failures against five passes.
INTERMITTENT_LUCK = 1 / 1000
RUNS_TO_GIVE_UP = 30


def luck(baseline: Baseline, clean_runs: int) -> float:
    """The chance that every failure would fall among the unchanged runs, if the workaround did nothing."""
    return comb(baseline.runs, baseline.failed) / comb(baseline.runs + clean_runs, baseline.failed)


def rules_out_luck(baseline: Baseline, clean_runs: int) -> bool:
    allowed = STEADY_LUCK if baseline.failed == baseline.runs else INTERMITTENT_LUCK
    return min(baseline.runs, clean_runs) >= FEWEST_RUNS and luck(baseline, clean_runs) <= allowed


def runs_needed(baseline: Baseline) -> int | None:
    """None if no reasonable number would do."""
    return next((runs for runs in range(MOST_RUNS + 1) if rules_out_luck(baseline, runs)), None)


def is_hopeless(baseline: Baseline) -> bool:
    """Whether the most runs allowed would prove nothing, even if the cell failed somewhat more often."""
    if not RUNS_TO_GIVE_UP <= baseline.runs < MOST_RUNS:
        return baseline.runs >= MOST_RUNS
    expected = Baseline(MOST_RUNS, min((baseline.failed + 1) * MOST_RUNS // baseline.runs, MOST_RUNS))
    return not rules_out_luck(expected, MOST_RUNS)
