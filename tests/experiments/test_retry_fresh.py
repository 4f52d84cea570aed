"""The replay on fresh refuses, or says what it could not make exact. It never damages anything in silence."""

import textwrap

import pytest

from ..support.processes import CRASH

SETUP = """
import ctypes, itertools, os, pathlib, queue, tempfile, time
from unittest import mock
from ipytriage import checkpoint, resumable

folder, done, config = os.path.abspath(tempfile.mkdtemp(dir='.')), [], {}
path = f'{folder}/out'

def die_once(now, name='died'):
    if now and not os.path.exists(mark := f'{folder}/{name}'):
        open(mark, 'w').close()
        ctypes.string_at(8)

def work(n):
    die_once(len(done) == 2)
    done.append(n)

def work_and_write(n, file):
    work(n)
    print(n, file=file, flush=True)
"""
# These loops take one line, so that they fit into a cell at any indentation.
LOOP = "for n in resumable(range(4)): work(n)"
WRITE = "for n in resumable(range(4)): work_and_write(n, file)"
PATCH = "mock.patch.dict(config, a=1)"


@pytest.fixture
def run(kernel_for):
    """Run a cell on the fresh back end, after SETUP. Return the kernel."""

    def run_cell(cell, options="--retry 2", error=None):
        kernel = kernel_for(cell)
        kernel.ok(SETUP)
        if "torch" in cell:
            kernel.ok("""
                import torch
                torch.set_grad_enabled(True)
            """)
        result = kernel.run(f"%%isolate --backend fresh {options}\n{textwrap.dedent(cell).strip()}")
        assert result.error == error, result.traceback + result.added_text
        assert error != "RetryRefusedError" or "--backend fork" in result.traceback
        return kernel

    return run_cell


def notices(kernel, code="resumed-inexactly"):
    return [notice["text"] for notice in kernel.report()["notices"] if notice["code"] == code]


def written(kernel):
    return kernel.evaluate("pathlib.Path(path).read_text()").splitlines()


