"""The first report names the real cause, from what was found in the dying process."""

import json
import textwrap

import pytest

from ..support.cases import fail, load_case, load_kinds
from ..support.processes import ipytriage
from ..support.text import dedented

CASES = load_kinds("causes")
# Each case has its diagnosis, words of its evidence, and the line that is the cause with no re-run.
VALUES = {
    "scipy-index": (
        "sparse-index",
        "`clicks` has column indices out of range: 89,000,000",
        "clicks = sparse",
    ),
    "torch-sparse-index": ("sparse-index", "`graph` has column indices", "graph = torch"),
    "strides": (
        "strides-beyond-buffer",
        "its buffer has 8,000,000; its itemsize is 2",
        "windows = as_strided",
    ),
    "resized-array": ("freed-storage", "`recent` points at memory", None),
    "closed-shared-memory": ("closed-mapping", "`table` is a view", None),
    "freed-pointer": ("freed-storage", "`address` points at memory", None),
    "cut-handle": ("pointer-cut", "`text` is a 64-bit pointer", "text = libc.calloc"),
    "lost-callback": ("callback-freed", "`Hook(double)` is a callback", "lib.set_hook"),
    "nan-from-a-division": ("nan-input", "`scores` holds NaN", None),
    "empty-selection": ("empty-input", "`confident` is empty", "confident = scores"),
    "nan-in-a-hang": ("nan-input", "`error` holds NaN", None),
    "jitted-line": ("jit-out-of-bounds", "numba", None),
    "result-thread-dies": ("thread-died", "missing 1 required positional argument", None),
    "openmp-in-a-fork": ("openmp-after-fork", "libgomp", None),
    "rayon-in-a-fork": ("pool-after-fork", "polars", None),
    "unread-output": ("full-pipe", "`seq` is blocked", None),
}
MEMORY = {
    "graph-beside-a-training-step": ("host-graph-kept", "in autograd graphs", "validation += "),
    "attribute-in-an-earlier-cell": (
        "host-steady-growth",
        "`trainer.history` keeps",
        "self.history[step] = ",
    ),
    "cache-beside-a-large-dataset": ("host-steady-growth", "`load` keeps", "total = load("),
    "hook-of-an-earlier-cell": ("host-steady-growth", "`seen['relu']` keeps", "seen.setdefault("),
    "broadcast": ("host-huge-request", "1.9 GiB", "differences = "),
    "broadcast-in-a-loop": ("host-huge-request", "1.5 GiB", "widest.append("),
    "clustering": ("host-one-call", "had not returned", "labels = DBSCAN"),
}


def words(text):
    return " ".join(text.split())


def diagnosed(kernel, name, code, evidence, line):
    """Run a case, check its first diagnosis and its cause, and return the cell's result and its report."""
    result, report = fail(kernel, CASES[name])
    first, cause = report["diagnoses"][0], report["cause"]
    assert (first["code"], evidence in " ".join(first["evidence"])) == (code, True), result.added_text
    assert (cause and cause["source"][: len(line or "")]) == line
    if cause:
        assert cause["source"] in first["evidence"][0]
        assert (cause["kind"] == "memory") == (first["family"] == "host-oom")
    return result, report


# This test comes first, because its re-runs are slower once the kernel has imported large libraries.
def test_an_export_has_the_cause_but_not_the_values(shared_kernel):
    shared_kernel.run(
        """
        %%isolate
        import ctypes
        names = [b'a', 31337]
        for name in names:
            ctypes.string_at(name)
        """
    )
    shared_kernel.ok("%triage locate --yes")
    shared_kernel.ok("%triage export cause.json --overwrite")
    exported = json.loads((shared_kernel.folder / "cause.json").read_text())
    assert shared_kernel.report()["cause"]["locals"] == {"item": "31337"}
    assert exported["cause"]["item"]["index"] == 1
    assert (exported["cause"]["locals"], exported["keepable"]) == ({}, {})


@pytest.mark.parametrize("name", VALUES | MEMORY)
def test_the_first_diagnosis_names_it(shared_kernel, name):
    diagnosed(shared_kernel, name, *(VALUES | MEMORY)[name])


