"""Repairs to a doomed interpreter's memory, without which one thread could not run Python while the rest are held."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys

from ...common.logs import suppress
from ...common.maps import address_in, own_place, read_maps
from ..native.memory import RemoteMemory
from ..stacks.python_reader import Interpreter


def repair_interpreter(pid: int, has_gil_waiters: bool) -> None:
    maps = read_maps(pid)
    with (
        suppress(OSError),
        open(f"/proc/{pid}/mem", "r+b", buffering=0) as file,
        contextlib.closing(RemoteMemory(pid)) as memory,
    ):
        # A process that has died of deallocating None would die again at its next bytecode.
        for address in filter(None, (address_in(maps, place) for place in _mortal_singletons())):
            os.pwrite(file.fileno(), struct.pack("n", 2**40), address)
        # Asked to drop the GIL, its holder would wait for ever for a thread that is held to take it.
        interpreter = Interpreter.of(maps, memory) if has_gil_waiters else None
        for address in interpreter.drop_requests() if interpreter else ():
            os.pwrite(file.fileno(), bytes([(memory.word(address, 1) or 0) & ~1]), address)


@functools.cache
def _mortal_singletons() -> list[tuple[str, int] | None]:
    return [own_place(id(one)) for one in (None, True, False)] if sys.version_info < (3, 12) else []
