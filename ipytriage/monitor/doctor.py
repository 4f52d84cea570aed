"""Tries each capability for real, and says what to do about those that are missing."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..common.commands import python_command
from ..common.debugger import not_followed
from ..common.units import size_text
from ..report import Report
from .memory.ceiling import Ceiling
from .memory.gpu import open_nvml
from .memory.nvml import Nvml, NvmlError

_SMALL_SHM = 2**30
_FEW_DESCRIPTORS = 1024
_PRELUDE = """\
import ctypes, os, sys, time
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def misread(step):
    ctypes.string_at(8)
"""
_CRASH = "misread(7)"
_WORKER_CRASH = (
    "if os.fork() == 0:\n    misread(7)\nos.wait()\nsys.stderr = None\nraise RuntimeError('the worker died')"
)
_HANG = "time.sleep(60)"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool | None  # This is None where the check does not apply to this machine.
    detail: str
    remedy: str | None = None


def doctor() -> list[Check]:
    crash, hang = _run(_CRASH), _run(_HANG, timeout=0.5)
    worker = _run(_WORKER_CRASH) if hasattr(os, "fork") else None
    remedy = next((notice.text for notice in crash.notices), "Report this, with the output of this command.")
    frames = crash.culprit.frames if crash.culprit else ()
    names = [frame.function for frame in frames if frame.kind == "native" and frame.function]
    line = crash.user_frame

    def check(name: str, ok: object, works: str, fails: str) -> Check:
        return Check(name, True, works) if ok else Check(name, False, fails, remedy)

    return [
        check("Python frames", line and line.function == "misread", "a crash showed its line", "no line"),
        check("native frames", names, f"a crash showed {len(names)} named C functions", "none were read"),
        check("locals", line and line.locals.get("step") == "7", "read after a crash", "not read"),
        check("workers", worker and worker.signal, "a worker's crash was seen", "a crash was not seen"),
        check("hangs", hang.outcome == "hung" and hang.user_frame, "a wait showed its line", "no line"),
        _takeover(),
        _host_memory(hang),
        _gpu_memory(),
        *_worker_resources(hang),
    ]


def _run(code: str, timeout: float = 30) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.py").write_text(_PRELUDE + code, encoding="utf-8")
        arguments = ["run", "--json", "report.json", "--timeout", str(timeout), "trial.py"]
        with not_followed():
            done = subprocess.run([*python_command("cli", None), *arguments], cwd=folder, capture_output=True)
        if not (saved := Path(folder, "report.json")).exists():
            raise OSError(f"A trial script left no report: {done.stderr.decode(errors='replace').strip()}")
        return Report.from_dict(json.loads(saved.read_text(encoding="utf-8")))


def _takeover() -> Check:
    if sys.platform != "linux":
        return Check("takeover", None, "a standby needs Linux, so cells run on the fresh back end")
    try:
        command = python_command("kernel.trial", 0, "-S")
        with not_followed():
            done = subprocess.run(command, capture_output=True, text=True, timeout=60, start_new_session=True)
        problem = done.returncode and (done.stderr.strip().rpartition("\n")[2] or "the trial died")
    except subprocess.TimeoutExpired:
        problem = "the trial did not end"
    if not problem:
        return Check("takeover", True, "a standby took over after a crash, with its variables and threads")
    remedy = (
        "Cells get a plain fork as their standby, which loses other threads. Keeping them needs x86-64 and "
        "ptrace: in a container, start it with `--cap-add SYS_PTRACE`."
    )
    return Check("takeover", False, f"no standby with threads could be made ({problem})", remedy)


def _host_memory(report: Report) -> Check:
    if not report.memory.samples:
        remedy = "Use Linux, WSL or macOS for a timeline."
        return Check("host memory", False, "it cannot be read here", remedy)
    ceiling = Ceiling.find()
    if ceiling.room() is None or ceiling.limit is None:
        remedy = "Give --memory-limit to stop a cell that fills the memory."
        return Check("host memory", False, "it is sampled, but the free memory is unknown", remedy)
    detail = f"sampled; a cell is stopped just short of the {ceiling.source}'s {size_text(ceiling.limit)}"
    return Check("host memory", True, detail)


def _gpu_memory() -> Check:
    nvml = open_nvml()
    if nvml is None:
        return Check("GPU memory", None, "there is no NVIDIA driver")
    try:
        if not isinstance(nvml, Nvml):
            raise nvml
        cards = [f"{gpu.name} ({_card_size(nvml.memory(gpu).total)})" for gpu in nvml.gpus()]
    except NvmlError as error:
        return Check("GPU memory", False, str(error), "Get `nvidia-smi` to work; it uses the same library.")
    return Check("GPU memory", bool(cards) or None, ", ".join(cards) or "the driver shows no GPU")


def _card_size(size: int | None) -> str:
    return "size unknown" if size is None else size_text(size)


def _worker_resources(report: Report) -> list[Check]:
    checks = []
    if size := report.memory.shm_limit:
        remedy = "DataLoader workers need more: start the container with --shm-size=8g, or use num_workers=0."
        ok = size >= _SMALL_SHM
        checks.append(Check("shared memory", ok, f"/dev/shm holds {size_text(size)}", None if ok else remedy))
    if count := report.memory.descriptor_limit:
        ok = count >= _FEW_DESCRIPTORS
        remedy = "Run `ulimit -n 4096` before starting Jupyter."
        checks.append(Check("open files", ok, f"a process may open {count}", None if ok else remedy))
    return checks
