"""Under faults and hard conditions, the kernel's state is the old one or the new one, and nothing is left."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from .support import stress
from .support.needs import STACKS
from .support.processes import CRASH, descendants, has_ended, when_printed
from .support.text import dedented


def test_nothing_grows(kernel):
    kernel.ok(stress.SETUP)
    stress.take_turns(kernel, 10)
    before = stress.resources(kernel)
    stress.take_turns(kernel, 20)
    assert stress.resources(kernel) == before


def test_random_faults(kernel):
    kernel.ok(stress.SETUP)
    stress.take_turns(kernel, 2)
    stress.random_faults(kernel, seed=1, rounds=40)
    stress.take_turns(kernel, 2)
    assert stress.family(kernel)[:-1] == stress.lasting_processes(kernel)  # The last is the standby.


def test_a_restart_in_the_middle_of_a_cell(kernel, backend):
    family = set()

    def restart(_):
        family.update(descendants(kernel.pid))
        kernel.restart()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        kernel.run(
            f"%%isolate --backend {backend}\nimport time; print('ready'); time.sleep(600)",
            on_message=when_printed("ready", restart),
        )
    assert family and all(map(has_ended, family))


def test_no_temporary_directory(kernel):
    kernel.ok(f"{stress.SETUP}\nimport tempfile\nos.environ['TMPDIR'] = tempfile.tempdir = '/proc/none'")
    stress.take_turns(kernel, 10)


def test_few_descriptors(kernel, backend):
    kernel.ok(f"{stress.SETUP}\nimport resource\nlimits = resource.getrlimit(resource.RLIMIT_NOFILE)")
    # At the limit, IPython's history thread would print an error, and open a socket of its own to do so.
    kernel.ok("""
        history = get_ipython().history_manager
        history.enabled = False
        history.save_thread.stop()
        """)
    stress.take_turns(kernel, 2)
    outcomes, before = set(), stress.resources(kernel)["descriptors"][0]
    for spare in range(2, 44, 2):
        count = stress.whole_count(kernel)
        kernel.ok(f"resource.setrlimit(resource.RLIMIT_NOFILE, ({before.total() + spare}, limits[1]))")
        result = kernel.run(f"%%isolate --backend {backend}\n{stress.UPDATE}")
        kernel.ok("resource.setrlimit(resource.RLIMIT_NOFILE, limits)")
        outcomes.add(result.error)
        assert result.error in (None, "IsolationError"), result.traceback
        assert stress.whole_count(kernel) == count + (result.error is None)
    # A cell that runs in place borrows the few that it needs from the hard limit.
    assert outcomes == ({None, "IsolationError"} if backend == "fresh" else {None})
    assert stress.resources(kernel)["descriptors"][0] == before


def test_no_descriptors_to_borrow(kernel):
    kernel.ok("import os, resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))")
    kernel.ok("while os.dup(0) < 190: pass")
    assert "too many files are open" in kernel.run("%%isolate\nx = 1").traceback
    assert kernel.evaluate("'x' in dir()") is False


def test_busy_threads_keep_their_own_updates(kernel):
    busy = dedented("""
        def busy():
            while running:
                ticks[0] += 1; seen[ticks[0] % 500] = 1; seen.pop((ticks[0] - 200) % 500, 0); total.append(1)
        """)
    kernel.ok(
        f"{stress.SETUP}\nimport threading\nticks, seen, total, running = [0], {{}}, bytearray(), True\n{busy}"
    )
    kernel.ok("""
        thread = threading.Thread(target=busy)
        thread.start()
        """)
    for backend in ("auto", "fork") * 3:
        kernel.ok(f"%%isolate --backend {backend}\n{stress.UPDATE}\nlen(seen) + ticks[0];")
    assert kernel.evaluate("globals().update(running=False), thread.join(), ticks[0] == len(total)")[2]
    assert stress.whole_count(kernel) == 6


def test_two_kernels_at_once(start_kernel):
    def work(kernel):
        kernel.ok(stress.SETUP)
        stress.take_turns(kernel, 10)
        return stress.whole_count(kernel)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(work, [start_kernel(), start_kernel()])) == [4, 4]


@pytest.fixture(scope="module", params=STACKS, ids=lambda path: path.split(os.sep)[-3])
def other_kernel(request, start_lasting_kernel):
    return start_lasting_kernel(python=request.param)


def test_every_ending_on_other_stacks(other_kernel):
    other_kernel.ok(stress.SETUP)
    stress.take_turns(other_kernel, 10)


def test_outputs_and_reports_on_other_stacks(other_kernel, backend):
    kernel = other_kernel
    kernel.ok("import ipywidgets\nbar = ipywidgets.IntProgress()")
    cell = dedented("""
        import asyncio, matplotlib.pyplot as plt
        bar.value = int(input()); plt.plot([1])
        await asyncio.sleep(0, 'done')
        """)
    result = kernel.ok(f"%%isolate --backend {backend}\n{cell}", answers=["4"])
    assert (result.value, kernel.evaluate("bar.value"), "image/png" in result.displays[0]["data"]) == (
        "'done'",
        4,
        True,
    )
    result = kernel.run(f"""
        %%isolate --backend {backend}
        x = 1
        {CRASH}
        """)
    assert "line 3 of this cell" in result.traceback
    assert kernel.report()["threads"][0]["frames"][0]["kind"] == "native"
    assert "application/vnd.jupyter.widget-view+json" in result.added[-1]["data"]
    assert "ipytriage" not in kernel.run(f"%%isolate --backend {backend}\n1 / 0").traceback
