"""The command line that starts one of ipytriage's own processes."""

import os
import sys

_PACKAGE = __name__.partition(".")[0]
_SEARCH_PATH = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_command(module: str, handle: int | None, *options: str) -> list[str]:
    """The command that calls `main(handle)` in a module of this copy of the package, and leaves `sys.path` clean."""
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"sys.path.insert(0, {_SEARCH_PATH!r}); import {_PACKAGE}; del sys.path[0]; "
        f"from {_PACKAGE}.{module} import main; main({handle})"
    )
    return [sys.executable, *options, "-c", code]
