"""An isolated cell's lines have the editor's numbers everywhere, and its report comes before its traceback."""

import re

import pytest

from ..support.kernel import ANSI
from ..support.processes import CRASH
from ..support.text import dedented

HEADERS = {
    "magic": ("off", "%%isolate --backend {}\n"),
    "blank lines": ("off", "\n%%isolate --backend {}  # A comment.\n\n\n"),
    "discard": ("off", "%%isolate --backend {} --discard\n"),
    "automatic": ("on --backend {}", ""),
    "automatic, blank lines": ("on --backend {}", "\n \n"),
}
WORKER_DIES = f"""\
import multiprocessing

def work():
    {CRASH}

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
raise ConnectionResetError(104, "Connection reset by peer")
"""
DEADLOCK = """\
import threading

lock = threading.Lock()
lock.acquire()
lock.acquire()
"""


@pytest.fixture(params=HEADERS)
def header(request, shared_kernel, backend):
    switch, lines = HEADERS[request.param]
    shared_kernel.ok(f"%isolate {switch.format(backend)}")
    return lines.format(backend)


def number_of(cell, text):
    return next(number for number, line in enumerate(cell.split("\n"), 1) if text in line)


def kinds(result):
    """Those of the report, the error and the figures, in the order in which they came."""
    found = []
    for message in result.messages:
        content = message["content"]
        if message["msg_type"] == "error":
            found.append("error")
        elif message["msg_type"] == "display_data" and "image/png" in content["data"]:
            found.append("figure")
        elif message["msg_type"] == "display_data":
            found += ["report"] * (content["metadata"].get("ipytriage", {}).get("kind") == "report")
    return found


def test_the_report_a_warning_and_the_traceback_agree_with_the_editor(shared_kernel, header):
    cell = f"{header}import warnings\nwarnings.warn('careful {len(header)}')\n{WORKER_DIES}"
    result = shared_kernel.run(cell)
    assert f":{number_of(cell, 'careful')}: UserWarning" in result.stderr
    assert re.search(rf"-> {number_of(cell, 'raise')} raise ConnectionResetError", result.traceback)
    assert f"line {number_of(cell, CRASH)} of this cell" in " ".join(result.added_text.split())
    assert kinds(result) == ["report", "error"]

    shared_kernel.ok("%isolate off")
    report = shared_kernel.report()
    frames = [frame for thread in report["threads"] for frame in thread["frames"]]
    own, body = (
        [frame for frame in frames if frame["file"] == report["cell_file"]],
        report["cell"].split("\n"),
    )
    assert own and report["cell_offset"] == header.count("\n")
    for frame in own:
        assert body[frame["line"] - 1].strip() == frame["source"]
        assert body[frame["context_start"] - 1 :][: len(frame["context"])] == frame["context"]


@pytest.mark.parametrize(
    "body",
    [
        "x = 1\ny = = 2",
        dedented("""
            if x:
                    x = 1
                y = 2
            """),
    ],
)
def test_a_syntax_error_has_the_editors_line(shared_kernel, backend, body):
    cell = f"%%isolate --backend {backend}\n\n{body}"
    assert re.search(rf"(line |>:){number_of(cell, 'y =')}\b", shared_kernel.run(cell).traceback)


def test_a_function_keeps_its_lines_in_later_cells_and_in_the_debugger(shared_kernel, backend):
    shared_kernel.ok(f"""
        %%isolate --backend {backend}
        def read():
            {CRASH}
        """)
    died = shared_kernel.run(f"""
        %%isolate --backend {backend}
        x = 1
        read()
        """)
    assert "line 3 of another cell, reached from line 3 of this cell" in " ".join(died.added_text.split())
    debugged = ANSI.sub("", shared_kernel.ok("%debug", answers=["up", "quit"]).stdout)
    assert "(3)read()" in debugged and "(3)<module>()" in debugged


def test_the_debugger_opens_in_the_thread_that_the_report_shows(shared_kernel):
    cell = """\
%%isolate --timeout 1
import threading, time

def wait():
    time.sleep(600)

threading.Thread(target=wait, daemon=True).start()
time.sleep(600)
"""
    assert "line 8 of this cell" in shared_kernel.run(cell).added_text
    assert "(8)<module>()" in ANSI.sub("", shared_kernel.ok("%debug", answers=["quit"]).stdout)


@pytest.mark.parametrize("magic", ["%%capture --no-display", "%%time"])
def test_a_magic_above_counts_too(shared_kernel, magic):
    result = shared_kernel.run(f"{magic}\n%%isolate\nx = 1\n1 / 0")
    assert "-> 4 1 / 0" in result.traceback


def test_a_restart_finds_its_statement_below_blank_lines(kernel):
    kernel.ok("%isolate on")
    assert (
        kernel.ok(
            dedented("""


                x = 1
                %triage restart
                print(x + 1)
                """)
        ).stdout
        == "2\n"
    )


def test_a_cell_that_has_run_without_isolation_shows_the_right_source(shared_kernel):
    cell = dedented(f"""


        x = 1
        if doomed:
            {CRASH}
        """)
    shared_kernel.ok("doomed = False")
    shared_kernel.ok(cell)
    shared_kernel.ok("doomed = True")
    for switch in ("on", "off"):
        shared_kernel.ok(f"%isolate {switch}")
        assert "line 5 of this cell" in shared_kernel.run(cell).added_text
        shared_kernel.ok("%isolate off")
        assert shared_kernel.evaluate("__import__('ipytriage').last().user_frame.source") == CRASH


def test_the_report_comes_first_after_an_answered_stop(shared_kernel, backend):
    stops = []

    def stop_once_stalled(message):
        if not stops and "lock.acquire()" in str(message["content"].get("data")):
            stops.append(shared_kernel.interrupt())

    shared_kernel.ok("%config TriageMagics.stall_note = 0.5")
    result = shared_kernel.run(f"%%isolate --backend {backend}\n{DEADLOCK}", on_message=stop_once_stalled)
    shared_kernel.ok("%config TriageMagics.stall_note = 30")
    assert (result.error, kinds(result)) == ("KeyboardInterrupt", ["report", "error"])


def test_figures_still_follow_the_traceback(shared_kernel, backend):
    start = dedented(f"""
        %%isolate --backend {backend}
        import matplotlib.pyplot as plt
        plt.plot([1, 2])

        """)
    assert kinds(shared_kernel.run(f"{start}1 / 0")) == ["error", "figure"]
    assert kinds(shared_kernel.run(start + WORKER_DIES)) == ["report", "error", "figure"]


def test_a_traceback_in_mid_cell_is_not_held_back(shared_kernel, backend):
    result = shared_kernel.ok(f"""
        %%isolate --backend {backend}
        get_ipython().run_cell('1 / 0')
        print('on')
        """)
    order = [message["msg_type"] for message in result.messages]
    assert order.index("error") < order.index("stream")