# Each case has the words by which the notice names the block, and the cell.
BLOCKS = {
    "no-grad": ("torch.no_grad()", f"""
        with torch.no_grad():
            {LOOP}
    """),
    "in-a-function": (PATCH, f"""
        def run():
            with {PATCH}:
                {LOOP}
        run()
    """),
    "decorator": ("decorate_context", f"""
        @torch.no_grad()
        def run():
            {LOOP}
        run()
    """),
    "timed": ("`with` block", f"""
        %%time
        with {PATCH}:
            {LOOP}
    """),
    "in-the-generator": (PATCH, f"""
        def items():
            with {PATCH}:
                yield from range(4)
        for n in resumable(items()):
            work(n)
    """),
    "enable-grad-that-changes-the-mode": ("torch.enable_grad()", f"""
        torch.set_grad_enabled(False)
        with torch.enable_grad():
            {LOOP}
    """),
    "plain-checkpoint": (PATCH, f"""
        with {PATCH}:
            checkpoint()
            die_once(True)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_around_the_checkpoint_is_named(run, name):
    words, cell = BLOCKS[name]
    (text,) = [text for text in notices(run(cell)) if words in text]
    assert "--backend fork" in text


def test_a_block_is_named_after_a_death_with_no_retry(run):
    cell = f"""
        with {PATCH}:
            {LOOP}
    """
    (text,) = notices(run(cell, options="", error="CellCrashed"))
    assert PATCH in text


def test_a_notice_outlasts_later_attempts(run):
    kernel = run(f"""
        with {PATCH}:
            {LOOP}
        for n in resumable(range(3)):
            die_once(n == 1, 'again')
    """)
    assert len(kernel.report()["attempts"]) == 2
    (text,) = notices(kernel)
    assert PATCH in text


def test_a_block_has_no_notice_if_nothing_died(run):
    kernel = run(f"""
        with {PATCH}:
            for n in resumable(range(3)):
                pass
    """)
    assert kernel.report()["notices"] == []


EXACT = {
    "block-inside-the-loop": f"""
        for n in resumable(range(4)):
            with {PATCH}:
                work(n)
    """,
    "block-before-the-loop": f"""
        def run():
            with mock.patch.dict({{}}, a=1):
                pass
            {LOOP}
        run()
    """,
    "timed": f"""
        %%time
        {LOOP}
    """,
    "file-being-read": """
        print(0, 1, 2, 3, sep=os.linesep, file=open(path, 'w'), flush=True)
        with open(path) as file:
            for line in resumable(file):
                work(int(line))
    """,
    "the-same-generator": """
        for n in resumable(n for n in range(4)):
            work(n)
    """,
    "items-that-the-loop-changes": """
        rows = [{'n': n} for n in range(4)]
        for n, row in resumable(enumerate(rows)):
            work(row.pop('n'))
    """,
    "new-items-that-the-loop-changes": """
        for row in resumable({'n': n} for n in range(4)):
            work(row.pop('n'))
    """,
    "a-file-for-each-item": """
        for n in resumable(range(4)):
            pathlib.Path(path).write_text('x')
            work(n)
    """,
    "a-file-before-a-checkpoint": """
        open(path, 'w').write('x')
        checkpoint()
        for n in range(4):
            work(n)
    """,
    "a-file-after-the-loop": f"""
        pathlib.Path(path).write_text('x')
        {LOOP}
        pathlib.Path(path).write_text('y')
    """,
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_retry_has_no_notice(run, name):
    kernel = run(EXACT[name])
    assert len(kernel.report()["attempts"]) == 1
    assert (kernel.evaluate("done, config"), notices(kernel)) == (([0, 1, 2, 3], {}), [])


WRITERS = {
    "with": f"""
        with open(path, 'w') as file:
            {WRITE}
    """,
    "mode-in-a-variable": f"""
        mode = 'w'
        with open(path, mode) as file:
            {WRITE}
    """,
    "in-a-function": f"""
        def run():
            file = pathlib.Path(path).open('w')
            {WRITE}
        run()
    """,
    "in-a-helper": f"""
        log = lambda: open(path, 'w')
        def run():
            file = log()
            {WRITE}
        run()
    """,
    "emptied-and-appended-to": f"""
        def run():
            pathlib.Path(path).write_text('')
            file = open(path, 'a')
            {WRITE}
        run()
    """,
    "statement-that-runs-again": f"""
        file, stream = open(path, 'w'), (n for n in 'ab')
        {WRITE}
    """,
    "before-a-plain-checkpoint": """
        file = open(path, 'w')
        while (n := len(done)) < 4:
            work_and_write(n, file)
            checkpoint()
    """,
    # Like h5py, this cell opens its file without Python's knowledge.
    "native": f"""
        def File(name, mode):
            return open(ctypes.CDLL(None).creat(name.encode(), 0o600), mode)
        with File(path, 'w') as file:
            {WRITE}
    """,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_retry_that_would_empty_a_file_is_refused(run, name):
    kernel = run(WRITERS[name], error="RetryRefusedError")
    assert (written(kernel), kernel.evaluate("done")) == (["0", "1"], [0, 1])


def test_a_file_opened_in_an_earlier_statement_is_exact(run):
    kernel = run(f"""
        file = open(path, 'w')
        {WRITE}
        file.close()
    """)
    assert (written(kernel), notices(kernel)) == (["0", "1", "2", "3"], [])


def test_a_file_opened_to_append_keeps_every_line(run):
    kernel = run(f"""
        with open(path, 'a') as file:
            {WRITE}
    """)
    assert written(kernel) == ["0", "1", "2", "3"]
    (text,) = notices(kernel)
    assert "open(path, 'a')" in text


CHANGING = {
    "filter": """
        for n in resumable(n for n in range(5) if n not in done):
            work(n)
    """,
    "tensors": """
        for t in resumable(t for t in torch.arange(5) if t not in done):
            work(int(t))
    """,
    "glob": """
        for n in range(5):
            pathlib.Path(f'{folder}/{n}.job').touch()
        for job in resumable(pathlib.Path(folder).glob('*.job')):
            work(int(job.stem))
            job.unlink()
    """,
    "queue": """
        todo = queue.Queue()
        for n in [0, 1, 2, 3, 4, None]:
            todo.put(n)
        for n in resumable(iter(todo.get, None)):
            work(n)
    """,
    "outer-loop": """
        for n in resumable(n for n in range(5) if n not in done):
            for part in resumable(range(2)):
                die_once((n, part) == (2, 1))
            done.append(n)
    """,
}


@pytest.mark.parametrize("name", CHANGING)
def test_an_iterable_that_has_changed_loses_no_item(run, name):
    kernel = run(CHANGING[name])
    assert sorted(kernel.evaluate("done")) == [0, 1, 2, 3, 4]
    (text,) = [text for text in notices(kernel) if "other items" in text]
    assert "--backend fork" in text


# Each case has words of the notice, and the cell.
UNSURE = {
    "equal-items-of-a-queue": ("changed your objects", """
        todo = queue.Queue()
        for n in [1] * 5 + [None]:
            todo.put(n)
        for n in resumable(iter(todo.get, None)):
            work(n)
    """),
    "too-few-items": ("other items", """
        for n in resumable(1 for _ in range(3 - len(done))):
            work(n)
    """),
    "items-that-cannot-be-compared": ("could not check", """
        for n in resumable(memoryview(bytes([n])) for n in range(4)):
            work(n[0])
    """),
    "unfinished-item-of-an-outer-queue": ("other items", """
        todo = queue.Queue()
        for n in [0, 1, 2, 3, 4, None]:
            todo.put(n)
        for n in resumable(iter(todo.get, None)):
            for part in resumable(range(2)):
                die_once(part == 1)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", UNSURE)
def test_a_skip_that_may_be_wrong_has_a_notice(run, name):
    words, cell = UNSURE[name]
    assert any(words in text for text in notices(run(cell)))


def test_a_loader_with_its_own_randomness_still_skips_the_finished_batches(run):
    kernel = run("""
        collate = lambda rows: (rows[0], os.urandom(8))
        for n, noise in resumable(torch.utils.data.DataLoader(range(4), collate_fn=collate)):
            work(n)
    """)
    assert kernel.evaluate("done") == [0, 1, 2, 3]
    assert any("other items" in text for text in notices(kernel))


def test_a_set_keeps_its_order(run):
    kernel = run("""
        todo = set(range(99))
        todo -= set(range(99)) - {1, 2, 40, 48}
        for n in resumable(todo):
            work(n)
    """)
    assert (sorted(kernel.evaluate("done")), notices(kernel)) == ([1, 2, 40, 48], [])


def test_a_first_plain_checkpoint_in_a_loop_has_a_notice(run):
    kernel = run("""
        for n in range(4):
            work(n)
            checkpoint()
    """)
    (text,) = notices(kernel)
    assert "plain checkpoint()" in text


@pytest.mark.parametrize(("every", "count"), [(None, 1), (1, 0)])
def test_slow_checkpoints_suggest_every_once(run, every, count):
    kernel = run(f"""
        end = time.monotonic() + 3.5
        for n in resumable(itertools.count(), every={every}):
            done.append([n])
            time.sleep({0.01 if every else 0})
            if time.monotonic() > end:
                break
    """)
    assert len(kernel.report()["notices"]) == count
    assert ["every=" in text for text in notices(kernel, "slow-checkpoints")] == [True] * count


def test_every_spaces_the_checkpoints(run):
    cell = f"""
        for n in resumable(range(6), every=1.5):
            done.append(n)
            time.sleep(1.6 * (n == 2))
        {CRASH}
    """
    assert run(cell, options="", error="CellCrashed").evaluate("done") == [0, 1, 2]


def test_a_retry_with_every_redoes_the_items_since_the_checkpoint(run):
    kernel = run("""
        for epoch in range(2):
            for n in resumable(iter(range(3)), every=1.5):
                done.append(n)
                time.sleep(1.6 * (len(done) == 1))
                die_once(len(done) == 5)
    """)
    assert kernel.evaluate("done") == [0, 1, 2] * 2
    assert [attempt["checkpoints"] for attempt in kernel.report()["attempts"]] == [1]
    assert notices(kernel) == []
