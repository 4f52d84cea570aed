"""Bytes to text."""

from __future__ import annotations

import codecs

MAX_SIZE = 256 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE = 4096
_WINDOWS_PUNCTUATION = {0x85: "...", 0x91: "'", 0x92: "'", 0x93: '"', 0x94: '"', 0xA0: " "}


class TraceTooLarge(ValueError):
    """The text is longer than MAX_SIZE."""


def decode(data: str | bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, which `repair_bytes` resolves."""
    if not isinstance(data, (str, bytes, bytearray)):
        raise TypeError(
            f"A trace must be str or bytes, not {type(data).__name__}. For a file, pass its contents."
        )
    if len(data) > MAX_SIZE:
        raise TraceTooLarge(
            f"The text is too large: the limit is {MAX_SIZE // 2**20} MiB. "
            "Pass the part around the failure, such as `tail -n 5000 FILE`."
        )
    if isinstance(data, str):
        return data
    if encoding := _wide_encoding(data[:_SAMPLE]):
        return data.decode(encoding, "ignore")
    return data.decode("utf-8", "surrogateescape")


def repair_bytes(text: str) -> str:
    """Read stray bytes as Windows punctuation where they can be that, and drop the rest."""
    if text.isascii():
        return text
    text = text.translate({0xDC00 + byte: plain for byte, plain in _WINDOWS_PUNCTUATION.items()})
    return text.encode("utf-8", "ignore").decode()


def _wide_encoding(start: bytes | bytearray) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
