"""Workarounds are proven by re-running, and never by luck."""

import re

import pytest

from ipytriage.report import Report

from ..support.cases import ZOO, load_case
from ..support.processes import CRASH
from ..support.text import dedented
from ..test_zoo import fail_in_zoo

FIXABLE = [
    "s04_frame_reader",
    "s05_validation_loop",
    "s06_rnn_from_db",
    "s08_noise_replicas",
    "s10_parallel_apply",
]
FIXABLE += ["s17_pool_scoring", "s19_cache_features", "s22_image_batches"]


def workarounds(report):
    return [found for diagnosis in report["diagnoses"] for found in diagnosis["workarounds"]]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", FIXABLE)
def test_the_zoo_gets_proven_workarounds(kernel, name):
    fail_in_zoo(kernel, name)
    result = kernel.ok("%triage verify --yes", timeout=500)
    report = kernel.report()
    proven = [
        found
        for found in workarounds(report)
        if found["verified"] and found["verified"]["verdict"] == "proven"
    ]
    assert proven, result.added_text
    assert report["baseline"]["failed"] >= 5
    assert result.stdout == ""
    kernel.ok(proven[0]["cell"])


def test_another_error_is_no_pass(kernel):
    pool = dedented(f"""
        from concurrent.futures import ProcessPoolExecutor
        def work(home):
            assert os.getpid() != home
            {CRASH}
        """)
    kernel.run(f"%%isolate\nimport os\n{pool}\nProcessPoolExecutor(1).submit(work, os.getpid()).result()")
    kernel.ok("%triage verify --yes")
    (threads,) = [found for found in workarounds(kernel.report()) if found["id"] == "threads-for-processes"]
    assert (threads["verified"]["verdict"], "AssertionError" in threads["verified"]["detail"]) == (
        "failed",
        True,
    )


def test_an_intermittent_crash_proves_nothing_by_luck(kernel):
    # It fails on its first run and on each eighth after that, whatever a workaround changes.
    count = "open('runs', 'a').write('.')\nimport os"
    kernel.run(f"%%isolate\n{count}\nif os.path.getsize('runs') % 8 == 1:\n    {CRASH}")
    kernel.ok("%triage verify --yes")
    report = kernel.report()
    assert report["baseline"]["failed"] < report["baseline"]["runs"]
    (verified,) = [found["verified"] for found in workarounds(report)]
    assert verified["verdict"] != "proven"


@pytest.mark.parametrize(
    ("period", "failed", "runs", "advice"),
    [
        (1, 5, 5, "`%triage minimize` finds the statements"),
        (2, 10, 20, "A fix of your own needs 16 clean runs in a row"),
        (20, 1, 30, "clean runs of a fix of your own would prove little"),
    ],
)
def test_with_no_workaround_it_still_counts_the_failures(kernel, period, failed, runs, advice):
    # The bad transcript comes on the first run and once in each period after that. The zoo's own cell draws
    # it at random, and so would now and then fail five times in a row, as a steady crash does.
    kernel.ok(load_case("zoo", "s21_speech_loss").source("setup"))
    cell = dedented(f"""
        import os
        open('runs', 'a').write('.')
        target = encode(transcripts[0 if (os.path.getsize('runs') - 1) % {period} else 4])
        F.ctc_loss(torch.zeros(40, 1, 28), target[None], [40], [len(target)])
        """)
    assert kernel.run(f"%%isolate\n{cell}").error == "CellCrashed"
    shown = " ".join(kernel.ok("%triage verify --yes").added_text.split())
    assert kernel.report()["baseline"] == {"runs": runs, "failed": failed}
    assert "there was none to try" in shown and advice in shown


def test_it_asks_first_and_tells_of_changes(shared_kernel):
    shared_kernel.ok("data = [1]")
    shared_kernel.run(
        f"""
        %%isolate
        open('ran.txt', 'a').write(str(len(data)))
        {CRASH}
        """
    )
    shared_kernel.ok("data.append(2)")
    for command in ("verify", "minimize"):
        (question,) = shared_kernel.ok(f"%triage {command}", answers=[""]).contents("input_request")
        assert "`data` changed" in question["prompt"]
    assert (shared_kernel.folder / "ran.txt").read_text() == "1"


def smaller_batch(kernel):
    return next(found["verified"] for found in workarounds(kernel.report()) if found["id"] == "smaller-batch")


def test_a_crash_that_stops_by_itself_proves_nothing(shared_kernel):
    count = dedented("""
        import os
        open('first-runs', 'a').write('.')
        batch_size = 8
        """)
    error = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')"
    shared_kernel.run(f"%%isolate\n{count}\nif os.path.getsize('first-runs') <= 6:\n    {error}")
    shared_kernel.ok("%triage verify --yes")
    verdicts = [
        found["verified"]["verdict"] for found in workarounds(shared_kernel.report()) if found["cell"]
    ]
    assert verdicts and "proven" not in verdicts


