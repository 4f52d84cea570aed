"""Every way for a cell to end has its outcome, and leaves nothing behind."""

import os
import signal

import pytest

from ..support.processes import CRASH, descendants, has_ended, helpers, when_printed
from ..support.stuck import stuck_library
from ..support.text import dedented

ENDINGS = {
    CRASH: ("crashed", "SIGSEGV", None),
    "os.abort()": ("crashed", "SIGABRT", None),
    "os.kill(os.getpid(), signal.SIGBUS)": ("crashed", "SIGBUS", None),
    "ctypes.CFUNCTYPE(None)(0x10)()": ("crashed", "SIGSEGV", None),
    "os.kill(os.getpid(), signal.SIGKILL)": ("killed", "SIGKILL", None),
    "os.kill(os.getpid(), signal.SIGTERM); signal.pause()": ("killed", "SIGTERM", None),
    "os._exit(7)": ("exited", None, 7),
    "os._exit(0)": ("exited", None, 0),
    "ctypes.CDLL(None).exit(0)": ("exited", None, 0),
}
SETUP = "import ctypes, os, signal, subprocess, time\nitems = [1]"
HOLDS_THE_GIL = "ctypes.PyDLL(None).pthread_spin_lock(ctypes.byref(ctypes.c_int(-1)))"


@pytest.mark.parametrize("line", ENDINGS)
@pytest.mark.quick
def test_a_death_rolls_back(shared_kernel, backend, line):
    shared_kernel.ok(SETUP)
    result = shared_kernel.run(f"%%isolate --backend {backend}\nitems.append(2); new = 1\n{line}")
    report = shared_kernel.report()
    assert (report["outcome"], report["signal"], report["exit_code"]) == ENDINGS[line]
    assert (report["state"], report["backend"]) == ("rolled-back", backend)
    assert shared_kernel.evaluate("items, 'new' in dir()") == ([1], False)
    assert result.error == "CellCrashed"
    assert result.traceback.endswith("in line 3 of this cell; your variables are as they were")
    assert "\n" not in result.traceback
    assert shared_kernel.evaluate("__import__('sys').last_value.report.outcome") == report["outcome"]


@pytest.mark.parametrize(("option", "line"), [("--timeout", HOLDS_THE_GIL), ("--hang", "time.sleep(600)")])
def test_limits(shared_kernel, backend, option, line):
    shared_kernel.ok(SETUP)
    shared_kernel.run(f"%%isolate --backend {backend} {option} 0.6\n{line}")
    report = shared_kernel.report()
    assert (report["outcome"], report["stopped_by"]) == ("hung", option[2:])
    assert [frame["source"] for frame in report["threads"][0]["frames"] if frame["user"]] == [line]


def test_a_slow_cell_that_works_has_not_hung(shared_kernel):
    shared_kernel.ok("""
        %%isolate --hang 0.7
        import time
        end = time.time() + 2
        while time.time() < end: pass
        """)


def test_an_answered_stop_commits(shared_kernel, backend):
    shared_kernel.ok(SETUP)
    cell = dedented(f"""
        %%isolate --backend {backend}
        items.append(2)
        print('ready'); time.sleep(600)
        """)
    result = shared_kernel.run(cell, on_message=when_printed("ready", lambda _: shared_kernel.interrupt()))
    assert result.error == "KeyboardInterrupt"
    assert (shared_kernel.report()["outcome"], shared_kernel.evaluate("items")) == ("interrupted", [1, 2])


def test_stop_ends_native_code_that_holds_the_gil(shared_kernel, backend, tmp_path):
    shared_kernel.ok(SETUP)
    cell = dedented(f"""
        %%isolate --backend {backend}
        items.append(2)
        ctypes.PyDLL({stuck_library(tmp_path)!r}).spin()
        """)
    result = shared_kernel.run(cell, on_message=when_printed("stuck", lambda _: shared_kernel.interrupt()))
    report = shared_kernel.report()
    assert (result.error, report["outcome"], report["state"]) == ("CellCrashed", "interrupted", "rolled-back")
    assert "pthread_spin_lock" in report["threads"][0]["frames"][0]["function"]
    assert report["threads"][0]["holds_gil"]


PHASES = {
    # A native object is pickled by its own methods, and these crash in the child.
    "receiving": ("fresh", "bomb = Bomb('load')", "bomb"),
    "sending": ("fresh", "", "bomb = Bomb('dump')"),
}
BOMB = """
import ctypes, itertools, os
class Bomb(itertools.repeat):
    def __reduce__(self):
        if next(self) == 'dump' and os.getpid() != kernel:
            ctypes.string_at(8)
        return ctypes.string_at, (8,)
kernel, items = os.getpid(), [1]
"""


