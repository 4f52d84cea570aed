"""The minimal cell dies in the same way, and does nothing that the whole cell would not."""

import ast

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ipytriage.experiments.statements import Outline

from ..support.text import dedented
from ..test_zoo import fail_in_zoo

CELL = """\
import ctypes, json
# Some bookkeeping.
log = []
open('side-effect.txt', 'w').close()
!echo hello
for step in range(5):
    log.append(step)
    if step < start:
        continue
    total = sum(log)
    if step == 3:
        print(json.dumps(log))
        ctypes.string_at(address)  # Here.
    else:
        print(total)
print('done')
"""


def test_it_shrinks_inside_blocks_and_keeps_guards(shared_kernel):
    shared_kernel.ok("start, address, unused = 1, 8, 0")
    shared_kernel.run(f"%%isolate\n{CELL}")
    (shared_kernel.folder / "side-effect.txt").unlink()
    shared_kernel.ok("%triage minimize", answers=["y"])
    report = shared_kernel.report()
    assert report["minimal_cell"] == dedented("""
        %%isolate
        import ctypes, json
        for step in range(5):
            if step < start:
                continue
            if step == 3:
                ctypes.string_at(address)  # Here.

        """)
    assert report["minimal_needs"] == ["address", "start"]
    assert not (shared_kernel.folder / "side-effect.txt").exists()


# The cell, its minimal form, and the variables that this needs.
SHAPES = {
    "a cell magic": (
        dedented("""
            %%time
            x = 1
            y = 2  # é
            peek(größe)
            """),
        "%%time\npeek(größe)\n",
        ["größe", "peek"],
    ),
    "line magics": (
        dedented("""
            !echo a \\
              b
            n = größe
            %timeit -n 1 peek(n)
            """),
        "n = größe\n%timeit -n 1 peek(n)\n",
        ["größe", "peek"],
    ),
    "one line": (
        "x = 1; y = 8\nif y: z = 2; peek(y); x = 3",
        dedented("""
            y = 8
            if y:
                peek(y)

            """),
        ["peek"],
    ),
    "a thread": (
        dedented("""
            import threading
            t = threading.Thread(target=lambda: peek(8))
            x = 1
            t.start()
            print(x)
            """),
        dedented("""
            import threading
            t = threading.Thread(target=lambda: peek(8))
            t.start()

            """),
        ["peek"],
    ),
    "indented": ("    x = 1\n    peek(8)", "peek(8)\n", ["peek"]),
    "a method": (
        dedented("""
            class A:
                limit = 3
                def read(self):
                    z = 4
                    peek(8)
                    return z
            A().read()
            """),
        dedented("""
            class A:
                def read(self):
                    peek(8)
            A().read()

            """),
        ["peek"],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_cells_of_other_shapes(shared_kernel, shape):
    cell, minimal, needs = SHAPES[shape]
    shared_kernel.ok("""
        import ctypes
        größe = 8
        def peek(address):
            ctypes.string_at(address)
    """)
    shared_kernel.run(f"%%isolate\n{cell}")
    shared_kernel.ok("%triage minimize --yes")
    report = shared_kernel.report()
    assert (report["minimal_cell"], report["minimal_needs"]) == (f"%%isolate\n{minimal}", needs)


@pytest.mark.parametrize(
    ("lines", "dropped"),
    [
        (["folder = 'scratch'", "!rm -r {folder}/old"], 1),
        (["folder = 'scratch'", "names = !ls $folder"], 1),
        (["while True:", "    write()", "    if done():", "        break"], 3),
    ],
)
def test_what_keeps_a_statement_harmless_stays(lines, dropped):
    outline = Outline("\n".join(lines))
    assert not outline.is_safe([found for found in outline.statements if found.first == dropped])


def test_another_death_does_not_count(shared_kernel):
    cell = dedented("""
        import ctypes, os
        stop = os.abort
        stop = lambda: ctypes.string_at(8)
        stop()

        """)
    shared_kernel.run(f"%%isolate\n{cell}")
    shared_kernel.ok("%triage minimize --yes")
    assert shared_kernel.report()["minimal_cell"] == "%%isolate\n" + cell.replace("stop = os.abort\n", "")


@pytest.mark.parametrize(
    ("path", "notices"), [("address.txt", []), ("../{}/address.txt", ["minimize-in-place"])]
)
def test_a_cell_that_reads_by_relative_path(shared_kernel, path, notices):
    (shared_kernel.folder / "address.txt").write_text("8")
    path = path.format(shared_kernel.folder.name)
    shared_kernel.run(
        f"""
        %%isolate
        import ctypes
        x = 1
        ctypes.string_at(int(open({path!r}).read()))
        """
    )
    shared_kernel.ok("%triage minimize --yes")
    assert "x = 1" not in shared_kernel.report()["minimal_cell"]
    assert [notice["code"] for notice in shared_kernel.report()["notices"]] == notices


@pytest.mark.quick
def test_the_minimal_cell_keeps_its_options_and_runs(shared_kernel):
    cell = dedented("""
        %%isolate --timeout 60 --env 'ADDRESS= 8'
        import ctypes, os
        x = 1
        ctypes.string_at(int(os.environ['ADDRESS']))

        """)
    shared_kernel.run(cell)
    shared_kernel.ok("%triage minimize --yes")
    minimal = shared_kernel.report()["minimal_cell"]
    assert minimal == cell.replace("x = 1\n", "")
    assert shared_kernel.run(minimal).error == "CellCrashed"


def test_corruption_keeps_its_cause(kernel):
    fail_in_zoo(kernel, "s09_next_word")
    kernel.ok("%triage minimize --yes", timeout=280)
    minimal = kernel.report()["minimal_cell"]
    assert "histogram_add" in minimal and "print" not in minimal


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.data())
def test_any_safe_choice_is_valid_and_needs_nothing_new(data):
    outline = Outline(CELL)
    dropped = data.draw(st.lists(st.sampled_from(outline.statements), unique=True, max_size=4))
    assume(outline.is_safe(dropped))
    text = outline.text(dropped)
    ast.parse(text.replace("!echo hello", "pass"))
    assert outline.needs(dropped) <= {"start", "address"}
    lines = zip(text.splitlines(), outline.origins(dropped), strict=True)
    assert all(line == CELL.splitlines()[n - 1] if n else line.strip() == "pass" for line, n in lines)
    assert "string_at" not in text or ("if step == 3" in text and "continue" in text)
