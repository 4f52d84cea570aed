"""Survive native crashes and hangs in Jupyter and IPython, and see what caused them.

    %load_ext ipytriage      # From here on, a cell that dies shows a report and is rolled back.

    %%isolate --timeout 600  # This adds limits, retries and a memory timeline.
    train(model)

Importing this package needs only the standard library. Each part is imported when it is first used.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from .errors import CellCrashed
from .report import Latest, Report

__all__ = ["CellCrashed", "Report", "checkpoint", "explain", "last", "resumable", "try_each"]
__version__ = "0.1.0"

_Item = TypeVar("_Item")


def last() -> Report | None:
    """The report of the last death, isolated cell or pasted trace, whatever its outcome."""
    return Latest.report


def explain(text: str | bytes) -> Report:
    """Read a trace, a log or a saved report, and diagnose it."""
    from .reading import read_any

    Latest.report = read_any([text])
    return Latest.report


def checkpoint() -> None:
    """Keep the isolated cell's state so far. If the cell dies later, your variables go back to this point.

    Outside an isolated cell it does nothing.
    """
    if replay := _replay():
        replay.save()
    elif (runner := sys.modules.get(f"{__name__}.kernel.runner")) and (cell := runner.running_cell()):
        cell.checkpoint()


def resumable(iterable: Iterable[_Item], every: float | None = None) -> Iterator[_Item]:
    """Yield each item, with a checkpoint after each, or at most one in `every` seconds.

    Under `--retry`, a retry goes on after the last checkpoint. Outside an isolated cell it only iterates.
    """
    if every is not None and not (isinstance(every, (int, float)) and every >= 0):
        raise ValueError(
            f"`every` is a number of seconds from 0 up, as in resumable(items, every=60), not {every!r}."
        )
    items: Iterator[_Item] = (
        replay.iterate(iterable, every) if (replay := _replay()) else _with_checkpoints(iterable, every)
    )
    return items


def try_each(iterable: Iterable[_Item]) -> Iterator[_Item]:
    """Run the body of a `for` loop for each item in a fork, and print the items at which it dies or raises.

    What the body prints and does to variables is dropped.
    """
    from . import trying

    return trying.try_each(iterable)


def _with_checkpoints(iterable: Iterable[_Item], every: float | None) -> Iterator[_Item]:
    last = time.monotonic()
    for item in iterable:
        yield item
        if time.monotonic() - last >= (every or 0):
            checkpoint()
            last = time.monotonic()


def _replay() -> Any:
    """Return a fresh child's checkpoints, which go to the kernel as messages. Elsewhere, return None."""
    module = sys.modules.get(f"{__name__}.fresh.child.checkpoints")
    return module and module.Checkpoints.current


def load_ipython_extension(shell: Any) -> None:
    from .kernel.loading import ready_monitor, show_log_problem

    unload_ipython_extension(shell)
    show_log_problem()
    monitor = ready_monitor(shell)
    from .magics import TriageMagics

    magics = TriageMagics(shell)
    shell.register_magics(magics)
    magics.open(monitor)


def unload_ipython_extension(shell: Any) -> None:
    if magics := shell.magics_manager.registry.pop("TriageMagics", None):
        magics.close()
