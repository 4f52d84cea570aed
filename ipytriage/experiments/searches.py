"""The ways in which `locate` looks for a cause. Each re-runs the cell with one probe, as often as it needs."""

from __future__ import annotations

import functools
import linecache
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..diagnosis.causes import CAUSE_OF_FLAW, at, flaw_sentence
from ..diagnosis.facts import Facts
from ..diagnosis.rewrites.items import Loop, running_loops, with_loops
from ..monitor.native.heap import can_check_heap
from ..options import IsolatedCell
from ..report import BadItem, Cause, Frame, Report
from .probes import jit
from .probes.heap import HeapProbe, Stretch
from .probes.items import WRAPPER, DatasetProbe, LoopProbe
from .probes.journal import Journal
from .probes.references import ReferenceProbe
from .probes.values import ValueProbe
from .rerunner import OutOfTimeError, Probe, Rerunner, describe, ending, rerun_timeout

_MOST_HEAP_RUNS, _MOST_SOUND_RUNS = 14, 3
_LEAST_INTERPRETED = 20.0  # A run with jitted functions as plain Python gets at least this many seconds.
_CHECKS = {
    "sparse-invariants": "torch's check of sparse tensors",
    "launch-blocking": "With synchronous launches, CUDA",
    "anomaly-mode": "Anomaly mode",
}


class NotFoundError(Exception):
    """A search found no cause. The message is a sentence that says what it saw instead."""


