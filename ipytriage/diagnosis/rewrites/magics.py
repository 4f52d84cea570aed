"""Makes a cell parse as Python without moving any of its Python."""

import keyword
import re
import textwrap

_RUNS_PYTHON = ("time", "timeit", "capture", "prun")
_LINE = r"(?:\\\r?\n|[^\n])*"
_CELL_MAGIC = re.compile(r"(?:[ \t\r]*\n)*%%(\w+)[^\n]*\n?")
_TIMED = re.compile(r"([ \t]*)%time (?=[ \t]*[A-Za-z_])(?![ \t]*(?:for|while|with|if)\b)")
_ESCAPED = re.compile(rf"([ \t]*)(?:[%!?]{_LINE}|[\w.*]+\?\??[ \t\r]*(?=\n|\Z))")
_CAPTURED = re.compile(rf"([ \t]*[\w., \t]+=[ \t]*)[%!]{_LINE}")
_RUNS_REST = re.compile(r"%(?:time|timeit|prun)\b(?:\s+-\w+(?:\s+\d+)?)*(.*)", re.DOTALL)
_EXPANDED = re.compile(r"\{([^{}]*)\}|\$([a-z_]\w*)")
_NAME = re.compile(r"""'[^'\n]*'|"[^"\n]*"|(?<![\w.])([^\W\d]\w*)\b(?!=[^=])""")
_TOKEN = re.compile(
    r"""\#[^\n]*|\\\r?\n|'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\""""
    r"""|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"|[(\[{]|[)\]}]|\n""",
    re.DOTALL,
)


def unindented(source: str) -> str:
    """Dedent a cell that is indented as a whole, as IPython does before it runs one."""
    return textwrap.dedent(source) if source[:1] in (" ", "\t") else source


def as_python(source: str, with_names: bool = False) -> tuple[str | None, int]:
    """Replace IPython's syntax by Python of the same length, and find where the body starts below any cell magics.

    The source that is returned is None under a magic whose body is not Python. With `with_names`, each magic becomes
    a tuple of the names that it reads, so lines keep their numbers but offsets change.
    """
    position = 0
    while magic := _CELL_MAGIC.match(source, position):
        if magic[1] not in _RUNS_PYTHON:
            return None, 0
        position = magic.end()
    body = position
    parts = [re.sub(r"[^\n]", " ", source[:position])]
    while position < len(source):
        if timed := _TIMED.match(source, position):
            end = _end_of_statement(source, timed.end())
            parts.append(f"{timed[1]}if 1: {source[timed.end() : end]}")
        elif escape := _ESCAPED.match(source, position) or _CAPTURED.match(source, position):
            end = min(escape.end() + 1, len(source))
            magic_text, rest = source[escape.end(1) : escape.end()], source[escape.end() : end]
            blank = "0" + re.sub(r"[^\n]", " ", magic_text[1:])
            parts.append(escape[1] + (_names_read(magic_text) if with_names else blank) + rest)
        else:
            end = _end_of_statement(source, position)
            parts.append(source[position:end])
        position = end
    return "".join(parts), body


def _names_read(magic: str) -> str:
    runs = _RUNS_REST.match(magic)
    code = runs[1] if runs else " ".join(map("".join, _EXPANDED.findall(magic)))
    names = (name for name in _NAME.findall(code) if name and not keyword.iskeyword(name))
    return "(" + "".join(f"{name}," for name in names) + "\n" * magic.count("\n") + ")"


def _end_of_statement(source: str, position: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, position):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(source)
