"""A workaround is the user's own cell with one change, and it runs."""

import pytest

from ipytriage.diagnosis import diagnose
from ipytriage.diagnosis.rewrites import concurrency, devices, gradients, loaders, native
from ipytriage.diagnosis.rewrites.cell import CellSource
from ipytriage.report import ExceptionInfo, Frame, Report

from ..support.cases import load_case
from ..support.text import dedented

WORKER_DIED = "DataLoader worker (pid 7) is killed by signal: Segmentation fault."
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 20.00 MiB"
ASSERT = "CUDA error: device-side assert triggered"
# Each row has the error, the cell, the workaround's id, and the cell that it gives.
REWRITES = [
    (
        WORKER_DIED,
        dedented("""
            # Größe
            loader = DataLoader(
                data,  # é
                num_workers=n,
            )
            %time run(loader)
            """),
        "num-workers-0",
        dedented("""
            %%isolate --timeout 9
            # Größe
            loader = DataLoader(
                data,  # é
                num_workers=0,
            )
            %time run(loader)
            """),
    ),
    (
        OUT_OF_MEMORY,
        dedented("""
            batch_size = 64  # tuned
            fit(batch_size)
            """),
        "smaller-batch",
        dedented("""
            %%isolate --timeout 9
            batch_size = 32  # tuned
            fit(batch_size)
            """),
    ),
    (
        ASSERT,
        "fit()",
        "launch-blocking",
        dedented("""
            %%isolate --timeout 9 --env CUDA_LAUNCH_BLOCKING=1
            fit()
            """),
    ),
]


def workarounds(message, cell):
    report = Report(
        "raised", cell=cell, options=("--timeout", "9"), exception=ExceptionInfo("RuntimeError", message)
    )
    return {workaround.id: workaround.cell for workaround in diagnose(report).workarounds}


@pytest.mark.parametrize(("message", "cell", "name", "expected"), REWRITES, ids=[row[2] for row in REWRITES])
def test_comments_and_layout_are_kept(message, cell, name, expected):
    assert workarounds(message, cell)[name].rstrip() == expected


def test_options_that_need_a_worker_go_with_the_workers(shared_kernel):
    cell = dedented("""
        from torch.utils.data import DataLoader
        loader = DataLoader(range(2), num_workers=2, persistent_workers=True, prefetch_factor=4, timeout=5)
        """)
    shared_kernel.ok(workarounds(WORKER_DIED, cell)["num-workers-0"].partition("\n")[2])
    assert shared_kernel.evaluate("loader.num_workers, len(list(loader))") == (0, 2)


def test_a_device_side_assert_is_re_run_on_the_cpu(shared_kernel):
    cell = dedented("""
        import torch
        x = torch.ones(2, device='cuda').cuda()
        y = x.to('cuda:0')[5]
        """)
    assert shared_kernel.run(workarounds(ASSERT, cell)["run-on-cpu"].partition("\n")[2]).error == "IndexError"


EARLIER = {
    "a loader": dedented("""
        loader = DataLoader(Frames(), 8, num_workers=2, persistent_workers=True)
        def batches(): return loader
        """),
    "a function": "def batches(): return DataLoader(Frames(), 8, num_workers=2)",
    "a dict": dedented("""
        loaders = {'train': DataLoader(Frames(), 8, num_workers=2)}
        def batches(): return loaders['train']
        """),
}


@pytest.mark.parametrize("maker", EARLIER)
def test_a_loader_from_an_earlier_cell(shared_kernel, maker):
    shared_kernel.ok(f"{load_case('zoo', 's04_frame_reader').source('setup')}\n{EARLIER[maker]}")
    # A fork does not inherit this buffer, so the dataset opens it on first use.
    shared_kernel.ok("Frames.reader = property(lambda self: globals()['ring'], lambda self, value: None)")
    result = shared_kernel.run(
        """
        %%isolate --discard
        ring = lib.reader_open()
        print(len(list(batches())))
        """
    )
    assert result.error == "RuntimeError"
    cell = shared_kernel.report()["diagnoses"][0]["workarounds"][0]["cell"]
    assert shared_kernel.ok(cell).stdout == "8\n"


