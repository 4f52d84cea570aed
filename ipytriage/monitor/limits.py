"""The limits at which a cell is stopped, and the parser for sizes that the user writes."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from .memory.ceiling import Ceiling

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:(%)|([kmgt])(?:i?b|i)?|b)?", re.IGNORECASE | re.ASCII)
ANSWER_SECONDS = 1.0  # How long a cell has to answer Stop before it is ended.
HANDLING_STOP = "The cell is handling Stop. Stop again to end it and lose its changes."
_SMALLEST = 2**20
_EXAMPLES = "Write it like 700M, 4G, 4GiB or 50%."


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    hang: float | None = None  # The cell is stopped after this many seconds without progress.
    memory: int | None = None  # Even without this limit, the cell is stopped just short of the system's.
    trace: bool = True
    stall_note: float | None = 30.0  # After this many seconds without progress, the user sees where it waits.
    # The variable is read where the cell runs, since the monitor may have started before the user set it.
    visible_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))


def parse_size(text: str) -> int:
    """The bytes in "700M", "4GiB" or "50%" (of the container's or machine's memory). Units are binary."""
    match = _SIZE.fullmatch(text.strip())
    if not match or len(match[1]) > 20:
        raise ValueError(f"{text!r} is not a size. {_EXAMPLES}")
    number, percent, unit = float(match[1]), match[2], match[3]
    if percent:
        size = _share_of_memory(number, text)
    else:
        size = int(number * 1024 ** (" kmgt".index(unit.lower()) if unit else 0))
    if size < _SMALLEST:
        raise ValueError(f"{text!r} is less than 1 MiB, in which no cell can run. {_EXAMPLES}")
    return size


def _share_of_memory(percent: float, text: str) -> int:
    if percent > 100:
        raise ValueError(f"{text!r} is more than all of the memory. {_EXAMPLES}")
    total = Ceiling.find().limit
    if total is None:
        raise ValueError(f"{text!r} cannot be used: this machine's memory is unknown. Give a size, like 4G.")
    return int(total * percent / 100)
