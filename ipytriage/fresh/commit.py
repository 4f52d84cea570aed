"""Bring a finished child's work into the kernel: its variables, and all that belongs to the shell."""

import contextlib
import importlib
import io
from collections.abc import Iterable
from typing import Any

from ..report import Notice
from ..state import KernelSide, PackedMessage, Returned
from .messages import Ended, MagicCall
from .registrations import register
from .settings import INLINE_BACKEND, plots_inline


class StayedBehind:
    """In `Out` and `_`, in the place of a result that could not leave the child."""

    def __repr__(self) -> str:
        return "<the result of an isolated cell, which could not be brought back; run it without %%isolate>"


def commit(shell: Any, kernel_side: KernelSide, packed: PackedMessage, ended: Ended) -> Returned:
    if ended.inline_plots and not plots_inline(shell):
        importlib.import_module(INLINE_BACKEND)  # It sets itself up, as the cell's first plot made it do.
    returned = kernel_side.commit(packed)
    shell.compile.flags |= ended.compiler_flags
    register(shell, returned.extras)
    for index in range(ended.results):
        result = returned.extras.get(f"result {index}", StayedBehind())
        shell.displayhook.update_user_ns(result)
        shell.displayhook.fill_exec_result(result)
    for payload in ended.payloads:
        if payload["source"] == "ask_exit":
            shell.keepkernel_on_exit = payload["keepkernel"]
            shell.ask_exit()
        else:
            shell.payload_manager.write_payload(payload)
    return returned


def repeat_magics(shell: Any, calls: Iterable[MagicCall]) -> None:
    for call in calls:
        with contextlib.redirect_stdout(io.StringIO()) if call.shown else contextlib.nullcontext():
            # The child has expanded the line's variables already.
            shell._find_with_lazy_load("line", call.name)(call.line)


def as_notices(notices: Iterable[Any]) -> tuple[Notice, ...]:
    """`state` imports nothing of ours, so it has a Notice class of its own."""
    return tuple(Notice(notice.code, tuple(notice.names), notice.text) for notice in notices)
