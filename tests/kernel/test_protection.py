"""`%load_ext ipytriage` alone: a death in an ordinary cell, or between cells, is survived."""

import itertools
import os
import random
import signal
import sys
import threading

import pytest

from ipytriage.common.processes.procfs import number_after, read_text

from ..support.confinement import FORBID, SmallMachine, python_without_ptrace
from ..support.frontend import EVERY_STACK, SEGFAULT, WAIT_FOR, Frontend, answers
from ..support.kernel import Result
from ..support.processes import has_ended
from ..support.stuck import stuck_library
from ..support.text import dedented

PROTECTION = "get_ipython().magics_manager.registry['TriageMagics'].controller.runner.protection"
OPENAT = ("257 ", "56 ")  # On x86-64, and on aarch64.
BUTTONS = f"""
import ipywidgets
clicks = []
good, bad = ipywidgets.Button(), ipywidgets.Button()
good.on_click(lambda _: clicks.append('good'))
def explode(_):
    clicks.append('bad')
    {SEGFAULT}
bad.on_click(explode)
"""


@pytest.fixture(scope="module", params=EVERY_STACK)
def _each_stack(request, start_lasting_kernel):
    return Frontend(start_lasting_kernel(load=False, python=request.param), "loaded")


@pytest.fixture
def each(_each_stack):
    return _each_stack.renew()


@pytest.fixture(scope="module")
def _shared(start_lasting_kernel):
    return Frontend(start_lasting_kernel(load=False), "loaded")


@pytest.fixture
def front(_shared):
    return _shared.renew()


@pytest.fixture
def own(start_kernel):
    return Frontend(start_kernel(load=False), "loaded")


def last(front):
    return front.evaluate("__import__('ipytriage').last().to_dict()")


def shown(front, text):
    """Wait until ipytriage has displayed the text, under any request."""
    front.until(lambda: text in " ".join(Result(front.received).added_text.split()))


@pytest.mark.quick
def test_a_death_shows_the_report_and_rolls_back(each):
    count = each.ok("x = [1]").reply["execution_count"]
    cell = dedented(f"""
        x.append(2); y = 3
        print('so far')
        {SEGFAULT}
        """)
    result = each.run(cell)
    assert (result.error, result.stdout, result.reply["execution_count"]) == (
        "CellCrashed",
        "so far\n",
        count + 1,
    )
    assert result.traceback == (
        "CellCrashed: Segmentation fault in line 3 of this cell; your variables are as they were"
    )
    assert "_ctypes" in result.added_text
    assert each.evaluate(f"x, 'y' in dir(), In[{count + 1}], len(In)") == ([1], False, cell, count + 3)
    assert (last(each)["cell"], last(each)["state"]) == (cell, "rolled-back")
    states = [content["execution_state"] for content in result.contents("status")]
    assert states == ["busy", "idle"]


def test_run_all_stops_at_the_death_and_repeats_nothing(each):
    cells = ["n = 0", "n += 1; print('once')", f"n += 10; {SEGFAULT}", "n += 100", "n += 1000"]
    requests = [each.submit(cell, stop_on_error=True) for cell in cells]
    results = [each.result(request) for request in requests]
    assert [result.reply["status"] for result in results] == ["ok", "ok", "error", "aborted", "aborted"]
    assert each.evaluate("n") == 1
    assert Result(each.received).stdout.count("once") == 1
    assert [len(list(filter(answers(request, "execute_reply"), each.received))) for request in requests] == [
        1
    ] * 5


def test_a_death_straight_after_an_error(each):
    each.result(each.submit("z = 1; 1 / 0", stop_on_error=True))
    requests = [each.submit(cell, stop_on_error=True) for cell in (SEGFAULT, "z = 2")]
    assert [each.result(request).reply["status"] for request in requests] == ["error", "aborted"]
    assert each.evaluate("z") == 1


def test_a_death_in_a_widget_callback(each):
    count = each.ok(BUTTONS).reply["execution_count"]
    good, bad = each.evaluate("good.model_id, bad.model_id")
    each.click(good)
    each.click(bad)
    shown(each, f"in a widget callback; your variables are as they were after cell [{count + 1}]")
    result = each.ok("print(clicks)")
    assert result.stdout == "['good']\n"
    assert "survived a death before this cell" in result.added_text
    each.click(good)
    assert each.ok("print(clicks)").added == []
    assert each.evaluate("clicks") == ["good", "good"]


