"""What a cell shows is the same isolated as in place."""

import pytest

from ..support.processes import when_printed
from ..support.text import dedented
from ..support.twins import seen

CELLS = {
    "streams": dedented("""
        import sys
        print('a', flush=True); print('b', file=sys.stderr, flush=True); print('é\\U0001f600')
        """),
    "displays": dedented("""
        print(1); h = display('a', display_id=True); print(2); h.update('b')
        'result'
        """),
    "clear": dedented("""
        from IPython.display import clear_output
        print(1, flush=True); clear_output(wait=True); print(2)
        """),
    "quiet": "1 + 1;  # no output",
    "exception": dedented("""
        def f(x):
            return 1 / x
        print('before')
        f(0)
        """),
    "chained": dedented("""
        try:
            {}['k']
        except KeyError as e:
            raise ValueError('bad') from e
        """),
    "syntax": "x = (1,\ny = 2 +",
    "late-syntax": "print('ran')\nreturn 3",
    "indentation": "if True:\nprint(1)",
    "unknown-magic": "%no_such_magic",
    "system-exit": dedented("""
        import warnings; warnings.filterwarnings('ignore', 'To exit')
        raise SystemExit(3)
        """),
    "await": "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "await-error": dedented("""
        import asyncio
        await asyncio.sleep(0)
        1 / 0
        """),
    "shell": "name = 'x'\n!echo {name} $name",
    "cell-magic": "%%capture caught\nprint('hidden')",
    "html": "from IPython.display import HTML\nHTML('<b>x</b>')",
    "figure": dedented("""
        import matplotlib.pyplot as plt
        plt.plot([1, 2]); plt.show(); print('after'); plt.plot([2, 1]);
        """),
    "logging": dedented("""
        import logging
        logging.basicConfig(force=True)
        logging.warning('logged')
        """),
    "broken-repr": dedented("""
        class Bad:
            def __repr__(self):
                return 3
        display([1])
        """),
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
    cell = dedented(f"""
        import os
        os.mkfifo({str(gate)!r})
        print('ready')
        print(open({str(gate)!r}).read())
        """)
    release = when_printed("ready", lambda _: gate.write_text("released"))
    assert (
        shared_kernel.ok(f"%%isolate --backend {backend}\n{cell}", on_message=release).stdout
        == "ready\nreleased\n"
    )


def test_output_before_a_death_is_kept(shared_kernel, backend):
    cell = dedented("""
        import ctypes
        print('python', end=' '); ctypes.CDLL(None).printf(b'and C'); ctypes.string_at(8)
        """)
    assert shared_kernel.run(f"%%isolate --backend {backend}\n{cell}").stdout == "python and C"


def test_input(shared_kernel, backend):
    cell = dedented(f"""
        %%isolate --backend {backend}
        import getpass
        said = input('who? '), getpass.getpass('Password: ')
        """)
    result = shared_kernel.ok(cell, answers=["me", "secret"])
    assert [(asked["prompt"], asked["password"]) for asked in result.contents("input_request")] == [
        ("who? ", False),
        ("Password: ", True),
    ]
    assert shared_kernel.evaluate("said") == ("me", "secret")


def test_progress_bar_is_a_live_widget(shared_kernel, backend):
    cell = dedented("""
        from tqdm.auto import tqdm
        for i in (bar := tqdm(range(3), mininterval=0)):
            pass
        """)
    result = shared_kernel.ok(f"%%isolate --backend {backend}\n{cell}")
    assert "application/vnd.jupyter.widget-view+json" in result.displays[0]["data"]
    values = [content["data"]["state"].get("value") for content in result.contents("comm_msg")]
    assert [value for value in values if isinstance(value, float)] == [1, 2, 3]
    assert result.added == []


def test_a_flood_is_bounded(kernel):
    kernel.ok("%config TriageMagics.output_limit = 100_000")
    result = kernel.run("""
        %%isolate --timeout 1.5
        while True:
            print('x' * 1000)
        """)
    assert len(result.stdout) < 2_000_000
    assert "output-dropped" in [notice["code"] for notice in kernel.report()["notices"]]


def test_a_long_cell_has_a_gauge_that_goes(shared_kernel):
    def stop_at_gauge(message):
        if "host" in str(message["content"].get("data")) and message["msg_type"] == "display_data":
            shared_kernel.interrupt()

    cell = dedented("""
        import signal
        try:
            signal.pause()
        except KeyboardInterrupt:
            pass
        """)
    result = shared_kernel.ok(f"%%isolate\n{cell}", on_message=stop_at_gauge)
    assert "isolated" in result.added_with_gauge[0]["data"]["text/plain"]
    assert result.added_with_gauge[-1]["data"]["text/plain"] == ""
    assert result.added == []


def test_debug_logging_shows_nothing_of_ours(kernel, backend):
    kernel.ok("""
        import asyncio, logging
        logging.basicConfig(level=logging.DEBUG, format='%(message)s')
        """)
    cell = "logging.debug('mine'); task = asyncio.ensure_future(asyncio.sleep(0)); await task"
    assert kernel.ok(f"%%isolate --backend {backend}\n{cell}").stderr == "mine\n"
