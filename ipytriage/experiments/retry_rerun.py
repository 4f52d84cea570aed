"""A re-run with `--retry`. Its checkpoints need a kernel to hold them, so a child plays the kernel's part."""

import os
import pickle
from typing import Any, NoReturn

from ..fresh import IsolatedCell, IsolationError
from ..kernel.program import Program, finish_now
from ..kernel.runner import Runner
from ..monitor import Monitor
from ..report import Report


def cast(cell: IsolatedCell, python: str, folder: str) -> IsolatedCell:
    """The cell that runs `cell` with its retries. `python` is its body with the magics made calls."""
    with open(path := os.path.join(folder, "cell"), "wb") as file:
        pickle.dump(cell, file)
    # `play` never returns. The body follows it only so that its variables are sent to the child.
    body = f"from {__name__} import play as _play; _play({path!r})\n{python}"
    # Only one monitor can trace a process, and the limits are for the cell's own runs.
    return IsolatedCell(body, cell.options).with_options(
        trace=False, hang=None, memory_limit=None, env=(), guard=False, retry=0, discard=True
    )


def play(path: str) -> NoReturn:
    from IPython.core.getipython import get_ipython

    with open(path, "rb") as file:
        cell = pickle.load(file)
    shell = get_ipython()
    runner = Runner(shell, Monitor(), nested=True)
    try:
        ending: Any = finish_now(runner.run(cell, lambda: Program.of_body(shell, cell.body), None)).report
    except IsolationError as error:
        ending = error
    finally:
        runner.close()
    with open(f"{path}.report", "wb") as file:
        pickle.dump(ending, file)
    raise SystemExit


def review(folder: str) -> Report | None:
    """How the cell's last attempt ended. None if the understudy itself was ended first."""
    try:
        with open(os.path.join(folder, "cell.report"), "rb") as file:
            ending: Report | IsolationError = pickle.load(file)
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return None
    if isinstance(ending, IsolationError):
        raise ending
    return ending
