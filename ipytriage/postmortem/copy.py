"""Takes the post-mortem copy, and runs its main loop. All of this runs inside a signal handler, with one thread.

It forks by the bare system call. Libraries' at-fork handlers would wait for threads that are held, and
Python's would free the other threads' frames, which the debugger needs.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..common.channel import Channel
from ..common.logs import log, log_exception, set_role, suppress
from ..common.maps import Maps, read_maps
from ..common.processes.procfs import POST_MORTEM_NAME, ProcTable
from ..common.syscalls import OwnSyscalls, libc, move_descriptor, open_path, put_dead_descriptor
from ..fencing import descriptors, devices, shared_memory
from ..monitor.agent.arming import volunteer_for_oom_kill
from ..monitor.agent.channels import Query
from ..monitor.agent.query_handler import Stacks
from ..monitor.memory.ceiling import FASTEST_GROWTH, Ceiling
from ..monitor.native.machine import THIS
from . import addresses

_CLONE_UNTRACED = 0x00800000
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_GET_NAME = 1, 15, 16
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 0.5


@dataclass
class DeathContext:
    """The state of the dead process that a request can use."""

    shell: Any
    stacks: Stacks
    ident: int | None  # The id of the thread that crashed or was busy.
    saved_gpu: Any = None  # A `state.cuda.Saved`, if the GPU's memory was copied to the host at the death.
    unreadable: list[range] = field(
        default_factory=list
    )  # The addresses of memory that a fork does not inherit.


@dataclass
class Copier:
    """The handler that answers the monitor at a death calls this to take the copy."""

    shell: Any = None
    keeper: int | None = None  # The copy ends with this process. If it is None, no copy is taken.
    save_gpu: Callable[[], Any] | None = None
    _saved_gpu: Any = None

    def save_devices(self) -> None:
        """Copy the GPU's memory to the host. The cell is about to be stopped, and can still call CUDA."""
        self._saved_gpu = self.save_gpu() if self.save_gpu else None

    def __call__(self, stacks: Stacks, question: Query) -> None:
        if self.keeper is None:
            return
        if question.is_first:
            addresses.release(self.keeper)
        ceiling, original = Ceiling.find(), os.getpid()
        if question.holders and _leaves_too_little_memory(ceiling):
            log("no post-mortem copy, because memory is short")
            return
        maps, (read_end, write_end) = read_maps(original), os.pipe()
        # The copy is born with its own name, so that the monitor never counts it as a worker.
        name = ctypes.create_string_buffer(16)
        libc().prctl(_PR_GET_NAME, name, 0, 0, 0)
        libc().prctl(_PR_SET_NAME, POST_MORTEM_NAME.encode(), 0, 0, 0)
        if _fork() == 0:
            try:
                set_role("post-mortem copy")
                unreadable = _release_resources(maps, write_end)
                death = DeathContext(self.shell, stacks, question.ident, self._saved_gpu, unreadable)
                server = addresses.listen(self.keeper, original)
                os.close(write_end)
                _wait(server, death, self.keeper, ceiling)
            except BaseException as error:
                log_exception(error)
            finally:
                os._exit(0)
        libc().prctl(_PR_SET_NAME, name, 0, 0, 0)
        os.close(write_end)
        os.read(read_end, 1)  # Wait until the copy has released the ports and locks that the standby needs.
        os.close(read_end)


def _leaves_too_little_memory(ceiling: Ceiling) -> bool:
    """After a cell has run out of memory, the next cell is likely to need as much as the copy would hold."""
    room, own = ceiling.room(), ProcTable().resident(os.getpid())
    return room is not None and own is not None and room - 2 * ceiling.margin < own.size


def _fork() -> int:
    assert THIS
    flags = _CLONE_UNTRACED | signal.SIGCHLD
    return int(ctypes.PyDLL(None).syscall(*map(ctypes.c_long, (THIS.clone, flags, 0, 0, 0, 0))))


def _release_resources(maps: Maps, kept: int) -> list[range]:
    """Hold nothing that the kernel or another program could notice, and share nothing that either could change.

    The descriptor `kept` stays open. Return the addresses of the memory that can no longer be read.
    """
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    volunteer_for_oom_kill()
    call, table = OwnSyscalls(), descriptors.read_table(os.getpid())
    table.pop(kept, None)
    unreadable = devices.let_go(call, table, maps, ())
    shared, room = read_maps(call.pid).shared(), shared_memory.MOST_SAVED
    for mapping in sorted(filter(shared_memory.is_unnamed, shared), key=lambda mapping: mapping.size):
        if (room := room - mapping.size) >= 0:
            shared_memory.detach(call, mapping)
    mapped = {mapping.inode for mapping in shared if not shared_memory.is_unnamed(mapping)}
    for number, found in table.items():
        is_needed = found.kind == "file" and (found.access == os.O_RDONLY or found.identity[1] in mapped)
        if number <= 2:
            move_descriptor(call, open_path(call, os.devnull, os.O_RDWR), number)
        elif is_needed and (anew := open_path(call, f"/proc/self/fd/{number}", found.access)) >= 0:
            call("lseek", anew, found.offset, os.SEEK_SET)  # A reopened file shares no lock and no offset.
            move_descriptor(call, anew, number)
        else:
            put_dead_descriptor(call, number)
    return unreadable


def _wait(server: socket.socket, death: DeathContext, keeper: int, ceiling: Ceiling) -> None:
    """Serve requests until the copy is released, memory is short or the keeper ends."""
    poller, prefix = select.poll(), addresses.prefix_for(keeper)
    poller.register(server, select.POLLIN)
    while (entry := ProcTable().entry(keeper)) and not entry.zombie:
        if addresses.prefix_for(keeper) != prefix:  # Another process has got the keeper's pid.
            return
        room = ceiling.room()
        slack = float("inf") if room is None else room - 2 * ceiling.margin
        if slack < 0:
            log("ending, because memory is short")
            return
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        if poller.poll(1000 * min(max(slack / FASTEST_GROWTH, _SHORTEST_WAIT), _LONGEST_WAIT)):
            with (
                suppress(OSError, EOFError),
                contextlib.closing(addresses.trusted(server.accept()[0])) as channel,
            ):
                request = channel.receive()
                if request == addresses.RELEASE:
                    return
                if _fork() == 0:
                    server.close()
                    _serve(request, channel, death)


def _serve(request: Callable[..., None], channel: Channel, death: DeathContext) -> NoReturn:
    try:
        libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        channel.send(os.getpid())
        _use_one_thread()
        request(channel, death)
    except BaseException as error:
        log_exception(error)
    finally:
        os._exit(0)


def _use_one_thread() -> None:
    """The pools of OpenMP and OpenBLAS have no threads here, and would wait for them for ever."""
    setters = ("omp_set_num_threads", "openblas_set_num_threads", "scipy_openblas_set_num_threads")
    for path in read_maps(os.getpid()).libraries():
        if any(word in os.path.basename(path) for word in ("omp", "openblas")):
            with suppress(OSError):
                library = ctypes.CDLL(path, os.RTLD_NOLOAD)
                for name in (name + ending for name in setters for ending in ("", "64_")):
                    getattr(library, name, int)(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