def test_the_line_that_filled_memory_is_the_one_shown_everywhere(shared_kernel):
    expected = ("host-steady-growth", "`batches` keeps", "batches.append(x)")
    result, report = diagnosed(shared_kernel, "list-beside-a-sleep", *expected)
    shown = words(result.added_text)
    assert "Stopped at the memory limit with memory filled by line 5 of this cell" in shown
    assert "> 5 | batches.append(x)" in shown and "line 5 of this cell: batches.append(x)" in shown
    sizes = {holder["name"]: holder["size"] for holder in report["memory"]["holders"]}
    assert sizes["dataset"] == 2**28 and sizes["batches"] == pytest.approx(200 * 2**20, rel=0.35)


def test_a_write_to_read_only_memory_is_named_and_can_be_fixed(shared_kernel):
    evidence = "`rows` lies in read-only memory, a mapping of rows.npy"
    _, report = diagnosed(shared_kernel, "read-only-map", "read-only-write", evidence, None)
    cells = {one["id"]: one["cell"] for one in report["diagnoses"][0]["workarounds"]}
    assert list(cells) == ["copy-first", "copy-on-write", "no-mmap"]
    for cell in cells.values():
        shared_kernel.ok(CASES["read-only-map"].source("setup"))  # This undoes `copy-first`'s new function.
        shared_kernel.ok(cell)
        assert shared_kernel.evaluate("round(first.max().item() * 255)") == 1
        assert shared_kernel.evaluate("np.load('rows.npy').min().item()") == 1


@pytest.mark.parametrize(
    "line",
    [
        "results.append(ctypes.string_at(8))",
        "ctypes.string_at(len(sound) + len(batch['ids']))",
        "mask = ctypes.string_at(8)",
    ],
)
def test_values_that_do_not_reach_the_call_are_not_blamed(shared_kernel, line):
    shared_kernel.ok(
        """
        import ctypes, numpy as np
        results, sound, mask = [], np.ones(4)[::-1], np.full(3, np.nan)
        batch = {'ids': np.arange(4), 'labels': mask}
        """
    )
    shared_kernel.run(f"%%isolate\n{line}")
    report = shared_kernel.report()
    assert (report["flaws"], report["cause"], report["diagnoses"][0]["code"]) == ([], None, "foreign-call")


@pytest.fixture
def kernel_with_unfilled_buffers(shared_kernel):
    library = shared_kernel.folder / "site-packages"
    library.mkdir(exist_ok=True)
    (library / "decoder.py").write_text(
        dedented("""
            import ctypes, torch
            def decode(data):
                out = torch.empty(4)
                ctypes.memset(8, out.data_ptr(), 1)
            """)
    )
    # The check reads the source of earlier cells, and must not see those of other tests.
    shared_kernel.ok("__import__('linecache').clearcache()")
    # In this mode torch fills what `empty` returns with NaN, which otherwise lies there only by chance.
    shared_kernel.ok(
        f"""
        import ctypes, sys, torch
        sys.path.append({str(library)!r})
        torch.use_deterministic_algorithms(True)
        def render(target):
            ctypes.string_at(len(target) * 0 + 8)
        def spoil(target):
            target[0] = float("nan")
            ctypes.string_at(len(target) * 0 + 8)
        early = torch.ones(4)
        spare = torch.empty(4)
        used = torch.empty(4)
        used.copy_(torch.zeros(4) / 0)
        """
    )
    yield shared_kernel
    shared_kernel.ok("torch.use_deterministic_algorithms(False)")


