"""The shield, the black box's report and the plot, in a real JupyterLab."""

import nbformat
import pytest
from playwright.sync_api import expect

from ..kernel.test_tracebacks import WORKER_DIES
from ..support.processes import CRASH
from ..support.text import dedented
from .conftest import METADATA

UNPROTECTED = "%load_ext ipytriage\n%config TriageMagics.protect = False"
GROWS = """\
%%isolate --memory-limit 400M
import time

kept = []
while True:
    kept.append(b"x" * 2**23)
    time.sleep(0.02)
"""
# This lists the labels that are too small, outside the plot, or on top of another.
UNREADABLE = """plot => {
    const frame = plot.getBoundingClientRect(), texts = document.createTreeWalker(plot, NodeFilter.SHOW_TEXT);
    const labels = [];
    while (texts.nextNode()) {
        const range = document.createRange();
        range.selectNode(texts.currentNode);
        labels.push({text: texts.currentNode.data, box: range.getBoundingClientRect()});
    }
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const isBad = ({box}) => box.height < 11 || box.left < frame.left - 1 || box.right > frame.right + 1
        || labels.some(other => other.box !== box && meet(box, other.box));
    return labels.filter(label => label.text.trim() && isBad(label)).map(label => label.text);
}"""


def outputs(book, index):
    return book.cells.nth(index).locator(".jp-OutputArea")


def dialog(book):
    return book.page.locator(".jp-Dialog")


def await_black_box(book, index):
    report = book.cells.nth(index).locator(".ipt-report")
    expect(report).to_contain_text("the kernel died")
    dialog(book).locator(".jp-mod-accept").click()
    expect(dialog(book)).to_have_count(0)
    return report


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_the_shield_gives_the_focus_back_and_follows_the_text(open_notebook, app):
    book = open_notebook([CRASH], app)
    keys, shield = book.page.keyboard, book.page.locator("jp-button[data-command='ipytriage:toggle-isolate']")

    def expect_source(source):
        expect(shield).to_have_attribute("aria-pressed", str(source != CRASH).lower())
        assert book.source(0) == source

    book.cells.first.locator(".cm-content").click()
    shield.click()
    expect_source(f"%%isolate\n{CRASH}")
    # The editor still highlights the body as Python.
    expect(book.cells.first.locator(".cm-line").nth(1).locator("span").first).to_have_text("import")
    keys.press("Control+z")
    expect_source(CRASH)
    keys.press("Control+Home")
    keys.insert_text("%%isolate --timeout 60\n")
    expect_source(f"%%isolate --timeout 60\n{CRASH}")
    keys.press("Shift+ArrowUp")
    keys.press("Delete")
    expect_source(CRASH)

    shield.click()
    keys.press("Shift+Enter")
    expect(outputs(book, 0)).to_contain_text("CellCrashed")
    assert book.source(0) == f"%%isolate\n{CRASH}"
    book.cells.first.locator(".cm-content").click()
    shield.click()
    expect_source(CRASH)


