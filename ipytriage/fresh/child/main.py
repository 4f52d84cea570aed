"""A child's life: take the job and the variables, run the cell, and send back what changed."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...common.channel import Channel
from ...common.logs import log, log_exception, set_role
from ...common.signal_handlers import ignore, show_undisturbed
from ...compat import pools
from ...monitor import arm, describe_exception
from ...report import Latest, Notice
from ...state import ChildSide, PackedMessage, StateError, is_sticky_cuda_error, start_in_child
from ..messages import Armed, Ended, Failed, Job, Running, Sending
from ..room import set_descriptor_limit
from ..scope import register, registrations, scope_of
from ..settings import is_notebook, plots_inline
from ..tracebacks import error_of, show_stop, synchronise_cuda
from . import leftovers
from .checkpoints import Checkpoints
from .link import KernelLink
from .magics import adapt_magics
from .outputs import Outputs, plain
from .shell import run_body
from .streams import flush_native_streams, redirect_descriptors, redirect_input, redirect_streams

if sys.platform == "linux":
    from ...postmortem.copy import Copier

OWN_DESCRIPTORS = 4  # The channel, stdout, stderr and the pipe for answers to Stop. The monitor's follow.


def serve_copy(
    shell: Any, ticket: Any, fds: Sequence[int], older: Sequence[Any], lacks: tuple[Notice, ...]
) -> None:
    """Run the cell in a throwaway copy of the kernel, which has the variables already and sends nothing back."""
    _serve(shell, ticket, fds, older, lambda *_: None, lacks)


def serve_fresh(shell: Any, ticket: Any, fds: Sequence[int]) -> None:
    """Run the cell in a fresh child, which gets the variables from the kernel."""
    set_role("fresh child")

    def take_state(job: Job, descriptors: tuple[int, ...]) -> ChildSide:
        assert job.settings is not None
        assert job.packed is not None
        job.settings.apply(shell)
        Latest.report = job.last_report
        packed = PackedMessage(job.packed, descriptors)
        child_side = start_in_child(scope_of(shell), packed)
        packed.close()
        register(shell, child_side.extras)
        job.settings.hide_variables(shell)
        return child_side

    _serve(shell, ticket, fds, (), take_state)


def _serve(
    shell: Any,
    ticket: Any,
    fds: Sequence[int],
    older_streams: Sequence[Any],
    take_state: Callable[[Job, tuple[int, ...]], ChildSide | None],
    lacks: tuple[Notice, ...] = (),
) -> None:
    channel, *outputs, answers = fds[:OWN_DESCRIPTORS]
    redirect_descriptors(outputs)
    copier = Copier(shell) if sys.platform == "linux" else None
    arm(ticket, tuple(fds[OWN_DESCRIPTORS:]), copier)
    link = KernelLink(Channel.adopt(channel))
    job, descriptors = link.announce(Armed())
    if copier:
        copier.keeper = job.keeper
    redirect_streams(link, outputs, job.terminals, older_streams)
    redirect_input(link)
    shown = Outputs(shell, link, job)
    shown.install()
    leftovers.keep_temporary_files_in(job.scratch)
    try:
        child_side = take_state(job, descriptors)
    except StateError as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        seen = f" It has CUDA_VISIBLE_DEVICES={hidden}, and numbers the GPUs that it sees from 0."
        is_hidden = hidden is not None and "out of memory" not in str(error) and "on cuda" in str(error)
        link.send(
            Failed(f"The cell was not run in the child: {str(error).rstrip('.')}.{seen if is_hidden else ''}")
        )
        return
    except Exception as error:
        log_exception(error)
        link.send(
            Failed(f"The variables could not be loaded in the child ({type(error).__name__}: {error}).")
        )
        return
    if job.descriptor_limit is not None:
        set_descriptor_limit(job.descriptor_limit)
    signal.signal(signal.SIGURG, lambda *_: os.write(answers, b"!"))
    _run(shell, link, child_side, job, shown, lacks)
    pools.run_finalizers()


def _run(
    shell: Any,
    link: KernelLink,
    child_side: ChildSide | None,
    job: Job,
    shown: Outputs,
    lacks: tuple[Notice, ...],
) -> None:
    registered = registrations(shell)
    magics = adapt_magics(shell)
    checkpoints = Checkpoints(shell, link, child_side, job) if child_side else None
    if child_side and job.discard:
        child_side.forget()
    error = _run_interruptibly(shell, link, job)
    if link.in_worker:  # The cell called os.fork(), and this copy ran on to its end.
        os._exit(0)
    flush_native_streams()
    error = synchronise_cuda(shell) or error
    raised = None if error is None else describe_exception(error, shell.user_ns)
    log("the cell has ended%s", f" with {type(error).__name__}" if error else "")
    link.send(Sending())
    fatal = error is not None and is_sticky_cuda_error(error)
    extras: dict[str, Any] = {f"result {index}": result for index, result in enumerate(shown.results)}
    extras |= {name: entry for name, entry in registrations(shell).items() if name not in registered}
    if error is not None:
        extras["exception"] = error
    try:
        if child_side:
            child_side.flush()
        blame = child_side.blame_for(error) if child_side and not fatal else None
        packed = None if not child_side or job.discard or fatal or blame else child_side.changes(extras)
    except Exception as failure:
        log_exception(failure)
        link.send(
            Failed(f"The cell ran, but its changes could not be sent ({type(failure).__name__}: {failure}).")
        )
        return
    notices = checkpoints.notices + leftovers.unfinished_work() if checkpoints else lacks if error else ()
    ended = Ended(
        packed=packed.data if packed else None,
        raised=raised,
        fatal=fatal,
        results=len(shown.results),
        magics=tuple(magics),
        payloads=plain(shell.payload_manager.read_payload()) if is_notebook(shell) else [],
        compiler_flags=shell.compile.flags,
        inline_plots=plots_inline(shell),
        notices=(*notices, Notice(blame.code, blame.names, blame.text)) if blame else notices,
    )
    link.send(ended, packed.fds if packed else ())


def _run_interruptibly(shell: Any, link: KernelLink, job: Job) -> BaseException | None:
    shell.payload_manager.clear_payload()
    shell.showtraceback = functools.partial(show_undisturbed, shell.showtraceback)
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            link.send(Running())
            if job.probe:
                job.probe(shell)
            result = run_body(shell, job, link)
        finally:
            _mute_handlers()
    except KeyboardInterrupt as stop:  # Stop landed just outside the cell's own code.
        _mute_handlers()
        return show_stop(shell, stop)
    return error_of(result)


def _mute_handlers() -> None:
    """Keep the cell's signal handlers out of the work that follows it."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in (signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, ignore)
