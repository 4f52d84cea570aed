"""Sends the child's displays, results, tracebacks and widget messages to the kernel, never to a socket."""

import datetime
import numbers
import sys
import time
import tokenize
from collections.abc import Iterable, Mapping
from typing import Any

from ...common.logs import suppress
from ...compat.ipython_shell import REQUEST_INPUT, SHOW_TRACEBACK, VALIDATE_DISPLAY
from ..messages import Clear, Display, Input, Job, Published, ReadAnswer, Result, ShellCall, Traceback
from ..settings import is_notebook
from ..tracebacks import ends_cell
from .link import KernelLink

_NO_BLOCK = 1  # This is zmq.NOBLOCK. A terminal's child may not have zmq.
_POLL_SECONDS = 0.02


class Outputs:
    def __init__(self, shell: Any, link: KernelLink, job: Job) -> None:
        self._shell, self._link, self._job = shell, link, job
        self._quiet = ends_in_semicolon(job.body)
        self.results: list[object] = []

    def install(self) -> None:
        shell, send = self._shell, self._link.send
        shell.display_pub.publish = self._publish
        shell.display_pub.clear_output = lambda wait=False: send(Clear(bool(wait)))
        sys.displayhook = shell.display_trap.hook = self._show_result
        SHOW_TRACEBACK.replace(shell, self._show_traceback)
        shell.set_next_input = lambda text, replace=False: send(ShellCall("set_next_input", (text, replace)))
        if is_notebook(shell):
            shell.kernel.session.send = self._send_message
            shell.kernel.session.recv = self._receive_message
            # After `from getpass import getpass`, a variable holds the kernel's own method, which calls this one.
            REQUEST_INPUT.replace(
                shell.kernel, lambda prompt, *_, password=False: send(Input(prompt, password))
            )
        else:
            shell.ask_exit = lambda: send(ShellCall("ask_exit", ()))

    def _show_traceback(self, kind: type, error: object, lines: list[str]) -> None:
        text = "<exception str() failed>"
        with suppress(Exception):  # An exception's own `__str__` can raise anything.
            text = str(error)
        is_last = ends_cell(self._shell, error, self._job.file, self._job.body)
        self._link.send(Traceback(kind.__name__, text, lines, is_last))

    def _publish(
        self, data: Any, metadata: Any = None, *_: Any, transient: Any = None, update: bool = False, **__: Any
    ) -> None:
        VALIDATE_DISPLAY.of(self._shell.display_pub)(data, metadata)
        self._link.send(Display(plain(data), plain(metadata or {}), plain(transient or {}), update))

    def _show_result(self, value: object) -> None:
        if value is not None and not self._quiet:
            data, metadata = self._shell.display_formatter.format(value)
            self.results.append(value)
            self._link.send(Result(plain(data), plain(metadata)))

    def _send_message(self, _socket: Any, kind: Any, content: Any = None, *_: Any, **parts: Any) -> None:
        if isinstance(kind, Mapping):  # The caller has built the whole message.
            kind, content, parts = kind["header"]["msg_type"], kind["content"], dict(kind)
        buffers = [bytes(buffer) for buffer in parts.get("buffers") or ()]
        self._link.send(Published(kind, plain(content or {}), plain(parts.get("metadata") or {}), buffers))

    def _receive_message(self, _socket: Any, mode: int = _NO_BLOCK, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Replaces `Session.recv`, with which a cell can only be reading the stdin channel."""
        while (message := self._link.send(ReadAnswer())) is None and not mode & _NO_BLOCK:
            time.sleep(_POLL_SECONDS)
        return None if message is None else [], message


def plain(value: Any) -> Any:
    """Convert a value to built-in types, as Jupyter's JSON would. The kernel must not unpickle a user's class."""
    if value is None or type(value) in (str, bytes, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Iterable):
        return [plain(item) for item in value]
    raise ValueError(f"Can't clean for JSON: {value!r}")


def ends_in_semicolon(body: str) -> bool:
    if ";" not in body:
        return False
    blank = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT, tokenize.DEDENT)
    try:
        tokens = list(tokenize.generate_tokens(iter(body.splitlines(keepends=True)).__next__))
    except (tokenize.TokenError, SyntaxError):
        return body.rstrip().endswith(";")
    return next((token.string for token in reversed(tokens) if token.type not in blank), "") == ";"
