"""The options of an `%%isolate` line, and the cell that they apply to.

The command line shares `seconds`, so this module imports IPython only to report a mistake.
"""

import argparse
import dataclasses
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from .monitor import Limits, parse_size
from .monitor.stacks.cell_lines import header_of


@dataclass(frozen=True)
class Options:
    backend: Literal["auto", "fork", "fresh"] = "auto"
    timeout: float | None = None
    hang: float | None = None
    memory_limit: int | None = None
    env: tuple[tuple[str, str], ...] = ()
    guard: bool = False
    retry: int = 0
    discard: bool = False
    trace: bool = True
    stall_note: float = 30.0
    output_limit: int = 32 * 2**20

    @property
    def limits(self) -> Limits:
        return Limits(self.timeout, self.hang, self.memory_limit, self.trace, self.stall_note)


@dataclass(frozen=True)
class IsolatedCell:
    body: str
    options: Options = Options()
    words: tuple[str, ...] = ()  # The options as the user wrote them, so that a workaround can repeat them.
    offset: int = 0  # The number of lines above the body in the editor.
    header: str = ""  # The text of those lines, if the body is compiled below them. A re-run has none.
    text: str | None = None  # The whole cell. Jupyter's debugger looks for a file that is named after it.

    @classmethod
    def parse(cls, line: str, body: str, defaults: Options, offset: int = 1) -> "IsolatedCell":
        words = split_words(line, "%%isolate")
        # IPython drops a cell's leading blank lines, and numbers the rest from 1.
        blank = re.match(r"([ \t]*\r?\n)*", body)
        assert blank is not None
        offset += blank[0].count("\n")
        return cls(body[blank.end() :], parse_options(words, defaults), tuple(words), offset)

    @classmethod
    def of_words(cls, words: Sequence[str], body: str, defaults: Options) -> "IsolatedCell":
        return cls.parse(shlex.join(words), body, defaults, offset=0)

    @classmethod
    def from_text(cls, text: str, defaults: Options) -> "IsolatedCell":
        """Read a whole cell, with or without its `%%isolate` line."""
        if found := re.match(r"\s*%%isolate\b(.*)\n?", text):
            return cls.parse(found[1], text[found.end() :], defaults, text.count("\n", 0, found.end()))
        return cls.parse("", text, defaults, offset=0)

    def as_typed(self, text: str, outer: str = "") -> "IsolatedCell":
        """Number the lines as the editor does. `outer` is the running cell, in which a magic may wrap `text`."""
        is_within = outer.rstrip().endswith(self.body.rstrip()) and "%%isolate" in header_of(outer)
        header = header_of(outer if is_within else text)
        # Under `%isolate on` the cell has no `%%isolate` line, and a pasted `>>>` prompt can hide that line.
        if self.body.lstrip() == text.lstrip() or "%%isolate" not in header:
            header = "\n" * self.offset
        return dataclasses.replace(self, offset=header.count("\n"), header=header, text=text)

    def with_options(self, **changes: object) -> "IsolatedCell":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))  # type: ignore[arg-type]


class MagicParser(argparse.ArgumentParser):
    """A parser that reports a mistake as IPython's one-line UsageError."""

    def __init__(self, prog: str, **settings: object) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        magic = self.prog.split()[0]
        _refuse(f"{self.prog}: {message}. Run `{magic}?` for the options.")


def _refuse(message: str) -> NoReturn:
    from IPython.core.error import UsageError

    raise UsageError(message) from None


def split_words(line: str, magic: str) -> list[str]:
    """Split the line as a shell does, so that only an unquoted `#` at the start of a word begins a comment."""
    # shlex's own handling of comments would cut `A=b#c` too. So try each place where a comment could begin.
    for end in (*(found.start() for found in re.finditer(r"(^|[ \t])(?=#)", line)), len(line)):
        try:
            return shlex.split(line[:end])
        except ValueError as error:
            problem = str(error).lower()
    _refuse(f"{magic}: {problem} in {line.strip()!r}. Check the quotes.")


def parse_options(words: Sequence[str], defaults: Options) -> Options:
    given = vars(PARSER.parse_args(words))
    given["env"] = tuple(dict([*defaults.env, *given.get("env", ())]).items())
    options = dataclasses.replace(defaults, **given)
    if given.get("backend") == "fork" and (options.env or options.guard):
        PARSER.error("--env and --guard need a new interpreter, so leave out --backend fork")
    return options


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals) or "\0" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


PARSER = MagicParser("%%isolate", argument_default=argparse.SUPPRESS)
PARSER.add_argument("--backend", choices=["auto", "fork", "fresh"])
PARSER.add_argument("--timeout", type=seconds)
PARSER.add_argument("--hang", type=seconds)
PARSER.add_argument("--memory-limit", type=_size)
PARSER.add_argument("--env", type=_variable, action="append")
PARSER.add_argument("--guard", action="store_true")
PARSER.add_argument("--retry", type=_count)
PARSER.add_argument("--discard", action="store_true")
PARSER.add_argument("--no-trace", dest="trace", action="store_false")
