"""The child kernel's side of ipykernel.

ipykernel's own handlers, queue and event loop go on as before. Each socket is replaced by the link to the proxy,
and each of its other threads by one of ours, which starts when it is first needed. `KernelParts.of` has checked
the private parts that this module uses.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import inspect
import os
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import zmq

from ..common.logs import suppress
from ..common.protocol import Delivery, Frames, MarkQueue
from ..common.signal_handlers import drain
from .checks import UnsupportedVersionError
from .cpython import start_hidden_thread
from .ipykernel_parts import KernelParts, debugger_descriptors, loop_descriptors
from .ipython_shell import current_shell, resend_widgets

Send = Callable[[object], object]


class _Socket:
    """Imitates as much of a ZeroMQ socket as ipykernel, its GUI loops and Colab use."""

    def __init__(self, channel: str, send: Send) -> None:
        self._channel, self._send = channel, send
        self._waiting: deque[Any] = deque()
        is_read = channel in ("shell", "stdin")
        self.descriptors = [*os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)] if is_read else []

    def fileno(self) -> int:
        """Return a descriptor that is readable while a message is waiting."""
        return self.descriptors[0]

    def send_multipart(self, frames: list[Any], *_: Any, **__: Any) -> None:
        self._send(Frames(self._channel, [bytes(frame) for frame in frames]))

    def recv_multipart(self, *_: Any, **__: Any) -> Any:
        drain(self.fileno())
        if not self._waiting:
            raise zmq.Again
        item = self._waiting.popleft()
        self.wake()
        return item

    def put(self, item: Any) -> None:
        self._waiting.append(item)
        self.wake()

    def wake(self) -> None:
        if self._waiting:
            with suppress(BlockingIOError):
                os.write(self.descriptors[1], b"!")


class _StreamBuffer:
    """Replaces an OutStream's buffers. It sends each write at once, so that a death loses no printed text."""

    def __init__(self, stream: Any, send: Send) -> None:
        self._stream, self._send, self._name = stream, send, stream.name
        self._header: tuple[object, bytes] = None, b""
        self._unflushed = False

    def __getitem__(self, _parent: object) -> _StreamBuffer:
        return self

    def write(self, text: str) -> None:
        header, (known, pickled) = self._stream.parent_header, self._header
        if header is not known:
            self._header = known, pickled = header, pickle.dumps(header)
        self._unflushed = True
        self._send((self._name, text if type(text) is str else "".join(text), pickled))

    def flush(self) -> None:
        if self._stream.echo is not None:
            self._stream.echo.flush()
        if self._unflushed:
            self._unflushed = False
            self._send((self._name, None, b""))


class _LoopThread:
    """A thread with an event loop. It serves the control channel, or stands for a subshell in ipykernel's manager."""

    def __init__(self, name: str, replies: _Socket) -> None:
        self.aborting, self.asyncio_lock = False, asyncio.Lock()
        self.subshell_to_shell_channel = types.SimpleNamespace(from_socket=replies)
        self.loop = asyncio.new_event_loop()
        self.thread = start_hidden_thread(name, self._run)
        self.ident = self.thread.ident

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.loop.call_soon_threadsafe(_start, function, *arguments)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        with contextlib.closing(self.loop):
            self.loop.run_forever()


_TASKS: set[asyncio.Future[Any]] = set()  # A loop holds its tasks only weakly.


def _start(function: Callable[..., Any], *arguments: Any) -> None:
    if inspect.isawaitable(result := function(*arguments)):
        _TASKS.add(task := asyncio.ensure_future(result))
        task.add_done_callback(_TASKS.discard)