def test_a_death_in_a_completion(each):
    each.ok(
        dedented(f"""
            class Bomb:
                def __dir__(self):
                    {SEGFAULT}
            bomb, kept = Bomb(), 5
            """)
    )
    each.ok("%config Completer.use_jedi = False")
    assert each.ask("complete", {"code": "bomb.", "cursor_pos": 5})["ename"] == "CellCrashed"
    report = last(each)
    assert (report["activity"], report["cell"], each.evaluate("kept")) == ("in a completion", None, 5)
    assert "kept" in each.complete("kep")
    each.ok("del bomb")


BACKGROUND = {
    "thread": "threading.Thread(target=lambda: (wait_for('go'), explode()), name='feeder').start()",
    "timer": "timer = threading.Timer(1, explode); timer.name = 'feeder'; timer.start()",
    "task": "task = asyncio.ensure_future(feeder())",
}


@pytest.mark.parametrize("kind", BACKGROUND)
def test_a_death_in_the_background(front, kind):
    front.ok(WAIT_FOR)
    count = front.ok(f"""
import asyncio, threading
def explode():
    {SEGFAULT}
async def feeder():
    while not os.path.exists('go'):
        await asyncio.sleep(0.01)
    explode()
state = {kind!r}
{BACKGROUND[kind]}
""").reply["execution_count"]
    (front.folder / "go").touch()
    what = "task" if kind == "task" else "thread"
    shown(
        front, f"in a background {what} between cells; your variables are as they were after cell [{count}]"
    )
    pid, report = front.pid(), last(front)
    assert any(
        "`feeder`" in notice["text"] and notice["code"].endswith("-ended") for notice in report["notices"]
    )
    assert front.evaluate("state, [t.name for t in threading.enumerate() if t.name == 'feeder']") == (
        kind,
        [],
    )
    assert front.pid() == pid
    (front.folder / "go").unlink()


def test_a_kill_from_outside_between_cells(front):
    front.ok("x = 'kept'")
    os.kill(front.pid(), signal.SIGKILL)
    shown(front, "Killed between cells")
    assert front.evaluate("x") == "kept"


@pytest.mark.parametrize(
    "cell",
    [
        dedented(f"""
            import asyncio
            await asyncio.sleep(0)
            {SEGFAULT}
            """),
        f"%%time\n{SEGFAULT}",
        f"%%capture\n{SEGFAULT}",
        dedented(f"""
            class Bomb:
                def __repr__(self):
                    {SEGFAULT}
            Bomb()
            """),
        f"get_ipython().events.register('post_run_cell', lambda _: {SEGFAULT})",
        f"get_ipython().run_cell_magic('isolate', '', 'pass')\n{SEGFAULT}",
        "import os\nos.abort()",
        "import os, signal\nos.kill(os.getpid(), signal.SIGSEGV)",
        "import ctypes\nctypes.CDLL(None).exit(1)",
        "import os\nexec(compile('os._exit(1)', '/site-packages/library.py', 'exec'))",
    ],
)
@pytest.mark.quick
def test_every_kind_of_cell_and_death(front, cell):
    front.ok("x = 'kept'")
    assert front.run(cell).error == "CellCrashed"
    assert front.evaluate("x") == "kept"
    frames = [frame for thread in last(front)["threads"] if thread["culprit"] for frame in thread["frames"]]
    assert any(frame["user"] and frame["source"] for frame in frames)


def test_the_cell_that_loads_it(start_kernel):
    kernel = start_kernel(load=False)
    result = kernel.run(f"""
        early = 1
        %load_ext ipytriage
        late = 2
        {SEGFAULT}
        """)
    assert result.traceback.endswith(
        "in line 4 of this cell; your variables are as they were before line 3 of this cell"
    )
    assert kernel.evaluate("early, 'late' in dir()") == (1, False)
    assert kernel.run(f"%reload_ext ipytriage\n{SEGFAULT}").error == "CellCrashed"
    assert kernel.run(SEGFAULT).error == "CellCrashed"


