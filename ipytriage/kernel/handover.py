"""The handover: this process becomes the proxy, and a copy of it goes on as the child kernel."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import gc
import os
import signal
import sys
import traceback
from collections.abc import Collection
from typing import Any, NoReturn

from ..common.debugger import stop_tracing
from ..common.logs import log_exception, set_role, suppress
from ..common.packets import PacketLink
from ..common.processes.procfs import ProcTable, read_text, thread_ids
from ..common.processes.tree import is_janitor
from ..common.protocol import Revival
from ..common.signal_handlers import HeldSignals, in_main_thread
from ..common.syscalls import OwnSyscalls, libc, put_dead_descriptor
from ..common.terminal import terminal_like
from ..compat import cpython, dataloader, pools
from ..compat.checks import UnsupportedVersionError
from ..compat.history import HistoryFile
from ..compat.ipykernel_parts import KernelParts
from ..fencing import descriptors, processes
from ..fresh.launch import openmp
from ..fresh.launch.process import end_with_parent
from ..monitor.watch import Monitor
from ..state import cuda_fork_hazard
from . import child, references
from .child import ChildKernel, ProxyDescriptors, kernel_threads
from .monitor_line import MonitorLine
from .succession import adopt_orphans

_STREAMS = {1: "stdout", 2: "stderr"}


class HandoverError(Exception):
    """There can be no child kernel. The message says why, as a clause."""


def hand_over(
    shell: Any, monitor: Monitor, ignored: Collection[int] = (), nested: bool = False
) -> ChildKernel:
    """Make this process the proxy, and return only in the child kernel.

    A `nested` handover happens in a throwaway copy, which has no front end to keep.
    """
    kernel = None if nested else getattr(shell, "kernel", None)
    try:
        _check(ignored={*ignored, monitor.pid or 0})
        cpython.check_for_takeover()
        parts = None if kernel is None else KernelParts.of(kernel)
        history = HistoryFile(None if nested else shell.history_manager)
    except UnsupportedVersionError as error:
        raise HandoverError(str(error).rstrip(".")) from None
    signals = HeldSignals()
    signals.hold()
    try:
        with contextlib.ExitStack() as undo:
            history.stop_saving()
            undo.callback(history.resume_saving)
            handover = _Handover(shell, monitor, parts, history, undo)
            pid = handover.split()
            undo.pop_all()
        if pid:
            handover.become_proxy(pid)
        return handover.become_child_kernel()
    except OSError as error:
        raise HandoverError(f"no child kernel could be started ({error})") from None
    finally:
        signals.release()


def _check(ignored: Collection[int]) -> None:
    if not in_main_thread():
        raise HandoverError("it was loaded outside the main thread")
    if cuda_fork_hazard():
        raise HandoverError("CUDA was initialised before it was loaded")
    pools.stop_reused_pools()
    for pid in processes.children_of(os.getpid()):
        if pid not in ignored and not is_janitor(command := ProcTable().command(pid)):
            raise HandoverError(f"process {pid} (`{command[:60]}`) was started before it was loaded")


class _Handover:
    def __init__(
        self,
        shell: Any,
        monitor: Monitor,
        parts: KernelParts | None,
        history: HistoryFile,
        undo: contextlib.ExitStack,
    ) -> None:
        self._shell, self._parts, self._history = shell, parts, history
        self._proxy, self._timers = os.getpid(), cpython.read_timers()
        self._link, self._proxy_link = PacketLink.pair()
        self._to_proxy, self._to_monitor = PacketLink.pair()
        for link in (self._link, self._proxy_link, self._to_proxy, self._to_monitor):
            undo.callback(link.close)
        self._line = MonitorLine(monitor, self._to_proxy)
        undo.callback(monitor.close)
        self._pipes = {
            number: terminal_like(2) if not parts and os.isatty(2) else os.pipe()
            for number in (_STREAMS if parts else [2])
        }
        self._lifeline = os.pipe()
        for number in (*self._lifeline, *(end for ends in self._pipes.values() for end in ends)):
            undo.callback(os.close, number)
        undo.callback(adopt_orphans, False)
        self._zeromq_fds = parts.waited_on_by_zeromq() if parts else set()

    def split(self) -> int:
        """Copy this process and return as `os.fork` does. The user's threads move to the child."""
        for stream in (sys.stdout, sys.stderr, *(self._parts.streams.values() if self._parts else ())):
            with suppress(AttributeError, ValueError):
                stream.flush()
        libc().fflush(None)
        adopt_orphans(True)
        if self._parts:
            from ..compat.ipykernel_child import pin_cell_folder

            pin_cell_folder()
        if _moving_threads():
            with suppress(OSError):
                return self._split_with_threads()
            openmp.pause(openmp.gnu_runtimes())
        pid = cpython.fork_as_is()
        # Libraries such as OpenBLAS end their threads at a fork, and start them again when they are needed.
        if pid and (left := _moving_threads()):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            name = read_text(f"/proc/self/task/{min(left)}/comm").strip()
            raise HandoverError(
                f"a thread ({name}) was running when it was loaded, and cannot move without ptrace"
            )
        return pid

    def _split_with_threads(self) -> int:
        self._line.connect()
        staying = frozenset(thread_ids(self._proxy)) - _moving_threads() - {self._proxy}
        answer = self._line.ask_for_copy(
            "hand_over", {"kept": frozenset(), "left_out": staying}, error=cpython.Parked
        )
        if not isinstance(answer, Revival):
            return int(answer)
        cpython.adopt_running_loops(self._proxy)
        parked = (thread.ident or 0 for thread in cpython.all_threads() if thread.native_id in staying)
        cpython.adopt_threads({*answer.absent, *parked})
        self._line.reset()
        return 0

    def become_child_kernel(self) -> ChildKernel:
        set_role("child kernel")
        end_with_parent(self._proxy)
        for link in (self._proxy_link, self._to_monitor):
            link.close()
        for number in (self._lifeline[1], *(read_end for read_end, _ in self._pipes.values())):
            os.close(number)
        write_ends = {number: write_end for number, (_, write_end) in self._pipes.items()}
        proxy_fds = ProxyDescriptors(
            self._proxy, self._link.fileno(), self._to_proxy.fileno(), self._lifeline[0], write_ends
        )
        if self._parts:
            self._lead_own_group()
        pools.adopt_finalizers(self._proxy)
        for timer, left in self._timers.items():
            signal.setitimer(timer, *left)
        kernel = join_proxy(self._parts, proxy_fds, self._link, self._line, self._history, self._zeromq_fds)
        kernel.listen()
        return kernel

    def _lead_own_group(self) -> None:
        """Start a process group, so that each interrupt comes only from the proxy, whose end kills the group."""
        os.setsid()
        lifeline = self._lifeline[0]
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def become_proxy(self, pid: int) -> NoReturn:
        try:
            set_role("proxy")
            gc.freeze()  # No finaliser of the user's may run here.
            stop_tracing()
            sys.setprofile(None)
            faulthandler.disable()
            for timer in self._timers:
                signal.setitimer(timer, 0)
            self._close_users_descriptors()
            references.discard_buffers(self._shell.user_ns)
            self._make_proxy(pid).run()
        except BaseException as error:
            log_exception(error)
            log = self._parts.logs.get("stderr", 2) if self._parts else 2
            os.write(log, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def _make_proxy(self, pid: int) -> Any:
        from . import proxy

        def make_front_end(send: Any) -> proxy.ProxyFrontEnd:
            if self._parts is None:
                return proxy.ProxyTerminal()
            from ..compat.ipykernel_proxy import JupyterFrontEnd

            return JupyterFrontEnd(self._parts, pid, send)

        read_ends = {read_end: _STREAMS[number] for number, (read_end, _) in self._pipes.items()}
        return proxy.Proxy(pid, self._proxy_link, self._to_monitor, read_ends, self._history, make_front_end)

    def _close_users_descriptors(self) -> None:
        """Close the proxy's copies, or a pipe, a port or a lock would stay open after the user has closed it."""
        kept = {0, 1, 2, self._proxy_link.fileno(), self._to_monitor.fileno(), self._lifeline[1]}
        kept.update(read_end for read_end, _ in self._pipes.values())
        call, table = OwnSyscalls(), descriptors.read_table(self._proxy)
        if self._parts:
            kept |= {*self._parts.transport_descriptors(), *self._parts.logs.values()}
        for number, found in table.items():
            if number not in kept and found.kind in ("file", "device", "pipe", "socket"):
                with suppress(OSError):  # ZeroMQ may have closed it since, and used the number again.
                    if os.fstat(number).st_ino == found.identity[1]:
                        put_dead_descriptor(call, number)


def join_proxy(
    parts: KernelParts | None,
    proxy_fds: ProxyDescriptors,
    link: PacketLink,
    line: MonitorLine,
    history: HistoryFile,
    zeromq_fds: Collection[int],
) -> ChildKernel:
    """In a fork of a whole kernel, connect its sockets, its streams and its history file to the proxy."""
    front: child.ChildFrontEnd = child.ChildTerminal()
    kept = []
    if parts:
        from ..compat.ipykernel_child import JupyterChild

        theirs = parts.transport_descriptors() | set(zeromq_fds)
        watched = [number for number, name in _STREAMS.items() if name in parts.logs]
        table = descriptors.read_table(os.getpid())
        # Unless the user has moved the stream, it still leads to a thread that is not in this process.
        for number in watched:
            reader = table.get(parts.pipe_of(_STREAMS[number]))
            ends = [n for n, found in table.items() if reader and found.identity == reader.identity]
            if number in ends:
                os.dup2(proxy_fds.pipes[number], number)
            for end in set(ends) - theirs - {number}:
                os.dup2(proxy_fds.pipes[number], end, inheritable=False)
                kept.append(end)
        front = JupyterChild(parts, link.send, theirs)
    os.register_at_fork(before=dataloader.watch)
    kept += [n for n, found in descriptors.read_table(os.getpid()).items() if found.target == history.path]
    kernel = ChildKernel(proxy_fds, link, line, front, kept)
    history.send_to(kernel.tell, kernel.ask)
    return kernel


def _moving_threads() -> frozenset[int]:
    """Return the threads that move to the child kernel: all but the main one, the kernel's own and io_uring's."""
    pid, own = os.getpid(), kernel_threads()
    others = (tid for tid in thread_ids(pid) if tid != pid and tid not in own)
    names = {tid: read_text(f"/proc/self/task/{tid}/comm") for tid in others}
    return frozenset(tid for tid, name in names.items() if name and not name.startswith(("ZMQbg", "iou-")))
