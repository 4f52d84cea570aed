"""Numbers and foreign strings, made fit to read."""

import re

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Control characters can drive a terminal, direction overrides can reorder what is read, and a lone
# surrogate cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", _ESCAPES.sub("", text).replace("\r\n", "\n"))


def clip(text: str, length: int = 300) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def one_line(text: str, length: int = 300) -> str:
    return clip(" ".join(text[: 4 * length].split()), length)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def is_web_address(text: str) -> bool:
    """Whether it is safe as a link. A saved report can hold any text in the place of an address."""
    return re.fullmatch(r"https://[\w./#?=&%+~:@-]{1,300}", text) is not None
