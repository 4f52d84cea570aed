"""Take a trace out of what it travelled in: an e-mail, a JSON string, a web page."""

from __future__ import annotations

import binascii
import html
import json
import quopri
import re

from ...common.logs import suppress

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


def unpack(text: str) -> str:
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
