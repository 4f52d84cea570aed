"""The kernel's side of one request to a post-mortem copy."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator

from ..common.channel import Channel
from ..common.processes.tree import send_signal
from . import addresses
from .copy import DeathContext

Request = Callable[[Channel, DeathContext], None]  # It is pickled, and runs in a fork of the copy.


class NoCopyError(Exception):
    """The post-mortem copy has ended, or none was taken."""


@contextlib.contextmanager
def served(keeper: int, original: int, request: Request) -> Iterator[Channel]:
    """Send the request, and yield the channel to the fork that serves it. EOFError means that the fork died."""
    try:
        channel = addresses.connect(keeper, original)
    except OSError:
        raise NoCopyError from None
    with contextlib.closing(channel):
        channel.send(request)
        try:
            pid = channel.receive()
        except EOFError:
            raise NoCopyError from None
        try:
            yield channel
        except KeyboardInterrupt:  # The fork may be stuck, and would not notice that the channel has closed.
            if channel.poll() or not channel.ended:
                send_signal(pid, signal.SIGKILL)
            raise
