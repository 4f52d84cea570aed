"""A live stack and the same stack pasted are judged alike: waits, recursion, the user's code and names."""

import random
import sys
import traceback
from dataclasses import replace

import pytest

from ipytriage.common.faulthandler_dump import parse_dump
from ipytriage.common.recursion import abridge, fold, fold_recursion, frames_left_out
from ipytriage.common.symbols import function_name, short_name
from ipytriage.common.user_code import is_user_file
from ipytriage.common.waits import wait_from_frames
from ipytriage.diagnosis.stacks import Stack
from ipytriage.parsing import read
from ipytriage.report import Frame, Thread, Wait

from ..support.processes import run_program
from ..support.text import dedented

pytestmark = pytest.mark.quick

THREADS = dedented("""
    import concurrent.futures, faulthandler, os, queue, socket, subprocess, sys, threading, time

    cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    ours, theirs = socket.socketpair()

    def größe(depth):
        return größe(depth - 1) if depth else threading.Event().wait()

    waits = [
        (queue.Queue().get, "wait"),
        (lambda: größe(20), "wait"),
        (threading.Barrier(2).wait, "wait"),
        (concurrent.futures.Future().result, "wait"),
        (cat.wait, "_try_wait"),
        (ours.makefile("rb").read, "readinto"),
    ]
    for target, innermost in waits:
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        while sys._current_frames()[thread.ident].f_code.co_name != innermost:
            time.sleep(0.001)
    faulthandler.dump_traceback(sys.stdout)
    os._exit(0)
    """)


def test_a_real_dump_is_read_alike_live_and_pasted(tmp_path):
    (tmp_path / "übung.py").write_text(THREADS, encoding="utf-8")
    dump = run_program(sys.executable, tmp_path / "übung.py").stdout
    live = parse_dump(dump, 7, crashed=False)[1:]
    pasted = [thread for thread in read(dump).threads if not thread.culprit][::-1]
    assert [thread.frames for thread in live] == [thread.frames for thread in pasted]
    assert [wait_from_frames(thread) for thread in live] == [thread.wait for thread in pasted]
    assert [thread.wait.kind for thread in pasted] == [
        "queue",
        "event",
        "barrier",
        "future",
        "process",
        "pipe",
    ]
    mine = [(f.function, f.file, f.repeats) for f in pasted[1].frames if f.user]
    assert mine[0] == ("größe", str(tmp_path / "übung.py"), 20)


def test_a_windows_path_in_a_dump_keeps_its_backslashes():
    dump = 'Stack (most recent call first):\n  File "C:\\\\u5f20\\xception.py", line 3 in <cell line: 3>'
    (frame,) = read(dump).threads[0].frames
    assert (frame.file, frame.function) == ("C:\\张\\xception.py", "<cell line: 3>")


@pytest.mark.parametrize(
    ("functions", "call", "kind"),
    [
        ("futex_wait pthread_cond_timedwait take_gil PyEval_RestoreThread", "futex", "gil"),
        ("syscall gomp_team_barrier_wait_end GOMP_parallel", "futex", "openmp"),
        ("syscall gomp_barrier_wait_end gomp_thread_start", "futex", "idle"),
        ("futex_wait pthread_cond_wait c10d::Work::wait", "futex", "collective"),
        ("sched_yield cuStreamSynchronize cudaStreamSynchronize", None, "gpu"),
        ("__futex_abstimed_wait_common __pthread_clockjoin_ex", "join", "join"),
        ("__syscall_cancel_arch __syscall_cancel __GI___libc_read", "pipe", "pipe"),
        ("gemm._omp_fn.0 GOMP_parallel", None, None),
        ("memcpy read_rows tiles::wait", None, None),
    ],
)
def test_a_native_wait_is_the_same_traced_and_pasted(functions, call, kind):
    names = functions.split()
    frames = tuple(Frame("native", name) for name in names)
    traced = wait_from_frames(Thread(frames=frames, holds_gil=False, wait=call and Wait(call)))
    (pasted,) = read("\n".join(f"#{n} 0x7f10aa10100{n} in {name} ()" for n, name in enumerate(names))).threads
    assert traced == pasted.wait == (kind and Wait(kind))
    assert Stack(Thread(frames=frames)).wait == kind


