"""A running child, as its supervisor holds it."""

import os
import signal

from ...common.logs import suppress


class Child:
    """A child of this process. It makes its own session, and so its own process group."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ended = False
        self._end = self._open_end()

    def fileno(self) -> int | None:
        """Readable when the child has ended, where the system can tell."""
        return self._end

    def has_ended(self, wait: bool = False) -> bool:
        if not self._ended:
            self._ended = self._reap(wait)
        return self._ended

    def kill(self) -> None:
        """End the child and its process group."""
        with suppress(ProcessLookupError, PermissionError):
            if not self._ended:
                os.kill(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.has_ended(wait=True)
        if self._end is not None:
            os.close(self._end)
            self._end = None

    def _open_end(self) -> int | None:
        try:
            return os.pidfd_open(self.pid)
        except (AttributeError, OSError):
            return None

    def _reap(self, wait: bool) -> bool:
        try:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
        except ChildProcessError:  # Something in the notebook reaps all children, or ignores SIGCHLD.
            return True
        if pid:
            self.returncode = os.waitstatus_to_exitcode(status)
        return bool(pid)
