"""200 deaths, 2,000 cells that end in every way, and 400 with random faults. Run with `python -m benchmarks.stress`."""

import itertools

import psutil

from tests.support import stress
from tests.support.frontend import DEATHS
from tests.support.kernel import Kernel

from .measure import notebook, print_ratio

# IPython keeps each cell's source and output, which is not ours to free.
FORGET = "get_ipython().history_manager.reset(False); __import__('gc').collect()"


def megabytes(kernel: Kernel) -> list[float]:
    """What the proxy, the child kernel and the monitor each have of their own. Mapped files are left out."""
    kernel.ok(FORGET)
    used = (psutil.Process(pid).memory_info() for pid in stress.lasting_processes(kernel)[:3])
    return [(memory.rss - memory.shared) / 1e6 for memory in used]


def die(kernel: Kernel, times: int) -> None:
    for death in itertools.islice(itertools.cycle(DEATHS.values()), times):
        assert kernel.run(f"%%isolate\n{stress.UPDATE}\n{death}").error == "CellCrashed"


if __name__ == "__main__":
    for title, work, warm_up, count in (
        ("200 deaths", die, 200, 200),
        ("2,000 cells", stress.take_turns, 200, 2000),
    ):
        with notebook(stress.SETUP) as kernel:
            work(kernel, warm_up)
            before, sizes = stress.resources(kernel), megabytes(kernel)
            work(kernel, count)
            for name, size, old in zip(
                ("proxy", "child kernel", "monitor"), megabytes(kernel), sizes, strict=True
            ):
                print_ratio(f"The {name}'s memory, after {title} / before", size, old, unit="MB")
            assert stress.resources(kernel) == before, (before, stress.resources(kernel))
            print("Processes, descriptors, threads, shared mappings and the stack's depth are as they were.")
    with notebook(stress.SETUP, protect=True) as kernel:
        restarts = stress.random_faults(kernel, seed=0, rounds=100)
        print(f"No update was lost or applied by half. {restarts} kills met a child kernel with no standby.")
