"""What a standby does after a death if it cannot use the GPU: it hands the variables on to a new child kernel."""

from __future__ import annotations

import functools
import gc
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from ..common.logs import log
from ..compat import torch_cuda
from ..errors import CellCrashed
from ..fresh.isolator import with_notices
from ..monitor import describe_exception
from ..report import Notice
from ..state import StateError, cuda_context_is_dead, is_sticky_cuda_error, pending_cuda_error
from . import deaths, gpu
from .child import ChildKernel
from .deaths import UnisolatedDeath, gather
from .outcome import OutcomeFacts, decide
from .standby import Standbys

if TYPE_CHECKING:
    from .restart import Continuation, RestartContext

_NOT_MOVED = (
    "Your variables could not be moved to a new process ({}). They are kept in this one, which cannot use the "
    "GPU. Do not touch GPU tensors here. `%triage restart` tries again."
)
_DEAD_EARLIER = (
    "CUDA had failed before this cell began, perhaps in a background thread, so the cell has not run."
)


def end_if_context_is_dead(
    shell: Any, kernel: ChildKernel, error: BaseException | None = None, has_run: bool = True
) -> None:
    """Outside an isolated cell, end this process if CUDA is unusable. The standby takes over as after any death."""
    if torch_cuda.is_capturing() or not (cuda_context_is_dead() or is_sticky_cuda_error(error)):
        return
    if not kernel.line.ask("has_standby"):
        return
    cause = error if isinstance(error, RuntimeError) else pending_cuda_error() or error
    raised = describe_exception(cause, shell.user_ns) if cause else None
    report, _ = decide(gather(kernel, os.getpid(), True, raised)[0], OutcomeFacts(completed=True, fatal=True))
    notices = () if has_run else (Notice("cuda-failed-earlier", (), _DEAD_EARLIER),)
    kernel.die_with(with_notices(report, *notices))


def move(
    shell: Any,
    kernel: ChildKernel,
    standbys: Standbys,
    then: Continuation,
    keep: Any = None,
    replay: bool = True,
) -> Notice:
    """Call `restart`. This returns only if that fails, and this process then stays the kernel."""
    from .restart import RestartError, restart  # That module is slow to import, and seldom needed.

    try:
        # Sending runs libraries' code, which may call the driver and crash.
        if recovery := standbys.take(first=True, rewind=False):
            recovery.finish()
            gather(kernel)
            reason = "copying them crashed"
        else:
            with gpu.sending(shell):
                restart(shell, then, keep=keep, replay=replay)
    except KeyboardInterrupt:
        reason = "that was stopped"
    except (RestartError, StateError, UsageError, OSError) as error:
        reason = str(error).partition(". ")[0].rstrip(".")
    log("the variables stay in this standby, which cannot use the GPU")
    standbys.drop()
    gc.freeze()  # Only the garbage that comes from now on is safe to collect.
    gc.enable()
    return Notice("no-gpu", (), _NOT_MOVED.format(reason))


def move_after(
    death: UnisolatedDeath, shell: Any, kernel: ChildKernel, standbys: Standbys, in_cell: bool
) -> UnisolatedDeath:
    """Restart after a death outside an isolated cell. `in_cell` says that the standby was taken within the cell."""
    deaths.catch_up(shell, death)
    failure = move(shell, kernel, standbys, functools.partial(_conclude, death), replay=in_cell)
    return replace(death, report=with_notices(death.report, failure))


def _conclude(death: UnisolatedDeath, context: RestartContext) -> None:
    death = replace(death, report=with_notices(death.report, *context.notices))
    if context.in_cell and (cell := death.cell):
        raise CellCrashed(context.controller.show_death(death.report, cell.code, cell.file))
    context.controller.runner.protection.conclude(death)
