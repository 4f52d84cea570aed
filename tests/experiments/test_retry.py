"""Checkpoints keep the last good state, and a retry ends as a run that never died."""

import textwrap

import pytest

import ipytriage

from ..support.processes import CRASH

SETUP = """
import ctypes, os, random, tempfile
import ipytriage

marks, history, done = tempfile.mkdtemp(dir='.'), [], None

def die_once(*place):
    if place in DEATHS and not os.path.exists(path := f'{os.path.abspath(marks)}/{place}'):
        open(path, 'w').close()
        ctypes.string_at(8)
"""
TRAINING = """
import torch

torch.manual_seed(0)
random.seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
opt = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4, shuffle=True)

def step(batch):
    opt.zero_grad()
    loss = model(batch).pow(2).mean()
    loss.backward()
    opt.step()
    history.append((loss.item(), random.random()))
"""
LOOPS = {
    "top-level": """
        history.append('start')
        total = 0
        for epoch in ipytriage.resumable(range(4)):
            for index, batch in enumerate(loader):
                step(batch)
                total += 1
                die_once(epoch, index)
        history.append(total)
    """,
    "in-a-function": """
        def train():
            total = 0
            for epoch in ipytriage.resumable(range(4)):
                for index, batch in enumerate(loader):
                    step(batch)
                    total += 1
                    die_once(epoch, index)
            return total
        history.append(train())
    """,
    "nested": """
        for epoch in ipytriage.resumable(range(4)):
            for index, batch in ipytriage.resumable(enumerate(loader)):
                step(batch)
                die_once(epoch, index)
    """,
    "one-after-another": """
        for epoch in ipytriage.resumable(range(2)):
            step(torch.randn(2, 3))
            die_once(epoch, 1)
        history.append('between')
        for epoch in ipytriage.resumable(range(2, 4)):
            step(torch.randn(2, 3))
            die_once(epoch, 2)
    """,
    "inside-enumerate-and-tqdm": """
        from tqdm import tqdm
        for number, epoch in enumerate(tqdm(ipytriage.resumable(range(4))), 1):
            history.append(number)
            step(torch.randn(2, 3))
            die_once(epoch, 1)
            die_once(epoch, 2)
    """,
    "inside-zip-and-enumerate": """
        for epoch, rate in zip(ipytriage.resumable(range(4)), [0.5, 0.4, 0.3, 0.2]):
            for index, batch in enumerate(ipytriage.resumable(loader)):
                step(batch * rate * index)
                die_once(epoch, index)
    """,
    "a-named-bar": """
        from tqdm.auto import tqdm
        bar = tqdm(ipytriage.resumable(range(4)), total=4)
        for epoch in bar:
            step(torch.randn(2, 3))
            bar.set_postfix(n=epoch)
            die_once(epoch, 1)
            die_once(epoch, 2)
    """,
    "around-tqdm-in-a-with": """
        from tqdm import trange
        with torch.enable_grad(), trange(4) as bar:
            for epoch in ipytriage.resumable(bar):
                step(torch.randn(2, 3))
                bar.set_postfix(n=epoch)
                die_once(epoch, 1)
                die_once(epoch, 2)
    """,
    "a-range-that-the-loop-moves": """
        for epoch in ipytriage.resumable(range(len(history), 4)):
            step(torch.randn(2, 3))
            die_once(epoch, 1)
            die_once(epoch, 2)
    """,
    "shuffled-by-hand": """
        import numpy
        rng = numpy.random.default_rng(1)
        for epoch in ipytriage.resumable(range(4)):
            order = torch.randperm(12)[rng.permutation(12)]
            for index, rows in ipytriage.resumable(enumerate(order.split(4))):
                step(loader.dataset[rows] * rng.random())
                die_once(epoch, index)
    """,
    "shuffled-in-the-statement": """
        for number, row in ipytriage.resumable(enumerate(torch.randperm(12).tolist())):
            step(loader.dataset[row])
            die_once(*divmod(number, 3))
    """,
    "a-loaders-own-generator": """
        def train():
            own = torch.utils.data.DataLoader(loader.dataset, 4, True, generator=torch.Generator().manual_seed(3))
            for epoch in ipytriage.resumable(range(4)):
                for index, batch in ipytriage.resumable(enumerate(own)):
                    step(batch)
                    die_once(epoch, index)
        train()
    """,
    "with-workers": """
        own = torch.utils.data.DataLoader(loader.dataset, 4, True, num_workers=1)
        for epoch in ipytriage.resumable(range(4)):
            for index, batch in ipytriage.resumable(enumerate(own)):
                step(batch)
                die_once(epoch, index)
    """,
    "in-a-module": """
        source = '''
        import torch
        from ipytriage import resumable
        def train(die_once):
            weights = torch.randn(3)
            for epoch in resumable(range(4)):
                weights = weights + torch.randn(3)
                die_once(epoch, 1)
                die_once(epoch, 2)
            return weights.tolist()
        '''
        open('trainer.py', 'w').write(source)
        import importlib
        importlib.invalidate_caches()
        import trainer
        history.append(trainer.train(die_once))
    """,
    "after-a-loop-that-broke": """
        warm_up = ipytriage.resumable(range(9))
        for turn in warm_up:
            step(torch.randn(2, 3))
            if turn == 1:
                break
        del turn
        for epoch in ipytriage.resumable(range(4)):
            step(torch.randn(2, 3))
            die_once(epoch, 1)
            die_once(epoch, 2)
    """,
    "plain-checkpoints-between-steps": """
        step(torch.randn(2, 3))
        ipytriage.checkpoint()
        step(torch.randn(2, 3))
        die_once(1, 1)
        ipytriage.checkpoint()
        step(torch.randn(2, 3))
        die_once(3, 2)
    """,
}
RESULT = "history, [p.tolist() for p in model.parameters()], torch.rand(1).item()"
# A retry on fresh replays the cell, so each shape of loop is a case of its own. A standby just goes on from its
# checkpoint, so on fork only what lies outside the process's memory makes a difference.
ON_FORK = ["nested", "a-named-bar", "with-workers", "plain-checkpoints-between-steps"]


