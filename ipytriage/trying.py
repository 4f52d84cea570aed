"""`ipytriage.try_each` runs a loop's body in forks, to list the items at which it dies or raises."""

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
from .common.signals import signal_name
from .fresh.launch import openmp
from .monitor.agent.summaries import summarize

_Item = TypeVar("_Item")
_INDEX = struct.Struct("q")  # A fork keeps the index of its current item in shared memory.
_DONE = -1


def try_each(iterable: Iterable[_Item]) -> Iterator[_Item]:
    """Yield the items only in forks. When one fork ends early, the next goes on after the bad item."""
    items, start, count = list(iterable), 0, 0
    with mmap.mmap(-1, _INDEX.size) as shared:
        while start < len(items):
            _INDEX.pack_into(shared, 0, start)
            openmp.pause(openmp.gnu_runtimes())
            sys.stdout.flush()
            if not (pid := os.fork()):
                try:
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    _silence()
                    for index in range(start, len(items)):
                        _INDEX.pack_into(shared, 0, index)
                        yield items[index]
                    _INDEX.pack_into(shared, 0, _DONE)
                finally:  # An exception or a `break` in the body closes this generator.
                    os._exit(0)
            status = _wait(pid)
            (index,) = _INDEX.unpack_from(shared)
            if index == _DONE:
                break
            how = signal_name(-status) if status < 0 else "it raised or left the loop"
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
