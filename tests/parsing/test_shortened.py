"""Frames that people have shortened, under headings of their own."""

import pytest

from ipytriage import explain
from ipytriage.parsing import read

from ..support.text import dedented
from .pastes import SAMPLES, places

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "form",
    [
        "{file}, line {line} in {name}",
        "{file} line {line}, in {name}",
        'File "{file}", line {line} in {name}',
        "File {file}, line {line}, in {name}",
        "{file}:{line} in {name}",
        "{file}:{line} {name}",
        "{file}:{line} ({name})",
        "{file}:{line}:{name}",
        "{name} ({file}:{line})",
        "-> {name} ({file}:{line})",
        "  at {name}() [{file}:{line}]   <-- here",
        "- `{name}` at `{file}:{line}`",
        "{name} @ {file}:{line}",
    ],
)
def test_python_frames_in_either_order(form):
    rows = [
        (".../torch/nn/modules/linear.py", 125, "forward"),
        ("lab/heads.py", 40, "score"),
        ("run.py", 9, "main"),
    ]
    texts = [form.format(file=file, line=line, name=name) for file, line, name in rows]
    # The word "File" is Python's own, and then its comma or the lack of one tells the order.
    printed = texts[::-1] if ", in" in form else texts
    for ordered in [printed] if form.startswith("File") else [texts, texts[::-1]]:
        (thread,) = read("\n".join([ordered[0], "... 12 frames ...", *ordered[1:]])).threads
        assert places(thread) == ["forward@125", "score@40", "main@9"]
        assert [frame.user for frame in thread.frames] == [False, True, True]


@pytest.mark.parametrize(
    "form",
    [
        "#{n}  {name}     in {library}",
        "#{n} {name} ({library})",
        "#{n} {name} (...) from {library}",
        "#{n} 0x00007f10aa101000 in {name} from {library}",
        "#{n} 0x7f... in {name} () [{library}]",
        "#{n} {library} {name}+0x1f",
        "[{n}] {name} in {library}",
        "frame #{n}: {library}`{name} + 52",
        "frame #{n}: {name} ({library})",
        "{n}  {library}  {name} + 52",
        "{library}!{name}",
        "{library}`{name}",
        "{name} ({library})",
    ],
)
def test_native_frames(form):
    rows = [("gemm_kernel", "libopenblas.so.0"), ("at::native::mm", "libtorch_cpu.so"), ("call", "_C.so")]
    texts = (form.format(n=n, name=name, library=library) for n, (name, library) in enumerate(rows))
    report = read(
        'Thread 1 "python3" received signal SIGILL, Illegal instruction.\n' * ("frame" not in form)
        + "\n".join(texts)
    )
    assert [[(f.function, f.library) for f in thread.frames] for thread in report.threads] == [rows]
    assert report.culprit


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            dedented("""
                #0 raise
                #1 abort
                #2-#6 ...
                #7 free_block
                #8 main
                """),
            "raise abort free_block main",
        ),
        (
            dedented("""
                (gdb) bt
                #3 gather_rows
                #4 step
                """),
            "gather_rows step",
        ),
        (
            dedented("""
                #0 0x00007f10aa101000 in a () from /lib/c.so
                #1 b
                #2 0x00007f10aa102000 in c ()
                """),
            "a b c",
        ),
        (
            dedented("""
                #2 outer in liba.so
                #1 middle in liba.so
                #0 inner in liba.so
                """),
            "inner middle outer",
        ),
        (
            dedented("""
                Native stack:
                at::native::mm
                at::matmul
                """),
            "at::native::mm at::matmul",
        ),
        (
            dedented("""
                Fatal Python error: Aborted
                ...
                a.py:1 in inner
                torch/b.py:2 in outer
                """),
            "inner@1 outer@2",
        ),
        (
            dedented("""
                Stack (outermost first):
                outer (a.py:1)
                inner (b.py:2)
                """),
            "inner@2 outer@1",
        ),
        (
            dedented("""
                File "a.py", line 1 in a
                ...
                b.py:2 b
                File "c.py", line 3 in c
                """),
            "a@1 b@2 c@3",
        ),
        ("outer (a.py:1)\n-> inner (b.py:2)", "inner@2 outer@1"),
        ("inner (a.py:1)\n<- outer (b.py:2)", "inner@1 outer@2"),
        ("lab.py:1 step\npandas/core/x.py:2 take", "take@2 step@1"),
        ("forward (net.py:1)\n_call_impl (torch/nn/modules/module.py:2)", "forward@1 _call_impl@2"),
        (
            dedented("""
                Thread 7 (idle): "MainThread"
                 a (a.py:1)
                 [3 frames omitted]
                 b (b.py:2)
                """),
            "a@1 b@2",
        ),
        (
            dedented("""
                Current thread 0x00007f10 (most recent call first):
                 a.py:1 a
                 b.py:2 b
                """),
            "a@1 b@2",
        ),
        (
            dedented("""
                Traceback (most recent call last):
                 a.py:1 a
                  b(x)
                 b.py:2 b
                KeyError: 1
                """),
            "b@2 a@1",
        ),
    ],
)
def test_order_and_company(text, expected):
    assert list(map(places, read(text).threads)) == [expected.split()]


