"""Runs code around each of ipykernel's shell handlers, and ends a request whose handler has died."""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
from collections.abc import Callable, Iterator
from typing import Any

from ..common.logs import suppress
from ..common.protocol import Request
from ..common.signal_handlers import ignore, in_main_thread
from .checks import UnsupportedVersionError
from .ipykernel_parts import KernelParts
from .ipython_shell import current_shell

# These requests run the user's code. The others, such as a request for history, need no standby.
KINDS = ("execute_request", "complete_request", "inspect_request", "comm_open", "comm_msg", "comm_close")
# Such a function takes a request's message and idents, and yields whether the request is still to be handled.
Around = Callable[[dict[str, Any], list[bytes]], contextlib.AbstractContextManager[bool]]


class Requests:
    def __init__(self, parts: KernelParts) -> None:
        self._parts, self._kernel = parts, parts.kernel

    @contextlib.contextmanager
    def wrapped(self, around: Around) -> Iterator[None]:
        """Run `around` around each request. Stop raises only inside the request's own handler, never in `around`.

        ipykernel lets Stop raise from its `pre_handler_hook` to its `post_handler_hook`, but catches it only
        in the handler between them, and exits if it lands outside. So the first hook is put off until then.
        """
        kernel, handlers = self._kernel, self._kernel.shell_handlers
        originals, allow_stop = dict(handlers), kernel.pre_handler_hook
        put_off: list[Any] = []  # This holds SIGINT's idle-time handler, until the request takes it.

        def put_off_stop() -> None:
            kind = self.current().kind
            if in_main_thread() and kind in ours and handlers.get(kind) is ours[kind]:
                kernel.saved_sigint_handler = signal.signal(signal.SIGINT, ignore)
                put_off[:] = [kernel.saved_sigint_handler]
            else:
                allow_stop()

        async def handle(kind: str, stream: Any, idents: list[bytes], message: dict[str, Any]) -> None:
            # ipykernel calls no hook for a widget's message that arrives while a cell awaits.
            is_put_off = in_main_thread() and bool(put_off)
            idle_handler = put_off.pop() if is_put_off else None
            with around(message, idents) if kind in KINDS else contextlib.nullcontext(True) as is_wanted:
                try:
                    try:
                        if is_put_off:
                            allow_stop()
                        if is_wanted and inspect.isawaitable(
                            work := originals[kind](stream, idents, message)
                        ):
                            await work
                    finally:
                        if is_put_off:
                            signal.signal(signal.SIGINT, ignore)
                finally:
                    if is_put_off:  # A Stop may have interrupted the block above.
                        signal.signal(signal.SIGINT, ignore)
                        kernel.saved_sigint_handler = idle_handler

        ours = {kind: functools.partial(handle, kind) for kind in originals}
        handlers.update(ours)
        kernel.pre_handler_hook = put_off_stop
        try:
            yield
        finally:
            handlers.update({kind: originals[kind] for kind in ours if handlers.get(kind) is ours[kind]})
            if kernel.pre_handler_hook is put_off_stop:
                kernel.pre_handler_hook = allow_stop

    def describe(self, message: dict[str, Any], idents: list[bytes]) -> Request:
        header, content = message["header"], message["content"]
        kind, names = header["msg_type"], tuple(map(bytes, idents))
        code = content.get("code") if kind == "execute_request" and not content.get("silent") else None
        if not isinstance(code, str):
            return Request(kind, header, names)
        count = self._kernel.shell.execution_count if content.get("store_history", True) else None
        return Request(kind, header, names, code, count, bool(content.get("stop_on_error", True)))

    @property
    def is_aborting(self) -> bool:
        """Whether a cell has just failed, and those that were waiting behind it are being cancelled."""
        return bool(getattr(self._kernel, "_aborting", False))

    def keep_aborting(self) -> None:
        """In a standby, ask for a new mark at which aborting stops. The dead process may have had the old one."""
        if self.is_aborting:
            self._kernel._abort_queues()

    def call_later(self, delay: float, function: Callable[[], object]) -> None:
        """Run a function in the main thread after a delay. Any thread may call this."""
        loop = self._parts.loop
        with suppress(RuntimeError):  # The kernel is shutting down.
            loop.call_soon_threadsafe(loop.call_later, delay, function)

    def current(self) -> Request:
        """Return the request under which output appears now."""
        header = self._kernel.get_parent("shell").get("header", {})
        return Request(header.get("msg_type", ""), header)

    def show_under(self, request: Request) -> None:
        message = {"header": request.header, "content": {}, "metadata": {}}
        self._kernel.set_parent(list(request.idents), message, channel="shell")

    def fail(self, request: Request, error: BaseException, traceback: list[str]) -> None:
        kernel, parent = self._kernel, {"header": request.header}
        content: dict[str, Any] = {
            "status": "error",
            "ename": type(error).__name__,
            "evalue": str(error),
            "traceback": traceback,
        }
        if request.kind == "execute_request":
            content |= {"execution_count": request.count or kernel.shell.execution_count - 1}
            content |= {"user_expressions": {}, "payload": []}
        if request.kind.endswith("_request"):
            kind = request.kind.replace("_request", "_reply")
            kernel.session.send(self._parts.replies, kind, content, parent, list(request.idents))
        if request.aborts:
            kernel._abort_queues(request.header.get("subshell_id"))
        kernel._publish_status("idle", "shell", parent)


def self_test() -> None:
    requests = Requests(KernelParts.of(current_shell().kernel))
    with requests.wrapped(lambda *_: contextlib.nullcontext(True)):
        if requests.current().kind != "execute_request" or requests.is_aborting:
            raise UnsupportedVersionError.of("ipykernel", "the request that it is handling cannot be found")
