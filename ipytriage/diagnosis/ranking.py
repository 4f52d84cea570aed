"""Runs the catalogue over a report, and puts first causes before their consequences."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ..common.logs import log
from ..report import Cause, Confidence, Diagnosis, Report
from . import causes
from .catalogue import CATALOGUE
from .entry import Depth, Entry, Explains, Finding
from .facts import Facts
from .leads import with_leads
from .prose import Voice
from .remedy import workarounds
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
    """An entry whose rule has matched."""

    entry: Entry
    finding: Finding
    is_tentative: bool = False  # The entry is a known signature whose own confidence is "possible".

    @property
    def is_secondhand(self) -> bool:
        """Whether the message is one that a person reports, and not one that a program printed."""
        return self.finding.hit is not None and self.finding.hit.voice is Voice.PERSON

    @property
    def is_weak(self) -> bool:
        return self.finding.confidence == "possible"

    @property
    def weakened(self) -> _Match:
        return _Match(self.entry, replace(self.finding, confidence="possible"))

    @property
    def confidence(self) -> Confidence:
        """The confidence in the cause, which may be lower than the confidence that the message was there."""
        most: Confidence = self.entry.explains.value
        return max(self.finding.confidence, most, key=_SURE_FIRST.index)


def with_diagnoses(report: Report) -> Report:
    if report.cause is None and _is_ordinary_exception(report):
        return replace(report, diagnoses=())
    facts = Facts(report)
    ranked = _in_families(sorted(_matches(facts), key=lambda match: _order(match, facts)))
    matches = _without_redundant(_tentative_first(ranked))
    log("matched %s, and kept %s", [one.entry.code for one in ranked], [one.entry.code for one in matches])
    cause = report.cause or (_cause(matches[0], facts) if matches and facts.live else None)
    diagnoses = [_diagnosis(match, facts) for match in matches[:_MOST_DIAGNOSES]]
    main = 1 if len(matches) > 1 and matches[0].is_tentative else 0
    if matches and matches[main].entry.explains is not Explains.CAUSE:
        diagnoses[main] = with_leads(diagnoses[main], facts)
    if cause and diagnoses:
        sentence = f"The cause is at `{cause.source}`. {cause.detail}" if cause.source else cause.detail
        others = (line for line in diagnoses[0].evidence if line not in cause.detail)
        diagnoses[0] = replace(diagnoses[0], evidence=(sentence, *others))
    return replace(report, diagnoses=tuple(diagnoses), cause=cause)


def _cause(best: _Match, facts: Facts) -> Cause | None:
    if best.finding.flaw:
        return None if best.is_weak else causes.cause_of_flaw(best.finding.flaw, facts)
    return causes.cause_of_memory(facts) if best.entry.family in ("host-oom", "cuda-oom") else None


def _in_families(matches: list[_Match]) -> list[_Match]:
    """A bad value shows as a segfault, an abort, a worker's death or a hang, and its diagnosis takes that family."""
    plain = next((match for match in matches if not match.finding.takes_family and not match.is_weak), None)
    return [
        _Match(replace(match.entry, family=plain.entry.family), match.finding)
        if plain and match.finding.takes_family
        else match
        for match in matches
    ]


def _tentative_first(matches: list[_Match]) -> list[_Match]:
    """Put a tentative signature before "the cause is unknown", because it says more."""
    if matches and matches[0].entry.explains is Explains.SYMPTOM:
        return sorted(matches, key=lambda match: not match.is_tentative)
    return matches


def _is_ordinary_exception(report: Report) -> bool:
    """Judge a cell's own exception by itself, whatever the cell printed before it."""
    if report.origin == "trace" or report.outcome != "raised" or report.signal:
        return False
    return not _matches(Facts(replace(report, output=(), message=None)))


def _matches(facts: Facts) -> list[_Match]:
    findings = ((entry, entry.rule(facts)) for entry in (*SIGNATURES, *CATALOGUE))
    matches = [_discounted(entry, finding, facts) for entry, finding in findings if finding]
    raised = facts.exception_line
    early = [match for match in matches if match.finding.hit and match.finding.hit.line < (raised or 0)]
    if not early:
        return matches
    # The program may have survived what a paste shows before its exception.
    later = _matches(Facts(replace(facts.report, output=tuple(facts.text.lines[raised:]), message=None)))
    survived = [match for match in early if not any(_can_follow(other.entry, match.entry) for other in later)]
    return [match.weakened if match in survived else match for match in matches]


def _can_follow(effect: Entry, cause: Entry) -> bool:
    is_first_cause = effect.explains is Explains.CAUSE and effect.depth >= Depth.CAUSE
    return effect.family == cause.family or not is_first_cause


def _discounted(entry: Entry, finding: Finding, facts: Facts) -> _Match:
    """Lower the confidence in a message that the program survived, or that only a person reports."""
    match = _Match(entry, finding, entry.depth == Depth.KNOWN and finding.confidence == "possible")
    silent = facts.live and facts.signal in _SILENT_SIGNALS and facts.report.outcome != "raised"
    if silent and finding.hit and finding.hit.line >= facts.ending_lines:
        return match.weakened
    if match.is_secondhand and finding.confidence == "certain":
        return _Match(entry, replace(finding, confidence="likely"))
    return match


def _order(match: _Match, facts: Facts) -> tuple[bool, bool, float, int]:
    """Rank firm before weak, a trace before what its author says, deep before shallow, and early before late."""
    outweighed = match.is_secondhand and bool(facts.crash.frames)
    depth = (match.finding.depth or match.entry.depth) - 1.5 * match.is_secondhand
    hit = match.finding.hit
    return match.is_weak, outweighed, -depth, hit.line if hit else -1


def _without_redundant(matches: list[_Match]) -> list[_Match]:
    real = [match for match in matches if match.entry.depth > Depth.FALLBACK]
    if all(match.is_weak for match in real):
        fallback = [match for match in matches if match.entry.depth == Depth.FALLBACK][:1]
        real = [match for match in matches if match in real or match in fallback]
    kept: list[_Match] = []
    for match in real:
        if not any(_makes_redundant(earlier, match) for earlier in kept):
            kept.append(match)
    return kept


def _makes_redundant(first: _Match, second: _Match) -> bool:
    """Whether the second match has nothing to add to the first."""
    explains, same_family = second.entry.explains, first.entry.family == second.entry.family
    if first.finding.evidence[0] == second.finding.evidence[0] and (same_family or not first.is_weak):
        return True
    if same_family and (second.entry.depth <= Depth.GENERAL or first.entry.depth == Depth.KNOWN):
        return True
    if same_family and second.entry.next_step and second.entry.next_step in (first.entry.next_step or ""):
        return True
    if first.is_weak or first.is_secondhand or second.finding.flaw:
        return False
    if first.confidence == "certain":
        return second.confidence != "certain"
    if first.entry.explains is Explains.CAUSE:
        return explains is not Explains.CAUSE or second.entry.depth <= Depth.GENERAL
    only_ended = explains is Explains.SYMPTOM or second.entry.family in _WAYS_TO_END
    return only_ended and first.entry.explains is Explains.MECHANISM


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
        workarounds=workarounds(entry.remedies, facts),
        explanation=entry.explanation,
        next_step=" ".join(steps) or None,
        source=entry.source,
    )
