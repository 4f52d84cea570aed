"""`%debug` and `%triage keep`, and the copy that serves them."""

import psutil
import pytest

from ipytriage.postmortem import addresses

from ..support.cases import fail, load_case
from ..support.confinement import SmallMachine
from ..support.frontend import EVERY_STACK
from ..support.kernel import ANSI
from ..support.processes import CRASH, has_ended, post_mortem_copies
from ..support.text import dedented

TRAINING = """
import ctypes, time, torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def forward(self, x):
        return self.layer(x)
model = Net()
optimiser, losses, shared = torch.optim.Adam(model.parameters()), [], torch.zeros(1).share_memory_()
def train(steps):
    for step in range(steps):
        optimiser.zero_grad()
        loss = model(torch.ones(4)).square().sum()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        shared.add_(1)
    print(model.layer.bias.item(), flush=True)
"""
DEATHS = {
    "an ordinary cell": ("", CRASH),
    "a timeout": ("%%isolate --timeout 1.5\n", "time.sleep(600)"),
    "a memory limit": ("%%isolate --memory-limit 200M\n", "ballast = torch.ones(2**27); time.sleep(600)"),
    "a discarded cell": ("%%isolate --discard\n", CRASH),
    "a fresh interpreter": ("%%isolate --backend fresh\n", CRASH),
}


def words(result):
    return " ".join((result.added_text + result.stderr).split())


def debug(kernel, *commands):
    result = kernel.ok("%debug", answers=commands)
    return ANSI.sub("", result.stdout).splitlines(), result.stderr


@pytest.mark.parametrize("death", DEATHS)
def test_keep_takes_variables_bound_to_each_other(shared_kernel, death):
    header, ending = DEATHS[death]
    shared_kernel.ok(TRAINING)
    died = shared_kernel.run(
        f"{header}for epoch in range(1):\n    train(9)\n    model, optimiser, losses\n    {ending}"
    )
    assert {"model", "optimiser", "epoch"} <= set(shared_kernel.report()["keepable"]), died.added_text
    assert shared_kernel.evaluate("losses") == []
    shared_kernel.ok("%%isolate\nmeanwhile = 1")
    shared_kernel.ok("%triage keep model optimiser, losses shared")
    assert shared_kernel.evaluate("model.layer.bias.item(), len(losses), shared.item()") == (
        float(died.stdout),
        9,
        9,
    )
    bound = "optimiser.param_groups[0]['params'][0] is model.layer.weight, type(model) is Net"
    assert shared_kernel.evaluate(bound) == (True, True)
    shared_kernel.ok("train(1)")
    assert shared_kernel.evaluate("optimiser.state[model.layer.bias]['step'].item()") == 10


def test_keep_says_what_it_could_not_do_and_loses_nothing(shared_kernel):
    shared_kernel.ok(f"{TRAINING}\nrows = iter([1, 2])")
    shared_kernel.run(f"rows = (n for n in range(3))\n{CRASH}")
    assert "`optimiser` still refers to the old `model`" in words(shared_kernel.ok("%triage keep model"))
    for names, error in [
        ("rows", "`rows` held a generator"),
        ("losses typo", "no variable `typo` at the death"),
        ("model.layer", "not the name of a variable"),
        ("", "Name the variables"),
    ]:
        assert error in words(shared_kernel.run(f"%triage keep {names}"))
    assert shared_kernel.evaluate("next(rows)") == 1


@pytest.mark.quick
def test_keep_brings_a_functions_variable_and_the_new_class_that_it_needs(shared_kernel):
    shared_kernel.run(f"""
import json
class Scores(list):
    def text(self): return json.dumps(self)
def main():
    scores = Scores()
    scores.append(1)
    {CRASH}
main()
""")
    assert list(shared_kernel.report()["keepable"]) == ["scores"]
    shared_kernel.ok("%triage keep scores")
    assert shared_kernel.evaluate("scores.text()") == "[1]"


def test_keep_warns_of_a_damaged_heap_and_a_half_done_step(shared_kernel):
    result, _ = fail(shared_kernel, load_case("zoo", "s09_next_word"))
    for shown in (words(result), words(shared_kernel.ok("%triage keep lstm step"))):
        assert "The heap was damaged at the death" in shown and "in the middle of backward()" in shown
    assert shared_kernel.evaluate("step") == 39


@pytest.mark.parametrize(
    "death",
    [
        dedented("""
            for _ in range(10**7): ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(id(None)))
            ctypes.string_at(8)
            """),
        # The overrun must hit a block of the cell's own. If it hit a free one, nothing could be allocated again.
        dedented("""
            libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p
            blocks = {libc.malloc(2008) for _ in range(3000)}
            block = next(one for one in blocks if {one - 2016, one + 2016, one + 4032} <= blocks)
            ctypes.memset(block, 65, 2016)
            libc.free(ctypes.c_void_p(block))
            ctypes.string_at(8)
            """),
    ],
    ids=["None is freed", "malloc is locked"],
)
def test_keep_works_when_the_interpreter_itself_is_hurt(shared_kernel, death):
    shared_kernel.run(f"import ctypes\nwork = list(range(5000))\n{death}")
    shared_kernel.ok("%triage keep work")
    assert shared_kernel.evaluate("sum(work)") == sum(range(5000))


