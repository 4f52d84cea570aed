"""The names that a piece of code uses, read from its bytecode."""

import ast
import dis
import functools
import re
import types
import warnings
from dataclasses import dataclass, field
from itertools import accumulate

_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL", "DELETE_NAME"})
_MODULE_FINDERS = ("modules", "import_module", "__import__")
_WORD = re.compile(r"[^\W\d]\w*")
_ADDRESS = re.compile(r"\w+(\.\w+)+")
_LONGEST_NAME = 200


@dataclass
class Mentions:
    variables: set[str] = field(default_factory=set)
    # All names, including attributes, imports and short strings.
    words: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # Attributes that are set or deleted.
    imports: set[str] = field(default_factory=set)

    def add(self, other: "Mentions") -> None:
        self.variables |= other.variables
        self.words |= other.words
        self.stored |= other.stored
        self.imports |= other.imports


def in_source(source: str) -> Mentions:
    try:
        with warnings.catch_warnings():
            # The child will show the warnings, and they must appear only once.
            warnings.simplefilter("ignore")
            code = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        # IPython compiles one statement at a time, so those before the faulty one still run.
        return Mentions(set(_WORD.findall(source)))
    return in_code(code)


@functools.lru_cache(maxsize=4096)
def in_code(code: types.CodeType) -> Mentions:
    found = Mentions(words=set(code.co_names))
    module = previous = ""
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if instruction.opcode in dis.hasname:
            # This matches `sys.modules[__name__]`.
            if argument == "__name__" and previous in _MODULE_FINDERS:
                found.words.add("__main__")
            previous = argument
        if name in _READS:
            found.variables.add(argument)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            found.stored.add(argument)
        elif name == "IMPORT_NAME":
            module = argument
            found.imports |= {module, module.partition(".")[0]}
        elif name == "IMPORT_FROM":
            found.imports.add(f"{module}.{argument}")
    if "getmodule" in code.co_names or {"modules", "__module__"} <= found.words:
        found.words.add("__main__")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found.add(in_code(constant))
        elif isinstance(constant, str):
            if len(constant) <= _LONGEST_NAME:
                found.words.add(constant)
            # `mock.patch` takes its target as a string.
            if "patch" in code.co_names and _ADDRESS.fullmatch(constant):
                *path, name = constant.split(".")
                found.imports.update(accumulate(path, "{}.{}".format))
                found.stored.add(name)
                found.words.update(path)
            found.variables.update(
                _WORD.findall(constant) if "timeit" in code.co_names else in_text(constant)
            )
    return found


def in_text(text: str) -> list[str]:
    """The names in a string that may be a query.

    pandas' `query`, model formulas and SQL engines look up variables by such names.
    """
    return _WORD.findall(text) if re.search(r"@\w|~|(?i:\bselect\b)", text) else []
