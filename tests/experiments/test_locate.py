"""`%triage locate` finds the line or the item behind a real crash, or says that it cannot."""

import sys

import pytest

from ..support.cases import fail, load_case, load_kinds
from ..support.frontend import EVERY_STACK
from ..support.processes import CRASH

CASES = load_kinds("causes") | {
    name: load_case("zoo", name) for name in ("s02_offload_params", "s07_lstm_grid_search", "s09_next_word")
}
MORTAL_NONE = (
    "s07_lstm_grid_search",
    "none-in-a-function",
    "none-beside-honest-lines",
    "none-on-a-line-that-also-frees",
)
# The kind of cause, the start of its line, and words of its detail.
CAUSES = {
    "s09_next_word": ("heap", "lib.histogram_add(", "at step = 32"),
    "overrun-in-a-thread": ("heap", "ctypes.memset(blocks[number]", "number = 40"),
    "write-after-free": ("heap", "ctypes.memset(blocks[3]", "turn = 11. After it, a list of free blocks"),
    "overrun-in-a-worker": ("heap", "self.counts[-1 if", "header"),
    "s07_lstm_grid_search": ("refcount", "lib.meter_update(value)", "`None` loses 1 reference each"),
    "none-beside-honest-lines": ("refcount", "list(map(", "loses 4 references"),
    "none-on-a-line-that-also-frees": ("refcount", "result = ctypes", "loses 2 references"),
    "none-in-a-function": ("refcount", "ctypes.pythonapi.Py_DecRef(", "`None` loses 1 reference each"),
    "lost-references": ("refcount", "ctypes.pythonapi.Py_DecRef(", "`config['block']` loses 1 reference"),
    "s02_offload_params": ("buffer", "p.untyped_storage().resize_(0)", "resized to 0"),
    "resized-array": ("buffer", "store.resize(", "`recent`"),
    "closed-shared-memory": ("buffer", "block.close()", "`table`"),
    "freed-pointer": ("buffer", "logits = logits.double()", "`address`"),
    "read-only-map": ("buffer", "images = np.load(", "read-only"),
    "nan-from-a-division": ("value", "return centred / ", "number = 2"),
    "nan-from-backward": (
        "value",
        "loss.backward()",
        "Anomaly mode says: RuntimeError: Function 'MulBackward0'",
    ),
    "nan-in-a-hang": ("value", "error = np.log(", "NaN"),
    "torch-sparse-index": ("value", "graph = torch", "`0 <= col_indices < ncols` is not satisfied"),
    "jitted-line": (
        "value",
        "bins[int(value / width)] += 1",
        "IndexError: index 3000000000000 is out of bounds",
    ),
}
# The item's index, words of its summary, a check after it has been skipped, and the list of all bad ones.
ITEMS = {
    "dataset-item": (13, "from 0 to 9e+12", None, [13, 20]),
    "dataset-item-behind-a-split": (9, "16", "total.item() == 22", [5]),
    "loop-item": (7, "4.39805e+12", "epoch == 2", [7] * 3),
    "mapped-item": (4, "scans/e.tif", "len(parsed) == 6", [4]),
}


def locate(kernel, options="--yes"):
    result = kernel.ok(f"%triage locate {options}", timeout=280)
    return " ".join(result.added_text.split()), kernel.report()


def why_not(report):
    assert report["cause"] is None
    return next(notice["text"] for notice in report["notices"] if notice["code"] == "not-located")


@pytest.mark.parametrize("name", CAUSES)
def test_the_line_that_did_the_damage(kernel_for, name):
    if name in MORTAL_NONE and sys.version_info >= (3, 12):
        pytest.skip("None is immortal")
    kind, source, detail = CAUSES[name]
    kernel = kernel_for(CASES[name].source("setup"))
    fail(kernel, CASES[name])
    shown, report = locate(kernel)
    cause = report["cause"]
    assert cause, shown
    assert cause["kind"] == kind and cause["source"].startswith(source) and detail in cause["detail"], shown
    line = kernel.evaluate(f"__import__('linecache').getline({cause['file']!r}, {cause['line']})")
    assert line.strip() == cause["source"]
    assert cause["detail"] in report["diagnoses"][0]["evidence"][0] and "The cause: line" in shown


