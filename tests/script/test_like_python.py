"""`ipytriage run` is `python` with a report. Each scenario runs both ways, and plain python is the oracle."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import termios
import textwrap

import psutil
import pytest

from ..support.confinement import python_without_ptrace
from ..support.limits import cap_resources, user_environment
from ..support.processes import CRASH, descendants, has_ended, run_program

RUN = [sys.executable, "-m", "ipytriage", "run"]
# The watcher stands beside a script that it traces, and is the parent of any other.
WAYS = {"python": [sys.executable], "traced": RUN, "untraced": [*RUN, "--no-trace"]}
IMPORTS = "import atexit, os, signal, subprocess, sys, threading, time\n"
INTERLEAVED = "for n in range(300): os.write(1 + n % 2, b'%d ' % n)"
TICKS = """
for _ in range(35):
    print(flush=True)
    time.sleep(0.1)
"""
LAST_SIGNAL = signal.SIGRTMAX
# These cannot be caught, or cancel one another, or are ipytriage's own.
UNCOUNTED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGCHLD, LAST_SIGNAL}
UNCOUNTED |= {signal.SIGRTMIN + 11, signal.SIGRTMIN + 12}
COUNTED = sorted(map(int, signal.valid_signals() - UNCOUNTED))
COUNT_SIGNALS = f"""
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in [*{COUNTED}, {int(LAST_SIGNAL)}]:
    signal.signal(number, lambda *_: None)
print("ready", flush=True)
while (number := os.read(reader, 1)[0]) != {int(LAST_SIGNAL)}:
    print(number, flush=True)
"""
CHECKPOINT = """
def save(*_):
    os.write(1, b"saving\\n")
    sys.stdin.readline()
    print("saved", file=sys.stderr)
    sys.exit(7)
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
while True:
    time.sleep(0.01)
"""
SLEEP = """
print('ready', flush=True)
while True:
    time.sleep(0.01)
"""
DESCRIBE = """
print(sys.argv, sys.orig_argv[1:], sys.path, sys.flags, sorted(globals()), __name__, __file__, __package__)
print(type(__loader__).__name__, __spec__ and __spec__.name, sys.modules["__main__"].__dict__ is globals())
print(sorted(item for item in os.environ.items() if item[0] not in ("_", "PY")), os.getcwd())
print(os.open(".", 0), threading.active_count(), open("/proc/self/oom_score_adj").read())
"""


class Job:
    """The script under one of the ways, in a session of its own."""

    def __init__(self, command, folder, terminal):
        self.folder = folder
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if terminal:
            self.terminal, theirs = os.openpty()
            self.resize(80)
            streams = dict.fromkeys(streams, theirs)

        def prepare():
            cap_resources()
            if terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY)

        options = {"env": user_environment(TERM="xterm"), "preexec_fn": prepare, "start_new_session": True}
        self.process = subprocess.Popen(command, cwd=folder, bufsize=0, **options, **streams)
        if terminal:
            os.close(theirs)
        self.output = open(self.terminal, "rb", buffering=0) if terminal else self.process.stdout  # noqa: SIM115

    def read_until(self, end):
        text = b""
        while not text.endswith(end):
            text += (byte := self.output.read(1))
            assert byte, text
        return text

    def type(self, keys):
        os.write(self.terminal, keys)

    def resize(self, columns):
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, bytes([24, 0, columns, 0, 0, 0, 0, 0]))

    def every_process(self):
        """All that this job has started. What has detached itself still works in the job's folder."""
        found = descendants(self.process.pid) if self.process.poll() is None else set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd() == str(self.folder):
                    found.add(process.pid)
        return sorted(found)

    def send(self, target, *numbers):
        pid = self.process.pid
        pids = self.every_process() if target == "all" else [pid if target == "pid" else -pid]
        for number in numbers:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def finish(self, typed=b""):
        stdout, stderr = self.process.communicate(typed, timeout=100)
        return self.process.returncode, stdout, without_report(stderr.decode())

    def close(self):
        self.send("all", signal.SIGKILL)
        with self.process:
            self.output.close()


