"""Workarounds are proven by re-running, and never by luck."""

import json
import re

import pytest

from ipytriage.report import Report

from ..support.cases import ZOO
from ..support.processes import CRASH
from ..test_zoo import fail_in_zoo

OUT_OF_MEMORY = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')"


def workarounds(report):
    return [found for diagnosis in report["diagnoses"] for found in diagnosis["workarounds"]]


def keep_only(kernel, name):
    """Take the other workarounds out of the last report, so that verify spends no runs on them."""
    report = kernel.report()
    for diagnosis in report["diagnoses"]:
        diagnosis["workarounds"] = [found for found in diagnosis["workarounds"] if found["id"] == name]
    assert workarounds(report)
    kernel.ok(f"__import__('ipytriage').explain({json.dumps(report)!r})")


def verify(kernel, options=""):
    result = kernel.ok(f"%triage verify --yes {options}", timeout=500)
    assert result.stdout == ""
    return " ".join(result.added_text.split())


def verified(kernel):
    return workarounds(kernel.report())[0]["verified"]


def first_workaround(report):
    return next(found for found in workarounds(report) if found["cell"] and found["effect"] != "reveals")


@pytest.mark.parametrize(
    "name", ["s05_validation_loop", "s06_rnn_from_db", "s10_parallel_apply", "s22_image_batches"]
)
def test_the_first_workaround_of_a_steady_failure_works(torch_kernel, name):
    """These cells fail every time, so one clean run shows what verify's ten runs would."""
    _, report = fail_in_zoo(torch_kernel, name)
    torch_kernel.ok(first_workaround(report)["cell"])


# These are a race, a hang and an exception. tests/browser verifies the death of a worker.
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["s08_noise_replicas", "s17_pool_scoring", "s19_cache_features"])
def test_the_first_workaround_of_a_zoo_case_is_proven(kernel, name):
    first = first_workaround(fail_in_zoo(kernel, name)[1])
    keep_only(kernel, first["id"])
    shown = verify(kernel)
    assert verified(kernel)["verdict"] == "proven", shown
    assert kernel.report()["baseline"]["failed"] >= 5
    kernel.ok(first["cell"])


@pytest.mark.quick
def test_another_error_is_no_pass(shared_kernel):
    shared_kernel.run(f"""
        %%isolate
        import os
        from concurrent.futures import ProcessPoolExecutor

        def work(home):
            assert os.getpid() != home
            {CRASH}

        ProcessPoolExecutor(1).submit(work, os.getpid()).result()
    """)
    keep_only(shared_kernel, "threads-for-processes")
    verify(shared_kernel)
    result = verified(shared_kernel)
    assert result["verdict"] == "failed" and "AssertionError" in result["detail"]


def test_an_intermittent_crash_proves_nothing_by_luck(shared_kernel, tmp_path):
    # The cell fails on its first run and on each fourth after that, whatever a workaround changes.
    shared_kernel.run(f"""
        %%isolate
        import os
        open('{tmp_path}/runs', 'a').write('.')
        if os.path.getsize('{tmp_path}/runs') % 4 == 1:
            {CRASH}
    """)
    verify(shared_kernel)
    report = shared_kernel.report()
    assert report["baseline"]["failed"] < report["baseline"]["runs"]
    (workaround,) = workarounds(report)
    assert workaround["verified"]["runs"] and workaround["verified"]["verdict"] != "proven"


@pytest.mark.parametrize(
    ("period", "failed", "runs", "advice"),
    [
        (1, 5, 5, "`%triage minimize` finds the statements"),
        (2, 10, 20, "A fix of your own needs 16 clean runs in a row"),
        (20, 1, 30, "clean runs of a fix of your own would prove little"),
    ],
)
def test_with_no_workaround_it_still_counts_failures(shared_kernel, tmp_path, period, failed, runs, advice):
    # The cell dies on its first run, and once in each period after that.
    result = shared_kernel.run(f"""
        %%isolate
        import os
        open('{tmp_path}/runs', 'a').write('.')
        if (os.path.getsize('{tmp_path}/runs') - 1) % {period} == 0:
            os._exit(3)
    """)
    assert result.error == "CellCrashed"
    shown = verify(shared_kernel)
    assert shared_kernel.report()["baseline"] == {"runs": runs, "failed": failed}
    assert "there was none to try" in shown and advice in shown


def test_it_asks_first_and_tells_of_changes(shared_kernel):
    shared_kernel.ok("data = [1]")
    shared_kernel.run(f"""
        %%isolate
        open('ran.txt', 'a').write(str(len(data)))
        {CRASH}
    """)
    shared_kernel.ok("data.append(2)")
    for command in ("verify", "minimize"):
        (question,) = shared_kernel.ok(f"%triage {command}", answers=[""]).contents("input_request")
        assert "`data` changed" in question["prompt"]
    assert (shared_kernel.folder / "ran.txt").read_text() == "1"


def test_a_crash_that_stops_by_itself_proves_nothing(shared_kernel, tmp_path):
    shared_kernel.run(f"""
        %%isolate
        import os
        open('{tmp_path}/runs', 'a').write('.')
        batch_size = 8
        if os.path.getsize('{tmp_path}/runs') <= 2:
            {OUT_OF_MEMORY}
    """)
    keep_only(shared_kernel, "smaller-batch")
    verify(shared_kernel)
    result = verified(shared_kernel)
    assert result["passed"] >= 5 and result["verdict"] == "unclear"


