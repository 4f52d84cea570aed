"""Finds the threads and programs that a cell leaves running, and keeps its temporary files in one folder."""

import multiprocessing
import os
import threading

from ...common.logs import suppress
from ...compat import cpython, pools
from ...report import Notice


def keep_temporary_files_in(scratch: str) -> None:
    """Give multiprocessing a folder that the kernel removes. It removes its own only at a normal exit."""

    def folder() -> str:
        with suppress(FileExistsError):
            os.mkdir(scratch, 0o700)
        if os.lstat(scratch).st_uid != os.getuid():
            raise PermissionError(f"{scratch} belongs to another user")
        return scratch

    pools.set_temporary_folder(folder)


def unfinished_work() -> tuple[Notice, ...]:
    """Return a notice of the user's own threads and programs that still run, and so will end with the child."""
    running = [
        f"the thread {thread.name!r}"
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and _is_users(thread)
    ]
    running += [
        f"the process {process.name!r}" for process in multiprocessing.active_children() if _is_users(process)
    ]
    running += [f"the program {one.args!r}" for one in pools.abandoned_programs() if one.poll() is None]
    if not running:
        return ()
    text = (
        f"Still running when the cell ended, and stopped with it: {', '.join(running[:5])}. "
        "Wait for such work in the cell, or start it in a cell that is not isolated."
    )
    return (Notice("left-running", (), text),)


def _is_users(worker: object) -> bool:
    target = worker.function if isinstance(worker, threading.Timer) else cpython.target_of(worker)
    return getattr(target, "__module__", None) == "__main__"
