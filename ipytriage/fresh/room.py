"""Makes sure of the file descriptors and the memory that isolating a cell needs."""

import contextlib
import errno
import os
from collections.abc import Iterator

from ..errors import IsolationError
from ..monitor.memory.ceiling import Ceiling
from ..state.memory import Host

DESCRIPTORS_NEEDED = 24


def _spare_memory() -> int | None:
    ceiling = Ceiling.find()
    room = ceiling.room()
    return None if room is None else room - ceiling.margin


Host.room = _spare_memory


@contextlib.contextmanager
def room_for_descriptors(may_borrow: bool = True) -> Iterator[int | None]:
    """Make sure of enough descriptors. It is better to refuse now than to run out as the results are read.

    A cell that failed for want of descriptors has left none for its own workaround, so the soft limit may be
    raised meanwhile. This then yields the user's own limit, under which the cell itself has to run.
    """
    import resource  # Windows lacks this module.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or _free_below(soft) >= DESCRIPTORS_NEEDED:
        yield None
        return
    raised = soft + 2 * DESCRIPTORS_NEEDED
    if not may_borrow or (hard != resource.RLIM_INFINITY and hard < raised):
        raise IsolationError(
            "The cell could not be isolated: too many files are open. Close some, or raise `ulimit -n`."
        )
    set_descriptor_limit(raised)
    try:
        yield soft
    finally:
        set_descriptor_limit(soft)


def set_descriptor_limit(soft: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def _free_below(limit: int) -> int:
    # The descriptors are counted, since opening some to find out would leave the kernel's other threads with none.
    try:
        return limit - sum(int(name) < limit for name in os.listdir("/dev/fd"))
    except OSError as error:
        return 0 if error.errno == errno.EMFILE else limit
