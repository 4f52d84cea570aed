"""The shell in which a child runs its cell."""

import asyncio
import functools
import logging
import os
import re
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from IPython.core import interactiveshell
from traitlets.config import Config, Configurable

from ...compat.ipython_shell import leave_records_to_the_kernel
from ...monitor.stacks.cell_lines import source_below
from ..messages import Job, Source
from ..settings import is_plotting_hook
from .link import KernelLink

_TIMED = re.compile(r"%%time\b.*\n\s*")


def make_shell(notebook: bool) -> Any:
    """Make a spare's shell. It is of the kernel's kind, so that libraries draw for the same front end."""
    config = Config({"HistoryManager": {"enabled": False, "hist_file": ":memory:"}})
    environment = dict(os.environ)
    shell: Any = (
        _notebook_shell(config) if notebook else interactiveshell.InteractiveShell.instance(config=config)
    )
    os.environ.update(environment)
    shell.enable_gui = lambda gui=None: None
    return shell


def _notebook_shell(config: Config) -> Any:
    # Importing IPythonKernel also makes the `comm` package send through the kernel's session.
    from ipykernel import ipkernel, kernelbase, zmqshell
    from jupyter_client.session import Session

    session: Any = Session()
    session.send = lambda *_, **__: None
    kernel = kernelbase.Kernel.instance(config=config, session=session)
    shell = kernel.shell = zmqshell.ZMQInteractiveShell.instance(config=config, kernel=kernel)
    shell.displayhook.session = shell.display_pub.session = session
    # Colab's libraries reach the front end through the kernel's application.
    kernel.parent = application = Configurable(config=config)
    vars(application).update(
        kernel=kernel, shell=shell, session=session, iopub_socket=None, stdin_socket=None
    )
    comm = getattr(ipkernel, "comm", None)
    kernel.comm_manager = comm.get_comm_manager() if comm else ipkernel.CommManager(kernel=kernel)
    return shell


def run_body(shell: Any, job: Job, link: KernelLink) -> Any:
    """Run the cell as IPython would, under the name and number that the kernel gave it."""
    _keep_only_plotting_events(shell)
    _name_cells(shell, job, link)
    _number_lines(shell, job)
    signal.set_wakeup_fd(-1)
    loop = _new_loop()  # An inherited loop shares its selector with the kernel's.
    asyncio.set_event_loop(loop)
    if str(shell.loop_runner) == "asyncio":
        shell.loop_runner = functools.partial(run_on_loop, loop)
    leave_records_to_the_kernel(shell)
    shell.call_pdb = shell.call_pdb and not job.discard
    return shell.run_cell(job.body, store_history=False)


def _new_loop() -> asyncio.AbstractEventLoop:
    """Make an event loop without the line that asyncio would add to the user's debug log."""
    logger = logging.getLogger("asyncio")
    disabled, logger.disabled = logger.disabled, True
    try:
        return asyncio.new_event_loop()
    finally:
        logger.disabled = disabled


def run_on_loop(loop: asyncio.AbstractEventLoop, cell: Coroutine[Any, Any, Any]) -> Any:
    task = loop.create_task(cell)
    while True:
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()  # ipykernel does the same, so that the cell's own line gets the error.


def _keep_only_plotting_events(shell: Any) -> None:
    """Run only matplotlib's hooks. The kernel fires the events too, but only the child has the figures."""

    def trigger(event: str, *arguments: Any, **named: Any) -> None:
        for hook in list(filter(is_plotting_hook, shell.events.callbacks[event])):
            hook(*arguments, **named)

    shell.events.trigger = trigger


def _name_cells(shell: Any, job: Job, link: KernelLink) -> None:
    """Give the cell, which is compiled first, the kernel's file name. Send the kernel any later code."""
    compiler = shell.compile
    cache: Callable[..., str] = compiler.cache

    def cache_first(source: str, _number: int = 0, raw_code: str | None = None) -> str:
        compiler.get_code_name = lambda *_: job.file
        try:
            return cache(source, job.number, raw_code)
        finally:
            del compiler.get_code_name
            compiler.cache = cache_later

    def cache_later(source: str, *rest: Any, **named: Any) -> str:
        link.send(Source(file := cache(source, *rest, **named), source))
        return file

    compiler.cache = cache_first
    for file, text in timed_sources(job.body).items():
        link.send(Source(file, text))


def _number_lines(shell: Any, job: Job) -> None:
    """Give the cell, which is transformed first, the line numbers that it has in the editor."""
    transform = shell.transform_cell

    def transform_first(body: str) -> str:
        shell.transform_cell = transform
        return source_below(job.header, transform, body)

    shell.transform_cell = transform_first


def timed_sources(body: str) -> dict[str, str]:
    """Return the sources of a `%%time` cell. That magic compiles its body under these names, and keeps no source."""
    timed = _TIMED.match(body)
    return dict.fromkeys(("<timed exec>", "<timed eval>"), body[timed.end() :]) if timed else {}
