"""A workaround is proven when it has had so many clean runs that Fisher's exact test rules out luck."""

from math import comb

from ..report import Baseline

FEWEST_RUNS, MOST_RUNS = 5, 80
_STEADY_SIGNIFICANCE = 1 / 250  # Five failures against five passes just meet this level.
_INTERMITTENT_SIGNIFICANCE = 1 / 1000
RUNS_TO_GIVE_UP = 30


def rules_out_luck(baseline: Baseline, clean_runs: int) -> bool:
    # This is the chance that every failure would fall among the unchanged runs, if the workaround did nothing.
    p_value = comb(baseline.runs, baseline.failed) / comb(baseline.runs + clean_runs, baseline.failed)
    level = _STEADY_SIGNIFICANCE if baseline.failed == baseline.runs else _INTERMITTENT_SIGNIFICANCE
    return min(baseline.runs, clean_runs) >= FEWEST_RUNS and p_value <= level


def runs_needed(baseline: Baseline) -> int | None:
    """Return how many clean runs rule out luck, or None if that takes more than MOST_RUNS."""
    return next((runs for runs in range(MOST_RUNS + 1) if rules_out_luck(baseline, runs)), None)


def is_hopeless(baseline: Baseline) -> bool:
    """Whether the most runs allowed would prove nothing, even if the cell failed somewhat more often."""
    if not RUNS_TO_GIVE_UP <= baseline.runs < MOST_RUNS:
        return baseline.runs >= MOST_RUNS
    expected = Baseline(MOST_RUNS, min((baseline.failed + 1) * MOST_RUNS // baseline.runs, MOST_RUNS))
    return not rules_out_luck(expected, MOST_RUNS)
