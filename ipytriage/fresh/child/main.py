"""A child's life: take the job and the variables, run the cell, and send back what changed."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...common.channel import Channel
from ...monitor import arm, describe_exception
from ...report import Latest, Notice
from ...state import ChildSide, PackedMessage, StateError, arrive, is_sticky_cuda_error, pending_cuda_error
from ..messages import Armed, Ended, Failed, Job, Running, Sending
from ..registrations import register, registrations
from ..room import set_descriptor_limit
from ..scope import scope_of
from ..settings import is_notebook, plots_inline
from . import leftovers
from .checkpoints import Checkpoints
from .link import KernelLink
from .magics import adapt_magics
from .outputs import Outputs, plain
from .shell import run_body
from .signals import mute_handlers, shield_tracebacks
from .streams import flush_native_streams, redirect_descriptors, redirect_input, redirect_streams

if sys.platform == "linux":
    from ...postmortem.copy import Copier

OWN_DESCRIPTORS = 4  # Channel, stdout, stderr and answers. The monitor's descriptors follow them.


def serve_copy(
    shell: Any, ticket: Any, fds: Sequence[int], older: Sequence[Any], lacks: tuple[Notice, ...]
) -> None:
    """In a throwaway copy of the kernel. It has the variables already, and sends nothing back."""
    _serve(shell, ticket, fds, older, lambda *_: None, lacks)


def serve_fresh(shell: Any, ticket: Any, fds: Sequence[int]) -> None:
    def take_state(job: Job, descriptors: tuple[int, ...]) -> ChildSide:
        assert job.settings is not None
        assert job.packed is not None
        job.settings.apply(shell)
        Latest.report = job.last_report
        packed = PackedMessage(job.packed, descriptors)
        child_side = arrive(scope_of(shell), packed)
        packed.close()
        register(shell, child_side.extras)
        shell.user_ns_hidden.update(
            {name: shell.user_ns[name] for name in job.settings.hidden if name in shell.user_ns}
        )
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
        link.send(
            Failed(f"The variables could not be loaded in the child ({type(error).__name__}: {error}).")
        )
        return
    if job.descriptor_limit is not None:
        set_descriptor_limit(job.descriptor_limit)
    signal.signal(signal.SIGURG, lambda *_: os.write(answers, b"!"))
    _run(shell, link, child_side, job, shown, lacks)
    leftovers.release_shared_resources()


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
    shield_tracebacks(shell)
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            link.send(Running())
            if job.probe:
                job.probe(shell)
            result = run_body(shell, job, link)
        finally:
            mute_handlers()
    except KeyboardInterrupt as interrupt:  # It landed just outside the cell's own code.
        mute_handlers()
        shell._showtraceback(KeyboardInterrupt, interrupt, ["KeyboardInterrupt"])
        return interrupt
    error: BaseException | None = result.error_in_exec
    return result.error_before_exec if error is None else error


def synchronise_cuda(shell: Any) -> BaseException | None:
    """CUDA reports errors late. One that the cell's last kernels cause belongs to the cell."""
    error = pending_cuda_error()
    if error is None:
        return None
    last: BaseException | None = getattr(sys, "last_value", None)
    if last is not None and str(error).partition("\n")[0] in str(last):  # The cell has raised it already.
        return last
    shell._showtraceback(type(error), error, shell.InteractiveTB.get_exception_only(type(error), error))
    return error
