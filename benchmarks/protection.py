"""What protecting ordinary cells costs. Run with `python -m benchmarks.protection`."""

from functools import partial

from tests.support.frontend import Frontend, answers
from tests.support.kernel import Kernel
from tests.support.text import dedented

from .cells import BARE_FORK, TRAINING
from .measure import kernel_seconds, medians, notebook, print_ratio, seconds

CELLS = 200
# The least that any copy for each cell can cost: a fork that waits, and is killed when the next is made.
KEPT_FORK = """
import ctypes, os, signal, torch
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
libc, copies = ctypes.PyDLL(None), []
def copy(_):
    copies.append(libc.fork() or libc.prctl(1, 9) or libc.pause())
    if len(copies) > 1:
        os.kill(copies.pop(0), 9)
get_ipython().events.register("post_run_cell", copy)
"""


def run_all(kernel: Kernel, queued: bool, count: int = CELLS) -> float:
    """The seconds for each cell. JupyterLab queues them all, and nbconvert sends each when the last has ended."""
    front = Frontend(kernel, "plain")

    def wait_for(request: str) -> None:
        def has_ended() -> bool:
            statuses = filter(answers(request, "status"), front.received)
            found = any(message["content"]["execution_state"] == "idle" for message in statuses)
            front.received.clear()
            return found

        front.until(has_ended)

    def run() -> None:
        requests = (front.submit(f"x = {number}") for number in range(count))
        for request in list(requests)[-1:] if queued else requests:
            wait_for(request)

    return seconds(run) / count


def trivial_cells() -> None:
    with (
        notebook("import os, torch", protect=True) as loaded,
        notebook("import os, torch", load=False) as plain,
        notebook(KEPT_FORK, load=False) as least,
    ):
        for title, queued in (("Run All", True), ("One cell after another", False)):
            ours, own, floor, bare = medians(
                *(partial(run_all, kernel, queued) for kernel in (loaded, plain, least)),
                lambda: medians(partial(kernel_seconds, plain, BARE_FORK))[0],
                repeats=5,
            )
            print_ratio(f"{title}, added to each of {CELLS} trivial cells / bare fork", ours - own, bare, 1.5)
            print_ratio("The same for a kernel that only keeps a fork", floor - own, bare)


def dear_standbys() -> None:
    """The threshold is lowered, so that a standby of 4 GiB counts as dear, as one of tens of GiB does."""
    setup = dedented("""
        import ctypes, mmap, os
        held = mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE); held.madvise(mmap.MADV_NOHUGEPAGE)
        ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(held)), 1, len(held))
        get_ipython().magics_manager.registry['TriageMagics'].controller.runner.protection.pace.cheap = 0.02
        """)
    with notebook(setup, protect=True) as kernel:
        bare = medians(partial(kernel_seconds, kernel, BARE_FORK))[0]
        run_all(kernel, queued=True)
        print_ratio("Run All with dear standbys, each cell / bare fork", run_all(kernel, queued=True), bare)


def training() -> None:
    with notebook(TRAINING, protect=True) as loaded, notebook(TRAINING, load=False) as plain:
        timers = (partial(seconds, partial(kernel.ok, "train(0, 4)")) for kernel in (loaded, plain))
        print_ratio("A training cell, protected / plain", *medians(*timers, repeats=11))


if __name__ == "__main__":
    trivial_cells()
    dear_standbys()
    training()
