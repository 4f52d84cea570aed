"""Re-runs a failed cell to try its workarounds, to shrink it, or to find the cause of its failure."""

from .consent import Drift, warning
from .minimize import minimize
from .rerunner import ExperimentError, Progress, Rerunner
from .verify import verify

__all__ = ["Drift", "ExperimentError", "Progress", "Rerunner", "minimize", "verify", "warning"]
