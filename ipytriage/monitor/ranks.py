"""Joins the reports of a distributed job's ranks, and names the odd one out."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..common.waits import wait_from_frames
from ..report import Notice, Report, Thread, Wait

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_PEER_LOST = re.compile(
    r"Connection (closed|reset) by peer|Timed out waiting|remote process exit|Broken pipe|Read error"
)


def rank_from_environment(environ: Mapping[str, str]) -> int | None:
    return next((int(environ[name]) for name in _RANK_VARIABLES if environ.get(name, "").isdecimal()), None)


def join_ranks(reports: Sequence[Report]) -> Report:
    """Return the odd rank's report, with every rank's threads. Reports without a rank are numbered in order."""
    if not reports:
        raise ValueError("There are no reports to join. Write them with `ipytriage run --json`.")
    if len(reports) == 1:
        return reports[0]
    ranks = {index if report.rank is None else report.rank: report for index, report in enumerate(reports)}
    if len(ranks) < len(reports):
        raise ValueError("Two of these reports have the same rank. Give the reports of one run of one job.")
    ranks = dict(sorted(ranks.items()))
    odd = _odd_ranks(ranks)
    lead = odd[0] if odd else next(iter(ranks))
    threads = [
        replace(thread, rank=rank, culprit=thread.culprit and rank == lead, wait=_wait(thread, report))
        for rank, report in sorted(ranks.items(), key=lambda item: item[0] != lead)
        for thread in report.threads
    ]
    base = ranks[lead]
    if not _failed_by_itself(base) and any(map(_is_stuck, ranks.values())):
        stopped_by = next((report.stopped_by for report in ranks.values() if report.stopped_by), None)
        base = replace(
            base, outcome="hung", stopped_by=stopped_by, signal=None, exit_code=None, exception=None
        )
    notices = (_summary(ranks, odd), *base.notices)
    return replace(base, threads=tuple(threads), notices=notices, rank=lead if odd else None, diagnoses=())


def _odd_ranks(ranks: dict[int, Report]) -> list[int]:
    """Choose the ranks that failed by themselves, else those outside the collective, else the smallest group."""
    failed = [rank for rank, report in ranks.items() if _failed_by_itself(report)]
    absent = [rank for rank, report in ranks.items() if not _in_collective(report)]
    # A rank that the launcher ended before its frames were read may well have been in the collective.
    seen_absent = [rank for rank in absent if ranks[rank].user_frame or ranks[rank].outcome == "finished"]
    for suspects in (failed, seen_absent, absent):
        if 0 < len(suspects) < len(ranks):
            return sorted(suspects, key=lambda rank: ranks[rank].outcome == "raised")
    groups = sorted(_groups(ranks).values(), key=len)
    return groups[0] if len(groups[0]) < len(groups[-1]) else []


def _failed_by_itself(report: Report) -> bool:
    """When one rank fails, the others lose their connection or get the launcher's SIGTERM."""
    if report.outcome == "raised" or (report.exception and report.signal == "SIGTERM"):
        return not _lost_peer(report)
    return (
        report.signal != "SIGTERM" if report.outcome == "killed" else report.outcome in ("crashed", "exited")
    )


def _lost_peer(report: Report) -> bool:
    return bool(report.exception and _PEER_LOST.search(report.exception.message))


def _is_stuck(report: Report) -> bool:
    return report.outcome == "hung" or _in_collective(report)


def _wait(thread: Thread, report: Report) -> Wait | None:
    """A rank that lost its peer was waiting in the call that raised."""
    return wait_from_frames(thread) if thread.wait is None and _lost_peer(report) else thread.wait


def _in_collective(report: Report) -> bool:
    waits = (_wait(thread, report) for thread in report.threads)
    return any(wait and wait.kind == "collective" for wait in waits)


def _groups(ranks: dict[int, Report]) -> dict[str, list[int]]:
    groups = collections.defaultdict(list)
    for rank, report in ranks.items():
        groups[_ending(report)].append(rank)
    return groups


def _ending(report: Report) -> str:
    frame = report.user_frame
    place = f" at `{frame.source}` (line {frame.line})" if frame and frame.source else ""
    if _in_collective(report):
        return f"waited in a collective{place}"
    if report.outcome == "finished":
        return "finished"
    if not _failed_by_itself(report):
        return f"stood{place}" if place else f"ended ({report.signal or report.outcome})"
    cause = report.signal or (report.exception.type if report.exception else report.exit_code)
    return f"{report.outcome.replace('killed', 'got killed')} ({cause or report.stopped_by}){place}"


def _summary(ranks: dict[int, Report], odd: list[int]) -> Notice:
    groups = sorted(_groups(ranks).items(), key=lambda group: group[1][0] not in odd)
    text = " ".join(f"{_name(members)} {ending}." for ending, members in groups)
    if odd:
        text = f"{_name(odd)} {'is the odd one' if len(odd) == 1 else 'are the odd ones'} out. {text}"
    size = str(next(iter(ranks.values())).environment.get("variables", {}).get("WORLD_SIZE", ""))
    if size.isdecimal() and (missing := [rank for rank in range(min(int(size), 10**6)) if rank not in ranks]):
        text += f" {_name(missing)} left no report."
    return Notice("odd-rank" if odd else "ranks", tuple(f"rank {rank}" for rank in odd), text)


def _name(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    shown = ", ".join(numbers[:8]) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
    return f"Rank {shown}" if len(numbers) == 1 else f"Ranks {shown}"