def workaround_of(kernel, earlier, cell, name):
    """Run a cell that fails, and return the cell of one of its workarounds."""
    kernel.ok(earlier)
    result = kernel.run(f"%%isolate --discard\n{cell}")
    assert result.error, result.stdout
    found = {
        w["id"]: w["cell"] for diagnosis in kernel.report()["diagnoses"] for w in diagnosis["workarounds"]
    }
    assert name in found, result.added_text + result.traceback
    return found[name]


ROWS = """
import ctypes, functools, torch, torch.utils.data as D
class Rows(D.Dataset):
    def __len__(self): return 8
    def __getitem__(self, i):
        if D.get_worker_info(): ctypes.string_at(8)
        return i
"""
HERE, EVERYWHERE = "num-workers-0", "num-workers-0-everywhere"
# Each case has an earlier cell, a cell that counts four batches, and the workaround's id.
LOADERS = {
    "positional": (
        "",
        dedented("""
            länge = len([*D.DataLoader(Rows(), 2, False, None, None, 2)])  # é
            länge
            """),
        HERE,
    ),
    "an alias": (
        "",
        dedented("""
            from torch.utils.data import DataLoader as L
            len([*L(Rows(), 2, 0, None, None, 2)])
            """),
        HERE,
    ),
    "dict()": (
        "",
        dedented("""
            kw = dict(num_workers=1, timeout=60)
            len([*D.DataLoader(Rows(), 2, **kw)])
            """),
        HERE,
    ),
    "keys": (
        "",
        dedented("""
            kw = {}
            kw['num_workers'] = 1
            kw['prefetch_factor'] = 3
            len([*D.DataLoader(Rows(), 2, **kw)])
            """),
        HERE,
    ),
    "partial": (
        "",
        dedented("""
            make = functools.partial(D.DataLoader, num_workers=1, timeout=60)
            len([*make(Rows(), 2)])
            """),
        HERE,
    ),
    "indented": (
        "",
        dedented("""
                made = D.DataLoader(Rows(), 2, num_workers=1)
                len([*made])
            """),
        HERE,
    ),
    "wrapped over lines": (
        "made = D.DataLoader(Rows(), 2, num_workers=1)",
        dedented("""
            made = list(
                made,
            )
            len(made)
            """),
        HERE,
    ),
    "an attribute": (
        dedented("""
            class Job:
                def __init__(self): self.data = D.DataLoader(Rows(), 2, num_workers=1, timeout=60)
            job = Job()
            """),
        "len([*job.data])",
        HERE,
    ),
    "a method of a subclass": (
        dedented("""
            class Base:
                def __init__(self): self.rows = Rows()
            class Job(Base):
                size = 2
                @property
                def count(self): return len([*self.data])
                def __init__(self):
                    super().__init__()
                    self.data = D.DataLoader(self.rows, self.size, num_workers=1)
            """),
        "Job().count",
        HERE,
    ),
    "earlier keywords": (
        "kw = dict(num_workers=1, timeout=60, multiprocessing_context='fork', persistent_workers=True)",
        dedented("""
            note = \"\"\"a
            b\"\"\"
            assert len(note) == 3
            len(
                [*D.DataLoader(Rows(), 2, **kw)]
            )  # é
            # Done.
            """),
        EVERYWHERE,
    ),
    "one seen and one hidden": (
        "splits = {'val': D.DataLoader(Rows(), 2, num_workers=1)}",
        dedented("""
            train = D.DataLoader(range(2), num_workers=1)
            %time len([*splits['val']])
            """),
        EVERYWHERE,
    ),
    "under a cell magic": (
        "held = [D.DataLoader(Rows(), 2, num_workers=1)]",
        dedented("""
            %%time
            n = 0; len([*held[n]])
            """),  # The value to show is on a line with another statement.
        EVERYWHERE,
    ),
}


