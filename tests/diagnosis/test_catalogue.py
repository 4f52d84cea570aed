"""The catalogue is consistent, and each example that is not a cell gets its own entry first."""

import re

import pytest

from ipytriage import parsing
from ipytriage.diagnosis import diagnose
from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.entry import LiveExample

pytestmark = pytest.mark.quick

FAMILIES = """segfault heap-corruption refcount stack-overflow illegal-instruction arithmetic-fault bus-error
cpp-exception native-exit thread-race fork-unsafe deadlock collective-hang worker-died shared-memory
file-descriptors host-oom cuda-oom cuda-assert cuda-illegal-access cuda-library-error library-mismatch
openmp-conflict mps"""
STATIC = [entry for entry in CATALOGUE if not isinstance(entry.example, LiveExample)]
# The remedies of these entries need a cell, a framework or a package, which their short examples do not show.
NO_WORKAROUND = """abort-at-import crash-at-exit cudnn-no-algorithm deadlock-detected gpu-steady-growth
host-huge-request internal-error kernel-not-compiled library-not-loaded page-file peer-gone registered-twice
rendezvous-timeout"""


@pytest.mark.parametrize("entry", STATIC, ids=lambda entry: entry.code)
def test_an_example_gets_its_own_entry_first(entry):
    example = entry.example
    report = diagnose(parsing.read(example) if isinstance(example, str) else example)
    assert [diagnosis.code for diagnosis in report.diagnoses][:1] == [entry.code]
    first = report.diagnoses[0]
    assert first.evidence
    assert bool(first.workarounds) == (bool(entry.remedies) and entry.code not in NO_WORKAROUND.split())
    assert first.workarounds or first.next_step


def test_codes_are_unique_slugs():
    codes = [entry.code for entry in CATALOGUE]
    assert len(set(codes)) == len(codes)
    assert all(re.fullmatch(r"[a-z]+(-[a-z]+)*", code) for code in codes)


def test_every_family_is_covered():
    assert set(FAMILIES.split()) <= {entry.family for entry in CATALOGUE}


def test_an_id_names_one_remedy():
    described = {(r.id, r.title, r.effect, r.cost) for entry in CATALOGUE for r in entry.remedies}
    assert len(described) == len({description[0] for description in described})
