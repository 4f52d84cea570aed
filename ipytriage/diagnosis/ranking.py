"""Runs the catalogue over a report and puts first causes before their echoes."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

from ..report import Cause, Confidence, Diagnosis, Report
from . import causes
from .catalogue import CATALOGUE
from .entry import Depth, Entry, Finding, Tells
from .facts import Facts
from .leads import with_leads
from .prose import Voice
from .remedy import Workshop
from .signatures import SIGNATURES

_MOST_DIAGNOSES = 4
_WAYS_TO_END = ("native-exit", "cpp-exception")
_SURE_FIRST = ("certain", "likely", "possible")
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")
_RUN_AGAIN = "Run the cell again with ipytriage protecting it, for a report that can search for the cause."
# Nothing is printed before these signals, so an error in the output is one that the program survived.
_SILENT_SIGNALS = ("SIGSEGV", "SIGILL", "SIGFPE", "SIGKILL")


@dataclass(frozen=True)
class _Match:
    entry: Entry
    finding: Finding
    is_hunch: bool = False  # A known signature that fits, and that claims no more than to be possible.

    @property
    def hearsay(self) -> bool:
        return self.finding.hit is not None and self.finding.hit.voice is Voice.PERSON

    @property
    def follows(self) -> bool:
        return self.finding.follows or self.finding.flaw is not None

    @property
    def weak(self) -> bool:
        return self.finding.confidence == "possible"

    @property
    def weakened(self) -> _Match:
        return _Match(self.entry, dataclasses.replace(self.finding, confidence="possible"))

    @property
    def confidence(self) -> Confidence:
        """In the cause, however sure it is that the message or the signal was there."""
        most: Confidence = self.entry.tells.value
        return max(self.finding.confidence, most, key=_SURE_FIRST.index)


def with_diagnoses(report: Report) -> Report:
    if report.cause is None and _is_ordinary_exception(report):
        return dataclasses.replace(report, diagnoses=())
    facts = Facts(report)
    matches = _without_redundant(
        _hunch_first(_in_families(sorted(_matches(facts), key=lambda match: _order(match, facts))))
    )
    cause = report.cause or (_cause(matches[0], facts) if matches and facts.live else None)
    diagnoses = [_diagnosis(match, facts) for match in matches[:_MOST_DIAGNOSES]]
    main = int(len(matches) > 1 and matches[0].is_hunch)
    if matches and matches[main].entry.tells is not Tells.CAUSE:
        diagnoses[main] = with_leads(diagnoses[main], facts)
    if cause and diagnoses:
        told = f"The cause is at `{cause.source}`. {cause.detail}" if cause.source else cause.detail
        others = (line for line in diagnoses[0].evidence if line not in cause.detail)
        diagnoses[0] = dataclasses.replace(diagnoses[0], evidence=(told, *others))
    return dataclasses.replace(report, diagnoses=tuple(diagnoses), cause=cause)


def _cause(best: _Match, facts: Facts) -> Cause | None:
    if best.finding.flaw:
        return None if best.weak else causes.cause_of_flaw(best.finding.flaw, facts)
    return causes.cause_of_memory(facts) if best.entry.family in ("host-oom", "cuda-oom") else None


def _in_families(matches: list[_Match]) -> list[_Match]:
    """A bad value shows as a segfault, an abort, a worker's death or a hang, and its diagnosis takes that family."""
    plain = next((match for match in matches if not match.follows and not match.weak), None)
    return [
        _Match(dataclasses.replace(match.entry, family=plain.entry.family), match.finding)
        if plain and match.follows
        else match
        for match in matches
    ]


def _hunch_first(matches: list[_Match]) -> list[_Match]:
    """A possible cause says more than "the cause is unknown", which then follows it."""
    if matches and matches[0].entry.tells is Tells.SYMPTOM:
        return sorted(matches, key=lambda match: not match.is_hunch)
    return matches


def _is_ordinary_exception(report: Report) -> bool:
    """A cell's own exception is judged by itself, whatever the cell printed before it."""
    if report.origin == "trace" or report.outcome != "raised" or report.signal:
        return False
    return not _matches(Facts(dataclasses.replace(report, output=(), message=None)))


