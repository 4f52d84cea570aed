"""A notebook that an earlier release saved shows its report in today's JupyterLab, and its buttons work."""

import nbformat
import pytest
from playwright.sync_api import expect

from ..test_release_files import RELEASE, SHOWN, WORKAROUNDS


@pytest.mark.parametrize("trusted", [True, False], ids=["trusted", "untrusted"])
def test_the_saved_report_is_whole_and_inserts_its_workarounds(open_notebook, tmp_path, trusted):
    saved = nbformat.read(RELEASE / "notebook.ipynb", 4)
    if not trusted:
        saved.cells[-1].source += "  # A changed notebook does not match the signature of the trusted one."
    book = open_notebook(saved, trusted=trusted)
    cell = book.cells.nth(1)
    report = cell.locator(".ipt-report:visible")
    # The notebook was saved before `%triage minimize` ran.
    for words in set(SHOWN) - {"chain, pickle"}:
        expect(report).to_contain_text(words)
    expect(report.locator("style")).to_have_count(int(trusted))  # JupyterLab strips it from an untrusted one.
    assert report.locator("img:visible").evaluate("plot => plot.naturalWidth") > 0
    expect(cell.locator(".ipt-kernel-gone")).to_be_visible()
    expect(cell).not_to_contain_text("model not found")
    book.page.screenshot(path=tmp_path / "opened.png")

    for number, workaround in enumerate(WORKAROUNDS):
        report.get_by_role("button", name="Insert cell").nth(number).click()
        expect(book.cells).to_have_count(len(saved.cells) + number + 1)
        assert book.source(2) == workaround["cell"]
    book.page.screenshot(path=tmp_path / "inserted.png")
