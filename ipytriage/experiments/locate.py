"""`%triage locate` re-runs the cell to find the line or the item that caused its failure."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace

from ..common.logs import log
from ..diagnosis import diagnose
from ..fresh import IsolationError
from ..report import Cause, Notice, Report
from .rerunner import OutOfTimeError, Progress, Rerunner
from .searches import NotFoundError, Searches

_NOT_LOCATED = "not-located"
_NOT_BY_ONE_LINE = {
    *("host-oom", "cuda-oom", "file-descriptors", "shared-memory", "resource-limit"),
    *("deadlock", "fork-unsafe", "collective-hang"),
}
_NOT_BY_DAMAGE = {"stack-overflow", "illegal-instruction", "arithmetic-fault", "bus-error"}

Search = Callable[[], Cause | None]


def locate(report: Report, rerunner: Rerunner, progress: Progress) -> Report:
    """Return the report with its cause, or with a notice of what was ruled out."""
    seen: list[str] = []
    cause = report.cause
    with tempfile.TemporaryDirectory(prefix="ipytriage-", ignore_cleanup_errors=True) as folder:
        searches = Searches(report, rerunner, folder, lambda text: progress(rerunner.runs, 0, text))
        plan = [] if cause and cause.line else _plan(report, searches)
        try:
            while plan and not (cause and (cause.line or cause.item or cause.kind == "heap")):
                cause = _try(plan.pop(0), seen) or cause
            if cause and cause.found_by != "check" and cause.kind in ("value", "item", "heap"):
                checked = _try(searches.check, [])
                if checked and checked.detail not in cause.detail:
                    place = f", at `{checked.source}`" if checked.source not in (None, cause.source) else ""
                    cause = replace(cause, detail=f"{cause.detail}. {checked.detail}{place}")
        except OutOfTimeError:
            seen.append(
                f"The {rerunner.budget:.0f} s ran out. Give more with `%triage locate --budget SECONDS`."
            )
        except KeyboardInterrupt:
            seen.append("It was stopped.")
    notices = tuple(notice for notice in report.notices if notice.code != _NOT_LOCATED)
    if cause is None:
        why = (
            " ".join(dict.fromkeys(seen))
            or "It knows no way to search for the cause of this kind of failure."
        )
        text = f"`%triage locate` could not tell where the cause is. {why}"
        return replace(report, notices=(*notices, Notice(_NOT_LOCATED, (), text)))
    if cause.line:  # The cause is in this cell, so the warning that an earlier one did the damage is wrong.
        notices = tuple(notice for notice in notices if notice.code != "damage-may-stay")
    return _with_counts(diagnose(replace(report, cause=cause, notices=notices)), report)


def _plan(report: Report, searches: Searches) -> list[Search]:
    """Put first the searches that the diagnoses point to. The others follow, since damage can show as any crash."""
    families = {diagnosis.family for diagnosis in report.diagnoses}
    if families & _NOT_BY_ONE_LINE and report.outcome != "crashed" and report.signal in (None, "SIGKILL"):
        return [searches.dataset_item]
    pointed: list[Search] = [
        *([searches.references] if "refcount" in families else []),
        *([searches.heap] if "heap-corruption" in families else []),
        *([searches.check] if families & {"cuda-assert", "cuda-illegal-access"} else []),
    ]
    every = [searches.dataset_item, searches.value, searches.loop_item, searches.check]
    if not (report.diagnoses and report.diagnoses[0].family in _NOT_BY_DAMAGE):
        every += [searches.heap, searches.references]
    return list(dict.fromkeys([*pointed, *every]))


def _try(search: Search, seen: list[str]) -> Cause | None:
    try:
        return search()
    except (NotFoundError, IsolationError, OSError) as error:
        log("the search %s ended with %s", search.__name__, type(error).__name__)
        seen.append(str(error))
        return None


def _with_counts(new: Report, old: Report) -> Report:
    """Diagnosing again makes new workarounds, so copy the results of an earlier verify to them."""
    counts = {(found.id, found.cell): found.verified for found in old.workarounds}
    diagnoses = (
        replace(
            one, workarounds=tuple(replace(w, verified=counts.get((w.id, w.cell))) for w in one.workarounds)
        )
        for one in new.diagnoses
    )
    return replace(new, diagnoses=tuple(diagnoses))
