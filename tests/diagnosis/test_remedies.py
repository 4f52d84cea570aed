"""Every remedy makes a workaround, and a rewritten cell does what the workaround's title says."""

import ast
import shlex
from dataclasses import replace

import pytest

from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.facts import Facts
from ipytriage.diagnosis.remedy import workarounds
from ipytriage.report import Frame, Report, Thread

from ..support.text import dedented

pytestmark = pytest.mark.quick

REMEDIES = {remedy.id: remedy for entry in CATALOGUE for remedy in entry.remedies}


def workaround(name, cell=None):
    """Make the workaround whatever its condition, for a cell that died on the lines marked `# Dies.`"""
    lines = [line.strip() for line in (cell or "").splitlines() if line.endswith("# Dies.")]
    thread = Thread(frames=tuple(Frame("python", source=line, user=True) for line in lines), culprit=True)
    report = Report("crashed", cell=cell, threads=(thread,))
    (made,) = workarounds((replace(REMEDIES[name], when=None),), Facts(report))
    return made


# Each cell ends in an expression that is true only after the rewrite.
RUN = {
    "anomaly-mode": "torch.is_anomaly_enabled()",
    "no-cudnn": "not torch.backends.cudnn.enabled",
    "no-mkldnn": "not torch.backends.mkldnn.enabled",
    "file-system-sharing": "torch.multiprocessing.get_sharing_strategy() == 'file_system'",
    "more-descriptors": "resource.getrlimit(OPEN_FILES)[0] == resource.getrlimit(OPEN_FILES)[1]",
    "spawn": "multiprocessing.get_context('fork').get_start_method() == 'spawn'",
    "barrier-timeout": "vars(threading.Barrier(2))['_timeout'] == 5",
    "join-daemon-threads": "not threading.Thread(daemon=True).daemon",
    "keep-gil": "ctypes.CDLL(None).PyGILState_Check() == 1",
    "no-pin-memory": "not DataLoader(range(2), pin_memory=True).pin_memory",
    "one-gpu": "dict(DataParallel(None, device_ids=[1, 2])) == {'device_ids': [1]}",
    "find-unused-parameters": "dict(DistributedDataParallel(None)) == {'find_unused_parameters': True}",
    "cpu-for-mps": "(torch.ones(1, device='mps') + torch.ones(1).to('mps:0')).item() == 2",
    "one-torch-thread": dedented("""
        torch.set_num_threads(2)
        torch.get_num_threads() == 1
        """),
    "recursion-limit": dedented("""
        sys.setrecursionlimit(10**6)
        sys.getrecursionlimit() == 3000
        """),
    "large-stack": dedented("""
        thread = threading.get_ident()  # Dies.
        thread != threading.main_thread().ident
        """),
    "threads-for-processes": dedented("""
        with multiprocessing.Pool(1) as pool:
            worker = pool.apply(os.getpid)
        worker == os.getpid()
        """),
    "threads-in-turn": dedented("""
        order = []
        slow = threading.Thread(target=lambda: time.sleep(0.1) or order.append('slow'))
        slow.start()
        order.append('main')
        slow.join()
        order == ['slow', 'main']
        """),
    "lock-the-call": dedented("""
        def call():
            return repr(globals().get('native_lock'))  # Dies.
        call().startswith('<locked')
        """),
    "less-prefetch": dedented("""
        loader = DataLoader(range(2), num_workers=2)
        (loader.num_workers, loader.prefetch_factor) == (1, 1)
        """),
    "copy-kept-batches": dedented("""
        kept = [batch for batch in DataLoader(torch.ones(1, 2), num_workers=1)]
        not kept[0].is_shared()
        """),
    "open-in-worker": dedented("""
        class Opener:
            def __init__(self):
                self.opened_by = os.getpid()
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return self.opened_by == os.getpid()
        next(iter(DataLoader(Opener(), num_workers=1))).item()
        """),
    "no-mmap": dedented("""
        numpy.save('ones.npy', numpy.ones(2))
        type(numpy.load('ones.npy', mmap_mode='r')) is numpy.ndarray
        """),
}
PRELUDE = """
import ctypes, multiprocessing, os, resource, sys, threading, time, numpy, torch
from torch.utils.data import DataLoader
OPEN_FILES = resource.RLIMIT_NOFILE
resource.setrlimit(OPEN_FILES, (512, resource.getrlimit(OPEN_FILES)[1]))
def DataParallel(model, **options):  # The real classes need several GPUs or ranks.
    return options
DistributedDataParallel = DataParallel
"""
# These need a GPU, several ranks or OpenCV to run. Each has a cell and what it becomes.
READ = {
    "random-on-gpu": ("noise = torch.randn(3).cuda()", 'noise = torch.randn(3, device="cuda").cuda()'),
    "no-opencv-threads": (
        "load()",
        dedented("""
            import cv2
            cv2.setNumThreads(0)
            load()
            """),
    ),
    "import-torch-first": (
        "import cv2",
        dedented("""
            import torch  # Before any library that brings its own runtimes.
            import cv2
            """),
    ),
    "autocast": (
        dedented("""
            import torch
            loss = criterion(model(x), y)
            loss.backward()
            """),
        dedented("""
            import torch
            with torch.autocast("cuda", dtype=torch.bfloat16):
                loss = criterion(model(x), y)
            loss.backward()
            """),
    ),
    "ddp-join": (
        dedented("""
            net = DDP(net)
            for x in batches:
                net(x).backward()
            """),
        dedented("""
            net = DDP(net)
            with net.join():
                for x in batches:
                    net(x).backward()
            """),
    ),
}
# These are run on real failures, by test_rewrites, test_live_examples, test_causes and experiments/.
RUN_ELSEWHERE = """num-workers-0 num-workers-0-everywhere smaller-batch detach no-grad run-on-cpu sparse-invariants
one-thread reentrant-lock release-gil copy-first copy-on-write skip-item replace-item list-bad-items
checkpoint-and-retry"""


