"""Bytes to text."""

from __future__ import annotations

import json

MAX_SIZE = 256 * 2**20


class TraceTooLarge(ValueError):
    """The text is longer than MAX_SIZE."""


def decode(data: str | bytes) -> str:
    """The text in UTF-8, UTF-16 or UTF-32 data, with U+FFFD in the place of each invalid byte."""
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
    # A log that was truncated while it was open starts with a hole of zeros, which would pass for UTF-32.
    data = data.lstrip(b"\0") if data.startswith(bytes(4)) else data
    return data.decode(json.detect_encoding(data), "replace")
