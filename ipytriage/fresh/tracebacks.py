"""Controls when a failed cell's traceback is shown, on either back end.

The traceback that ends a cell waits until the report has been shown, since it would bury the report. The kernel
then fails the cell with the same exception, without showing a second traceback.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ..compat.ipython_shell import RECORD_EXCEPTION, SHOW_TRACEBACK
from ..state import pending_cuda_error


def error_of(result: Any) -> BaseException | None:
    """Return the exception in IPython's result for a cell, if there is one."""
    error: BaseException | None = result.error_in_exec
    return result.error_before_exec if error is None else error


def show_stop(shell: Any, stop: KeyboardInterrupt) -> KeyboardInterrupt:
    """Show a Stop that landed outside the cell's own code, without ipytriage's frames."""
    SHOW_TRACEBACK.of(shell)(KeyboardInterrupt, stop, ["KeyboardInterrupt"])
    return stop


def synchronise_cuda(shell: Any) -> BaseException | None:
    """Wait for the GPU, and show and return any error. CUDA reports errors late, and this one is the cell's."""
    error = pending_cuda_error()
    if error is None:
        return None
    last: BaseException | None = getattr(sys, "last_value", None)
    if last is not None and str(error).partition("\n")[0] in str(last):  # The cell has raised it already.
        return last
    SHOW_TRACEBACK.of(shell)(type(error), error, shell.InteractiveTB.get_exception_only(type(error), error))
    return error


def ends_cell(shell: Any, error: object, file: str, body: str) -> bool:
    """Whether IPython has caught this error from the cell itself, and is about to end the cell."""
    if not isinstance(error, BaseException) or isinstance(error, SystemExit) or shell.call_pdb:
        return False  # IPython goes on to print advice or to open the debugger.
    match [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]:
        case [catcher, code, *_] if catcher.co_name == "run_code":
            # A magic such as `%%capture` runs the rest as a cell of its own.
            return code.co_filename == file or body.startswith("%%")
    return False


class HeldOutputs:
    """Holds a cell's last traceback and the displays after it, such as its figures, in their order."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []

    def hold(self, show: Callable[..., object], *arguments: Any, **named: Any) -> None:
        self._waiting.append(functools.partial(show, *arguments, **named))

    def follow(self, show: Callable[..., object], *arguments: Any, **named: Any) -> None:
        """Show an output now, unless an earlier one is waiting."""
        self.hold(show, *arguments, **named) if self._waiting else show(*arguments, **named)

    def release(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()


class _ShownOnce:
    """Stands in for `shell.showtraceback`, which would show a second traceback, made of our frames."""

    def __init__(self, shell: Any, error: BaseException, show_again: Callable[[], None] | None) -> None:
        self.shell, self.error, self.show_again = shell, error, show_again
        self.overridden = vars(shell).get("showtraceback")
        self.show = shell.showtraceback

    def __call__(self, exc_tuple: Any = None, *arguments: Any, **options: Any) -> None:
        handled = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if handled is self.error:
            RECORD_EXCEPTION.of(self.shell)(exc_tuple)
        elif handled is None and getattr(sys, "last_value", None) is self.error and self.show_again:
            self.show_again()  # The user has run `%tb`.
        else:
            self.show(exc_tuple, *arguments, **options)


def reraise(shell: Any, error: BaseException, show_again: Callable[[], None] | None = None) -> NoReturn:
    """Fail the running cell with an exception whose traceback has been shown already."""
    forget(shell)
    shell.showtraceback = _ShownOnce(shell, error, show_again)
    raise error


def forget(shell: Any) -> None:
    """Give the shell its own `showtraceback` back."""
    if isinstance(ours := vars(shell).get("showtraceback"), _ShownOnce):
        del shell.showtraceback
        if ours.overridden:
            shell.showtraceback = ours.overridden


def stand_in(name: str, text: str) -> BaseException:
    """Make an exception that reads like one which could not be brought back from the child."""
    error: BaseException = type(name, (Exception,), {"__module__": "__main__"})(text)
    return error
