"""What a diagnosis can still offer when it does not know the cause: whose code failed, and what to search for."""

from __future__ import annotations

import re
from dataclasses import replace

from ..common.signals import SIGNALS
from ..common.symbols import short_name
from ..report import Diagnosis
from .facts import Facts

# Paths, numbers and addresses differ from one person's report to the next.
_WORD = re.compile(r"(?<![\w/\\.])[A-Za-z_][A-Za-z_-]*\d{0,2}(?![\w/\\]|\.\w)")
_MOST_WORDS = 10


def with_leads(diagnosis: Diagnosis, facts: Facts) -> Diagnosis:
    owner, terms = facts.owner, _search_terms(facts)
    tracker = f"the tracker of {owner.package}" if owner else "the library's tracker"
    search = f"Search {tracker} for `{terms}`." if terms else None
    return replace(
        diagnosis,
        evidence=(*diagnosis.evidence, owner.sentence) if owner else diagnosis.evidence,
        next_step=" ".join(filter(None, (diagnosis.next_step, search))) or None,
    )


def _search_terms(facts: Facts) -> str:
    """The words of the failure's message if it has one, or else its signal and the innermost function."""
    error = facts.report.exception if facts.own_exception and not facts.signal else None
    fatal = (line.what or line.text for line in facts.fatal)
    if message := next(fatal, error and error.message.partition("\n")[0]):
        return " ".join(_WORD.findall(message[:500])[:_MOST_WORDS])
    frames = (*facts.crash.foreign, *([facts.owner.frame] if facts.owner else ()))
    names = (re.sub(r"<…>|\(…\).*", "", short_name(frame)) for frame in frames)
    function = next((name for name in names if re.fullmatch(r"[\w:~.]{1,100}", name)), None)
    places = function or (facts.owner and facts.owner.package)
    signal = SIGNALS.get(facts.signal or "")
    words = signal.printed[0] if signal and signal.printed else "crash"
    return f"{words} {places}" if places else ""
