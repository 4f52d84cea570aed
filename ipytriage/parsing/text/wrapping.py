"""Join the lines that a terminal cut at its last column, or a mail program at a space."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from .line import LANDMARK, OPENING, Writer
from .prefixes import Row
from .sections import heading
from .shorthand import ELISION, FrameCertainty, parse_shorthand

_WIDTHS = range(40, 321)
_MAIL_WIDTHS = range(40, 133)
_WHOLE_PYTHON_FRAME = re.compile(r'", line \d+,? in \S+$')
_CUT_FRAME = re.compile(
    r"\s*(?:\((?:Python|C)\) )?"
    r'(?:File(?: "[^"]*(?:",(?: line(?: \d+ in| \d+, in)?)?)?)?|.*\(most(?: recent(?: call)?)?)\s*'
)

_REST = re.compile(r", line \d|(?: ?\(/\S+\)|\[0x[0-9a-f]+\]|(?:0x[0-9a-f]+ )?\*\*\*|Killed\.)$")
_UNFINISHED = re.compile(
    r"(?:\[ ?\d+\]|[0-9a-f]+-[0-9a-f]+ [-rwxps]{4} \w+ \w+:\w+ \d+)\n/.*|.*segfault at .* (?:ip|sp)\n[0-9a-f]{8}.*"
    r"|\S+\.py(?: in\n|\nin )\w+\(.*|#\d+ 0x[0-9a-f]+ in .*\n/\S+"
)
_FINISHED = re.compile(
    r"[-=]{20}$|^\d+ frames$|most recent call last\):?$|such file or directory\.$|\.so[.\d]*\+0x[0-9a-f]+\)$"
)

# It gives the text with which to join two rows, or None if they are separate lines.
Glue = Callable[[Row, Row], "str | None"]


def unwrap(rows: Sequence[Row]) -> list[Row]:
    if any("╭──" in row.text for row in rows):  # Every line of a box has one length.
        return list(rows)
    if not rows:
        return []
    glue = _terminal_glue(rows) or _mail_glue(rows) or (lambda before, row: None)
    groups = [(rows[0], [rows[0].text])]
    for before, row in pairwise(rows):
        between = glue(before, row) if _may_continue(before, row) else None
        between = _evident_glue(before, row) if between is None else between
        if between == "" and re.match(r'",line \d', before.text[-2:] + row.text[:6]):
            between = " "
        if between is None:
            groups.append((row, [row.text]))
        else:
            groups[-1][1].extend((between, row.text))
    return [Row("".join(parts), first.writer, first.width) for first, parts in groups]


def _evident_glue(before: Row, row: Row) -> str | None:
    """What joins a row that is plainly the rest of the one before, whatever the width. None if it is not."""
    if len(before.text) > _WIDTHS.stop or not before.text.strip():
        return None
    if _REST.match(row.text):
        return "" if row.text[0] == "," else " "
    return " " if _UNFINISHED.fullmatch(f"{before.text.strip()}\n{row.text[:40]}") else None


def _may_continue(before: Row, row: Row) -> bool:
    return bool(
        before.text.strip()
        and row.text.strip()
        and row.writer in (before.writer, Writer())
        and not row.text.startswith(("  ", "\t"))
        and not OPENING.match(row.text.lstrip())
        and row.text[:4] != before.text[:4]
        and not _FINISHED.search(before.text[-200:])
        and not all(_stands_alone(one) or ELISION.fullmatch(one.text.strip()) for one in (before, row))
    )


def _stands_alone(row: Row) -> bool:
    """Whether it is a heading or a shortened frame. Those often have similar lengths without being wrapped."""
    text = " ".join(row.text.split())
    short = parse_shorthand(text)
    return bool((short and short.function and short.evidence > FrameCertainty.NONE) or heading(text))


def _terminal_glue(rows: Sequence[Row]) -> Glue | None:
    """How to join what a terminal cut. Its sign is several lines of one length, which no frame exceeds."""
    cuts = Counter(before.width for before, row in pairwise(rows) if _may_continue(before, row))
    framed = [row.width for row in rows if LANDMARK.match(row.text.lstrip())]
    least = max(framed or [row.width for row in rows], default=0)
    width = max((width for width in cuts if width >= least), key=cuts.__getitem__, default=0)
    full = [(before, row) for before, row in pairwise(rows) if before.width == width]
    usual = any({width, width - row.width + len(row.text)} & {80, 100, 120} for _, row in full)
    if width not in _WIDTHS or (cuts[width] < 2 and not usual):
        return None
    # Filling a paragraph also makes lines of one length, but as many that are a little shorter.
    if sum(cuts[width - short] for short in range(2, 12)) >= cuts[width]:
        return None
    if all(_WHOLE_PYTHON_FRAME.search(before.text) and not _ends_a_name(before, row) for before, row in full):
        return None
    trimmed = not any(before.text.endswith(" ") for before, _ in full)
    return lambda before, row: (
        "" if before.width == width else " " if trimmed and before.width == width - 1 else None
    )


def _ends_a_name(before: Row, row: Row) -> bool:
    """Whether a row is the rest of an indented frame's function name. Its source line would be indented too."""
    return before.text.startswith("  ") and bool(re.fullmatch(r"[a-z_\d]+", row.text))


def _mail_glue(rows: Sequence[Row]) -> Glue | None:
    """How to join refilled text. Its sign is lines that stop in mid-sentence where the next word did not fit."""
    width = max((row.width for row in rows if " " in row.text.strip()), default=0)

    def glue(before: Row, row: Row) -> str | None:
        full = before.width + 1 + len(row.text.split()[0]) > width
        whole = _WHOLE_PYTHON_FRAME.search(before.text)
        return " " if full and not whole and not _is_edge_of_shortened(before, row) else None

    if width not in _MAIL_WIDTHS:
        return None
    cuts = [
        (before, row) for before, row in pairwise(rows) if _may_continue(before, row) and glue(before, row)
    ]
    if len(cuts) >= 3 or any(
        _CUT_FRAME.fullmatch(before.text) or _runs_on(before, row) for before, row in cuts
    ):
        return glue
    return None


def _is_edge_of_shortened(before: Row, row: Row) -> bool:
    """Whether a shortened frame ends with one row or starts with the next, so that prose is not joined to it."""
    last = parse_shorthand(" ".join(before.text.split()))
    if last and last.function and last.evidence == FrameCertainty.ENOUGH and (last.is_python or last.library):
        return True
    return (
        _stands_alone(row) and not _CUT_FRAME.fullmatch(before.text) and not re.search(r"#\d|0x", before.text)
    )


def _runs_on(before: Row, row: Row) -> bool:
    return bool(
        re.search(r"[\w,]$", before.text) and re.match(r"(?:[a-z]+|[\d.]+)[.,]?(?: [^=]|$)", row.text)
    )
