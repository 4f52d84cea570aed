"""Gives access to the last death: a debugger in its frames, and its variables."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..fresh.isolator import with_notices
from ..fresh.scope import scope_of
from ..monitor import is_user_file
from ..monitor.agent.source import user_files
from ..monitor.agent.summaries import is_library_instance, summarize
from ..report import Frame, Notice, Report
from ..state import StateError
from ..state.handlers.opaque import Placeholder
from . import references

_NONE_KEPT = "There is no copy of the cell as it was at its death, because {}."
_HEAP = "The heap was damaged at the death, so variables kept from it may be too. Check them before you rely on them."
_HALF_DONE = "It died in the middle of {}, so in variables kept from the death {}."
_STEPS = (
    ("step", "optim", "an optimiser's step", "some weights may be updated and others not"),
    ("backward", "autograd", "backward()", "the gradients are incomplete. Call zero_grad() before you go on"),
    ("load_state_dict", "torch", "load_state_dict()", "some weights may be loaded and others not"),
)


class PostMortemError(Exception):
    """`%debug` or `%triage keep` did nothing. The message says why."""


class LastDeath:
    def __init__(self, shell: Any, keeper: Callable[[], int]) -> None:
        """`keeper` returns the kernel's first pid, after which the post-mortem copies are named."""
        self._shell, self._keeper = shell, keeper
        self.death: Report | None = None
        # If this is False, the failure was an exception, whose frames IPython has.
        self.is_debuggable = False
        self._had_copy = False
        self._error = 0  # The id of that exception. A reference to it would keep its frames' memory.

    def record(self, report: Report, died: bool, error: BaseException | None) -> Report:
        """Record a report, and end the post-mortem copies that it does not need. Without a copy, nothing is keepable.

        A plain exception, such as a typing mistake in the next cell, does not count as the next failure.
        """
        has_failed = report.outcome != "finished" and (died or bool(report.signal or report.diagnoses))
        if sys.platform != "linux" or not (has_failed or report.attempts or report.notices):
            return replace(report, keepable={})
        from ..postmortem import addresses

        if has_failed:
            self.death, self._error = report, id(error)
        wanted = {_own_pid(self.death), _debugged_pid(self.death)} if self.death else set()
        addresses.release(self._keeper(), but=wanted)
        present = addresses.copies(self._keeper()) & wanted
        if not (has_failed and died and _own_pid(report) in present):
            report = replace(report, keepable={})
        if has_failed:
            self._had_copy = bool(present)
            self.is_debuggable = died or bool(present or report.signal)
            self.death = report = with_notices(report, *(_risks(report) if report.keepable else ()))
        return report

    def close(self) -> None:
        if self.death:
            from ..postmortem import addresses

            addresses.release(self._keeper())

    def debug(self) -> None:
        report = self._last_death()
        from ..postmortem import debugger, requests

        try:
            debugger.debug(self._keeper(), _debugged_pid(report) or 0, _as_compiled(report))
        except requests.NoCopyError:
            raise PostMortemError(self._why_none(report)) from None

    def keep(self, names: Sequence[str]) -> list[Notice]:
        """Bind these variables as they were at the death. The first notice says what was kept."""
        if not names:
            worth = self.death.keepable if self.death else ()
            raise PostMortemError(
                f"Name the variables to keep, as in `%triage keep {' '.join(worth) or 'model'}`."
            )
        if wrong := [name for name in names if not name.isidentifier()]:
            raise PostMortemError(
                f"{wrong[0]!r} is not the name of a variable. Keep the whole variable that holds it."
            )
        report, namespace = self._last_death(), self._shell.user_ns
        if report.state == "committed":
            return self._keep_from_traceback(names)
        from ..postmortem import keeping, requests

        try:
            kept = keeping.take(self._keeper(), _own_pid(report) or 0, self._shell, scope_of, names)
        except requests.NoCopyError:
            raise PostMortemError(self._why_none(report)) from None
        except StateError as failure:
            raise PostMortemError(f"Nothing was kept. {failure}") from None
        notices, refused = [], set()
        for error, (name,) in kept.problems:
            is_refused = error.remedy == keeping.ON_GPU or type(kept.values[name]) is Placeholder
            refused |= {name} if is_refused else set()
            if error.code != "graph-cut":
                ending = "so it was not kept" if is_refused else "which did not come with it"
                remedy = error.remedy if error.remedy == keeping.ON_GPU else ""
                notices.append(
                    Notice("not-kept", (name,), f"`{name}` held {error.what}, {ending}. {remedy}".strip())
                )
        taken = {name: value for name, value in kept.values.items() if name not in refused}
        if not taken.keys() & set(names):
            raise PostMortemError(" ".join(dict.fromkeys(notice.text for notice in notices)))
        old = {name: namespace[name] for name in taken if name in namespace}
        namespace.update(taken)
        listed = ", ".join(
            f"`{name}` ({summarize(taken[name], name=name)})" for name in names if name in taken
        )
        others = ", ".join(f"`{name}`" for name in taken if name not in names)
        text = f"Kept from the death: {listed}." + (others and f" The dead cell's {others} came too.")
        risks = _risks(report, kept.is_heap_damaged)
        return [
            Notice("kept", (), text),
            *dict.fromkeys(notices),
            *_left_behind(old, taken, namespace),
            *risks,
        ]

    def _keep_from_traceback(self, names: Sequence[str]) -> list[Notice]:
        """Keep variables of a cell that only raised. It has lost only the locals of the functions that it was in."""
        error, namespace = getattr(sys, "last_value", None), self._shell.user_ns
        steps = traceback.walk_tb(error.__traceback__) if error and id(error) == self._error else ()
        frames = [frame for frame, _ in steps if is_user_file(frame.f_code.co_filename)]
        found = {name: value for frame in reversed(frames) for name, value in frame.f_locals.items()}
        if missing := [name for name in names if name not in namespace and name not in found]:
            raise PostMortemError(
                f"Nothing was kept. There is no variable `{missing[0]}`, nor one in the last traceback."
            )
        new = {name: found[name] for name in names if name not in namespace}
        namespace.update(new)
        taken = ", ".join(f"`{name}`" for name in new)
        text = "The cell raised and did not die, so its changes to your variables are there already."
        return [Notice("kept", (), text + (taken and f" Kept from its functions: {taken}."))]

    def _last_death(self) -> Report:
        if self.death is None:
            raise PostMortemError(
                "No cell has died in this kernel. A cell that raises or is stopped keeps its changes by itself."
                if sys.platform == "linux"
                else _NONE_KEPT.format("that needs Linux")
            )
        return self.death

    def _why_none(self, report: Report) -> str:
        if self._had_copy:
            why = "it was dropped when memory ran short"
        elif any(notice.code == "no-trace" for notice in report.notices):
            why = "the process was not traced"
        elif report.stopped_by == "memory-limit":
            why = "it would have held memory that the next cell needs"
        elif report.outcome in ("raised", "interrupted") and not (report.signal or report.stopped_by):
            why = "the cell raised in another process, whose changes were discarded"
        elif report.outcome == "exited" or (report.exit_code is not None and not report.signal):
            why = "the process exited, which leaves no moment to take one"
        elif report.outcome == "crashed" and not report.signal:
            why = "the error left the GPU unusable, and no fault stopped the process"
        elif report.outcome == "killed" or report.signal == "SIGKILL":
            why = f"{report.signal} ends a process at once"
        else:
            why = "the process was too damaged to make one, or memory was short"
        return f"{_NONE_KEPT.format(why)} `ipytriage.checkpoint()` keeps a cell's work through any death."


