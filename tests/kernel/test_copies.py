"""A throwaway copy, as `--discard`, verify and minimize use, never puts the child kernel out of step."""

import pytest

from ..support.frontend import Frontend, lost_names
from .test_takeover import POOLS, STORES, THREADS, read_elsewhere


@pytest.fixture
def front(start_kernel):
    return Frontend(start_kernel(load=False), "loaded")


@pytest.mark.parametrize("name", STORES)
def test_it_cannot_change_an_open_database(front, name):
    store = STORES[name]
    front.ok(f"{store.connect}\n{store.earlier_cell}")
    count, total = front.evaluate(store.summary)
    assert front.run(f"%%isolate --discard\n{store.add_seven}\ncon.close()").error not in (
        None,
        "CellCrashed",
    )
    front.ok(f"{store.add_seven}\ncon.close()")
    assert read_elsewhere(store, front.folder) == (count + 1, total + 7)


@pytest.mark.parametrize("name", ["sqlite-wal-commit", "h5py-flush"])
def test_it_can_read_a_file_that_is_at_rest(front, name):
    store = STORES[name]
    front.ok(f"{store.connect}\n{store.earlier_cell}")
    assert front.ok(f"%%isolate --discard\n{store.summary}").value == front.ok(store.summary).value


@pytest.mark.parametrize("kind", POOLS)
def test_it_leaves_the_kernels_pools_alone(front, kind):
    make, submit, wait = POOLS[kind]
    ask = f"{submit.format('new')}.{wait}()"
    front.ok(f"echo = str\npool = {make}\n{ask}")
    copied = front.run(f"%%isolate --discard --timeout 60\n{ask}")
    if kind == "loky":
        assert copied.value == "'new'"
    else:
        assert (copied.error, lost_names(front.kernel.report()["notices"])) == ("LostError", {"pool"})
    assert front.evaluate(ask) == "new"


@pytest.mark.parametrize("name", ["thread-pools", "openmp", "polars", "gloo", "asyncio-loop"])
def test_it_has_the_kernels_threads(front, name):
    start, use, expected = THREADS[name]
    front.ok(start)
    assert front.evaluate(use) == expected
    assert front.ok(f"%%isolate --discard --timeout 60\nprint(repr(({use})))").stdout == f"{expected}\n"
    assert front.evaluate(use) == expected


def test_it_has_its_own_shared_memory_positions_and_pipes(front):
    front.ok("""
        import mmap, os
        open("text", "w").write("abcdef")
        memory, text, log = mmap.mmap(-1, 10), open("text", "rb", 0), open("log", "w")
        reader, writer = os.pipe()
        os.write(writer, b"waiting")
        print("buffered", file=log)
    """)
    use = "memory[0], text.read(3), os.read(reader, 99)"
    copied = front.ok(f"%%isolate --discard\nmemory[0] = 1\nprint('copy', file=log)\n{use}")
    assert copied.value == "(1, b'abc', b'waiting')"
    assert front.evaluate(use) == (0, b"abc", b"waiting")
    front.ok("log.close()")
    assert sorted((front.folder / "log").read_text().split()) == ["buffered", "copy"]
