"""Short pastes: in pastes.txt under a `=== family` line, and in cases/pastes with their causes.

The labels are model-labelled.
"""

import json
import re
from pathlib import Path

import pytest

from ipytriage import explain

from .advice import full_text

pytestmark = pytest.mark.quick

PASTES = re.findall(
    r"^=== (\S+)\n((?:(?!=== ).*\n)*)", (Path(__file__).parent / "pastes.txt").read_text(), re.MULTILINE
)


@pytest.mark.parametrize(
    ("family", "text"), PASTES, ids=[f"{n}-{family}" for n, (family, _) in enumerate(PASTES)]
)
def test_the_first_family(family, text):
    assert next((diagnosis.family for diagnosis in explain(text).diagnoses), "none") == family


FOLDER = Path(__file__).parents[1] / "cases" / "pastes"
CASES = json.loads((FOLDER / "index.json").read_text())


def test_every_paste_is_read():
    assert len(PASTES) == (Path(__file__).parent / "pastes.txt").read_text().count("\n=== ") + 1
    assert sorted(case["file"] for case in CASES) == sorted(path.name for path in FOLDER.glob("*.txt"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_the_real_cause(case):
    report = explain((FOLDER / case["file"]).read_bytes())
    first, everything = report.diagnoses[0], "\n".join(map(full_text, report.diagnoses)).lower()
    assert first.family in (case["family"], *case["also_ok"])
    assert any(words in full_text(first).lower() for words in case["must_say"] or [""]), full_text(first)
    assert [words for words in case["must_not_say"] if words in everything] == []
    assert sum(len(thread.frames) for thread in report.threads) >= case.get("frames_min", 0)
    assert report.signal == case.get("signal", report.signal)
    assert len(report.diagnoses) == 1, everything
