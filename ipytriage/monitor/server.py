"""The monitor's main loop. ptrace serves only the thread that attached, so everything happens in one thread."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import time
from dataclasses import dataclass

from ..common.channel import Channel
from ..common.logs import log, set_role, suppress
from ..common.packets import PacketLink
from ..common.processes import process_table
from ..common.processes.procfs import process_of
from ..common.processes.tree import ProcessTree
from ..common.protocol import SERVE, WATCH
from .agent.channels import Channels
from .limits import Limits
from .memory.ceiling import Ceiling
from .memory.gpu import GpuMeter, has_driver
from .service import KernelService
from .session import Session
from .stacks.python_reader import checked_layout
from .tracer.line_sampler import LineSampler
from .tracer.threads import PtraceStop, Stops
from .tracer.tree_tracer import Tracer, observe

_IDLE_WAIT = 1.0


@dataclass(eq=False)
class _Client:
    link: Channel
    channels: Channels
    observer: LineSampler | None = None
    session: Session | None = None


def main(handle: int) -> None:
    set_role("monitor")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    _MonitorServer(socket.socket(fileno=handle)).run()
    log("the monitor ends")
    os._exit(0)  # A normal exit could wait for a thread that is stuck in the GPU driver.


class _MonitorServer:
    def __init__(self, control: socket.socket) -> None:
        self._control, self._parent = control, os.getppid()
        self._service: KernelService | None = None
        self._kernel: Channel | None = None  # The child kernel's channel to the service.
        self._clients: list[_Client] = []
        self._stops = Stops()
        self._ceiling = Ceiling.find()
        self._ending = False
        self._pids: dict[int, int] = {}  # The process of each traced thread.
        self._wakeup, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_ending", True))
        checked_layout()

    def run(self) -> None:
        # Forks keep the control socket open, so the loop also checks whether its parent, such as the proxy, has
        # ended.
        while not self._ending and not self._parent_has_ended():
            ready = self._wait()
            if self._control.fileno() in ready:
                self._accept()
            if self._service:  # The service must learn of a death before the successor asks for the findings.
                self._service.tick()
            if self._kernel and self._kernel.fileno() in ready:
                self._serve_kernel(self._kernel)
            for client in list(self._clients):
                if client.link.fileno() in ready:
                    self._serve(client)
            self._handle_stops()
            for client in self._clients:
                with suppress(OSError):
                    for event in client.session.tick() if client.session else ():
                        client.link.send(event)
            self._handle_stops()
        if self._service:
            self._service.tick()
            self._service.close(proxy_is_gone=self._parent_has_ended())
        for client in self._clients:
            if client.session:
                client.session.kill()

    def _wait(self) -> set[int]:
        poller = select.poll()
        for source in (
            self._wakeup,
            self._control.fileno(),
            *(client.link.fileno() for client in self._clients),
            *(link.fileno() for link in (self._kernel, self._service and self._service.proxy) if link),
        ):
            poller.register(source, select.POLLIN)
        due = min((client.session.due for client in self._clients if client.session), default=float("inf"))
        due = min(due, self._service.due) if self._service else due
        ready = {fd for fd, _ in poller.poll(1000 * max(min(due - time.monotonic(), _IDLE_WAIT), 0))}
        if self._wakeup in ready:
            os.read(self._wakeup, 2**16)
        return ready

    def _accept(self) -> None:
        kind, fds, _, _ = socket.recv_fds(self._control, 1, 4)
        if kind == WATCH:
            self._clients.append(_Client(Channel.adopt(fds[0]), Channels(fds[1], fds[2])))
        elif kind == SERVE:
            # Each child kernel opens a new channel, since the last one may have died in the middle of a message.
            if self._kernel:
                self._kernel.close()
            self._kernel = Channel.adopt(fds[0])
            if self._service is None:
                proxy, channels = PacketLink(socket.socket(fileno=fds[3])), Channels(fds[1], fds[2])
                self._service = KernelService(proxy, channels, self._stops, self._ceiling, self._handle_stops)
            else:
                for fd in fds[1:]:
                    os.close(fd)
        else:
            self._ending = True

    def _serve_kernel(self, link: Channel) -> None:
        self._pids.clear()  # The id of a thread that is no longer traced may have been reused.
        try:
            while True:
                method, arguments, number = link.receive(timeout=0)
                try:
                    result = getattr(self._service, method)(*arguments)
                except OSError as error:
                    log("the child kernel's call of %s failed: %r", method, error)
                    result = error
                if number is not None:
                    link.send((number, result))
        except TimeoutError:
            pass
        except EOFError:
            link.close()
            self._kernel = None

    def _parent_has_ended(self) -> bool:
        return os.getppid() != self._parent or bool(self._service and self._service.proxy.ended)

    def _serve(self, client: _Client) -> None:
        try:
            while True:
                method, arguments, number = client.link.receive(timeout=0)
                result = None
                if method == "attach":
                    self._attach(client, *arguments)
                elif client.session:
                    result = getattr(client.session, method)(*arguments)
                if number is not None:
                    client.link.send((number, result))
                if method == "finish":
                    break
        except TimeoutError:
            return
        except EOFError:
            if client.session:
                client.session.finish(None)
        self._clients.remove(client)
        client.link.close()
        client.channels.close()
        if client.observer:
            client.observer.close()

    def _attach(self, client: _Client, pid: int, limits: Limits, kernel: int) -> None:
        tree = ProcessTree(pid, process_table())
        client.observer = observer = observe(tree, client.channels, limits, self._stops)
        gpu = GpuMeter(kernel, has_driver(), limits.visible_gpus)
        client.session = Session(limits, observer, self._ceiling, gpu)
        if isinstance(observer, Tracer):
            observer.before_exit = client.session.end

    def _handle_stops(self) -> None:
        for stop in self._stops:
            pid = self._pids.pop(stop.tid, stop.tid) if stop.is_end else self._pid_of(stop)
            if stop.is_end and self._service:
                self._service.standbys.forget(pid)
            if tracer := self._tracer_of(pid):
                tracer.handle(stop, pid)
            else:  # The process has outlived its cell.
                stop.resume()
        if not self._clients and not (self._service and self._service.session):
            self._pids.clear()

    def _pid_of(self, stop: PtraceStop) -> int:
        if stop.tid not in self._pids:
            self._pids[stop.tid] = process_of(stop.tid)
        return self._pids[stop.tid]

    def _tracer_of(self, pid: int) -> Tracer | None:
        observers = [*(client.observer for client in self._clients), self._service and self._service.observer]
        tracers = [observer for observer in observers if isinstance(observer, Tracer)]
        if found := next((tracer for tracer in tracers if pid in tracer.tree.members), None):
            return found
        # A new process's first stop may arrive before its parent's fork event.
        entry = process_table().entry(pid) if tracers else None
        found = next((tracer for tracer in tracers if entry and entry.parent in tracer.tree.members), None)
        if found:
            found.tree.add(pid)
        return found
