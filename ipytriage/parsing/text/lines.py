"""Cleans a paste's text step by step, and splits it into lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .decoding import plain_text
from .line import LANDMARK, Line
from .prefixes import Row, strip_known, without_prefixes
from .sections import with_sections
from .wrapping import unwrap

# This matches tqdm's bars, with or without a total, and those of Keras.
_PROGRESS_BAR = re.compile(
    r"(?:\d{1,3}% ?\|[^|]{0,300}\| ?[\d.]{1,12}\w{0,2}/[\d.?]{1,12}\w{0,2}|(?<![\w.])\d{1,12}it)"
    r" \[\d\d:[^\]]{0,400}\]"
    r"|(?<!\d)\d{1,9}/\d{1,9} (?:\[[=>.]{5,60}\]|━{5,60})(?: - ETA: [\d:]+s?)?(?: - \w{1,30}: [\d.]+)*"
)
_BAR_TITLE = re.compile(r"\s*(?:[\w /\[\]().,=-]{1,60}: ?){0,2}\s*")
_GLUED = re.compile(
    rf"{LANDMARK.pattern}|\[rank\d+\]:|\[[EF]\d{{0,4}} [\d:. ]{{0,24}}\w+\.cpp:\d+\]"
    r"|(?<=\s{8})\d{1,3} 0x[0-9a-f]{16} "  # A terminal multiplexer pads lines instead of ending them.
)
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\](?: \(Ray deduplicates.*)?")
_DECORATION = re.compile(r"```\w*|~~~\w*|\[?\.\.\.\]?|[<\[(]snip[>\])]")
_CUT_HEADING = re.compile(r"\.py:\d+(?:\nin | in\n)\S+$")  # rich wraps a frame's heading inside its box.
# People take the # off gdb's frames, since GitHub makes a link of it.
_HASH_REMOVED = re.compile(r"^(?=\d{1,4} +0x[0-9a-f]{8,16} in )", re.M)
_MAX_LINE = 32_000


def clean_lines(text: str) -> list[Line]:
    text = _HASH_REMOVED.sub("#", plain_text(text))
    lines: list[Line] = []
    for row in unwrap(without_prefixes(text.split("\n"))):
        for piece in _unglued(row):
            words = _without_markup(" ".join(piece.text.split()))
            if lines and _CUT_HEADING.search(f"{lines[-1].text[-40:]}\n{words[:200]}"):
                words = f"{lines.pop().text} {words}"
            for start in range(0, len(words), _MAX_LINE):
                lines.append(Line(len(lines), words[start : start + _MAX_LINE], piece.writer))
    return with_sections(lines)


def _unglued(row: Row) -> Iterator[Row]:
    """Split a row in which a message was printed after something that left its line open, such as a progress bar."""
    *before_bars, last = _PROGRESS_BAR.split(row.text)
    for text in [*(text for text in before_bars if not _BAR_TITLE.fullmatch(text)), last]:
        starts = [0, *(glued.start() for glued in _GLUED.finditer(text, 1))]
        writer = row.writer
        for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
            piece = Row(text[start:end], writer, row.width)
            if start or before_bars:
                piece = strip_known(piece)
            writer = piece.writer
            yield piece


def _without_markup(text: str) -> str:
    if _DECORATION.fullmatch(text):
        return ""
    text = _REPEATED.sub("", text).removeprefix("```").removesuffix("```").rstrip(" │")
    for mark in ("`", "**"):
        if text.startswith(mark) and text.endswith(mark) and text.count(mark) == 2 and "***" not in text:
            text = text[len(mark) : -len(mark)]
    return text.strip()
