"""Confidence is about the cause. Where that is unknown, a diagnosis says so, and quotes the last output."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipytriage import explain
from ipytriage.common.guesses import without_guesses

from ..support.text import dedented
from .advice import advice, full_text

pytestmark = pytest.mark.quick

CRASH = dedented("""
    Fatal Python error: Segmentation fault

    Current thread 0x00007f55 (most recent call first):

    """)


def crash_in(*files):
    return CRASH + "".join(f'  File "{file}", line 5 in work\n' for file in files)


@pytest.mark.parametrize(
    "text",
    [
        "Segmentation fault (core dumped)",
        "Aborted (core dumped)",
        "Bus error",
        "Process finished with exit code -1073741819 (0xC0000005)",
        "RuntimeError: DataLoader worker (pid(s) 3) exited unexpectedly",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    ],
)
def test_a_symptom_alone_is_no_diagnosis(text):
    (only,) = explain(text).diagnoses
    assert only.confidence == "possible" and only.title.startswith("The cause is unknown")
    assert only.next_step or only.workarounds


@pytest.mark.parametrize(
    ("text", "owner", "package"),
    [
        (
            f"tilegrid==0.4.1\n{crash_in('/e/site-packages/tilegrid/io.py', 'a.py')}",
            "tilegrid 0.4.1",
            "tilegrid",
        ),
        (
            crash_in("C:\\e\\Lib\\site-packages\\sklearn\\tree.py"),
            "scikit-learn (version not shown)",
            "scikit-learn",
        ),
        (
            f"opencv-python-headless 4.9.0\n{crash_in('/e/site-packages/cv2/data.py')}",
            "opencv-python-headless 4.9.0",
            "opencv-python-headless",
        ),
        (crash_in("/e/lib/python3.11/copy.py", "/e/site-packages/tilegrid/io.py"), "tilegrid", "tilegrid"),
        (
            dedented("""
                torch 2.3.1
                Program received signal SIGSEGV, Segmentation fault.
                #0  0x00007f00 in memcpy () from /lib64/libc.so.6
                #1  0x00007f01 in at::work() () from libtorch_cpu.so
                """),
            "torch 2.3.1",
            "torch",
        ),
    ],
)
def test_the_package_that_owns_the_frame_is_named(text, owner, package):
    (only,) = explain(text).diagnoses
    assert f"belongs to {owner}" in only.evidence[-1]
    assert f"Search the tracker of {package} for `segmentation fault " in only.next_step
    assert f"pip install --upgrade {package}" in [workaround.shell for workaround in only.workarounds]


@pytest.mark.parametrize(
    "files",
    [
        ["mine.py", "/e/site-packages/lightning/loop.py"],
        ["/e/lib/python3.11/ctypes/__init__.py", "/e/site-packages/IPython/core/shell.py"],
        ["/e/site-packages/$(reboot)/a.py"],
    ],
)
def test_a_package_that_only_called_the_code_is_not_blamed(files):
    assert "pip install" not in advice(explain(crash_in(*files)).diagnoses[0])


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        ("tiles: the palette has no entry 9\nAborted (core dumped)", "the palette has no entry 9"),
        (
            dedented("""
                no such codec
                Fatal Python error: Aborted

                Extension modules: numpy
                Aborted
                """),
            "no such codec",
        ),
        (f"python: a.cc:5: void f({'std::string, ' * 40}): Assertion `rows > 0' failed.", "`rows > 0`"),
        ("Assertion failed: (rows > 0), function f, file a.c, line 5.", "`(rows > 0)`"),
        ("F0301 08:00:00.100000 41 pool.cc:56] The pool has no arena", "The pool has no arena"),
        ("thread 'main' panicked at 'no rows', src/a.rs:5:9", "`no rows`"),
        (
            dedented("""
                thread '<unnamed>' (41) panicked at src/a.rs:5:9:
                no rows
                note: run with
                """),
            "`no rows`",
        ),
        ("pyo3_runtime.PanicException: no rows", "no rows"),
        ("terminate called after throwing an instance of 'Oops'\n  what():  no rows", "no rows"),
    ],
)
def test_the_last_words_are_quoted(text, quoted):
    (only,) = explain(text).diagnoses
    assert quoted in "\n".join(only.evidence)
    assert only.confidence != "certain"


def test_a_command_or_a_persons_words_are_not_the_last_words():
    for before in ("$ python train.py", "I get this every time:"):
        assert before not in full_text(explain(f"{before}\nAborted (core dumped)").diagnoses[0])


@pytest.mark.parametrize(
    ("text", "signal", "family"),
    [
        (
            dedented("""
                The worker died unexpectedly. Possible causes:
                1. It was killed by signal 9.
                2. SIGSEGV
                """),
            None,
            "worker-died",
        ),
        (
            "A worker process managed by the executor was unexpectedly terminated. This could be caused by a "
            "segmentation fault or by an excessive memory usage.",
            None,
            "worker-died",
        ),
        (
            "A worker process managed by the executor was unexpectedly terminated. This could be caused by a "
            "segmentation fault. The exit codes of the workers are {SIGKILL(-9)}",
            "SIGKILL",
            "host-oom",
        ),
        ("The worker died unexpectedly. It's either stopped or is killed.", None, "worker-died"),
        ("The worker died unexpectedly. This might be due to Too many open files.", None, "worker-died"),
    ],
)
def test_a_list_of_possible_causes_is_no_evidence(text, signal, family):
    report = explain(text)
    assert (report.signal, [found.family for found in report.diagnoses]) == (signal, [family])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.lists(st.sampled_from(["possible causes", ".", " ", "(1) ", "- ", ":", "x"])).map("".join))
)
def test_taking_out_guesses_only_blanks_text(lines):
    for line, stated in zip(lines, without_guesses(lines), strict=True):
        assert all(new in (old, " ") for old, new in zip(line, stated, strict=True))
        assert not re.search(r"\bpossible causes\b", line) or stated != line


def test_a_certain_cause_leaves_no_advice_for_others():
    report = explain(
        dedented("""
            Out of memory: Killed process 7 (python)
            RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly
            ERROR: Unexpected bus error encountered in worker.
            NCCL error: unhandled system error, in docker
            """)
    )
    assert [found.code for found in report.diagnoses] == ["out-of-memory-kill"]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("KeyError: 'labels'", [("cudnn-shadowed", "possible")]),
        ("OSError: [Errno 24] Too many open files", [("descriptors-used-up", "certain")]),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", [("cudnn-shadowed", "certain")]),
    ],
)
def test_an_earlier_error_is_the_cause_only_if_the_exception_can_follow_from_it(ending, expected):
    report = explain(f"plugin: cuDNN version mismatch\nTraceback (most recent call last):\n{ending}")
    assert [(found.code, found.confidence) for found in report.diagnoses] == expected


@pytest.mark.parametrize(
    "error",
    [
        'RuntimeError: rows > 0 INTERNAL ASSERT FAILED at "Grid.cpp":84, please report a bug to PyTorch.',
        "SystemError: <built-in function fill> returned NULL without setting an exception",
        "SystemError: error return without exception set",
        "RuntimeError: HIP Function Failed (launch.hpp,51) the module could not be loaded",
        "cupy_backends.cuda.api.runtime.CUDARuntimeError: cudaErrorInvalidValue: invalid argument",
    ],
)
def test_a_native_error_that_nothing_explains_still_gets_a_lead(error):
    frame = '  File "/e/site-packages/tilegrid/io.py", line 5, in work\n    fill()'
    (only,) = explain(f"Traceback (most recent call last):\n{frame}\n{error}").diagnoses
    assert only.title.startswith("The cause is unknown") and only.confidence == "possible"
    assert "Search the tracker of tilegrid for" in only.next_step


@pytest.mark.parametrize(
    ("text", "code", "advised"),
    [
        ("agent.server.api:Received 1 death signal, shutting down workers", "terminal-closed", "tmux"),
        (
            dedented("""
                On a Jetson:
                >>> import numpy
                Illegal instruction (core dumped)
                """),
            "blas-wrong-cpu",
            "=ARMV8",
        ),
        (
            "python: Dense.h:427: f(): Assertion `index >= 0 && index < size()' failed.",
            "failed-check",
            "input",
        ),
        (
            dedented("""
                The pool hangs forever.
                RuntimeWarning: os.fork() was called, and JAX is multithreaded.
                """),
            "pool-after-fork",
            "spawn",
        ),
        ("It fails when I import tilegrid:\nSegmentation fault (core dumped)", "crash-at-import", "order"),
        (
            dedented("""
                Segmentation fault
                    @ 0x7ffe98de4132 log2f
                    @ 0x7ffe9b6f33fe KiUserExceptionDispatcher
                    @ 0x7ffce97cdec5 fill_tiles
                """),
            "segfault",
            "`segmentation fault fill_tiles`",
        ),
        (
            "On macOS, gunicorn:\n[55] [WARNING] Worker (pid:57) was sent SIGSEGV!",
            "apple-frameworks-after-fork",
            "spawn",
        ),
        (
            "MemoryError: bad allocation: cudaErrorMemoryAllocation: out of memory",
            "gpu-driver-out-of-memory",
            "GPU",
        ),
        (
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 218.96 GiB",
            "gpu-huge-request",
            "shapes",
        ),
        ("Assertion `srcIndex < srcSelectDimSize` failed.", "embedding-index", "ids.min()"),
        (
            dedented("""
                File "/e/site-packages/triton/backends/nvidia/compiler.py", line 286, in make_llir
                IndexError: map::at
                """),
            "kernel-not-compiled",
            "tracker of triton",
        ),
        (
            f'{CRASH}  File "<frozen importlib._bootstrap>", line 488 in _call_with_frames_removed',
            "crash-at-import",
            "order",
        ),
        (
            dedented("""
                Segmentation fault: 11
                frame #0: 0x000000010fd9f524 libtorch_cpu.dylib`at::mps::Pool::Pool() + 436
                frame #1: 0x000000010fda011d libtorch_cpu.dylib`_GLOBAL__sub_I_Pool.mm + 125
                """),
            "crash-at-import",
            "order",
        ),
        ("Instrucción ilegal (core dumped)", "unexplained-death", "%%isolate"),
    ],
)
def test_the_setting_tells_look_alikes_apart(text, code, advised):
    first = explain(text).diagnoses[0]
    assert first.code == code and advised in advice(first) and "dmesg" not in advice(first)


def test_a_possible_cause_leads_and_the_unknown_one_keeps_its_leads():
    error = "RuntimeError: HIP error: the operation cannot be performed in the present state"
    tentative, unknown = explain(error).diagnoses
    assert (tentative.code, tentative.confidence) == ("rocm-kernel-refused", "possible")
    assert unknown.title.startswith("The cause is unknown") and "tracker" in unknown.next_step
