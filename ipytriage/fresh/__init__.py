"""Run a cell in a fresh child or a throwaway copy of the kernel, and relay its outputs, input and interrupts."""

from ..options import IsolatedCell, MagicParser, Options, parse_options, seconds, split_words
from .child import is_for_the_kernel
from .commit import repeat_magics
from .isolator import Isolator, Run, RunRequest
from .reraise import forget, reraise
from .room import IsolationError
from .supervisor import ProgressDisplay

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
