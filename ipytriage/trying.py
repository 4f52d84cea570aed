"""`ipytriage.try_each`: runs a loop's body in forks, to list the items that kill it."""

from __future__ import annotations

import mmap
import os
import resource
import signal
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from .common.logs import suppress
from .fresh.launch import openmp
from .monitor.agent.summaries import summarize

_Item = TypeVar("_Item")
_PLACE = struct.Struct("q")
_DONE = -1


def try_each(iterable: Iterable[_Item]) -> Iterator[_Item]:
    """Each fork goes on from the item after the last bad one. This process itself gets no item."""
    items, start, count = list(iterable), 0, 0
    with mmap.mmap(-1, _PLACE.size) as place:
        while start < len(items):
            _PLACE.pack_into(place, 0, start)
            openmp.pause(openmp.gnu_runtimes())
            sys.stdout.flush()
            if not (pid := os.fork()):
                try:
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    _silence()
                    for index in range(start, len(items)):
                        _PLACE.pack_into(place, 0, index)
                        yield items[index]
                    _PLACE.pack_into(place, 0, _DONE)
                finally:  # An exception or a `break` in the body closes this generator.
                    os._exit(0)
            status = _wait(pid)
            (index,) = _PLACE.unpack_from(place)
            if index == _DONE:
                break
            how = signal.Signals(-status).name if status < 0 else "it raised or left the loop"
            print(f"Item {index} is bad ({how}): {summarize(items[index])}")
            start, count = index + 1, count + 1
    print(f"Bad items: {count} of {len(items)}.")


def _silence() -> None:
    sys.stdout = sys.stderr = nowhere = open(os.devnull, "w")  # noqa: SIM115
    for number in (1, 2):
        os.dup2(nowhere.fileno(), number)


def _wait(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except KeyboardInterrupt:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        raise
