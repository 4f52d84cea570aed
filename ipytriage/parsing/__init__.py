"""Reads pasted text into a Report.

1. text/ decodes the paste, and undoes what terminals, loggers, mail programs and forums did to it.
2. formats/ has a reader for each format, which adds what it recognises to the ParsedFindings.
3. conclusion.py weighs the findings against each other, and writes the Report.
"""

from __future__ import annotations

from dataclasses import replace

from ..common.guesses import without_guesses
from ..common.logs import log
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
    log("read %d lines of a paste as %s", len(lines), list(found.formats))
    return conclude(found, lines, part, excerpted=part is not whole)
