"""What isolating a cell costs. Run with `python -m benchmarks.cells`."""

import random
from functools import partial

from tests.support.kernel import Kernel
from tests.support.text import dedented

from .measure import cell_seconds, kernel_seconds, medians, notebook, print_ratio

TRAINING = """
import os, torch
from torch.utils.data import DataLoader, TensorDataset
data = TensorDataset(torch.randn(40_000, 256), torch.randn(40_000, 1))
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))
opt = torch.optim.SGD(model.parameters(), lr=1e-4)
def train(workers, epochs):
    for _ in range(epochs):
        for x, y in DataLoader(data, batch_size=256, num_workers=workers):
            opt.zero_grad(); (model(x) - y).pow(2).mean().backward(); opt.step()
train(0, 1)
"""
BARE_FORK = "os.waitpid(os.fork() or os._exit(0), 0)"
TIMED = "import time; start = time.perf_counter(); train({}); own = time.perf_counter() - start"
THREADS = dedented("""
    import threading
    for _ in range(100): threading.Thread(target=threading.Event().wait, daemon=True).start()
    """)
PRIVATE = "__import__('psutil').Process().memory_full_info().uss"
MONITOR = "get_ipython().magics_manager.registry['TriageMagics'].controller.isolator.monitor.pid"


def added_to(kernel: Kernel, title: str, code: str, target: float, repeats: int = 31) -> None:
    """What isolating adds to a cell, against a bare fork of the same kernel."""
    isolated, plain = (partial(cell_seconds, kernel, line + code) for line in ("%%isolate\n", ""))
    isolated()
    ours, own, fork = medians(isolated, plain, partial(kernel_seconds, kernel, BARE_FORK), repeats=repeats)
    print_ratio(f"{title} / bare fork", ours - own, fork, target)


def short_cells() -> None:
    with notebook("import os, torch") as kernel:
        added_to(kernel, "Empty cell", "pass", 1.5)
        fresh = partial(cell_seconds, kernel, "%%isolate --backend fresh\npass")
        script = partial(
            cell_seconds, kernel, f"%%script {kernel.evaluate('os.sys.executable')}\nimport torch"
        )
        fresh()
        print_ratio("Empty cell, fresh / %%script importing torch", *medians(fresh, script), 0.1)
    for title, setup, code, target in (
        (
            "len() of a million records",
            "data = [{'id': n, 'name': str(n)} for n in range(10**6)]",
            "len(data)",
            1.5,
        ),
        ("len() of a 4 GiB array", "data = numpy.ones(2**29)", "len(data)", 1.5),
        ("Empty cell with 100 threads", THREADS, "pass", 3),
    ):
        with notebook(f"import numpy, os, torch\n{setup}") as kernel:
            added_to(kernel, title, code, target)


def copy_on_write() -> None:
    with notebook("import numpy, os, torch\ndata = numpy.ones(2**27)") as kernel:
        empty = partial(cell_seconds, kernel, "%%isolate\npass")
        before = medians(empty, repeats=15)[0]
        timers = (partial(cell_seconds, kernel, f"{line}data += 1") for line in ("%%isolate\n", ""))
        print_ratio("Rewriting 1 GiB, isolated / plain", *medians(*timers))
        kernel.ok(f"""
            %%isolate
            before = {PRIVATE}
            data += 1
            added = {PRIVATE} - before
            """)
        print_ratio("The memory that it adds / the array", kernel.evaluate("added"), 2**30, unit="B")
        print_ratio("An empty cell afterwards / before", medians(empty, repeats=15)[0], before)


def checkpoints() -> None:
    with notebook("import ipytriage, os, torch") as kernel:
        loop = dedented("""
            %%isolate
            done = []
            for n in ipytriage.resumable(range({})): done.append([0] * 1000)
            """)
        many, few = medians(
            *(partial(cell_seconds, kernel, loop.format(count)) for count in (400, 40)), repeats=3
        )
        print_ratio("400 checkpoints / 40", many, few, 10)


def printing() -> None:
    with notebook() as loaded, notebook(load=False) as plain:
        timers = (
            partial(kernel_seconds, kernel, "for n in range(50_000): print(n)") for kernel in (loaded, plain)
        )
        print_ratio("Printing 50,000 lines, through the proxy / plain", *medians(*timers))


def training() -> None:
    with notebook(TRAINING) as kernel:
        kernel.ok("%%isolate --backend fresh\npass")

        def run(line: str, work: str) -> tuple[float, float]:
            """The whole cell's time, and the loop's own."""
            return cell_seconds(kernel, f"{line}\n{TIMED.format(work)}"), kernel.evaluate("own")

        lines = {"plain": "", "fork": "%%isolate --backend fork", "fresh": "%%isolate --backend fresh"}
        rng = random.Random(0)  # It shuffles each round, so that none always comes after a fresh child.
        rounds = [{name: run(lines[name], "0, 6") for name in rng.sample([*lines], 3)} for _ in range(15)]
        whole, own = ({name: [times[name][part] for times in rounds] for name in lines} for part in (0, 1))
        print(f"Plain training took from {min(whole['plain']):.2f} to {max(whole['plain']):.2f} s")
        for name, target in (("fork", 1.03), ("fresh", 1.05)):
            print_ratio(f"Training, {name} / plain", sum(whole[name]), sum(whole["plain"]), target)
            print_ratio(
                f"Training, {name}, the whole cell / its loop", sum(whole[name]), sum(own[name]), target
            )

        timers = (lambda line=line: run(line, "2, 3")[1] for line in ("%%isolate", "%%isolate --no-trace"))
        print_ratio("Training with workers, traced / untraced", *medians(*timers), 1.02)
        spent = f"sum(__import__('psutil').Process({MONITOR}).cpu_times()[:2])"
        for name, work, target in (
            ("Sampling", "0, 20", 0.01),
            ("Sampling and tracing workers", "2, 10", 0.02),
        ):
            before, (_, seconds) = kernel.evaluate(spent), run("%%isolate", work)
            print_ratio(
                f"{name}, the monitor's CPU time / the loop's time",
                kernel.evaluate(spent) - before,
                seconds,
                target,
            )


def black_box() -> None:
    many = "for i in range(500): get_ipython().run_cell(f'x = {i} + {__import__(\"time\").time()}')"
    with notebook() as recording, notebook("%unload_ext ipytriage") as plain:
        on, off = medians(*(partial(kernel_seconds, kernel, many) for kernel in (recording, plain)))
        print_ratio("Black box, added to an ordinary cell / 1 ms", (on - off) / 500, 0.001, 1)


if __name__ == "__main__":
    short_cells()
    copy_on_write()
    checkpoints()
    printing()
    training()
    black_box()
