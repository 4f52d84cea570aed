"""Blanks the lists of possible causes that libraries add to their errors, which are no evidence of anything."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_OPENING = re.compile(
    r"\b(?:(?:potential|possible|common|likely) (?:root )?(?:causes?|reasons?)\b"
    r"|(?:could|might|may|can) (?:also |often |sometimes )?(?:be|have been) (?:caused by|due to|because|the result)"
    r"|(?:this|which|it) (?:error )?(?:could|might|may|can) (?:indicate|happen|occur|mean)"
    r"|it is possible that|it is also possible)",
    re.IGNORECASE,
)
_ITEM = r"(?:\(?\d[.)]|[-*•])\s"
# A guess runs to the end of its sentence, and on through the numbered sentences after it.
_SENTENCE = r"(?:(?<=\s\d)\.|[^.]|\.(?=\S))*\.?"
_GUESS = re.compile(rf"{_SENTENCE}(?:\s+{_ITEM}{_SENTENCE})*")
_LISTED = re.compile(rf"\s*{_ITEM}")


def without_guesses(lines: Iterable[str]) -> Iterator[str]:
    """Each line, with spaces in the place of what is only put forward as a possibility."""
    in_list = False
    for line in lines:
        if in_list and _LISTED.match(line):
            yield " " * len(line)
            continue
        in_list, at = False, 0
        while opening := _OPENING.search(line, at):
            guess = _GUESS.match(line, opening.start())
            at = guess.end() if guess else len(line)
            in_list = at == len(line)
            line = line[: opening.start()].ljust(at) + line[at:]
        yield line
