"""The standby under hard conditions, and what a takeover gives back to each thread."""

import os
import signal

import pytest

from ..support.confinement import FORBID, SmallMachine, python_without_ptrace
from ..support.frontend import DEATHS, SEGFAULT, WAIT_FOR, Frontend, lost_names
from ..support.processes import compile_library, descendants, has_ended, helpers, standbys
from ..support.text import dedented
from .test_takeover import STORES, read_elsewhere


def codes(notices):
    return [notice["code"] for notice in notices]


@pytest.fixture
def front(start_kernel):
    return Frontend(start_kernel(load=False), "loaded")


@pytest.fixture
def untraced(start_kernel, tmp_path):
    return Frontend(start_kernel(load=False, python=python_without_ptrace(tmp_path)), "loaded")


# A thread sets all that Linux keeps for it, waits, and then tells what it has.
SETTINGS = """
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
static pthread_t thread;
static sem_t asked, answered;
static char stack[1 << 16], text[300];
static __thread int own;
static void *run(void *unused) {
    stack_t signal_stack = {stack, 0, sizeof stack};
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR2);
    pthread_sigmask(SIG_SETMASK, &mask, 0);
    sigaltstack(&signal_stack, 0);
    pthread_setname_np(pthread_self(), "settled");
    fesetround(FE_UPWARD);
    own = 42;
    for (int turn = 0; turn < 2; turn++) {
        char name[16];
        void *robust;
        size_t size;
        sem_wait(&asked);
        pthread_getname_np(thread, name, sizeof name);
        pthread_sigmask(SIG_SETMASK, 0, &mask);
        sigaltstack(0, &signal_stack);
        syscall(SYS_get_robust_list, 0, &robust, &size);
        /* This fails for as long as the area is registered. */
        extern const long __rseq_offset __attribute__((weak));
        long rseq = &__rseq_offset ? syscall(SYS_rseq, (char *)pthread_self() + __rseq_offset, 32, 0, 0x53053053) : 0;
        sprintf(text, "%s %d %d %d %p %p %ld %d", name, own, sigismember(&mask, SIGUSR2), fegetround(),
                signal_stack.ss_sp, robust, rseq, pthread_kill(thread, 0));
        sem_post(&answered);
    }
    return 0;
}
void start(void) { sem_init(&asked, 0, 0); sem_init(&answered, 0, 0); pthread_create(&thread, 0, run, 0); }
char *ask(void) { sem_post(&asked); sem_wait(&answered); return text; }
int join(void) { return pthread_join(thread, 0); }
"""


def test_a_revived_thread_has_all_its_settings(front):
    library = compile_library(front.folder, "settings", SETTINGS, "-w", "-Wl,--no-as-needed", "-lm")
    front.ok(f"""
        import ctypes
        lib = ctypes.CDLL({str(library)!r})
        lib.ask.restype = ctypes.c_char_p
        lib.start()
        """)
    before = front.evaluate("lib.ask()")
    assert before.startswith(b"settled 42 1 2048 0x")
    front.crash()
    assert front.evaluate("lib.ask(), lib.join()") == (before, 0)


def test_a_pools_thread_that_crashed_on_the_cells_work_is_revived(front):
    front.ok("""
        import concurrent.futures, ctypes
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int)
        """)
    assert front.crash("pool.submit(ctypes.string_at, 8).result()") == []
    assert front.evaluate("pool.submit(int, '5').result(30)") == 5


def test_a_busy_thread_that_crashed_is_ended_and_another_is_named(front):
    front.ok("""
        import ctypes, os, threading
        stop = threading.Event()
        def spin():
            while not os.access("go", 0):
                sum(range(20_000))
            ctypes.string_at(8)
        def count():
            while not stop.is_set():
                sum(range(1000))
        threads = [threading.Thread(target=work, name=work.__name__) for work in (spin, count)]
        for thread in threads:
            thread.start()
    """)
    notices = front.crash("open('go', 'w').close()\nthreading.Event().wait()")
    assert [(notice["code"], notice["text"].split("`")[1]) for notice in notices] == [
        ("thread-ended", "spin"),
        ("threads-rewound", "count"),
    ]
    assert (
        front.evaluate("stop.set() or [thread.join(30) or thread.is_alive() for thread in threads]")
        == [False] * 2
    )