@pytest.mark.parametrize(
    "text",
    [
        "#123 fixed it",
        "#123 load_model\n#456 save_model",
        dedented("""
            Related to this stack trace:
            #4123 DataLoader
            #4127 use_cache
            """),
        dedented("""
            #1 Install
            #2 Run
            #3 Crash
            """),
        "#0 setup\n#1 train",
        dedented("""
            1. Open train.py
            2. Run main.py
            3. See libfoo.so
            """),
        "The bug is in model.py:12 in the loop.\nSee train.py:40",
        "Fixed (model.py:12)",
        dedented("""
            Changed files:
            - model.py
            - train.py
            """),
        "model.py:12: error\ntrain.py:3:1: E501",
        "python train.py\npython eval.py",
        dedented("""
            import os
            x = f (a.py)
            std::abort();
            print(self.c)
            lib = CDLL(libm.so)
            """),
        "libm.so.6 => /lib/libm.so.6 (0x00007f10aa101000)\nlibc.so.6",
        "Help!Anyone\nCrash in libfoo.so",
        dedented("""
            Rank 0:
            loss went up
            Rank 1:
            loss went down
            """),
        "0: done\n1: done",
    ],
)
def test_what_is_no_frame(text):
    assert read(text).threads == ()


HEADINGS = {
    "-- pid 512{0} (rank {0}) --": (1, 5121),
    "Rank {0}:": (1, None),
    "=== rank {0} ===": (1, None),
    "**rank {0}**": (1, None),
    "[rank {0}]": (1, None),
    "rank{0}:": (1, None),
    "py-spy dump of rank {0} (stuck here):": (1, None),
    "## Rank {0}\nPID: 512{0}": (1, 5121),
    "### Worker {0}": (None, None),
}
STACKS = [
    "barrier (torch/distributed/distributed_c10d.py:4551)\nsave (run.py:131)",
    "#0 sem_wait\n#1 take_gil",
    *(SAMPLES[name] for name in ("faulthandler", "gdb", "lldb", "traceback")),
]


@pytest.mark.parametrize("heading", HEADINGS)
def test_headings_part_the_processes(heading):
    for stack in STACKS:
        alone = sorted(map(places, read(stack).threads), key=str)
        threads = read("\n".join(f"{heading.format(n)}\n```\n{stack}\n```" for n in (0, 1))).threads
        assert sorted(map(places, threads), key=str) == sorted(alone * 2, key=str), stack
        assert (threads[-1].rank, threads[-1].pid) == HEADINGS[heading]


def test_a_heading_ends_at_the_next_one():
    report = read(
        dedented("""
            Rank 0: wait (a.py:1)
            ### Worker 2
            get (b.py:2)
            And this is the launcher:
            poll (c.py:3)
            """)
    )
    assert [(t.rank, t.name, places(t)) for t in sorted(report.threads, key=lambda t: t.frames[0].line)] == [
        (0, None, ["wait@1"]),
        (None, "Worker 2", ["get@2"]),
        (None, None, ["poll@3"]),
    ]


@pytest.mark.parametrize("source", ["if rank==0:", "gpu=0,", "with on(rank=0):"])
def test_source_code_is_no_heading(source):
    frames = dedented(f"""
        File "a.py", line 1, in a
          {source}
        File "b.py", line 2, in b
          f()
        """)
    assert list(map(places, read(f"{frames}\nKeyError: 1").threads)) == [["b@2", "a@1"]]


def test_frames_of_one_length_are_not_taken_for_wrapped_prose():
    text = dedented("""
        The job stops in the second epoch, and I saw this
        all_gather (torch/distributed/c10d_logger.py:3728)
        gather_metrics (project/evaluation/metrics.py:88)
        validate_epoch (project/evaluation/loops.py:1311)
        which stays the same however long I wait for it.
        """)
    assert places(read(text).culprit) == ["all_gather@3728", "gather_metrics@88", "validate_epoch@1311"]


def test_ranks_in_different_collectives():
    report = explain(
        dedented("""
            -- pid 5120 (rank 0) --
                all_gather (torch/distributed/distributed_c10d.py:3728)
                test (run.py:88)

            -- pid 5121 (rank 1) --
                barrier (torch/distributed/distributed_c10d.py:4551)
                save (run.py:131)
            """)
    )
    assert report.diagnoses[0].family == "collective-hang"


@pytest.mark.parametrize(
    ("text", "signal", "address"),
    [
        ("Process stopped with EXC_BAD_ACCESS (code=1, address=0x10)", "SIGSEGV", 16),
        ("Thread 1: EXC_BAD_ACCESS (code=1, address=0x18)", "SIGSEGV", 24),
        ("It says `EXC_BAD_ACCESS (SIGBUS)` at 0x20", "SIGBUS", 32),
        ("got EXC_BAD_INSTRUCTION (code=1, subcode=0x4a03000)", "SIGILL", None),
        ("It dies of EXC_ARITHMETIC.", "SIGFPE", None),
        ("There is no EXC_BAD_ACCESS now.", None, None),
    ],
)
def test_mach_exceptions(text, signal, address):
    report = read(text)
    assert (report.signal, report.fault and report.fault.address) == (signal, address)


@pytest.mark.parametrize("words", ["Exception thrown", "Unhandled exception"])
def test_visual_studio_names_the_library(words):
    text = f"{words} at 0x00007FFA11C52F58 (msvcp140.dll) in python.exe: 0xC0000005: Access violation reading location 0x00000008."
    report = read(text)
    assert ([frame.library for frame in report.culprit.frames], report.fault.address) == (["msvcp140.dll"], 8)
    assert places(read(f"{text}\nmsvcp140.dll!mtx_do_lock()\ntiles.pyd!draw()").culprit) == [
        "mtx_do_lock",
        "draw",
    ]