def notice_codes(report):
    return [notice["code"] for notice in report["notices"]]


def train_twice(kernel, cell, options, deaths):
    """Train with no deaths, and again with these. The weights, losses and random numbers must be the same."""
    cell = textwrap.dedent(cell)
    kernel.ok(f"DEATHS = []{SETUP}{TRAINING}{cell}")
    expected = kernel.evaluate(RESULT)
    kernel.ok(f"own = None  # This ends any persistent workers.\nDEATHS = {deaths}{SETUP}{TRAINING}")
    result = kernel.ok(f"%%isolate {options}{cell}")
    assert kernel.evaluate(RESULT) == expected
    report = kernel.report()
    assert [attempt["signal"] for attempt in report["attempts"]] == ["SIGSEGV"] * len(deaths)
    return result, report


@pytest.mark.parametrize(
    ("backend", "loop"), [*(("fresh", loop) for loop in LOOPS), *(("fork", loop) for loop in ON_FORK)]
)
def test_a_retried_run_equals_one_that_never_died(torch_kernel, backend, loop):
    result, report = train_twice(
        torch_kernel, LOOPS[loop], f"--retry 3 --backend {backend}", [(1, 1), (3, 2)]
    )
    assert "Attempt 2: SIGSEGV" in result.added_text
    assert "resumed-inexactly" not in notice_codes(report)


@pytest.mark.parametrize("batches", ["enumerate(own)", "ipytriage.resumable(enumerate(own))"])
def test_persistent_workers_give_the_same_batches(torch_kernel, backend, batches):
    cell = f"""
        own = torch.utils.data.DataLoader(loader.dataset, 4, True, num_workers=1, persistent_workers=True)
        for epoch in ipytriage.resumable(range(3)):
            for index, batch in {batches}:
                step(batch)
                die_once(epoch, index)
    """
    result, _ = train_twice(torch_kernel, cell, f"--retry 2 --backend {backend}", [(0, 2), (2, 1)])
    assert "persistent workers" in result.added_text


