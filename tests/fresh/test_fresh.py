"""What a fresh child gets from the kernel besides variables, and what it does not keep or count."""

import os

import pytest

from ..support.confinement import SmallMachine
from ..support.frontend import EVERY_STACK, Frontend, answers, widget_updates
from ..support.processes import CRASH, helpers, when_printed

FRESH = "%%isolate --backend fresh"
# A native object is pickled by its own method, so this one's action is part of sending the cell's results.
DEAR = """
import itertools, time
class Dear(itertools.repeat):
    def __reduce__(self):
        action()
        return Dear, (5,)
"""


@pytest.mark.parametrize(
    ("option", "action"),
    [
        ("--timeout 1.5", "time.sleep(2)"),
        ("--memory-limit 100M", "(b'x' * 200 * 2**20, time.sleep(0.5))"),
    ],
)
def test_limits_end_with_the_cell(shared_kernel, option, action):
    shared_kernel.ok(f"{DEAR}\ndef action(): {action}")
    shared_kernel.ok(f"{FRESH} {option}\ndear = Dear(5)")
    assert (shared_kernel.report()["outcome"], shared_kernel.evaluate("next(dear)")) == ("finished", 5)


def test_a_hang_while_sending_is_still_one(shared_kernel):
    shared_kernel.ok(f"{DEAR}\ndef action(): time.sleep(600)")
    shared_kernel.run(f"{FRESH} --hang 1\ndear = Dear(5)")
    assert (shared_kernel.report()["stopped_by"], shared_kernel.report()["phase"]) == ("hang", "sending")


def test_no_room_for_the_results_is_not_blamed_on_the_cell(start_kernel, tmp_path):
    machine = SmallMachine(tmp_path)
    kernel = start_kernel(python=machine.python)
    kernel.ok(f"{DEAR}\ndef action(): block = b'x' * 2**26; print('sending'); time.sleep(600)")
    fill = when_printed("sending", lambda _: machine.set_available(2**20))
    result = kernel.run(f"{FRESH}\ndear = Dear(5)", on_message=fill)
    machine.set_available(2**32)
    assert result.error == "IsolationError", result.added_text
    assert "The cell finished, but there is no room" in result.traceback


def test_the_last_report_is_there_for_a_function(shared_kernel):
    shared_kernel.ok("import ipytriage\ndef cause(): return ipytriage.last().signal")
    shared_kernel.run(f"{FRESH}\n{CRASH}")
    assert shared_kernel.ok(f"{FRESH}\ncause()").value == "'SIGSEGV'"


# Colab's secrets are asked for through the kernel's application, and the answers are numbered from 1 in each process.
ASK = """
import time, zmq
def secret(key):
    kernel = get_ipython().kernel
    app = kernel.parent
    parent = {"header": {"session": app.kernel.shell.parent_header["header"]["session"]}}
    request = app.session.msg("colab_request", content={"key": key}, metadata={"number": 1}, parent=parent)
    app.session.send(app.iopub_socket, request)
    while True:
        _, reply = kernel.session.recv(kernel.stdin_socket, zmq.NOBLOCK)
        if reply and reply["content"]["value"]["number"] == 1:
            return reply["content"]["value"]["data"]
        time.sleep(0.01)
"""


@pytest.mark.parametrize("python", EVERY_STACK)
def test_a_request_to_the_front_end_gets_its_own_answer(start_kernel, python):
    front = Frontend(start_kernel(load=False, python=python), "loaded")
    front.ok(ASK)
    for line in (FRESH, "%%isolate --backend fork --discard"):
        front.send("input_reply", {"value": {"number": 1, "data": "stale"}}, channel="stdin")
        front.ok("""
            import select
            select.select([get_ipython().kernel.stdin_socket], [], [])
            """)
        request = front.submit(f"{line}\nprint(secret('TOKEN'))")
        asked = front.message(answers(request, "colab_request", "execute_reply"))
        assert (asked["content"], asked["metadata"]) == ({"key": "TOKEN"}, {"number": 1})
        front.send("input_reply", {"value": {"number": 1, "data": "made up"}}, channel="stdin")
        assert front.result(request).stdout == "made up\n"


def resident(pid):
    with open(f"/proc/{pid}/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_a_spare_keeps_no_copy_of_a_modules_model(kernel):
    size = 200 * 2**20
    count = "open('imports', 'a').write(__name__ + ' ')\n"
    (kernel.folder / "small.py").write_text(f"{count}import json\njson.patched = lambda: 'yes'")
    (kernel.folder / "model.py").write_text(
        f"{count}import mmap\nprint('loading')\nweights = mmap.mmap(-1, {size}, mmap.MAP_PRIVATE)\n"
        f"weights.write(b'w' * {size})\ndef first(): return weights[0]"
    )
    (kernel.folder / "serving.py").write_text("import model\ndef predict(): return model.first()")
    kernel.ok("import json, small, serving")

    def cell(source):
        """Returns what the cell printed, and the user's modules that were imported for it."""
        (kernel.folder / "imports").write_text("")
        printed = kernel.ok(f"{FRESH}\n{source}").stdout
        assert [pid for pid in helpers(kernel)[1] if resident(pid) > size] == []
        return printed, (kernel.folder / "imports").read_text().split()

    # The first cells find out which modules are large.
    cell("pass"), cell("pass"), cell("pass")
    assert cell("print(json.patched())") == ("yes\n", [])
    assert cell("print(serving.predict())") == ("119\n", ["model"])


def test_a_widget_that_has_travelled_tells_the_front_end_of_a_change(shared_kernel):
    shared_kernel.ok(f"""
        {FRESH}
        import ipywidgets
        slider = ipywidgets.IntSlider()
        """)
    model = shared_kernel.evaluate("slider.model_id")
    assert widget_updates(shared_kernel.ok(f"{FRESH}\nslider.max = 50"), model) == [{"max": 50}]
    assert widget_updates(shared_kernel.ok("slider.max = 60"), model) == [{"max": 60}]
