"""The logs of what runs or watches a process: launchers, schedulers, Jupyter, NCCL's watchdog and Linux."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import SIGNAL_WORDS, outcome_of, signal_named
from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight, native_frame
from ..text import Line
from .exit_status import add_exit_code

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


def read_launchers(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read what torchrun, Slurm and other schedulers say of the processes that they ran."""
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
    """Read torchrun's summary. It lists the other ranks' failures, which follow from the root cause, before that."""
    rank: int | None = None
    among_others = False
    for line in lines:
        if line.text == "Failures:" or line.text.startswith("Root Cause"):
            among_others = line.text == "Failures:"
        elif failed := _FAILED.search(line.text):
            add_exit_code(found, "torchrun", line, int(failed["code"]), int(failed["rank"]))
        elif ranked := _RANK.match(line.text):
            rank = int(ranked[1])
        elif code := _EXIT_CODE.match(line.text):
            if among_others:
                found.claim(line)
            else:
                add_exit_code(found, "torchrun", line, int(code[1]), rank)
        elif _CLOSING.search(line.text) or (rank is not None and _TABLE.match(line.text)):
            found.claim(line)


_KERNEL_DIED = re.compile(
    r"kernel (?:for .{1,200} )?appears to have died|kernel (?:process )?(?:has )?(?:died|crashed|dies)"
    r"|KernelRestarter: restart|kernel \S+ restarted|\bdead kernel|DeadKernelError|session crashed"
    r"|Python kernel is unresponsive|kernel keeps (?:dying|crashing|restarting)"
    r"|python(?:\.exe)? (?:has )?(?:stopped working|quit unexpectedly)",
    re.I,
)
_KERNEL_OUT_OF_MEMORY = re.compile(
    r"crashed after using all available RAM|tried to allocate more memory than is available"
)


def read_jupyter(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read what Jupyter, Colab and VS Code say when the kernel dies. They seldom know why it did."""
    for line in lines:
        if _KERNEL_OUT_OF_MEMORY.search(line.text):
            found.add_ending("jupyter", Ending(line, Weight.CAUSE, "killed", line.text))
        elif _KERNEL_DIED.search(line.text):
            found.add_ending("jupyter", Ending(line, Weight.ECHO, "crashed", line.text))


_NCCL_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout|Timeout at NCCL work|watchdog got stuck"
    r"|Heartbeat monitor timed out|ran for \d+ milliseconds before timing out"
)
_NCCL_RANK = re.compile(r"\bRank (\d{1,6})\]")
_NCCL_LOG = re.compile(r"NCCL (?:WARN|INFO) |last enqueued (?:NCCL )?work|NCCL operations have failed")


def read_nccl(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read the messages of the watchdog of torch's process groups."""
    for line in lines:
        if _NCCL_TIMEOUT.search(line.text):
            rank = _NCCL_RANK.search(line.text)
            found.add_ending(
                "nccl", Ending(line, Weight.CAUSE, "hung", line.text, rank=int(rank[1]) if rank else None)
            )
        elif _NCCL_LOG.search(line.text):
            found.saw("nccl", line)


_DMESG_FAULT = re.compile(
    r"(?:traps: )?(?P<name>[^\[]{1,40})\[(?P<tid>\d{1,9})\]:? "
    r"(?:segfault at (?P<at>[0-9a-f]{1,16})|"
    r"(?:trap )?(?P<trap>invalid opcode|divide error|general protection|int3))"
    r"(?: fault)? ip[: ](?P<ip>[0-9a-f]{1,16}) sp[: ](?P<sp>[0-9a-f]{1,16})"
    r"(?:.{0,20} in (?P<library>[^\[ ]+))?"
)
_DMESG_TRAPS = {"invalid opcode": "SIGILL", "divide error": "SIGFPE", "int3": "SIGTRAP"}
_DMESG_OOM_KILL = re.compile(r"(?i:out of memory): Kill(?:ed)? process \d+|^Killed process \d+ \(")
_DMESG_OOM_CONTEXT = re.compile(r"invoked oom-killer|oom-kill:constraint|oom_reaper: reaped")
_DMESG_BLOCKED = re.compile(r"task \S+ blocked for more than \d+ seconds|soft lockup - CPU")
_DMESG_PAGE = 4096


def read_dmesg(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read the Linux kernel's log: faults, the OOM killer and the NVIDIA driver's Xid lines."""
    for line in lines:
        if " ip" in line.text and (fault := _DMESG_FAULT.search(line.text)):
            _read_fault(line, fault, found)
        elif _DMESG_OOM_KILL.search(line.text):
            found.add_ending("dmesg", Ending(line, Weight.CAUSE, "killed", line.text, "SIGKILL"))
        elif _DMESG_OOM_CONTEXT.search(line.text):
            found.add_signal("dmesg", line, "SIGKILL", line.text)
        elif _DMESG_BLOCKED.search(line.text):
            found.add_ending("dmesg", Ending(line, Weight.ECHO, "hung", line.text))
        elif "NVRM: " in line.text:
            found.saw("dmesg", line)


def _read_fault(line: Line, fault: re.Match[str], found: ParsedFindings) -> None:
    found.add_signal("dmesg", line, _DMESG_TRAPS.get(fault["trap"], "SIGSEGV"), line.text)
    found.add_fault(fault["at"])
    if fault["at"]:
        found.stack_overflow |= abs(int(fault["at"], 16) - int(fault["sp"], 16)) < _DMESG_PAGE
    frame = native_frame(None, library=fault["library"], address=fault["ip"])
    found.add_stack(
        "dmesg", ParsedStack(line, Part.FAULTED, fault["name"].strip(), tid=int(fault["tid"]), frames=[frame])
    )
