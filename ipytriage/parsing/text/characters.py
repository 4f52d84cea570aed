"""Undo what terminals and word processors do to single characters."""

from __future__ import annotations

import re

# The escape character often arrives spelled out, replaced or not at all.
_ESCAPE = r"(?:\x1b|␛|\ufffd|←|\^\[|\\x1[bB]|\\u001[bB]|\\033|\\e|#033|ESC)"
_TERMINAL_CODE = re.compile(
    rf"{_ESCAPE}\[[0-9;?]{{0,40}}[A-Za-z]|\x1b\][^\x07\x1b\n]{{0,500}}(?:\x07|\x1b\\)|\x1b\(B"
    r"|\[\d{1,2}(?:;\d{1,3}){1,8}m|\[\d{1,2}m(?!s?\])"
)
_PAGER = re.compile(
    r"[-–—]{1,3} ?Type (?:<\w+> )? ?(?:for more|to continue), (?:or )?q (?:<return> )? ?to quit"
    r"(?:, c to continue without paging)?[-–—]{1,3}(?:[cq]? *$)?|--More--(?:\(\d+%\))?",
    re.M,
)
_PLAIN = {
    **dict.fromkeys([*range(0x09), *range(0x0B, 0x20), 0x7F, 0xAD, *range(0x200B, 0x2010)], ""),
    **dict.fromkeys([0x2060, 0xFEFF, 0xFFFD, *range(0xD800, 0xE000)], ""),
    **dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x3000], " "),
    **dict.fromkeys(map(ord, "\r\x85\u2028\u2029"), "\n"),
    **dict.fromkeys(map(ord, "“”„"), '"'),
    **dict.fromkeys(map(ord, "‘’"), "'"),
    **dict.fromkeys(map(ord, "−‐‑"), "-"),
    ord("–"): "--",
    ord("—"): "---",
    ord("…"): "...",
    ord("："): ":",
}


def plain_newlines(text: str) -> str:
    return text.replace("\0", "").replace("\r\n", "\n").replace("^M\n", "\n")


def plain_characters(text: str) -> str:
    text = _TERMINAL_CODE.sub("", text)
    text = _PAGER.sub("", text.translate(_PLAIN))
    # Forums turn the ".." of a path into an ellipsis, and the "x" of "0x1f" into a times sign.
    return re.sub(r"(?<![\w.])\.\.\.(?=/)", "..", text).replace("0×", "0x")
