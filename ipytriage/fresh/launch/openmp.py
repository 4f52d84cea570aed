"""GNU OpenMP's thread pools do not survive a fork: the child's next parallel loop waits for them for ever."""

import ctypes
import functools
import os
import re

SOFT_PAUSE = 1


def gnu_runtimes() -> list[ctypes.CDLL]:
    """Each copy of libgomp in this process. torch and scikit-learn bring one each."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            text = maps.read()
    except OSError:
        return []
    paths = set()
    for found in re.finditer(rb"/libgomp[^/\n]*$", text, re.MULTILINE):
        line = text[text.rfind(b"\n", 0, found.start()) + 1 : found.end()]
        paths.add(os.fsdecode(line.split(None, 5)[5]).removesuffix(" (deleted)"))
    return [runtime for path in sorted(paths) if (runtime := _loaded(path))]


def can_pause(runtime: ctypes.CDLL) -> bool:
    return hasattr(runtime, "omp_pause_resource_all")


def pause(runtimes: list[ctypes.CDLL]) -> None:
    """End the pools' threads. Each side starts new ones at its next parallel loop."""
    for runtime in filter(can_pause, runtimes):
        runtime.omp_pause_resource_all(SOFT_PAUSE)


@functools.cache
def _loaded(path: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return None
