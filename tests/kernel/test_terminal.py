"""Terminal IPython, started from a shell with job control. The plain mode is the oracle."""

import contextlib
import os
import re
import shlex
import sys
import time

import pexpect
import psutil
import pytest

from ..support.frontend import DEATHS, EVERY_STACK, SEGFAULT, WAIT_FOR
from ..support.kernel import ANSI
from ..support.limits import cap_resources, user_environment
from ..support.needs import program
from ..support.processes import descendants, has_ended
from ..support.stuck import stuck_library
from ..support.text import dedented

# prompt_toolkit switches bracketed paste on when it starts to read a cell, and off when it has one.
READING, READ = "\x1b[?2004h", "\x1b[?2004l"
SHELL_PROMPT = "<shell>"


class Terminal:
    """The modes are those of `Frontend`."""

    def __init__(self, folder, python, mode):
        self.folder, self.mode = folder, mode
        environment = user_environment(
            IPYTHONDIR=folder,
            PS1=SHELL_PROMPT,
            TERM="xterm",
            PROMPT_TOOLKIT_NO_CPR=1,
            HISTFILE=folder / "bash",
        )
        self.screen = pexpect.spawn(
            program("bash"),
            ["--norc", "--noediting", "-i"],
            cwd=folder,
            env=environment,
            preexec_fn=cap_resources,
            encoding="utf-8",
            timeout=60,
            dimensions=(50, 200),
        )
        self.screen.delaybeforesend = None
        self.wait_for(SHELL_PROMPT)
        self.screen.sendline(f"{shlex.quote(python)} -m IPython --no-banner --no-confirm-exit")
        self.wait_for(READING)
        if mode != "plain":
            self.run("%load_ext ipytriage")
        if mode == "crashed":
            self.run("%isolate on")

    def wait_for(self, text):
        """Returns what was shown before the text."""
        self.screen.expect_exact(text)
        return ANSI.sub("", self.screen.before)

    def type(self, cell):
        # The cell is pasted, so that it is not indented, and Escape and Enter run it wherever the cursor is.
        self.screen.send(f"\x1b[200~{cell}\x1b[201~\x1b\r")
        self.wait_for(READ)

    def run(self, cell):
        self.type(cell)
        return self.wait_for(READING)

    def show(self, expression):
        return re.search(r"<<(.*)>>", self.run(f"print('<<', {expression}, '>>', sep='')"))[1]

    def pid(self):
        return int(self.show("__import__('os').getpid()"))

    def maybe_crash(self, code=SEGFAULT):
        if self.mode == "crashed":
            before = self.pid()
            shown = self.run(code)
            assert "Segmentation fault" in shown and "CellCrashed" in shown
            assert self.pid() != before

    def status(self):
        """Wait for the shell to get the terminal back, and return the job's status."""
        self.wait_for(SHELL_PROMPT)
        self.screen.sendline("echo status=$?")
        self.screen.expect(r"status=(\d+)\s")
        status = int(self.screen.match[1])
        self.wait_for(SHELL_PROMPT)
        return status

    def close(self):
        for process in psutil.Process(self.screen.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.screen.close(force=True)


@pytest.fixture
def open_terminal(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda python, mode: stack.enter_context(contextlib.closing(Terminal(tmp_path, python, mode)))


@pytest.mark.parametrize("mode", ["plain", "loaded", "crashed"])
@pytest.mark.parametrize("python", EVERY_STACK)
def test_a_session(open_terminal, python, mode):
    terminal = open_terminal(python, mode)
    terminal.run(
        dedented("""
            import atexit, os, time
            kept = 1
            atexit.register(print, 'fare' + 'well')
            """)
    )
    terminal.maybe_crash(f"kept = 2\n{SEGFAULT}")
    assert terminal.show("kept") == "1"
    pid = terminal.pid()

    terminal.type("name = input('Name: ')")
    terminal.wait_for("Name: ")
    terminal.screen.sendline("Ada")
    terminal.wait_for(READING)
    assert terminal.show("name") == "Ada"

    # Ctrl-C ends a cell that answers it, and the cell's changes stay.
    terminal.type(
        dedented("""
            kept = 3
            print('started')
            while True: time.sleep(0.01)
            """)
    )
    terminal.wait_for("started")
    terminal.screen.sendintr()
    shown = terminal.wait_for(READING)
    assert "KeyboardInterrupt" in shown and "CellCrashed" not in shown
    assert (terminal.show("kept"), terminal.pid()) == ("3", pid)

    family = descendants(terminal.screen.pid)
    terminal.type("exit()")
    terminal.wait_for("farewell")
    assert terminal.status() == 0
    assert all(map(has_ended, family))


@pytest.mark.parametrize("mode", ["plain", "loaded", "crashed"])
@pytest.mark.parametrize("python", EVERY_STACK)
def test_ctrl_z_and_fg(open_terminal, python, mode):
    terminal = open_terminal(python, mode)
    terminal.maybe_crash()
    pid = terminal.pid()

    terminal.type(
        dedented("""
            import os, time
            print('started')
            while not os.path.exists('go'): time.sleep(0.01)
            done = 1
            """)
    )
    terminal.wait_for("started")
    terminal.screen.sendcontrol("z")
    terminal.wait_for("Stopped")
    assert terminal.status() == 148
    # The shell waits only for the proxy, and a traced process runs for a moment between the signal and its stop.
    deadline = time.monotonic() + 20
    while psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        assert time.monotonic() < deadline, "The child kernel did not stop."
        os.sched_yield()
    (terminal.folder / "go").touch()
    terminal.screen.sendline("fg")
    terminal.wait_for(READING)
    assert (terminal.show("done"), terminal.pid()) == ("1", pid)

    # At the prompt, it is prompt_toolkit that reads Ctrl-Z and sends the signal.
    terminal.screen.sendcontrol("z")
    terminal.wait_for("Stopped")
    assert terminal.status() == 148
    terminal.screen.sendline("fg")
    terminal.wait_for(READING)
    terminal.maybe_crash()
    assert terminal.show("done") == "1"
    terminal.screen.sendcontrol("d")
    assert terminal.status() == 0


@pytest.mark.parametrize("python", EVERY_STACK)
def test_ctrl_c_in_stuck_native_code(open_terminal, tmp_path, python):
    terminal = open_terminal(python, "crashed")
    terminal.run(f"import ctypes\nlibrary, kept = ctypes.CDLL({stuck_library(tmp_path)!r}), 1")
    for _ in range(2):
        terminal.type("kept = 2\nlibrary.pause_forever()")
        terminal.wait_for("stuck\r\n")
        terminal.screen.sendintr()
        assert "CellCrashed" in terminal.wait_for(READING)
        assert terminal.show("kept") == "1"


@pytest.mark.parametrize(("death", "status"), [("SIGSEGV", 139), ("SIGKILL", 137), ("exit", 3)])
@pytest.mark.parametrize("mode", ["plain", "crashed"])
def test_the_shell_sees_how_an_ordinary_cell_died(open_terminal, mode, death, status):
    terminal = open_terminal(sys.executable, mode)
    terminal.maybe_crash()
    if mode == "crashed":
        terminal.run("%isolate off")
    if mode == "crashed" and death == "SIGSEGV":  # The other two are deliberate.
        terminal.run("%config TriageMagics.protect = False")
    family = descendants(terminal.screen.pid)
    terminal.type(DEATHS[death])
    assert terminal.status() == status
    assert all(map(has_ended, family))


@pytest.mark.parametrize("python", EVERY_STACK)
def test_ordinary_cells_and_the_prompt_are_protected(open_terminal, python):
    terminal = open_terminal(python, "loaded")
    terminal.run(f"{WAIT_FOR}\nimport threading\nkept = 1")
    assert "CellCrashed: Segmentation fault in line 2" in terminal.run(f"kept = 2\n{SEGFAULT}")
    terminal.run(f"threading.Thread(target=lambda: (wait_for('go'), {SEGFAULT})).start()")
    terminal.run("pass")  # Now the standby has the thread too, and must not wait for it at exit.
    (terminal.folder / "go").touch()
    assert "between cells" in " ".join(terminal.wait_for(READING).split())
    assert terminal.show("kept") == "1"
    terminal.screen.sendcontrol("d")
    assert terminal.status() == 0


def test_debug_locate_and_keep(open_terminal):
    terminal = open_terminal(sys.executable, "loaded")
    terminal.run(
        dedented("""
            import ctypes
            done = []
            for name in (b'a', 16):
                done.append(ctypes.string_at(name))
            """)
    )
    terminal.type("%debug")
    terminal.wait_for("ipdb> ")
    terminal.screen.sendline("p name * 101")
    assert "1616" in terminal.wait_for("ipdb> ")
    terminal.screen.sendline("q")
    terminal.wait_for(READING)
    assert "The cause: item 1, at line 3 of this cell" in terminal.run("%triage locate --yes")
    terminal.run("%triage keep done")
    assert terminal.show("done") == "[b'a']"