def _matches(facts: Facts) -> list[_Match]:
    findings = ((entry, entry.rule(facts)) for entry in (*SIGNATURES, *CATALOGUE))
    matches = [_tempered(entry, finding, facts) for entry, finding in findings if finding]
    raised = facts.exception_line
    early = [match for match in matches if match.finding.hit and match.finding.hit.line < (raised or 0)]
    if not early:
        return matches
    # The program may have survived what a paste shows before its exception.
    later = _matches(
        Facts(dataclasses.replace(facts.report, output=tuple(facts.text.lines[raised:]), message=None))
    )
    survived = [match for match in early if not any(_can_follow(other.entry, match.entry) for other in later)]
    return [match.weakened if match in survived else match for match in matches]


def _can_follow(effect: Entry, cause: Entry) -> bool:
    return effect.family == cause.family or effect.tells is not Tells.CAUSE or effect.depth < Depth.CAUSE


def _tempered(entry: Entry, finding: Finding, facts: Facts) -> _Match:
    match = _Match(entry, finding, entry.depth == Depth.KNOWN and finding.confidence == "possible")
    silent = facts.live and facts.signal in _SILENT_SIGNALS and facts.report.outcome != "raised"
    if silent and finding.hit and finding.hit.line >= facts.ending_lines:
        return match.weakened
    if match.hearsay and finding.confidence == "certain":
        return _Match(entry, dataclasses.replace(finding, confidence="likely"))
    return match


def _order(match: _Match, facts: Facts) -> tuple[bool, bool, float, int]:
    """Firm before weak, a trace before what its author says, deep before shallow, early before late."""
    outweighed = match.hearsay and bool(facts.crash.frames)
    depth = (match.finding.depth or match.entry.depth) - 1.5 * match.hearsay
    hit = match.finding.hit
    return match.weak, outweighed, -depth, hit.line if hit else -1


def _without_redundant(matches: list[_Match]) -> list[_Match]:
    real = [match for match in matches if match.entry.depth > Depth.FALLBACK]
    if not any(not match.weak for match in real):
        fallback = [match for match in matches if match.entry.depth == Depth.FALLBACK][:1]
        real = [match for match in matches if match in real or match in fallback]
    kept: list[_Match] = []
    for match in real:
        if not any(_explains(earlier, match) for earlier in kept):
            kept.append(match)
    return kept


def _explains(first: _Match, second: _Match) -> bool:
    """Whether the second has nothing to add to the first."""
    tells, is_kin = second.entry.tells, first.entry.family == second.entry.family
    if first.finding.evidence[0] == second.finding.evidence[0] and (is_kin or not first.weak):
        return True
    if is_kin and (second.entry.depth <= Depth.GENERAL or first.entry.depth == Depth.KNOWN):
        return True
    if is_kin and second.entry.next_step and second.entry.next_step in (first.entry.next_step or ""):
        return True
    if first.weak or first.hearsay or second.finding.flaw:
        return False
    if first.confidence == "certain":
        return second.confidence != "certain"
    if first.entry.tells is Tells.CAUSE:
        return tells is not Tells.CAUSE or second.entry.depth <= Depth.GENERAL
    only_ended = tells is Tells.SYMPTOM or second.entry.family in _WAYS_TO_END
    return only_ended and first.entry.tells is Tells.MECHANISM


def _diagnosis(match: _Match, facts: Facts) -> Diagnosis:
    entry = match.entry
    steps = list(filter(facts.platform.fits, _SENTENCE_END.split(entry.next_step or "")))
    if facts.report.origin == "black-box":  # No command can re-run the cell of a kernel that is gone.
        steps = [_RUN_AGAIN if "%triage" in step else step for step in steps]
    return Diagnosis(
        code=entry.code,
        family=entry.family,
        title=entry.title,
        confidence=match.confidence,
        evidence=match.finding.evidence,
        workarounds=Workshop(facts).workarounds(entry.remedies),
        explanation=entry.explanation,
        next_step=" ".join(steps) or None,
        source=entry.source,
    )
