"""The proxy's side of ipykernel.

Its main thread never returns from the handover, and passes whole messages between the sockets and the child
kernel. Its other threads go on as before: the heartbeat, iopub, and the control channel with the debugger.
`KernelParts.of` has checked the parts.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any

import zmq

from ..common.logs import suppress
from ..common.protocol import Delivery, Frames, Hello, MarkQueue, Restarted
from .checks import UnsupportedVersionError
from .ipykernel_parts import KernelParts
from .ipython_shell import current_shell

_DELIMITER = b"<IDS|MSG>"
_HEADER, _PARENT, _CONTENT = 2, 3, 5  # The places of a message's parts, counted from the delimiter.
_ANSWERED_HERE = frozenset(
    {"interrupt_request", "kernel_info_request", "usage_request", "connect_request", "debug_request"}
    | {"create_subshell_request", "delete_subshell_request", "list_subshell_request"}
)
_READ_VARIABLES = ("inspectVariables", "modules")
_READ_VARIABLES_UNLESS_STOPPED = ("variables", "richInspectVariables")
_MOST_FINISHED = 10_000


@dataclasses.dataclass
class _Request:
    delivery: Delivery
    header: dict[str, Any]
    started: bool = False


class JupyterFrontEnd:
    """Relays Jupyter's messages. It keeps each request until that ends, so that a new child kernel gets the rest."""

    interrupts_all = False  # Jupyter's interrupt reaches only the proxy's process group.

    def __init__(self, parts: KernelParts, pid: int, send: Callable[[Delivery], None]) -> None:
        self.comms: set[str] = set()
        self.finished: dict[str, None] = {}
        self._parts, self._kernel, self._pid, self._send = parts, parts.kernel, pid, send
        self._lock, self._numbers = threading.Lock(), itertools.count(1)
        self._requests: dict[str, _Request] = {}
        self._held: Frames | None = None
        self._unflushed: set[str] = set()
        self._current = self._streams_parent = self._kernel.get_parent("shell").get("header", {})
        self._unpickle = functools.lru_cache(maxsize=8)(pickle.loads)
        self._sockets = {"shell": parts.requests.socket, "stdin": self._kernel.stdin_socket}
        sys.stdout, sys.stderr = parts.streams["stdout"], parts.streams["stderr"]
        self._replayed: str | None = None  # The cell that a restart has sent again.
        self._note_earlier_requests()
        self._take_subshell_requests()
        self._take_control_requests()

    def wait(self, descriptors: Iterable[int]) -> None:
        poller = zmq.Poller()
        for source in (*descriptors, *self._sockets.values()):
            poller.register(source, zmq.POLLIN)
        poller.poll()
        self._take_requests()

    def write(self, name: str, text: str, parent: bytes | None = None) -> None:
        header = self._current if parent is None else self._unpickle(parent)
        if header.get("msg_id") != self._streams_parent.get("msg_id"):
            self.flush()
            self._streams_parent = header
            for stream in self._parts.streams.values():
                stream.set_parent({"header": header})
        self._unflushed.add(name)
        stream = self._parts.streams[name]
        type(stream).write(stream, text)  # IPython may have wrapped it, to keep a copy of all output.

    def echo(self, name: str, data: bytes) -> None:
        """Repeat what C code prints in the server's log, as ipykernel does."""
        if name in self._parts.logs:
            with suppress(OSError):
                os.write(self._parts.logs[name], data)

    def flush(self, only: str | None = None) -> None:
        for name in ("stdout", "stderr"):
            if name in self._unflushed and only in (None, name):
                self._unflushed.remove(name)
                self._parts.streams[name].flush()

    def handle(self, message: Frames | MarkQueue) -> None:
        if isinstance(message, MarkQueue):
            self._take_requests()
            self._deliver("mark", None, message.subshell)
        if self._held:
            held, self._held = self._held, None
            self._forward(held)
        if isinstance(message, Frames) and (self._is_repeated(message) or self._starts_replay(message)):
            return
        if isinstance(message, Frames) and message.channel == "shell" and self._is_error(message.frames):
            # A cell that the user sends on seeing this reply must come after the mark, and not be aborted.
            self._held = message
        elif isinstance(message, Frames):
            self._forward(message)

    def resend(self, hello: Hello, taken_care_of: Collection[str]) -> None:
        """After a takeover, send again what has not started. The standby ends the `taken_care_of` requests itself."""
        with self._lock:
            self._pid = hello.pid
            for name, request in list(self._requests.items()):
                if not request.started:
                    self._send(dataclasses.replace(request.delivery, pid=hello.pid))
                elif request.delivery.number > hello.delivered and name not in taken_care_of:
                    del self._requests[name]
                    self._fail(request, "The kernel died meanwhile, and its standby took over.")

    def start_over(self, restarted: Restarted) -> str | None:
        """After a restart, send again the requests that have not ended. Return the id of a replayed cell."""
        with self._lock:
            self._pid, self._replayed = restarted.pid, None
            for name, request in list(self._requests.items()):
                is_cell = (
                    request.header.get("msg_type") == "execute_request" and not request.delivery.subshell
                )
                if request.started and restarted.replay and not is_cell:
                    del self._requests[name]
                    self._fail(request, "The kernel's variables moved to a new process meanwhile.")
                elif not request.started or restarted.replay:
                    self._replayed = name if request.started else self._replayed
                    number = next(self._numbers)
                    request.delivery = dataclasses.replace(request.delivery, pid=self._pid, number=number)
                    self._send(request.delivery)
        return self._replayed

    def close(self) -> None:
        """Send all that is queued, and close the sockets."""
        self.flush()
        if self._parts.subshells:  # Replies pass through another thread, which has to send them first.
            self._wait_for(
                self._kernel.shell_channel_thread.io_loop,
                self._parts.subshells._main_to_shell_channel.to_stream,
            )
            self._wait_for(self._kernel.shell_channel_thread.io_loop, self._kernel.shell_stream)
        self._wait_for(self._kernel.control_stream.io_loop, self._kernel.control_stream)
        self._kernel.iopub_thread.stop()
        self._parts.app.close()

    def _wait_for(self, loop: Any, stream: Any) -> None:
        done = threading.Event()
        loop.add_callback(stream.flush)
        loop.add_callback(done.set)
        done.wait()

    def _forward(self, message: Frames) -> None:
        frames = message.frames
        if message.channel == "iopub":
            if frames[0].endswith(b".status"):
                self._note_status(frames)
            elif frames[0].startswith(b"comm-"):
                self.comms.add(frames[0].removeprefix(b"comm-").decode(errors="replace"))
            self._kernel.iopub_thread.send_multipart(frames)
        elif message.channel == "control":
            self._requests.pop(self._part(frames, _PARENT).get("msg_id", ""), None)
            stream = self._kernel.control_stream
            stream.io_loop.add_callback(stream.send_multipart, frames)
        else:
            self.flush()
            sockets = self._sockets | ({"shell": self._parts.replies} if self._parts.subshells else {})
            sockets[message.channel].send_multipart(frames)

    def _is_repeated(self, message: Frames) -> bool:
        """Whether a status or a reply is for a request that has ended. A standby's queue may still hold one."""
        is_status = message.channel == "iopub" and message.frames[0].endswith(b".status")
        if not is_status and message.channel != "shell":
            return False
        return self._part(message.frames, _PARENT).get("msg_id") in self.finished

    def _starts_replay(self, message: Frames) -> bool:
        """Whether the message announces the start of a replayed cell, which the front end has seen already."""
        topic = message.frames[0] if self._replayed and message.channel == "iopub" else b""
        is_busy = (
            topic.endswith(b".status")
            and self._part(message.frames, _CONTENT).get("execution_state") == "busy"
        )
        is_start = is_busy or topic.endswith(b".execute_input")
        return is_start and self._part(message.frames, _PARENT).get("msg_id") == self._replayed

    def _note_status(self, frames: list[bytes]) -> None:
        self.flush()
        header, busy = (
            self._part(frames, _PARENT),
            self._part(frames, _CONTENT).get("execution_state") == "busy",
        )
        if busy:
            self._current = self._streams_parent = header
            self._kernel.shell.set_parent({"header": header})
        elif name := header.get("msg_id"):
            self.finished[name] = None
            if len(self.finished) > _MOST_FINISHED:
                del self.finished[next(iter(self.finished))]
        with self._lock:
            if (request := self._requests.get(header.get("msg_id", ""))) and busy:
                request.started = True
                # Earlier requests on the same subshell have ended, even those that sent no status.
                for name, other in list(
                    itertools.takewhile(lambda pair: pair[1] is not request, self._requests.items())
                ):
                    if (
                        other.delivery.channel == "shell"
                        and other.delivery.subshell == request.delivery.subshell
                    ):
                        del self._requests[name]
            elif request:
                del self._requests[header["msg_id"]]

    def _is_error(self, frames: list[bytes]) -> bool:
        return (
            self._part(frames, _HEADER).get("msg_type") == "execute_reply"
            and self._part(frames, _CONTENT).get("status") == "error"
        )

    def _part(self, frames: list[bytes], place: int) -> dict[str, Any]:
        """Decode one part of a message, or return {} if it is malformed. The child kernel checks the signature."""
        with suppress(ValueError, IndexError):
            if isinstance(
                part := self._kernel.session.unpack(frames[frames.index(_DELIMITER) + place]), dict
            ):
                return part
        return {}

    def _take_requests(self) -> None:
        for channel, socket in self._sockets.items():
            while socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                frames = socket.recv_multipart()
                header = self._part(frames, _HEADER) if channel == "shell" else {}
                self._deliver(channel, frames, header.get("subshell_id"), header)

    def _deliver(self, channel: str, body: Any, subshell: str | None = None, header: Any = None) -> None:
        with self._lock:
            delivery = Delivery(self._pid, next(self._numbers), channel, body, subshell)
            if header:
                self._requests[str(header.get("msg_id"))] = _Request(delivery, header)
            self._send(delivery)

    def _fail(self, request: _Request, why: str) -> None:
        """End a request that no process is left to finish."""
        frames, parent = request.delivery.body, {"header": request.header}
        error = {"ename": "CellCrashed", "evalue": why, "traceback": []}
        kind = str(request.header.get("msg_type")).replace("_request", "_reply")
        if kind.endswith("_reply"):
            idents = frames[: frames.index(_DELIMITER)]
            self._kernel.session.send(self._parts.replies, kind, {"status": "error", **error}, parent, idents)
        self._kernel._publish_status("idle", "shell", parent)

    def _note_earlier_requests(self) -> None:
        """Record the requests that ipykernel received before the handover. Only a restart has to send them again."""
        held = {
            str(self._part(frames, _HEADER).get("msg_id")): frames for frames in self._parts.held_requests()
        }
        current = self._current.get("msg_id")
        for name in itertools.dropwhile(lambda name: current not in (None, name), held):
            delivery = Delivery(self._pid, 0, "shell", held[name])
            self._requests[name] = _Request(
                delivery, self._part(held[name], _HEADER), started=name == current
            )

    def _take_subshell_requests(self) -> None:
        """Route every subshell's requests to the main thread. ipykernel still makes and lists the subshells."""
        if manager := self._parts.subshells:
            route, delete = manager.get_shell_channel_to_subshell_socket, manager._delete_subshell

            def to_main_thread(subshell: str | None) -> Any:
                route(subshell)  # This raises for one that does not exist.
                return route(None)

            def delete_both(subshell: str) -> None:
                delete(subshell)
                self._deliver("delete", None, subshell)

            manager.get_shell_channel_to_subshell_socket = to_main_thread
            manager._delete_subshell = delete_both
            self._kernel.comm_manager.get_comm = lambda _: None

    def _take_control_requests(self) -> None:
        handlers = self._kernel.control_handlers
        debugger: Any = getattr(self._kernel, "debugger", None)
        debug_here = handlers["debug_request"]

        async def pass_on(_stream: Any, idents: list[bytes], message: dict[str, Any]) -> None:
            self._deliver("control", (idents, message | {"buffers": []}), header=message["header"])

        async def debug(stream: Any, idents: list[bytes], message: dict[str, Any]) -> None:
            command = message["content"].get("command")
            if command in _READ_VARIABLES or (
                command in _READ_VARIABLES_UNLESS_STOPPED and not debugger.stopped_threads
            ):
                await pass_on(stream, idents, message)
                return
            if command in ("initialize", "disconnect"):
                self._deliver("debugger", command == "initialize")
            await debug_here(stream, idents, message)

        handlers.update(dict.fromkeys(handlers.keys() - _ANSWERED_HERE, pass_on))
        if debugger:
            handlers["debug_request"] = debug


def self_test() -> None:
    parts = KernelParts.of(current_shell().kernel)
    frames = parts.kernel.session.serialize(parts.kernel.session.msg("status", {"key": "value"}))
    if parts.kernel.session.unpack(frames[frames.index(_DELIMITER) + _CONTENT]) != {"key": "value"}:
        raise UnsupportedVersionError.of("ipykernel", "the parts of its messages are in another order")
    if "debug_request" not in parts.kernel.control_handlers:
        raise UnsupportedVersionError.of("ipykernel", "it has no handler for `debug_request`")
    if parts.subshells:
        parts.subshells.get_shell_channel_to_subshell_socket(None)
