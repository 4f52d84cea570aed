"""`%triage restart`, and the move to a new child kernel that recovery with CUDA also uses."""

import re
import sqlite3
import sys

import pytest

from ..support.frontend import EVERY_STACK, SEGFAULT, WAIT_FOR, Frontend, widget_updates
from ..support.processes import descendants, has_ended, run_program
from ..support.standin import MIB, Device
from ..support.text import dedented
from .test_terminal import Terminal

RESTART = "%triage restart"
# An object whose rebuilding, in the new process, runs the given code.
TRAP = """
class Trap(__import__('datetime').tzinfo):
    def __init__(self, code):
        self.code = code
    def __reduce__(self):
        return exec, (self.code, {})
"""
CONTINUATIONS = """
import ipytriage
from ipytriage.kernel.restart import restart

def fail(arrival):
    print("in cell:", arrival.in_cell, "shared:", arrival.kept is arrival.shell.user_ns["items"])
    raise ipytriage.CellCrashed(ipytriage.Report(outcome="crashed"))

def tell(arrival):
    print("in cell:", arrival.in_cell)
"""


@pytest.fixture(scope="module", params=EVERY_STACK)
def python(request):
    return request.param


@pytest.fixture(scope="module")
def _shared(start_lasting_kernel):
    return Frontend(start_lasting_kernel(load=False), "loaded")


@pytest.fixture
def front(_shared):
    _shared.renew().ok("%isolate off\n%reset -f")
    return _shared


def notices(result):
    return " ".join(result.added_text.split())


