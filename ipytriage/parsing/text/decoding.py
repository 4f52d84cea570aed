"""Turns a paste into plain text, by undoing its encoding, its wrapper, colour codes and typography."""

from __future__ import annotations

import binascii
import html
import json
import quopri
import re

from ...common.logs import suppress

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


def plain_text(text: str) -> str:
    """The text as the program printed it, though still with any prefixes and wrapping."""
    return _plain_characters(_unpack(text.replace("\0", "").replace("\r\n", "\n").replace("^M\n", "\n")))


_BASE64_PART = re.compile(
    r"^Content-Transfer-Encoding: base64\n(?:.+\n){0,5}\n((?:[A-Za-z0-9+/]+=*(?:\n|\Z))+)", re.I | re.M
)
_QUOTED_PRINTABLE = re.compile(r"quoted-printable|=3D|=20$|=E2=80=|^(?=.{70,78}$).*[^=\n]=$", re.M)
_QUOTED_SOFT_BREAK = re.compile(r"=\n>+ ")

_JSON_MESSAGE = re.compile(r'"(?:msg|message|log|MESSAGE|text)": ?("(?:[^"\\]|\\.)*")')
_JSON_ITEM = re.compile(r'\s*(?:"\w+": )?("(?:[^"\\]|\\.)*"),?\s*')
_ESCAPED_TRACE = re.compile(r'\\n *(?:File \\?"|frame #\d|#\d+ +0x|Traceback \(|Current thread |what\(\))')
_ESCAPE = re.compile(r"""\\([nrt"'\\])""")
_ESCAPED = {"n": "\n", "r": "", "t": " "}

_LINE_TAG = re.compile(r"<br ?/?>|</?(?:p|pre|div|details|summary|blockquote)(?: [^<>\n]{0,200})?>")
_INLINE_TAG = re.compile(r"</?(?:code|span|strong|em)(?: [^<>\n]{0,200})?>")
_ENTITY = re.compile(r"&(?:lt|gt|amp|quot|apos|nbsp|hellip|[lr][sd]quo|#\d{2,5}|#x[0-9a-fA-F]{2,4});")


def _unpack(text: str) -> str:
    """Take a trace out of the e-mail, the JSON string or the web page in which it travelled."""
    text = _BASE64_PART.sub(_from_base64, text.removeprefix("\ufeff"))
    if _is_quoted_printable(text):
        encoded = _QUOTED_SOFT_BREAK.sub("", text).encode(errors="ignore")
        text = quopri.decodestring(encoded).decode(errors="ignore")
    text = "\n".join(_from_string_literal(line) for line in text.split("\n"))
    text = _INLINE_TAG.sub("", _LINE_TAG.sub("\n", text))
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _from_base64(part: re.Match[str]) -> str:
    try:
        return binascii.a2b_base64(part[1]).decode("utf-8", "ignore").replace("\r\n", "\n") + "\n"
    except binascii.Error:
        return part[0]


def _is_quoted_printable(text: str) -> bool:
    # The encoding leaves no bare "=", while a trace that only looks encoded has many.
    bare = len(re.findall(r"=(?![0-9A-F]{2}|\n)", text))
    return len(_QUOTED_PRINTABLE.findall(text)) > bare or "ncoding: quoted-printable" in text


def _from_string_literal(line: str) -> str:
    """The text in a JSON log record (Colab, Docker), in a notebook file's output, or in a repr."""
    start = line.lstrip()[:1]
    literal = _JSON_MESSAGE.search(line) if start == "{" else None
    if start == '"' and "\\" in line:
        literal = _JSON_ITEM.fullmatch(line)
    if literal:
        with suppress(ValueError):
            return str(json.loads(literal[1], strict=False)).removesuffix("\n")
    if _ESCAPED_TRACE.search(line):
        return _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), line)
    return line


# The escape character often arrives spelled out, replaced or not at all.
# U+FFFD also stands for an invalid byte, so it is no escape before a word, as in "[New Thread".
_ESC = r"(?:\x1b|␛|\ufffd(?!\[[A-Za-z]{2}[a-z])|←|\^\[|\\x1[bB]|\\u001[bB]|\\033|\\e|#033|ESC)"
_TERMINAL_CODE = re.compile(
    rf"{_ESC}\[[0-9;?]{{0,40}}[A-Za-z]|\x1b\][^\x07\x1b\n]{{0,500}}(?:\x07|\x1b\\)|\x1b\(B"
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


def _plain_characters(text: str) -> str:
    """Undo what terminals and word processors do to single characters."""
    text = _TERMINAL_CODE.sub("", text)
    text = _PAGER.sub("", text.translate(_PLAIN))
    # Forums turn the ".." of a path into an ellipsis, and the "x" of "0x1f" into a times sign.
    return re.sub(r"(?<![\w.])\.\.\.(?=/)", "..", text).replace("0×", "0x")