def test_an_ordinary_cell_is_otherwise_untouched(own):
    own.ok("%config TriageMagics.timeout = 0.01\n%config TriageMagics.output_limit = 10")
    own.ok(
        dedented("""
            %config TriageMagics.stall_note = 0.01
            %config TriageMagics.memory_limit = '1M'
            """)
    )
    # The gauge of an isolated cell would have come after three seconds.
    result = own.ok(
        dedented("""
            import time
            held = bytearray(b'x' * 2**26)
            print('a' * 10**5)
            time.sleep(3.6)
            """)
    )
    assert (len(result.stdout), result.added_with_gauge) == (10**5 + 1, [])
    assert "ipytriage" not in own.run("import os\nos.kill(2**22 + 1, 0)").traceback
    assert own.evaluate("__import__('ipytriage').last()") is None


def test_one_stop_only_interrupts(front):
    request = front.submit("x = 'changed'; print('waiting', flush=True); __import__('time').sleep(100)")
    front.printed("waiting")
    front.kernel.interrupt()
    result = front.result(request)
    assert (result.error, result.added_with_gauge, front.evaluate("x")) == (
        "KeyboardInterrupt",
        [],
        "changed",
    )


@pytest.mark.quick
def test_a_second_stop_ends_native_code_that_does_not_answer(front, tmp_path):
    front.ok("x = 'kept'")
    # A lock that is taken twice through PyDLL holds the GIL and ignores signals, as a stuck native call does.
    cell = dedented(f"""
        import ctypes
        library = ctypes.PyDLL({stuck_library(tmp_path)!r})
        x = 'changed'
        library.deadlock()
        """)
    pid, request = front.pid(), front.submit(cell)
    front.printed("stuck")
    front.kernel.interrupt()
    shown(front, "at library.deadlock(). You can wait for it. A second Stop ends it")
    os.kill(pid, 0)
    front.kernel.interrupt()
    assert front.result(request).traceback.startswith("CellCrashed: Interrupted in line 4 of this cell")
    assert (last(front)["outcome"], front.evaluate("x")) == ("interrupted", "kept")


def test_native_code_that_ends_after_one_stop_keeps_its_work(front):
    os.mkfifo(front.folder / "door")
    pid = front.pid()
    request = front.submit("""
        import ctypes, signal
        signal.siginterrupt(signal.SIGINT, False); signal.siginterrupt(signal.SIGURG, False)
        x = 'changed'; print('stuck', flush=True); ctypes.PyDLL(None).open(b'door', 0)
    """)
    front.printed("stuck")
    while not read_text(f"/proc/{pid}/syscall").startswith(OPENAT):
        os.sched_yield()
    front.kernel.interrupt()
    shown(front, "A second Stop ends it")
    os.close(os.open(front.folder / "door", os.O_WRONLY))
    assert front.result(request).error == "KeyboardInterrupt"
    assert front.evaluate("x") == "changed"
    front.ok("signal.siginterrupt(signal.SIGURG, True)")


@pytest.mark.parametrize(
    ("cell", "status"),
    [
        ("exit()", 0),
        ("get_ipython().kernel.do_shutdown(True)", 0),
        ("import os\nos._exit(3)", 3),
        (
            dedented("""
                from os import kill, getpid
                def restart(): kill(getpid(), 9)
                restart()
                """),
            -9,
        ),
    ],
)
def test_a_deliberate_end_is_an_end(own, cell, status):
    own.submit(cell)
    assert own.exit_status() == status


@pytest.mark.quick
def test_it_can_be_turned_off_and_on(own):
    own.ok("%config TriageMagics.protect = False")
    assert own.evaluate("open('/proc/self/status').read().split('TracerPid:')[1].split()[0]") == "0"
    assert own.run(f"%%isolate\n{SEGFAULT}").error == "CellCrashed"
    assert own.run(f"%config TriageMagics.protect = True\n{SEGFAULT}").error == "CellCrashed"
    own.submit(f"%config TriageMagics.protect = False\n{SEGFAULT}")
    assert own.exit_status() == -signal.SIGSEGV


def test_without_tracing_a_debugger_can_attach(own):
    own.ok("%config TriageMagics.trace = False\nx = 'kept'")
    pid = own.pid()
    assert number_after("TracerPid", read_text(f"/proc/{pid}/status")) == 0
    assert own.run(f"x = 'changed'\n{SEGFAULT}").traceback.startswith(
        "CellCrashed: Segmentation fault in line 2"
    )
    assert own.evaluate("x") == "kept"
    assert "no-trace" in [notice["code"] for notice in last(own)["notices"]]


