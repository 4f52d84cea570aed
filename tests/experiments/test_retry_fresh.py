"""The replay on fresh refuses, or says what it could not make exact. It never damages anything in silence."""

import pytest

from ..support.processes import CRASH
from ..support.text import dedented

SETUP = """
import ctypes, os, pathlib, queue, tempfile, time, torch
from unittest import mock
from ipytriage import checkpoint, resumable
torch.set_grad_enabled(True); torch.set_autocast_enabled('cpu', False); os.environ.pop('PATCHED', None)
folder, done, config = os.path.abspath(tempfile.mkdtemp(dir='.')), [], {}
path = f'{folder}/out'
def die_once(now, name='died'):
    if now and not os.path.exists(mark := f'{folder}/{name}'):
        open(mark, 'w').close()
        ctypes.string_at(8)
def work(n):
    die_once(len(done) == 2); done.append(n)
"""
FRESH = "%%isolate --backend fresh"
RETRY = f"{FRESH} --retry 2"
LOOP = "for n in resumable(range(4)): work(n)"


@pytest.fixture
def notebook(shared_kernel):
    shared_kernel.ok(SETUP)
    return shared_kernel


def notices(kernel, code="resumed-inexactly"):
    return [notice["text"] for notice in kernel.report()["notices"] if notice["code"] == code]


