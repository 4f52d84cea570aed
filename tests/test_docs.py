"""The manual's examples run, and its links and tables match the product."""

import re

import pytest

from ipytriage import Report
from ipytriage.experiments.odds import MOST_RUNS, rules_out_luck
from ipytriage.report import Baseline

from .support.limits import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The examples in diagnoses.md are the catalogue's, which has its own tests.
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text() and page.name != "diagnoses.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(kernel, page):
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        result = kernel.run(example)
        assert result.error == ("CellCrashed" if "# Crashes" in example else None), example + result.traceback


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert re.search(
                rf"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.MULTILINE | re.IGNORECASE
            )


def test_every_key_of_the_report_is_described():
    page = (ROOT / "docs/report.md").read_text()
    assert [key for key in Report().to_dict() if f"`{key}`" not in page] == []


def test_the_number_of_runs_that_the_manual_gives():
    proofs = [[f for f in range(n) if rules_out_luck(Baseline(n, f), n)] for n in range(1, MOST_RUNS + 1)]
    fewest = [failures[0] for failures in proofs if failures]
    assert f"{min(fewest)} to {max(fewest)} failures" in (ROOT / "docs/workarounds.md").read_text()
