"""Recovers the lines that a program wrote from the paste in which they arrived."""

from .decoding import MAX_SIZE, TraceTooLarge, decode
from .excerpt import excerpt
from .line import Line, by_writer
from .lines import clean_lines

__all__ = ["MAX_SIZE", "Line", "TraceTooLarge", "by_writer", "clean_lines", "decode", "excerpt"]