@pytest.mark.parametrize("case", LOADERS)
def test_loaders_lose_their_workers_and_the_result_still_shows(shared_kernel, case):
    earlier, cell, name = LOADERS[case]
    assert shared_kernel.ok(workaround_of(shared_kernel, ROWS + earlier, cell, name)).value == "4"


MODELS = f"""
import torch, torch.nn as N
class Coder(N.Module):
    def __init__(self):
        super().__init__()
        self.layer = N.Linear(2, 1)
    def forward(self, x): return self.layer(x)
xs = torch.ones(3, 2)
def need(condition):
    if not condition: raise RuntimeError({OUT_OF_MEMORY!r})
    return 'ran'
"""
MEMORY = {
    "an aliased layer": (
        "",
        dedented("""
            head = N.Linear(2, 1)
            need(not head(xs).requires_grad)
            """),
        "no-grad",
    ),
    "the cell's own function": (
        "",
        dedented("""
            enc = Coder().to('cpu')
            def score():
                return need(not enc(xs).requires_grad)
            score()
            """),
        "no-grad",
    ),
    "a comprehension": (
        "enc = Coder()",
        dedented("""
            kept = [enc(x) for x in xs]
            need(not kept[0].requires_grad)
            """),
        "detach",
    ),
    "records": (
        "enc = Coder()",
        dedented("""
            log = []
            for x in xs:
                err = enc(x).sum()
                err.backward()
                log.append({'err': err, 'n': 1})
            need(not log[0]['err'].requires_grad)
            """),
        "detach",
    ),
    "an attribute of self": (
        dedented("""
            class Fit:
                def __init__(self): self.enc, self.total = Coder(), 0
                def run(self):
                    for x in xs:
                        err = self.enc(x).sum()
                        err.backward()
                        self.total += err
                    return self.total
            """),
        "need(not Fit().run().requires_grad)",
        "detach",
    ),
    "a model as an argument": (
        dedented("""
            tower = Coder()
            def check(m):
                acc = []
                for x in xs: acc += [m(x)]
                return acc[0].requires_grad
            """),
        "need(not check(tower))",
        "detach",
    ),
    "a positional size": (
        "def fit(data, batch_size): return batch_size",
        "need(fit(xs, 64) == 32)",
        "smaller-batch",
    ),
    "a power of two": (
        "",
        dedented("""
            BATCH_SIZE = 2 ** 6
            need(BATCH_SIZE == 32)
            """),
        "smaller-batch",
    ),
    "an earlier dictionary": ("cfg = {'batch_size': 64}", "need(cfg['batch_size'] == 32)", "smaller-batch"),
}


@pytest.mark.parametrize("case", MEMORY)
def test_memory_is_saved(shared_kernel, case):
    earlier, cell, name = MEMORY[case]
    assert shared_kernel.ok(workaround_of(shared_kernel, MODELS + earlier, cell, name)).value == "'ran'"


def test_a_sparse_tensor_from_an_earlier_cell_is_checked(shared_kernel):
    case = load_case("zoo", "s01_graph_conv")
    made, _, used = case.source("isolate").partition("\n")
    cell = workaround_of(shared_kernel, f"{case.source('setup')}\n{made}", used, "sparse-invariants")
    assert "col_indices" in shared_kernel.run(cell).traceback


def frames(*lines):
    return tuple(Frame("python", source=line, user=True) for line in lines)


