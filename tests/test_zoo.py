"""The main job: every kind of death leaves the kernel alive, with a report that is right."""

import platform
import sys

import pytest

from .support.cases import ZOO, load_case

FLAWS = {"s01": ["sparse"], "s02": ["stale"], "s04": ["not-inherited"], "s13": ["nan"]}
X86_ONLY = {"s13_bucket_offsets", "s16_fused_kernel"}
# These leave a mark on the kernel's process that `%reset` does not remove: a mapping, and a lower limit on files.
NEED_OWN_KERNEL = {"s04_frame_reader", "s19_cache_features"}


def fail_in_zoo(kernel, name, options=""):
    """Run a case until it fails, and return the cell's result and its report."""
    if name in X86_ONLY and platform.machine() != "x86_64":
        pytest.skip("this fault needs an x86-64 processor")
    if name in ("s07_lstm_grid_search", "s12_save_search_tree") and sys.version_info >= (3, 12):
        pytest.skip("Python 3.12 no longer crashes in this way")
    case, facts = load_case("zoo", name), ZOO[name]
    kernel.ok(case.source("setup"))
    line = f"%%isolate {options} {'--hang 1.5' if facts['outcome'] == 'hung' else ''}"
    for _ in range(40 if facts["flaky"] or facts["family"] == "thread-race" else 1):
        result = kernel.run(f"{line}\n{case.source('isolate')}")
        if result.error:
            break
    return result, kernel.report()


@pytest.mark.parametrize("name", ZOO)
def test_case(request, backend, name):
    facts = ZOO[name]
    kernel = request.getfixturevalue("kernel" if name in NEED_OWN_KERNEL else "shared_kernel")
    result, report = fail_in_zoo(kernel, name, f"--backend {backend}")

    assert (report["outcome"], report["signal"]) == (facts["outcome"], facts["signal"]), result.added_text
    assert (result.error == "CellCrashed") == (facts["outcome"] != "raised")
    assert kernel.evaluate("keep") == [1, 2, 3]
    frames = [frame for thread in report["threads"] for frame in thread["frames"]]
    if facts["source_line"]:
        sources = [frame["source"] for frame in frames if frame["user"]]
        assert facts["source_line"] in sources, result.added_text
    functions = " ".join(frame["function"] or "" for frame in frames if frame["kind"] == "native")
    assert [function for function in facts["native"] if function not in functions] == [], result.added_text
    assert report["diagnoses"][0]["family"] in (facts["family"], *facts["also_ok"]), result.added_text
    assert report["diagnoses"][0]["title"][:30] in " ".join(result.added_text.split())
    assert [flaw["kind"] for flaw in report["flaws"]][:1] == FLAWS.get(name[:3], []), result.added_text
    assert report["memory"]["samples"]
    assert len(result.contents("error")) == 1