def test_every_rewrite_is_tested():
    rewrites = [name for name, remedy in REMEDIES.items() if remedy.rewrite]
    assert sorted(rewrites) == sorted([*RUN, *READ, *RUN_ELSEWHERE.split()])


@pytest.fixture(scope="module")
def prepared_kernel(start_lasting_kernel):
    kernel = start_lasting_kernel()
    kernel.ok(PRELUDE)
    return kernel


@pytest.mark.parametrize("name", RUN)
def test_the_rewritten_cell_does_what_it_says(prepared_kernel, name):
    cell = workaround(name, RUN[name]).cell
    assert prepared_kernel.ok(cell.replace("%%isolate", "%%isolate --discard", 1)).value == "True", cell


@pytest.mark.parametrize("name", READ)
def test_a_rewrite_that_cannot_run_here_makes_the_right_change(name):
    cell, expected = READ[name]
    assert workaround(name, cell).cell == f"%%isolate\n{expected}"


@pytest.mark.parametrize("name", [name for name, remedy in REMEDIES.items() if remedy.env])
def test_settings_reach_both_the_cell_and_the_shell(name):
    settings = [f"{key}={value}" for key, value in REMEDIES[name].env.items()]
    line, body = workaround(name, "fit()").cell.split("\n")
    assert (shlex.split(line)[1::2], shlex.split(line)[2::2]) == (["--env"] * len(settings), settings)
    assert body == "fit()"
    shell = workaround(name).shell
    assert shell == REMEDIES[name].shell or shlex.split(shell) == ["export", *settings]


@pytest.mark.parametrize("name", [name for name, remedy in REMEDIES.items() if remedy.snippet])
def test_without_a_cell_the_snippet_is_offered(name):
    line, _, body = workaround(name).cell.partition("\n")
    assert shlex.split(line) == ["%%isolate", *REMEDIES[name].options]
    assert body == REMEDIES[name].snippet and ast.parse(body).body
