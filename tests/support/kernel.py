"""A real ipykernel, driven as a front end drives it."""

import ast
import os
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from jupyter_client import KernelManager

from .limits import cap_resources, user_environment

ANSI = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Result:
    """What one cell sent."""

    messages: list = field(default_factory=list)
    reply: dict = field(default_factory=dict)

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(content["text"] for content in self.contents("stream") if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def value(self):
        results = self.contents("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def error(self):
        return self.reply.get("ename")

    @property
    def traceback(self):
        return ANSI.sub(
            "", "\n".join(line for error in self.contents("error") for line in error["traceback"])
        )

    @property
    def displays(self):
        """The cell's own displays and updates."""
        shown = self.contents("display_data", "update_display_data")
        return [content for content in shown if "ipytriage" not in content["metadata"]]

    @property
    def added_with_gauge(self):
        """The displays and updates that ipytriage added."""
        shown = self.contents("display_data", "update_display_data")
        return [content for content in shown if "ipytriage" in content["metadata"]]

    @property
    def added(self):
        """The same without the gauge of a long cell, which any cell can get on a slow machine."""
        ours = self.added_with_gauge
        gauges = [c.get("transient") for c in ours if c["data"]["text/plain"].startswith("isolated, ")]
        return [content for content in ours if content.get("transient") not in gauges]

    @property
    def added_text(self):
        return ANSI.sub("", "\n".join(content["data"]["text/plain"] for content in self.added_with_gauge))


class Kernel:
    def __init__(self, folder, python=sys.executable, **environment):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.manager = KernelManager(transport="ipc", connection_file=str(self.folder / "k.json"))
        self.manager.ip = str(self.folder / "k")
        self.manager.kernel_spec.argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.log = os.open(self.folder / "kernel.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.manager.start_kernel(
            cwd=str(self.folder),
            env=user_environment(IPYTHONDIR=self.folder / "ipython", **environment),
            preexec_fn=cap_resources,
            stdout=self.log,
            stderr=subprocess.STDOUT,
        )
        self._connect()

    def restart(self):
        self.client.stop_channels()
        self.manager.restart_kernel(now=True)
        self._connect()

    def _connect(self):
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(timeout=120)

    def run(self, code, *, answers=(), on_message=None, timeout=180, silent=False):
        """Run a cell to its end. `answers` go to input(), and `on_message` sees each output as it comes.

        A cell that is written as an indented block loses the indentation and the blank lines around it.
        Code that runs `silent` is no cell, so several such requests in a row cost only one standby.
        """
        if re.fullmatch(r"\n.*\n +", code, re.DOTALL):
            code = textwrap.dedent(code).strip("\n")
        request = self.client.execute(code, silent=silent, allow_stdin=True, stop_on_error=False)
        result, answers, idle, later = Result(), iter(answers), False, None
        channels = [self.client.iopub_channel, self.client.stdin_channel, self.client.shell_channel]
        by_socket = {channel.socket: channel for channel in channels}
        deadline = time.monotonic() + timeout
        while not (idle and result.reply):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The cell did not end. Its output: {result.stdout}{result.stderr}")
            ready = zmq.select(list(by_socket), [], [], 1)[0]
            if not ready and not self.manager.is_alive():
                raise ChildProcessError(f"The kernel died: {(self.folder / 'kernel.log').read_text()}")
            # ipykernel sends no reply if Stop lands in its own code. The reply to a later request tells.
            if idle and not ready and not later:
                later = self.client.kernel_info()
            for socket in ready:
                message = by_socket[socket].get_msg(timeout=0)
                if message["msg_type"] == "kernel_info_reply" and message["parent_header"]["msg_id"] == later:
                    result.reply = result.reply or {"status": "aborted", "ename": "KeyboardInterrupt"}
                if message["parent_header"].get("msg_id") != request:
                    continue
                if message["msg_type"] == "execute_reply":
                    result.reply = message["content"]
                elif message["msg_type"] == "status":
                    idle = message["content"]["execution_state"] == "idle"
                else:
                    result.messages.append(message)
                    if on_message:
                        on_message(message)
                    if message["msg_type"] == "input_request" and (answer := next(answers, None)) is not None:
                        self.client.input(answer)
        return result

    def ok(self, code, **options):
        """Run a cell that must not fail."""
        result = self.run(code, **options)
        assert result.reply["status"] == "ok", result.traceback + result.stderr + result.added_text
        return result

    def evaluate(self, expression, **options):
        """The value of an expression whose repr is a literal."""
        return ast.literal_eval(self.ok(f"print(repr(({expression})))", **options).stdout)

    def clear(self):
        """Delete the variables. `%reset` collects garbage, which takes 0.5 s after torch unless it is frozen."""
        self.ok("__import__('gc').freeze()\n%reset -f", silent=True)
        return self

    def report(self):
        return self.evaluate("__import__('ipytriage').last().to_dict()", silent=True)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        os.close(self.log)