def test_a_breakpoint_stops_an_isolated_cell_on_its_line(open_notebook):
    source = dedented("""
        %%isolate
        early = 4100 + 1
        late = early + 1
        print(late)
        """)
    book = open_notebook(["%load_ext ipytriage", source])
    book.run(0)
    bug = book.page.locator(".jp-DebuggerBugButton")
    bug.click()
    expect(bug).to_have_attribute("aria-pressed", "true")
    book.command("debugger:show-panel")
    cell = book.cells.nth(1)
    cell.locator(".cm-content").click()
    gutter, line = cell.locator(".cm-breakpoint-gutter").first, cell.locator(".cm-line").nth(2)
    expect(gutter).to_be_visible()
    book.page.mouse.click(gutter.bounding_box()["x"] + 5, line.bounding_box()["y"] + 8)
    expect(book.page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    book.start(1)
    expect(cell.locator(".jp-DebuggerEditor-highlight")).to_have_text("late = early + 1")
    book.command("debugger:continue")
    expect(outputs(book, 1)).to_contain_text("4102")


def test_the_report_stands_above_the_traceback_and_both_count_as_the_editor_does(open_notebook):
    book = open_notebook(["%load_ext ipytriage", f"%%isolate\n{WORKER_DIES}"])
    book.command("notebook:run-all-cells")
    report, traceback = (outputs(book, 1).locator(one) for one in (".ipt-live", "[data-mime-type$='stderr']"))
    expect(report).to_contain_text("line 5 of this cell")
    expect(traceback).to_contain_text("> 10 raise ConnectionResetError")
    assert report.bounding_box()["y"] < traceback.bounding_box()["y"]


def test_a_rerun_asks_before_it_runs_the_cells_above(open_notebook, tmp_path):
    log = tmp_path / "log"
    setup = dedented(f"""
        import ctypes
        address = 8
        print('setup', file=open({str(log)!r}, 'a'), flush=True)
        """)
    skipped = f"print('skipped', file=open({str(log)!r}, 'a'), flush=True)"
    book = open_notebook([UNPROTECTED, setup, skipped, "ctypes.string_at(address)"])
    for index in (0, 1, 3):
        book.start(index)
    report = await_black_box(book, 3)
    for words in ("SIGSEGV", "line 1 of this cell", "protection is off"):
        expect(report).to_contain_text(words)
    assert "%triage" not in report.text_content()

    report.get_by_role("button", name="Re-run isolated").click()
    expect(dialog(book)).to_contain_text("address, ctypes")
    book.page.screenshot(path=tmp_path / "question.png")
    dialog(book).get_by_role("button", name="Cancel").click()
    expect(dialog(book)).to_have_count(0)
    assert (book.source(3), log.read_text()) == ("ctypes.string_at(address)", "setup\n")

    report.get_by_role("button", name="Re-run isolated").click()
    dialog(book).get_by_role("button", name="Run 2 cells above first").click()
    expect(outputs(book, 3)).to_contain_text("CellCrashed")
    assert log.read_text() == "setup\nsetup\n"
    earlier = outputs(book, 3).locator("summary", has_text="the kernel died")
    expect(earlier).to_be_visible()
    book.page.screenshot(path=tmp_path / "rerun.png")
    earlier.click()
    expect(report.first).to_be_visible()


def test_the_report_outlasts_a_rerun_that_finishes_and_the_commands_know_it(open_notebook, tmp_path):
    once = dedented(f"""
        import os
        if not os.path.exists({str(tmp_path / "once")!r}):
            os.mkdir({str(tmp_path / "once")!r})
            {CRASH}
        print('survived' * 2)
        """)
    book = open_notebook([UNPROTECTED, once, "%load_ext ipytriage\n%triage export death.md"])
    book.start(0)
    book.start(1)
    report = await_black_box(book, 1)
    book.start(2)
    expect(outputs(book, 2)).to_contain_text("death.md")
    expect(outputs(book, 2).locator(".ipt-report")).to_have_count(0)
    assert "SIGSEGV" in (book.server.folder / "death.md").read_text()

    report.get_by_role("button", name="Re-run isolated").click()
    expect(outputs(book, 1)).to_contain_text("survivedsurvived")
    expect(report).to_be_visible()


def test_an_untrusted_notebooks_button_asks_first(open_notebook):
    html = '<div class="ipt-report"><button class="ipt-rerun">Next page</button>'
    html += '<img src="data:," onerror="window.ran = true"></div>'
    tag = {"ipytriage": {"kind": "report"}}
    output = nbformat.v4.new_output("display_data", {"text/html": html}, metadata=tag)
    cell = nbformat.v4.new_code_cell("print(6 * 7)", outputs=[output])
    book = open_notebook(nbformat.v4.new_notebook(cells=[cell], metadata=METADATA))
    book.page.get_by_role("button", name="Next page").click()
    expect(dialog(book)).to_contain_text("not trusted")
    dialog(book).get_by_role("button", name="Run this cell").click()
    expect(outputs(book, 0)).to_contain_text("42")
    expect(outputs(book, 0).locator("img")).to_have_count(1)
    expect(outputs(book, 0).locator("img[onerror]")).to_have_count(0)


def test_the_plot_can_be_read_in_a_narrow_pane(open_notebook, tmp_path):
    def check(book, name):
        book.page.set_viewport_size({"width": 430, "height": 1500})
        plot = book.page.locator(".ipt-chart:visible")
        for label in ("Host", "--memory-limit 400", "peak", "0 MiB", "0 s"):
            expect(plot).to_contain_text(label)
        plot.screenshot(path=tmp_path / f"{name}.png")
        assert plot.bounding_box()["width"] < 430
        assert plot.evaluate(UNREADABLE) == []

    book = open_notebook(["%load_ext ipytriage", GROWS], "notebook")
    book.command("notebook:run-all-cells")
    expect(book.page.locator(".ipt-live:visible")).to_have_count(1)
    check(book, "live")
    book.save()
    saved = nbformat.read(book.path, 4)
    saved.cells[0].source = "# Changed, so that the notebook is untrusted."
    copy = open_notebook(saved, "notebook")
    check(copy, "untrusted")
    expect(copy.page.locator(".ipt-report style")).to_have_count(0)
