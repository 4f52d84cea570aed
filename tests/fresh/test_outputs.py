"""What a cell shows is the same isolated as in place."""

import pytest

from ..support.processes import when_printed
from ..support.twins import seen

CELLS = {
    "streams": "import sys\nprint('a', flush=True); print('b', file=sys.stderr, flush=True); print('é\\U0001f600')",
    "displays": "print(1); h = display('a', display_id=True); print(2); h.update('b')\n'result'",
    "clear": "from IPython.display import clear_output\nprint(1, flush=True); clear_output(wait=True); print(2)",
    "quiet": "1 + 1;  # no output",
    "exception": "def f(x):\n    return 1 / x\nprint('before')\nf(0)",
    "chained": "try:\n    {}['k']\nexcept KeyError as e:\n    raise ValueError('bad') from e",
    "syntax": "x = (1,\ny = 2 +",
    "late-syntax": "print('ran')\nreturn 3",
    "indentation": "if True:\nprint(1)",
    "unknown-magic": "%no_such_magic",
    "system-exit": "import warnings; warnings.filterwarnings('ignore', 'To exit')\nraise SystemExit(3)",
    "await": "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "await-error": "import asyncio\nawait asyncio.sleep(0)\n1 / 0",
    "shell": "name = 'x'\n!echo {name} $name",
    "cell-magic": "%%capture caught\nprint('hidden')",
    "html": "from IPython.display import HTML\nHTML('<b>x</b>')",
    "figure": "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show(); print('after'); plt.plot([2, 1]);",
    "logging": "import logging\nlogging.basicConfig(force=True)\nlogging.warning('logged')",
    "broken-repr": "class Bad:\n    def __repr__(self):\n        return 3\ndisplay([1])",
    "comment": "# nothing",
}


@pytest.mark.parametrize("name", CELLS)
def test_as_in_place(shared_kernel, backend, name):
    cell = f"%%isolate --backend {backend}\n{CELLS[name]}"
    isolated = shared_kernel.run(cell)
    # A comment keeps the lines where the editor has them, but a cell magic has to come first.
    plain = CELLS[name] if CELLS[name].startswith("%%") else f"# {cell}"
    assert seen(isolated) == seen(shared_kernel.run(plain))
    assert isolated.added == []


def test_output_is_live(shared_kernel, backend):
    gate = shared_kernel.folder / f"gate-{backend}"
    cell = f"import os\nos.mkfifo({str(gate)!r})\nprint('ready')\nprint(open({str(gate)!r}).read())"
    release = when_printed("ready", lambda _: gate.write_text("released"))
    assert (
        shared_kernel.ok(f"%%isolate --backend {backend}\n{cell}", on_message=release).stdout
        == "ready\nreleased\n"
    )


def test_output_before_a_death_is_kept(shared_kernel, backend):
    cell = "import ctypes\nprint('python', end=' '); ctypes.CDLL(None).printf(b'and C'); ctypes.string_at(8)"
    assert shared_kernel.run(f"%%isolate --backend {backend}\n{cell}").stdout == "python and C"


def test_input(shared_kernel, backend):
    cell = (
        f"%%isolate --backend {backend}\nimport getpass\nsaid = input('who? '), getpass.getpass('Password: ')"
    )
    result = shared_kernel.ok(cell, answers=["me", "secret"])
    assert [(asked["prompt"], asked["password"]) for asked in result.contents("input_request")] == [
        ("who? ", False),
        ("Password: ", True),
    ]
    assert shared_kernel.evaluate("said") == ("me", "secret")


def test_progress_bar_is_a_live_widget(shared_kernel, backend):
    cell = "from tqdm.auto import tqdm\nfor i in (bar := tqdm(range(3), mininterval=0)):\n    pass"
    result = shared_kernel.ok(f"%%isolate --backend {backend}\n{cell}")
    assert "application/vnd.jupyter.widget-view+json" in result.displays[0]["data"]
    values = [content["data"]["state"].get("value") for content in result.contents("comm_msg")]
    assert [value for value in values if isinstance(value, float)] == [1, 2, 3]
    assert result.added == []


def test_a_flood_is_bounded(kernel):
    kernel.ok("%config TriageMagics.output_limit = 100_000")
    result = kernel.run("%%isolate --timeout 1.5\nwhile True:\n    print('x' * 1000)")
    assert len(result.stdout) < 2_000_000
    assert "output-dropped" in [notice["code"] for notice in kernel.report()["notices"]]


def test_a_long_cell_has_a_gauge_that_goes(shared_kernel):
    def stop_at_gauge(message):
        if "host" in str(message["content"].get("data")) and message["msg_type"] == "display_data":
            shared_kernel.interrupt()

    cell = "import signal\ntry:\n    signal.pause()\nexcept KeyboardInterrupt:\n    pass"
    result = shared_kernel.ok(f"%%isolate\n{cell}", on_message=stop_at_gauge)
    assert "isolated" in result.added_with_gauge[0]["data"]["text/plain"]
    assert result.added_with_gauge[-1]["data"]["text/plain"] == ""
    assert result.added == []


def test_debug_logging_shows_nothing_of_ours(kernel, backend):
    kernel.ok("import asyncio, logging\nlogging.basicConfig(level=logging.DEBUG, format='%(message)s')")
    cell = "logging.debug('mine'); task = asyncio.ensure_future(asyncio.sleep(0)); await task"
    assert kernel.ok(f"%%isolate --backend {backend}\n{cell}").stderr == "mine\n"