BLOCKS = {
    "no-grad": (f"with torch.no_grad():\n    {LOOP}", "torch.no_grad()"),
    "autocast": (f"with torch.autocast('cpu'):\n    {LOOP}", "torch.autocast('cpu')"),
    "environment": (f"with mock.patch.dict(os.environ, PATCHED='1'):\n    {LOOP}", "mock.patch.dict("),
    "own-dict": (f"with mock.patch.dict(config, a=1):\n    {LOOP}", "mock.patch.dict(config, a=1)"),
    "in-a-function": (
        dedented(f"""
            def run():
                with torch.no_grad():
                    {LOOP}
            run()
            """),
        "torch.no_grad()",
    ),
    "decorator": (
        dedented(f"""
            @torch.no_grad()
            def run():
                {LOOP}
            run()
            """),
        "decorate_context",
    ),
    "timed": (
        dedented(f"""
            %%time
            with torch.no_grad():
                {LOOP}
            """),
        "`with` block",
    ),
    "in-the-generator": (
        dedented("""
            def items():
                with torch.no_grad():
                    yield from range(4)
            for n in resumable(items()): work(n)
            """),
        "torch.no_grad()",
    ),
    "enable-grad-that-changes-the-mode": (
        dedented(f"""
            torch.set_grad_enabled(False)
            with torch.enable_grad():
                {LOOP}
            """),
        "torch.enable_grad()",
    ),
    "plain-checkpoint": ("with torch.no_grad():\n    checkpoint(); die_once(True)", "torch.no_grad()"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_around_the_checkpoint_is_named(notebook, name):
    cell, words = BLOCKS[name]
    notebook.ok(f"{RETRY}\n{cell}")
    (text,) = [text for text in notices(notebook) if words in text]
    assert "--backend fork" in text


def test_a_block_is_named_after_a_death_with_no_retry(notebook):
    assert (
        notebook.run(
            dedented(f"""
                {FRESH}
                with torch.no_grad():
                    {LOOP}
                """)
        ).error
        == "CellCrashed"
    )
    (text,) = notices(notebook)
    assert "torch.no_grad()" in text


def test_a_doubt_outlasts_later_attempts(notebook):
    later = "for n in resumable(range(3)): die_once(n == 1, 'again')"
    notebook.ok(f"{RETRY}\nwith torch.no_grad():\n    {LOOP}\n{later}")
    assert len(notebook.report()["attempts"]) == 2
    (text,) = notices(notebook)
    assert "torch.no_grad()" in text


EXACT = {
    "block-inside-the-loop": "for n in resumable(range(4)):\n    with torch.no_grad(): work(n)",
    "block-before-the-loop": dedented(f"""
        def run():
            with torch.no_grad(): pass
            {LOOP}
        run()
        """),
    "timed": f"%%time\n{LOOP}",
    "file-being-read": (
        dedented("""
            pathlib.Path(path).write_text('0\\n1\\n2\\n3\\n')
            with open(path) as file:
                for line in resumable(file): work(int(line))
            """)
    ),
    "the-same-generator": "for n in resumable(n for n in range(4)): work(n)",
    "items-that-the-loop-changes": (
        dedented("""
            rows = [{'n': n} for n in range(4)]
            for n, row in resumable(enumerate(rows)): work(row.pop('n'))
            """)
    ),
    "new-items-that-the-loop-changes": "for row in resumable({'n': n} for n in range(4)): work(row.pop('n'))",
    "a-file-for-each-item": dedented("""
        for n in resumable(range(4)):
            pathlib.Path(path).write_text('x'); work(n)
        """),
    "a-file-before-a-checkpoint": "open(path, 'w').write('x'); checkpoint()\nfor n in range(4): work(n)",
    "a-file-after-the-loop": dedented(f"""
        pathlib.Path(path).write_text('x')
        {LOOP}
        pathlib.Path(path).write_text('y')
        """),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_retry_has_no_notice(notebook, name):
    notebook.ok(f"{RETRY}\n{EXACT[name]}")
    assert len(notebook.report()["attempts"]) == 1
    assert (notebook.evaluate("done, torch.is_grad_enabled()"), notices(notebook)) == (
        ([0, 1, 2, 3], True),
        [],
    )


def test_a_block_has_no_notice_if_nothing_died(notebook):
    notebook.ok(
        dedented(f"""
            {RETRY}
            with torch.no_grad():
                for n in resumable(range(3)): pass
            """)
    )
    assert notebook.report()["notices"] == []


WRITE = "for n in resumable(range(4)): work(n); file.write(f'{n}\\n'); file.flush()"
WRITERS = {
    "with": f"with open(path, 'w') as file:\n    {WRITE}",
    "mode-in-a-variable": dedented(f"""
        mode = 'w'
        with open(path, mode) as file:
            {WRITE}
        """),
    "in-a-function": dedented(f"""
        def run():
            file = pathlib.Path(path).open('w')
            {WRITE}
        run()
        """),
    "in-a-helper": dedented(f"""
        log = lambda: open(path, 'w')
        def run():
            file = log()
            {WRITE}
        run()
        """),
    "emptied-and-appended-to": (
        dedented(f"""
            def run():
                pathlib.Path(path).write_text('')
                file = open(path, 'a')
                {WRITE}
            run()
            """)
    ),
    "statement-that-runs-again": f"file, stream = open(path, 'w'), (n for n in 'ab')\n{WRITE}",
    "before-a-plain-checkpoint": (
        dedented("""
            file = open(path, 'w')
            while (n := len(done)) < 4: work(n); print(n, file=file, flush=True); checkpoint()
            """)
    ),
    # Like h5py, it opens its file without Python's knowledge.
    "native": (
        dedented(f"""
            def File(name, mode):
                return open(ctypes.CDLL(None).creat(name.encode(), 0o600), mode)
            with File(path, 'w') as file:
                {WRITE}
            """)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_retry_that_would_empty_a_file_is_refused(notebook, name):
    result = notebook.run(f"{RETRY}\n{WRITERS[name]}")
    assert notebook.evaluate("pathlib.Path(path).read_text(), done") == ("0\n1\n", [0, 1])
    assert result.error == "RetryRefusedError"
    assert "--backend fork" in result.traceback


def test_a_file_opened_in_an_earlier_statement_is_exact(notebook):
    notebook.ok(
        dedented(f"""
            {RETRY}
            file = open(path, 'w')
            {WRITE}
            file.close()
            """)
    )
    assert (notebook.evaluate("pathlib.Path(path).read_text()"), notices(notebook)) == (
        dedented("""
            0
            1
            2
            3

            """),
        [],
    )


def test_a_file_opened_to_append_keeps_every_line(notebook):
    notebook.ok(
        dedented(f"""
            {RETRY}
            with open(path, 'a') as file:
                {WRITE}
            """)
    )
    assert notebook.evaluate("pathlib.Path(path).read_text()") == dedented("""
        0
        1
        2
        3

        """)
    (text,) = notices(notebook)
    assert "open(path, 'a')" in text


QUEUE = "todo = queue.Queue()\nfor n in range(5): todo.put(n)\n"
CHANGING = {
    "filter": "for n in resumable(n for n in range(5) if n not in done): work(n)",
    "tensors": "for t in resumable(t for t in torch.arange(5) if t not in done): work(int(t))",
    "glob": (
        dedented("""
            for n in range(5): pathlib.Path(f'{folder}/{n}.job').touch()
            for job in resumable(pathlib.Path(folder).glob('*.job')): work(int(job.stem)); job.unlink()
            """)
    ),
    "queue": f"{QUEUE}todo.put(None)\nfor n in resumable(iter(todo.get, None)): work(n)",
    "outer-loop": (
        dedented("""
            for n in resumable(n for n in range(5) if n not in done):
                for part in resumable(range(2)): die_once((n, part) == (2, 1))
                done.append(n)
            """)
    ),
}


@pytest.mark.parametrize("name", CHANGING)
def test_an_iterable_that_has_changed_loses_no_item(notebook, name):
    notebook.ok(f"{RETRY}\n{CHANGING[name]}")
    assert sorted(notebook.evaluate("done")) == [0, 1, 2, 3, 4]
    (text,) = [text for text in notices(notebook) if "other items" in text]
    assert "--backend fork" in text


UNSURE = {
    "equal-items-of-a-queue": (
        dedented("""
            todo = queue.Queue()
            for n in [1] * 5 + [None]: todo.put(n)
            for n in resumable(iter(todo.get, None)): work(n)
            """),
        "changed your objects",
    ),
    "too-few-items": ("for n in resumable(1 for _ in range(3 - len(done))): work(n)", "other items"),
    "items-that-cannot-be-compared": (
        "for n in resumable(memoryview(bytes([n])) for n in range(4)): work(n[0])",
        "could not check",
    ),
    "unfinished-item-of-an-outer-queue": (
        dedented(f"""
            {QUEUE}todo.put(None)
            for n in resumable(iter(todo.get, None)):
                for part in resumable(range(2)): die_once(part == 1)
            """),
        "other items",
    ),
}


@pytest.mark.parametrize("name", UNSURE)
def test_a_skip_that_may_be_wrong_has_a_notice(notebook, name):
    cell, words = UNSURE[name]
    notebook.ok(f"{RETRY}\n{cell}")
    assert any(words in text for text in notices(notebook))


def test_a_loader_with_its_own_randomness_still_skips_the_finished_batches(notebook):
    loader = "torch.utils.data.DataLoader(range(4), collate_fn=lambda rows: (rows[0], os.urandom(8)))"
    notebook.ok(f"{RETRY}\nfor n, noise in resumable({loader}): work(n)")
    assert notebook.evaluate("done") == [0, 1, 2, 3]
    assert any("other items" in text for text in notices(notebook))


def test_a_set_keeps_its_order(notebook):
    notebook.ok(
        dedented(f"""
            {RETRY}
            todo = set(range(99)); todo -= set(range(99)) - {{1, 2, 40, 48}}
            for n in resumable(todo): work(n)
            """)
    )
    assert (sorted(notebook.evaluate("done")), notices(notebook)) == ([1, 2, 40, 48], [])


def test_a_first_plain_checkpoint_in_a_loop_has_a_notice(notebook):
    notebook.ok(f"{RETRY}\nfor n in range(4): work(n); checkpoint()")
    (text,) = notices(notebook)
    assert "plain checkpoint()" in text


def test_slow_checkpoints_suggest_every_once(notebook):
    loop = dedented("""
        for n in resumable(itertools.count(){}):
            done.append([n])
            if time.monotonic() > end: break
        """)
    cell = f"{FRESH}\nimport itertools\nend = time.monotonic() + 4\n{loop}"
    notebook.ok(cell.format(""))
    (text,) = notices(notebook, "slow-checkpoints")
    assert "every=" in text
    notebook.ok("done = []")
    notebook.ok(cell.format(", every=1"))
    assert notebook.report()["notices"] == []


def test_every_spaces_the_checkpoints(notebook):
    cell = dedented(f"""
        for n in resumable(range(6), every=1.5):
            done.append(n); time.sleep(1.6 * (n == 2))
        {CRASH}
        """)
    assert notebook.run(f"{FRESH}\n{cell}").error == "CellCrashed"
    assert notebook.evaluate("done") == [0, 1, 2]


def test_a_retry_with_every_redoes_the_items_since_the_checkpoint(notebook):
    notebook.ok(
        dedented(f"""
            {RETRY}
            for epoch in range(2):
                for n in resumable(iter(range(3)), every=1.5):
                    done.append(n); time.sleep(1.6 * (len(done) == 1)); die_once(len(done) == 5)
            """)
    )
    assert notebook.evaluate("done") == [0, 1, 2] * 2
    assert ([attempt["checkpoints"] for attempt in notebook.report()["attempts"]], notices(notebook)) == (
        [1],
        [],
    )
