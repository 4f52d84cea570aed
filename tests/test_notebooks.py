"""Run All goes to the end of each lesson, and what its text promises is what happens."""

import itertools
import re
import sys

import nbformat
import pytest

from .support.limits import ROOT
from .support.processes import run_program

# What the lesson's outputs must show. "proven" is the verdict of a verification.
PROMISES = {
    "01-tour": [
        "Before the crash: 20 steps, loss 1.254",
        "Segmentation fault in line 4",
        "After the crash: 20 steps, loss 1.254",
        "(20, True)",
        "Rolled back: 20 steps, loss 1.254",
        "Kept: 50 steps, loss 0.048",
        "A worker died",
        "avoids the bug, proven",
    ],
    "02-reference-counts": ["[0, 1, 2, 3, 4]", "Segmentation fault", "`image` loses 1 reference"]
    + ["deallocating None", "Attempt 1: SIGABRT", "`None` loses 1 reference"] * (sys.version_info < (3, 12)),
    "03-handles-and-workers": ["double free", "key = 2", "fixes the bug, proven", "avoids the bug, proven"],
    "04-races": ["threads were running replica at once", "Unchanged, the cell failed"],
    "05-heap-corruption": [
        "invalid pointer",
        "number = 11",
        "The least that still fails %%isolate --timeout 60",
        "revealed nothing",
        "at number = 7",
        "all 12 batches",
        "[7]",
    ],
    "06-hangs": ["Hung in", "proven"],
    "07-memory": [
        "Stopped at the memory limit",
        "proven",
        "`total` keeps",
        "One request asked for 1.9 GiB",
        "torch.Size([4000, 4000])",
    ],
    "08-device-side-asserts": ["Segmentation fault", "The cause: line 2", "It raised RuntimeError"],
    "09-reading-a-trace": ["Bus error", "features.bin", "proven", "400000.0"],
}
EXECUTE = """
import nbclient, nbformat, sys
book = nbformat.read(sys.argv[1], 4)
nbclient.execute(book, timeout=250)
nbformat.write(book, sys.argv[1])
"""


def shown(book):
    outputs = (output for cell in book.cells for output in cell.get("outputs", ()))
    return " ".join(
        " ".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs).split()
    )


def test_every_lesson_is_listed():
    assert sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb")) == list(PROMISES)


def test_each_lesson_points_to_the_next():
    for name, following in itertools.pairwise(PROMISES):
        last = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells[-1].source
        assert last.endswith(f"]({following}.ipynb)")


def test_the_tour_first_crashes_in_an_ordinary_cell():
    cells = nbformat.read(ROOT / "notebooks/01-tour.ipynb", 4).cells
    first = next(cell for cell in cells if "raises-exception" in cell.metadata.get("tags", ()))
    assert "%" not in first.source


@pytest.mark.parametrize("name", PROMISES)
def test_lesson(tmp_path, name):
    book = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    (figure,) = re.findall(r"\]\((figures/.*)\)", "\n".join(cell.source for cell in book.cells))
    assert (ROOT / "notebooks" / figure).exists()
    solution = re.search(r"<details>.*```python\n(.*)```", book.cells[-1].source, re.DOTALL)[1]
    book.cells[-2].update(source=solution, metadata={"tags": ["raises-exception"] * ("raise " in solution)})
    nbformat.write(book, tmp_path / "run.ipynb")

    done = run_program(
        sys.executable, "-c", EXECUTE, "run.ipynb", folder=tmp_path, timeout=290, IPYTHONDIR=tmp_path
    )
    assert done.returncode == 0, done.stderr
    text = shown(nbformat.read(tmp_path / "run.ipynb", 4))
    assert [promise for promise in PROMISES[name] if promise not in text] == [], text


def test_papermill_stops_at_a_crash_and_keeps_the_report(tmp_path):
    cells = ["%load_ext ipytriage", "%%isolate\nimport os; os.abort()", "print('went on')"]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path / "in.ipynb"
    )
    command = ["-m", "papermill", "-k", "python3", "-l", "python", "in.ipynb", "out.ipynb"]
    assert "CellCrashed" in run_program(sys.executable, *command, folder=tmp_path, IPYTHONDIR=tmp_path).stderr
    text = shown(nbformat.read(tmp_path / "out.ipynb", 4))
    assert "Aborted in line 2 of this cell" in text and "went on" not in text
