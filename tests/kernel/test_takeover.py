"""A takeover never does more harm than the crash would have.

Where a test runs in a plain kernel, the crash kills that kernel and Jupyter restarts it. What that leaves is
the oracle.
"""

import ast
import fcntl
import shutil
import socketserver
import sys
import textwrap
import threading
from dataclasses import dataclass

import pytest

from ..support.frontend import DEATHS, SEGFAULT, WAIT_FOR, Frontend, lost_names
from ..support.processes import run_program
from ..support.text import dedented


@pytest.fixture(params=["plain", "loaded"])
def front(request, start_kernel):
    return Frontend(start_kernel(load=False), request.param)


def die_after(front, code):
    """Run the code and a segfault in one cell, and return the notices."""
    cell = f"{textwrap.dedent(code)}\n{SEGFAULT}"
    if not front.plain:
        return front.crash(cell)
    front.submit(cell)
    assert front.exit_status() == -11
    front.restart()
    return []


def assert_lost(front, notices, name, use):
    assert front.plain or name in lost_names(notices), notices
    result = front.run(use, timeout=30)
    assert result.reply["status"] == "error", result.value
    assert result.error != "CellCrashed", result.added_text


@dataclass(frozen=True)
class Store:
    """A file of numbers that is open as `con`. Their count and their sum tell what it holds."""

    connect: str
    summary: str
    add_seven: str
    earlier_cell: str
    dead_cell: str
    after_crash: tuple


def sqlite_store(journal, earlier_cell, dead_cell, after_crash):
    return Store(
        connect="import sqlite3\ncon = sqlite3.connect('data.db', timeout=5)",
        summary=(
            "con.execute('select count(*), sum(n) from t').fetchone()"
            " if con.execute('pragma integrity_check').fetchall() == [('ok',)] else 'corrupt'"
        ),
        add_seven="con.execute(\"insert into t values (7, '')\")\ncon.commit()",
        earlier_cell=textwrap.dedent(f"""
            con.execute("pragma journal_mode = {journal}")
            con.execute("create table t (n integer, padding text)")
            con.execute("create index by_padding on t (padding)")
            def insert(count, n):
                con.executemany("insert into t values (?, ?)", ((n, f"{{i:0100}}") for i in range(count)))
            insert(1000, 1)
            con.commit()
        """)
        + earlier_cell,
        dead_cell=dead_cell,
        after_crash=after_crash,
    )


def duckdb_store(earlier_cell, dead_cell, after_crash):
    return Store(
        connect="import duckdb\ncon = duckdb.connect('data.db')",
        summary="con.execute('select count(*), sum(n) from t').fetchone()",
        add_seven="con.execute('insert into t values (7, 0)')",
        earlier_cell=(
            "con.execute('create table t as select 1 as n, hash(range) as noise from range(200000)')\n"
            f"con.execute('checkpoint')\n{earlier_cell}"
        ),
        dead_cell=dead_cell,
        after_crash=after_crash,
    )


# 60,000 rows do not fit in SQLite's cache, so the open transaction spills into the files.
STORES = {
    "sqlite-journal-transaction": sqlite_store("delete", "insert(10, 2)", "insert(60_000, 3)", (1000, 1000)),
    "sqlite-wal-transaction": sqlite_store("wal", "insert(10, 2)", "insert(60_000, 3)", (1000, 1000)),
    "sqlite-wal-commit": sqlite_store("wal", "", "insert(500, 2)\ncon.commit()", (1500, 2000)),
    "duckdb-checkpoint": duckdb_store(
        "",
        dedented("""
            for _ in range(2):
                con.execute('update t set n = n + 1, noise = hash(noise)')
                con.execute('checkpoint')
            """),
        (200_000, 600_000),
    ),
    "duckdb-wal-commit": duckdb_store(
        "con.execute('insert into t values (10, 0)')",
        dedented("""
            con.execute('insert into t values (100, 0)')
            assert __import__('os').path.getsize('data.db.wal')
            """),
        (200_002, 200_110),
    ),
    "h5py-flush": Store(
        connect="import h5py\ncon = h5py.File('data.db', 'a')",
        summary="(sum(len(d) for d in con.values()), sum(int(d[:].sum()) for d in con.values()))",
        add_seven="con['seven'] = [7]\ncon.flush()",
        earlier_cell=dedented("""
            con.create_dataset('a', data=[1] * 1000, maxshape=(None,), chunks=(100,))
            con.flush()
            """),
        dead_cell=dedented("""
            con['a'].resize((5000,))
            con['a'][1000:] = 2
            con['b'] = [3] * 1000
            con.flush()
            """),
        after_crash=(6000, 12_000),
    ),
}


