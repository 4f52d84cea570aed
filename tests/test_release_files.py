"""A report that an earlier release saved still opens whole. tests/browser opens that release's notebook."""

import html
import json
import re

import pytest

from ipytriage import Report, explain, views

from .support.limits import ROOT
from .support.processes import ipytriage

pytestmark = pytest.mark.quick

RELEASE = ROOT / "tests/released/33e3866"
FILE = RELEASE / "report.json"
STORED = json.loads(FILE.read_text(encoding="utf-8"))
WORKAROUNDS = [one for diagnosis in STORED["diagnoses"] for one in diagnosis["workarounds"]]
SHOWN = [
    "Segmentation fault in line 3",
    "data = pickle.dumps(chain)",
    "memo_get",
    "The thread ran out of stack",
    "is on the stack 40,245 times",
    *(workaround["title"] for workaround in WORKAROUNDS),
    "proven",
    # That release kept the unchanged cell's counts only for the whole report, and not for each workaround.
    "Unchanged, the cell failed 5 of 5 runs; with this, 0 of 5",
    "chain, pickle",  # The minimal cell needs these variables.
    "21.9 MiB",
    "3.11.7",
]


def values(data, path=()):
    """Each scalar and empty container in the JSON, under its path."""
    if not (isinstance(data, (dict, list)) and data):
        return {path: data}
    parts = data.items() if isinstance(data, dict) else enumerate(data)
    return {inner: value for key, part in parts for inner, value in values(part, (*path, key)).items()}


def assert_whole(read):
    stored, found = values(STORED), values(read)
    assert len(stored) > 400
    assert {path: found.get(path, "missing") for path in stored} == stored


def assert_shown(text):
    text = " ".join(text.split())
    assert [words for words in SHOWN if words not in text] == [], text


def without_tags(page):
    return html.unescape(re.sub(r"<[^>]*>", "", page))


def test_every_stored_value_is_read():
    assert_whole(Report.from_dict(STORED).to_dict())
    assert_whole(explain(FILE.read_bytes()).to_dict())


@pytest.mark.parametrize(
    "render",
    [views.render_text, views.render_markdown, lambda report: without_tags(views.render_html(report))],
    ids=["text", "markdown", "html"],
)
def test_each_view_shows_it(render):
    assert_shown(render(Report.from_dict(STORED)))


def test_the_command_line_shows_it():
    assert_shown(ipytriage("explain", FILE).stdout)
    assert_whole(json.loads(ipytriage("explain", "--json", FILE).stdout))


def test_the_magic_shows_it_and_its_workaround_works(kernel):
    result = kernel.ok(f"%triage explain '{FILE}'")
    saved, controls = (output["data"] for output in result.added)
    assert_shown(saved["text/plain"])
    assert_shown(without_tags(saved["text/html"]))
    assert "application/vnd.jupyter.widget-view+json" in controls
    assert_whole(kernel.report())

    cells = [kernel.ok(f"%triage apply {number}").reply["payload"][0]["text"] for number in (1, 2, 3)]
    assert cells == [workaround["cell"] for workaround in WORKAROUNDS]
    notebook = json.loads((RELEASE / "notebook.ipynb").read_text(encoding="utf-8"))
    kernel.ok("".join(notebook["cells"][0]["source"]))
    assert kernel.ok(cells[0]).stdout == "<chain> & 'links' True\n"
