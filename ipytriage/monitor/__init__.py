"""Watches a process tree from outside: how it ended, its stacks and its memory.

    kernel                      monitor                          child and workers
    Watch ── calls ───────────> Session ── /proc, NVML ────────> (samples)
      │   <─ events, Findings ──   └─ Observer ── ptrace ──────> (stacks)
      └─ conclude() -> Report                 <── pipe, file ─── arm(): locals, torch's counts, faulthandler

Where there is no monitor, because the system is not Linux or the monitor has died, the Watch runs the Session itself.
"""

from ..common.processes import process_table
from ..common.user_code import is_user_file
from .agent.arming import arm
from .agent.channels import Ticket
from .agent.exceptions import describe_exception
from .conclusion import report_from_dump
from .doctor import Check, doctor
from .findings import Event, Progress, Raised, Stalled
from .limits import Limits, parse_size
from .memory.ceiling import Ceiling
from .memory.timeline import Timeline
from .native.heap import is_heap_damaged
from .ranks import join_ranks
from .watch import Monitor, Watch

__all__ = [
    "Ceiling",
    "Check",
    "Event",
    "Limits",
    "Monitor",
    "Progress",
    "Raised",
    "Stalled",
    "Ticket",
    "Timeline",
    "Watch",
    "arm",
    "describe_exception",
    "doctor",
    "is_heap_damaged",
    "is_user_file",
    "join_ranks",
    "parse_size",
    "process_table",
    "report_from_dump",
]