def test_a_proof_outlasts_a_changed_notebook_and_a_stop(shared_kernel):
    shared_kernel.ok("limit = 4")
    error = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')"
    shared_kernel.run(
        dedented(f"""
            %%isolate
            batch_size = 8
            if batch_size > limit:
                {error}
            """)
    )
    shown = shared_kernel.ok("%triage verify --yes").added_text
    proof = smaller_batch(shared_kernel)
    assert (proof["verdict"], proof["runs"], proof["baseline"]) == ("proven", 5, {"runs": 5, "failed": 5})
    assert len(set(re.findall(r"^\d+ of (\d+)", shown, re.MULTILINE))) == 1

    def stop_in_the_second_run(message):
        if str(message["content"].get("data", {}).get("text/plain")).startswith("1 of"):
            shared_kernel.interrupt()

    stopped = shared_kernel.run("%triage verify --yes", on_message=stop_in_the_second_run)
    assert "Verify did not finish" in stopped.added_text
    assert smaller_batch(shared_kernel) == proof

    shared_kernel.ok("del limit")
    shown = " ".join(shared_kernel.ok("%triage verify --yes").added_text.split())
    assert "could not tell: the unchanged cell now ends in another way (it raised NameError" in shown
    assert smaller_batch(shared_kernel) == proof
    assert "Unchanged, the cell failed 5 of 5 runs; with this, 0 of 5" in shown


def test_guard_stops_at_the_line_that_corrupts(kernel):
    cell = dedented("""
        import ctypes
        block = ctypes.create_string_buffer(40)
        ctypes.memset(block, 1, 44)
        del block
        print('went on')
        """)
    assert kernel.run(f"%%isolate --discard\n{cell}").stdout == "went on\n"
    assert "line 5 of this cell" in kernel.run(f"%%isolate --guard\n{cell}").traceback
    assert kernel.report()["diagnoses"][0]["family"] == "heap-corruption"


# It dies on its third turn in any one process, as a leaked reference would make it.
LEAK = """
import ctypes, os
def turn(counts={}):
    counts[os.getpid()] = counts.get(os.getpid(), 0) + 1
    if counts[os.getpid()] == 3:
        ctypes.pythonapi.Py_FatalError(b'none_dealloc: deallocating None')
done = []
"""


@pytest.mark.parametrize(("turns", "verdict"), [(5, "proven"), (500, "failed")])
def test_a_retry_is_verified_with_its_checkpoints(shared_kernel, backend, turns, verdict):
    shared_kernel.ok(LEAK)
    shared_kernel.run(
        f"""
        %%isolate --backend {backend}
        for n in range({turns}):
            turn(); done.append(n); print(n)
        """
    )
    assert shared_kernel.ok("%triage verify --yes").stdout == ""
    (retry,) = [
        found for found in workarounds(shared_kernel.report()) if found["id"] == "checkpoint-and-retry"
    ]
    assert retry["verified"]["verdict"] == verdict
    assert verdict == "proven" or "(SIGABRT) in the last of" in retry["verified"]["detail"]
    assert shared_kernel.evaluate("done, 'n' in globals()") == ([], False)


def test_drawing_other_random_numbers_proves_nothing(shared_kernel):
    shared_kernel.ok("import random; random.seed(16)")
    cell = dedented("""
        batch_size = 8
        rows = [random.random() for _ in range(batch_size)]
        if random.random() < 0.4: raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')
        """)
    assert shared_kernel.run(f"%%isolate --discard\n{cell}").error == "RuntimeError"
    before = shared_kernel.evaluate("random.getstate()")
    shared_kernel.ok("%triage verify --yes")
    report = shared_kernel.report()
    (smaller,) = [found for found in workarounds(report) if found["id"] == "smaller-batch"]
    assert smaller["verified"]["passed"] > 0 and smaller["verified"]["verdict"] == "failed"
    assert report["baseline"]["failed"] < report["baseline"]["runs"]
    assert shared_kernel.evaluate("random.getstate()") == before


def test_a_workaround_that_never_ends_leaves_time_for_the_next(shared_kernel):
    cell = dedented("""
        import os
        batch_size = 8
        while batch_size == 4: pass
        if 'PYTORCH_CUDA_ALLOC_CONF' not in os.environ:
            raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')
        """)
    shared_kernel.run(f"%%isolate\n{cell}")
    shared_kernel.ok("%triage verify --yes --budget 30")
    tried = {found["id"]: found["verified"] for found in workarounds(shared_kernel.report())}
    assert tried["smaller-batch"]["runs"] == 0 and "--budget" in tried["smaller-batch"]["detail"]
    assert tried["expandable-segments"]["passed"] > 0


@pytest.mark.parametrize("name", ["s06_rnn_from_db", "s09_next_word"])
def test_where_guard_gains_nothing(kernel, name):
    """The manual says so of these two."""
    _, report = fail_in_zoo(kernel, name, "--guard")
    line = next(frame["source"] for frame in report["threads"][0]["frames"] if frame["user"])
    assert (report["signal"], line) == ("SIGABRT", ZOO[name]["source_line"])


def test_the_cell_of_a_saved_report_is_never_run(shared_kernel):
    saved = Report("crashed", cell="open('theirs.txt', 'w')", signal="SIGSEGV").to_json()
    shared_kernel.ok(f"%%triage\n{saved}")
    assert shared_kernel.run("%triage verify --yes").error == "UsageError"
    assert not (shared_kernel.folder / "theirs.txt").exists()