def without_report(text):
    """A report starts after an empty line. Tracebacks of signals differ in where the signal landed."""
    text = re.sub(r"(?s)(^|(?<=\n))\n[^\n]*\n.*\nEnvironment\n.*", "", text)
    return "KeyboardInterrupt" if text.endswith("KeyboardInterrupt\n") else text


def shell(source, line="$PY s.py"):
    """A scenario in which a line of bash runs the script. Its outcome is the status and the two streams."""

    def drive(start, way):
        return start(["env", f"PY={shlex.join(way)}", "bash", "-c", line]).finish()

    return source, drive


def driven(source, terminal=False):
    """A scenario in which a function talks to the running script, and returns what it saw."""
    return lambda talk: (source, lambda start, way: talk(start([*way, "s.py"], terminal)))


def counts_signals(target):
    @driven(COUNT_SIGNALS)
    def talk(job):
        job.read_until(b"ready\n")
        job.send(target, *COUNTED)
        heard = [int(job.read_until(b"\n")) for _ in COUNTED]
        job.send("pid", LAST_SIGNAL)
        return sorted(heard), job.finish()

    return talk


def checkpoints(target):
    @driven(CHECKPOINT)
    def talk(job):
        job.read_until(b"ready\n")
        job.send(target, signal.SIGTERM)
        job.read_until(b"saving\n")
        return job.finish(b"\n")

    return talk


def dies_of(number, target):
    @driven(SLEEP)
    def talk(job):
        job.read_until(b"ready\n")
        job.send(target, number)
        return job.finish()

    return talk


@driven(
    """
    job = "import sys; sys.stdin.readline(); print('late'); print('later', file=sys.stderr)"
    subprocess.Popen([sys.executable, "-c", job], start_new_session=True)
    subprocess.Popen(["sh", "-c", "cat gate >&2"])
    """
)
def jobs_outlive_the_script(job):
    os.mkfifo(job.folder / "gate")
    status = job.process.wait(100)
    (job.folder / "gate").write_text("open\n")
    return status, job.process.stderr.readline(), job.finish(b"\n")


@driven(
    """
    os.close(1)
    os.close(0)
    open('gate').read()
    """
)
def a_closed_stream_ends_at_once(job):
    os.mkfifo(job.folder / "gate")
    ended = job.output.read()
    (job.folder / "gate").write_text("")
    return ended, job.finish()


@driven(COUNT_SIGNALS, terminal=True)
def keys_signal_once(job):
    heard = [job.read_until(b"ready\r\n")]
    for key in b"\x03\x1c\x03\x1a\x03":
        job.type(bytes([key]))
        heard.append(job.read_until(b"\n"))
    job.resize(100)
    heard.append(job.read_until(b"\n"))
    job.send("pid", LAST_SIGNAL)
    return heard, job.process.wait(100), rest_of_terminal(job)


@driven(
    f"""
    import curses
    print([os.isatty(fd) for fd in range(3)], os.get_terminal_size(), sys.stdout.line_buffering)
    {INTERLEAVED}
    print(input("name? "))
    def read_key(screen):
        screen.addstr("key?")
        return screen.getkey()
    print(curses.wrapper(read_key))
    """,
    terminal=True,
)
def a_terminal_is_a_terminal(job):
    seen = job.read_until(b"name? ")
    job.type(b"Ada\n")
    seen += job.read_until(b"key?")
    job.type(b"k")
    return seen, job.process.wait(100), rest_of_terminal(job), termios.tcgetattr(job.terminal)


def rest_of_terminal(job):
    text = b""
    with contextlib.suppress(OSError):
        while data := job.output.read(1024):
            text += data
    return text


