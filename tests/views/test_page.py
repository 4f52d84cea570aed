"""What a card claims, the commands that a report names, and the search of its stacks."""

import html
import re
from dataclasses import replace

import pytest

from ipytriage import views
from ipytriage.report import Frame, Thread, Verified
from ipytriage.views.folding import Selection
from ipytriage.views.page import stacks

from .reports import native, segfault

pytestmark = pytest.mark.quick


def lines_on_screen(markup):
    """Each line's text, without the numbers beside code."""
    markup = re.sub(r'<span class="ipt-gutter".*?</span>', "", markup)
    lines = re.split(r"</div>|</summary>", re.sub(r'(?=<span class="ipt-(value|chip))', " ", markup))
    return {" ".join(html.unescape(re.sub(r"<[^>]*>", "", line)).split()) for line in lines} - {""}


def with_diagnosis(report, **fields):
    return replace(report, diagnoses=(replace(report.diagnoses[0], **fields),))


@pytest.mark.parametrize("level", ["key", "mine", "python", "all"])
def test_search_finds_every_line_and_word_on_screen(level):
    frames = (
        Frame("native", address=0xABC0),
        Frame("native", "f(int)", "/src/a.cpp", 12, library="/lib/liba.so", offset=0x77, build_id="c0ffee"),
        *[native("recurse")] * 9,
    )
    report = segfault(threads=(*segfault().threads, Thread("loader", 11, 20, frames=frames, role="worker")))
    lines = lines_on_screen(stacks.threads(report, Selection(level)))
    assert "f a.cpp:12, liba.so+0x77" in lines
    for text in lines | {word for line in lines for word in line.split()}:
        found = lines_on_screen(stacks.threads(report, Selection(level, text.upper())))
        assert [line for line in found if text.casefold() in line.casefold() and "No frame" not in line], text


def test_search_leaves_out_the_rest():
    found = stacks.threads(segfault(), Selection(search="libgomp.so.1+0x1a2b"))
    assert "gomp_thread_start" in found and "libc.so" not in found and "MainThread" not in found
    assert "No frame mentions" in stacks.threads(segfault(), Selection(search="0xfeed"))


def test_a_workaround_that_did_not_help_claims_nothing():
    card = replace(segfault().workarounds[0], effect="fixes")
    assert "fixes the bug" in views.render_html(with_diagnosis(segfault(), workarounds=(card,)))
    card = replace(card, verified=Verified(5, 0, "failed"))
    shown = views.render_html(with_diagnosis(segfault(), workarounds=(card,)))
    assert "did not help" in shown and "fixes the bug" not in shown


def test_the_saved_minimal_cell_can_be_inserted():
    shown = views.render_html(segfault(diagnoses=(), minimal_cell="%%isolate\nboom()"))
    assert "Insert cell" in shown and "Copy" in shown
