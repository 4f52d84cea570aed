"""The kernel is still the kernel, before and after a crash. Each test also runs in a plain kernel."""

import contextlib
import functools
import json
import os
import signal
import socket
import sqlite3
import sys

import nbformat
import pytest

from ..support.frontend import (
    DEATHS,
    EVERY_STACK,
    SEGFAULT,
    WAIT_FOR,
    Frontend,
    answers,
    widget_updates,
)
from ..support.kernel import ANSI, Result
from ..support.processes import descendants, has_ended, run_program
from ..support.text import dedented

MODES = ["plain", "loaded", "crashed"]


def on_every_stack(*modes):
    """Every mode on this interpreter. The others take only the last mode, which does all that the rest do."""
    own, *others = EVERY_STACK
    pairs = [(own, mode) for mode in modes] + [(other, modes[-1]) for other in others]
    return [pytest.param((*stack.values, mode), id=f"{stack.id}-{mode}") for stack, mode in pairs]


@pytest.fixture(scope="module")
def _shared(start_lasting_kernel):
    return functools.cache(
        lambda python, mode: Frontend(start_lasting_kernel(load=False, python=python), mode)
    )


@pytest.fixture(params=on_every_stack(*MODES))
def stack(request):
    """An interpreter and a mode."""
    return request.param


@pytest.fixture
def front(stack, _shared):
    """A kernel that is shared with the other tests of its stack and mode."""
    return _shared(*stack).renew()


@pytest.fixture(params=on_every_stack("plain", "crashed"))
def own(request, start_kernel):
    """A kernel that the test may end or change for good."""
    python, mode = request.param
    return Frontend(start_kernel(load=False, python=python), mode)


def test_completion_and_help(front):
    front.ok('''
        def frobnicate(width=3):
            """Frobnicates thoroughly."""
        settings = {"learning_rate": 1}
    ''')
    front.maybe_crash()
    assert front.complete("frobn") == ["frobnicate"]
    assert any("learning_rate" in match for match in front.complete("settings['lea"))
    tooltip = front.ask("inspect", {"code": "frobnicate", "cursor_pos": 4, "detail_level": 0})
    assert "Frobnicates thoroughly." in tooltip["data"]["text/plain"]
    (page,) = front.ok("frobnicate??").reply["payload"]
    assert "def frobnicate(width=3):" in ANSI.sub("", page["data"]["text/plain"])
    assert front.ask("is_complete", {"code": "for x in y:"})["status"] == "incomplete"


def test_replies_carry_payloads_and_user_expressions(front):
    front.ok("answer = 42")
    front.maybe_crash()
    (payload,) = front.ok("get_ipython().set_next_input('next')").reply["payload"]
    assert (payload["source"], payload["text"]) == ("set_next_input", "next")
    reply = front.ask("execute", {"code": "", "silent": True, "user_expressions": {"it": "answer"}})
    assert reply["user_expressions"]["it"]["data"]["text/plain"] == "42"


def test_history(front):
    first = front.ok("'remembered' + ' early'").reply["execution_count"]
    front.maybe_crash()
    last = front.ok("'remembered' + ' late'").reply["execution_count"]
    assert front.evaluate(f"_, Out[{first}], In[{last}]") == (
        "remembered late",
        "remembered early",
        "'remembered' + ' late'",
    )
    counts = [content["execution_count"] for content in Result(front.received).contents("execute_input")]
    replied = [content["execution_count"] for content in Result(front.received).contents("execute_reply")]
    assert counts == replied == list(range(first, last + 2))

    query = {"raw": True, "output": False, "hist_access_type": "search", "pattern": "'remembered*"}
    found = [(number, source) for _, number, source in front.ask("history", query)["history"]]
    assert found == [(first, "'remembered' + ' early'"), (last, "'remembered' + ' late'")]
    assert front.ok(f"%history {first}").stdout == "'remembered' + ' early'\n"


