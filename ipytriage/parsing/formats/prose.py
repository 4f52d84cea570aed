"""A person's words for how the program ended, which count only when no program's do."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import outcome_of
from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_SIGNALS = {
    "SIGSEGV": re.compile(r"\bseg(?:mentation)?[ -]?fault|\bSIGSEGV\b", re.I),
    "SIGABRT": re.compile(r"\bSIGABRT\b"),
    "SIGBUS": re.compile(r"\bbus error|\bSIGBUS\b", re.I),
    "SIGILL": re.compile(r"(?<!an )\billegal (?:hardware )?instruction|\bSIGILL\b", re.I),
    "SIGFPE": re.compile(r"\bfloating.point exception\b(?!s)|\bSIGFPE\b", re.I),
    "SIGKILL": re.compile(r"\b(?:is|gets?|got|was|being) [\"'`]?[Kk]illed|[\"'`]Killed[\"'`]|\bSIGKILL\b"),
}
_HANG = re.compile(
    r"\b(?:hang(?:s|ing|ed)|hung|to hang|hang (?:at|in|on|when|after|during|while|forever)"
    r"|(?<!I'm )(?<!I am )stuck(?:s|ed)?"
    r"|freezes(?! the| all)|deadlock(?:s|ed)|never (?:returns|finishes|terminates))\b",
    re.I,
)
# A warning tells of what might happen, and a denial of what did not.
_UNREAL = re.compile(
    r"warn|\b(?:no|not|never|without|avoid|prevent|may|might|could|can|either)\b[^.,;]{0,40}$|n't [^.,;]{0,20}$",
    re.I,
)


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for line in lines:
        for signal, pattern in _SIGNALS.items():
            if _says(pattern, line.text):
                found.add_ending("prose", Ending(line, Weight.HEARSAY, outcome_of(signal), signal=signal))
        if _says(_HANG, line.text):
            found.add_ending("prose", Ending(line, Weight.HEARSAY, "hung"))


def _says(pattern: re.Pattern[str], text: str) -> bool:
    words = pattern.search(text)
    return bool(words and not _UNREAL.search(text, 0, words.start()))
