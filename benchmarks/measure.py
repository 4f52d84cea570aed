"""What the benchmarks share: a real kernel, timing, and one way to print a figure."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

from tests.support.kernel import Kernel


@contextlib.contextmanager
def notebook(setup: str = "", load: bool = True, protect: bool = False) -> Iterator[Kernel]:
    """A real kernel that has run `setup`, after loading ipytriage if `load` says so.

    Ordinary cells are what isolated ones are compared with, so they have a standby only with `protect`.
    """
    loading = f"%load_ext ipytriage\n%config TriageMagics.protect = {protect}\n" if load else ""
    with tempfile.TemporaryDirectory(prefix="kernel") as folder:
        kernel = Kernel(folder)
        try:
            kernel.ok(loading + setup, timeout=900)
            yield kernel
        finally:
            kernel.close()


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def kernel_seconds(kernel: Kernel, code: str) -> float:
    """How long some code takes, timed in the kernel so that the front end's round trip is left out."""
    timer = f"__import__('timeit').timeit({code!r}, 'import gc; gc.enable()', number=1, globals=globals())"
    result = kernel.ok(f"print('\\n', {timer})", timeout=900)
    return float(result.stdout.split()[-1])


def cell_seconds(kernel: Kernel, cell: str, finishes: bool = True) -> float:
    return kernel_seconds(kernel, f"assert get_ipython().run_cell({cell!r}).success == {finishes}")


def medians(*timers: Callable[[], float], repeats: int = 7) -> list[float]:
    """Each timer's median. They take turns, so that a busy moment costs them all alike."""
    rounds = [[timer() for timer in timers] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def print_ratio(title: str, ours: float, base: float, target: float | None = None, unit: str = "s") -> None:
    verdict = (
        "" if target is None else f" (target {target:g}: {'met' if ours <= base * target else 'MISSED'})"
    )
    print(f"{title}: {ours:.4g} {unit} / {base:.4g} {unit} = {ours / base:.3g}{verdict}", flush=True)
