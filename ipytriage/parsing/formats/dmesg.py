"""The Linux kernel's log: faults, the OOM killer and the NVIDIA driver's Xid lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight
from ..frames import native_frame
from ..text import Line

_FAULT = re.compile(
    r"(?:traps: )?(?P<name>[^\[]{1,40})\[(?P<tid>\d{1,9})\]:? "
    r"(?:segfault at (?P<at>[0-9a-f]{1,16})|"
    r"(?:trap )?(?P<trap>invalid opcode|divide error|general protection|int3))"
    r"(?: fault)? ip[: ](?P<ip>[0-9a-f]{1,16}) sp[: ](?P<sp>[0-9a-f]{1,16})"
    r"(?:.{0,20} in (?P<library>[^\[ ]+))?"
)
_TRAPS = {"invalid opcode": "SIGILL", "divide error": "SIGFPE", "int3": "SIGTRAP"}
_OOM_KILL = re.compile(r"(?i:out of memory): Kill(?:ed)? process \d+|^Killed process \d+ \(")
_OOM_CONTEXT = re.compile(r"invoked oom-killer|oom-kill:constraint|oom_reaper: reaped")
_BLOCKED = re.compile(r"task \S+ blocked for more than \d+ seconds|soft lockup - CPU")
_PAGE = 4096


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for line in lines:
        if " ip" in line.text and (fault := _FAULT.search(line.text)):
            _read_fault(line, fault, found)
        elif _OOM_KILL.search(line.text):
            found.add_ending("dmesg", Ending(line, Weight.CAUSE, "killed", line.text, "SIGKILL"))
        elif _OOM_CONTEXT.search(line.text):
            found.add_signal("dmesg", line, "SIGKILL", line.text)
        elif _BLOCKED.search(line.text):
            found.add_ending("dmesg", Ending(line, Weight.ECHO, "hung", line.text))
        elif "NVRM: " in line.text:
            found.saw("dmesg", line)


def _read_fault(line: Line, fault: re.Match[str], found: ParsedFindings) -> None:
    found.add_signal("dmesg", line, _TRAPS.get(fault["trap"], "SIGSEGV"), line.text)
    found.add_fault(fault["at"])
    if fault["at"]:
        found.stack_overflow |= abs(int(fault["at"], 16) - int(fault["sp"], 16)) < _PAGE
    frame = native_frame(None, library=fault["library"], address=fault["ip"])
    found.add_stack(
        "dmesg", ParsedStack(line, Part.FAULTED, fault["name"].strip(), tid=int(fault["tid"]), frames=[frame])
    )
