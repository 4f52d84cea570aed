"""What it costs to move state to a fresh child and back. Run with `python -m benchmarks.state`."""

import threading
from functools import partial

from tests.support.kernel import Kernel

from .measure import cell_seconds, kernel_seconds, medians, notebook, print_ratio

GIB = 2**30
SETUP = "import os, pickle, loky, numpy as np, torch\npool = None"
ISOLATE = "%%isolate --backend fresh"
CONTAINERS = {
    "1,000,000 strings": "[f'token-{{i}}' for i in range(1_000_000 * {scale})]",
    "100,000 dicts": "[{{'id': i, 'name': f'n{{i}}', 'score': i / 3}} for i in range(100_000 * {scale})]",
}
# Each of these has to wait for another object before it can be made.
SMALL_OBJECTS = {
    "rows of one array": "list(np.ones(({count}, 8)))",
    "tensors": "[torch.ones(8) for _ in range({count})]",
    "instances": "[argparse.Namespace(step=i) for i in range({count})]",
}


def added(kernel: Kernel, cell: str, repeats: int = 5) -> float:
    """The time of a cell beyond that of an empty one."""
    timers = (partial(cell_seconds, kernel, f"{ISOLATE}\n{body}") for body in (cell, "pass"))
    full, empty = medians(*timers, repeats=repeats)
    return full - empty


def median(kernel: Kernel, code: str) -> float:
    return medians(partial(kernel_seconds, kernel, code), repeats=5)[0]


def through_loky(kernel: Kernel, call: str) -> float:
    kernel.ok("""
        pool = loky.get_reusable_executor(1)
        pool.submit(torch.ones, 1).result()
        """)
    seconds = medians(partial(kernel_seconds, kernel, f"pool.submit({call}).result()"), repeats=3)[0]
    kernel.ok("pool.shutdown()")
    return seconds


def unreachable() -> None:
    with notebook(SETUP) as kernel:
        timer = partial(cell_seconds, kernel, f"{ISOLATE}\npass")
        (alone,) = medians(timer, repeats=15)
        kernel.ok("""
            arrays = np.ones(2**27)
            small = [[i] for i in range(10**6)]
            """)
        print_ratio("Empty cell beside unreachable data / without it", medians(timer, repeats=15)[0], alone)


def memory_in_use() -> int:
    with open("/proc/meminfo") as info:
        return sum(int(line.split()[1]) * 1024 for line in info if line.startswith(("AnonPages", "Shmem:")))


def returning() -> None:
    with notebook(f"{SETUP}\nsource = np.ones(2**27)") as kernel:
        copy = median(kernel, "source.copy()")
        made = added(kernel, "new = np.ones(2**27)") - median(kernel, "np.ones(2**27)")
        print_ratio("Returning 1 GiB, fresh / array.copy()", made, copy, 4)
        kernel.ok("del new")
        seen, done = [memory_in_use()], threading.Event()
        watcher = threading.Thread(
            target=lambda: [seen.append(memory_in_use()) for _ in iter(partial(done.wait, 0.005), True)]
        )
        watcher.start()
        kernel.ok(f"{ISOLATE}\nnew = np.ones(2**27)")
        done.set()
        watcher.join()
        print_ratio(
            "Returning 1 GiB, peak beyond the array / its size",
            (max(seen) - seen[0]) / GIB - 1,
            1,
            unit="GiB",
        )
        print_ratio("Returning 1 GiB, loky / array.copy()", through_loky(kernel, "np.ones, 2**27"), copy)


def reading() -> None:
    with notebook(f"{SETUP}\ntensor = torch.ones(2**28)") as kernel:
        copy, work = median(kernel, "tensor.clone()"), median(kernel, "tensor.sum()")
        print_ratio("Reading 1 GiB, fresh / tensor.clone()", added(kernel, "tensor.sum();") - work, copy, 2)
        print_ratio(
            "Reading 1 GiB, loky / tensor.clone()",
            through_loky(kernel, "np.sum, tensor.numpy()") - work,
            copy,
        )


def containers() -> None:
    for name, maker in CONTAINERS.items():
        with notebook(f"{SETUP}\ndata = {maker.format(scale=1)}") as kernel:
            dumps = median(kernel, "pickle.dumps(data)")
            cost = added(kernel, "len(data);")
            print_ratio(f"{name}, fresh / pickle.dumps", cost, dumps, 2)
            kernel.ok(f"data = {maker.format(scale=10)}")
            print_ratio(f"{name}, fresh, ten times as many / these", added(kernel, "len(data);", 3), cost)
            kernel.ok(f"data = {maker.format(scale=1)}")
            print_ratio(
                f"{name}, loky there and back / pickle.dumps", through_loky(kernel, "list, data"), dumps
            )


def small_objects() -> None:
    for name, maker in SMALL_OBJECTS.items():
        with notebook(f"{SETUP}\nimport argparse") as kernel:
            few, many = (maker.format(count=count) for count in (3_000, 30_000))
            back = [added(kernel, f"made = {code}", 3) for code in (many, few)]
            print_ratio(f"30,000 {name} / 3,000, returned", *back)
            sent = [kernel.ok(f"data = {code}") and added(kernel, "len(data);", 3) for code in (many, few)]
            print_ratio(f"30,000 {name} / 3,000, sent in", *sent)


if __name__ == "__main__":
    unreachable()
    returning()
    reading()
    containers()
    small_objects()
