"""A checkpoint is a standby, so a retry goes on exactly where the cell was."""

import pytest

from ..support.frontend import SEGFAULT, Frontend, lost_names
from ..support.text import dedented

SETUP = """
import ctypes, glob, os, queue, tempfile, torch, ipytriage
from unittest import mock
folder, seen = tempfile.mkdtemp(dir="."), []
def die_once(place):
    if DIES and place == 2 and not os.path.exists(mark := f"{folder}/died"):
        open(mark, "w").close()
        ctypes.string_at(8)
"""
# Each case is a cell, and an expression for what it leaves.
CASES = {
    "modes": (
        """
        with torch.no_grad(), torch.autocast("cpu"), mock.patch.dict(os.environ, PATCHED="1"):
            for n in ipytriage.resumable(range(4)):
                die_once(n)
                seen.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), os.getenv("PATCHED")))
        """,
        "seen, torch.is_grad_enabled(), torch.is_autocast_enabled('cpu'), os.getenv('PATCHED')",
    ),
    **{
        f"a file, flush={flush}": (
            f"""
            with open(f"{{folder}}/out", "w") as file:
                print("header", file=file)
                for n in ipytriage.resumable(range(4)):
                    print(n, file=file, flush={flush})
                    die_once(n)
            """,
            "open(f'{folder}/out').read()",
        )
        for flush in (True, False, "n==2")
    },
    "a filter": (
        """
        for n in ipytriage.resumable(n for n in range(5) if n not in seen):
            seen.append(n)
            die_once(n)
        """,
        "seen",
    ),
    "a glob": (
        """
        for n in range(5):
            open(f"{folder}/{n}.in", "w").close()
        for path in ipytriage.resumable(glob.iglob(f"{folder}/*.in")):
            die_once(len(seen))
            seen.append(os.path.basename(path))
            os.remove(path)
        """,
        "sorted(seen)",
    ),
    "a queue": (
        """
        todo = queue.Queue()
        for n in (0, 1, 2, 3, None):
            todo.put(n)
        for n in ipytriage.resumable(iter(todo.get, None)):
            die_once(n)
            seen.append(n)
        """,
        "seen",
    ),
    "workers that draw random numbers": (
        """
        class Noisy(torch.utils.data.Dataset):
            def __len__(self):
                return 12
            def __getitem__(self, index):
                return index + torch.rand(())
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=2)
        for number, batch in enumerate(ipytriage.resumable(loader)):
            die_once(number)
            seen.append(batch.tolist())
        """,
        "seen, torch.rand(()).item()",
    ),
    "workers of a stream": (
        """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(torch.utils.data.get_worker_info().id, 11, 2))
        for number, batch in enumerate(torch.utils.data.DataLoader(Stream(), batch_size=2, num_workers=2)):
            ipytriage.checkpoint()
            die_once(number)
            seen.append(batch.tolist())
        """,
        "seen",
    ),
    "await": (
        """
        import asyncio
        for n in ipytriage.resumable(range(4)):
            seen.append(await asyncio.sleep(0.001, n))
            die_once(n)
        """,
        "seen",
    ),
}


@pytest.fixture(scope="module")
def _shared(start_lasting_kernel):
    return Frontend(start_lasting_kernel(load=False), "loaded")


@pytest.fixture
def front(_shared):
    _shared.renew().ok(f"DIES = True{SETUP}")
    return _shared


def isolate(front, options, cell):
    return front.run(f"        %%isolate {options}{cell}")


@pytest.mark.parametrize("name", CASES)
def test_a_retry_leaves_what_a_plain_run_does(front, name):
    cell, result = CASES[name]
    assert isolate(front, "--retry 1", cell).error is None
    report, retried = front.kernel.report(), front.evaluate(result)
    assert ([attempt["signal"] for attempt in report["attempts"]], report["notices"]) == (["SIGSEGV"], [])
    front.ok(f"DIES = False{SETUP}")
    front.ok(cell)
    assert retried == front.evaluate(result)


def test_without_a_retry_the_cells_blocks_are_left(front):
    cell, result = CASES["modes"]
    assert isolate(front, "", cell).error == "CellCrashed"
    assert front.kernel.report()["state"] == "checkpoint"
    assert front.evaluate(result) == ([(False, True, "1")] * 2, True, False, None)


def test_a_death_in_the_cells_clean_up_goes_back_to_before_it(front):
    notices = front.crash(f"""
        try:
            seen.append(1)
            ipytriage.checkpoint()
        finally:
            {SEGFAULT}
    """)
    assert [notice["code"] for notice in notices] == ["clean-up-died"]
    assert (front.kernel.report()["state"], front.evaluate("seen")) == ("rolled-back", [])


def test_a_bare_except_that_lets_the_cell_run_on_is_told_of(front):
    notices = front.crash(f"""
        try:
            ipytriage.checkpoint()
            {SEGFAULT}
        except:
            seen.append("ran on")
    """)
    assert ([notice["code"] for notice in notices], front.evaluate("seen")) == (["death-caught"], ["ran on"])


@pytest.mark.quick
def test_a_dead_worker_is_retried_too(front):
    cell = """
        class Fragile(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return die_once(index) or index
        for batch in ipytriage.resumable(torch.utils.data.DataLoader(Fragile(), num_workers=1)):
            seen.append(batch.item())
    """
    assert isolate(front, "--retry 1", cell).error is None
    assert (len(front.kernel.report()["attempts"]), front.evaluate("seen")) == (1, [0, 1, 2, 3])


def test_a_retry_fences_a_database(front):
    cell = """
        import sqlite3
        con = sqlite3.connect(f"{folder}/db", isolation_level=None)
        con.execute("create table t (n)")
        for n in ipytriage.resumable(range(4)):
            con.execute("insert into t values (?)", [n])
            die_once(n)
    """
    assert isolate(front, "--retry 1", cell).error == "ProgrammingError"
    assert lost_names(front.kernel.report()["notices"]) == {"con"}
    assert front.evaluate("sqlite3.connect(f'{folder}/db').execute('select sum(n) from t').fetchone()") == (
        3,
    )


@pytest.mark.parametrize(("every", "kept"), [(None, [0, 1]), (0, [0, 1]), (3600, [])])
def test_every_spaces_the_checkpoints(front, every, kept):
    front.crash(
        dedented(f"""
            for n in ipytriage.resumable(range(4), every={every}):
                die_once(n); seen.append(n)
            """)
    )
    assert front.evaluate("seen") == kept


@pytest.mark.parametrize("every", [-1, "60", float("nan")])
def test_a_bad_every_is_refused(every):
    import ipytriage

    with pytest.raises(ValueError, match="every=60"):
        ipytriage.resumable([], every=every)
