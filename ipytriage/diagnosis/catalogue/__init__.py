"""Every known cause. Where two entries rest on the same evidence, the earlier one is listed first."""

from __future__ import annotations

from . import (
    aborts,
    collectives,
    corruption,
    cuda_errors,
    cuda_libraries,
    faults,
    forks,
    gpu_memory,
    hangs,
    host_memory,
    installation,
    located,
    mps,
    runtimes,
    segfaults,
    threads,
    values,
    workers,
)

CATALOGUE = (
    *located.ENTRIES,
    *values.ENTRIES,
    *installation.ENTRIES,
    *runtimes.ENTRIES,
    *forks.ENTRIES,
    *mps.ENTRIES,
    *cuda_errors.ENTRIES,
    *gpu_memory.ENTRIES,
    *host_memory.ENTRIES,
    *corruption.ENTRIES,
    *faults.ENTRIES,
    *workers.ENTRIES,
    *threads.ENTRIES,
    *collectives.ENTRIES,
    *cuda_libraries.ENTRIES,
    *hangs.ENTRIES,
    *segfaults.ENTRIES,
    *aborts.ENTRIES,
)