@pytest.mark.parametrize("phase", PHASES)
def test_a_death_while_state_travels(shared_kernel, phase):
    backend, setup, cell = PHASES[phase]
    shared_kernel.ok(BOMB + setup)
    result = shared_kernel.run(f"%%isolate --backend {backend}\nitems.append(2)\n{cell};")
    report = shared_kernel.report()
    assert (result.error, report["signal"], report["phase"]) == ("CellCrashed", "SIGSEGV", phase)
    assert shared_kernel.evaluate("items") == [1]


def test_a_death_while_exiting_loses_nothing(shared_kernel, backend):
    cell = dedented("""
        import multiprocessing.util, ctypes
        multiprocessing.util.Finalize(None, ctypes.string_at, (8,), exitpriority=1)
        x = 1
        """)
    shared_kernel.ok(f"%%isolate --backend {backend}\n{cell}")
    assert shared_kernel.evaluate("x") == 1


LATE_SIGNAL = """
import itertools, signal
def handler(*_): raise RuntimeError('another worker died')
signal.signal(signal.SIGCHLD, handler)
class Late(Exception):
    def _render_traceback_(self): return [signal.raise_signal(signal.SIGCHLD) or 'its traceback']
class Counter(itertools.repeat):
    def __reduce__(self): return signal.raise_signal(signal.SIGCHLD) or (Counter, (5,))
counter = Counter(5)
raise Late
"""


def test_a_handler_that_raises_after_the_cell_loses_nothing(kernel, backend):
    result = kernel.run(f"%%isolate --backend {backend}{LATE_SIGNAL}")
    assert (result.error, result.traceback, kernel.evaluate("next(counter)")) == ("Late", "its traceback", 5)


LINGERING = """
import multiprocessing, os, signal, subprocess, time
worker = multiprocessing.get_context('fork').Process(target=time.sleep, args=(600,)); worker.start()
program = subprocess.Popen(['sleep', '600'], start_new_session=True)
print('pids', os.getpid(), worker.pid, program.pid)
"""


@pytest.mark.parametrize(("backend", "end"), [("fork", CRASH), ("fresh", CRASH), ("fresh", "pass")])
def test_nothing_outlives_the_cell(shared_kernel, backend, end):
    result = shared_kernel.run(f"%%isolate --backend {backend}{LINGERING}{end}")
    assert all(has_ended(int(pid)) for pid in result.stdout.split()[1:4])
    if end == "pass":
        assert {"worker", "program"} <= {
            name for notice in shared_kernel.report()["notices"] for name in notice["names"]
        }


def test_nothing_outlives_the_kernel(kernel, backend):
    family = set()

    def kill_kernel(_):
        family.update(descendants(kernel.pid))
        os.kill(kernel.pid, signal.SIGKILL)

    with pytest.raises(ChildProcessError):
        kernel.run(
            f"%%isolate --backend {backend}{LINGERING}signal.pause()",
            on_message=when_printed("pids", kill_kernel),
        )
    assert len(family) >= 4
    assert all(map(has_ended, family))


def test_the_cell_goes_on_without_the_monitor(kernel, backend):
    kernel.ok("%%isolate\npass")
    monitor, _ = helpers(kernel)

    def kill_monitor(pid):
        os.kill(monitor, signal.SIGKILL)
        assert has_ended(monitor)
        os.kill(int(pid), signal.SIGUSR1)

    wait = dedented("""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [10])
        print('pid', os.getpid()); signal.sigwait([10])
        """)
    result = kernel.run(
        f"%%isolate --backend {backend}\n{wait}\n{CRASH}", on_message=when_printed("pid", kill_monitor)
    )
    assert "line 5 of this cell" in result.traceback
    assert [notice["code"] for notice in kernel.report()["notices"]] == ["no-trace"]
    kernel.run(f"%%isolate\n{CRASH}")
    assert kernel.report()["threads"][0]["frames"][0]["kind"] == "native"


@pytest.mark.parametrize("magic", ["%%time", "%%capture", "%%isolate"])
def test_a_death_under_another_magic_shows_its_line(shared_kernel, backend, magic):
    shared_kernel.run(f"%%isolate --backend {backend}\n{magic}\nx = 1\n{CRASH}")
    assert (
        next(frame["source"] for frame in shared_kernel.report()["threads"][0]["frames"] if frame["user"])
        == CRASH
    )


def test_a_program_that_fails_by_itself_is_no_dead_worker(shared_kernel):
    result = shared_kernel.run("""
        %%isolate
        import subprocess, sys
        subprocess.run([sys.executable, '-c', '1/0'], check=True)
        """)
    assert (result.error, result.added) == ("CalledProcessError", [])


def test_a_fault_in_making_the_report_does_not_cost_the_cells_work(kernel):
    kernel.ok("""
        import ipytriage.monitor.conclusion as c
        c.sample_with_source = lambda sample: 1 / 0
        """)
    assert "could not be read" in kernel.ok("%%isolate\nx = 5").added_text
    assert kernel.evaluate("x") == 5
