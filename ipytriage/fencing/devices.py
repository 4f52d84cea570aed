"""Releases a GPU driver's device files. The GPU's memory stays allocated while any process has one open or mapped."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Collection

from ..common.logs import suppress
from ..common.maps import Maps, read_maps
from ..common.syscalls import (
    MAP_FIXED,
    MAP_FIXED_NOREPLACE,
    MAP_NORESERVE,
    PROT_NONE,
    Syscalls,
    put_dead_descriptor,
)
from . import descriptors, processes

# These are the device files of NVIDIA's driver, of AMD's, and of WSL's, which serves both.
DRIVER_FILES = re.compile(r"/dev/(nvidia[^/]*|nvidia-caps[^/]*/[^/]+|kfd|dri/[^/]+|dxg)$")
_UNUSABLE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE


def let_go(call: Syscalls, table: descriptors.Table, maps: Maps, pinned: Collection[int]) -> list[range]:
    """Release the devices in a fork of the process that `table` and `maps` describe. Returns the unreadable ranges.

    Those are the driver's mappings, the `pinned` ones, which are given by their starts, and whatever was excluded
    from forks. They stay reserved, so that an old pointer into one cannot come to read something else.
    """
    own = read_maps(call.pid)
    excluded = [
        one for one in maps.changed_in(own) if (now := own.at(one.start)) is None or now.inode != one.inode
    ]
    inherited = [one for one in own.of_devices() if DRIVER_FILES.search(one.path)]
    inherited += [one for one in own.shared() if one.start in pinned]
    for mappings, placing in ((excluded, MAP_FIXED_NOREPLACE), (inherited, MAP_FIXED)):
        for mapping in mappings:
            call("mmap", mapping.start, mapping.size, PROT_NONE, _UNUSABLE | placing, -1, 0)
    numbers = [number for number, found in table.items() if DRIVER_FILES.search(found.target)]
    for number in numbers:
        put_dead_descriptor(call, number)
    # A takeover reopens whatever differs from the table, so the table must list the dead descriptors.
    table.update({n: found for n, found in descriptors.read_table(call.pid).items() if n in numbers})
    return [range(one.start, one.end) for one in (*excluded, *inherited)]


def holders(proxy: int) -> set[int]:
    """Find the kernel's other processes that have a device open or mapped, such as its forked workers."""
    found = set()
    for pid in processes.descendants(proxy):
        with suppress(OSError):  # The process has ended.
            if os.getpgid(pid) == os.getpgrp() and is_holder(pid):
                found.add(pid)
    return found


def is_holder(pid: int) -> bool:
    paths = [one.path for one in read_maps(pid).of_devices()]
    with suppress(OSError):  # The process has ended.
        paths += [one.target for one in descriptors.read_table(pid).values()]
    return any(map(DRIVER_FILES.search, paths))