@pytest.mark.parametrize("name", ITEMS)
def test_the_bad_item_is_named_skipped_and_listed(kernel_for, name):
    index, summary, skipped, listed = ITEMS[name]
    kernel = kernel_for(CASES[name].source("setup"))
    fail(kernel, CASES[name])
    shown, report = locate(kernel)
    cause, first = report["cause"], report["diagnoses"][0]
    assert (first["code"], cause["kind"], cause["item"]["index"]) == ("bad-item", "item", index), shown
    assert summary in " ".join(cause["locals"].values())
    assert name != "dataset-item" or cause["detail"].endswith("at `canvas[place] = 1`")
    skip, list_all = first["workarounds"]
    lines = kernel.ok(list_all["cell"].replace("%%isolate", "%%isolate --discard", 1)).stdout.splitlines()
    assert [int(line.split()[1]) for line in lines if line.startswith("Item ")] == listed
    if skipped:
        kernel.ok(skip["cell"])
        assert kernel.evaluate(skipped) is True
    else:  # The next bad item is reached.
        assert kernel.run(skip["cell"]).error
        assert locate(kernel)[1]["cause"]["item"]["index"] == listed[1]


@pytest.mark.parametrize("python", EVERY_STACK[1:])
def test_it_works_on_every_python(start_kernel, python):
    kernel = start_kernel(python=python)
    lines = {"write-after-free": 6, "lost-references": 5, "cut-handle": 1, "mapped-item": 2}
    for name, line in lines.items():
        fail(kernel, CASES[name])
        shown, report = locate(kernel)
        assert report["cause"] and report["cause"]["line"] == line, shown


@pytest.mark.quick
def test_it_works_on_the_fresh_back_end(shared_kernel):
    fail(shared_kernel, CASES["write-after-free"], "--backend fresh")
    _, report = locate(shared_kernel)
    assert (report["cause"]["file"], report["cause"]["line"]) == (report["cell_file"], 6)


def test_it_says_so_when_it_cannot_tell(shared_kernel):
    fail(shared_kernel, CASES["every-item-fails"])
    text = why_not(locate(shared_kernel)[1])
    assert "no other was seen to pass" in text and "The heap added up" in text


def test_a_failure_that_does_not_come_again_gets_no_cause(shared_kernel, tmp_path):
    (tmp_path / "once").touch()
    shared_kernel.run(
        f"""
        import os
        for n in range(3):
            if n == 2 and os.path.exists('{tmp_path}/once'):
                os.remove('{tmp_path}/once')
                {CRASH}
        """
    )
    assert "did not fail in the same way: it finished" in why_not(locate(shared_kernel)[1])


def test_damage_from_an_earlier_cell_is_not_pinned_on_this_one(kernel):
    kernel.ok(
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.POINTER(ctypes.c_long)
        counts = libc.calloc(300, 8)
        counts[-1] += 2
        """
    )
    kernel.run("""
        x = 1
        libc.free(counts)
    """)
    cause = locate(kernel)[1]["cause"]
    assert (cause["kind"], cause["line"], "before the cell began" in cause["detail"]) == ("heap", None, True)


@pytest.mark.quick
def test_it_asks_first_and_acts_on_the_last_failure(shared_kernel, tmp_path):
    runs = tmp_path / "runs"
    shared_kernel.run(
        f"""
        open('{runs}', 'a').write('x')
        import ctypes
        for name in (b'a', 16):
            ctypes.string_at(name)
        """
    )
    shared_kernel.ok("%%isolate\nfinished = True")
    assert "Nothing was run" in shared_kernel.ok("%triage locate", answers=["n"]).added_text
    assert runs.read_text() == "x"
    result = shared_kernel.ok("%triage locate", answers=["y"])
    assert "item 1 alone" in result.added_text and shared_kernel.report()["cause"]["item"]["index"] == 1
    assert shared_kernel.evaluate("'name' in globals()") is False


def test_the_budget_and_stop_end_it(shared_kernel, tmp_path):
    slow = tmp_path / "slow"
    shared_kernel.run(f"""
        import os, time
        if os.path.exists('{slow}'):
            time.sleep(600)
        {CRASH}
    """)
    slow.touch()
    assert "The 1 s ran out" in why_not(locate(shared_kernel, "--yes --budget 1")[1])
    slow.unlink()
    shared_kernel.run(f"""
        import os, signal
        if os.path.exists('{slow}'):
            os.kill({shared_kernel.pid}, signal.SIGINT)
            while True:
                pass
        {CRASH}
    """)
    slow.touch()
    assert "It was stopped" in why_not(locate(shared_kernel)[1])


def test_a_workaround_that_reveals_has_succeeded(torch_kernel):
    fail(torch_kernel, CASES["torch-sparse-index"])
    shown = " ".join(torch_kernel.ok("%triage verify --yes").added_text.split())
    assert "(reveals the cause, proven) It raised RuntimeError: `0 <= col_indices" in shown
    assert "did not finish" not in shown


def test_an_item_that_fails_only_in_a_worker_is_not_called_bad(torch_kernel):
    fail(torch_kernel, load_case("zoo", "s06_rnn_from_db"))
    assert "but not with that item alone" in why_not(locate(torch_kernel)[1])
