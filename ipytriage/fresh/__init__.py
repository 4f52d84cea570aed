"""Runs a cell in a fresh child or a throwaway copy of the kernel, and relays its outputs, input and interrupts.

`isolator` is the kernel's side of one attempt, and `child/main` the child's. `messages` shows what they exchange.
"""

from ..errors import IsolationError
from ..options import IsolatedCell, MagicParser, Options, parse_options, seconds, split_words
from .child.magics import is_for_the_kernel, repeat_magics
from .isolator import Isolator, Run, RunRequest
from .supervisor import ProgressDisplay
from .tracebacks import forget, reraise

__all__ = [
    "IsolatedCell",
    "IsolationError",
    "Isolator",
    "MagicParser",
    "Options",
    "ProgressDisplay",
    "Run",
    "RunRequest",
    "forget",
    "is_for_the_kernel",
    "parse_options",
    "repeat_magics",
    "reraise",
    "seconds",
    "split_words",
]