def test_timers_are_set_again_and_excluded_memory_is_told_of(front):
    front.ok("""
        import mmap, signal
        signal.alarm(5000)
        excluded = mmap.mmap(-1, 2**21, flags=mmap.MAP_PRIVATE)
        excluded.madvise(mmap.MADV_DONTFORK)
    """)
    (notice,) = front.crash(f"signal.alarm(0)\n{SEGFAULT}")
    assert (notice["code"], "2.0 MiB" in notice["text"]) == ("memory-lost", True)
    assert 4000 < front.evaluate("signal.alarm(0)") <= 5000


def test_a_value_is_freed_as_soon_as_it_is_deleted_after_a_takeover(front):
    front.ok("""
        import gc, subprocess, weakref
        gc.disable()
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)  # A takeover then looks through every object.
        value = {1}
        reference = weakref.ref(value)
    """)
    front.crash()
    front.ok("del value")
    assert front.evaluate("reference() is None")


def test_what_the_dead_cell_left_in_a_pipe_of_the_kernels_own_is_taken_back(front):
    front.ok("""
        import os, select, socket
        reader, writer = os.pipe()
        left, right = socket.socketpair()
        os.write(writer, b"early")
        watcher = select.epoll()
        watcher.register(reader)
    """)
    cell = """
        os.read(reader, 2), os.write(writer, b"dead"), left.send(b"dead")
        watcher.unregister(reader), watcher.register(right)
    """
    assert front.crash(f"{cell}    {SEGFAULT}") == []
    after = "[fd for fd, _ in watcher.poll(0)] == [reader], os.read(reader, 99), left.send(b'new'), right.recv(99)"
    assert front.evaluate(after) == (True, b"early", 3, b"new")


def test_stdout_comes_back_if_the_dead_cell_had_moved_it(front):
    front.crash(
        dedented(f"""
            import os
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            {SEGFAULT}
            """)
    )
    front.ok("import os\nos.write(1, b'<back>')")
    front.printed("<back>")


def test_a_process_from_an_earlier_cell_runs_on_and_can_be_ended(front):
    front.ok("import subprocess\nserver = subprocess.Popen(['sleep', '600'])")
    pid = front.evaluate("server.pid")
    assert lost_names(front.crash()) == {"server"}
    assert not has_ended(pid, 0)
    front.ok("server.kill()")
    assert has_ended(pid)


def test_no_trace_leaves_ptrace_free_and_the_cell_protected(front):
    tracer = "int(open('/proc/self/status').read().split('TracerPid:')[1].split()[0])"
    assert front.ok(f"%%isolate\n{tracer}").value == str(helpers(front.kernel)[0])
    assert front.ok(f"%%isolate --no-trace\n{tracer}").value == "0"
    front.ok("%config TriageMagics.protect = False")
    assert front.evaluate(tracer) == 0
    result = front.run(f"""
        %%isolate --no-trace
        x = 1
        {SEGFAULT}
        """)
    assert "line 3 of this cell" in result.traceback
    assert (codes(front.kernel.report()["notices"]), front.evaluate("'x' in dir()")) == (["no-trace"], False)


def test_without_ptrace_a_plain_fork_takes_over(untraced):
    untraced.ok("""
        import asyncio, random, socket, threading
        random.seed(1)
        items, state, listener = [1], random.getstate(), socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=threading.Event().wait, name="waiter", daemon=True).start()
    """)
    # The standby has let go of the port, so the cell can have it again.
    untraced.ok(
        dedented("""
            %%isolate
            address = listener.getsockname()
            listener.close()
            socket.create_server(address).close()
            """)
    )
    notices = untraced.crash(f"items.append(2)\n{SEGFAULT}")
    assert codes(notices) == ["no-trace", "threads-lost"] and "`waiter`" in notices[1]["text"]
    assert untraced.kernel.report()["threads"][0]["frames"][0]["function"] == "string_at"
    for death in DEATHS.values():
        untraced.crash(death)
    assert (
        untraced.ok("await asyncio.sleep(0.01, (items, random.getstate() == state))").value == "([1], True)"
    )
    assert (
        untraced.ok(
            dedented("""
                %%isolate --discard
                items.append(3)
                items
                """)
        ).value
        == "[1, 3]"
    )
    untraced.run("%%isolate --timeout 0.2\nthreading.Event().wait()")
    assert untraced.kernel.report()["outcome"] == "hung"
    assert untraced.shut_down() == 0


