"""Pauses GNU OpenMP's thread pools. They do not survive a fork, and the child's next parallel loop would hang."""

import ctypes
import functools
import os

from ...common.maps import read_maps

OMP_PAUSE_SOFT = 1


def gnu_runtimes() -> list[ctypes.CDLL]:
    """Return each copy of libgomp in this process. torch and scikit-learn bring one each."""
    paths = (
        path for path in read_maps(os.getpid()).libraries() if os.path.basename(path).startswith("libgomp")
    )
    return [runtime for path in sorted(paths) if (runtime := _loaded(path))]


def can_pause(runtime: ctypes.CDLL) -> bool:
    return hasattr(runtime, "omp_pause_resource_all")


def pause(runtimes: list[ctypes.CDLL]) -> None:
    """End the pools' threads. Each side starts new ones at its next parallel loop."""
    for runtime in filter(can_pause, runtimes):
        runtime.omp_pause_resource_all(OMP_PAUSE_SOFT)


@functools.cache
def _loaded(path: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return None
