"""The example notebooks in tests/cases: files of cells, each under a `# %% role` line."""

import json
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).parent.parent / "cases"
ZOO = json.loads((CASES / "zoo" / "index.json").read_text())
SEMANTICS = sorted(path.stem for path in (CASES / "semantics").glob("*.cells"))


@dataclass(frozen=True)
class Cell:
    role: str  # setup, isolate or probe
    source: str


@dataclass(frozen=True)
class Case:
    cells: list[Cell]
    expected_notice: str | None
    options: str = ""  # For its %%isolate line.

    def source(self, role):
        return "\n".join(cell.source for cell in self.cells if cell.role == role)


def parse_case(text):
    head, *parts = re.split(r"^# %% (\w+)\n", textwrap.dedent(text), flags=re.MULTILINE)
    assert parts, "The case has no cell."
    notice = re.search(r"# expect-notice: (\w+)", head)
    cells = [Cell(role, source.strip("\n")) for role, source in zip(parts[::2], parts[1::2], strict=True)]
    options = re.search(r"# options: (.*)", head)
    return Case(cells, notice and notice[1], options[1] if options else "")


def load_case(group, name):
    return parse_case((CASES / group / f"{name}.cells").read_text())


def load_kinds(group="kinds"):
    """The cases of a folder that has several to a file, each under a `# %%% name` line."""
    found = {}
    for path in sorted((CASES / group).glob("*.cells")):
        _, *parts = re.split(r"^# %%% (\S+)\n", path.read_text(), flags=re.MULTILINE)
        found.update(zip(parts[::2], map(parse_case, parts[1::2]), strict=True))
    return found


def fail(kernel, case, options=""):
    """Run a case whose isolated cell fails, and return the cell's result and its report."""
    kernel.ok(case.source("setup"))
    result = kernel.run(f"%%isolate {case.options} {options}\n{case.source('isolate')}")
    assert result.error, "The cell did not fail."
    return result, kernel.report()