def test_input_and_getpass(front):
    front.maybe_crash()
    request = front.submit("import getpass\nprint(input('Name: '), getpass.getpass('Word: '))")
    assert front.answer(request, "Ada", "swordfish") == [
        {"prompt": "Name: ", "password": False},
        {"prompt": "Word: ", "password": True},
    ]
    assert front.result(request).stdout == "Ada swordfish\n"
    refused = front.ask(
        "execute", {"code": "input()", "silent": False, "allow_stdin": False, "stop_on_error": False}
    )
    assert refused["ename"] == "StdinNotImplementedError"


def test_colabs_way_of_asking_the_front_end(front):
    front.ok("""
        import time, zmq
        def ask_colab(key):
            kernel = get_ipython().kernel
            message = kernel.session.msg(
                "colab_request", content={"key": key}, parent=get_ipython().parent_header
            )
            kernel.session.send(kernel.iopub_socket, message)
            while True:
                _, reply = kernel.session.recv(kernel.stdin_socket, zmq.NOBLOCK)
                if reply:
                    return reply["content"]["value"]
                time.sleep(0.01)
    """)
    front.maybe_crash()
    request = front.submit("print(ask_colab('HF_TOKEN')['data'])")
    assert front.message(answers(request, "colab_request"))["content"] == {"key": "HF_TOKEN"}
    front.send("input_reply", {"value": {"type": "colab_reply", "data": "made up"}}, channel="stdin")
    assert front.result(request).stdout == "made up\n"


def test_widgets(front):
    made = front.ok("""
        import ipywidgets
        slider, picture = ipywidgets.IntSlider(), ipywidgets.Image()
        def draw(change):
            picture.value = bytes([change["new"]]) * 3
        slider.observe(draw, "value")
        slider
    """)
    assert (
        "application/vnd.jupyter.widget-view+json"
        in made.contents("execute_result", "display_data")[0]["data"]
    )
    slider, picture = front.evaluate("slider.model_id, picture.model_id")
    front.set_widget(slider, value=4)
    front.maybe_crash()
    assert front.evaluate("slider.value") == 4

    moved = front.set_widget(slider, value=7)
    (drawn,) = [message for message in moved.messages if message["content"].get("comm_id") == picture]
    assert list(map(bytes, drawn["buffers"])) == [b"\x07\x07\x07"]
    assert widget_updates(front.ok("slider.value = 2"), slider) == [{"value": 2}]
    # A page that is reloaded finds its widgets by this request.
    assert {slider, picture} <= set(front.ask("comm_info", {"target_name": "jupyter.widget"})["comms"])


def test_a_comm_that_the_front_end_opens(front):
    front.ok("""
        closed = []
        def opened(comm, message):
            comm.on_msg(lambda m: comm.send(m["content"]["data"], buffers=[bytes(b)[::-1] for b in m["buffers"]]))
            comm.on_close(lambda m: closed.append(m["content"]["data"]))
        get_ipython().kernel.comm_manager.register_target("mirror", opened)
    """)
    front.outputs(front.send("comm_open", {"comm_id": "c1", "target_name": "mirror", "data": {}}))
    front.maybe_crash()
    buffers = [b"abc", b"", os.urandom(3_000_000)]
    (echo,) = [m for m in front.comm("c1", {"n": 1}, buffers).messages if m["msg_type"] == "comm_msg"]
    assert echo["content"] == {"comm_id": "c1", "data": {"n": 1}}
    assert [bytes(buffer)[::-1] for buffer in echo["buffers"]] == buffers
    front.outputs(front.send("comm_close", {"comm_id": "c1", "data": {"why": "done"}}))
    assert front.evaluate("closed") == [{"why": "done"}]
    assert front.ask("comm_info", {"target_name": "mirror"})["comms"] == {}


WRITERS = {
    "thread": ("print('<thread>', flush=True)", "stdout"),
    "c": ("libc.puts(b'<c>'); libc.fflush(None)", "stdout"),
    "descriptor": ("os.write(2, b'<descriptor>\\n')", "stderr"),
    "subprocess": ("subprocess.run(['echo', '<subprocess>'])", "stdout"),
}


