"""Fail the running cell with an exception whose traceback has been shown already."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn


class _ShownOnce:
    """Stands in for `shell.showtraceback`, which would show a second traceback, made of our frames."""

    def __init__(self, shell: Any, error: BaseException, show_again: Callable[[], None] | None) -> None:
        self.shell, self.error, self.show_again = shell, error, show_again
        self.overridden = vars(shell).get("showtraceback")
        self.show = shell.showtraceback

    def __call__(self, exc_tuple: Any = None, *arguments: Any, **options: Any) -> None:
        handled = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if handled is self.error:
            self.shell._get_exc_info(exc_tuple)  # Sets sys.last_value.
        elif handled is None and getattr(sys, "last_value", None) is self.error and self.show_again:
            self.show_again()  # %tb
        else:
            self.show(exc_tuple, *arguments, **options)


def reraise(shell: Any, error: BaseException, show_again: Callable[[], None] | None = None) -> NoReturn:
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
    """An exception that reads like one that could not leave the child."""
    error: BaseException = type(name, (Exception,), {"__module__": "__main__"})(text)
    return error
