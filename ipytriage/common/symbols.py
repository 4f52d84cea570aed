"""Native function names, as short as a person would say them."""

from __future__ import annotations

import re

from . import rust

_UNKNOWN = re.compile(r"\?+|<?\(?unknown.*|n/a|0x[0-9a-f]+|___lldb_unnamed_symbol.*|")
_TOKEN = re.compile(r"operator ?(?:\(\)|[<>=!+*/-]{1,3}|new|delete)|\(anonymous namespace\)|->|[<>(){} ]")
_NOISE = re.compile(r" \[clone [^\]]{1,60}\]|\[abi:\w+\]|@@?(?:GLIBC|CXXABI|plt)[\w.]*| \[(?:inlined|opt)\]")
_LONG = 100
_MAX_NAME = 300

_MANGLED = re.compile(r"__?Z|ZNK?\d")  # Markdown takes the underscore for emphasis.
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
    return _name_in_signature(symbol)[:_MAX_NAME] or None


def _name_in_signature(signature: str) -> str:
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
    if end - start <= _LONG:
        return signature[start:end].strip()
    parts = []
    for left, right in groups:
        parts.append(signature[start : left + 1] + "...")
        start = right - 1
    return ("".join(parts) + signature[start:end]).strip()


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
