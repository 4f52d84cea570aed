"""The watchdog of torch's process groups."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout|Timeout at NCCL work|watchdog got stuck"
    r"|Heartbeat monitor timed out|ran for \d+ milliseconds before timing out"
)
_RANK = re.compile(r"\bRank (\d{1,6})\]")
_LOG = re.compile(r"NCCL (?:WARN|INFO) |last enqueued (?:NCCL )?work|NCCL operations have failed")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for line in lines:
        if _TIMEOUT.search(line.text):
            rank = _RANK.search(line.text)
            found.add_ending(
                "nccl", Ending(line, Weight.CAUSE, "hung", line.text, rank=int(rank[1]) if rank else None)
            )
        elif _LOG.search(line.text):
            found.saw("nccl", line)
