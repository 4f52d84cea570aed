"""A terminal to give a process whose output is passed on, which keeps its colours, buffering and progress bars."""

import os
import sys


def terminal_like(target: int) -> tuple[int, int]:
    if sys.platform == "win32":
        return os.pipe()
    import fcntl
    import termios
    import tty

    outlet, inlet = os.openpty()
    tty.setraw(inlet)
    fcntl.ioctl(inlet, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return outlet, inlet
