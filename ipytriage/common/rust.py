"""Demangles Rust's symbols, for live frames and pasted ones alike.

There are two manglings. The legacy one is a C++ nested name that ends in a hash. The grammar of the other, v0, is in
the rustc book under "Symbol Mangling", and the methods of `_V0` are named after its rules.
"""

from __future__ import annotations

import re
import string

# macOS adds an underscore, and Windows's debuggers and Markdown take one away.
_LEGACY = re.compile(r"_{0,2}ZN(\d[\w$.]*17h[0-9a-f]{16})E(?:\.[\w.]{0,60})?", re.A)
_V0_SYMBOL = re.compile(r"_{0,2}R([CNMXYI]\w+)(?:[.$][\w.$]*)?", re.A)
_HASH = re.compile(r"::h[0-9a-f]{16}(?:\.llvm\.\d+)?$")
_CRATE_HASH = re.compile(r"(?<=\w)\[[0-9a-f]{12,16}\]")
_ESCAPE = re.compile(r"(?:(?<!\w)_)?\$(?:(?P<name>[A-Z]{1,2})|u(?P<code>[0-9a-f]{2,5}))\$")
_ESCAPES = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ","}

_DECIMAL = re.compile(r"0|[1-9][0-9]{0,4}")
_BASE_62 = re.compile(r"[0-9a-zA-Z]{0,12}_")
_CONSTANT = re.compile(r"n?[0-9a-f]*_")
_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase
_BASIC_TYPES = {
    "a": "i8", "b": "bool", "c": "char", "d": "f64", "e": "str", "f": "f32", "h": "u8", "i": "isize",
    "j": "usize", "l": "i32", "m": "u32", "n": "i128", "o": "u128", "p": "_", "s": "i16", "t": "u16",
    "u": "()", "v": "...", "x": "i64", "y": "u64", "z": "!",
}  # fmt: skip
_POINTERS = {"R": "&", "Q": "&mut ", "P": "*const ", "O": "*mut "}
_NAMESPACES = {"C": "closure", "S": "shim"}
# Back references can make a short symbol stand for an enormous name, or for itself.
_MAX_STEPS = 5000


def demangle(symbol: str) -> str | None:
    """The path without its hashes, or None if the symbol is not known to be Rust's.

    It also finishes a name that gdb or a full backtrace has demangled in part.
    """
    if legacy := _LEGACY.fullmatch(symbol):
        symbol = _nested_name(legacy[1])
    elif v0 := _V0_SYMBOL.fullmatch(symbol):
        try:
            return _V0(v0[1]).symbol()
        except (ValueError, RecursionError):
            return None
    if hashed := _HASH.search(symbol):
        return _ESCAPE.sub(_unescaped, symbol[: hashed.start()].replace("..", "::"))
    path, hashes = _CRATE_HASH.subn("", symbol)
    return path if hashes else None


def _nested_name(mangled: str) -> str:
    names, at = [], 0
    while length := _DECIMAL.match(mangled, at):
        at = length.end() + int(length[0])
        names.append(mangled[length.end() : at])
    return "::".join(names)


def _unescaped(escape: re.Match[str]) -> str:
    if escape["name"]:
        return _ESCAPES.get(escape["name"], escape[0])
    character = chr(int(escape["code"], 16))
    return character if character.isprintable() else escape[0]


class _V0:
    """Reads one symbol, and leaves out its generic arguments. Raises ValueError if it is malformed."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._steps = 0
        self._skipping = False

    def symbol(self) -> str:
        path = self._path()
        if self._at < len(self._text):
            self._path()  # This is the crate that instantiated the function.
        if self._at < len(self._text) or not path:
            raise ValueError("This is not one whole symbol.")
        return path

    def _path(self) -> str:
        tag = self._next()
        if tag == "C":
            self._optional_number("s")
            return self._identifier()
        if tag == "N":
            namespace, parent = self._next(), self._path()
            index, name = self._optional_number("s"), self._identifier()
            if namespace.isupper():
                name = f"{{{_NAMESPACES.get(namespace, namespace)}{name and ':'}{name}#{index}}}"
            return f"{parent}::{name}" if name else parent
        if tag in "MX":
            self._optional_number("s")
            self._path()  # This is the module that holds the `impl` block.
        if tag == "M":
            return f"<{self._type()}>"
        if tag in "XY":
            return f"<{self._type()} as {self._path()}>"
        if tag == "I":
            path = self._path()
            self._generic_arguments()
            return path
        if tag == "B":
            return self._back_reference()
        raise ValueError(f"No path starts with {tag}.")

    def _generic_arguments(self) -> None:
        skipping, self._skipping = self._skipping, True
        while not self._take("E"):
            if self._take("K"):
                self._constant()
            elif not self._optional_number("L"):
                self._type()
        self._skipping = skipping

    def _type(self) -> str:
        tag = self._next()
        if tag in _BASIC_TYPES:
            return _BASIC_TYPES[tag]
        if tag in _POINTERS:
            self._optional_number("L")
            return _POINTERS[tag] + self._type()
        if tag == "S":
            return f"[{self._type()}]"
        if tag == "A":
            item = self._type()
            self._constant()
            return f"[{item}; _]"
        if tag == "T":
            return f"({self._types()})"
        if tag == "F":
            return self._function_signature()
        if tag == "D":
            return self._dynamic_bounds()
        self._at -= 1
        return self._path()

    def _types(self) -> str:
        types = []
        while not self._take("E"):
            types.append(self._type())
        return ", ".join(types)

    def _function_signature(self) -> str:
        self._optional_number("G")
        self._take("U")
        if self._take("K") and not self._take("C"):
            self._identifier()
        return f"fn({self._types()}) -> {self._type()}".removesuffix(" -> ()")

    def _dynamic_bounds(self) -> str:
        self._optional_number("G")
        traits = []
        while not self._take("E"):
            traits.append(self._path())
            while self._take("p"):
                self._identifier()
                self._type()
        self._optional_number("L")
        return f"dyn {' + '.join(traits)}"

    def _constant(self) -> None:
        if self._next() != "p":
            self._match(_BASE_62 if self._text[self._at - 1] == "B" else _CONSTANT)

    def _back_reference(self) -> str:
        """Follow a reference to an earlier path or type. Every path is also a type, so both are read as types."""
        target = self._number()
        if self._skipping:
            return ""
        after, self._at = self._at, target
        name = self._type()
        self._at = after
        return name

    def _identifier(self) -> str:
        is_punycode = self._take("u")
        length = int(self._match(_DECIMAL))
        self._take("_")
        name = self._text[self._at : self._at + length]
        self._at += length
        self._steps += length // 16
        if len(name) < length:
            raise ValueError("The symbol was cut short.")
        return "-".join(name.rsplit("_", 1)).encode().decode("punycode") if is_punycode else name

    def _optional_number(self, tag: str) -> int:
        return self._number() + 1 if self._take(tag) else 0

    def _number(self) -> int:
        digits = self._match(_BASE_62)[:-1]
        value = sum(_DIGITS.index(digit) * 62**place for place, digit in enumerate(reversed(digits)))
        return value + bool(digits)

    def _match(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self._text, self._at)):
            raise ValueError("A number is missing.")
        self._at = found.end()
        return found[0]

    def _take(self, tag: str) -> bool:
        taken = self._text[self._at : self._at + 1] == tag
        self._at += taken
        return taken

    def _next(self) -> str:
        self._steps += 1
        if self._at >= len(self._text) or self._steps > _MAX_STEPS:
            raise ValueError("The symbol was cut short, or never ends.")
        self._at += 1
        return self._text[self._at - 1]