@pytest.mark.parametrize("when", ["during", "between"])
def test_output_from_threads_c_code_and_subprocesses(front, when):
    front.ok(WAIT_FOR)
    front.ok(f"""
        import ctypes, subprocess, threading
        libc = ctypes.CDLL(None)
        def write():
            wait_for("write-{when}")
            {"; ".join(code for code, _ in WRITERS.values())}
        writer = threading.Thread(target=write)
        writer.start()
    """)
    front.maybe_crash()
    if when == "during":
        request = front.submit("print('started', flush=True)\nwait_for('seen')")
        front.printed("started")
    front.received.clear()
    (front.folder / f"write-{when}").touch()
    for name, (_, stream) in WRITERS.items():
        front.printed(f"<{name}>", stream)
    if when == "during":
        (front.folder / "seen").touch()
        assert front.result(request).reply["status"] == "ok"
    front.ok("writer.join()")
    assert [front.printed("", stream).count(f"<{name}>") for name, (_, stream) in WRITERS.items()] == [1] * 4


def test_output_of_a_forked_worker_and_a_shell_command(front):
    front.maybe_crash()
    front.ok("""
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=lambda: print("<worker>", flush=True))
        worker.start()
        worker.join()
        !echo "<shell>"
    """)
    front.printed("<worker>")
    front.printed("<shell>")


def test_top_level_await_and_a_background_task(front):
    front.ok("""
        import asyncio, os
        async def watch():
            while not os.path.exists("wake"):
                await asyncio.sleep(0.01)
            print("<task>", flush=True)
            return await asyncio.get_running_loop().run_in_executor(None, int, "5")
        task = asyncio.ensure_future(watch())
        await asyncio.get_running_loop().run_in_executor(None, int)
    """)
    front.maybe_crash()
    (front.folder / "wake").touch()
    front.printed("<task>")
    assert front.ok("await task").value == "5"


@pytest.mark.parametrize("stop_on_error", [True, False])
def test_cells_queued_behind_a_failure(front, stop_on_error):
    front.ok(f"{WAIT_FOR}\nran = []")
    failure, error = (SEGFAULT, "CellCrashed") if front.mode == "crashed" else ("1 / 0", "ZeroDivisionError")
    gate = f"queued-{stop_on_error}"
    cells = [f"print('started', flush=True)\nwait_for({gate!r})\n{failure}", "ran.append(1)", "ran.append(2)"]
    requests = [front.submit(cell, stop_on_error=stop_on_error) for cell in cells]
    front.printed("started")
    (front.folder / gate).touch()
    failed, *queued = map(front.result, requests)
    assert failed.error == error
    assert [result.reply["status"] for result in queued] == ["aborted" if stop_on_error else "ok"] * 2
    # The kernel handles this request only once it has stopped aborting.
    front.ask("kernel_info")
    assert front.evaluate("ran") == ([] if stop_on_error else [1, 2])


INTERRUPTS = {
    "signal to the group": lambda front: front.kernel.interrupt(),
    "signal to the pid": lambda front: os.kill(front.kernel.pid, signal.SIGINT),
    "message": lambda front: front.ask("interrupt", channel="control"),
}


@pytest.mark.parametrize("how", INTERRUPTS)
def test_an_interrupt_arrives_once(front, how):
    front.maybe_crash()
    pid = front.pid()
    request = front.submit("""
        import signal, time
        interrupts = []
        def count(number, frame):
            interrupts.append(number)
            raise KeyboardInterrupt
        before = signal.signal(signal.SIGINT, count)
        try:
            print("started", flush=True)
            while True:
                time.sleep(0.01)
        finally:
            time.sleep(0.2)  # A second signal would cut this clean-up short.
            signal.signal(signal.SIGINT, before)
    """)
    front.printed("started")
    INTERRUPTS[how](front)
    assert front.result(request).error == "KeyboardInterrupt"
    assert front.evaluate("len(interrupts)") == 1
    assert front.pid() == pid


