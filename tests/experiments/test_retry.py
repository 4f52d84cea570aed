"""Checkpoints keep the last good state, and a retry ends as a run that never died."""

import pytest

from ..support.processes import CRASH
from ..support.text import dedented

SETUP = """
import ctypes, os, random, tempfile, torch, ipytriage
torch.manual_seed(0); random.seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
opt = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4, shuffle=True)
marks, history = tempfile.mkdtemp(dir='.'), []
def die_once(*place):
    if place in DEATHS and not os.path.exists(path := f'{os.path.abspath(marks)}/{place}'):
        open(path, 'w').close()
        ctypes.string_at(8)
def step(batch):
    opt.zero_grad(); loss = model(batch).pow(2).mean(); loss.backward(); opt.step()
    history.append((loss.item(), random.random()))
"""
LOOPS = {
    "top-level": """
history.append('start'); total = 0
for epoch in ipytriage.resumable(range(5)):
    for index, batch in enumerate(loader):
        step(batch); total += 1; die_once(epoch, index)
history.append(total)
""",
    "in-a-function": """
def train():
    total = 0
    for epoch in ipytriage.resumable(range(5)):
        for index, batch in enumerate(loader):
            step(batch); total += 1; die_once(epoch, index)
    return total
history.append(train())
""",
    "nested": """
for epoch in ipytriage.resumable(range(5)):
    for index, batch in ipytriage.resumable(enumerate(loader)):
        step(batch); die_once(epoch, index)
""",
    "one-after-another": """
for epoch in ipytriage.resumable(range(2)):
    step(torch.randn(2, 3)); die_once(epoch, 1)
history.append('between')
for epoch in ipytriage.resumable(range(2, 5)):
    step(torch.randn(2, 3)); die_once(epoch, 2)
""",
    "inside-enumerate-and-tqdm": """
from tqdm import tqdm
for number, epoch in enumerate(tqdm(ipytriage.resumable(range(5))), 1):
    history.append(number); step(torch.randn(2, 3)); die_once(epoch, 1); die_once(epoch, 2)
""",
    "inside-zip-and-enumerate": """
for epoch, rate in zip(ipytriage.resumable(range(5)), [0.5, 0.4, 0.3, 0.2, 0.1]):
    for index, batch in enumerate(ipytriage.resumable(loader)):
        step(batch * rate * index); die_once(epoch, index)
""",
    "a-named-bar": """
from tqdm.auto import tqdm
bar = tqdm(ipytriage.resumable(range(5)), total=5)
for epoch in bar:
    step(torch.randn(2, 3)); bar.set_postfix(n=epoch); die_once(epoch, 1); die_once(epoch, 2)
""",
    "around-tqdm-in-a-with": """
from tqdm import trange
with torch.enable_grad(), trange(5) as bar:
    for epoch in ipytriage.resumable(bar):
        step(torch.randn(2, 3)); bar.set_postfix(n=epoch); die_once(epoch, 1); die_once(epoch, 2)
""",
    "a-range-that-the-loop-moves": """
for epoch in ipytriage.resumable(range(len(history), 5)):
    step(torch.randn(2, 3)); die_once(epoch, 1); die_once(epoch, 2)
""",
    "shuffled-by-hand": """
import numpy
rng = numpy.random.default_rng(1)
for epoch in ipytriage.resumable(range(5)):
    order = torch.randperm(12)[rng.permutation(12)]
    for index, rows in ipytriage.resumable(enumerate(order.split(4))):
        step(loader.dataset[rows] * rng.random()); die_once(epoch, index)
""",
    "shuffled-in-the-statement": """
for number, row in ipytriage.resumable(enumerate(torch.randperm(12).tolist())):
    step(loader.dataset[row]); die_once(*divmod(number, 3))
""",
    "a-loaders-own-generator": """
def train():
    own = torch.utils.data.DataLoader(loader.dataset, 4, True, generator=torch.Generator().manual_seed(3))
    for epoch in ipytriage.resumable(range(5)):
        for index, batch in ipytriage.resumable(enumerate(own)):
            step(batch); die_once(epoch, index)
train()
""",
    "with-workers": """
own = torch.utils.data.DataLoader(loader.dataset, 4, True, num_workers=1)
for epoch in ipytriage.resumable(range(4)):
    for index, batch in ipytriage.resumable(enumerate(own)):
        step(batch); die_once(epoch, index)
""",
    "in-a-module": """
source = '''
import torch
from ipytriage import resumable
def train(die_once):
    weights = torch.randn(3)
    for epoch in resumable(range(5)):
        weights = weights + torch.randn(3); die_once(epoch, 1); die_once(epoch, 2)
    return weights.tolist()
'''
open('trainer.py', 'w').write(source)
import importlib; importlib.invalidate_caches()
import trainer
history.append(trainer.train(die_once))
""",
    "after-a-loop-that-broke": """
warm_up = ipytriage.resumable(range(9))
for turn in warm_up:
    step(torch.randn(2, 3))
    if turn == 1: break
del turn
for epoch in ipytriage.resumable(range(5)):
    step(torch.randn(2, 3)); die_once(epoch, 1); die_once(epoch, 2)
""",
    "plain-checkpoints-between-steps": """
step(torch.randn(2, 3))
ipytriage.checkpoint()
step(torch.randn(2, 3)); die_once(1, 1)
ipytriage.checkpoint()
step(torch.randn(2, 3)); die_once(3, 2)
""",
}
RESULT = "history, [p.tolist() for p in model.parameters()], torch.rand(1).item()"


