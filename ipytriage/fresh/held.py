"""The traceback that ends a cell waits until the cell's report has been shown, since it would bury the report."""

import functools
import traceback
from collections.abc import Callable
from typing import Any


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
    """That traceback and the displays after it, such as the cell's figures, in their order."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []

    def hold(self, show: Callable[..., object], *arguments: Any, **named: Any) -> None:
        self._waiting.append(functools.partial(show, *arguments, **named))

    def follow(self, show: Callable[..., object], *arguments: Any, **named: Any) -> None:
        """Show it now, unless something earlier is waiting."""
        self.hold(show, *arguments, **named) if self._waiting else show(*arguments, **named)

    def release(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()
