"""Shortens the symbols and signatures of native functions to their names."""

from __future__ import annotations

import functools
import re

from ..report import Frame
from . import rust

_UNKNOWN = re.compile(r"\?+|<?\(?unknown.*|n/a|0x[0-9a-f]+|___lldb_unnamed_symbol.*|")
_TOKEN = re.compile(
    r"\boperator(?: ?(?:\(\)|[<>=!+*/-]{1,3} ?)| (?=\w)(?:[\w:]+ )*)|\(anonymous namespace\)|->|[<>(){} ]"
)
_NOISE = re.compile(r" \[clone [^\]]{1,60}\]|\[abi:\w+\]|@@?(?:GLIBC|CXXABI|plt)[\w.]*| \[(?:inlined|opt)\]")
_UNSPOKEN = re.compile(r"\(anonymous namespace\)::|__cxx11::|__1::| const\b")
_LONG = 100  # A report keeps the template arguments of a name up to this length.
_MAX_NAME = 300
_MAX_SHOWN = 140

_MANGLED = re.compile(r"__?Z|ZNK?\d")  # Markdown may have taken the underscore for emphasis.
_LENGTH = re.compile(r"[1-9][0-9]{0,2}")
_SKIPPED = re.compile(r"S[0-9A-Z]{0,3}_|T[0-9]{0,3}_|L[a-z]n?[0-9]{1,20}E")


def function_name(symbol: str | None) -> str | None:
    """The qualified name in a symbol or a signature: no return type, parameters or long templates."""
    symbol = _NOISE.sub("", symbol or "").strip()
    if _UNKNOWN.fullmatch(symbol):
        return None
    symbol = rust.demangle(symbol) or symbol
    if _MANGLED.match(symbol):
        return (_demangled(symbol.partition("Z")[2]) or symbol)[:_MAX_NAME]
    name, groups = _name_in_signature(symbol)
    return (name if len(name) <= _LONG else _emptied(name, groups, "...")).strip()[:_MAX_NAME] or None


def short_name(frame: Frame) -> str:
    """The frame's function as reports and diagnoses show it, such as `at::native::axpy<…>`."""
    if frame.function is None:
        return "(unnamed)"
    name = frame.function if frame.kind == "python" else _short_native_name(frame.function[:20_000])
    name = " ".join(name[: 4 * _MAX_SHOWN].split())
    return name if len(name) <= _MAX_SHOWN else name[: _MAX_SHOWN - 1] + "…"


@functools.lru_cache(maxsize=1024)
def _short_native_name(symbol: str) -> str:
    name, groups = _name_in_signature(_UNSPOKEN.sub("", _NOISE.sub("", symbol)))
    # A leading group names a Rust type, as in `<Cache as Load>::load`, and short braces name a closure.
    lists = [(left, right) for left, right in groups if left and (name[left] != "{" or right - left > 24)]
    return _emptied(name, lists, "…") or symbol


def _emptied(name: str, groups: list[tuple[int, int]], mark: str) -> str:
    """The name with `mark` in the place of what each pair of brackets holds."""
    parts, start = [], 0
    for left, right in groups:
        parts.append(name[start : left + 1] + mark)
        start = right - 1
    return "".join(parts) + name[start:]


def _name_in_signature(signature: str) -> tuple[str, list[tuple[int, int]]]:
    """The name between the return type and the parameters, and the spans of the outermost brackets in it."""
    start, end, depth, opened = 0, len(signature), 0, 0
    groups: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(signature):
        mark = token[0]
        if mark in "<({":
            opened = opened if depth else token.start()
            depth += 1
        elif mark in ">)}" and depth:
            depth -= 1
            if depth == 0 and mark == ")" and not signature.startswith(("::", " const::"), token.end()):
                end = opened
                break
            if depth == 0:
                groups.append((opened, token.end()))
        elif mark == " " and depth == 0 and not signature.startswith(("const::", "("), token.end()):
            if signature.startswith("-[") or signature[token.end() :] == "const":
                break
            start, groups = token.end(), []
        elif mark == " " and depth == 0 and signature.startswith("(anon", token.end()):
            start, groups = token.end(), []
    if depth:  # The line was cut short.
        end = opened
    return signature[start:end], [(left - start, right - start) for left, right in groups]


def _demangled(mangled: str) -> str:
    """The names in an Itanium-mangled symbol, leaving out its template arguments and parameters."""
    nested = mangled.startswith("N")
    names: list[str] = []
    at, depth = int(nested), 0
    while at < len(mangled) and (nested or not names or names == ["std"]):
        if length := _LENGTH.match(mangled, at):
            at = length.end() + int(length[0])
            if depth == 0:
                names.append(mangled[length.end() : at].replace("_GLOBAL__N_1", "(anonymous namespace)"))
        elif skipped := _SKIPPED.match(mangled, at):
            at = skipped.end()
        elif depth == 0 and (special := _special_name(mangled[at : at + 2], names)):
            names.append(special)
            at += 2
        elif mangled[at] == "E" and depth == 0:
            break
        else:
            depth += (mangled[at] in "INJXF") - (mangled[at] == "E")
            at += 1
    return "::".join(names)


def _special_name(code: str, names: list[str]) -> str | None:
    if names and code in ("C1", "C2", "D0", "D1", "D2"):
        return names[-1] if code[0] == "C" else "~" + names[-1]
    return {"St": "std", "cl": "operator()", "nw": "operator new", "dl": "operator delete"}.get(code)