@pytest.mark.parametrize("loop", LOOPS)
def test_a_retried_run_equals_one_that_never_died(shared_kernel, backend, loop):
    shared_kernel.ok(f"DEATHS = []{SETUP}{LOOPS[loop]}")
    expected = shared_kernel.evaluate(RESULT)
    shared_kernel.ok(f"DEATHS = [(1, 1), (3, 2)]{SETUP}")
    result = shared_kernel.ok(f"%%isolate --retry 3 --backend {backend}{LOOPS[loop]}")
    assert shared_kernel.evaluate(RESULT) == expected
    assert [attempt["signal"] for attempt in shared_kernel.report()["attempts"]] == ["SIGSEGV"] * 2
    assert "Attempt 2: SIGSEGV" in result.added_text
    assert "resumed-inexactly" not in [notice["code"] for notice in shared_kernel.report()["notices"]]


def test_a_death_keeps_the_last_checkpoint(shared_kernel, backend):
    shared_kernel.ok("import ipytriage, numpy\nitems, values = [], numpy.zeros(2)")
    cell = dedented(f"""
        for i in range(3):
            ipytriage.checkpoint(); items.append(i); values += 1
        {CRASH}
        """)
    assert "at the last checkpoint" in shared_kernel.run(f"%%isolate --backend {backend}\n{cell}").traceback
    assert shared_kernel.evaluate("items, values.tolist(), i") == ([0, 1], [2, 2], 2)


def test_a_death_during_a_checkpoint_leaves_the_one_before(shared_kernel):
    bomb = dedented("""
        class Bomb(itertools.repeat):
            __reduce__ = lambda self: ctypes.string_at(8)
        """)
    cell = f"import ctypes, itertools, ipytriage\nx = 1; ipytriage.checkpoint()\n{bomb}\nx = 2; b = Bomb(0); ipytriage.checkpoint()"
    shared_kernel.run(f"%%isolate --backend fresh\n{cell}")
    assert (shared_kernel.report()["state"], shared_kernel.evaluate("x")) == ("checkpoint", 1)


def test_retries_stop_when_nothing_moves(shared_kernel):
    assert (
        shared_kernel.run(
            f"""
            %%isolate --retry 50
            print('ran')
            {CRASH}
            """
        ).stdout
        == "ran\n" * 2
    )
    assert [notice["code"] for notice in shared_kernel.report()["notices"]] == ["retry-stopped"]


def test_both_are_harmless_outside_a_cell():
    import ipytriage

    assert (ipytriage.checkpoint(), list(ipytriage.resumable("ab"))) == (None, ["a", "b"])


INEXACT = {
    "ran code again": dedented("""
        def train():
            history.append('setup')
            for i in ipytriage.resumable(range(3)):
                die_once(i)
        train()
        """),
    "outermost call": "for letter, i in zip('abc', ipytriage.resumable(range(3))):\n    die_once(i)",
    "plain checkpoint()": dedented("""
        for i in ipytriage.resumable(range(3)):
            history.append(i); ipytriage.checkpoint(); die_once(i)
        """),
    "in a for statement": "done = [die_once(i) for i in ipytriage.resumable(range(3))]",
    "did not see": "done = list(map(die_once, ipytriage.resumable(range(3))))",
    "made it anew": dedented("""
        rows = (row for row in 'abc')
        for i in ipytriage.resumable(range(3)):
            next(rows); die_once(i)
        """),
    "did not come back": dedented("""
        if not history:
            for i in ipytriage.resumable(range(3)):
                history.append(i); die_once(i)
        """),
}


@pytest.mark.parametrize("words", INEXACT)
def test_an_inexact_retry_is_not_passed_over_in_silence(shared_kernel, words):
    shared_kernel.ok(f"DEATHS = [(1,)]{SETUP}")
    shared_kernel.ok(f"%%isolate --retry 1 --backend fresh\n{INEXACT[words]}")
    (notice,) = [found for found in shared_kernel.report()["notices"] if found["code"] == "resumed-inexactly"]
    assert words in notice["text"]


@pytest.mark.parametrize("words", INEXACT)
def test_a_standby_makes_those_retries_exact(shared_kernel, words):
    shared_kernel.ok(f"DEATHS = []{SETUP}{INEXACT[words]}")
    expected = shared_kernel.evaluate("history, globals().get('done')")
    shared_kernel.ok(f"DEATHS = [(1,)]{SETUP}done = None")
    shared_kernel.ok(f"%%isolate --retry 1\n{INEXACT[words]}")
    report = shared_kernel.report()
    assert (len(report["attempts"]), report["notices"]) == (1, [])
    assert shared_kernel.evaluate("history, done") == expected


@pytest.mark.parametrize("batches", ["enumerate(own)", "ipytriage.resumable(enumerate(own))"])
def test_persistent_workers_give_the_same_batches(shared_kernel, backend, batches):
    cell = f"""
own = torch.utils.data.DataLoader(loader.dataset, 4, True, num_workers=1, persistent_workers=True)
for epoch in ipytriage.resumable(range(4)):
    for index, batch in {batches}:
        step(batch); die_once(epoch, index)
"""
    shared_kernel.ok(f"DEATHS = []{SETUP}{cell}del own")
    expected = shared_kernel.evaluate(RESULT)
    shared_kernel.ok(f"DEATHS = [(0, 2), (2, 1)]{SETUP}")
    assert (
        "persistent workers" in shared_kernel.ok(f"%%isolate --retry 2 --backend {backend}{cell}").added_text
    )
    assert shared_kernel.evaluate(RESULT) == expected
