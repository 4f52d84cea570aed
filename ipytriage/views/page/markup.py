"""Build HTML in which a plain string is always text: only what `tag` made is taken as markup."""

import html
import keyword
import re
from collections.abc import Iterable, Iterator

from ..phrases import clip, one_line, printable
from .style import ROLES

_LONGEST_HIGHLIGHTED = 3000  # Colour makes code about ten times its size.


class Html(str):
    """Markup that is safe to embed."""


Content = str | Iterable["Content"] | None


def join(*contents: Content) -> Html:
    return Html("".join(map(_markup, contents)))


def _markup(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return html.escape(printable(content), quote=False)
    return "" if content is None else join(*content)


def tag(name: str, roles: str, /, *contents: Content, style: str = "", **attributes: str | bool) -> Html:
    """An element. Each of its roles gives it the class `ipt-ROLE`, and that role's style if it has one."""
    attributes["class"] = " ".join(f"ipt-{role}" for role in roles.split())
    attributes["style"] = ";".join(filter(None, [*map(ROLES.get, roles.split()), style]))
    written = "".join(
        f" {key}" if value is True else f' {key}="{html.escape(printable(value))}"'
        for key, value in attributes.items()
        if value
    )
    return Html(f"<{name}{written}>" + ("" if name == "img" else f"{join(*contents)}</{name}>"))


def details(roles: str, summary: Content, *contents: Content, opened: bool = False) -> Html:
    return tag("details", roles, tag("summary", "summary", summary), *contents, open=opened)


def prose(text: str, length: int = 1500) -> Html:
    """A sentence of ours, in which `backticks` mark code."""
    parts = re.split(r"`([^`\n]+)`", clip(text, length), maxsplit=12)
    return join(tag("span", "inline", part) if index % 2 else part for index, part in enumerate(parts))


def highlighted(code: str) -> Html:
    if len(code) > _LONGEST_HIGHLIGHTED:
        return join(code)
    return join(tag("span", kind, text) if kind else text for kind, text in _pieces(code))


def code_line(role: str, gutter: str, code: str) -> Html:
    return tag("div", role, tag("span", "gutter", gutter), tag("span", "source", highlighted(code) or " "))


def bar(fraction: float) -> Html:
    return tag("span", "track", tag("span", "level", style=f"width:{min(max(fraction, 0), 1):.0%}"))


def progress_line(done: int, total: int, text: str) -> tuple[str, Html]:
    """The progress of a series of runs, as text and as HTML."""
    counted, text = f"{done} of {total}" if total else str(done), one_line(text)
    return f"{counted}: {text}", join(counted, bar(done / total if total else 0), text)


def pairs(rows: Iterable[tuple[str, str]]) -> Html:
    return join(
        tag("div", "pair", tag("span", "name", name), tag("span", "value", value)) for name, value in rows
    )


def within(budget: int, parts: Iterable[Html], overflow: str) -> Html:
    """As many of the parts as fit in so many bytes, and then a line saying that there were more."""
    kept: list[Html] = []
    for part in parts:
        budget -= weight(part)
        if budget < 0:
            return join(kept, tag("div", "muted", overflow))
        kept.append(part)
    return join(kept)


def weight(markup: str) -> int:
    """Roughly how many bytes the markup takes in a message or a notebook file, where quotes are escaped."""
    return len(markup.encode()) + markup.count('"')


_PIECE = re.compile(
    rf"""(?P<comment>\#.*)
    | (?P<string>\b[rbfRBF]{{1,2}}(?=["'])|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')
    | (?P<keyword>^%%?\w+|\b(?:{"|".join(keyword.kwlist)})\b)
    | (?P<number>\b\d[\w.]*)
    | (?P<call>\b\w+(?=\())""",
    re.VERBOSE | re.MULTILINE,
)


def _pieces(code: str) -> Iterator[tuple[str | None, str]]:
    """Split Python into (kind, text) pairs. `tokenize` would refuse a few lines cut out of a program."""
    end = 0
    for match in _PIECE.finditer(code):
        yield None, code[end : match.start()]
        yield match.lastgroup, match[0]
        end = match.end()
    yield None, code[end:]