def read_elsewhere(store, folder):
    done = run_program(sys.executable, "-c", f"{store.connect}\nprint(repr({store.summary}))", folder=folder)
    assert done.returncode == 0, done.stderr
    return ast.literal_eval(done.stdout)


def read_a_copy(store, folder, scratch):
    """Opening the files themselves would repair them, and so hide what the kernel does with them next."""
    scratch.mkdir()
    for path in folder.glob("data.db*"):
        shutil.copy(path, scratch)
    return read_elsewhere(store, scratch)


@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize(
    ("mode", "then"),
    [("plain", "reconnect"), ("loaded", "reconnect"), ("loaded", "close"), ("loaded", "leave")],
)
def test_a_file_holds_what_was_committed(start_kernel, tmp_path, name, mode, then):
    front, store = Frontend(start_kernel(load=False), mode), STORES[name]
    expected = count, total = store.after_crash
    front.ok(f"{store.connect}\n{store.earlier_cell}")
    notices = die_after(front, store.dead_cell)

    if then == "reconnect":
        assert read_a_copy(store, front.folder, tmp_path / "crashed") == expected
        assert_lost(front, notices, "con", store.add_seven)
        front.ok(store.connect)
        assert front.evaluate(store.summary) == expected
        front.ok(store.add_seven)
        expected = count + 1, total + 7
        front.ok("import gc\ngc.collect()")
        assert read_a_copy(store, front.folder, tmp_path / "reconnected") == expected
        front.ok("con.close()")
        assert read_elsewhere(store, front.folder) == expected
    elif then == "close":
        # Closing may raise, since the connection is lost, but it must not write.
        assert front.run("con.close()").error != "CellCrashed"
        front.ok("""
            import gc
            del con
            gc.collect()
            """)
        assert read_elsewhere(store, front.folder) == expected

    assert front.shut_down() == 0
    assert read_elsewhere(store, front.folder) == expected


@pytest.mark.parametrize("name", ["sqlite-journal-transaction", "sqlite-wal-commit", "duckdb-wal-commit"])
def test_a_file_that_the_dead_cell_left_alone_stays_open(start_kernel, name):
    front, store = Frontend(start_kernel(load=False), "loaded"), STORES[name]
    front.ok(f"{store.connect}\n{store.earlier_cell}")
    count, total = front.evaluate(store.summary)
    assert lost_names(front.crash()) == set()
    front.ok(store.add_seven)
    assert front.shut_down() == 0
    assert read_elsewhere(store, front.folder) == (count + 1, total + 7)


ECHO = f"""{WAIT_FOR}
def echo(question):
    if question == "dead":
        open("asked", "w").close()
        wait_for("answer")
    return question
"""
POOLS = {
    "Pool": ("__import__('multiprocessing').Pool(1)", "pool.apply_async(echo, [{!r}])", "get"),
    "ProcessPoolExecutor": (
        "__import__('concurrent.futures').futures.ProcessPoolExecutor(1)",
        "pool.submit(echo, {!r})",
        "result",
    ),
    "loky": ("__import__('loky').get_reusable_executor(1)", "pool.submit(echo, {!r})", "result"),
}


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_never_gives_the_dead_cells_answer(front, kind):
    make, submit, wait = POOLS[kind]
    start, ask = f"{ECHO}\npool = {make}", f"{submit.format('new')}.{wait}()"
    front.ok(start)
    assert front.evaluate(ask) == "new"
    notices = die_after(front, f"{submit.format('dead')}\nwait_for('asked')")
    (front.folder / "answer").touch()

    if kind == "loky" and not front.plain:
        assert lost_names(notices) == set()
    else:
        assert_lost(front, notices, "pool", ask)
        front.ok(start)
    assert front.evaluate(ask) == "new"
    assert front.evaluate(f"{submit.format('newer')}.{wait}()") == "newer"


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