@pytest.mark.parametrize("python", EVERY_STACK)
def test_debug_opens_the_dead_frames_and_survives_a_second_crash(start_kernel, python):
    kernel = start_kernel(python=python)
    kernel.run(f"""
        def read(rows):
            total = sum(rows)
            {CRASH}
        batch = [1, 2, 39]
        read(batch)
        """)
    lines, errors = debug(kernel, "p total", "up", "p batch.pop()", "down", "ctypes.string_at(8)")
    assert {"42", "39"} <= set(lines) and "Only the debugger has ended" in errors
    assert "[1, 2, 39]" in debug(kernel, "p rows", "q")[0]
    kernel.ok("%triage keep batch")
    assert kernel.evaluate("batch") == [1, 2, 39]
    kernel.run("later = 77; 1 / 0")
    assert "77" in debug(kernel, "p later", "q")[0]


def test_debug_opens_a_workers_frames_and_can_compute(shared_kernel):
    shared_kernel.run(f"""%%isolate
import numpy, torch
big = numpy.ones((500, 500)); big @ big
class Items(torch.utils.data.Dataset):
    def __len__(self): return 5
    def __getitem__(self, index):
        if index == 3:
            {CRASH}
        return index
list(torch.utils.data.DataLoader(Items(), num_workers=1))
""")
    lines, _ = debug(shared_kernel, "p index", "p int((big @ big)[0, 0])", "q")
    assert {"3", "500"} <= set(lines)
    assert "there already" in words(shared_kernel.ok("%triage keep big"))


def test_after_an_exception_with_a_report_keep_takes_a_functions_variables_and_nothing_older(shared_kernel):
    shared_kernel.run(f"work = [1]\n{CRASH}")
    cell = dedented("""
        import numpy
        work = [2]
        def main():
            weights = [3]
            numpy.ones(2**50)
        main()
        """)
    assert shared_kernel.run(f"%%isolate\n{cell}").error == "MemoryError"
    shared_kernel.ok("%triage keep work weights")
    assert (shared_kernel.evaluate("work, weights"), post_mortem_copies(shared_kernel)) == (([2], [3]), [])


@pytest.mark.quick
def test_debug_opens_the_thread_that_crashed(shared_kernel):
    shared_kernel.run(f"""
        import threading
        def work(part):
            {CRASH}
        thread = threading.Thread(target=work, args=[12])
        thread.start(); thread.join()
        """)
    assert "12" in debug(shared_kernel, "p part", "q")[0]


def test_the_copy_lasts_until_the_next_death_and_no_longer_than_the_kernel(start_kernel):
    kernel = start_kernel()
    kernel.run(f"""
        import fcntl
        lock = open('lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX)
        first = [1]
        {CRASH}
        """)
    (first,) = post_mortem_copies(kernel)
    kernel.ok("""
        import fcntl
        fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)
        """)
    kernel.run("%%isolate\n1 / 0")
    kernel.ok("%triage restart")
    kernel.ok("%triage keep first")
    kernel.run("%%isolate\nimport os; second = [2]; os.kill(os.getpid(), 9)")
    assert has_ended(first) and kernel.report()["keepable"] == {}
    for command in ("%triage keep first", "%debug"):
        assert "because SIGKILL ends a process at once" in words(kernel.run(command))
    kernel.run(CRASH)
    (last,) = post_mortem_copies(kernel)
    psutil.Process(kernel.pid).kill()
    assert has_ended(last) and not addresses.copies(kernel.pid)


@pytest.mark.parametrize("python", EVERY_STACK)
def test_a_thread_that_waits_for_the_gil_at_the_fault_costs_nothing(start_kernel, python):
    kernel = start_kernel(python=python)
    kernel.run("""
import ctypes, functools, threading
def busy():
    while True: pass
threading.Thread(target=busy, daemon=True).start()
work, holding = [5], ctypes.PyDLL(None)
list(map(functools.partial.__call__, [functools.partial(holding.usleep, 50_000), functools.partial(holding.strlen, 8)]))
""")
    kernel.ok("%triage keep work")
    assert kernel.evaluate("work") == [5]


def test_the_copy_gives_way_when_memory_is_short(start_kernel, tmp_path):
    machine = SmallMachine(tmp_path)
    kernel = start_kernel(python=machine.python)
    kernel.run(f"work = [1]\n{CRASH}")
    (copy,) = post_mortem_copies(kernel)
    machine.set_available(100 * 2**20)
    assert has_ended(copy)
    assert "dropped when memory ran short" in words(kernel.run("%triage keep work"))

    machine.set_available(250 * 2**20)
    kernel.run("""
        %%isolate --memory-limit 150M
        import time
        work = b'x' * 2**28; time.sleep(600)
        """)
    assert (kernel.report()["stopped_by"], post_mortem_copies(kernel)) == ("memory-limit", [])
    assert "memory that the next cell needs" in words(kernel.run("%triage keep work"))


def test_pdb_on_opens_the_debugger_at_an_isolated_death_and_points_to_it_at_another(kernel):
    kernel.ok("%pdb on")
    result = kernel.run(
        f"""
        %%isolate
        count = 41
        {CRASH}
        """,
        answers=["p count + 1", "q"],
    )
    assert (result.error, "42" in result.stdout.splitlines()) == ("CellCrashed", True)
    assert "Run `%debug`" in kernel.run(f"count = 6\n{CRASH}").stderr
    assert "7" in debug(kernel, "p count + 1", "q")[0]