def test_the_users_own_function_is_no_wait_by_its_name():
    assert (
        read('Thread 7 (active): "MainThread"\n  join (tables.py:3)\n  main (run.py:9)').threads[0].wait
        is None
    )


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/home/me/train.py", True),
        ("/home/me/Lib/train.py", True),
        ("/home/me/python/lib/train.py", True),
        ("/home/me/bin/train", True),
        ("/srv/torch/train.py", True),
        ("/tmp/ipykernel_7/123.py", True),
        ("<ipython-input-3-0a1b>", True),
        ("<project>/train.py", True),
        ("C:\\Users\\me\\train.py", True),
        ("<string>", False),
        ("<frozen runpy>", False),
        ("/env/lib/python3.12/site-packages/a.py", False),
        ("/usr/lib64/python3.9/json/decoder.py", False),
        ("/opt/conda/bin/torchrun", False),
        ("/tmp/torchinductor_me/ab/cab.py", False),
        ("C:\\Python312\\Lib\\threading.py", False),
        ("torch/nn/modules/linear.py", False),
        ("pandas/_libs/index.pyx", False),
    ],
)
def test_whose_file_it_is(file, is_users):
    pasted = read(f'Traceback (most recent call last):\n  File "{file}", line 3, in f\nKeyError: 1')
    assert is_user_file(file) == pasted.culprit.frames[0].user == is_users


def test_a_recursion_is_the_same_in_a_traceback_and_in_its_text():
    def descend(depth):
        return descend(depth - 1) if depth else {}[0]

    with pytest.raises(KeyError) as raised:
        descend(50)
    steps = traceback.extract_tb(raised.tb)[::-1]
    live = fold([Frame("python", step.name, step.filename, step.lineno) for step in steps])
    pasted = read("".join(traceback.format_exception(raised.value))).culprit.frames
    assert [(f.function, f.repeats) for f in pasted] == [(f.function, f.repeats) for f in live]
    assert live[0].repeats == 50


def unfolded(frames):
    whole = []
    for frame in frames:
        whole.append(replace(frame, repeats=0, period=1))
        whole += whole[-frame.period :] * frame.repeats
    return whole


def depth(frames):
    return sum(frames_left_out(frame) or 1 + frame.repeats * frame.period for frame in frames)


@pytest.mark.parametrize("seed", range(4))
def test_folding_loses_nothing_and_abridging_counts_what_it_drops(seed):
    rng = random.Random(seed)
    pool = [Frame("native", f"f{n}") for n in range(5)] + [Frame("python", "mine", "run.py", 1, user=True)]
    for _ in range(40):
        parts = [(rng.choices(pool, k=rng.choice([1, 2, 5, 64])), rng.choice([1, 3, 4, 9])) for _ in range(4)]
        frames = [frame for turn, turns in parts for frame in turn * turns]
        folded = fold_recursion(frames)
        assert unfolded(folded) == frames
        assert fold_recursion(folded) == folded
        turn, turns = parts[0]
        assert len(fold_recursion(turn * (turns + 3))) <= len(turn)
        short = abridge(abridge(folded, 20), 5)
        assert len(short) <= 13 and depth(short) == len(frames)
        assert any(frame.user for frame in short) == any(frame.user for frame in frames)


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (
            "void at::native::(anonymous namespace)::axpy<float, std::vector<long> >(long) [clone .cold]",
            "at::native::axpy<…>",
        ),
        ("std::__cxx11::basic_string<char>::append(char const*)", "std::basic_string<…>::append"),
        (
            "tiles::load(int)::{lambda(int)#1}::operator()(int) const",
            "tiles::load(…)::{lambda(int)#1}::operator()",
        ),
        ("c10::Scalar::operator bool() const", "c10::Scalar::operator bool"),
        ("c10::operator<<(std::ostream&, c10::Device)", "c10::operator<<"),
        ("operator new(unsigned long)", "operator new"),
        ("<m::Cache<T> as m::Load>::load::{{closure}}", "<m::Cache<T> as m::Load>::load::{{closure}}"),
        ("-[MTLBuffer setLabel:]", "-[MTLBuffer setLabel:]"),
    ],
)
def test_a_function_has_one_short_name(symbol, name):
    """A live frame holds the whole signature, and a pasted one holds what `function_name` kept."""
    assert short_name(Frame("native", symbol)) == short_name(Frame("native", function_name(symbol))) == name
