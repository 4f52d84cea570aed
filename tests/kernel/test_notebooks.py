"""Ordinary notebooks give a plain run's outputs under `%isolate on`, also with a death after every cell.

In tests/cases/stack, a `#!complete TEXT` line stands for pressing Tab after the cell has run, and `#!slide N`
for moving its slider. A cell with `# needs: NAME` uses a variable that owns processes, which a death loses.
"""

import itertools
import re

import pytest

from ..support.cases import CASES, load_case
from ..support.frontend import DEATHS, Frontend, lost_names

NOTEBOOKS = sorted(path.stem for path in (CASES / "stack").glob("*.cells"))
OWN_PROCESSES = [name for name in NOTEBOOKS if "# needs:" in (CASES / "stack" / f"{name}.cells").read_text()]


def run_cell(front, source):
    result = front.run(source, timeout=240)
    assert "CellCrashed" not in result.traceback, result.added_text
    if not front.plain:
        assert front.kernel.report()["notices"] == [], source
    return what_is_seen(front, source, result)


def what_is_seen(front, source, result):
    """What the user sees of a cell, less stderr and displayed text, which hold timings."""
    shown = [sorted(content["data"]) for content in result.displays]
    # A progress bar is redrawn as often as time allows, so repeats are dropped.
    seen = [result.stdout, result.value, [kinds for kinds, _ in itertools.groupby(shown)], result.error]
    seen += [front.complete(text) for text in re.findall(r"^#!complete (.*)", source, re.MULTILINE)]
    for number in re.findall(r"^#!slide (\d+)", source, re.MULTILINE):
        opened = result.contents("comm_open")
        (slider,) = [c["comm_id"] for c in opened if c["data"]["state"]["_model_name"] == "IntSliderModel"]
        seen.append(front.set_widget(slider, value=int(number)).stdout)
    return seen


def start(start_kernel, mode):
    return Frontend(start_kernel(load=False, HF_HUB_OFFLINE=1, HF_HOME="huggingface"), mode)


@pytest.fixture(scope="module")
def plain_runs():
    return {}


@pytest.fixture(params=NOTEBOOKS)
def notebook(request, start_kernel, plain_runs):
    """Each cell's source, with what a plain kernel shows for it."""
    if request.param not in plain_runs:
        front = start(start_kernel, "plain")
        cells = [
            (cell.source, run_cell(front, cell.source)) for cell in load_case("stack", request.param).cells
        ]
        errors = [seen[3] for _, seen in cells if seen[3]]
        assert errors == ["ZeroDivisionError"] * (request.param == "interactive")
        plain_runs[request.param] = cells
    return plain_runs[request.param]


@pytest.mark.parametrize("notebook", OWN_PROCESSES, indirect=True)
def test_isolated(start_kernel, notebook):
    """The next test compares every cell of the other notebooks."""
    front = start(start_kernel, "isolated")
    for source, expected in notebook:
        assert run_cell(front, source) == expected, source


def test_with_a_death_after_every_cell(start_kernel, notebook):
    front, lost = start(start_kernel, "isolated"), set()
    deaths, may_lose = itertools.cycle(DEATHS.values()), set()
    for source, _ in notebook:
        may_lose.update(re.findall(r"^# needs: (\w+)", source, re.MULTILINE))
    for source, expected in notebook:
        if any(f"# needs: {name}" in source for name in may_lose):
            assert lost == may_lose
            assert front.run(source).error not in (None, "CellCrashed")
        else:
            assert run_cell(front, source) == expected, source
        lost |= lost_names(front.crash(next(deaths)))
        assert lost <= may_lose