class Searches:
    """Each method returns a cause or raises NotFoundError. If it does not apply, it returns None at once."""

    def __init__(
        self, report: Report, rerunner: Rerunner, folder: str, announce: Callable[[str], None]
    ) -> None:
        self._report, self._rerunner, self._folder, self._announce = report, rerunner, folder, announce
        self._facts = Facts(report)
        self._cell = self._with_limit(rerunner.original(report))
        # Each re-run gives the cell's file another name. This maps those names to the one in the report.
        self._files: dict[str | None, str | None] = {}

    def heap(self) -> Cause | None:
        """Find the line that damages the heap. Each run narrows down the stretch of steps for the next."""
        if not self._report.signal or not can_check_heap():
            return None
        stretch, sound_runs = None, 0
        for _ in range(_MOST_HEAP_RUNS):
            where = f" between steps {stretch.good} and {stretch.bad}" if stretch else ""
            run, journal = self._run(
                f"checking the heap{where}", functools.partial(HeapProbe, stretch=stretch)
            )
            if description := journal.get("earlier"):
                detail = f"The heap was damaged before the cell began, so by an earlier one: {description}"
                detail += ". `%triage restart` gives you a sound one"
                return Cause("heap", detail=detail, found_by="re-run")
            if cause := journal.cause():
                return self._in_original_file(cause)
            if damaged := journal.get("damaged"):
                stretch = Stretch(*damaged)
                continue
            self._require_failure(run)
            process, good, last = journal.get(f"progress-{_culprit_pid(run)}") or ("0", 0, 0)
            sound_runs += 1
            if sound_runs == _MOST_SOUND_RUNS and good != last:
                raise NotFoundError("The heap added up wherever it was checked.")
            if good == last:
                raise NotFoundError("The heap added up until the line that crashed began.")
            stretch = Stretch(process, good, last)
        raise NotFoundError("The heap was damaged at another step in each run, as by a race between threads.")

    def references(self) -> Cause | None:
        """Find the line that lowers an object's reference count too far."""
        if not self._report.signal:
            return None
        run, journal = self._run("following reference counts", ReferenceProbe)
        if cause := journal.cause():
            return self._in_original_file(cause)
        self._require_failure(run)
        raise NotFoundError("No object on a line of yours lost references.")

    def value(self) -> Cause | None:
        """Find the line that gave a value its flaw. The cause has no line if the value had it before the cell."""
        evidence = " ".join(line for diagnosis in self._report.diagnoses for line in diagnosis.evidence)
        cited = (flaw for flaw in self._report.flaws if flaw_sentence(flaw) in evidence)
        flaw, target = (
            next((flaw for flaw in cited if flaw.kind != "callback"), None),
            self._report.user_frame,
        )
        if flaw is None or target is None or flaw.kind in ("cut-pointer", "not-inherited"):
            return None
        kind = CAUSE_OF_FLAW.get(flaw.kind, "value")
        names = [variable.name for variable in self._report.variables]
        probe = functools.partial(ValueProbe, flaw=flaw.kind, kind=kind, target=target, names=names)
        run, journal = self._run(f"following `{flaw.name}` back", probe)
        if cause := journal.cause():
            detail = f"{flaw_sentence(flaw)}. {cause.detail}"
            return self._in_original_file(replace(cause, kind=kind, detail=detail, found_by="re-run"))
        self._require_failure(run)
        raise NotFoundError(
            f"{flaw_sentence(flaw)}, but no variable showed that before the line that failed."
        )

    def dataset_item(self) -> Cause | None:
        """Find the dataset's item at which the cell fails, and check that it fails alone and its neighbour not."""
        getter = next((frame for frame in reversed(self._frames()) if frame.function == "__getitem__"), None)
        if getter is None:
            return None
        run, journal = self._run("counting the dataset's items", lambda j: DatasetProbe(j, getter.line, None))
        self._require_failure(run)
        index, name, length = journal.get(f"index-{_culprit_pid(run)}") or (None, None, None)
        if index is None:
            raise NotFoundError("The dataset was not asked for one item by its number.")

        def run_alone(item: int) -> tuple[Report, Journal]:
            return self._run(f"item {item} alone", lambda j: DatasetProbe(j, getter.line, (item, length)))

        run, journal = run_alone(index)
        where, error = f"It failed at item {index} of `{name}`", self._report.exception
        is_same_error = error and not self._report.signal and journal.get("raised") == error.type
        if journal.get("item") is None:
            raise NotFoundError(f"{where}, but a re-run without workers did not come to that dataset.")
        if not is_same_error and (journal.get("passed") or journal.get("raised") or not self._is_same(run)):
            raise NotFoundError(f"{where}, but not with that item alone and no workers.")
        _, control = run_alone(index - 1 if index else 1)
        if not control.get("passed"):
            raise NotFoundError(f"{where}, but so did that item's neighbour.")
        detail = f"Item {index} of `{name}` fails when it is run alone, and its neighbour passes"
        cause = at(self._report.user_frame or getter, "item", detail, journal.get("item"))
        return replace(cause, found_by="re-run", item=BadItem(index, name))

    def loop_item(self) -> Cause | None:
        """Find the item of a loop at which the cell fails, and check that it fails alone and another does not."""
        cell, frames = self._facts.cell, self._facts.cell.frames
        # A DataLoader's worker runs ahead of the loop, so the loop's current item is not the one that killed it.
        is_prefetch = self._facts.stack.has(r"^_worker_loop ")
        loops = running_loops(cell, self._frames() if is_prefetch else frames)

        def wrap(loop: Loop) -> Any:
            return loop.wrapped(f"{WRAPPER}({loops.index(loop)}, {{}}, {loop.is_map})")

        if not loops or (body := with_loops(cell, wrap, loops, ())) is None:
            return None
        counting = self._with_limit(self._rerunner.original(self._report, body))
        run, journal = self._run("counting the items of its loops", lambda j: LoopProbe(j, {}), counting)
        self._require_failure(run)
        found = {number: self._index(number, loop, run, journal) for number, loop in enumerate(loops)}
        places = {number: range(index, index + 1) for number, index in found.items() if index is not None}
        if not places:
            raise NotFoundError("No loop was in the middle of an item.")
        # Where every loop is at its first item, the outermost one's second item has to show that others pass.
        number = next((number for number, place in places.items() if place.start), min(places))
        index, chosen = places[number].start, {key: place for key, place in places.items() if key <= number}
        run, journal = self._run(f"item {index} alone", lambda j: LoopProbe(j, chosen), counting)
        if not self._is_same(run):
            raise NotFoundError(
                f"It failed at item {index} of `{loops[number].source}`, but not with that alone."
            )
        if index == 0 or loops[number].is_map:  # Otherwise the items before it have passed.
            other = index - 1 if index else 1
            control = chosen | {number: range(other, other + 1)}
            run, seen = self._run(f"item {other} alone", lambda j: LoopProbe(j, control), counting)
            if seen.get(f"item-{number}") is None or self._is_same(run):
                raise NotFoundError(f"It failed at item {index}, and no other was seen to pass.")
        detail = f"Item {index} of this loop, counted from 0, fails when it is run alone, and others pass"
        cause = at(self._header(loops[number]), "item", detail, journal.get(f"item-{number}"))
        return replace(cause, found_by="re-run", item=BadItem(index))

    def check(self) -> Cause | None:
        """Re-run the cell in the checking modes of the libraries that it uses, until one raises an error."""
        tried = []
        if self._report.signal and self._facts.libraries(r"/numba/") and self._uses_jit():
            tried.append("numba's bounds check")
            if cause := self._bounds():
                return cause
        for workaround in self._report.workarounds:
            if workaround.cell and (name := _CHECKS.get(workaround.id)):
                tried.append(workaround.id)
                self._announce(workaround.title)
                run = self._rerunner.run(self._with_limit(self._rerunner.parse(workaround.cell)))
                if run.exception and not run.signal and run.user_frame:
                    return self._checked(run, f"{name} says: {_error_of(run)}")
        if tried:
            raise NotFoundError(f"No checking mode raised an error ({', '.join(tried)}).")
        return None

    def _bounds(self) -> Cause | None:
        compiled, _ = self._run("numba's bounds check", lambda _: jit.check_bounds)
        found = compiled if _is_index_error(compiled) else None
        limit = max(_LEAST_INTERPRETED, 5 * (self._report.duration or 0))
        try:
            cell = self._cell.with_options(timeout=limit)
            plain, _ = self._run("the jitted functions as Python", lambda _: jit.interpret, cell)
            found = plain if _is_index_error(plain) else found
        except OutOfTimeError:
            if found is None:
                raise
        if found is None:
            return None
        return self._checked(found, f"With numba's bounds checked (NUMBA_BOUNDSCHECK=1): {_error_of(found)}")

    def _uses_jit(self) -> bool:
        if self._facts.code.mentions(r"jit\b", "numba") or self._facts.has_variable("CPUDispatcher"):
            return True
        return any(diagnosis.code == "jit-out-of-bounds" for diagnosis in self._report.diagnoses)

    def _checked(self, run: Report, detail: str) -> Cause:
        """A workaround's cell has other line numbers, so the line is found again by its text."""
        frame = run.user_frame or Frame("python")
        lines = [line.strip() for line in (self._report.cell or "").split("\n")]
        if frame.file == run.cell_file and frame.source in lines:
            line = frame.line if run.cell == self._report.cell else lines.index(frame.source) + 1
            frame = replace(frame, file=self._report.cell_file, line=line)
        return replace(at(frame, "value", detail), found_by="check")

    def _frames(self) -> list[Frame]:
        """Return the user's frames in the thread that failed."""
        return [frame for frame in self._facts.stack.frames if frame.user]

    def _index(self, number: int, loop: Loop, run: Report, journal: Journal) -> int | None:
        """Return the index of the loop's current item. For a pool, the dead worker's first argument tells it."""
        if not loop.is_map:
            index: int | None = journal.get(f"index-{number}")
            return index
        frames = (f for f in (run.culprit.frames if run.culprit else ()) if f.user and f.locals)
        given = {next(iter(frame.locals.values())) for frame in frames if frame.function != "<module>"}
        items = journal.get(f"mapped-{number}") or ()
        matches = [index for index, summaries in enumerate(items) if given.intersection(summaries)]
        return matches[0] if len(matches) == 1 else None

    def _header(self, loop: Loop) -> Frame:
        """Return a frame for the line on which the loop begins."""
        if loop.part is self._facts.cell:
            return Frame("python", None, self._report.cell_file, loop.items.lineno, loop.source)
        for frame in self._facts.cell.frames:  # The loop is in a function of an earlier cell.
            lines = [line.strip() for line in linecache.getlines(frame.file or "")][: frame.line]
            if loop.source in lines:
                number = len(lines) - lines[::-1].index(loop.source)
                return Frame("python", None, frame.file, number, loop.source)
        return Frame("python", source=loop.source)

    def _with_limit(self, cell: IsolatedCell) -> IsolatedCell:
        """A probe slows the cell, so a timeout stays only if that is how the cell failed."""
        hung = ending(self._report)[0] == "hung"
        return cell.with_options(
            timeout=(cell.options.timeout or rerun_timeout(self._report)) if hung else None
        )

    def _run(
        self, doing: str, make: Callable[[Journal], Probe], cell: IsolatedCell | None = None
    ) -> tuple[Report, Journal]:
        self._announce(doing)
        journal = Journal(tempfile.mkdtemp(dir=self._folder))
        run = self._rerunner.run(cell or self._cell, probe=make(journal))
        self._files[run.cell_file] = self._report.cell_file
        return run, journal

    def _in_original_file(self, cause: Cause) -> Cause:
        return replace(cause, file=self._files.get(cause.file, cause.file))

    def _is_same(self, run: Report) -> bool:
        if run.signal and self._report.signal:  # A worker's death may end a cell in several ways.
            return run.signal == self._report.signal or run.outcome == self._report.outcome == "crashed"
        return ending(run) == ending(self._report)

    def _require_failure(self, run: Report) -> None:
        if not self._is_same(run):
            raise NotFoundError(f"A re-run did not fail in the same way: it {describe(run)}.")


def _culprit_pid(run: Report) -> int | None:
    return run.culprit.pid if run.culprit else None


def _is_index_error(run: Report) -> bool:
    return bool(run.exception and run.exception.type == "IndexError" and not run.signal)


def _error_of(run: Report) -> str:
    return describe(replace(run, outcome="raised", attempts=())).removeprefix("raised ")
