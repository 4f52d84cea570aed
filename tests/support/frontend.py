"""A front end that keeps every message, for requests other than cells and for output between cells."""

import ast
import sys
import textwrap
import time
from pathlib import Path

import pytest
import zmq

from .kernel import Result
from .needs import STACKS
from .processes import has_ended

DEATHS = {
    "SIGSEGV": "__import__('ctypes').string_at(8)",
    "SIGKILL": "__import__('os').kill(__import__('os').getpid(), 9)",
    "exit": "__import__('os')._exit(3)",
}
SEGFAULT = DEATHS["SIGSEGV"]
EVERY_STACK = [pytest.param(python, id=Path(python).parts[-3]) for python in [sys.executable, *STACKS]]
# A cell waits for a file that the test makes, since a pipe or a socket would be fenced at a takeover.
WAIT_FOR = """
import os, time
def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


def answers(request, *kinds):
    """A test for messages of these kinds that belong to the request."""
    return lambda message: message["parent_header"].get("msg_id") == request and message["msg_type"] in kinds


class Frontend:
    """Drives a kernel that was started without ipytriage, in one of these modes.

    plain      ipytriage is not loaded. This is the oracle, and shows that a test's expectations are right.
    loaded     ipytriage is loaded, and cells are ordinary.
    isolated   Cells run under `%isolate on`.
    crashed    Cells run under `%isolate on`, and one dies wherever the test calls `maybe_crash`.
    """

    def __init__(self, kernel, mode):
        self.kernel, self.mode, self.folder = kernel, mode, kernel.folder
        self.plain = mode == "plain"
        self._prepare()

    def _prepare(self):
        self.received, self.stuck = [], False
        self.isolating = self.mode in ("isolated", "crashed")
        if not self.plain:
            self.ok("%load_ext ipytriage")
        if self.isolating:
            self.ok("%isolate on")

    def restart(self):
        self.kernel.restart()
        self._prepare()

    def renew(self):
        """Make a shared kernel ready for the next test, even if the last one broke it."""
        if self.stuck or not self.kernel.manager.is_alive():
            self.restart()
        self.received.clear()
        return self

    def stop_isolating(self):
        if self.isolating:
            self.ok("%isolate off")
        self.isolating = False

    def send(self, kind, content=None, *, channel="shell", buffers=(), **header):
        client = self.kernel.client
        message = client.session.msg(kind, content or {})
        message["header"].update(header)
        client.session.send(getattr(client, f"{channel}_channel").socket, message, buffers=list(buffers))
        return message["header"]["msg_id"]

    def until(self, look, timeout=90):
        """Receive messages until `look` returns something, and return that."""
        client, deadline = self.kernel.client, time.monotonic() + timeout
        channels = [client.iopub_channel, client.shell_channel, client.control_channel, client.stdin_channel]
        by_socket = {channel.socket: channel for channel in channels}
        while not (found := look()):
            ready = zmq.select(list(by_socket), [], [], 1)[0]
            if not ready and not self.kernel.manager.is_alive():
                raise ChildProcessError(f"The kernel died: {(self.folder / 'kernel.log').read_text()}")
            if time.monotonic() > deadline:
                self.stuck = True
                last = [(message["msg_type"], message["content"]) for message in self.received[-6:]]
                raise TimeoutError(f"The message did not come. The last ones were {last}")
            self.received.extend(by_socket[socket].get_msg(timeout=0) for socket in ready)
        return found

    def message(self, matches, **options):
        return self.until(lambda: next(filter(matches, self.received), None), **options)

    def printed(self, text, name="stdout"):
        """Wait until the stream has shown the text, under any request, and return all that it has shown."""
        self.until(lambda: text in Result(self.received).stream(name))
        return Result(self.received).stream(name)

    def ask(self, kind, content=None, **options):
        request = self.send(f"{kind}_request", content, **options)
        return self.message(answers(request, f"{kind}_reply"))["content"]

    def outputs(self, request, **options):
        """Wait until the kernel has handled the request, and return what it sent for it."""
        is_status = answers(request, "status")
        self.message(lambda m: is_status(m) and m["content"]["execution_state"] == "idle", **options)
        return Result([m for m in self.received if m["parent_header"].get("msg_id") == request])

    def submit(self, code, *, stop_on_error=False, **header):
        content = {"code": textwrap.dedent(code).strip("\n"), "silent": False, "store_history": True}
        content |= {"user_expressions": {}, "allow_stdin": True, "stop_on_error": stop_on_error}
        return self.send("execute_request", content, **header)

    def result(self, request, **options):
        reply = self.message(answers(request, "execute_reply"), **options)["content"]
        return Result(self.outputs(request).messages, reply)

    def run(self, code, **options):
        return self.result(self.submit(code), **options)

    def ok(self, code, **options):
        result = self.run(code, **options)
        assert result.reply["status"] == "ok", result.traceback + result.stderr + result.added_text
        return result

    def evaluate(self, expression):
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stdout)

    def pid(self):
        """The process that runs the cells."""
        return self.evaluate("__import__('os').getpid()")

    def crash(self, code=SEGFAULT, isolated=True):
        """Run a cell that dies, check that a standby took over, and return the report's notices."""
        before = self.pid()
        result = self.run(
            ("%%isolate\n" if isolated and not self.isolating else "") + textwrap.dedent(code).strip("\n")
        )
        assert result.error == "CellCrashed", result.traceback + result.added_text
        notices = self.evaluate("__import__('ipytriage').last().to_dict()['notices']")
        assert self.pid() not in (before, self.kernel.pid)
        assert has_ended(before)
        return notices

    def maybe_crash(self):
        if self.mode == "crashed":
            self.crash()

    def comm(self, comm_id, data, buffers=()):
        return self.outputs(self.send("comm_msg", {"comm_id": comm_id, "data": data}, buffers=buffers))

    def set_widget(self, model_id, **state):
        return self.comm(model_id, {"method": "update", "state": state, "buffer_paths": []})

    def click(self, model_id):
        return self.comm(model_id, {"method": "custom", "content": {"event": "click"}})

    def complete(self, code):
        return self.ask("complete", {"code": code, "cursor_pos": len(code)})["matches"]

    def answer(self, request, *lines):
        """Type a line at each of the cell's prompts, and return the prompts."""
        prompts = []
        for line in lines:
            asked = self.message(answers(request, "input_request"))
            self.received.remove(asked)
            prompts.append(asked["content"])
            self.kernel.client.input(line)
        return prompts

    def exit_status(self):
        """Wait for the process that Jupyter started to end."""
        return self.kernel.manager.provisioner.process.wait(60)

    def shut_down(self, restart=False):
        self.ask("shutdown", {"restart": restart}, channel="control")
        return self.exit_status()


def lost_names(notices):
    return {name for notice in notices if notice["code"] == "lost" for name in notice["names"]}


def widget_updates(result, model_id):
    """The changes of state that the kernel sent for a widget."""
    sent = [content["data"] for content in result.contents("comm_msg") if content["comm_id"] == model_id]
    return [data["state"] for data in sent if data["method"] == "update"]
