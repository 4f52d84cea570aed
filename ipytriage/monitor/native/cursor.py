"""Reads DWARF's numbers from a string of bytes."""

from __future__ import annotations

_FIXED = {
    0: (8, False),
    2: (2, False),
    3: (4, False),
    4: (8, False),
    10: (2, True),
    11: (4, True),
    12: (8, True),
}
_RELATIVE_TO_ITSELF, _RELATIVE_TO_DATA = 0x10, 0x30


class MalformedError(Exception):
    """A table is cut short, or holds something that we do not know."""


class Cursor:
    def __init__(self, data: bytes, address: int = 0) -> None:
        self.data, self.address, self.at = data, address, 0

    @property
    def done(self) -> bool:
        return self.at >= len(self.data)

    def take(self, size: int) -> bytes:
        if size < 0 or self.at < 0 or self.at + size > len(self.data):
            raise MalformedError
        self.at += size
        return self.data[self.at - size : self.at]

    def rest(self) -> bytes:
        return self.take(len(self.data) - self.at)

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise MalformedError

    def text(self) -> bytes:
        return self.take(self.data.find(0, self.at) + 1 - self.at)[:-1]

    def pointer(self, encoding: int) -> int:
        base = {_RELATIVE_TO_ITSELF: self.address + self.at, _RELATIVE_TO_DATA: self.address}.get(
            encoding & 0x70, 0
        )
        form = encoding & 0x0F
        if form in (1, 9):
            return base + self.leb(signed=form == 9)
        if form not in _FIXED:
            raise MalformedError
        return base + self.number(*_FIXED[form])