def test_the_programs_of_an_ordinary_cell_are_not_traced(front):
    """That is what lets a set-uid program keep its rights."""
    front.ok("%%isolate\npass")
    front.ok("import os, subprocess, sys\nfrom concurrent.futures import ThreadPoolExecutor")
    tracer = "print(open('/proc/self/status').read().split('TracerPid:')[1].split()[0], end='')"
    start = f"subprocess.check_output([sys.executable, '-c', {tracer!r}])"
    assert front.evaluate(f"{start}, ThreadPoolExecutor().submit(lambda: {start}).result()") == (b"0", b"0")
    assert front.ok(tracer).stdout != "0"


def test_dear_standbys_are_taken_less_often(own):
    own.ok("n = 0")
    own.ok(
        dedented(f"""
            pace = {PROTECTION}.pace
            for _ in range(3): pace.spend(0, 1000)
            pace.spend = lambda *_: None
            pace.wait = lambda _: 1000
            """)
    )
    # The queue is full from the start, so that no idle time comes between them.
    own.ok(WAIT_FOR)
    requests = [own.submit(cell) for cell in ("wait_for('go')", "n += 1", "n += 1", SEGFAULT)]
    (own.folder / "go").touch()
    result = own.result(requests[-1])
    count = result.reply["execution_count"]
    assert "your variables are as they were after cell [" in result.traceback
    assert f"to [{count - 1}]. Run them again" in " ".join(result.added_text.split())
    assert own.evaluate("n, len(In)") == (0, count + 2)
    assert [len(list(filter(answers(request, "execute_reply"), own.received))) for request in requests] == [
        1
    ] * 4


def test_its_workarounds_can_be_verified(front):
    front.ok("address = 8")
    front.run("""
        import ctypes
        unused = 1
        ctypes.string_at(address)
        """)
    front.ok("%triage minimize --yes")
    assert "unused" not in last(front)["minimal_cell"]
    assert front.run(SEGFAULT).error == "CellCrashed"


def test_at_the_memory_ceiling(start_kernel, tmp_path):
    machine = SmallMachine(tmp_path)
    front = Frontend(start_kernel(load=False, python=machine.python), "loaded")
    front.ok(f"{WAIT_FOR}\nblock = bytearray([1]) * 2**27")

    def run_short(work):
        machine.set_available(4 * 2**30)
        front.received.clear()
        request = front.submit(f"{work}\nprint('ready', flush=True)\nwait_for('go')")
        front.printed("ready")
        machine.set_available(2**20)
        return request

    grown = front.result(run_short("block[0] = 2; new = bytes([2]) * 2**27"))
    assert "Stopped at the memory limit" in grown.traceback
    # A cell that needs little still runs there, with no standby to take the last of the memory.
    shown(front, "No standby could be taken (only 1.0 MiB")
    assert front.evaluate("block[0], 'new' in dir()") == (1, False)
    machine.set_available(4 * 2**30)
    front.ok("pass")

    # Here it is the standby that holds the memory, and without it there would have been room.
    request = run_short(
        "__import__('ctypes').memset((__import__('ctypes').c_char * 2**27).from_buffer(block), 3, 2**27)"
    )
    shown(front, "the standby was given up")
    machine.set_available(4 * 2**30)
    (front.folder / "go").touch()
    assert (front.result(request).error, front.evaluate("block[0]")) == (None, 3)
    assert front.run(SEGFAULT).error == "CellCrashed"


def test_without_ptrace(start_kernel, tmp_path):
    front = Frontend(start_kernel(load=False, python=python_without_ptrace(tmp_path)), "loaded")
    front.ok("x = 'kept'")
    assert front.run(f"x = 'changed'\n{SEGFAULT}").error == "CellCrashed"
    assert (
        front.run(f"""
            %%isolate
            x = 'changed'
            {SEGFAULT}
            """).error
        == "CellCrashed"
    )
    os.kill(pid := front.pid(), signal.SIGKILL)
    shown(front, "Killed between cells")
    assert (front.evaluate("x"), has_ended(pid)) == ("kept", True)
    front.submit("import os; os._exit(4)")
    assert front.exit_status() == 4


