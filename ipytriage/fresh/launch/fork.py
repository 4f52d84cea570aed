"""Fork a child, and undo in it what a fork shares or breaks."""

import ctypes
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from ..child.streams import flush_native_streams
from . import openmp
from .process import Child

PR_SET_PDEATHSIG = 1


def fork_child(runtimes: list[ctypes.CDLL], serve: Callable[[], None]) -> Child:
    """Run `serve` in a fork of this process. The fork never returns from here."""
    openmp.pause(runtimes)
    flush_native_streams()
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork beside threads.
        pid = os.fork()
    if not pid:
        for runtime in runtimes:
            if not openmp.can_pause(runtime):
                runtime.omp_set_num_threads(1)
        run_as_child(parent, serve)
    return Child(pid)


def run_as_child(parent: int, serve: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        end_with_parent(parent)
        serve()
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def end_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