def suspend_and_resume(start, way):
    line = f"set -m; {shlex.join(way)} s.py; echo stopped $?; read; fg >/dev/null; echo ended $?"
    job = start(["bash", "-c", line], True)
    job.read_until(b"ready\r\n")
    job.type(b"\x1a")
    job.read_until(b"stopped ")
    status = job.read_until(b"\n")
    job.type(b"\ngo on\n")
    return status, job.read_until(b"ended 0").replace(b"\r\n", b" ").split()


SCENARIOS = {
    **{f"each signal arrives once, sent to {t}": counts_signals(t) for t in ("pid", "group", "all")},
    **{f"a handler finishes after SIGTERM to {t}": checkpoints(t) for t in ("pid", "all")},
    "SIGTERM ends it": dies_of(signal.SIGTERM, "all"),
    "SIGINT ends it": dies_of(signal.SIGINT, "pid"),
    "SIGKILL ends it": dies_of(signal.SIGKILL, "pid"),
    "keys": keys_signal_once,
    "terminal": a_terminal_is_a_terminal,
    "Ctrl-Z and fg": ("print('ready', flush=True)\nprint('got', input())", suspend_and_resume),
    "detached jobs": jobs_outlive_the_script,
    "closed stdout": a_closed_stream_ends_at_once,
    "inherited signal state": shell(
        """
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.sigpending())
        print([signal.getsignal(number) for number in (1, 2, 3, 13, 15, 17)])
        sys.exit(4)
        """,
        "nohup env --ignore-signal=INT,CHLD --block-signal=USR1 $PY s.py",
    ),
    "no children": shell("os.wait()"),
    "full disk": shell("print('x')", "$PY s.py >/dev/full; echo $?; $PY s.py >/dev/full 2>&1"),
    "file size limit": shell(
        "os.write(2, bytes(2000))\nos.write(1, b'x')", "ulimit -f 1; $PY s.py >log 2>&1; echo $?; wc -c log"
    ),
    "closed pipe": shell(
        "while True: print('y')", "set -o pipefail; $PY s.py | head -1; echo $?; $PY s.py 2>&1 | head -1"
    ),
    "order of 2>&1": shell(INTERLEAVED, "$PY s.py 2>&1 | cat; $PY s.py >log 2>&1; cat log"),
    "inherited descriptors": shell(
        """
        print(open(sys.argv[1]).read(), os.read(3, 9), os.read(0, 2))
        os.write(9, b'nine')
        """,
        "printf abcd | { $PY s.py <(echo piped) 3<<<three 9>log; cat - log; }",
    ),
    "closed streams": shell(
        "open('log', 'w').write(repr([sys.stdin, sys.stdout, sys.stderr]))", "$PY s.py <&- >&- 2>&-; cat log"
    ),
    "script": shell(DESCRIBE, "mkdir d; ln -s ../s.py d/link.py; LANG=C LC_ALL= $PY ./d/link.py -- -m ''"),
    "module": shell(DESCRIBE, "$PY -m s a --json"),
    "folder": shell(DESCRIBE, "mkdir d; mv s.py d/__main__.py; $PY d a"),
    "script from a pipe": shell("print(sys.argv, __file__)", "$PY - a <s.py; $PY <(cat s.py)"),
    "its own random.py": shell(
        "import random", "mkdir d; mv s.py d; echo 'print(4)' >d/random.py; $PY d/s.py"
    ),
    "shutdown": shell(
        """
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        unflushed = open("log", "w")
        unflushed.write("kept")
        sys.exit("message")
        """,
        "PYTHONWARNINGS=default $PY s.py; echo $?; cat log",
    ),
    "traceback": shell(
        """
        def f():
            raise ValueError('no') from KeyError(1)
        f()
        """
    ),
    "syntax error": shell("print(1"),
    "exec": shell("os.execvp('sh', ['sh', '-c', 'echo replaced >&2; exit 3'])", "$PY s.py 2>&1"),
    "closed descriptors": shell("os.closerange(3, 2048)\nprint('done')", "$PY s.py 2>&1"),
    "crash": shell(f"print('before', file=sys.stderr)\n{CRASH}", "exec $PY s.py"),
}


