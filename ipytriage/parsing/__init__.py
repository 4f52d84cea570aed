"""Pasted text to a Report.

text/ decodes the paste and undoes what terminals, loggers, mail and forums did to it
formats/ has one reader a format, each adding what it sees to the Findings
conclusion.py weighs the findings against each other and writes the Report
"""

from __future__ import annotations

from dataclasses import replace

from ..common.guesses import without_guesses
from ..report import Report
from .conclusion import conclude
from .findings import ParsedFindings
from .formats import MESSAGE_READERS, STACK_READERS
from .text import MAX_SIZE, TraceTooLarge, by_writer, clean_lines, decode, excerpt

__all__ = ["MAX_SIZE", "TraceTooLarge", "read"]


def read(text: str | bytes) -> Report:
    """The report, without diagnoses, for any trace, log or post. Raises TraceTooLarge past MAX_SIZE."""
    whole = decode(text)
    part = excerpt(whole)
    lines = clean_lines(part)
    found = ParsedFindings()
    for stream in by_writer(lines):
        for reader in STACK_READERS:
            reader(found.unclaimed(stream), found)
        texts = without_guesses(line.text for line in stream)
        stated = [
            replace(line, text=" ".join(text.split())) for line, text in zip(stream, texts, strict=True)
        ]
        for reader in MESSAGE_READERS:
            reader(found.unclaimed(stated), found)
    return conclude(found, lines, part, excerpted=part is not whole)
