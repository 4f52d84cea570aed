"""The grammar of a frame that somebody has shortened or retyped.

People keep some of a frame's parts, in any order: a number, an address, a function, a file, a line and a library.
So the parts are taken out of the text one by one. It is a frame if all that remains is one function's name.
"""

from __future__ import annotations

import enum
import functools
import keyword
import re
from dataclasses import dataclass

_MAX_LENGTH = 400  # This also bounds the time that the patterns below can take.

_REMARK = re.compile(r" (?:<[-=]+|←|#|//|--+) .*| \((?:x ?\d+|[a-z]+(?: [a-z]+)+|inlined)\)$|,$| \.\.\.$")
_LEAD = re.compile(
    r"(?:(?P<calls>(?:-+>|=>|→|↳|[└├]─*>?) ?)|(?P<called>(?:<-+|←|via|(?:called )?(?:from|by)) )|[-*+•] |at |in )*"
    r"(?:(?:(?P<tool>[Ff]rame #?)|#)(?P<number>\d{1,7})[:.]? "
    r"|\[?(?P<index>\d{1,4})(?:\]|(?= \S+\.(?:dylib|so)[.\d]* \w)) |\d{1,3}[.)] )?"
    r"(?:(?P<address>0x[0-9a-f]{4,16}) |0x[0-9a-f]*\.\.\.[0-9a-f]* |\.\.\. )?(?:in )?"
)
_QUALIFIER = re.compile(r"(?P<library>[\w.+-]+)(?:`|!(?=[A-Za-z_?]))(?=\S)")
_PATH = r"(?:[A-Za-z]:)?[\w./\\~$<>{}*@+-]*"
_FILE = (
    rf"{_PATH}[\w>]\.(?:py[xi]?|c|cc|cpp|cxx|cuh?|h|hh|hpp|rs|go|mm?|[fF](?:90)?|S)"
    r"|<(?:stdin|string|frozen [\w.]+|ipython-input[\w-]*)>"
)
_BEFORE = r"(?:^|,? (?:(?:in|at|from|@|-) )?)(?P<open>[(\[])?(?:in |at |from )?"
_AFTER = r"(?(open)[)\]])(?=$|[ ,:])"
_PLACE = re.compile(
    rf"{_BEFORE}(?:File )?[\"']?(?P<file>{_FILE})[\"']?"
    rf"(?:(?::L?|,? line |#L)(?P<line>\d{{1,7}})(?::\d+)?)?{_AFTER}"
)
_LIBRARY = re.compile(
    rf"{_BEFORE}(?P<library>{_PATH}\.(?:so(?:\.\d+)*|dylib|dll|pyd|exe)"
    r"|(?<=[ (\[])(?:lib(?!rar)[a-z][\w+-]*|python[\d.]*)(?=[)\]]|$))"
    rf"(?: ?\+ ?0x[0-9a-f]+)?{_AFTER}"
)
_JOINT = re.compile(r"[,:]? ?(?:(?P<word>in) |- )?")
_OFFSET = re.compile(r" ?\+ ?(?:0x[0-9a-f]+|\d+)$")
_BRACKETS = re.compile(r"\([^()]*\)|<[^<>]*>|\{[^{}]*\}")
_NAME = re.compile(r"(?:[\w~@$§]+(?:(?:::|\.)[\w~@$§]+)*|\?\?+)(?: ?§)?(?: const)?")
_CODE_LIKE = re.compile(r"_|::|[a-z][A-Z]|<|\?\?")
_MAX_NESTING = 8

ELISION = re.compile(
    r"(?:#\d+(?: ?(?:-+|\.\.+) ?#?\d+)? )?(?:[\[(<]? ?\.\.\.(?!/).{0,80}|⋮"
    r"|[\[(<].{0,40}\b(?:frames?|snip\w*|omitted|elided|skipped|truncated)\b.{0,40}[\])>])"
)


class FrameCertainty(enum.IntEnum):
    """How surely a line is a frame. Prose, lists and source code can all look like the weaker kinds."""

    NONE = enum.auto()  # It counts only among surer frames: `#3 main`, `model.py:12`.
    SOME = enum.auto()  # It counts beside another, or under a heading: `model.py:12 forward`.
    ENOUGH = enum.auto()  # It counts alone: `forward (model.py:12)`, `#0 gemm in libblas.so`.


@dataclass(frozen=True, slots=True)
class Shorthand:
    evidence: FrameCertainty
    function: str | None
    file: str | None
    line: str | None
    library: str | None
    address: str | None
    number: int | None
    calls: bool  # An arrow leads to it from the frame above.
    called: bool  # A word or an arrow says that it called the frame above.

    @property
    def is_python(self) -> bool:
        return bool(self.file and self.file.endswith((".py", ".pyx", ">")))


def parse_shorthand(text: str) -> Shorthand | None:
    """The frame that a line could be. `text` must have single spaces and no indentation."""
    return _parse(text) if len(text) <= _MAX_LENGTH else None


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Shorthand | None:
    if text.count("`") > 1:  # Several backticks are Markdown's, since lldb prints only one.
        text = text.replace("`", "")
    lead = _LEAD.match(text)
    assert lead  # Every part of the pattern is optional.
    rest = _REMARK.sub("", text[lead.end() :])
    qualifier = _QUALIFIER.match(rest)
    rest = rest[qualifier.end() :] if qualifier else rest
    place, rest = _take(_PLACE, rest)
    library, rest = (qualifier.groupdict(), rest) if qualifier else _take(_LIBRARY, rest)
    joint = _JOINT.match(rest)
    assert joint
    function = _OFFSET.sub("", rest[joint.end() :])
    function = function[1:-1] if re.fullmatch(r"\([\w.<>]+\)", function) else function
    number = lead["number"] or lead["index"]
    if function and not _is_name(function):
        return None
    if rest.startswith(": ") and not joint["word"] and not number:  # A compiler or grep prints this.
        return None
    if not (place or library or (function and number) or "::" in function):
        return None

    code_like = bool(_CODE_LIKE.search(function))
    if function and (lead["tool"] or (lead["number"] and (library or place.get("line")))):
        evidence = FrameCertainty.ENOUGH
    elif function and place.get("line"):
        evidence = (
            FrameCertainty.ENOUGH if joint["word"] or place["open"] or code_like else FrameCertainty.SOME
        )
        # An English word may be a function's name too: "Fixed (model.py:12)".
        evidence = FrameCertainty.SOME if function.istitle() and not code_like else evidence
    elif qualifier and function and re.search(r"\.\w|^lib", qualifier["library"]):
        evidence = FrameCertainty.ENOUGH
    elif number == "0" or (number and "::" in function) or (code_like and (library or place)):
        evidence = FrameCertainty.SOME
    else:
        evidence = FrameCertainty.NONE
    return Shorthand(
        evidence,
        function or None,
        place.get("file"),
        place.get("line"),
        library.get("library"),
        lead["address"],
        int(number) if number else None,
        bool(lead["calls"]),
        bool(lead["called"]),
    )


def _take(pattern: re.Pattern[str], text: str) -> tuple[dict[str, str], str]:
    """The named parts of the first match, and the text without it."""
    found = pattern.search(text)
    return (found.groupdict(), text[: found.start()] + text[found.end() :]) if found else ({}, text)


def _is_name(text: str) -> bool:
    """Whether it is one name, with any parameters and template arguments."""
    for _ in range(_MAX_NESTING):
        text, groups = _BRACKETS.subn("§", text)
        if not groups:
            break
    return (
        bool(_NAME.fullmatch(text))
        and not text[0].isdigit()
        and (text == "raise" or not keyword.iskeyword(text))
    )
