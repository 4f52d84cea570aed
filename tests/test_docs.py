"""The manual's examples run, and its links and tables match the product."""

import re

import pytest

from ipytriage import Report
from ipytriage.experiments.odds import MOST_RUNS, rules_out_luck
from ipytriage.report import Baseline

from .support.limits import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The examples in docs/diagnoses/ are the catalogue's, which has its own tests.
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text() and "diagnoses" not in page.parts]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```output\n(.*?)```)?", re.DOTALL)


def comparable(text):
    """Line breaks follow the width of the screen, and addresses the build of a library."""
    return re.sub(r"0x[0-9a-f]+", "0x", " ".join(text.split()))


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.quick
def test_the_examples_run(kernel, page):
    """An `output` block after an example holds parts of its real output, in order, with `…` between them."""
    for example, output in EXAMPLE.findall(page.read_text()):
        result = kernel.run(example)
        assert result.error == ("CellCrashed" if "# Crashes" in example else None), example + result.traceback
        rest = comparable(result.added_text + (result.value or ""))
        for part in filter(None, map(comparable, output.split("…"))):
            assert part in rest
            rest = rest.partition(part)[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.quick
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert re.search(
                rf"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.MULTILINE | re.IGNORECASE
            )


@pytest.mark.quick
def test_every_key_of_the_report_is_described():
    page = (ROOT / "docs/report.md").read_text()
    assert [key for key in Report().to_dict() if f"`{key}`" not in page] == []


def test_the_number_of_runs_that_the_manual_gives():
    proofs = [[f for f in range(n) if rules_out_luck(Baseline(n, f), n)] for n in range(1, MOST_RUNS + 1)]
    fewest = [failures[0] for failures in proofs if failures]
    assert f"{min(fewest)} to {max(fewest)} failures" in (ROOT / "docs/workarounds.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.quick
def test_the_source_files_that_it_names_exist(page):
    for path in re.findall(r"`((?:[a-z_]+/)+(?:\w+\.py)?)`", page.read_text()):
        assert (ROOT / path).exists() or any(ROOT.glob(f"[il]*/**/{path}")), path
