"""JupyterLab's widgets and debugger go on working when a standby takes over."""

from playwright.sync_api import expect

from ..support.processes import CRASH
from ..support.text import dedented

WIDGETS = """
import ipywidgets

@ipywidgets.interact(k=(0, 9))
def show(k=3):
    print("square", k * k)

button, label, clicks = ipywidgets.Button(description="Count"), ipywidgets.Label("no clicks"), []

@button.on_click
def count(_):
    clicks.append(1)
    label.value = f"{len(clicks)} clicks"

display(button, label)
"""

LOAD = "%load_ext ipytriage"
FAILING = f"%%isolate\n{CRASH}"


def run(book, index):
    """Run a cell, wait for its end, and return its output area. Cells run once each, in order."""
    cell = book.run(index)
    expect(cell.locator(".jp-InputPrompt")).to_have_text(f"[{index + 1}]:")
    return cell.locator(".jp-Cell-outputArea")


def test_widgets_work_before_and_after_a_crash(open_notebook):
    book = open_notebook([LOAD, f"%%isolate{WIDGETS}", FAILING, "print(clicks)"])
    run(book, 0)
    widgets = run(book, 1)
    expect(widgets).to_contain_text("square 9")

    def use(square, clicks):
        widgets.locator(".noUi-handle").press("ArrowRight")
        expect(widgets).to_contain_text(f"square {square}")
        widgets.get_by_role("button", name="Count").click()
        expect(widgets).to_contain_text(f"{clicks} clicks")

    use(16, 1)
    expect(run(book, 2)).to_contain_text("CellCrashed")
    use(25, 2)
    expect(run(book, 3)).to_contain_text("[1, 1]")


def test_the_variable_view_works_after_a_crash(open_notebook):
    book = open_notebook([LOAD, "early = 4100 + 1", FAILING, "late = early + 1"])
    run(book, 0)
    bug = book.page.locator(".jp-DebuggerBugButton")
    bug.click()
    expect(bug).to_have_attribute("aria-pressed", "true")
    book.command("debugger:show-panel")
    variables = book.page.locator(".jp-DebuggerVariables-body:visible")
    run(book, 1)
    expect(variables).to_contain_text("4101")
    expect(run(book, 2)).to_contain_text("CellCrashed")
    run(book, 3)
    expect(variables).to_contain_text("4102")
    expect(variables).to_contain_text("4101")


def test_an_ordinary_cell_and_a_button_that_crash(open_notebook, tmp_path):
    button = dedented(f"""
        import ipywidgets
        button = ipywidgets.Button(description='Crash')
        @button.on_click
        def crash(_):
            {CRASH}
        button
        """)
    book = open_notebook(["%load_ext ipytriage\nx = 41", f"x = 0\n{CRASH}", button, "x + 1"])
    run(book, 0)
    crashed = run(book, 1)
    expect(crashed.locator(".ipt-report:visible").first).to_contain_text("line 2 of this cell")
    expect(crashed).to_contain_text("CellCrashed")
    widgets = run(book, 2)
    widgets.get_by_role("button", name="Crash").click()
    expect(widgets).to_contain_text("in a widget callback")
    expect(widgets).to_contain_text("as they were after cell [3]")
    expect(run(book, 3)).to_contain_text("42")
    book.page.screenshot(path=tmp_path / "protected.png")
