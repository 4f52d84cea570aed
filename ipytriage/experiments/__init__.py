"""Run a cell again: to try its workarounds, to shrink it, or to find the cause of its failure."""

from .bench import Bench, ExperimentError, Progress
from .consent import warning
from .drift import Drift
from .minimize import minimize
from .verify import verify

__all__ = ["Bench", "Drift", "ExperimentError", "Progress", "minimize", "verify", "warning"]