def test_an_interrupt_ends_input(front):
    front.maybe_crash()
    request = front.submit("input()")
    front.message(answers(request, "input_request"))
    front.kernel.interrupt()
    assert front.result(request).error == "KeyboardInterrupt"
    request = front.submit("input()")
    front.answer(request, "again")
    assert front.result(request).value == "'again'"


def test_an_interrupt_between_cells_does_nothing(front):
    front.maybe_crash()
    pid = front.pid()
    front.ask("interrupt", channel="control")
    front.ask("kernel_info")
    assert front.pid() == pid


def test_a_subshell_runs_beside_a_busy_cell(front):
    if "kernel subshells" not in front.ask("kernel_info").get("supported_features", ()):
        pytest.skip("This ipykernel has no subshells.")
    front.ok("import threading\nreleased = threading.Event()")
    subshell = front.ask("create_subshell", channel="control")["subshell_id"]
    assert front.result(front.submit("shared = 5", subshell_id=subshell)).reply["status"] == "ok"
    front.maybe_crash()
    assert front.ask("list_subshell", channel="control")["subshell_id"] == [subshell]

    busy = front.submit("print('started', flush=True)\nreleased.wait(60)")
    front.printed("started")
    beside = front.result(front.submit("print(shared, flush=True)\nreleased.set()", subshell_id=subshell))
    assert beside.stdout == "5\n"
    assert front.result(busy).value == "True"
    assert front.ask("delete_subshell", {"subshell_id": subshell}, channel="control")["status"] == "ok"


def test_an_isolated_cell_on_a_subshell(start_kernel):
    front = Frontend(start_kernel(load=False), "isolated")
    front.ok("import threading\nreleased, x = threading.Event(), 1")
    subshell = front.ask("create_subshell", channel="control")["subshell_id"]
    assert front.result(front.submit(f"x = 2\n{SEGFAULT}", subshell_id=subshell)).error == "CellCrashed"
    assert front.evaluate("x") == 1

    busy = front.submit("print('started', flush=True)\nreleased.wait(60)", subshell_id=subshell)
    front.printed("started")
    assert "shares its standby" in " ".join(front.ok("released.set()").added_text.split())
    assert front.result(busy).value == "True"


def test_matplotlib_back_ends(front):
    def images(cell):
        return sum("image/png" in content["data"] for content in front.ok(cell).displays)

    front.ok("%matplotlib inline\nimport matplotlib.pyplot as plt")
    front.maybe_crash()
    assert images("lines = plt.plot([1, 2])") == 1
    front.ok("%matplotlib agg")
    assert images("lines = plt.plot([1, 2])") == 0
    front.maybe_crash()
    assert front.evaluate("plt.get_backend().lower(), len(plt.gca().lines)") == ("agg", 1)
    front.ok("plt.close('all')\n%matplotlib inline")
    assert images("lines = plt.plot([1, 2])") == 1


def test_a_gui_loop_runs_between_cells(own):
    # There is no display here, so this toolkit has no windows. It hooks in as Tk and Qt do.
    own.ok("""
        import os, time
        from ipykernel.eventloops import register_integration
        @register_integration("headless")
        def loop_headless(kernel):
            if os.path.exists("event"):
                os.remove("event")
                print("<event>", flush=True)
            time.sleep(0.005)
        get_ipython().enable_gui("headless")
    """)
    own.maybe_crash()
    (own.folder / "event").touch()
    own.printed("<event>")
    own.ok("%gui")
    own.ok("%gui asyncio")
    own.maybe_crash()
    assert own.ok("import asyncio\nawait asyncio.sleep(0.01, 'awake')").value == "'awake'"