def test_the_notebook_goes_on_in_a_new_process(start_kernel, python):
    front = Frontend(start_kernel(load=False, python=python), "loaded")
    (front.folder / "sub").mkdir()
    (front.folder / "extra.py").write_text(
        dedented("""
            def load_ipython_extension(shell):
                shell.register_magic_function(lambda line: line.upper(), magic_name='shout')

            """)
    )
    front.ok("""
        import os, sys, json, xml.dom.minidom, ipywidgets
        import matplotlib.pyplot as plt
        sys.path.insert(0, os.getcwd())
        %load_ext extra
        %load_ext autoreload
        %autoreload 2
        %config TriageMagics.timeout = 500
        %matplotlib inline
        plt.rcParams["lines.linewidth"] = 7
        os.chdir("sub")
        os.environ["COLOUR"] = "green"
        json.decoder.scanner.__dict__.setdefault("_" + "state", "old")
        items = [1, 2]
        pair = (items, items)
        def divide():
            return 1 / 0  # The faulty line.
    """)
    shown = front.ok("""
        button = ipywidgets.Button()
        button.on_click(lambda _: items.append("clicked"))
        display(button)
        del button
        slider = ipywidgets.IntSlider()
        slider.observe(lambda change: items.append(change.new), "value")
    """)
    button = shown.displays[0]["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]
    assert front.run(SEGFAULT).error == "CellCrashed"
    old, helpers = front.pid(), descendants(front.kernel.pid)
    count = front.ok("items").reply["execution_count"]

    result = front.ok(f"""
        before = os.getpid()
        {RESTART}
        print(before != os.getpid(), _ is items)
        'done'
        """)

    assert (result.stdout, result.stderr, result.value) == ("True True\n", "", "'done'")
    assert "own state started afresh" in notices(result) and "could not" not in notices(result)
    assert result.reply["execution_count"] == count + 1
    assert [one["execution_state"] for one in result.contents("status")] == ["busy", "idle"]
    assert len(result.contents("execute_input")) == 1
    assert len({message["header"]["session"] for message in front.received}) == 1
    assert old in helpers and all(has_ended(pid, 0) for pid in helpers)
    assert front.evaluate(f"_, __ is items, Out[{count}] is items, len(In), _ii") == (
        "done",
        True,
        True,
        count + 3,
        "items",
    )
    assert front.evaluate("pair[0] is pair[1] is items, os.getcwd(), os.environ['COLOUR']") == (
        True,
        str(front.folder / "sub"),
        "green",
    )
    assert front.evaluate("xml.dom.minidom.__name__") == "xml.dom.minidom"
    assert not front.evaluate("'_state' in vars(json.decoder.scanner)")
    assert "The faulty line." in front.run("divide()").traceback
    assert front.ok("%shout hello").value == "'HELLO'"
    registry = "get_ipython().magics_manager.registry"
    assert front.evaluate(f"{registry}['TriageMagics'].timeout") == 500
    assert front.evaluate(f"{registry}['AutoreloadMagics']._reloader.check_all")
    assert "image/png" in front.ok("line, = plt.plot([1, 2])").displays[0]["data"]
    assert front.evaluate("line.get_linewidth()") == 7
    assert "items" in front.ok("%who").stdout and "_i1" not in front.ok("%who").stdout

    model = front.evaluate("slider.model_id")
    front.set_widget(model, value=5)
    front.click(button)
    assert front.evaluate("items") == [1, 2, 5, "clicked"]
    assert widget_updates(front.ok("slider.max = 50"), model) == [{"max": 50}]
    request = front.submit("print(input('name? '))")
    front.answer(request, "Ada")
    assert front.result(request).stdout == "Ada\n"
    assert front.complete("divi") == ["divide"]

    assert front.evaluate("__import__('ipytriage').last().signal") == "SIGSEGV"
    assert front.evaluate(f"{registry}['TriageMagics'].controller.can_rerun(__import__('ipytriage').last())")
    assert front.run(f"items.clear()\n{SEGFAULT}").error == "CellCrashed"
    front.crash(f"items.clear()\n{SEGFAULT}")
    assert front.evaluate("items[:2]") == [1, 2]

    everything = descendants(front.kernel.pid)
    assert front.shut_down() == 0
    assert all(map(has_ended, everything))
    with sqlite3.connect(next(front.folder.glob("ipython/*/history.sqlite"))) as history:
        rows = history.execute("SELECT session, line, source_raw FROM history").fetchall()
    assert {session for session, _, _ in rows} == {1}
    assert [line for _, line, source in rows if RESTART in source] == [count + 1]


def test_run_all_goes_on_from_the_first_cell_and_aborts_after_an_error(start_kernel, python):
    front = Frontend(start_kernel(load=False, python=python), "plain")
    # While the first cell awaits, ipykernel takes the others, so they never pass through the proxy.
    cells = [
        dedented("""
            import asyncio, os
            while not os.path.exists('sent'): await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            """),
        dedented(f"""
            %load_ext ipytriage
            seen = [os.getpid()]
            {RESTART}
            """),
        "seen.append(os.getpid())",
        dedented(f"""
            {RESTART}
            seen.append(os.getpid())
            1 / 0
            """),
        "seen.clear()",
    ]
    requests = [front.submit(cell, stop_on_error=True) for cell in cells]
    (front.folder / "sent").touch()
    replies = [front.result(request).reply for request in requests]
    assert [reply["status"] for reply in replies] == ["ok", "ok", "ok", "error", "aborted"]
    assert [reply["execution_count"] for reply in replies[:4]] == [1, 2, 3, 4]
    assert front.evaluate("len(seen), len(set(seen))") == (3, 3)


@pytest.mark.quick
def test_what_cannot_come_is_named_with_its_cells(front):
    made = front.ok("""
        import socket, subprocess
        numbers = (n for n in range(3))
        holder = {'kept': 1}
        """)
    filled = front.ok("""
        %%isolate
        holder['line'] = socket.socket()
        program = subprocess.Popen(['sleep', '600'])
        """)
    first, second = made.reply["execution_count"], filled.reply["execution_count"]
    front.ok("log = open('log.txt', 'w')\nlog.write('one ')")
    program = front.evaluate("program.pid")
    front.ok("""
        import os
        from multiprocessing.shared_memory import SharedMemory
        segment, home = SharedMemory(create=True, size=8), os.getcwd()
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir("../gone")
        %isolate on
    """)

    text = notices(front.ok(RESTART))

    assert re.search(rf"`numbers` held a generator[^[]*cell \[{first}\] \(`numbers = \(n for", text)
    assert re.search(rf"`holder` held an open socket[^[]*cell \[{first}\][^[]*cell \[{second}\]", text)
    assert re.search(rf"`program` held[^[]*cell \[{second}\]", text)
    assert "`log`" not in text and has_ended(program, 0)
    used = front.run("next(numbers)")
    assert used.error == "LeftBehindError" and f"cell [{first}]" in used.reply["evalue"]
    assert "isolated" not in used.reply["evalue"]
    front.ok("""
        os.chdir(home)
        segment.unlink()
        log.write('two')
        log.close()
        """)
    assert front.evaluate("holder['kept'], open('log.txt').read()") == (1, "one two")
    assert front.evaluate("__import__('ipytriage').last().outcome") == "finished"  # Cells are still isolated.


@pytest.mark.parametrize("protect", [True, False])
def test_a_death_of_either_process_leaves_the_old_variables(front, protect):
    front.ok(f"{TRAP}\nnumbers = (n for n in range(3))\n%config TriageMagics.protect = {protect}")
    try:
        old = front.pid()
        front.ok(f"trap = Trap({SEGFAULT!r})")
        result = front.run(RESTART)
        assert result.error == "RestartError" and "died while it loaded" in result.traceback
        assert (front.pid(), front.evaluate("next(numbers)")) == (old, 0)

        front.ok(f"Trap.__reduce__ = lambda self: {SEGFAULT}")
        assert front.run(RESTART).error == "CellCrashed"
        assert front.evaluate("next(numbers)") == 1
        assert not successors(front)
    finally:
        front.ok("%config TriageMagics.protect = True")


def successors(front):
    """The processes that a restart has started, apart from the child kernel and its copies."""
    own = command_of(front.pid())
    found = {pid: command_of(pid) for pid in descendants(front.kernel.pid)}
    return [
        pid for pid, line in found.items() if b"restart_main" in line and line != own and not has_ended(pid)
    ]


def command_of(pid):
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read()
    except OSError:
        return b""


def test_it_is_refused_without_room_for_a_second_copy(front):
    front.ok("""
        from ipytriage.monitor import Ceiling
        room, data = Ceiling.room, __import__('numpy').ones(2**20)
        """)
    old = front.pid()
    result = front.run(f"Ceiling.room = lambda self: self.margin + 2**20\n{RESTART}")
    front.ok("Ceiling.room = room")
    assert result.error == "RestartError" and "needs 8.0 MiB more memory" in result.traceback
    assert front.pid() == old and not successors(front)


def test_stop_ends_the_new_process(front):
    stuck = "import os, time; os.write(1, b'loading %d;' % os.getpid()); time.sleep(600)"
    front.ok(f"{TRAP}\nnumbers = (n for n in range(3))\ntrap = Trap({stuck!r})")
    old, request = front.pid(), front.submit(f"{RESTART}\nnumbers = None")
    new = int(re.search(r"loading (\d+);", front.printed("loading "))[1])
    front.kernel.interrupt()
    result = front.result(request)
    assert result.error == "KeyboardInterrupt" and "goes on as it was" in result.traceback
    assert has_ended(new)
    assert (front.pid(), front.evaluate("next(numbers)")) == (old, 0)


@pytest.mark.parametrize(
    "cell",
    [
        f"if True:\n    {RESTART}",
        dedented(f"""
            def f():
                {RESTART}
            f()
            """),
        f"%%isolate\n{RESTART}",
        f"%%time\n{RESTART}",
    ],
)
def test_it_is_refused_where_the_rest_could_not_go_on(front, cell):
    old, result = front.pid(), front.run(cell)
    assert result.error == "UsageError" and "a cell by itself" in result.stderr
    assert front.pid() == old


def test_a_continuation_ends_the_cell_or_runs_between_cells(front):
    (front.folder / "continuations.py").write_text(CONTINUATIONS)
    front.ok(f"{WAIT_FOR}\nimport asyncio, continuations as c\nitems = []")
    failing = front.submit(
        "wait_for('queued')\nc.restart(get_ipython(), c.fail, keep=items)", stop_on_error=True
    )
    queued = front.submit("items.append(1)")
    (front.folder / "queued").touch()
    result = front.result(failing)
    assert (result.error, result.stdout) == ("CellCrashed", "in cell: True shared: True\n")
    assert front.result(queued).reply["status"] == "aborted"

    old = front.pid()
    front.ok("asyncio.get_running_loop().call_later(0.01, c.restart, get_ipython(), c.tell);")
    front.printed("in cell: False")
    assert has_ended(old) and front.evaluate("items") == []


def test_without_a_child_kernel_it_says_so(start_kernel):
    kernel = start_kernel(load=False)
    kernel.ok("""
        import subprocess
        program = subprocess.Popen(['sleep', '600'])
        %load_ext ipytriage
        """)
    result = kernel.run(RESTART)
    assert result.error == "UsageError" and "needs a child kernel" in result.stderr


def test_in_a_terminal(tmp_path, python):
    terminal = Terminal(tmp_path, python, "loaded")
    try:
        terminal.run("items = [1]")
        old = terminal.pid()
        shown = terminal.run(
            dedented(f"""
                items
                {RESTART}
                items + [2]
                """)
        )
        assert "started afresh" in " ".join(shown.split()) and re.search(r"Out\[4\]: .*\[1, 2\]", shown)
        assert terminal.pid() != old and has_ended(old, 0)
        assert terminal.show("(len(In), _)") == "(7, [1, 2])"
        assert "CellCrashed" in terminal.run(f"items.clear(); {SEGFAULT}")
        terminal.type("print('asleep', flush=True); __import__('time').sleep(600)")
        terminal.wait_for("asleep")
        terminal.screen.sendintr()
        terminal.wait_for("KeyboardInterrupt")
        terminal.wait_for("\x1b[?2004h")
        assert terminal.show("items") == "[1]"
        terminal.type("exit")
        assert terminal.status() == 0
    finally:
        terminal.close()


def test_cells_that_were_piped_to_ipython_go_on(tmp_path):
    cells = dedented(f"""
        %load_ext ipytriage
        x = 6
        {RESTART}
        print('answer', x * 7)

        """)
    done = run_program(sys.executable, "-m", "IPython", "--no-confirm-exit", stdin=cells, IPYTHONDIR=tmp_path)
    assert done.returncode == 0 and "started afresh" in " ".join(done.stdout.split())
    assert "answer 42" in done.stdout


def test_a_full_device_keeps_its_tensors_and_loses_its_leak(start_kernel, tmp_path):
    device = Device(tmp_path, capacity=104 * MIB)
    kernel = start_kernel(**device.environment)
    kernel.ok(f"""
        import ctypes, torch
        weights = torch.full(({15 * MIB},), 3.0, device='cuda')
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.empty({9 * MIB}, device='cuda')));
        """)
    assert device.used() >= 100 * MIB
    result = kernel.ok(RESTART)
    assert "could not" not in notices(result)
    assert len(device.shares()) == 1 and kernel.evaluate("torch.cuda.memory_allocated()") == 60 * MIB
    assert kernel.evaluate("weights.device.type, weights[[0, -1]].tolist()") == ("cuda", [3.0, 3.0])

    # This module stands for another program, which takes the memory that the old process has freed.
    (kernel.folder / "rival.py").write_text(
        dedented(f"""
            import contextlib, ctypes, torch, ipytriage.state.cuda
            ipytriage.state.cuda.PATIENCE = 0
            with contextlib.suppress(RuntimeError, AssertionError):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.empty({15 * MIB}, device='cuda')))

            """)
    )
    result = kernel.ok(f"import rival\n{RESTART}")
    assert "on the CPU now" in notices(result)
    assert kernel.evaluate("weights.device.type, weights[[0, -1]].tolist()") == ("cpu", [3.0, 3.0])