@pytest.fixture
def echo_address():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.daemon_threads = True
        server.handle_error = lambda *_: None  # A client that dies resets its connection.
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server.server_address
        server.shutdown()


@pytest.mark.quick
def test_a_socket_never_gives_the_dead_cells_answer(front, echo_address):
    connect = f"import select, socket\nlink = socket.create_connection({echo_address})"
    ask = "link.sendall(b'new\\n') or link.recv(100)"
    front.ok(connect)
    assert front.evaluate(ask) == b"new\n"
    notices = die_after(front, "link.sendall(b'dead\\n')\nselect.select([link], [], [])")
    assert_lost(front, notices, "link", ask)
    front.ok(connect)
    assert front.evaluate(ask) == b"new\n"


def test_a_subprocess_never_gives_the_dead_cells_answer(front):
    start = """
        import select, subprocess
        helper = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    """
    ask = "helper.stdin.write(b'new\\n') and helper.stdout.readline()"
    front.ok(start)
    notices = die_after(front, "helper.stdin.write(b'dead\\n')\nselect.select([helper.stdout], [], [])")
    assert_lost(front, notices, "helper", ask)
    assert_lost(front, notices, "helper", "helper.wait()")
    front.ok(start)
    assert front.evaluate(ask) == b"new\n"


REUSE = """
import os
other = os.open("other.txt", os.O_RDWR | os.O_CREAT)
number = file.fileno()
file.close()
os.dup2(other, number)
os.write(number, b"the dead cell's\\n")
os.lseek(number, 0, os.SEEK_SET)
"""


def test_a_write_never_reaches_the_file_that_reused_its_descriptor(front):
    front.ok("file = open('own.txt', 'wb', buffering=0)\nfile.write(b'before\\n')")
    notices = die_after(front, REUSE)
    written = front.run("file.write(b'after\\n')").reply["status"] == "ok"
    assert written or front.plain or "file" in lost_names(notices)
    assert front.shut_down() == 0
    assert (front.folder / "other.txt").read_text() == "the dead cell's\n"
    assert (front.folder / "own.txt").read_text() == "before\n" + "after\n" * written


@pytest.mark.parametrize("dead_cell", [REUSE, "file.read()"], ids=["closed and reused", "read"])
@pytest.mark.quick
def test_a_file_being_read_goes_on_where_it_was(start_kernel, dead_cell):
    front = Frontend(start_kernel(load=False), "loaded")
    (front.folder / "own.txt").write_text("abcdef")
    front.ok("file = open('own.txt', 'rb', buffering=0)\nfile.read(2)")
    assert lost_names(die_after(front, dead_cell)) == set()
    assert front.evaluate("file.read()") == b"cdef"


