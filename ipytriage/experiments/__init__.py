"""Run a cell again: to try its workarounds, to shrink it, or to find the cause of its failure."""

from .consent import warning
from .drift import Drift
from .minimize import minimize
from .rerunner import ExperimentError, Progress, Rerunner
from .verify import verify

__all__ = ["Drift", "ExperimentError", "Progress", "Rerunner", "minimize", "verify", "warning"]
