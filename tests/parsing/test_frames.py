"""The frames of forms that only some tools print."""

import pytest

from ipytriage import explain

from ..support.text import dedented
from .pastes import SAMPLES, places

pytestmark = pytest.mark.quick


def test_windbg():
    report = explain(
        dedented("""
            Child-SP          RetAddr           Call Site
            000000a1`0010e100 00007ffa`10002000 ucrtbase!abort+0x4e
            000000a1`0010e130 00007ffa`10003000 ucrtbase!terminate+0x1f
            000000a1`0010e160 00007ffa`10004000 tiles!tiles::Cache::load+0x119
            000000a1`0010e190 00007ffa`10005000 tiles+0x1599

            """)
    )
    assert places(report.culprit) == ["abort", "terminate", "tiles::Cache::load", None]
    assert (report.culprit.frames[3].library, report.culprit.frames[3].offset) == ("tiles", 0x1599)
    assert (report.signal, report.diagnoses[0].family) == ("SIGABRT", "cpp-exception")


def test_visual_studio_with_inlined_frames():
    report = explain("tiles.pyd!draw(int n) Line 14\n[Inline Frame] tiles.pyd!paint() Line 30\n")
    assert places(report.culprit) == ["draw", "paint"]


THREADS = dedented("""
    (gdb) info threads
    * 1    Thread 0x7f10aa5fe740 (LWP 50) "python" 0x00007f10aa101000 in sem_wait () from /lib/libc.so.6
      2    LWP 51 "loader" 0x00007f10aa102000 in epoll_wait () from /lib/libc.so.6

    """)


def test_gdb_list_of_threads():
    report = explain(THREADS)
    assert [(t.tid, t.name, places(t)) for t in report.threads] == [
        (50, "python", ["sem_wait"]),
        (51, "loader", ["epoll_wait"]),
    ]
    assert report.outcome == "hung"


def test_a_backtrace_replaces_the_list_of_threads():
    report = explain(
        dedented(f"""
            {THREADS}(gdb) bt
            #0  0x00007f10aa101000 in sem_wait ()
            #1  0x00007f10aa103000 in take ()

            """)
    )
    assert list(map(places, report.threads)) == [["sem_wait", "take"]]


def test_padded_ucx_frames_and_the_nearest_exported_name():
    frames = ("ucs_debug_print_backtrace", "queue_push", "PyInit__datetime")
    rows = (f"{n:2} 0x{4096 * (n + 1):016x} {name}()  ???:0".ljust(120) for n, name in enumerate(frames))
    report = explain("Caught signal 11 (Segmentation fault)\n" + "".join(rows))
    assert places(report.culprit) == list(frames)
    assert report.diagnoses[0].code == "segfault"
    assert "queue_push" in report.diagnoses[0].evidence[1]


def test_ray_prints_a_stack_twice():
    stack = ("PC: @ 0x7f10aa101000 (unknown) gather", "@ 0x7f10aa102000 64 step [repeated 3x across cluster]")
    logged = (f"[2025-04-12 10:02:11,100 E 50 50] logging.cc:440: {line}" for line in stack)
    report = explain("\n".join(["*** SIGSEGV received at time=1744452131 on cpu 3 ***", *stack, *logged]))
    assert list(map(places, report.threads)) == [["gather", "step"]]


@pytest.mark.parametrize(
    ("function", "name"), [("std::call<void (*)()>", "std::call<…>"), ("tile(int)", "tile")]
)
def test_evidence_names_a_function_without_its_arguments(function, name):
    report = explain(f"#0  0x00007f10aa101000 in {function} () from /env/libtiles.so")
    assert report.diagnoses[0].evidence == (f"The thread is in {name} (libtiles.so)",)


def test_pystack_keeps_both_languages_in_one_thread():
    (thread,) = explain(SAMPLES["pystack"]).threads
    assert places(thread) == ["sem_wait", "PyThread_acquire_lock_timed@497", "wait_for_rows@6", "<module>@9"]
