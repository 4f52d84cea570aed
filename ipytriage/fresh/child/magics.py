"""The magics that a child defers to the kernel, or that the kernel repeats after it."""

import contextlib
import functools
import io
import re
from collections.abc import Iterable
from typing import Any

from IPython.core.magic import no_var_expand

from ...compat.ipython_shell import FIND_MAGIC
from ..messages import MagicCall
from ..tracebacks import error_of, reraise

# These work only in the kernel, so they wait until the cell has ended.
DEFERRED = frozenset({"debug", "isolate", "triage", "history", "hist", "logstart", "logstop", "store"})
# These change the shell and not the variables, so the kernel repeats them.
REPEATED = frozenset(
    {"load_ext", "reload_ext", "unload_ext", "aimport", "autoreload", "config", "matplotlib"}
    | {"alias", "alias_magic", "unalias", "autoawait", "autocall", "automagic", "bookmark"}
    | {"colors", "pdb", "pprint", "precision", "xmode"}
)
EXTENSION_MAGICS = frozenset({"load_ext", "reload_ext", "unload_ext"})


def is_for_the_kernel(cell: str) -> bool:
    """Whether a cell only asks for help or sets up the shell, so that `%isolate on` should not isolate it."""
    lines = [line.strip() for line in cell.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if lines and re.match(r"%%(isolate|triage)\b", lines[0]):
        return True
    magics = (re.match(r"%(\w+)|\?.*|[\w.%]+\?+$|exit\b|quit\b", line) for line in lines)
    return all(found and found[1] in (None, *DEFERRED, *REPEATED) for found in magics)


def adapt_magics(shell: Any) -> list[MagicCall]:
    """Change a child's magics, and return the list that collects the calls for the kernel to make."""
    calls: list[MagicCall] = []
    find = FIND_MAGIC.of(shell)

    def find_magic(kind: str, name: str) -> Any:
        if kind == "line" and name in DEFERRED:
            return no_var_expand(lambda line: calls.append(MagicCall(name, line, shown=False)))
        magic = find(kind, name)
        if magic is None or kind != "line" or name not in REPEATED:
            return magic

        @functools.wraps(magic)
        def repeated(line: str) -> Any:
            ours = name in EXTENSION_MAGICS and "ipytriage" in line
            ours |= name == "config" and "TriageMagics" in line
            result = None if ours else magic(line)
            calls.append(MagicCall(name, line, shown=not ours))
            return result

        return repeated

    @no_var_expand
    def isolate(_line: str, cell: str) -> None:
        """The cell is isolated already, so it just runs."""
        result = shell.run_cell(cell)
        if error := error_of(result):
            reraise(shell, error)

    FIND_MAGIC.replace(shell, find_magic)
    shell.magics_manager.magics["cell"]["isolate"] = isolate
    return calls


def repeat_magics(shell: Any, calls: Iterable[MagicCall]) -> None:
    """Make those calls in the kernel."""
    for call in calls:
        with contextlib.redirect_stdout(io.StringIO()) if call.shown else contextlib.nullcontext():
            # `run_line_magic` would expand the line's variables, which the child has done already.
            FIND_MAGIC.of(shell)("line", call.name)(call.line)
