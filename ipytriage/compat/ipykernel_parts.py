"""The parts of a running ipykernel, 6.17 to 7, that the proxy and the child kernel divide between them."""

from __future__ import annotations

import gc
import os
import socket
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from ..common.processes.procfs import read_text, thread_ids
from ..fencing import descriptors
from .checks import UnsupportedVersionError, require
from .ipython_shell import current_shell

_EPOLL_WAITS = (
    "232",
    "281",
    "22",
)  # The numbers of epoll_wait and epoll_pwait on x86-64, and of the latter on aarch64.
# These are the private parts that the three other ipykernel modules of this package use.
_KERNEL = (
    "_abort_queues",
    "_publish_status",
    "pre_handler_hook",
    "control_handlers",
    "parent.context._sockets",
)
_LOOP = ("_selector", "_ssock", "_csock", "_write_to_self")
_STREAM = ("_buffer_lock", "_flush", "_schedule_flush", "_is_master_process")
_SUBSHELLS = ("_cache", "_lock_cache", "_delete_subshell", "_main_to_shell_channel")


@dataclass(frozen=True)
class KernelParts:
    kernel: Any
    app: Any
    streams: dict[str, Any]  # ipykernel's stdout and stderr, even while `sys` holds others.
    subshells: Any  # The manager of subshells, which ipykernel has from version 7.
    requests: Any  # The stream on which the main thread gets the shell channel's requests.
    replies: Any  # The socket or stream on which it sends the replies.

    @classmethod
    def of(cls, kernel: Any) -> KernelParts:
        """Find the parts and check them all, so that an unknown kernel is refused before anything is changed."""
        try:
            app, thread = kernel.parent, getattr(kernel, "shell_channel_thread", None)
            subshells = thread.manager if thread else None
            requests = replies = kernel.shell_stream
            if subshells:
                requests = subshells.get_shell_channel_to_subshell_pair(None).to_stream
                replies = subshells.get_subshell_to_shell_channel_socket(None)
            parts = cls(kernel, app, _streams(), subshells, requests, replies)
            needed = (requests._recv_callback, parts.loop, kernel.control_stream)
        except (AttributeError, ImportError) as error:
            raise UnsupportedVersionError.of("ipykernel", str(error)) from None
        buffers = [vars(stream).keys() & {"_buffer", "_buffers"} for stream in parts.streams.values()]
        if not all(needed) or len(buffers) != 2 or not all(buffers) or getattr(app, "trio_loop", False):
            raise UnsupportedVersionError.of(
                "ipykernel", "its streams or its event loop are not the usual ones"
            )
        require("ipykernel", kernel, *_KERNEL)
        require("ipykernel", parts.loop, *_LOOP)
        require("ipykernel", parts.streams["stdout"], *_STREAM)
        if subshells:
            require("ipykernel", subshells, *_SUBSHELLS)
        return parts

    @property
    def loop(self) -> Any:
        return self.kernel.io_loop.asyncio_loop

    @property
    def helper_loops(self) -> list[Any]:
        """The event loops of the kernel's other threads."""
        threads = [self.kernel.iopub_thread, self.kernel.control_thread]
        if self.subshells:
            threads += [self.kernel.shell_channel_thread, *self.subshells._cache.values()]
        return [thread.io_loop.asyncio_loop for thread in threads if thread]

    @property
    def logs(self) -> dict[str, int]:
        """The descriptors to which stdout and stderr led before ipykernel redirected them, if it did."""
        copies = {
            name: getattr(stream, "_original_stdstream_copy", None) for name, stream in self.streams.items()
        }
        return {name: number for name, number in copies.items() if number is not None}

    def pipe_of(self, name: str) -> int:
        """Return the descriptor from which ipykernel reads what C code writes to a stream that is in `logs`."""
        return int(self.streams[name]._fid)

    def transport_descriptors(self) -> set[int]:
        """Return the descriptors of this process that belong to ZeroMQ and to the kernel's other threads."""
        import zmq

        found = {stream._fid for stream in self.streams.values() if getattr(stream, "_fid", None) is not None}
        for loop in self.helper_loops:
            found.update(loop_descriptors(loop))
        for owned in (*self.app.context._sockets, getattr(self.app.heartbeat, "socket", None)):
            if owned is not None and not owned._closed:
                found.add(owned.getsockopt(zmq.FD))
        table = descriptors.read_table(os.getpid())
        found.update(
            number for number, one in table.items() if one.kind == "socket" and self._is_channel(number)
        )
        own = loop_descriptors(self.loop)
        for number, one in table.items():
            if one.watches.keys() & found and number not in own:
                found.update({number, *one.watches})
        return found

    def held_requests(self) -> list[list[bytes]]:
        """Return the requests that the main thread has received, in order. The first few may have ended.

        ipykernel 6 keeps them in a queue, and ipykernel 7 in tasks that wait for a lock.
        """
        import asyncio

        import zmq

        frames = []
        for task in sorted(asyncio.all_tasks(self.loop), key=lambda one: one.get_name().zfill(30)):
            work: Any = task.get_coro()
            while frame := getattr(work, "cr_frame", None):
                frames.append(frame)
                work = work.cr_await
        frames += [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        ours = (one for one in frames if str(one.f_globals.get("__name__")).startswith("ipykernel."))
        held = [value for frame in ours for value in frame.f_locals.values()]
        held += [item[2] for item in getattr(getattr(self.kernel, "msg_queue", None), "_queue", ())]
        held = [part for value in held for part in (value if type(value) is tuple else [value])]
        return [
            list(map(bytes, value))
            for value in held
            if type(value) is list and value and type(value[0]) is zmq.Frame
        ]

    def waited_on_by_zeromq(self) -> set[int]:
        """Return the descriptors that ZeroMQ's idle threads wait on. Only each thread's system call shows them."""
        found, table = set(), descriptors.read_table(os.getpid())
        for tid in thread_ids(os.getpid()):
            call = read_text(f"/proc/self/task/{tid}/syscall").split()
            is_zeromq = read_text(f"/proc/self/task/{tid}/comm").startswith("ZMQbg")
            if is_zeromq and call and call[0] in _EPOLL_WAITS and (epoll := table.get(int(call[1], 16))):
                found.update({epoll.number, *epoll.watches})
        return found

    def _is_channel(self, number: int) -> bool:
        ports = {getattr(self.app, f"{name}_port") for name in ("shell", "iopub", "stdin", "control", "hb")}
        paths = {f"{self.app.ip}-{port}" for port in ports}
        ports.add(getattr(self.kernel.iopub_thread, "_pipe_port", None))
        address = descriptors.own_address(number)
        return address is not None and address in (paths if isinstance(address, str) else ports)


def loop_descriptors(loop: Any) -> list[int]:
    """Return an asyncio loop's selector, and then the pair of sockets by which other threads wake it."""
    parts = (getattr(loop, name, None) for name in ("_selector", "_ssock", "_csock"))
    return [part.fileno() for part in parts if hasattr(part, "fileno")]  # type: ignore[union-attr]


def debugger_descriptors() -> list[int]:
    """Return debugpy's socket. It is kept through a takeover, since debugpy cannot connect twice."""
    debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", lambda: None)()
    connection = getattr(getattr(debugger, "writer", None), "sock", None)
    return [connection.fileno()] if isinstance(connection, socket.socket) else []


def _streams() -> dict[str, Any]:
    from ipykernel.iostream import OutStream

    found = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, OutStream)]
    if len({stream.name for stream in found}) < 2:
        found = [one for one in gc.get_objects() if issubclass(type(one), OutStream) and not one.closed]
    return {stream.name: stream for stream in found}


def self_test() -> None:
    parts = KernelParts.of(current_shell().kernel)
    if not {parts.pipe_of(name) for name in parts.logs} < parts.transport_descriptors():
        raise UnsupportedVersionError.of("ipykernel", "its sockets cannot be found")
    if not parts.held_requests():
        raise UnsupportedVersionError.of("ipykernel", "the request that it is handling cannot be found")
