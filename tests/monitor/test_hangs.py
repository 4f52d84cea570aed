"""A hang's report says what each thread waits for."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ipytriage.monitor.ranks import join_ranks
from ipytriage.report import Frame, Report, Thread, Wait

from ..support.needs import PYTHONS
from ..support.processes import ipytriage, run_program, when_printed
from ..support.scripts import watch
from ..support.text import dedented
from ..test_zoo import fail_in_zoo

CYCLE = """
import threading
a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
def take(first, second):
    with first:
        both.wait()
        with second:
            pass
threads = [threading.Thread(target=take, args=locks, name=name) for name, locks in (("ab", (a, b)), ("ba", (b, a)))]
for thread in threads:
    thread.start()
threads[0].join()
"""


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.quick
def test_a_lock_cycle_is_named(tmp_path, python):
    done, report = watch(tmp_path, CYCLE, "--hang", "1", python=python)
    by_name = {thread.name: thread for thread in report.threads}
    assert (done.returncode, report.diagnoses[0].code) == (124, "lock-cycle")
    assert (by_name["ab"].wait.tid, by_name["ba"].wait.tid) == (by_name["ba"].tid, by_name["ab"].tid)
    assert (by_name["MainThread"].wait.kind, by_name["MainThread"].wait.tid) == ("join", by_name["ab"].tid)


def test_who_holds_the_gil(shared_kernel):
    _, report = fail_in_zoo(shared_kernel, "s18_index_progress")
    main, other = sorted(report["threads"], key=lambda thread: thread["tid"] != thread["pid"])
    assert (main["holds_gil"], main["wait"]["kind"], main["wait"]["tid"]) == (True, "join", other["tid"])
    assert (other["wait"]["kind"], other["wait"]["tid"]) == ("gil", main["tid"])


def test_a_stalled_cell_gets_a_note_and_goes_on(kernel):
    os.mkfifo(kernel.folder / "gate")
    kernel.ok("%config TriageMagics.stall_note = 0.5")

    def release(message):
        if "No progress" in str(message["content"].get("data", {}).get("text/plain")) and not released:
            released.append(message["content"]["data"]["text/plain"])
            (kernel.folder / "gate").write_text("on")

    released = []
    assert kernel.ok("%%isolate\nopen('gate').read()", on_message=release).value == "'on'"
    assert "open('gate').read()" in released[0]


def test_stop_shows_the_workers_too(shared_kernel):
    kernel = shared_kernel
    cell = dedented("""
        import multiprocessing, signal
        def wait():
            print('ready')
            signal.pause()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGURG])
        worker = multiprocessing.get_context('fork').Process(target=wait)
        worker.start()
        worker.join()
        """)
    kernel.run(f"%%isolate\n{cell}", on_message=when_printed("ready", lambda _: kernel.interrupt()))
    assert {thread["role"] for thread in kernel.report()["threads"]} == {"child", "worker"}


RANKS = """
import threading, torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    threading.Event().wait()
dist.all_reduce(torch.ones(1))
"""


def test_ranks_under_torchrun_are_joined(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    ours = [sys.executable, "-m", "ipytriage", "run", "--hang=5", "--json=report-{rank}.json", "train.py"]
    done = run_program(*launch, *ours, folder=tmp_path, GLOO_SOCKET_IFNAME="lo", timeout=200)
    files = sorted(tmp_path.glob("report-*.json"))
    assert len(files) == 3, done.stderr
    joined = json.loads(ipytriage("explain", "--json", *files).stdout)
    assert (joined["outcome"], joined["rank"], joined["diagnoses"][0]["family"]) == (
        "hung",
        1,
        "collective-hang",
    )
    assert joined["notices"][0]["text"].startswith("Rank 1 is the odd one out")


def test_a_rank_ended_before_it_was_read_is_not_the_odd_one():
    def stuck(source, kind):
        frame = Frame("python", "<module>", "train.py", 1, source, user=True)
        return Report("hung", threads=(Thread(frames=(frame,), wait=Wait(kind)),))

    waiting, away = stuck("dist.barrier()", "collective"), stuck("lock.acquire()", "lock")
    unread = Report("killed", signal="SIGTERM")
    assert join_ranks([unread, away, waiting]).notices[0].text.startswith("Rank 1 is the odd one out")
    assert join_ranks([unread, waiting, waiting]).notices[0].text.startswith("Rank 0 is the odd one out")


ENDED_IN_SHUTDOWN = """
import atexit, os, signal, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
atexit.register(os.kill, os.getpid(), signal.SIGTERM)
dist.barrier()
if rank == 1:
    raise ValueError("bad batch")
dist.all_reduce(torch.ones(1))
"""


def test_ranks_ended_while_shutting_down_keep_their_exceptions(tmp_path):
    (tmp_path / "train.py").write_text(ENDED_IN_SHUTDOWN)

    def run(rank):
        command = [sys.executable, "-m", "ipytriage", "run", "--json", f"report-{rank}.json", "train.py"]
        return run_program(*command, folder=tmp_path, GLOO_SOCKET_IFNAME="lo", RANK=str(rank), timeout=200)

    with ThreadPoolExecutor() as pool:
        assert [done.returncode for done in pool.map(run, range(2))] == [-signal.SIGTERM] * 2
    joined = json.loads(ipytriage("explain", "--json", *sorted(tmp_path.glob("report-*.json"))).stdout)
    assert (joined["rank"], joined["exception"]["message"]) == (1, "bad batch")
    assert "Rank 0 waited in a collective at `dist.all_reduce" in joined["notices"][0]["text"]