class Debugger:
    """The requests that JupyterLab's debugger makes."""

    def __init__(self, front):
        self.front, self.sequence = front, 0

    def ask(self, command, **arguments):
        self.sequence += 1
        request = {"type": "request", "seq": self.sequence, "command": command, "arguments": arguments}
        reply = self.front.ask("debug", request, channel="control")
        assert reply["success"], reply
        return reply.get("body")

    def start(self):
        self.ask("initialize", clientID="test", adapterID="python", pathFormat="path", linesStartAt1=True)
        self.ask("attach")
        self.ask("configurationDone")

    def variables(self, command="inspectVariables", **arguments):
        return {each["name"]: each["value"] for each in self.ask(command, **arguments)["variables"]}

    def stop_in_a_cell(self, number):
        cell = dedented(f"""
            def double(n):
                twice = 2 * n
                return twice
            double({number})
            """)
        path = self.ask("dumpCell", code=cell)["sourcePath"]
        self.ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": 3}], sourceModified=False)
        self.front.received.clear()
        request = self.front.submit(cell)
        stopped = self.front.message(lambda message: message["content"].get("event") == "stopped")
        thread = stopped["content"]["body"]["threadId"]
        frame = self.ask("stackTrace", threadId=thread)["stackFrames"][0]
        assert (frame["name"], frame["line"], frame["source"]["path"]) == ("double", 3, path)
        scope = self.ask("scopes", frameId=frame["id"])["scopes"][0]["variablesReference"]
        assert self.variables("variables", variablesReference=scope)["twice"] == str(2 * number)
        self.ask("continue", threadId=thread)
        assert self.front.result(request).value == str(2 * number)


def test_the_debugger(own):
    own.ok("early = 41")
    own.stop_isolating()
    own.maybe_crash()
    debugger = Debugger(own)
    debugger.start()
    debugger.stop_in_a_cell(4)
    assert debugger.variables()["early"] == "41"

    own.maybe_crash()
    own.ok("late = 42")
    assert {"early": "41", "late": "42"}.items() <= debugger.variables().items()
    # ipykernel 6.17 never answers this request while no cell is stopped.
    if own.evaluate("__import__('ipykernel').version_info[0]") >= 7:
        assert debugger.ask("richInspectVariables", variableName="late")["data"]["text/plain"] == "42"
    debugger.stop_in_a_cell(5)


@pytest.mark.parametrize("how", ["shutdown", "exit()"])
def test_an_orderly_end(own, how):
    own.ok("""
        import atexit, subprocess
        state, unflushed = ["early"], open("unflushed", "w")
        unflushed.write("kept")
        @atexit.register
        def farewell(state=state, unflushed=unflushed):
            unflushed.close()
            with open("farewell", "a") as file:
                print(*state, file=file)
    """)
    own.maybe_crash()
    own.ok("state.append('late')")
    family = descendants(own.kernel.pid)
    if how == "shutdown":
        assert own.shut_down() == 0
    else:
        assert own.ok("exit()").reply["payload"] == [{"source": "ask_exit", "keepkernel": False}]
        assert own.exit_status() == 0
    assert (own.folder / "farewell").read_text() == "early late\n"
    assert (own.folder / "unflushed").read_text() == "kept"
    assert all(map(has_ended, family))

    with contextlib.closing(
        sqlite3.connect(own.folder / "ipython/profile_default/history.sqlite")
    ) as history:
        assert history.execute("pragma integrity_check").fetchall() == [("ok",)]
        sources = [source for (source,) in history.execute("select source_raw from history")]
    assert [sum(word in source for source in sources) for word in ("atexit", "'late'")] == [1, 1]


@pytest.fixture(params=["plain", "crashed"])
def doomed(request, start_kernel):
    """A kernel of this stack alone, for tests of processes."""
    return Frontend(start_kernel(load=False), request.param)


def test_a_restart_during_a_cell(doomed):
    doomed.ok(f"{WAIT_FOR}\nold = 1")
    doomed.maybe_crash()
    doomed.submit("print('started', flush=True)\nwait_for('never')")
    doomed.printed("started")
    family = {doomed.kernel.pid, *descendants(doomed.kernel.pid)}
    doomed.kernel.manager.restart_kernel()
    assert all(map(has_ended, family))
    doomed.kernel.client.wait_for_ready(timeout=120)
    assert doomed.run("old").error == "NameError"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "in native code"])
