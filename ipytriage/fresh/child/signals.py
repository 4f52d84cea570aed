"""Keep the cell's signal handlers out of the work that follows it.

torch's SIGCHLD handler raises whenever one more DataLoader worker dies, in whatever code is then running.
"""

import contextlib
import functools
import signal
from collections.abc import Iterator
from typing import Any

from ...common.logs import suppress


def shield_tracebacks(shell: Any) -> None:
    """IPython gives up on a traceback if anything is raised while it formats one."""
    show = shell.showtraceback

    @functools.wraps(show)
    def showtraceback(*arguments: Any, **named: Any) -> None:
        with _held(signal.SIGCHLD):
            show(*arguments, **named)

    shell.showtraceback = showtraceback


def mute_handlers() -> None:
    """Once the cell has ended."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in (signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, _ignore)


@contextlib.contextmanager
def _held(number: int) -> Iterator[None]:
    handler = signal.getsignal(number)
    with contextlib.ExitStack() as undo:
        with suppress(ValueError):  # Only the main thread runs handlers, or may set them.
            if callable(handler):
                signal.signal(number, _ignore)
                undo.callback(signal.signal, number, handler)
        yield


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, this leaves dead workers for their parent to reap."""
