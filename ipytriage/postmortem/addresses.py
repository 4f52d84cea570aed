"""How a post-mortem copy is found: each listens on an abstract socket, named after its kernel and its original."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
from collections.abc import Collection

from ..common.channel import Channel
from ..common.logs import suppress
from ..common.processes.procfs import ProcTable, read_text

RELEASE = "release"
_CREDENTIALS = struct.Struct("iII")


def prefix_for(keeper: int) -> str:
    """`keeper` is the process that was started as the kernel. Its start tells it from one in another container."""
    entry = ProcTable().entry(keeper)
    return f"ipytriage-{keeper}-{entry.started if entry else 0}-"


def copies(keeper: int) -> set[int]:
    """The pids that the originals had."""
    return set(
        map(int, re.findall(rf"@{prefix_for(keeper)}(\d+)$", read_text("/proc/net/unix"), re.MULTILINE))
    )


def listen(keeper: int, original: int) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    server.setblocking(True)
    server.bind(f"\0{prefix_for(keeper)}{original}")
    server.listen()
    return server


def connect(keeper: int, original: int) -> Channel:
    """Raises OSError if there is no such copy."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{prefix_for(keeper)}{original}")
        return trusted(connection)
    except OSError:
        connection.close()
        raise


def trusted(connection: socket.socket) -> Channel:
    """Any user of the machine can reach an abstract socket, and what comes over it is unpickled."""
    _, user, _ = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    if user != os.geteuid():
        connection.close()
        raise PermissionError("another user is at the other end")
    return Channel(connection)


def release(keeper: int, but: Collection[int | None] = ()) -> None:
    for original in copies(keeper).difference(but):
        with suppress(OSError), contextlib.closing(connect(keeper, original)) as channel:
            channel.send(RELEASE)
