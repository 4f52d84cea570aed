"""What the operating system says about processes."""

import sys

from .base import ProcessTable
from .procfs import ProcTable
from .ps import PsTable


def process_table() -> ProcessTable:
    if sys.platform == "linux":
        return ProcTable()
    return ProcessTable() if sys.platform == "win32" else PsTable()
