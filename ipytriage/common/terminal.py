"""Pseudo-terminals for relayed output, so that the writer keeps its colours, buffering and progress bars."""

import os
import sys


def terminal_like(target: int) -> tuple[int, int]:
    """Open a raw terminal of the same size as `target`. Returns the end to read and the end to write."""
    if sys.platform == "win32":
        return os.pipe()
    import fcntl
    import termios
    import tty

    outlet, inlet = os.openpty()
    tty.setraw(inlet)
    fcntl.ioctl(inlet, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return outlet, inlet
