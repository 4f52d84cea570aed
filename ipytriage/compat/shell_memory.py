"""Copies what an IPython shell remembers of its session, such as its history, to another shell."""

from __future__ import annotations

import linecache
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..common.logs import suppress
from .checks import UnsupportedVersionError, private, require
from .ipython_shell import current_shell, plain_traits

_LAST_INPUTS = ("_i00", "_i", "_ii", "_iii")
_LAST_RESULTS = ("_", "__", "___")
_RELOAD_MAGIC = re.compile(r"run_line_magic\('(autoreload|aimport)', '([^'\\]+)'\)")


@dataclass(frozen=True)
class RunningCell:
    raw: str
    source: str  # The text, with its magics turned into calls.
    file: str
    number: int
    is_stored: bool  # Whether it is in the history.

    @classmethod
    def of(cls, shell: Any) -> RunningCell | None:
        """Return the outermost cell on this thread's stack."""
        for frame in reversed(list(frames_of(shell, "run_cell_async"))):
            if "cell_name" in (known := frame.f_locals):
                number = known["result"].execution_count or shell.execution_count
                return cls(
                    known["raw_cell"], known["cell"], known["cell_name"], number, known["store_history"]
                )
        return None

    def take_back(self, shell: Any) -> None:
        """Leave the shell as it was just before this cell, which is about to be given to it again."""
        history = shell.history_manager
        if self.is_stored:
            shell.execution_count = self.number
            del history.input_hist_parsed[-1], history.input_hist_raw[-1]
            history._i00, history._i, history._ii = history._i, history._ii, history._iii


def frames_of(shell: Any, method: str) -> Iterator[types.FrameType]:
    """Yield the calls of one of the shell's methods that are on this thread's stack, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == method and frame.f_locals.get("self") is shell:
            yield frame
        frame = frame.f_back


@dataclass(frozen=True)
class ShellMemory:
    """The part of a session that is plain data. The cells' results travel with the variables; see `results`."""

    session: int
    parsed: list[str]
    raw: list[str]
    folders: list[Any]
    last_inputs: list[str]
    sources: dict[str, Any]  # linecache's entries for the cells.
    extensions: list[str]
    traits: dict[str, dict[str, Any]]  # What `%config` sets, by the class's name.
    gui: str | None  # The event loop's name, as `%gui` takes it.

    @classmethod
    def of(cls, shell: Any) -> ShellMemory:
        history = shell.history_manager
        cached = linecache.cache.copy().items()
        cells = getattr(linecache, "_ipython_cache", {})  # IPython 7 restores the cache from this.
        loaded = shell.extension_manager.loaded
        return cls(
            history.session_number,
            list(history.input_hist_parsed),
            list(history.input_hist_raw),
            list(history.dir_hist),
            [private("IPython", history, name) for name in _LAST_INPUTS],
            {file: entry for file, entry in cached if len(entry) == 4 and entry[1] is None} | cells,
            [name for name in sys.modules.copy() if name in loaded],
            {type(owner).__name__: _configured_traits(owner) for owner in shell.configurables},
            getattr(shell, "active_eventloop", None),
        )

    def give_history(self, shell: Any) -> None:
        history = shell.history_manager
        history.session_number = self.session
        history.input_hist_parsed[:], history.input_hist_raw[:] = self.parsed, self.raw
        history.dir_hist[:] = self.folders
        for name, text in zip(_LAST_INPUTS, self.last_inputs, strict=True):
            setattr(history, name, text)
        linecache.cache.update(self.sources)
        getattr(linecache, "_ipython_cache", {}).update(self.sources)

    def give_traits(self, shell: Any) -> None:
        """Configure the magics and the completer. The other traits describe the process, or have been set already."""
        for owner in (*shell.magics_manager.registry.values(), shell.Completer):
            for name, value in self.traits.get(type(owner).__name__, {}).items():
                if getattr(owner, name, value) != value:
                    setattr(owner, name, value)

    def give_reloading(self, shell: Any) -> None:
        """autoreload keeps its mode where no setting shows it, so its magics are run again."""
        for name, line in _RELOAD_MAGIC.findall("\n".join(self.parsed)):
            if magic := shell.find_line_magic(name):
                with suppress(Exception):  # The user saw this error when the line first ran.
                    magic(line)


def own_containers(shell: Any) -> dict[str, object]:
    """Return the containers that variables refer to, and of which each shell keeps its own."""
    history = shell.history_manager
    return {"In": history.input_hist_parsed, "Out": history.output_hist, "folders": history.dir_hist}


def results(shell: Any) -> list[Any]:
    history = shell.history_manager
    last = [getattr(shell.displayhook, name) for name in _LAST_RESULTS]
    return [dict(history.output_hist), dict(history.output_hist_reprs), last]


def give_results(shell: Any, given: list[Any]) -> None:
    outputs, texts, last = given
    shell.history_manager.output_hist.update(outputs)
    shell.history_manager.output_hist_reprs.update(texts)
    for name, value in zip(_LAST_RESULTS, last, strict=True):
        setattr(shell.displayhook, name, value)


def _configured_traits(owner: Any) -> dict[str, Any]:
    """Only the traits that have a value are read, since reading another would compute its default."""
    values = vars(owner).get("_trait_values", {})
    return plain_traits(owner, values.keys() & owner.trait_names(config=True)) if values else {}


def self_test() -> None:
    shell = current_shell()
    require("IPython", shell, "_trait_values")
    results(shell)
    cell = RunningCell.of(shell)
    if cell is None or cell.file not in ShellMemory.of(shell).sources:
        raise UnsupportedVersionError.of("IPython", "the running cell cannot be found")
