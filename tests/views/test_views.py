"""Each form of the report: what it says, how large it is, and that the program's text stays text."""

import base64
import io
import json
import re
import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib as mpl
import pytest
from nbconvert.filters import markdown2html
from PIL import Image

from ipytriage import explain, views
from ipytriage.report import Frame, Thread
from ipytriage.views.page import background

from ..support.text import dedented
from .reports import cell_frame, filled_with, gpu_out_of_memory, native, segfault, verified

pytestmark = pytest.mark.quick

HOSTILE = [
    '"><marquee onstart=alert(1)>x</marquee>',
    "</div></details><marquee>",
    dedented("""
        ```
        <marquee>
        ```` [a](http://b) ![c](d)
        """),
    "`<marquee>` $x$ \\$ \x1b]0;title\x07\x1b[2J \ud800",
]


def elements(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.extend([name, *dict(attributes)])
    parser.feed(html)
    return set(found)


@pytest.mark.parametrize("text", HOSTILE)
def test_the_programs_text_stays_text(text):
    report = filled_with(text)
    html, markdown = views.render_html(report), views.render_markdown(report)
    assert "marquee" in html and "marquee" in markdown
    assert not {"marquee", "onstart"} & elements(html)
    assert not {"marquee", "onstart", "img"} & elements(markdown2html(markdown))
    assert 'http://b"' not in markdown2html(markdown)
    assert "\x1b" not in views.render_text(report, color=False).encode().decode()


def test_the_headline_counts_lines_as_the_editor_does():
    assert (
        views.headline(segfault())
        == "Segmentation fault in line 5 of this cell; your variables are as they were"
    )


def test_counts_are_shown():
    assert "Unchanged, the cell failed 5 of 5 runs; with this, 0 of 5." in views.render_text(
        verified(segfault()), width=200
    )


@pytest.mark.parametrize(("threads", "depth"), [(200, 120), (1, 50_000)])
def test_a_huge_report_is_under_a_megabyte(threads, depth):
    def frames(number):
        python = (
            Frame("python", f"f{number}_{i}", "/a.py", i, "x = 1", user=True) for i in range(depth // 2)
        )
        return (*(native(f"n{number}_{i}" * 9) for i in range(depth // 2)), *python, cell_frame())

    report = segfault(threads=tuple(Thread(f"t{n}", 1, n, n == 0, frames(n)) for n in range(threads)))
    assert 2 * len(views.render_html(report)) + len(views.render_text(report)) < 10**6


def test_text_respects_the_width_and_no_color(monkeypatch):
    assert max(map(len, views.render_text(gpu_out_of_memory(), width=100, color=False).splitlines())) <= 100
    assert "\x1b[" in views.render_text(segfault(), color=True)
    monkeypatch.setenv("NO_COLOR", "1")
    assert not views.wants_color(type("Terminal", (), {"isatty": lambda self: True})())


def test_the_plot_names_its_peak_and_leaves_matplotlib_alone():
    before = dict.copy(mpl.rcParams)
    reading = " ".join(re.findall(r'alt="([^"]*)"', views.render_html(gpu_out_of_memory())))
    assert all(part in reading for part in ("GPU 0", "GPU 1", "Host", "losses.append(loss)"))
    assert dict.copy(mpl.rcParams) == before
    assert "GPU" not in views.render_html(segfault())


def test_the_sketch_rises_with_the_memory():
    (data,) = re.findall(r'base64,([^"]*)"', background.picture(segfault(), quick=True))
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    first, last = (image.crop((x, 0, x + 1, image.height)).getbbox()[1] for x in (0, image.width - 1))
    assert last <= 1 and first == pytest.approx(image.height * (1 - 200 / 264), abs=2)


def test_the_timeline_is_text_if_nothing_can_draw_it(monkeypatch):
    for module in ("PIL", "ipytriage.views.plot"):
        monkeypatch.setitem(sys.modules, module, None)
    shown = background.picture(segfault())
    assert "<img" not in shown and "█" in shown and "peak 264 MiB" in shown


@pytest.mark.parametrize("suffix", [".md", ".html", ".json"])
def test_export_leaves_out_what_is_private(tmp_path, suffix):
    token = "hf_" + "aB3" * 11
    frame = replace(cell_frame(), locals={"patient": "Confidential"})
    report = segfault(threads=(Thread("t", 1, 1, True, (frame,)),), output=(f"/home/someone/a.py: {token}",))
    text = views.export(report, tmp_path / f"r{suffix}").read_text()
    assert [secret for secret in (token, "someone", "Confidential") if secret in text] == []
    assert "SIGSEGV" in text
    with pytest.raises(views.ExportError, match="already exists"):
        views.export(report, tmp_path / f"r{suffix}", private=True)


def test_an_exported_report_opens_whole(tmp_path):
    report = verified(segfault())
    saved = views.export(report, tmp_path / "r.json", private=True).read_text()
    assert explain(saved) == report == explain(json.dumps(json.loads(saved), sort_keys=True).encode("utf-16"))


def test_a_new_report_closes_the_last_ones_widgets(kernel):
    count = "len(get_ipython().kernel.comm_manager.comms)"
    kernel.run("""
        %%isolate
        import os
        os.abort()
        """)
    first = kernel.evaluate(count)
    for _ in range(2):
        kernel.ok("%triage")
    assert 0 < first == kernel.evaluate(count) < 80
