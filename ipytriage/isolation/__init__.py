"""Run a cell in a fresh child or a throwaway copy of the kernel, and relay its outputs, input and interrupts."""

from .child import is_for_the_kernel
from .commit import repeat_magics
from .isolator import Isolator, Request, Run
from .options import Cell, MagicParser, Options, parse_options, seconds, split_words
from .reraise import forget, reraise
from .room import IsolationError
from .supervisor import Observer

__all__ = [
    "Cell",
    "IsolationError",
    "Isolator",
    "MagicParser",
    "Observer",
    "Options",
    "Request",
    "Run",
    "forget",
    "is_for_the_kernel",
    "parse_options",
    "repeat_magics",
    "reraise",
    "seconds",
    "split_words",
]
