"""What torchrun, Slurm and other schedulers say of the processes that they ran."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import SIGNAL_WORDS, outcome_of, signal_named
from ..findings import Ending, ParsedFindings, Weight
from ..text import Line
from .exit_codes import add_exit_code

_FAILED = re.compile(r"failed \(exitcode: (?P<code>-?\d{1,10})\) local_rank: (?P<rank>\d{1,6})")
_RANK = re.compile(r"rank ?: (\d{1,6}) \(local_rank")
_EXIT_CODE = re.compile(r"exitcode ?: (-?\d{1,10}) \(pid")
_TABLE = re.compile(r"(?:time|host|error_file) ?: |traceback ?: (?:To enable|Signal \d)|<NO_OTHER_FAILURES>")
_CLOSING = re.compile(
    r"Sending process \d+ closing signal|Unable to shutdown process \d+|Killing subprocess \d"
)

_TASK = re.compile(rf"srun: error: \S+ tasks? (?P<rank>\d{{1,6}})[\d,-]*: (?P<signal>{SIGNAL_WORDS})")
_OUT_OF_MEMORY = {
    "slurm": re.compile(
        r"Detected \d+ oom[-_]kill event|tasks? [\d,-]+: Out Of Memory|(?<!\w)OUT_OF_ME(?:MORY|\+)"
        r"|[Ee]xceeded (?:job|step) memory limit|[Jj]ob \S+ exceeded memory limit"
    ),
    "scheduler": re.compile(r"OOMKilled(?!\"?: false)|TERM_MEMLIMIT|job killed: v?mem "),
}
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    _read_torchrun(lines, found)
    for line in lines:
        if (task := _TASK.search(line.text)) and (signal := signal_named(task["signal"])):
            ending = Ending(
                line, Weight.STATUS, outcome_of(signal), line.text, signal, rank=int(task["rank"])
            )
            found.add_ending("slurm", ending)
        elif _CANCELLED.search(line.text):
            found.add_signal("slurm", line, "SIGTERM", line.text)
        for name, pattern in _OUT_OF_MEMORY.items():
            if pattern.search(line.text):
                found.add_ending(name, Ending(line, Weight.CAUSE, "killed", line.text, "SIGKILL"))


def _read_torchrun(lines: Sequence[Line], found: ParsedFindings) -> None:
    """The summary lists the other failures before the root cause, and they are only its echoes."""
    rank: int | None = None
    among_echoes = False
    for line in lines:
        if line.text == "Failures:" or line.text.startswith("Root Cause"):
            among_echoes = line.text == "Failures:"
        elif failed := _FAILED.search(line.text):
            add_exit_code(found, "torchrun", line, int(failed["code"]), int(failed["rank"]))
        elif ranked := _RANK.match(line.text):
            rank = int(ranked[1])
        elif code := _EXIT_CODE.match(line.text):
            if among_echoes:
                found.claim(line)
            else:
                add_exit_code(found, "torchrun", line, int(code[1]), rank)
        elif _CLOSING.search(line.text) or (rank is not None and _TABLE.match(line.text)):
            found.claim(line)
