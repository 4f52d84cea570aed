"""The report and the extension, as a user meets them."""

import urllib.error
import urllib.request

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from ..support.cases import load_case
from ..support.text import dedented

WORKER = load_case("zoo", "s04_frame_reader")
CELLS = [
    f"%load_ext ipytriage\n{WORKER.source('setup')}",
    f"%%isolate\n{WORKER.source('isolate')}",
    "print('last')",
]


def visible(place, selector):
    return place.locator(f"{selector}:visible")


def test_crash_expand_insert_and_run(open_notebook):
    book = open_notebook(CELLS, "notebook")  # test_report.py uses the same controls in JupyterLab.
    book.command("notebook:run-all-cells")
    report = visible(book.cells.nth(1), ".ipt-live")
    expect(report).to_contain_text("A worker died: segmentation fault")
    expect(visible(book.page, ".ipt-headline")).to_have_count(1)
    expect(book.cells.nth(2).locator(".jp-OutputArea-output")).to_have_count(0)

    report.get_by_text("All frames").click()
    expect(report.get_by_text("_PyEval_EvalFrameDefault").first).to_be_visible()
    report.get_by_placeholder("Search frames").fill("reader_decode")
    expect(report.get_by_text("_PyEval_EvalFrameDefault")).to_have_count(0)
    report.locator("summary", has_text="Environment").focus()
    book.page.keyboard.press("Enter")
    expect(report.get_by_text("back end")).to_be_visible()

    report.get_by_role("button", name="Copy").first.click()
    report.get_by_role("button", name="Insert cell").first.click()
    expect(book.cells).to_have_count(4)
    assert "num_workers=0" in book.source(2)
    assert book.page.evaluate("navigator.clipboard.readText()") == book.source(2)
    expect(book.cells.nth(2).locator(".jp-OutputArea-output")).to_have_count(0)
    book.command("notebook:run-cell")
    expect(book.cells.nth(2).locator(".jp-OutputArea")).to_contain_text("32256.0")


def test_verify_then_reopen_without_a_kernel(open_notebook):
    book = open_notebook(CELLS)
    book.command("notebook:run-all-cells")
    report = visible(book.cells.nth(1), ".ipt-live")
    report.get_by_role("button", name="Verify", exact=True).first.click()
    report.get_by_role("button", name="Re-run the cell").click()
    expect(report).to_contain_text("Done: 1 proven of 1 tried")
    book.save()

    saved = nbformat.read(book.path, 4)
    assert "failed 5 of 5 runs; with this, 0 of 5" in HTMLExporter().from_notebook_node(saved)[0]
    saved.cells[2].source = "# changed"
    copy = open_notebook(saved)  # This file is untrusted, and has a kernel that knows nothing of the report.
    reopened = visible(copy.page, ".ipt-report")
    expect(reopened).to_contain_text("failed 5 of 5 runs")
    expect(visible(reopened, "img")).to_have_count(1)
    reopened.get_by_role("button", name="Insert cell").first.click()
    expect(copy.cells).to_have_count(4)
    assert "num_workers=0" in copy.source(2)


def test_the_black_box_of_a_killed_kernel(open_notebook):
    killed = dedented("""
        import os, signal
        os.kill(os.getpid(), signal.SIGKILL)
        """)
    book = open_notebook(["%load_ext ipytriage\n%config TriageMagics.protect = False", killed])
    book.command("notebook:run-all-cells")
    report = book.cells.nth(1).locator(".ipt-report")
    expect(report).to_contain_text("SIGKILL")
    expect(report).to_contain_text("the kernel died")
    book.page.locator(".jp-Dialog .jp-mod-accept").click()
    report.get_by_role("button", name="Re-run isolated").click()
    expect(book.cells.nth(1)).to_contain_text("your variables are as they were")


def test_the_route_needs_authentication(server):
    route = f"{server.url}/ipytriage/black-box/any"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        opener.open(route)
    assert opener.open(f"{route}?token=for-tests").read() == b"[]"


def test_locate_and_keep_by_their_buttons(open_notebook):
    case = load_case("zoo", "s09_next_word")
    book = open_notebook(
        [f"%load_ext ipytriage\n{case.source('setup')}", case.source("isolate"), "print('at', step)"]
    )
    book.command("notebook:run-all-cells")
    report = visible(book.cells.nth(1), ".ipt-live")
    report.get_by_role("button", name="Locate").click()
    report.get_by_role("button", name="Re-run the cell").click()
    expect(report).to_contain_text("The cause: line 4 of this cell")
    expect(report).to_contain_text("at step = 32")
    report.get_by_role("button", name="Keep…").click()
    report.get_by_placeholder("Names").fill("lstm step")
    report.get_by_role("button", name="Keep", exact=True).click()
    expect(report).to_contain_text("Kept from the death")
    book.cells.nth(2).locator(".cm-content").click()
    book.command("notebook:run-cell")
    expect(book.cells.nth(2)).to_contain_text("at 39")
