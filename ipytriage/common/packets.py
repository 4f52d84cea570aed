"""Pickled messages over a socket that keeps its packets whole.

Any thread or process may send at any time, without a lock. A message whose sender dies or is interrupted half
way is dropped, and garbles no other. So one link serves a child kernel, its workers and all its successors.
"""

from __future__ import annotations

import array
import os
import pickle
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

# A header holds the message's random id, the packet's index, and the number of packets.
_HEADER = struct.Struct("8sII")
_WHOLE = _HEADER.pack(b"", 0, 1)
_PAYLOAD = 2**16
_MOST_UNFINISHED = 64


class PacketLink:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # The user may have set a default timeout for sockets.
        self._socket = connection
        self._unfinished: dict[bytes, list[bytes]] = {}
        self.received_descriptors: list[int] = []
        self.ended = False

    @classmethod
    def pair(cls) -> tuple[PacketLink, PacketLink]:
        one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    @classmethod
    def adopt(cls, descriptor: int) -> PacketLink:
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = (), wait: bool = True) -> bool:
        """Return False if the other side has gone, or if the link is full and `wait` is False."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        flags = socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT)
        try:
            if len(data) <= _PAYLOAD and not descriptors:
                self._socket.send(_WHOLE + data, flags)
                return True
            name, starts, view = os.urandom(8), range(0, len(data), _PAYLOAD), memoryview(data)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            for place, start in enumerate(starts):
                parts = (_HEADER.pack(name, place, len(starts)), view[start : start + _PAYLOAD])
                self._socket.sendmsg(parts, rights if descriptors and not place else [], flags)
        except OSError:
            return False
        return True

    def receive(self, flags: int = 0) -> Any:
        """Wait for the next message. This raises EOFError once the other side has gone."""
        while True:
            packet, rights, _, _ = self._socket.recvmsg(
                _HEADER.size + _PAYLOAD, socket.CMSG_SPACE(16), flags | socket.MSG_CMSG_CLOEXEC
            )
            if not packet:
                raise EOFError
            for _, _, numbers in rights:
                self.received_descriptors += array.array("i", numbers)
            name, place, count = _HEADER.unpack_from(packet)
            parts = self._unfinished.pop(name, [])
            if len(parts) != place:  # An earlier child kernel read the start of this message.
                continue
            parts.append(packet[_HEADER.size :])
            if len(parts) == count:
                return pickle.loads(b"".join(parts))
            self._unfinished[name] = parts
            if len(self._unfinished) > _MOST_UNFINISHED:
                del self._unfinished[next(iter(self._unfinished))]

    def waiting(self, most: int = 2000) -> Iterator[Any]:
        """Yield the messages that have come. `most` is more than the link holds, so it only bounds a flood."""
        for _ in range(most):
            try:
                message = self.receive(socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except (ConnectionError, EOFError):
                self.ended = True
                return
            yield message

    def close(self) -> None:
        self._socket.close()