class JupyterChild:
    """Connects ipykernel, in the child kernel, to the proxy."""

    def __init__(self, parts: KernelParts, send: Send, proxy_descriptors: Collection[int]) -> None:
        self._parts, self._kernel, self._send = parts, parts.kernel, send
        self._sockets = {name: _Socket(name, send) for name in ("shell", "stdin", "control", "iopub")}
        self._dispatch = parts.requests._recv_callback
        self._control: _LoopThread | None = None
        self._leave_transport(proxy_descriptors)
        self._replace_sockets()
        self._replace_streams()
        self._replace_queue()
        self.adopt()

    @property
    def descriptors(self) -> list[int]:
        own = (number for socket in self._sockets.values() for number in socket.descriptors)
        wakers = loop_descriptors(self._parts.loop)[-2:]
        return [*own, *wakers, *self._parts.logs.values(), *debugger_descriptors()]

    @property
    def parts(self) -> KernelParts:
        return self._parts

    def adopt(self) -> None:
        """Wake the loop in a new child kernel. The one that died may have read the bytes that would have woken it."""
        self._kernel.session.pid = os.getpid()
        for name in ("shell", "stdin"):
            self._sockets[name].wake()
        self._parts.loop._write_to_self()

    def resend_widgets(self, comms: Collection[str]) -> None:
        resend_widgets(self._kernel, comms)

    def deliver(self, delivery: Delivery) -> None:
        """Pass a message to the thread that handles it. The thread that reads the link calls this."""
        channel, body, subshell = delivery.channel, delivery.body, delivery.subshell
        if channel == "stdin":
            self._sockets["stdin"].put(body)
        elif channel == "control":
            if self._control is None or not self._control.thread.is_alive():
                self._control = _LoopThread("Control", self._sockets["control"])
            self._control.call(self._handle_control, *body)
        elif channel == "debugger":
            self._keep_blank_lines(body)
        elif channel == "delete":
            if gone := self._parts.subshells._cache.pop(subshell, None):
                gone.call(gone.loop.stop)
        elif channel == "mark" and not self._parts.subshells:
            self._sockets["shell"].put(None)
        else:
            frames = [zmq.Frame(part, copy=True) for part in body or [b"stop aborting"]]
            subshell = self._subshell_for(body, subshell) if body and self._parts.subshells else subshell
            if subshell is None:
                self._sockets["shell"].put(frames)
            else:
                thread, dispatch = self._subshell(subshell)
                thread.call(dispatch, frames)

    def _take_requests(self, _flag: int = 0, limit: int | None = None) -> int:
        """Replaces `ZMQStream.flush`. A GUI loop calls it to learn whether it must return to the kernel's loop."""
        count = 0
        while count != limit:
            try:
                frames = self._sockets["shell"].recv_multipart()
            except zmq.Again:
                break
            count += 1
            if frames is None:
                self._kernel.schedule_dispatch(self._stop_aborting)
            else:
                _start(self._dispatch, frames)
        return count

    async def _stop_aborting(self) -> None:
        self._kernel._aborting = False

    def _abort_queue(self, subshell: str | None = None) -> None:
        """Start aborting requests. The proxy sends a mark after those that are waiting, and that ends it."""
        if subshell is None:
            self._kernel._aborting = True
        else:
            self._parts.subshells.set_subshell_aborting(subshell, True)
        if delay := 0 if self._parts.subshells else self._kernel.stop_on_error_timeout:
            self._parts.loop.call_later(delay, self._send, MarkQueue(subshell))
        else:
            self._send(MarkQueue(subshell))

    def _handle_control(self, idents: list[bytes], message: dict[str, Any]) -> Any:
        self._kernel.set_parent(idents, message, channel="control")
        return self._kernel.control_handlers[message["msg_type"]](
            self._kernel.control_stream, idents, message
        )

    def _subshell(self, name: str) -> tuple[_LoopThread, Callable[..., Any]]:
        from ipykernel import utils

        known = self._parts.subshells._cache
        if name not in known or not known[name].thread.is_alive():
            dispatch = functools.partial(self._kernel.shell_main, name)
            known[name] = thread = _LoopThread(f"subshell-{name}", self._sockets["shell"])
            # All of a subshell's requests share one context.
            vars(thread)["dispatch"] = getattr(utils, "_async_in_context", lambda same: same)(dispatch)
        return known[name], known[name].dispatch

    def _subshell_for(self, frames: list[bytes], default: str | None) -> str | None:
        """Choose a message's subshell. The answer to a widget's question goes to the subshell that asked it."""
        with suppress(ValueError, LookupError, AttributeError, TypeError):
            _, (_, header, _, _, content, *_) = self._kernel.session.feed_identities(frames)
            if self._kernel.session.unpack(header)["msg_type"] in ("comm_msg", "comm_close"):
                content = self._kernel.session.unpack(content)
                comm = self._kernel.comm_manager.comms[content["comm_id"]]
                found: str | None = comm._reply_subshell_for(content.get("data"), default)
                return found if found is None or found in self._parts.subshells._cache else default
        return default

    def _keep_blank_lines(self, keep: bool) -> None:
        """Keep a cell's leading blank lines while the debugger runs, so that its breakpoints stay in place."""
        from IPython.core.inputtransformer2 import leading_empty_lines

        transforms = self._kernel.shell.input_transformer_manager.cleanup_transforms
        if keep and leading_empty_lines in transforms:
            transforms.remove(leading_empty_lines)
        elif not keep and leading_empty_lines not in transforms:
            transforms.insert(0, leading_empty_lines)

    def _leave_transport(self, proxy_descriptors: Collection[int]) -> None:
        """Close the descriptors that stay with the proxy. pyzmq leaves its objects alone in a fork, so they stay."""
        parts, kernel = self._parts, self._kernel
        for number, (source, _) in list(kernel.io_loop.handlers.items()):
            if isinstance(source, zmq.Socket):
                kernel.io_loop.remove_handler(number)
        # The loop may already have scheduled a call that reads this stream's socket.
        parts.requests.socket = types.SimpleNamespace(
            EVENTS=0, events=0, closed=False, real=parts.requests.socket
        )
        rest = set(proxy_descriptors)
        for loop in parts.helper_loops:
            rest.difference_update(loop_descriptors(loop))
            for part in (loop._ssock, loop._csock, loop._selector):
                part.close()
        for number in rest:
            with suppress(OSError):
                os.close(number)
        atexit.unregister(parts.app.close)
        atexit.unregister(kernel.iopub_thread.stop)
        if parts.subshells:
            # The old subshells' objects are kept alive, so that none of their finalisers runs.
            self._old_subshells, parts.subshells._cache = parts.subshells._cache, {}
            parts.subshells._lock_cache = threading.Lock()

    def _replace_sockets(self) -> None:
        parts, kernel, sockets = self._parts, self._kernel, self._sockets
        kernel.stdin_socket = parts.app.stdin_socket = sockets["stdin"]
        # The request that is being handled holds these objects, so they are changed in place.
        for owner, name in (
            (parts.replies, "shell"),
            (kernel.control_stream, "control"),
            (kernel.iopub_thread, "iopub"),
        ):
            owner.send_multipart = sockets[name].send_multipart
        kernel.control_stream.flush = lambda *_, **__: 0
        kernel.iopub_thread.schedule = lambda function: function()
        kernel.iopub_thread.thread = threading.Thread()  # Streams do not wait for a thread that is not alive.

    def _replace_streams(self) -> None:
        for stream in self._parts.streams.values():
            buffer = _StreamBuffer(stream, self._send)
            vars(stream).update(_buffer=buffer, _buffers=buffer, _flush=buffer.flush, _should_watch=False)
            vars(stream).update(_schedule_flush=lambda: None, _is_master_process=lambda: True)
            stream._buffer_lock = contextlib.nullcontext()

    def _replace_queue(self) -> None:
        parts, kernel, shell = self._parts, self._kernel, self._sockets["shell"]

        async def nothing() -> None:
            pass

        kernel._abort_queues, kernel._flush_control_queue = self._abort_queue, nothing
        parts.requests.getsockopt = lambda _option: shell.fileno()
        parts.requests.flush = lambda flag=zmq.POLLIN, limit=None: (
            flag & zmq.POLLIN and self._take_requests(limit=limit)
        )
        parts.loop.add_reader(shell.fileno(), self._take_requests)


def pin_cell_folder() -> None:
    """Fix the folder of the cells' files. Its name holds the pid, and the proxy's debugger must agree on it."""
    if compiler := sys.modules.get("ipykernel.compiler"):
        folder = compiler.get_tmp_directory()
        for module in filter(None, (compiler, sys.modules.get("ipykernel.debugger"))):
            vars(module)["get_tmp_directory"] = lambda: folder


def self_test() -> None:
    parts, sent = KernelParts.of(current_shell().kernel), list[Any]()
    parts.loop._write_to_self()
    if not all(stream._is_master_process() for stream in parts.streams.values()):
        raise UnsupportedVersionError.of("ipykernel", "its streams belong to another process")
    parts.kernel.session.send(_Socket("iopub", sent.append), "status", {})
    if len(sent) != 1:
        raise UnsupportedVersionError.of("ipykernel", "its session does not send by `send_multipart`")
