"""What a cell leaves running or lying about when it ends."""

import multiprocessing
import multiprocessing.util
import os
import subprocess
import threading

from ...common.logs import suppress
from ...report import Notice


def keep_temporary_files_in(scratch: str) -> None:
    """multiprocessing removes its folder at a normal exit only. The kernel removes `scratch` in any case."""

    def folder() -> str:
        with suppress(FileExistsError):
            os.mkdir(scratch, 0o700)
        if os.lstat(scratch).st_uid != os.getuid():
            raise PermissionError(f"{scratch} belongs to another user")
        return scratch

    multiprocessing.util.get_temp_dir = folder


def unfinished_work() -> tuple[Notice, ...]:
    """The user's own threads and programs that still run, and so will end with the child."""
    running = [
        f"the thread {thread.name!r}"
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and _is_users(thread)
    ]
    running += [
        f"the process {process.name!r}" for process in multiprocessing.active_children() if _is_users(process)
    ]
    abandoned: list[subprocess.Popen[bytes]] = subprocess._active or []  # type: ignore[attr-defined]
    running += [f"the program {program.args!r}" for program in abandoned if program.poll() is None]
    if not running:
        return ()
    text = (
        f"Still running when the cell ended, and stopped with it: {', '.join(running[:5])}. "
        "Wait for such work in the cell, or start it in a cell that is not isolated."
    )
    return (Notice("left-running", (), text),)


def release_shared_resources() -> None:
    """Unlink the named semaphores and stop the pools that a normal exit would."""
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]


def _is_users(worker: object) -> bool:
    target = getattr(worker, "_target", None) or getattr(worker, "function", None) or type(worker)
    return getattr(target, "__module__", None) == "__main__"
