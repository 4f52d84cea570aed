"""Each known signature has a paste in signatures/, under a `=== code` line. They are model-written."""

import re
from collections import Counter
from pathlib import Path

import pytest

from ipytriage import explain
from ipytriage.diagnosis import ranking
from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.signatures import SIGNATURES, entries_in

from ..support.limits import ROOT
from .advice import advice

pytestmark = pytest.mark.quick

PASTES = [
    paste
    for path in sorted((Path(__file__).parent / "signatures").glob("*.txt"))
    for paste in re.findall(r"^=== (not )?(\S+)\n((?:(?!=== ).*\n)*)", path.read_text("utf-8"), re.MULTILINE)
]
REMEDIES = {entry.code: entry.remedies for entry in SIGNATURES}


@pytest.mark.parametrize(("denied", "code", "text"), PASTES, ids=[f"{no}{code}" for no, code, _ in PASTES])
def test_a_paste_gets_its_signature_first_and_a_near_miss_does_not(denied, code, text):
    diagnoses = explain(text).diagnoses
    codes = [diagnosis.code for diagnosis in diagnoses]
    assert code not in codes if denied else codes[:1] == [code], codes
    assert denied or advice(diagnoses[0]), "the platform has ruled out the whole fix"
    if not denied and REMEDIES[code]:
        assert [(one.id, bool(one.shell)) for one in diagnoses[0].workarounds] == [(code, True)]


def test_the_pastes_name_only_signatures_that_exist():
    assert {code for _, code, _ in PASTES} <= {entry.code for entry in SIGNATURES}


def test_every_signature_has_a_paste_a_public_source_and_a_known_family():
    pasted = {code for denied, code, _ in PASTES if not denied}
    families = {entry.family for entry in CATALOGUE}
    assert SIGNATURES
    for entry in SIGNATURES:
        assert entry.code in pasted and entry.source.startswith("https://"), entry.code
        assert entry.family in families, entry.code


def test_no_code_is_used_twice():
    counts = Counter(entry.code for entry in (*SIGNATURES, *CATALOGUE))
    assert [code for code, count in counts.items() if count > 1] == []


def manual_row():
    return re.search(r"```ini\n(.*?)```", (ROOT / "docs/traces.md").read_text("utf-8"), re.DOTALL)[1]


def test_the_five_lines_of_the_manual_make_a_diagnosis(monkeypatch):
    assert len(manual_row().splitlines()) == 5
    monkeypatch.setattr(ranking, "SIGNATURES", tuple(entries_in(manual_row())))
    (only,) = explain("tilegrid: index version 7 is not supported\nAborted (core dumped)").diagnoses
    assert (only.code, only.family, only.confidence) == ("tilegrid-stale-index", "library-mismatch", "likely")
    assert only.next_step.startswith("Delete the index") and only.source.endswith("/issues/7")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (": library-mismatch", "", "its heading is not"),
        ("message =", "with =", "neither a message nor a frame"),
        ("fix =", "remedy =", "it has no fix, and remedy is no key"),
        ("source =", "on = beos\nsource =", "beos is no platform"),
        ("source =", "confidence = sure\nsource =", "sure is no confidence"),
    ],
)
def test_a_malformed_row_is_named_with_its_fault(old, new, fault):
    with pytest.raises(ValueError, match=rf"tilegrid\.stale-index.*{fault}"):
        list(entries_in(manual_row().replace(old, new)))
