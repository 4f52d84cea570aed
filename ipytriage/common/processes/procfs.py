"""Reads Linux's process table, and other facts, from /proc."""

from __future__ import annotations

import os
import re

from ..logs import suppress
from .base import ProcessEntry, ProcessTable, Resident, Shares

# A post-mortem copy has this name. It outlives the tree that it came from, so the table leaves it out.
POST_MORTEM_NAME = "ipytriage-dead"
_STATUS_SIZES = re.compile(r"\n(VmHWM|VmRSS|RssFile|VmPTE|VmData):\s+(\d+)")


def read_text(path: str) -> str:
    """The text of a file in /proc or /sys, or "" if the file is gone or forbidden."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.fsdecode(b"".join(iter(lambda: os.read(fd, 65536), b"")))
        finally:
            os.close(fd)
    except OSError:
        return ""


def number_after(label: str, text: str, base: int = 10) -> int | None:
    """The number on the line that starts with `label`, in a file such as /proc/meminfo."""
    match = re.search(rf"^{label}:?\s+([0-9a-f]+)\b", text, re.MULTILINE)
    return int(match[1], base) if match else None


def _stat(pid: int | str) -> tuple[str, list[str]]:
    """Split /proc/PID/stat into the program's name, which may hold spaces and parentheses, and the later fields."""
    head, _, rest = read_text(f"/proc/{pid}/stat").rpartition(")")
    return head.partition("(")[2], rest.split()


def stat_fields(pid: int | str) -> list[str]:
    return _stat(pid)[1]


def _seconds(ticks: list[str]) -> float:
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def thread_ids(pid: int) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(f"/proc/{pid}/task"))
    except OSError:
        return []


def process_of(tid: int) -> int:
    """The process to which a thread belongs. A thread that has gone is taken for a process of its own."""
    return number_after("Tgid", read_text(f"/proc/{tid}/status")) or tid


def set_oom_score(pid: int | str, score: str) -> None:
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
        file.write(os.fsencode(score))


def thread_times(pid: int) -> dict[int, float]:
    """The processor time that each thread has used, in seconds."""
    return {tid: _seconds(stat_fields(f"{pid}/task/{tid}")[11:13]) for tid in thread_ids(pid)}


class ProcTable(ProcessTable):
    quick = True

    def pids(self) -> set[int]:
        return {int(name) for name in os.listdir("/proc") if name.isdigit()}

    def entry(self, pid: int) -> ProcessEntry | None:
        name, fields = _stat(pid)
        if len(fields) < 20 or name == POST_MORTEM_NAME:
            return None
        zombie = fields[0] in "ZX" and int(fields[17]) <= 1
        return ProcessEntry(int(fields[1]), int(fields[2]), fields[19], _seconds(fields[11:15]), zombie)

    def resident(self, pid: int) -> Resident | None:
        status = read_text(f"/proc/{pid}/status")
        sizes = {name: int(kib) * 1024 for name, kib in _STATUS_SIZES.findall(status)}
        if "VmRSS" not in sizes:
            return None
        files = sizes.get("RssFile", 0)
        peak, tables = sizes.get("VmHWM", 0), sizes.get("VmPTE", 0)
        return Resident(sizes["VmRSS"] - files, peak, files, tables, sizes.get("VmData"))

    def shares(self, pid: int) -> Shares | None:
        before = self.resident(pid)
        text = read_text(f"/proc/{pid}/smaps_rollup")
        total, proportional = number_after("Rss", text), number_after("Pss", text)
        if before is None or total is None or proportional is None:
            return None
        # Linux before 5.3 does not split off the mapped files, whose share is then counted too.
        proportional -= number_after("Pss_File", text) or 0
        private = min(number_after("Private_Dirty", text) or 0, proportional)
        return Shares(total * 1024 - before.files, proportional * 1024, private * 1024)

    def command(self, pid: int) -> str:
        return read_text(f"/proc/{pid}/cmdline").replace("\0", " ").strip()

    def descriptors(self, pid: int) -> int | None:
        try:
            # Since Linux 6.2 the folder's size is the count.
            return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
        except OSError:
            return None

    def descriptor_limit(self, pid: int) -> int | None:
        return number_after("Max open files", read_text(f"/proc/{pid}/limits"))

    def transferred(self, pid: int) -> int:
        text = read_text(f"/proc/{pid}/io")
        return (number_after("rchar", text) or 0) + (number_after("wchar", text) or 0)

    def catches(self, pid: int, number: int) -> bool | None:
        mask = number_after("SigCgt", read_text(f"/proc/{pid}/status"), 16)
        return None if mask is None else bool(mask >> (number - 1) & 1)