def _as_compiled(report: Report) -> Frame | None:
    """Return the user's frame as Python has it. An isolated cell was compiled in a file that has its header too."""
    frame = report.user_frame
    if frame and frame.line and frame.file and frame.file == report.cell_file:
        for file in user_files([]) if report.cell_offset else ():
            if linecache.getlines(file)[report.cell_offset :] == linecache.getlines(frame.file):
                return replace(frame, file=file, line=frame.line + report.cell_offset)
    return frame


def _own_pid(report: Report) -> int | None:
    return next((thread.pid for thread in report.threads if thread.role == "child"), None)


def _debugged_pid(report: Report) -> int | None:
    """Return the pid of the process whose line the report shows."""
    frame = report.user_frame
    threads = (thread for thread in report.threads if any(one is frame for one in thread.frames))
    return next((thread.pid for thread in threads), report.culprit.pid if report.culprit else None)


def _risks(report: Report, is_heap_damaged: bool = False) -> Iterator[Notice]:
    if is_heap_damaged or any(found.family in ("heap-corruption", "refcount") for found in report.diagnoses):
        yield Notice("keep-damaged", (), _HEAP)
    frames = [frame for thread in report.threads if thread.role == "child" for frame in thread.frames]
    for function, folder, what, result in _STEPS:
        if any(frame.function == function and f"/{folder}/" in (frame.file or "") for frame in frames):
            yield Notice("keep-half-done", (), _HALF_DONE.format(what, result))


def _left_behind(old: dict[str, Any], taken: Collection[str], namespace: dict[str, Any]) -> Iterator[Notice]:
    """Warn of variables that still refer to a replaced object, such as an optimiser of a model that was kept."""
    replaced = {
        id(found): name
        for name, value in old.items()
        for found in references.reachable(value, namespace)
        if is_library_instance(found, "torch.nn", "Parameter") or (found is value and _is_mutable(found))
    }
    others = {name: value for name, value in namespace.items() if name not in taken and name[:1] != "_"}
    others = {name: value for name, value in others.items() if name not in ("In", "Out")}
    holders = (
        references.holders(others, namespace, lambda found: replaced.get(id(found)), ()) if replaced else {}
    )
    for name, users in holders.items():
        listed = ", ".join(f"`{user}`" for user in users)
        command = " ".join(["%triage keep", *old, *users])
        text = (
            f"{listed} still refer{'s' * (len(users) == 1)} to the old `{name}`. To bind them: `{command}`."
        )
        yield Notice("keep-unbound", tuple(users), text)


def _is_mutable(value: Any) -> bool:
    return not issubclass(type(value), (type(None), bool, int, float, complex, str, bytes, tuple, type))
