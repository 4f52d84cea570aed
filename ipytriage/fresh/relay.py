"""Republishes a child's displays, results, tracebacks and widget messages through the kernel's own shell."""

import builtins
import getpass
import sys
from typing import Any

from ..compat.ipython_shell import SHOW_TRACEBACK, resend_widgets
from .child.outputs import plain
from .messages import Clear, Display, Input, Published, Result, ShellCall, Traceback
from .tracebacks import HeldOutputs, stand_in


def _is_request(message: object) -> bool:
    """Whether the message asks something of the front end, as Colab's `userdata.get` does."""
    return isinstance(message, Published) and message.kind.endswith("_request")


class Relay:
    def __init__(self, shell: Any, muted: bool) -> None:
        self._shell, self._muted = shell, muted
        self._touched_comms: set[str] = set()
        self.traceback: Traceback | None = None
        self.held = HeldOutputs()
        self._has_asked = False

    def show(self, message: object) -> None:
        # A request is no output, and the cell would wait for its answer for ever.
        if self._muted and not _is_request(message):
            return
        match message:
            case Display(data, metadata, transient, update):
                self.held.follow(
                    self._shell.display_pub.publish, data, metadata, transient=transient, update=update
                )
            case Clear(wait):
                self.held.follow(self._shell.display_pub.clear_output, wait)
            case Result():
                self.held.follow(self._show_result, message)
            case Traceback():
                self.held.release()
                self.traceback = message
                self.held.hold(self.show_traceback) if message.ends_cell else self.show_traceback()
            case Published():
                self._publish(message)
            case ShellCall(method, arguments):
                getattr(self._shell, method)(*arguments)

    def show_traceback(self) -> None:
        if self.traceback:
            error = stand_in(self.traceback.name, self.traceback.text)
            SHOW_TRACEBACK.of(self._shell)(type(error), error, self.traceback.lines)

    def ask(self, question: Input) -> str:
        if self._muted:
            raise EOFError("A re-run cannot ask for input.")
        return getpass.getpass(question.prompt) if question.password else builtins.input(question.prompt)

    def read_answer(self) -> Any:
        """Return the front end's next message on the stdin channel, or None if none has come."""
        kernel = self._shell.kernel
        try:
            return plain(kernel.session.recv(kernel.stdin_socket)[1])
        except (ValueError, TypeError):  # It was malformed or wrongly signed.
            return None

    def restore_widgets(self) -> None:
        """After a rollback, make the front end's widgets agree with the kernel's again."""
        if self._touched_comms:
            resend_widgets(self._shell.kernel, self._touched_comms)

    def _show_result(self, result: Result) -> None:
        captured = getattr(sys.displayhook, "outputs", None)  # The hook has this list under %%capture.
        if captured is not None:
            captured.append({"data": result.data, "metadata": result.metadata})
            return
        hook = self._shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        if result.data:
            hook.write_format_data(result.data, result.metadata)
            hook.log_output(result.data)
        hook.finish_displayhook()

    def _publish(self, message: Published) -> None:
        kernel = self._shell.kernel
        # Drain old answers first. Each child numbers its requests from the start, so it would take one for its own.
        while _is_request(message) and not self._has_asked:
            self._has_asked = self.read_answer() is None
        if message.kind == "comm_msg" and message.content["comm_id"] in kernel.comm_manager.comms:
            self._touched_comms.add(message.content["comm_id"])
        kernel.session.send(
            kernel.iopub_socket,
            message.kind,
            message.content,
            parent=self._shell.get_parent(),
            metadata=message.metadata,
            buffers=message.buffers,
        )
