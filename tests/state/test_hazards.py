"""Moving state on fresh does no harm to what it moves: native handles, mapped files and live queues."""

import pytest

pytestmark = pytest.mark.quick

FRESH = "%%isolate --backend fresh"


def notices(kernel):
    return [(notice["code"], notice["names"]) for notice in kernel.report()["notices"]]


# `release` only records its argument, so that a wrong call fails a test instead of damaging the heap.
HANDLES = """
import ctypes, gc, os, threading, weakref
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
released = []
def release(handle): released.append(handle)
class Plain:
    def __init__(self, handle=None): self.handle = handle
class Owner(Plain):
    def __del__(self): release(self.handle)
class Slotted:
    __slots__ = ("handle",)
    __init__, __del__ = Plain.__init__, Owner.__del__
class Caller(Plain):
    def size(self): return libc.malloc_usable_size(ctypes.c_void_p(self.handle))
class Careless(Owner):
    def __getstate__(self): return dict(vars(self))
class Careful(Owner):
    def __reduce__(self): return reopen, ()
def reopen(): return Careful(libc.malloc(8))
class Watched(Plain):
    def __init__(self, handle): self.finalizer = weakref.finalize(self, release, handle)
class Log:
    def __init__(self): self.fd = os.open(os.devnull, os.O_WRONLY)
    def __del__(self): release(self.fd)
"""
HOLDERS = [
    "Owner(libc.malloc(8))",
    "Slotted(libc.malloc(8))",
    "Owner({'buffers': [Plain(libc.malloc(8))]})",
    "Owner(ctypes.c_size_t(libc.malloc(8)))",
    "Caller(libc.malloc(8))",
    "Careless(libc.malloc(8))",
    "Watched(libc.malloc(8))",
    "Log()",
]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_native_handle_stays_in_its_process(shared_kernel, holder):
    shared_kernel.ok(HANDLES)
    shared_kernel.ok(f"old = {holder}")
    shared_kernel.ok(f"""
        {FRESH}
        new = {holder}
        other = 1
        """)
    assert notices(shared_kernel) == [("left-behind", ["new"])]
    shared_kernel.ok("""
        del new
        gc.collect()
        """)
    assert shared_kernel.evaluate("released, other") == ([], 1)

    assert shared_kernel.run(f"{FRESH}\nold.anything").error == "LeftBehindError"
    assert notices(shared_kernel) == [("not-sent", ["old"])]


@pytest.mark.parametrize(
    ("holder", "change", "before"),
    [
        ("Owner()", "held.handle = libc.malloc(8)", None),
        ("Slotted()", "held.handle = libc.malloc(8)", None),
        ("Owner([])", "held.handle.append(libc.malloc(8))", []),
    ],
)
def test_a_known_object_is_not_given_the_childs_handle(shared_kernel, holder, change, before):
    shared_kernel.ok(HANDLES)
    shared_kernel.ok(f"held, other = {holder}, Owner(1)")
    shared_kernel.ok(f"""
        {FRESH}
        {change}
        other.handle = 2
        """)
    assert notices(shared_kernel) == [("not-updated", ["held"])]
    assert shared_kernel.evaluate("held.handle, other.handle") == (before, 2)


def test_an_object_that_pickles_without_its_ctypes_pointer_travels(shared_kernel):
    shared_kernel.ok("import ctypes")
    shared_kernel.ok(f"""
        {FRESH}
        class Buffer:
            def __init__(self, value): self.pointer = ctypes.pointer(ctypes.c_int(value))
            def __reduce__(self): return Buffer, (self.pointer[0],)
        made = Buffer(7)
        """)
    assert notices(shared_kernel) == []
    assert shared_kernel.evaluate("made.pointer[0]") == 7


def test_an_address_in_a_low_heap_is_told_from_a_count(shared_kernel):
    """The heap of an interpreter that is not position-independent, as Debian's is, lies among ordinary numbers."""
    shared_kernel.ok(HANDLES)
    shared_kernel.ok("""
        libc.mmap.restype = ctypes.c_void_p
        class Freeing(Plain):
            def __del__(self): release(libc and self.handle)
        """)
    private_anonymous_low = 0x62
    low = f"libc.mmap(None, 4096, 3, {private_anonymous_low}, -1, 0)"
    shared_kernel.ok(f"{FRESH}\npointer, count = Freeing({low}), Owner({low})")
    assert notices(shared_kernel) == [("left-behind", ["pointer"])]


