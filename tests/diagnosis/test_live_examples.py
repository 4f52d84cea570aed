"""Each example that is a cell really fails, and gets its own entry first."""

import pytest

from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.entry import LiveExample

LIVE = [entry for entry in CATALOGUE if isinstance(entry.example, LiveExample)]


@pytest.mark.parametrize("entry", LIVE, ids=lambda entry: entry.code)
def test_example(shared_kernel, entry):
    shared_kernel.ok("import numpy, torch")
    result = shared_kernel.run(entry.example.cell.replace("%%isolate", "%%isolate --discard", 1))
    if entry.example.locate:
        result = shared_kernel.ok("%triage locate --yes")
    diagnoses = shared_kernel.report()["diagnoses"]
    assert [diagnosis["code"] for diagnosis in diagnoses][:1] == [entry.code], (
        result.added_text + result.traceback
    )
    for workaround in diagnoses[0]["workarounds"]:
        if workaround["cell"]:
            compile(workaround["cell"].partition("\n")[2], "workaround", "exec")


@pytest.mark.parametrize(
    "cell", ["1 / 0", "raise RuntimeError('shapes differ')", "print('Segmentation fault'); [][0]"]
)
def test_an_ordinary_exception_gets_none(shared_kernel, cell):
    assert shared_kernel.run(f"%%isolate\n{cell}").added == []
    assert shared_kernel.report()["diagnoses"] == []