def test_without_ptrace_a_retry_goes_on_from_its_checkpoint(untraced):
    untraced.ok(f"""
        %%isolate --retry 1
        import ipytriage, os
        with open("out", "w") as file:
            for n in ipytriage.resumable(range(4)):
                print(n, file=file, flush=True)
                if n == 2 and not os.path.exists("died"):
                    os.mkdir("died")
                    {SEGFAULT}
    """)
    assert (untraced.folder / "out").read_text() == dedented("""
        0
        1
        2
        3

        """)
    lasting = {untraced.pid(), helpers(untraced.kernel)[0]}
    assert len(standbys(untraced.kernel, lasting)) == 1


def test_without_ptrace_a_database_is_fenced_too(untraced):
    store = STORES["sqlite-journal-transaction"]
    untraced.ok(f"{store.connect}\n{store.earlier_cell}")
    assert lost_names(untraced.crash()) == set()
    assert lost_names(untraced.crash(f"{store.dead_cell}\n{SEGFAULT}")) == {"con"}
    assert read_elsewhere(store, untraced.folder) == store.after_crash


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("import subprocess\nprogram = subprocess.Popen(['sleep', '600'])", "`sleep 600`"),
        (
            dedented("""
                import threading
                threading.Thread(target=threading.Event().wait, daemon=True).start()
                """),
            "without ptrace",
        ),
    ],
    ids=["a process", "a thread"],
)
def test_where_there_can_be_no_handover_one_notice_says_why(start_kernel, tmp_path, obstacle, words):
    kernel = start_kernel(load=False, python=python_without_ptrace(tmp_path))
    loading = " ".join(kernel.ok(f"{obstacle}\n%load_ext ipytriage\nimport os").added_text.split())
    assert "Only cells under `%%isolate` are protected" in loading and words in loading
    kernel.ok("%%isolate\nx = 1")
    report = kernel.report()
    (notice,) = report["notices"]
    assert (report["backend"], words in notice["text"], "first cell" in notice["text"]) == (
        "fresh",
        True,
        True,
    )
    assert kernel.ok("%%isolate\nx += 1").added == []
    assert kernel.evaluate("x, os.getpid()") == (2, kernel.pid)
    assert "x += 1" in kernel.evaluate(
        "[row[2] for row in get_ipython().history_manager.search('*x += 1')][0]"
    )


def test_where_no_standby_can_be_taken_the_cell_runs_on_fresh(front):
    front.ok("%%isolate --backend fresh\nx = 1")
    front.ok(f"{FORBID}\nforbid('clone', 12)")
    front.ok("%%isolate\nx += 1")
    report = front.kernel.report()
    assert (report["backend"], codes(report["notices"]), front.evaluate("x")) == ("fresh", ["no-standby"], 2)


@pytest.mark.parametrize(
    ("work", "error", "first_byte"),
    [
        ("block[:] = bytes([2]) * len(block)", None, 2),
        ("block[0] = 2; new = bytes([2]) * 2**27", "CellCrashed", 1),
    ],
    ids=["the standby holds the memory", "the cell does"],
)
def test_at_the_memory_ceiling(start_kernel, tmp_path, work, error, first_byte):
    machine = SmallMachine(tmp_path)
    front = Frontend(start_kernel(load=False, python=machine.python), "loaded")
    front.ok(f"{WAIT_FOR}\nblock = bytearray([1]) * 2**27")
    front.ok("%%isolate\npass")
    others = {front.pid(), helpers(front.kernel)[0]}
    request = front.submit(f"%%isolate\n{work}\nprint('ready', flush=True)\nwait_for('go')")
    front.printed("ready")
    taken = descendants(front.kernel.pid) - others
    machine.set_available(2**20)
    assert taken and all(map(has_ended, taken))
    (front.folder / "go").touch()
    assert front.result(request).error == error
    report = front.kernel.report()
    assert (report["stopped_by"], codes(report["notices"])) == (
        ("memory-limit", []) if error else (None, ["standby-dropped"])
    )
    assert front.evaluate("block[0]") == first_byte