# These scenarios concern only how the script's own process starts and ends, which is the same with or without ptrace.
TRACED_ONLY = {"module", "folder", "script from a pipe", "its own random.py", "traceback", "syntax error"}


def play(folder, way, source, drive):
    folder.mkdir()
    (folder / "s.py").write_text(IMPORTS + textwrap.dedent(source))
    with contextlib.ExitStack() as jobs:

        def start(command, terminal=False):
            return jobs.enter_context(contextlib.closing(Job(command, folder, terminal)))

        return repr(drive(start, way)).replace(str(folder), "FOLDER")


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_same_as_python(tmp_path, name):
    expected = play(tmp_path / "python", WAYS["python"], *SCENARIOS[name])
    # A scenario with a mistake in it would fail alike in every way, and so prove nothing.
    assert bool(re.search("(Syntax|Indentation|Name)Error", expected)) == (name == "syntax error")
    for way in ["traced"] if name in TRACED_ONLY else ["traced", "untraced"]:
        assert play(tmp_path / way, WAYS[way], *SCENARIOS[name]) == expected, way


def test_each_process_writes_to_the_log(tmp_path):
    (tmp_path / "s.py").write_text(f"import os\nos.chdir('/')\n{CRASH}")
    run_program(*RUN, "s.py", folder=tmp_path, IPYTRIAGE_LOG="run.log")
    log = (tmp_path / "run.log").read_text()
    assert set(re.findall(r" (\w+)\[\d+\] \S+ started by", log)) == {"script", "watcher", "relay"}
    assert "outcome crashed" in log


def test_a_log_that_cannot_be_written_is_mentioned_once(tmp_path):
    (tmp_path / "s.py").write_text("print('done')")
    done = run_program(*RUN, "s.py", folder=tmp_path, IPYTRIAGE_LOG="missing/run.log")
    assert (done.returncode, done.stdout, done.stderr.count("cannot be written")) == (0, "done\n", 1)


def test_the_script_is_the_process_that_was_started(tmp_path):
    (tmp_path / "s.py").write_text("import os\nprint(os.getpid(), os.getppid())")
    line = 'echo $$ $PPID; exec "$@" --json {pid}.json s.py'
    started, script = run_program("sh", "-c", line, "sh", *RUN, folder=tmp_path).stdout.splitlines()
    assert started == script
    assert (tmp_path / f"{script.split()[0]}.json").exists()


@pytest.fixture(params=["traced", "untraced", "forbidden"])
def run(request, tmp_path):
    return WAYS.get(request.param) or [str(python_without_ptrace(tmp_path)), *RUN[1:]]


@pytest.mark.parametrize(
    ("run", "ending", "options", "status"),
    [
        *((way, CRASH, [], 139) for way in ("traced", "untraced", "forbidden")),
        *((way, "os.kill(os.getpid(), signal.SIGKILL)", [], 137) for way in ("traced", "untraced")),
        *((way, "threading.Event().wait()", ["--hang", "0.5"], 124) for way in ("traced", "forbidden")),
    ],
    indirect=["run"],
)
def test_the_report_is_there_when_the_command_returns(tmp_path, run, ending, options, status):
    (tmp_path / "s.py").write_text(f"{IMPORTS}print('last words', file=sys.stderr)\n{ending}")
    line = 'echo earlier >log; "$@" --json r.json s.py 2>>log; echo $?; cat r.json; cp log copy'
    done = run_program("bash", "-c", line, "bash", *run, *options, folder=tmp_path)
    code, _, report = done.stdout.partition("\n")
    assert (int(code), json.loads(report)["output"]) == (status, ["last words"])
    assert "\nEnvironment\n" in (tmp_path / "copy").read_text()