THREADS = "ts = [Thread(target=f), Thread(target=g)]"
# Each row has the rewrite, the cell, the lines of its frames, and the cell that results.
TEXTS = [
    (concurrency.one_thread, "Pool(**opts)", (), 'Pool(**{**opts, "processes": 1})'),
    (concurrency.one_thread, "cf.ThreadPoolExecutor(*args)", (), "cf.ThreadPoolExecutor(1, *args[1:])"),
    (concurrency.one_thread, "Parallel(4)(f(i) for i in x)", (), "Parallel(1)(f(i) for i in x)"),
    (
        concurrency.one_thread,
        dedented("""
            class Sync:
                def __init__(self, dim, k): self.b = Barrier(k)
            Thread(Sync(8, 2), x.chunk(2, 0))
            """),
        (),
        dedented("""
            class Sync:
                def __init__(self, dim, k): self.b = Barrier(k)
            Thread(Sync(8, 1), x.chunk(1, 0))
            """),
    ),
    (concurrency.one_thread, "n_jobs = max(os.cpu_count() - 1, 2)", (), "n_jobs = 1"),
    (concurrency.one_thread, "run(cfg['num_threads'])", (), "run(1)"),
    (
        concurrency.threads_in_turn,
        dedented(f"""
            {THREADS}
            for i in (0, 1):
                ts[i].start()  # Go.
            ts[1].join()
            """),
        (),
        dedented(f"""
            {THREADS}
            for i in (0, 1):
                ts[i].start()  # Go.
                ts[i].join()
            ts[1].join()
            """),
    ),
    (
        concurrency.threads_in_turn,
        dedented(f"""
            {THREADS}
            [t.start() for t in ts]
            [t.join() for t in ts]
            """),
        (),
        dedented(f"""
            {THREADS}
            [t.start() or t.join() for t in ts]
            [t.join() for t in ts]
            """),
    ),
    (
        concurrency.lock_the_call,
        dedented("""
            import threading
            def f():
                return g(
                    lib.h(),
                )
            """),
        ("lib.h(),",),
        dedented("""
            import threading
            native_lock = threading.RLock()
            def f():
                with native_lock:
                    return g(
                        lib.h(),
                    )
            """),
    ),
    (
        concurrency.reentrant_locks,
        dedented("""
            from multiprocessing import Lock
            a = Lock()
            """),
        (),
        None,
    ),
    (
        concurrency.reentrant_locks,
        dedented("""
            import threading as th
            a = th.Lock()
            """),
        (),
        dedented("""
            import threading
            import threading as th
            a = threading.RLock()
            """),
    ),
    (
        concurrency.resumable_loop,
        dedented("""
            def fit():
                for e in 1, 2:
                    for b in bs:
                        step(b)
            fit()
            """),
        ("step(b)", "fit()"),
        dedented("""
            import ipytriage
            def fit():
                for e in ipytriage.resumable((1, 2)):
                    for b in bs:
                        step(b)
            fit()
            """),
    ),
    (
        native.without_mmap,
        dedented("""
            import numpy as n
            a = n.load(p, 'r')
            """),
        (),
        dedented("""
            import numpy as n
            a = n.load(p, None)
            """),
    ),
    (
        devices.on_the_cpu,
        "x.to(0), f(device=1), m.to(local_rank)",
        (),
        'x.to("cpu"), f(device="cpu"), m.to("cpu")',
    ),
    (
        gradients.without_gradients,
        dedented("""
            import torch
            model(x);
            """),
        (),
        dedented("""
            import torch
            with torch.no_grad():
                model(x);
            """),
    ),
    (
        gradients.without_gradients,
        dedented("""
            import torch
            y = model(x)
            y
            """),
        (),
        dedented("""
            import torch
            with torch.no_grad():
                y = model(x)
            y
            """),
    ),
    (
        loaders.copy_kept_batches,
        "kept = list(DataLoader(d, num_workers=2))",
        (),
        dedented("""
            from copy import deepcopy
            kept = list(map(deepcopy, DataLoader(d, num_workers=2)))
            """),
    ),
]


@pytest.mark.parametrize(
    ("rewrite", "cell", "lines", "expected"), TEXTS, ids=[row[0].__name__ for row in TEXTS]
)
def test_other_spellings(rewrite, cell, lines, expected):
    assert rewrite(CellSource(cell, frames=frames(*lines))) == expected