def test_what_only_looks_like_a_handle_travels(shared_kernel):
    shared_kernel.ok(HANDLES)
    numbers = "[2**40, 10**30, 7, threading.get_ident()]"
    shared_kernel.ok(f"""
        {FRESH}
        a = Owner({numbers})
        a.key = id(a)
        b = reopen()
        """)
    assert notices(shared_kernel) == []
    assert shared_kernel.evaluate("a.handle[:3], Caller.size(b) >= 8") == ([2**40, 10**30, 7], True)


FILES = """
import mmap, os, numpy as np, torch
np.ones(2**21, 'f4').tofile('raw.bin')
torch.save(torch.ones(2**21), 'saved.pt')
def shorten():
    os.truncate('raw.bin', 0)
    os.truncate('saved.pt', 0)
"""
MAPPED = [
    "torch.from_file('raw.bin', shared=True, size=2**21)",
    "torch.from_file('raw.bin', size=2**15)",
    "torch.load('saved.pt', mmap=True)",
    "np.memmap('raw.bin', 'f4', 'c')",
    "np.memmap('raw.bin', 'f4', 'c', shape=2**15)",
]


@pytest.mark.parametrize("mapped", MAPPED)
def test_a_mapped_file_that_is_shortened(shared_kernel, mapped):
    shared_kernel.ok(FILES)
    shared_kernel.ok(f"""
        {FRESH}
        new = {mapped}
        shorten()
        other = 1
        """)
    assert notices(shared_kernel) == [("left-behind", ["new"])]

    shared_kernel.ok(FILES)
    shared_kernel.ok(f"old = {mapped}")
    shared_kernel.ok(f"""
        {FRESH}
        old += 1
        shorten()
        other += 1
        """)
    assert notices(shared_kernel) == [("not-updated", ["old"])]

    result = shared_kernel.run(f"""
        {FRESH}
        other += 1
        old.sum()
        """)
    assert result.error == "LeftBehindError"
    assert shared_kernel.evaluate("other") == 3


def test_a_write_to_a_private_mapping_does_not_reach_the_file(shared_kernel):
    shared_kernel.ok("""
        import mmap
        with open('kept.bin', 'w+b', 0) as file:
            file.write(b'ab')
            private = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
        """)
    shared_kernel.ok(f"{FRESH}\nprivate[:1] = b'x'")
    assert shared_kernel.evaluate("private[:], open('kept.bin').read()") == (b"xb", "ab")


def test_named_shared_memory_does_not_close_a_descriptor_by_the_childs_number(shared_kernel):
    shared_kernel.ok("""
        import os
        from multiprocessing.shared_memory import SharedMemory
        old = SharedMemory(None, True, 8)
        """)
    result = shared_kernel.ok(f"""
        {FRESH}
        old.buf[0] = 5
        new = object.__new__(SharedMemory)
        vars(new).update(vars(old))
        """)
    assert result.added == []
    assert shared_kernel.evaluate("new._fd, new.buf[0], old._fd > 2, old.unlink()") == (-1, 5, True, None)


# The profiler stands for a thread that gets its turn at each call of a Python function.
LIVE_QUEUE = """
import itertools, queue, sys
from ipytriage.fresh.scope import scope_of
from ipytriage.state import start_in_kernel
jobs, numbers = queue.SimpleQueue(), itertools.count()
sys.setprofile(lambda frame, event, _: event == "call" and jobs.put(next(numbers)))
start_in_kernel(scope_of(get_ipython()), "jobs", {}).rollback()
sys.setprofile(None)
"""


def test_the_walk_leaves_a_live_queue_in_order(shared_kernel):
    shared_kernel.ok(LIVE_QUEUE)
    assert shared_kernel.evaluate(
        "[jobs.get() for _ in range(jobs.qsize())] == list(range(next(numbers))) != []"
    )


def test_a_queue_is_read_without_its_subclasss_methods(shared_kernel):
    shared_kernel.ok("""
        import queue
        class Tagged(queue.SimpleQueue):
            def put(self, item): super().put([item])
        jobs = Tagged()
        jobs.put(1)
        jobs.put(2)
        """)
    result = shared_kernel.ok(f"""
        {FRESH}
        jobs.put(3)
        jobs.get()
        """)
    assert result.value == "[1]"
    assert shared_kernel.evaluate("jobs.get(), jobs.get(), jobs.empty()") == ([2], [3], True)