def test_where_no_standby_can_be_taken_one_notice_says_so(own):
    refused = own.ok(f"{FORBID}\nforbid('clone', 12)")
    assert "No standby could be taken (Cannot allocate memory)" in refused.added_text
    assert own.ok("x = 1").added == []


def test_a_death_on_a_subshell(front):
    subshell = front.ask("create_subshell", channel="control")["subshell_id"]
    front.ok("x = 'kept'")
    assert (
        front.result(front.submit(f"x = 'changed'\n{SEGFAULT}", subshell_id=subshell)).error == "CellCrashed"
    )
    assert front.result(front.submit("print(x)", subshell_id=subshell)).stdout == "kept\n"


def test_loaded_by_the_configuration(start_kernel, tmp_path):
    (tmp_path / "ipython_config.py").write_text('c.InteractiveShellApp.extensions.append("ipytriage")')
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nexec {sys.executable} "$@" --config={tmp_path}/ipython_config.py')
    wrapper.chmod(0o755)
    assert start_kernel(load=False, python=wrapper).run(SEGFAULT).error == "CellCrashed"


def test_the_first_fresh_cell_that_was_not_asked_for_says_so(own):
    assert own.ok("%%isolate --backend fresh\npass").added == []
    assert "own state does not travel" in " ".join(own.ok("%%isolate --env A=1\npass").added_text.split())
    assert own.ok("%%isolate --env A=1\npass").added == []


def test_stops_at_any_moment_leave_the_protection_on(own):
    rng = random.Random(1)
    for number in range(30):
        stop = threading.Timer(rng.uniform(0, 0.004), own.kernel.interrupt)
        stop.start()
        own.kernel.run(f"x = {number}")
        stop.join()
    own.kernel.run("pass")  # The last Stop may still be on its way.
    check_still_protected(own.kernel)


# It sends Stop during the next request, at the profiler's event for which `matches` has held `skipped` times.
STOP_AT = """
import signal, sys, traceback
def stop_at(matches, skipped):
    global has_stopped
    has_stopped = began = False
    def watch(frame, event, _):
        global has_stopped
        nonlocal skipped, began
        if (frame.f_code.co_name, event) == ("dispatch_shell", "call"):
            began = True
        elif began and (frame.f_code.co_name, event) == ("dispatch_shell", "return"):
            sys.setprofile(None)
        elif began and matches(frame, event) and (skipped := skipped - 1) < 0:
            sys.setprofile(None)
            has_stopped = True
            signal.raise_signal(signal.SIGINT)
    sys.setprofile(watch)

def in_our_cell_hook(frame, event):
    stack = [one.f_code for one, _ in traceback.walk_stack(frame)]
    hooks = (code for code, caller in zip(stack, stack[1:]) if caller.co_name == "trigger")
    return event in ("call", "c_return") and any("/ipytriage/" in code.co_filename for code in hooks)
"""


def check_still_protected(kernel):
    kernel.ok("x = 'last'")
    assert kernel.run(SEGFAULT).traceback.endswith("your variables are as they were")
    assert kernel.evaluate("x") == "last"


@pytest.mark.parametrize(
    ("function", "event", "skipped"),
    [
        ("pre_handler_hook", "return", 0),
        ("_around_request", "return", 0),
        ("execute_request", "call", 0),
        ("_around_request", "call", 1),
        ("post_handler_hook", "call", 0),
    ],
)
def test_a_stop_at_the_edge_of_a_request_leaves_the_protection_on(each, function, event, skipped):
    matches = f"lambda frame, event: (frame.f_code.co_name, event) == {(function, event)}"
    each.kernel.ok(f"{STOP_AT}stop_at({matches}, {skipped})")
    each.kernel.run("x = 'stopped'")
    assert each.kernel.evaluate("has_stopped")
    check_still_protected(each.kernel)


def test_a_stop_anywhere_in_the_hooks_around_a_cell_leaves_no_lock_held(own):
    own.kernel.ok(STOP_AT)
    for skipped in itertools.count():
        own.kernel.ok(f"stop_at(in_our_cell_hook, {skipped})")
        own.kernel.run("x = 'stopped'", timeout=60)
        if not own.kernel.evaluate("has_stopped"):
            break
    assert skipped > 10
    check_still_protected(own.kernel)
