"""How a program ended, in words: its own fatal message, or a person's description."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.fatal_lines import FatalLine, fatal_lines
from ...common.signals import outcome_of
from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_FATAL_PREFIX = re.compile(r"\*\*\* (?:Error in|glibc detected)|\S*$|\S+ \S*$")


def read_fatal_messages(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read what a runtime or a library prints just before it ends the process."""
    for fatal in fatal_lines([line.text for line in lines]):
        line = lines[fatal.index]
        found.add_ending("fatal-message", _ending(fatal, line))
        if fatal.exception:
            found.native_exceptions[line.number] = fatal.exception


def _ending(fatal: FatalLine, line: Line) -> Ending:
    if fatal.kind == "panic":  # It may go on as an exception, so it does not tell how the process ended.
        return Ending(line, Weight.QUOTED, "unknown", fatal.text)
    if fatal.kind == "exit":
        return Ending(line, Weight.CAUSE, "exited", fatal.text)
    printed = fatal.ends_line or _FATAL_PREFIX.match(fatal.before)
    return Ending(line, Weight.CAUSE if printed else Weight.QUOTED, "crashed", fatal.text, "SIGABRT")


_PROSE_SIGNALS = {
    "SIGSEGV": re.compile(r"\bseg(?:mentation)?[ -]?fault|\bSIGSEGV\b", re.I),
    "SIGABRT": re.compile(r"\bSIGABRT\b"),
    "SIGBUS": re.compile(r"\bbus error|\bSIGBUS\b", re.I),
    "SIGILL": re.compile(r"(?<!an )\billegal (?:hardware )?instruction|\bSIGILL\b", re.I),
    "SIGFPE": re.compile(r"\bfloating.point exception\b(?!s)|\bSIGFPE\b", re.I),
    "SIGKILL": re.compile(r"\b(?:is|gets?|got|was|being) [\"'`]?[Kk]illed|[\"'`]Killed[\"'`]|\bSIGKILL\b"),
}
_PROSE_HANG = re.compile(
    r"\b(?:hang(?:s|ing|ed)|hung|to hang|hang (?:at|in|on|when|after|during|while|forever)"
    r"|(?<!I'm )(?<!I am )stuck(?:s|ed)?"
    r"|freezes(?! the| all)|deadlock(?:s|ed)|never (?:returns|finishes|terminates))\b",
    re.I,
)
# These words show that a sentence is a warning or a denial, and not an account of what happened.
_PROSE_UNREAL = re.compile(
    r"warn|\b(?:no|not|never|without|avoid|prevent|may|might|could|can|either)\b[^.,;]{0,40}$|n't [^.,;]{0,20}$",
    re.I,
)


def read_prose(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read a person's words for how the program ended, which count only if no program's do."""
    for line in lines:
        for signal, pattern in _PROSE_SIGNALS.items():
            if _says(pattern, line.text):
                found.add_ending("prose", Ending(line, Weight.HEARSAY, outcome_of(signal), signal=signal))
        if _says(_PROSE_HANG, line.text):
            found.add_ending("prose", Ending(line, Weight.HEARSAY, "hung"))


def _says(pattern: re.Pattern[str], text: str) -> bool:
    words = pattern.search(text)
    return bool(words and not _PROSE_UNREAL.search(text, 0, words.start()))
