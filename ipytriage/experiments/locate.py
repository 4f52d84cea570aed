"""Re-run the cell to find the line or the item that caused its failure."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace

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
    """The report with its cause, or with a notice of what was ruled out."""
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
        seen = list(dict.fromkeys(seen)) or [
            "It knows no way to search for the cause of this kind of failure."
        ]
        text = " ".join(["`%triage locate` could not tell where the cause is.", *seen])
        return replace(report, notices=(*notices, Notice(_NOT_LOCATED, (), text)))
    if cause.line:  # So no earlier cell did the damage.
        notices = tuple(notice for notice in notices if notice.code != "damage-may-stay")
    return _with_counts(diagnose(replace(report, cause=cause, notices=notices)), report)


def _plan(report: Report, searches: Searches) -> list[Search]:
    """What the diagnoses point to comes first. Earlier damage can show as any crash, so the rest follows."""
    families = {diagnosis.family for diagnosis in report.diagnoses}
    if families & _NOT_BY_ONE_LINE and report.outcome != "crashed" and report.signal in (None, "SIGKILL"):
        return [searches.dataset_item]
    pointed: list[Search] = [
        *([searches.references] if "refcount" in families else []),
        *([searches.heap] if "heap-corruption" in families else []),
        *([searches.check] if families & {"cuda-assert", "cuda-illegal-access"} else []),
    ]
    every = [searches.dataset_item, searches.value, searches.loop_item, searches.check]
    is_explained = report.diagnoses and report.diagnoses[0].family in _NOT_BY_DAMAGE
    return list(
        dict.fromkeys([*pointed, *every, *([] if is_explained else [searches.heap, searches.references])])
    )


def _try(search: Search, seen: list[str]) -> Cause | None:
    try:
        return search()
    except (NotFoundError, IsolationError, OSError) as error:
        seen.append(str(error))
        return None


def _with_counts(new: Report, old: Report) -> Report:
    """What an earlier verify found stays with its workarounds."""
    counts = {(found.id, found.cell): found.verified for found in old.workarounds}
    diagnoses = (
        replace(
            one, workarounds=tuple(replace(w, verified=counts.get((w.id, w.cell))) for w in one.workarounds)
        )
        for one in new.diagnoses
    )
    return replace(new, diagnoses=tuple(diagnoses))
