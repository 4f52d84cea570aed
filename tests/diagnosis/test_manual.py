"""The pages about diagnoses are what the catalogue generates, and their links lead somewhere."""

import re
import sys

import pytest

from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.manual import COMMAND, pages

from ..support.limits import ROOT
from ..support.processes import run_program

pytestmark = pytest.mark.quick

DOCS = ROOT / "docs"


def pages_in(folder):
    paths = [folder / "diagnoses.md", *folder.glob("diagnoses/*")]
    return {str(path.relative_to(folder)): path.read_text("utf-8") for path in paths}


def generate(*arguments):
    return run_program(sys.executable, "-m", "ipytriage.diagnosis.manual", *arguments)


def test_the_pages_are_current():
    assert pages_in(DOCS) == pages(), f"Run `{COMMAND}`, and delete the page of any family that is gone."


def test_the_command_prints_the_index_or_writes_every_page(tmp_path):
    assert generate().stdout == pages()["diagnoses.md"]
    assert generate("--write", tmp_path / "docs").returncode == 0
    assert pages_in(tmp_path / "docs") == pages()
    refused = generate("--write", tmp_path / "docs/diagnoses.md")
    assert refused.returncode == 2 and "cannot write" in refused.stderr


def test_the_index_leads_to_every_code_and_no_link_is_broken():
    reached = set()
    for name, text in pages().items():
        for path, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", text):
            headings = re.findall(r"^#+ (.*)", ((DOCS / name).parent / path).read_text("utf-8"), re.MULTILINE)
            assert anchor in ("", *(heading.lower().replace(" ", "-") for heading in headings)), name
            reached.add(anchor)
    assert reached >= {entry.code for entry in CATALOGUE}