# Each case has a cell, and the variable that is blamed for holding NaN.
BUFFERS = {
    "read after the crash": (
        """
        out = torch.empty_like(early)
        ctypes.memset(8, out.data_ptr(), 1)
        print(out)
        """,
        None,
    ),
    "changed later in the loop": (
        """
        out = early.new_empty(4)
        for step in range(3):
            render(out)
            out += 1
        """,
        None,
    ),
    "a local": (
        """
        def read():
            row = torch.empty(4)
            ctypes.memset(8, row.data_ptr(), 1)
        read()
        """,
        None,
    ),
    "assigned after the crash": (
        """
        out = torch.empty(4)
        render(out)
        out = out.reshape(2, 2)
        """,
        None,
    ),
    "unfilled in an earlier cell": ("render(spare)", None),
    "a library's own buffer": ("__import__('decoder').decode(early)", None),
    "given to a library": ("__import__('decoder').decode((early - 1) / 0)", "data in decode()"),
    "filled by a slice": (
        """
        out = torch.empty(4)
        out[:] = torch.zeros(4) / 0
        render(out)
        """,
        "target",
    ),
    "filled by a function": (
        """
        def fill():
            out.fill_(torch.nan)
        out = torch.empty(4)
        fill()
        render(out)
        """,
        "target",
    ),
    "filled by the callee": (
        """
        out = torch.empty(4)
        spoil(out)
        """,
        "target",
    ),
    "filled in an earlier cell": ("render(used)", "target"),
    "assigned in an earlier iteration": (
        """
        out = torch.empty(4)
        for step in (0, 1):
            step and render(out)
            out = (early - 1) / 0
        """,
        "target",
    ),
}


@pytest.mark.parametrize("case", BUFFERS)
def test_nan_counts_only_in_a_buffer_that_has_been_filled(kernel_with_unfilled_buffers, case):
    kernel, (cell, blamed) = kernel_with_unfilled_buffers, BUFFERS[case]
    kernel.run(f"%%isolate\n{textwrap.dedent(cell).strip()}")
    report = kernel.report()
    assert report["signal"] == "SIGSEGV"
    assert [flaw["name"] for flaw in report["flaws"]] == ([blamed] if blamed else [])
    assert (report["diagnoses"][0]["code"] == "nan-input") == bool(blamed)


@pytest.mark.parametrize(
    ("value", "code"), [("np.full(3, np.nan)", "nan-input"), ("np.ones(0)", "empty-input")]
)
def test_an_odd_value_does_not_outrank_an_illegal_instruction(shared_kernel, value, code):
    shared_kernel.run(
        dedented(f"""
            %%isolate
            import signal, numpy as np
            odd = {value}
            signal.raise_signal(signal.SIGILL + 0 * len(odd))
            """)
    )
    report = shared_kernel.report()
    first, *others = report["diagnoses"]
    assert (first["code"], report["cause"]) == ("illegal-instruction", None)
    assert {other["code"]: other["confidence"] for other in others}[code] == "possible"


def test_locals_show_lengths_keys_and_paths_but_no_secret(shared_kernel):
    folder = "/data/" + "long-folder-name/" * 5
    shared_kernel.ok(
        f"""
        import collections, ctypes, pathlib, pyarrow
        class Rows(list):
            def __len__(self):
                raise SystemExit
        def load():
            counts, table = collections.Counter(range(50)), pyarrow.chunked_array([[1, 2, 3]])
            config, rows = {{"rate": 0.1, "api_key": "abc", "sizes": [1, 2]}}, Rows(range(7))
            name, path = "{folder}img_37.png", pathlib.Path("a/b.csv")
            ctypes.string_at(8)
        """
    )
    shared_kernel.run("load()")
    assert shared_kernel.evaluate("__import__('ipytriage').last().user_frame.locals") == {
        "counts": "Counter of 50",
        "table": "ChunkedArray of 3",
        "config": "{'rate': 0.1, 'api_key': (hidden), 'sizes': list of 2}",
        "rows": "Rows of 7",
        "name": repr(f"{folder}img_37.png"),
        "path": "PosixPath('a/b.csv')",
    }


def test_a_script_gets_its_values_checked_too(tmp_path):
    (tmp_path / "run.py").write_text(
        dedented(f"""
            {CASES["cut-handle"].source("setup")}
            {CASES["cut-handle"].source("isolate")}
            """)
    )
    assert "`text` is a 64-bit pointer" in words(ipytriage("run", "run.py", folder=tmp_path).stderr)


def test_memory_that_a_worker_did_not_inherit_is_not_called_freed(shared_kernel):
    first = fail(shared_kernel, load_case("zoo", "s04_frame_reader"))[1]["diagnoses"][0]
    assert first["code"] == "worker-segfault"
    assert "`self.reader` points at memory that the parent process has" in first["evidence"][-1]