def test_a_proof_outlasts_a_changed_notebook_and_a_stop(shared_kernel):
    shared_kernel.ok("limit = 4")
    shared_kernel.run(f"""
        %%isolate
        batch_size = 8
        if batch_size > limit:
            {OUT_OF_MEMORY}
    """)
    keep_only(shared_kernel, "smaller-batch")
    shown = shared_kernel.ok("%triage verify --yes").added_text
    proof = verified(shared_kernel)
    assert (proof["verdict"], proof["runs"], proof["baseline"]) == ("proven", 5, {"runs": 5, "failed": 5})
    assert set(re.findall(r"^\d+ of (\d+)", shown, re.MULTILINE)) == {"10"}

    def stop_in_the_second_run(message):
        if str(message["content"].get("data", {}).get("text/plain")).startswith("1 of"):
            shared_kernel.interrupt()

    stopped = shared_kernel.run("%triage verify --yes", on_message=stop_in_the_second_run)
    assert "Verify did not finish" in stopped.added_text
    assert verified(shared_kernel) == proof

    shared_kernel.ok("del limit")
    shown = verify(shared_kernel)
    assert "could not tell: the unchanged cell now ends in another way (it raised NameError" in shown
    assert verified(shared_kernel) == proof
    assert "Unchanged, the cell failed 5 of 5 runs; with this, 0 of 5" in shown


def test_guard_stops_at_the_line_that_corrupts(shared_kernel):
    cell = """
        %%isolate {}
        import ctypes
        block = ctypes.create_string_buffer(40)
        ctypes.memset(block, 1, 44)
        del block
        print('went on')
    """
    assert shared_kernel.run(cell.format("--discard")).stdout == "went on\n"
    assert "line 5 of this cell" in shared_kernel.run(cell.format("--guard")).traceback
    assert shared_kernel.report()["diagnoses"][0]["family"] == "heap-corruption"


# `turn` dies on its third call in any one process, as a leaked reference would make it.
LEAK = """
import ctypes, os
def turn(counts={}):
    counts[os.getpid()] = counts.get(os.getpid(), 0) + 1
    if counts[os.getpid()] == 3:
        ctypes.pythonapi.Py_FatalError(b'none_dealloc: deallocating None')
done = []
"""


@pytest.mark.parametrize(
    ("backend", "turns", "verdict"), [("fork", 4, "proven"), ("fresh", 4, "proven"), ("fork", 500, "failed")]
)
def test_a_retry_is_verified_with_its_checkpoints(shared_kernel, backend, turns, verdict):
    shared_kernel.ok(LEAK)
    shared_kernel.run(f"""
        %%isolate --backend {backend}
        for n in range({turns}):
            turn()
            done.append(n)
            print(n)
    """)
    keep_only(shared_kernel, "checkpoint-and-retry")
    verify(shared_kernel)
    retry = verified(shared_kernel)
    assert retry["verdict"] == verdict
    assert verdict == "proven" or "(SIGABRT) in the last of" in retry["detail"]
    assert shared_kernel.evaluate("done, 'n' in globals()") == ([], False)


def test_drawing_other_random_numbers_proves_nothing(shared_kernel):
    shared_kernel.ok("""
        import random
        random.seed(16)
    """)
    result = shared_kernel.run(f"""
        %%isolate --discard
        batch_size = 8
        rows = [random.random() for _ in range(batch_size)]
        if random.random() < 0.4:
            {OUT_OF_MEMORY}
    """)
    assert result.error == "RuntimeError"
    keep_only(shared_kernel, "smaller-batch")
    before = shared_kernel.evaluate("random.getstate()")
    verify(shared_kernel)
    smaller, baseline = verified(shared_kernel), shared_kernel.report()["baseline"]
    assert smaller["passed"] > 0 and smaller["verdict"] == "failed"
    assert baseline["failed"] < baseline["runs"]
    assert shared_kernel.evaluate("random.getstate()") == before


def test_a_workaround_that_never_ends_gets_half_of_the_time(shared_kernel):
    shared_kernel.run(f"""
        %%isolate
        import time
        batch_size = 8
        if batch_size == 4:
            time.sleep(600)
        {OUT_OF_MEMORY}
    """)
    keep_only(shared_kernel, "smaller-batch")
    verify(shared_kernel, "--budget 12")
    result = verified(shared_kernel)
    assert result["runs"] == 0 and "half of the time left. Give more with --budget" in result["detail"]
    assert shared_kernel.report()["baseline"]["runs"] > 1


@pytest.mark.parametrize("name", ["s06_rnn_from_db", "s09_next_word"])
def test_where_guard_gains_nothing(torch_kernel, name):
    """The manual says so of these two."""
    _, report = fail_in_zoo(torch_kernel, name, "--guard")
    line = next(frame["source"] for frame in report["threads"][0]["frames"] if frame["user"])
    assert (report["signal"], line) == ("SIGABRT", ZOO[name]["source_line"])


def test_the_cell_of_a_saved_report_is_never_run(shared_kernel):
    saved = Report("crashed", cell="open('theirs.txt', 'w')", signal="SIGSEGV").to_json()
    shared_kernel.ok(f"%%triage\n{saved}")
    assert shared_kernel.run("%triage verify --yes").error == "UsageError"
    assert not (shared_kernel.folder / "theirs.txt").exists()
