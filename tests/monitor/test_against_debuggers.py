"""Our frames against gdb's and pystack's, each taken from the very same stopped process."""

import os
import re
import signal
import subprocess
import sys

import pytest

from ipytriage.common.processes.procfs import thread_ids
from ipytriage.common.syscalls import PR_SET_PTRACER
from ipytriage.monitor.tracer import ptrace
from ipytriage.monitor.tracer.process_stacks import read_stacks
from ipytriage.monitor.tracer.threads import FAULTS, Stops

from ..support.cases import load_case
from ..support.limits import cap_resources, user_environment
from ..support.needs import program

# These fault in torch, in numpy, in one of several threads, in a callback from autograd, and in C++'s runtime.
CASES = ["s01_graph_conv", "s03_token_cache", "s08_noise_replicas", "s09_next_word", "s14_manifest_parser"]
ALLOW_TRACING = f"""
import ctypes
ctypes.CDLL(None).prctl({PR_SET_PTRACER}, ctypes.c_long(-1), 0, 0, 0)
print(flush=True)
input()
"""
LIST_FRAMES = """
for thread in gdb.selected_inferior().threads():
    thread.switch()
    frame, found = gdb.newest_frame(), []
    while frame:
        if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
            found.append(frame.pc())
        frame = frame.older()
    print("frames", thread.ptid[1], *found)
"""


@pytest.fixture
def stopped_at_its_fault(tmp_path, name):
    """Yields the process's id and the stacks that we read. The process is left stopped for another tool to read."""
    case = load_case("zoo", name)
    (tmp_path / "case.py").write_text(f"{case.source('setup')}\n{ALLOW_TRACING}{case.source('isolate')}")
    options = {"env": user_environment(TMPDIR=tmp_path), "preexec_fn": cap_resources, "bufsize": 0}
    process = subprocess.Popen(
        [sys.executable, tmp_path / "case.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    )
    pid, stops = process.pid, Stops()
    try:
        process.stdout.readline()
        for tid in thread_ids(pid):
            ptrace.seize(tid)
        process.stdin.write(b"\n")
        while not (fault := next((stop for stop in stops if stop.signal in FAULTS or stop.resume()), None)):
            os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WEXITED | os.WNOWAIT | ptrace.WALL)
        held = [fault.tid]
        while others := set(thread_ids(pid)) - set(held):  # One may start another before it is held.
            held += stops.hold(others)
        stacks = read_stacks(pid, held, {}, fault.tid)
        for tid in held:  # Each takes this signal before it can run another instruction.
            ptrace.signal_thread(pid, tid, signal.SIGSTOP)
            ptrace.request(ptrace.PTRACE_DETACH, tid)
        yield pid, stacks
    finally:
        process.kill()
        process.communicate(timeout=30)  # pytest's own limit is off once a test has failed.


@pytest.mark.parametrize("name", CASES)
def test_the_same_frames(stopped_at_its_fault, tmp_path):
    pid, stacks = stopped_at_its_fault
    culprit = next(thread for thread in stacks.threads if thread.culprit)

    listing = subprocess.run(
        [sys.executable, "-m", "pystack", "remote", "--no-block", "--no-color", str(pid)],
        capture_output=True,
        text=True,
    )
    theirs = {
        int(part.split()[0]): re.findall(r'File "(.*)", line (\d+), in (.*)', part)
        for part in listing.stdout.split("Traceback for thread ")[1:]
    }
    ours = {
        thread.tid: [
            (frame.file, str(frame.line), frame.function) for frame in thread.frames if frame.kind == "python"
        ][::-1]
        for thread in stacks.threads
    }
    assert theirs, listing.stderr
    assert {tid: ours[tid] for tid in theirs} == theirs

    (tmp_path / "frames.py").write_text(LIST_FRAMES)
    gdb = [program("gdb"), "-nx", "-batch", "-iex", "set debuginfod enabled off"]
    # gdb takes seconds over torch's symbols. If it needs a library that we did not name, its frames will differ.
    libraries = {
        os.path.basename(frame.library).partition(".so")[0] for frame in culprit.frames if frame.library
    }
    gdb += ["-iex", "set auto-solib-add off", "-p", str(pid)]
    gdb += [word for name in libraries for word in ("-ex", f"sharedlibrary {name}")]
    gdb += ["-ex", "set backtrace past-main", "-x", tmp_path / "frames.py"]
    output = subprocess.run(gdb, capture_output=True, text=True, timeout=200).stdout
    addresses = [
        int(word) for word in re.search(rf"^frames {culprit.tid} (.*)", output, re.MULTILINE)[1].split()
    ]
    unfolded = []
    for frame in culprit.frames:
        unfolded.append(frame)
        unfolded += unfolded[-frame.period :] * frame.repeats
    assert [frame.address for frame in unfolded if frame.kind == "native"] == addresses
