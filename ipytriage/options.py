"""The words of an `%%isolate` line, and the cell that they apply to."""

import argparse
import dataclasses
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from IPython.core.error import UsageError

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
    words: tuple[str, ...] = ()  # As the user wrote them, for workarounds to keep.
    offset: int = 0  # Lines above the body in the editor.
    header: str = ""  # Those lines, if the body is to be compiled below them. A re-run's is not.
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
        """Number its lines as the editor does. `outer` is the cell that is running, which may be a magic's."""
        is_within = outer.rstrip().endswith(self.body.rstrip()) and "%%isolate" in header_of(outer)
        header = header_of(outer if is_within else text)
        # Under `%isolate on` the cell has no such line of its own, and a pasted prompt can hide it.
        if self.body.lstrip() == text.lstrip() or "%%isolate" not in header:
            header = "\n" * self.offset
        return dataclasses.replace(self, offset=header.count("\n"), header=header, text=text)

    def with_options(self, **changes: object) -> "IsolatedCell":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))  # type: ignore[arg-type]


class MagicParser(argparse.ArgumentParser):
    """Reports a mistake as IPython's one-line UsageError."""

    def __init__(self, prog: str, **settings: object) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        magic = self.prog.split()[0]
        raise UsageError(f"{self.prog}: {message}. Run `{magic}?` for the options.")


def split_words(line: str, magic: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would cut a value at its '#'.
    words = []
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(f"{magic}: {str(error).lower()} in {line.strip()!r}. Check the quotes.") from None
    return words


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
