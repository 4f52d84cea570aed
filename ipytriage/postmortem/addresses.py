"""Each post-mortem copy listens on an abstract socket, which is named after its keeper and the process that died."""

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
    """The keeper's start time is part of the name, since a process in another container may have the same pid."""
    entry = ProcTable().entry(keeper)
    return f"ipytriage-{keeper}-{entry.started if entry else 0}-"


def copies(keeper: int) -> set[int]:
    """Return the pids of the dead processes that have a copy."""
    pids = re.findall(rf"@{prefix_for(keeper)}(\d+)$", read_text("/proc/net/unix"), re.MULTILINE)
    return set(map(int, pids))


def listen(keeper: int, original: int) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    server.setblocking(True)
    server.bind(f"\0{prefix_for(keeper)}{original}")
    server.listen()
    return server


def connect(keeper: int, original: int) -> Channel:
    """Connect to the copy of the dead process `original`. Raises OSError if there is none."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{prefix_for(keeper)}{original}")
        return trusted(connection)
    except OSError:
        connection.close()
        raise


def trusted(connection: socket.socket) -> Channel:
    """Refuse another user. Anyone on the machine can reach an abstract socket, and its messages are unpickled."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid():
        connection.close()
        raise PermissionError("another user is at the other end")
    return Channel(connection)


def release(keeper: int, but: Collection[int | None] = ()) -> None:
    """End the keeper's copies, except those of the pids in `but`."""
    for original in copies(keeper).difference(but):
        with suppress(OSError), contextlib.closing(connect(keeper, original)) as channel:
            channel.send(RELEASE)
