"""The spare process. It imports what the kernel has, and then starts a child at each request."""

import gc
import importlib
import os
import select
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...common.channel import Channel
from ...common.logs import log, set_role, suppress
from ...common.processes import process_table
from ..child.main import serve_fresh
from ..child.shell import make_shell
from ..messages import Exited, Prepare, Start, Started
from .process import Child, end_with_parent, fork_child, idle_fork_hazard

LARGE = 64 * 2**20  # A package of the user's that takes more to import has loaded data, such as a model.


def main() -> None:
    set_role("spare")
    channel, kernel = Channel.adopt(int(sys.argv[1])), os.getppid()
    shell = make_shell(notebook=sys.argv[2] == "notebook")
    large: set[str] = set()
    try:
        while True:
            request, descriptors = channel.receive_with_descriptors()
            if isinstance(request, Prepare):
                large |= _prepare(shell, request)
            elif hazard := "the user's modules hold much memory" if large else idle_fork_hazard():
                log("the spare becomes the child itself, because %s", hazard)
                channel.send(Started(os.getpid(), frozenset(large)))
                channel.close()
                end_with_parent(kernel)
                serve_fresh(shell, request.ticket, descriptors)
                return
            else:
                _run_child(shell, channel, request, descriptors)
    finally:
        os._exit(0)  # The libraries' exit handlers have nothing to save, and may hang.


def _prepare(shell: Any, request: Prepare) -> set[str]:
    """Catch up with the kernel, and return the user's packages that turn out to be large."""
    for name in os.environ.keys() - request.environment.keys():
        del os.environ[name]
    os.environ.update(request.environment)
    sys.path[:] = request.path
    if request.directory:
        with suppress(OSError):
            os.chdir(request.directory)
    importlib.invalidate_caches()
    steps = [(importlib.import_module, name) for name in request.modules if name not in sys.modules]
    steps += [(shell.extension_manager.load_extension, name) for name in request.extensions]
    growth: Counter[str] = Counter()
    for load, name in steps:
        package = name.partition(".")[0]
        before = _memory_held() if package in request.own else None
        # This is only a head start. If the cell needs what fails here, the child meets the error and shows it.
        with suppress(Exception, SystemExit):
            load(name)
        if before is not None:
            growth[package] += _memory_held() - before
    return {package for package, size in growth.items() if size > LARGE}


def _memory_held() -> int:
    """Return the bytes that this process holds on the host and on GPUs."""
    resident, cuda = process_table().resident(os.getpid()), sys.modules.get("torch.cuda")
    on_host = resident.size if resident else 0
    if cuda and cuda.is_initialized():
        return on_host + int(sum(map(cuda.memory_reserved, range(cuda.device_count()))))
    return on_host


def _run_child(shell: Any, channel: Channel, request: Start, descriptors: Sequence[int]) -> None:
    def serve() -> None:
        channel.close()
        serve_fresh(shell, request.ticket, descriptors)

    gc.freeze()  # Otherwise a collection in the child would copy every page of every library's objects.
    child = fork_child(serve)
    for descriptor in descriptors:
        os.close(descriptor)
    channel.send(Started(child.pid))
    _wait(child, channel)
    channel.send(Exited(child.returncode))


def _wait(child: Child, channel: Channel) -> None:
    """Wait until the child or the kernel ends. The kernel sends nothing now, so a readable channel means EOF."""
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    if (end := child.fileno()) is not None:
        poller.register(end, select.POLLIN)
    while not child.has_ended():
        if any(descriptor == channel.fileno() for descriptor, _ in poller.poll(5 if end is None else None)):
            break
    child.close()