def test_nothing_outlives_the_proxy(start_kernel, number, busy):
    front = Frontend(start_kernel(load=False), "crashed")
    front.crash()
    child = front.pid()
    if busy:
        front.submit("""
            import ctypes
            print('started', flush=True)
            ctypes.CDLL(None).sleep(600)
            """)
        front.printed("started")
    family = descendants(front.kernel.pid)
    assert child in family
    os.kill(front.kernel.pid, number)
    assert front.exit_status() == -number
    assert all(map(has_ended, family))


@pytest.mark.parametrize(("death", "status"), [("SIGSEGV", -11), ("SIGKILL", -9), ("exit", 3), ("idle", -9)])
def test_with_no_standby_the_proxy_dies_in_the_same_way(doomed, death, status):
    doomed.maybe_crash()
    doomed.stop_isolating()
    if not doomed.plain:
        doomed.ok("%config TriageMagics.protect = False")
    pid, family = doomed.pid(), descendants(doomed.kernel.pid)
    if death == "idle":
        os.kill(pid, signal.SIGKILL)
    else:
        doomed.submit(DEATHS[death])
    assert doomed.exit_status() == status
    assert all(map(has_ended, family))


def test_papermill(stack, tmp_path):
    python, mode = stack
    spec = tmp_path / "kernels/stack/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "stack", "language": "python"}))
    cell = nbformat.v4.new_code_cell
    cells = [
        cell("rate = 1", metadata={"tags": ["parameters"]}),
        cell("print('first')" if mode == "plain" else "%load_ext ipytriage\nprint('first')"),
        *[
            cell(
                dedented(f"""
                    %%isolate
                    rate = 0
                    {SEGFAULT}
                    """),
                metadata={"tags": ["raises-exception"]},
            )
        ]
        * (mode == "crashed"),
        cell("print('last')\nrate * 2"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "-k", "stack", "-l", "python", "-p", "rate", "21"]
    done = run_program(
        *command, "in.ipynb", "out.ipynb", folder=tmp_path, IPYTHONDIR=tmp_path, JUPYTER_PATH=tmp_path
    )
    # papermill goes on past a tagged cell, but still reports its error at the end and marks it in Markdown.
    assert done.returncode == (1 if mode == "crashed" else 0), done.stderr
    saved = nbformat.read(tmp_path / "out.ipynb", 4).cells
    _, _, first, *dead, last = (each for each in saved if each.cell_type == "code")
    assert [output.text for output in first.outputs] == ["first\n"]
    assert [each.outputs[-1].ename for each in dead] == ["CellCrashed"] * (mode == "crashed")
    assert [output.get("text") or output.data["text/plain"] for output in last.outputs] == ["last\n", "42"]


class Handover:
    """A kernel that has not loaded ipytriage yet. In the oracle, the line that would load it does nothing."""

    def __init__(self, kernel, loads):
        self.front, self.loads = Frontend(kernel, "plain"), loads
        self.line = "%load_ext ipytriage" if loads else "pass"

    def check(self):
        """The cells now run in a child kernel, and a standby can take over."""
        assert (self.front.pid() != self.front.kernel.pid) == self.loads
        if self.loads:
            self.front.crash()


@pytest.fixture(params=on_every_stack("plain", "loaded"))
def handover(request, start_kernel):
    python, mode = request.param
    return Handover(start_kernel(load=False, python=python), mode == "loaded")


def test_loading_from_the_configuration(handover):
    front = handover.front
    (front.folder / "ipython/profile_default/ipython_config.py").write_text(
        dedented(f"""
            c.InteractiveShellApp.extensions = {["ipytriage"] * handover.loads}
            c.InteractiveShellApp.exec_lines = ['configured = 1']

            """)
    )
    front.restart()
    first = front.ok("print('hello')\nconfigured")
    assert (first.stdout, first.value, first.reply["execution_count"]) == ("hello\n", "1", 1)
    handover.check()
    assert front.evaluate("configured") == 1


def test_loading_while_the_debugger_is_on(handover):
    front, debugger = handover.front, Debugger(handover.front)
    debugger.start()
    front.ok("early = 41")
    assert front.ok(handover.line).stderr == ""
    debugger.stop_in_a_cell(4)
    handover.check()
    for options in ("--discard", "--backend fresh") if handover.loads else ():
        result = front.ok(f"%%isolate {options}\nprint(early)")
        assert (result.stdout, result.stderr) == ("41\n", "")
    assert debugger.variables()["early"] == "41"
    debugger.stop_in_a_cell(5)


def test_code_and_threads_from_before_loading_come_along(handover):
    front = handover.front
    front.ok(WAIT_FOR)
    front.ok("""
        import asyncio, ipywidgets, threading
        from concurrent.futures import ThreadPoolExecutor
        earlier = ThreadPoolExecutor(1)
        earlier.submit(int).result()
        slider, inbox = ipywidgets.IntSlider(), asyncio.Queue()
        task = asyncio.ensure_future(inbox.get())
    """)
    loading = front.ok(f"""
        def note():
            wait_for("go")
            with open("notes", "a") as notes:
                print(os.getpid(), file=notes)
        noter = threading.Thread(target=note)
        noter.start()
        print("before")
        {handover.line}
        print("after")
        open("go", "w").close()
        noter.join()
        os.getpid()
    """)
    assert (loading.stdout, loading.added_text) == ("before\nafter\n", "")
    assert int(loading.value) == front.pid()
    handover.check()

    assert front.evaluate("earlier.submit(int, '3').result(30)") == 3
    front.set_widget(front.evaluate("slider.model_id"), value=6)
    assert front.ok("inbox.put_nowait(slider.value)\nawait asyncio.wait_for(task, 30)").value == "6"
    # A thread that went on in the proxy as well would have written a second line.
    assert front.shut_down() == 0
    assert (front.folder / "notes").read_text() == f"{loading.value}\n"


def test_what_was_opened_before_loading_can_be_closed_after(handover):
    front = handover.front
    front.ok("""
        import fcntl, os, socket
        listener, file = socket.create_server(("127.0.0.1", 0)), open("early.txt", "w")
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write("once")
        reader, writer = os.pipe()
    """)
    front.ok(handover.line)
    address = front.evaluate("listener.getsockname()")
    front.ok("""
        listener.close()
        file.close()
        os.close(writer)
        with open("early.txt") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.set_blocking(reader, False)
        assert os.read(reader, 1) == b""
    """)
    socket.create_server(address).close()
    handover.check()
    assert front.shut_down() == 0
    assert (front.folder / "early.txt").read_text() == "once"


@pytest.mark.parametrize("fails", [False, True], ids=["finishes", "raises"])
def test_run_all_behind_the_cell_that_loads(handover, fails):
    front = handover.front
    first = f"{WAIT_FOR}\nwait_for('queued')\n{handover.line}\nseen = [0]\nassert not {fails}"
    cells = [first, *(f"seen.append({n})\nprint(seen)" for n in (1, 2))]
    requests = [front.submit(cell, stop_on_error=True) for cell in cells]
    front.message(answers(requests[0], "execute_input"))
    (front.folder / "queued").touch()
    results = [front.result(request) for request in requests]
    if fails:
        assert [result.reply["status"] for result in results] == ["error", "aborted", "aborted"]
        front.ask("kernel_info")
    else:
        assert [result.stdout for result in results] == ["", "[0, 1]\n", "[0, 1, 2]\n"]
        assert [result.reply["execution_count"] for result in results] == [1, 2, 3]
    handover.check()
    assert front.evaluate("seen") == ([0] if fails else [0, 1, 2])
    replies = [message for message in front.received if message["msg_type"] == "execute_reply"]
    assert [reply["parent_header"]["msg_id"] for reply in replies[:3]] == requests
    assert len({reply["parent_header"]["msg_id"] for reply in replies}) == len(replies)
