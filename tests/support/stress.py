"""Cells that end in every way, and faults at random moments. The benchmarks run these for longer."""

import contextlib
import os
import random
import re
import signal
import threading
from collections import Counter
from pathlib import Path

import psutil

from .processes import CRASH, descendants, has_ended, helpers, standbys, when_printed
from .text import dedented

SETUP = dedented("""
    import ctypes, os, signal, time
    count, log, block = 0, [], (ctypes.c_int * 400_000)()
    """)
# Stop is held off, since in place too it could land between two of these statements.
UPDATE = (
    "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]); count += 1; log.append(count); log[:-1] = []; "
    "block[0] = block[-1] = count; signal.pthread_sigmask(signal.SIG_SETMASK, [])"
)
STATE = "count, log[-1:] or [0], block[0], block[-1]"
# What follows the update, the options, and whether the update is kept.
ENDINGS = [
    ("", "", True),
    (CRASH, "", False),
    ("os._exit(3)", "", False),
    ("time.sleep(60)", "--timeout 0.05", False),
]
ENDINGS += [("print('ready'); time.sleep(60)", "", True)]


def whole_count(kernel):
    count, (logged,), first, last = kernel.evaluate(STATE)
    assert count == logged == first == last, "an update was applied by half"
    return count


def take_turns(kernel, cells):
    count = whole_count(kernel)
    for turn in range(cells):
        ending, options, kept = ENDINGS[turn % len(ENDINGS)]
        cell = f"%%isolate --backend {('fork', 'fresh')[turn % 2]} {options}\n{UPDATE}\n{ending}"
        kernel.run(cell, on_message=when_printed("ready", lambda _: kernel.interrupt()))
        count += kept
        assert whole_count(kernel) == count, cell


def _descriptors(pid):
    """Counts by kind, less those of IPython's history, which come and go in a thread of its own."""
    kinds = Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "profile_default" not in (target := os.readlink(link)):
                kinds[re.sub(r"\d+", "", target)] += 1
    return kinds


def lasting_processes(kernel):
    """The proxy, the child kernel, the monitor and the spares."""
    monitor, spares = helpers(kernel)
    return [kernel.pid, kernel.evaluate("os.getpid()"), monitor, *spares]


def family(kernel):
    """All the kernel's processes, once the standbys that were dropped have had time to end."""
    lasting = lasting_processes(kernel)
    return [pid for pid in lasting if pid and psutil.pid_exists(pid)] + [*standbys(kernel, lasting)]


def resources(kernel):
    """Counts that must not grow."""
    proxy, child, monitor, *spares = lasting_processes(kernel)
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in (proxy, child))
    return {
        "processes": len(family(kernel)),
        "descriptors": [_descriptors(pid) for pid in (child, proxy, monitor, *spares)],
        "threads": [psutil.Process(pid).num_threads() for pid in (child, proxy, *spares)],
        "shared mappings": len(re.findall("memfd:|/dev/shm", maps)),
        "frames": kernel.evaluate("len(__import__('traceback').extract_stack())"),
    }


def random_faults(kernel, seed, rounds):
    """Each cell meets Stop, or one or two SIGKILLs to any of its processes, after random delays.

    The child kernel can be killed when no standby is there to take over, as between two cells. The kernel
    must then end as a whole, and is started again. Returns how often that was.
    """
    rng, restarts = random.Random(seed), 0
    worker = "pid = os.fork() or os._exit(time.sleep(0.02) or 0); os.waitpid(pid, 0)"

    def strike(choice, struck):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            processes = sorted(descendants(kernel.pid))
            if choice < 0.3:
                kernel.interrupt()
            elif processes:
                struck.append(processes[int(choice * 1000) % len(processes)])
                os.kill(struck[-1], signal.SIGKILL)

    for _ in range(rounds):
        before, child, struck = whole_count(kernel), kernel.evaluate("os.getpid()"), []
        delays = [rng.uniform(0, 0.12)]
        delays += [delays[0] + rng.uniform(0, 0.03)] * (rng.random() < 0.3)  # It may meet the takeover.
        faults = [threading.Timer(delay, strike, [rng.random(), struck]) for delay in delays]
        cell = f"%%isolate --backend {rng.choice(['fork', 'fresh'])}\n{UPDATE}\n{worker}"
        processes = descendants(kernel.pid)
        for fault in faults:
            fault.start()
        try:
            try:
                result = kernel.run(cell, timeout=60)
            finally:
                for fault in faults:
                    fault.join()
            after = whole_count(kernel)
        except ChildProcessError:
            assert child in struck, f"the kernel died of a kill to another process, in {cell}"
            assert all(map(has_ended, processes))
            kernel.restart()
            kernel.ok(f"%load_ext ipytriage\n{SETUP}")
            restarts += 1
            continue
        assert result.error in (None, "CellCrashed", "KeyboardInterrupt", "IsolationError"), result.traceback
        assert after in ([before + 1] if result.error is None else [before, before + 1])
    return restarts