def test_a_kill_during_a_snapshot_is_survived(front):
    """The cell does little but take snapshots, so that is where most of these kills land."""
    front.ok("import ipytriage, itertools\npair = [0, 0]")
    for _ in range(20):
        pid, front.received = front.pid(), []
        request = front.submit("""
            %%isolate
            for n in ipytriage.resumable(itertools.count(pair[0] + 1)):
                pair[0] = n
                pair[1] = n
                print("turn", flush=True)
        """)
        front.printed("turn\n" * 3)
        os.kill(pid, signal.SIGKILL)
        assert front.result(request).error == "CellCrashed"
        first, second = front.evaluate("pair")
        assert first == second > 0


def test_the_monitors_death_during_a_snapshot_costs_nothing(front):
    front.ok(f"{WAIT_FOR}\nimport ipytriage, signal\nballast = bytes([1]) * 2**28")
    for turn in range(8):
        front.ok("%%isolate\npass")
        monitor, front.received = helpers(front.kernel)[0], []
        request = front.submit(f"""
            %%isolate
            while not os.path.exists("{turn}"):
                ipytriage.checkpoint()
                print("turn", flush=True)
        """)
        front.printed("turn\n" * 3)
        os.kill(monitor, signal.SIGKILL)
        assert has_ended(monitor)
        (front.folder / str(turn)).touch()
        assert front.result(request).error is None
        assert front.evaluate("len(signal.pthread_sigmask(signal.SIG_BLOCK, []))") == 0
        # A standby that was left besides the newest would take over at a later death, with old variables.
        lasting = {front.pid(), helpers(front.kernel)[0], *helpers(front.kernel)[1]}
        assert len(standbys(front.kernel, lasting)) == 1


# A new child kernel flushes each log that has grown, so this log's `flush` runs in the middle of a takeover.
DIES_IN_TAKEOVER = """
import io, os
class Log(io.BufferedWriter):
    def flush(self):
        if os.path.exists("dying") and len(deaths := os.listdir("dying")) < {}:
            os.mkdir(f"dying/{{len(deaths)}}")
            os.kill(os.getpid(), 9)
log, items = Log(io.FileIO("log", "w")), [1]
"""
GROWS_THE_LOG = dedented(f"""
    %%isolate
    items.append(2)
    log.raw.write(b'x')
    os.mkdir('dying')
    {SEGFAULT}
    """)


def test_a_death_during_a_takeover_is_survived(front):
    front.ok(DIES_IN_TAKEOVER.format(2))
    assert "Segmentation fault in line 5" in front.run(GROWS_THE_LOG).traceback
    assert front.evaluate("items, len(os.listdir('dying'))") == ([1], 2)


def test_a_takeover_that_keeps_dying_ends_the_kernel(front):
    front.ok(DIES_IN_TAKEOVER.format(99))
    front.submit(GROWS_THE_LOG)
    assert front.exit_status() == -signal.SIGKILL
    assert len(os.listdir(front.folder / "dying")) == 4


def test_with_its_standby_killed_a_crash_ends_the_kernel_and_the_black_box_tells(front):
    front.ok(f"%%isolate{WAIT_FOR}")
    others = {front.pid(), helpers(front.kernel)[0]}
    front.submit(f"""
        %%isolate
        print('ready', flush=True)
        wait_for('go')
        {SEGFAULT}
        """)
    front.printed("ready")
    for standby in descendants(front.kernel.pid) - others:
        os.kill(standby, signal.SIGKILL)
    (front.folder / "go").touch()
    assert front.exit_status() == -signal.SIGSEGV
    front.restart()
    report = front.kernel.report()
    assert (report["origin"], report["signal"]) == ("black-box", "SIGSEGV")
    assert SEGFAULT in [frame["source"] for frame in report["threads"][0]["frames"]]
