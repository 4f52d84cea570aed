"""What a report costs, beside gdb and pystack. Run with `python -m benchmarks.capture`."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.support.cases import load_case
from tests.support.limits import cap_resources
from tests.support.processes import CRASH, helpers
from tests.support.text import dedented

from .measure import cell_seconds, medians, notebook, print_ratio, seconds

CASE = load_case("zoo", "s02_offload_params")
THREADS = dedented("""
    import threading
    for _ in range({}):
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    """)
# It waits in torch's own code, so that pystack too has torch's frames to name.
WAITING = "import ctypes, torch; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)); f = torch.futures.Future(); print(flush=True); f.wait()"


crash_seconds = partial(cell_seconds, finishes=False)


def quietly(*command: object) -> None:
    subprocess.run(list(map(str, command)), capture_output=True, preexec_fn=cap_resources, check=True)


def first_crash() -> float:
    """In a new kernel each time, so that no cache is warm and the monitor has yet to start."""
    with notebook(CASE.source("setup")) as kernel:
        return crash_seconds(kernel, f"%%isolate\n{CASE.source('isolate')}")


def against_debuggers() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "crash.py")
        script.write_text(f"{CASE.source('setup')}\n{CASE.source('isolate')}")
        gdb = partial(
            quietly, "gdb", "-nx", "-batch", "-ex", "run", "-ex", "bt", "--args", sys.executable, script
        )
        with subprocess.Popen(
            [sys.executable, "-c", WAITING], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as target:
            assert target.stdout
            target.stdout.readline()
            pystack = partial(quietly, sys.executable, "-m", "pystack", "remote", "--native", target.pid)
            first, theirs, slow = medians(
                first_crash, partial(seconds, pystack), partial(seconds, gdb), repeats=3
            )
            target.kill()
    with notebook(CASE.source("setup")) as kernel:
        (later,) = medians(partial(crash_seconds, kernel, f"%%isolate\n{CASE.source('isolate')}"))
        for name, ours in (("first", first), ("later", later)):
            print_ratio(f"Torch segfault, a kernel's {name} / pystack", ours, theirs, 1)
            print_ratio(f"Torch segfault, a kernel's {name} / gdb", ours, slow, 0.1)
        timers = (
            partial(crash_seconds, kernel, f"%%isolate\n{THREADS.format(count)}{CRASH}")
            for count in (200, 20)
        )
        print_ratio("200 threads / 20 threads", *medians(*timers), 10)
        overflow = load_case("zoo", "s12_save_search_tree")
        kernel.run(f"%%isolate\n{overflow.source('setup')}\n{overflow.source('isolate')}")
        status = Path(f"/proc/{helpers(kernel)[0]}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        print_ratio("The monitor's peak, a stack overflow included / 100 MB", peak, 100, 1, unit="MB")


if __name__ == "__main__":
    against_debuggers()
