import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipytriage.report import Diagnosis, Frame, Report, ReportFormatError, Thread, Workaround

pytestmark = pytest.mark.quick

frames = st.builds(
    Frame,
    function=st.none() | st.text(),
    line=st.none() | st.integers(),
    user=st.booleans(),
    locals=st.dictionaries(st.text(), st.text(), max_size=2),
)
threads = st.builds(Thread, culprit=st.booleans(), frames=st.lists(frames, max_size=3).map(tuple))
reports = st.builds(Report, cell=st.none() | st.text(), threads=st.lists(threads, max_size=3).map(tuple))


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(reports)
def test_a_report_survives_json(report):
    assert Report.from_dict(json.loads(report.to_json())) == report


def test_the_contracted_keys_are_there():
    contract = "version outcome state cell signal exit_code message exception threads diagnoses baseline"
    contract += " memory environment notices backend minimal_cell"
    assert set(contract.split()) <= Report().to_dict().keys()


def test_unknown_keys_are_ignored():
    assert Report.from_dict({"version": 1, "outcome": "hung", "later": 3}) == Report(outcome="hung")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "not an ipytriage report"),
        ({"version": 2}, "Upgrade"),
        ({"version": 1, "threads": [{"frames": [{"kind": "python", "line": "7"}]}]}, r"frames\[0\].line"),
    ],
)
def test_bad_data_is_named(data, words):
    with pytest.raises(ReportFormatError, match=words):
        Report.from_dict(data)


def test_the_user_frame_is_the_culprits_before_any_other():
    mine, other = Frame("python", "mine", user=True), Frame("python", "other", user=True)
    culprit = Thread(culprit=True, frames=(Frame("native", "free"), mine))
    assert Report(threads=(Thread(frames=(other,)), culprit)).user_frame == mine


def test_a_workaround_of_two_diagnoses_is_listed_once():
    first, second = Workaround("a", "A"), Workaround("b", "B")
    diagnoses = [Diagnosis("x", "segfault", "X", workarounds=found) for found in [(first,), (second, first)]]
    assert Report(diagnoses=tuple(diagnoses)).workarounds == (first, second)