def test_a_death_keeps_the_last_checkpoint(shared_kernel, backend):
    shared_kernel.ok("""
        import ipytriage, numpy
        items, values = [], numpy.zeros(2)
    """)
    result = shared_kernel.run(f"""
        %%isolate --backend {backend}
        for i in range(3):
            ipytriage.checkpoint()
            items.append(i)
            values += 1
        {CRASH}
    """)
    assert "at the last checkpoint" in result.traceback
    assert shared_kernel.evaluate("items, values.tolist(), i") == ([0, 1], [2, 2], 2)


def test_a_death_during_a_checkpoint_leaves_the_one_before(shared_kernel):
    shared_kernel.run("""
        %%isolate --backend fresh
        import ctypes, itertools, ipytriage

        x = 1
        ipytriage.checkpoint()

        class Bomb(itertools.repeat):
            __reduce__ = lambda self: ctypes.string_at(8)

        x, bomb = 2, Bomb(0)
        ipytriage.checkpoint()
    """)
    assert (shared_kernel.report()["state"], shared_kernel.evaluate("x")) == ("checkpoint", 1)


def test_retries_stop_when_nothing_moves(shared_kernel):
    result = shared_kernel.run(f"""
        %%isolate --retry 50
        print('ran')
        {CRASH}
    """)
    assert result.stdout == "ran\n" * 2
    assert notice_codes(shared_kernel.report()) == ["retry-stopped"]


def test_both_are_harmless_outside_a_cell():
    assert (ipytriage.checkpoint(), list(ipytriage.resumable("ab"))) == (None, ["a", "b"])


# A replay cannot repeat these cells exactly. Each is listed under words of the notice that says so.
INEXACT = {
    "ran code again": """
        def train():
            history.append('setup')
            for i in ipytriage.resumable(range(3)):
                die_once(i)
        train()
    """,
    "outermost call": """
        for letter, i in zip('abc', ipytriage.resumable(range(3))):
            die_once(i)
            history.append(letter)
    """,
    "plain checkpoint()": """
        for i in ipytriage.resumable(range(3)):
            history.append(i)
            ipytriage.checkpoint()
            die_once(i)
    """,
    "in a for statement": "done = [die_once(i) or i for i in ipytriage.resumable(range(3))]",
    "did not see": "done = list(map(die_once, ipytriage.resumable(range(3))))",
    "made it anew": """
        rows = (row for row in 'abc')
        for i in ipytriage.resumable(range(3)):
            history.append(next(rows))
            die_once(i)
    """,
    "did not come back": """
        if not history:
            for i in ipytriage.resumable(range(3)):
                history.append(i)
                die_once(i)
    """,
}


@pytest.mark.parametrize("words", INEXACT)
def test_an_inexact_retry_is_not_passed_over_in_silence(shared_kernel, words):
    shared_kernel.ok(f"DEATHS = [(1,)]{SETUP}")
    shared_kernel.ok(f"%%isolate --retry 1 --backend fresh\n{textwrap.dedent(INEXACT[words])}")
    (notice,) = [found for found in shared_kernel.report()["notices"] if found["code"] == "resumed-inexactly"]
    assert words in notice["text"]


@pytest.mark.parametrize("words", INEXACT)
def test_a_standby_makes_those_retries_exact(shared_kernel, words):
    cell = textwrap.dedent(INEXACT[words])
    shared_kernel.ok(f"DEATHS = []{SETUP}{cell}")
    expected = shared_kernel.evaluate("history, done")
    assert expected != ([], None)
    shared_kernel.ok(f"DEATHS = [(1,)]{SETUP}")
    shared_kernel.ok(f"%%isolate --retry 1\n{cell}")
    report = shared_kernel.report()
    assert (len(report["attempts"]), report["notices"]) == (1, [])
    assert shared_kernel.evaluate("history, done") == expected