def is_locked(path, function):
    with open(path, "a") as file:
        try:
            getattr(fcntl, function)(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_the_dead_cells_locks_are_released(front):
    front.ok("""
        import fcntl, threading
        early_flock, early_lockf = open("early.flock", "w"), open("early.lockf", "w")
        held_flock, held_lockf = open("held.flock", "w"), open("held.lockf", "w")
        fcntl.flock(held_flock, fcntl.LOCK_EX)
        fcntl.lockf(held_lockf, fcntl.LOCK_EX)
        mutex = threading.Lock()
    """)

    def locked():
        paths = [*front.folder.glob("*.flock"), *front.folder.glob("*.lockf")]
        return {path.name for path in paths if is_locked(path, path.suffix[1:])}

    assert locked() == {"held.flock", "held.lockf"}
    dead_cell = """
        late_flock, late_lockf = open("late.flock", "w"), open("late.lockf", "w")
        for file in early_flock, late_flock:
            fcntl.flock(file, fcntl.LOCK_EX)
        for file in early_lockf, late_lockf:
            fcntl.lockf(file, fcntl.LOCK_EX)
        mutex.acquire()
    """
    die_after(front, dead_cell)
    # The variables of the earlier cell are back, and rely on the locks that they had.
    assert locked() == (set() if front.plain else {"held.flock", "held.lockf"})
    assert front.plain or front.evaluate("mutex.locked()") is False


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_log_goes_on_at_its_end(front, mode):
    front.ok(f"""
        log = open("run.log", {mode!r})
        print("flushed", file=log, flush=True)
        print("buffered", file=log)
    """)
    die_after(front, "print('from the dead cell', file=log, flush=True)")
    if front.plain:
        front.ok("log = open('run.log', 'a')")
    front.ok("print('after', file=log)\nlog.close()")
    assert (front.folder / "run.log").read_text() == dedented("""
        flushed
        buffered
        from the dead cell
        after

        """)


def test_a_thread_that_crashed_is_not_revived(start_kernel):
    front = Frontend(start_kernel(load=False), "loaded")
    front.ok(WAIT_FOR)
    front.ok("""
        import ctypes, threading
        from concurrent.futures import ThreadPoolExecutor
        def prefetch():
            wait_for("go")
            with open("attempts", "a") as attempts:
                attempts.write("x")
            ctypes.string_at(8)
        culprit = threading.Thread(target=prefetch, name="prefetcher")
        culprit.start()
        bystanders = ThreadPoolExecutor(1)
        step = bystanders.submit(int, "1").result()
    """)
    # The file outlasts the rollback, so a revived thread would crash again at once.
    notices = front.crash(
        dedented("""
            step = 2
            open('go', 'w').close()
            threading.Event().wait()
            """)
    )
    (ended,) = [notice["text"] for notice in notices if notice["code"] == "thread-ended"]
    assert "prefetcher" in ended
    assert front.evaluate("culprit.join(30) or culprit.is_alive()") is False
    assert front.evaluate("step, bystanders.submit(int, '5').result(30)") == (1, 5)
    front.crash()
    assert front.shut_down() == 0
    assert (front.folder / "attempts").read_text() == "x"


# Each case is a cell that starts threads, an expression that needs them, and its value.
THREADS = {
    "thread-pools": (
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from multiprocessing.pool import ThreadPool
        executor, pool, meeting = ThreadPoolExecutor(4), ThreadPool(4), threading.Barrier(4)
        def meet(_):
            return meeting.wait(30)
        """,
        "sorted(executor.map(meet, range(4))), sorted(pool.map(meet, range(4), 1))",
        ([0, 1, 2, 3], [0, 1, 2, 3]),
    ),
    "openmp": (
        dedented("""
            import torch
            torch.set_num_threads(4)
            ones = torch.ones(600, 600)
            """),
        "(ones @ ones + ones).double().sum().item(), torch.get_num_threads()",
        (601.0 * 600 * 600, 4),
    ),
    "polars": (
        """
        import polars as pl
        pl.DataFrame({"n": range(300_000)}).write_parquet("n.parquet")
        query = pl.scan_parquet("n.parquet").group_by(pl.col("n") % 2).len().sort("n")
        """,
        "query.collect().rows()",
        [(0, 150_000), (1, 150_000)],
    ),
    "gloo": (
        """
        import os, torch, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        def gather():
            parts = [torch.zeros(2)]
            dist.all_gather(parts, torch.ones(2))
            dist.barrier()
            return parts[0].tolist()
        """,
        "gather()",
        [1.0, 1.0],
    ),
    "tensorboard": (
        """
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter
        writer, steps = SummaryWriter("runs"), []
        def log_and_compare():
            steps.append(len(steps))
            writer.add_scalar("loss", 1.0, steps[-1])
            writer.flush()
            return [event.step for event in EventAccumulator("runs").Reload().Scalars("loss")] == steps
        """,
        "log_and_compare()",
        True,
    ),
    "asyncio-loop": (
        """
        import asyncio, threading
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        async def later():
            await asyncio.sleep(0.01)
            return asyncio.get_running_loop() is loop
        """,
        "asyncio.run_coroutine_threadsafe(later(), loop).result(30)",
        True,
    ),
}


@pytest.mark.parametrize("name", THREADS)
def test_threads_survive_each_kind_of_death(start_kernel, name):
    start, use, expected = THREADS[name]
    front = Frontend(start_kernel(load=False), "isolated")
    front.ok(start)
    assert front.evaluate(use) == expected
    for death in DEATHS.values():
        assert lost_names(front.crash(death)) == set()
        assert front.evaluate(use) == expected