def test_a_limit_ends_the_workers_and_spares_the_pipeline(tmp_path, run):
    source = "print(subprocess.Popen(['sleep', '100']).pid, flush=True)\nwhile True: pass"
    (tmp_path / "s.py").write_text(IMPORTS + source)
    line = 'set -m; "$@" --timeout 1 s.py | { cat; echo spared; }; echo ${PIPESTATUS[@]}'
    worker, *rest = run_program("bash", "-c", line, "bash", *run, folder=tmp_path).stdout.split()
    assert rest == ["spared", "124", "0"]
    assert has_ended(int(worker))


@pytest.mark.parametrize("redirection", ["| cat", ">log"])
def test_output_is_progress(tmp_path, redirection):
    (tmp_path / "s.py").write_text(f"{IMPORTS}{TICKS}")
    line = f'set -o pipefail; "$@" --hang 2 s.py {redirection}'
    done = run_program("bash", "-c", line, "bash", *RUN, folder=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_terminal_gets_the_report_with_the_last_words(tmp_path):
    def drive(start, way):
        job = start([*way, "--json", "r.json", "s.py"], True)
        return rest_of_terminal(job), json.loads((job.folder / "r.json").read_text())["output"]

    seen = play(tmp_path / "job", RUN, f"os.write(2, b'last words\\n')\n{CRASH}", drive)
    assert re.search(r"last words.*Segmentation fault.*\['last words'\]", seen)


def test_ctrl_c_shows_every_thread(tmp_path):
    def drive(start, way):
        job = start([*way, "--json", "r.json", "s.py"])
        job.read_until(b"ready\n")
        while {psutil.Process(t.id).status() for t in psutil.Process(job.process.pid).threads()} != {
            "sleeping"
        }:
            os.sched_yield()
        job.send("group", signal.SIGINT)
        job.finish()
        report = json.loads((job.folder / "r.json").read_text())
        return report["outcome"], sorted(thread["name"] for thread in report["threads"])

    source = """
    helper = threading.Thread(target=time.sleep, args=[100], name="helper", daemon=True)
    helper.start()
    print("ready", flush=True)
    helper.join()
    """
    assert play(tmp_path / "job", RUN, source, drive) == "('interrupted', ['MainThread', 'helper'])"


def test_a_rank_does_not_quote_anothers_report_from_a_shared_log(tmp_path):
    (tmp_path / "s.py").write_text(f"{IMPORTS}subprocess.run(sys.argv[1], shell=True)\nos._exit(3)")
    (tmp_path / "first.py").write_text(CRASH)
    other = f"RANK=0 {shlex.join(RUN)} first.py"
    line = f"RANK=1 {shlex.join([*RUN, '--no-trace', '--json', 'r.json', 's.py', other])} 2>log"
    run_program("sh", "-c", line, folder=tmp_path)
    report = json.loads((tmp_path / "r.json").read_text())
    assert "in line 1 of first.py" in (tmp_path / "log").read_text()
    assert "first.py" not in " ".join(report["output"])


def test_the_report_can_go_to_a_descriptor(tmp_path):
    (tmp_path / "s.py").write_text("pass")
    line = '"$@" --json /dev/stdout s.py | grep outcome; "$@" --json >(grep outcome) s.py'
    done = run_program("bash", "-c", line, "bash", *RUN, folder=tmp_path)
    assert done.stdout.split() == ['"outcome":', '"finished",'] * 2


def test_as_the_first_process_of_a_container(tmp_path):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if run_program(*container, "true").returncode:
        pytest.skip("this system has no pid namespaces for users")
    (tmp_path / "s.py").write_text(CRASH)
    done = run_program(*container, *RUN, "s.py", folder=tmp_path)
    assert done.returncode == 128 + signal.SIGSEGV
    assert "line 1 of s.py" in done.stderr and "libffi" in done.stderr
