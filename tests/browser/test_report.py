"""The report's controls over a notebook's life: later cells, a reloaded page, a restart and a reopened file."""

import re

import nbformat
from playwright.sync_api import expect

from ..support.processes import CRASH
from ..support.text import dedented

LOAD = "%load_ext ipytriage"
FIRST, SECOND = f"first = 1\n{CRASH}", f"second = 2\n{CRASH}"
GONE = "controls ended with its kernel"
SHOW_REPORT = dedented("""
    import ipytriage
    ipytriage.explain('Killed')
    %triage
    """)
ENDLESS = dedented("""
    %%isolate
    import time
    time.sleep(600)
    """)
# Of its two workarounds, Verify proves the second, which then comes first.
TWO_CARDS = """
import ctypes, dataclasses, ipytriage
from ipytriage.report import Workaround

diagnosis, *_ = ipytriage.last().diagnoses
cards = Workaround("a", "The same again", "%%isolate\\nctypes.string_at(8)"), Workaround("b", "Skip it", "%%isolate\\npass")
report = dataclasses.replace(ipytriage.last(), diagnoses=(dataclasses.replace(diagnosis, workarounds=cards),))
ipytriage.explain(report.to_json())
%triage
"""


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def rerun(place, name):
    button(place, name).first.click()
    button(place, "Re-run the cell").click()


def saved_text(book):
    book.save()
    outputs = [output for cell in nbformat.read(book.path, 4).cells for output in cell.outputs]
    return " ".join(output.get("data", {}).get("text/html", "") for output in outputs)


def restart(book):
    book.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")


def test_an_older_report_still_works(open_notebook):
    book = open_notebook([f"{LOAD}\n%isolate on", FIRST, SECOND, "print(1)", "typo", "%triage restart", ""])
    _, older, newer, *_ = [book.run(index) for index in range(6)]
    command = older.locator(".ipt-live").get_by_text("%triage apply 1").inner_text()
    book.cells.nth(6).locator(".cm-content").fill(command)
    book.run(6)
    expect(book.cells).to_have_count(8)
    assert "first = 1" in book.source(7)

    rerun(older, "Minimize")
    minimal = older.locator(".ipt-live .ipt-workaround", has_not_text="%triage apply")
    button(minimal, "Copy").click()
    button(minimal, "Insert cell").click()
    expect(book.cells).to_have_count(9)
    assert "string_at(8)" in book.source(2) and "first" not in book.source(2)
    assert book.page.evaluate("navigator.clipboard.readText()") == book.source(2)
    newer = book.cells.nth(3)
    expect(button(newer, "Minimize")).to_be_visible()
    expect(newer).not_to_contain_text("The least that still fails")


def test_a_cards_status_search_enter_and_double_clicks(open_notebook):
    book = open_notebook([LOAD, f"losses = [0.5] * 1000\n{CRASH}", TWO_CARDS])
    _, original = book.run(0), book.run(1)
    button(original, "Keep…").click()
    original.get_by_placeholder("Names").press("Enter")
    expect(original).to_contain_text("Kept from the death: losses")

    cell = book.run(2)
    expect(original).to_contain_text("controls have moved")
    expect(original.locator(".ipt-headline")).to_be_visible()
    cards = cell.locator(".ipt-live .ipt-workaround")
    rerun(cards.filter(has_text="Skip it"), "Verify")
    expect(cards.first).to_contain_text(re.compile("1. Skip it.*proven"))
    expect(cards.first.get_by_role("status")).to_contain_text("proven")
    rerun(cards.last, "Verify")
    expect(cards.last).to_contain_text("did not help")
    expect(cards.last).not_to_contain_text("avoids the bug")

    stacks = cell.locator(".ipt-live .ipt-thread .ipt-frames").first
    offset = re.search(r"\+0x\w+", stacks.inner_text())[0]
    cell.get_by_placeholder("Search frames").fill(offset)
    expect(stacks).not_to_contain_text("this cell")
    expect(stacks).to_contain_text(offset)

    button(cell, "Export").click()
    cell.get_by_placeholder("File name").select_text()
    book.page.keyboard.type("typed quickly.html\n")
    expect(cell).to_contain_text(re.compile(r"Wrote .*typed quickly\.html"))
    assert (book.server.folder / "typed quickly.html").exists()

    book.page.set_viewport_size({"width": 1280, "height": 500})  # So that the new cell has to be scrolled to.
    book.page.evaluate("clicks = []; document.addEventListener('click', event => clicks.push(event.detail))")
    button(cards.first, "Insert cell").dblclick(delay=100)
    expect(book.cells).to_have_count(4)
    assert book.page.evaluate("clicks") == [1]


def test_results_are_saved_after_a_reload_and_controls_end_with_the_kernel(open_notebook):
    book = open_notebook([LOAD, FIRST, ENDLESS])
    _, cell = book.run(0), book.run(1)
    book.save()
    book.open()
    rerun(cell, "Minimize")
    expect(cell.locator(".ipt-report:not(.ipt-live)")).to_contain_text("The least that still fails")
    book.open()  # The file does not have that result yet.
    expect(cell.locator(".ipt-report:not(.ipt-live)")).to_contain_text("The least that still fails")
    assert "The least that still fails" in saved_text(book)

    book.start(2)
    expect(book.cells.nth(2)).to_contain_text("isolated, ")
    book.save()
    with_kernel = book.path.read_text()
    restart(book)
    expect(cell.locator(".ipt-kernel-gone")).to_contain_text(GONE)
    expect(button(cell, "Minimize")).to_have_count(0)
    expect(button(cell, "Insert cell").last).to_be_visible()
    assert "isolated, " not in saved_text(book)

    book.path.write_text(with_kernel)
    book.open()
    expect(cell.locator(".ipt-kernel-gone")).to_contain_text(GONE)
    expect(book.page.locator(".jp-Notebook")).not_to_contain_text(re.compile("model not found|isolated, "))
    assert not book.page.evaluate("window.jupyterapp.shell.currentWidget.model.dirty")


def test_controls_end_when_the_kernel_dies(open_notebook):
    book = open_notebook([LOAD, f"{SHOW_REPORT}\n{CRASH}", "%config TriageMagics.protect = False", CRASH])
    _, cell, _ = [book.run(index) for index in range(3)]
    expect(cell.locator(".ipt-kernel-gone")).to_have_count(1)  # The crash has rolled back the first report.
    expect(button(cell, "Minimize")).to_be_visible()
    book.start(3)
    expect(cell.locator(".ipt-kernel-gone")).to_have_count(2)
    expect(book.cells.nth(3).locator(".ipt-report")).to_contain_text("the kernel died")
    expect(book.cells.nth(3)).not_to_contain_text(re.compile("%triage (apply|locate|minimize)"))
