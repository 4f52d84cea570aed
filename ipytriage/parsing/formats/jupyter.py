"""What Jupyter, Colab, VS Code and their kin say when the kernel dies. None of them knows why, as a rule."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_DIED = re.compile(
    r"kernel (?:for .{1,200} )?appears to have died|kernel (?:process )?(?:has )?(?:died|crashed|dies)"
    r"|KernelRestarter: restart|kernel \S+ restarted|\bdead kernel|DeadKernelError|session crashed"
    r"|Python kernel is unresponsive|kernel keeps (?:dying|crashing|restarting)"
    r"|python(?:\.exe)? (?:has )?(?:stopped working|quit unexpectedly)",
    re.I,
)
_OUT_OF_MEMORY = re.compile(
    r"crashed after using all available RAM|tried to allocate more memory than is available"
)


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for line in lines:
        if _OUT_OF_MEMORY.search(line.text):
            found.add_ending("jupyter", Ending(line, Weight.CAUSE, "killed", line.text))
        elif _DIED.search(line.text):
            found.add_ending("jupyter", Ending(line, Weight.ECHO, "crashed", line.text))
