"""Each example that is a cell really fails, gets its own entry first, and gets workarounds that do their job."""

import functools
from dataclasses import dataclass

import pytest

from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.entry import LiveExample

LIVE = {entry.code: entry.example for entry in CATALOGUE if isinstance(entry.example, LiveExample)}


@dataclass(frozen=True)
class Expected:
    """What a workaround's cell holds, and how it ends when it is run."""

    change: str  # This text is in the workaround, and not in the example.
    error: str | None = None
    output: str = ""
    is_run: bool = True


# An example that is not listed must get no workaround that is a cell.
WORKAROUNDS = {
    "bad-item": {
        "skip-item": Expected("if number != 2"),
        "list-bad-items": Expected("ipytriage.try_each(names)", output="Item 2 is bad"),
    },
    "read-only-write": {"copy-first": Expected("row = row.clone()")},
    "jit-out-of-bounds": {
        "numba-bounds-check": Expected("--env NUMBA_BOUNDSCHECK=1", "IndexError", "out of bounds")
    },
    "host-graph-kept": {
        "detach": Expected(".mean().detach()"),
        "no-grad": Expected("with torch.no_grad():"),
    },
    "gil-deadlock": {"release-gil": Expected("ctypes.CDLL(None)")},
    "barrier-short": {
        "one-thread": Expected("Barrier(1)"),
        # The example's own `--hang 1` would end the cell before the timeout does.
        "barrier-timeout": Expected("Barrier(2, timeout=5)", is_run=False),
    },
    "lock-never-released": {"reentrant-lock": Expected("threading.RLock()")},
    "sparse-index": {
        "sparse-invariants": Expected("check_sparse_tensor_invariants", "RuntimeError", "col_indices < ncols")
    },
    "double-free": {"guard": Expected("--guard", "CellCrashed", "Aborted")},
    "foreign-call": {"guard": Expected("--guard", "CellCrashed", "Segmentation fault")},
    # These examples force their failure, so the change that helps a real program does not cure them.
    "isolated-by-fork": {"fresh-backend": Expected("--backend fresh", is_run=False)},
    "refcount-drain": {"checkpoint-and-retry": Expected("ipytriage.resumable(range(50))", is_run=False)},
    "workers-grow": {"one-thread": Expected("Pool(1)", is_run=False)},
    "lock-cycle": {"one-thread": Expected("Barrier(1)", is_run=False)},
}


@pytest.fixture(scope="module")
def kernel_with(start_lasting_kernel):
    """Give one kernel for each library, so that an example does not pay for copying those that it does not use."""

    @functools.cache
    def start(library):
        kernel = start_lasting_kernel()
        kernel.ok(f"import {library}")
        return kernel

    return start


@pytest.mark.parametrize("code", LIVE)
def test_example(kernel_with, code):
    example = LIVE[code]
    kernel = kernel_with(next((name for name in ("torch", "numba") if name in example.source), "numpy"))
    # With --discard, which the workarounds inherit, no example leaves anything behind for the next.
    result = kernel.run(example.cell.replace("%%isolate", "%%isolate --discard", 1))
    if example.locate:
        result = kernel.ok("%triage locate --yes")
    diagnoses = kernel.report()["diagnoses"]
    assert [diagnosis["code"] for diagnosis in diagnoses][:1] == [code], result.added_text + result.traceback

    cells = {one["id"]: one["cell"] for one in diagnoses[0]["workarounds"] if one["cell"]}
    assert list(cells) == list(WORKAROUNDS.get(code, {}))
    for name, expected in WORKAROUNDS.get(code, {}).items():
        assert expected.change in cells[name] and expected.change not in example.cell
        if expected.is_run:
            # The pauses only give the monitor time to sample a failing run's memory.
            result = kernel.run(cells[name].replace("time.sleep(0.02)", "pass"))
            assert result.error == expected.error, result.added_text + result.traceback
            assert expected.output in result.stdout + result.reply.get("evalue", "")


def test_workarounds_are_expected_only_of_examples_that_exist():
    assert set(WORKAROUNDS) <= set(LIVE)


@pytest.mark.parametrize(
    "cell", ["1 / 0", "raise RuntimeError('shapes differ')", "[print('Segmentation fault')][1]"]
)
def test_an_ordinary_exception_gets_none(kernel_with, cell):
    kernel = kernel_with("numpy")
    result = kernel.run(f"%%isolate\n{cell}")
    assert result.error and result.added == []
    assert kernel.report()["diagnoses"] == []
