"""After a death, the kernel that goes on says whether its heap was already damaged."""

import platform
import sys

import pytest

from ..support.frontend import EVERY_STACK, SEGFAULT, Frontend
from ..support.processes import run_program

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's heap is checked.")

# `block` lies between two blocks that are never freed, so glibc itself does not come across the damage.
BLOCK = """
import ctypes
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
blocks = {libc.malloc(2008) for _ in range(500)}
block = next(
    b for b in sorted(blocks)
    if {b - 2016, b + 2016, b + 4032} <= blocks and -(b + 2000) % 4096 > 32
)
"""
OVERFLOW = "ctypes.memset(block, 0x41, 2016)"
CHECK = "from ipytriage.monitor import is_heap_damaged"


def printed(code):
    done = run_program(sys.executable, "-c", f"{CHECK}\n{BLOCK}\n{code}")
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def codes(front):
    return [
        notice["code"] for notice in front.evaluate("__import__('ipytriage').last().to_dict()")["notices"]
    ]


@pytest.mark.parametrize(
    "damage",
    [
        OVERFLOW,
        "ctypes.memset(block, 0, 2016)",
        "ctypes.memset(block, 0, 2009)",
        "ctypes.c_double.from_address(block + 2008).value = 1.0",
        "ctypes.c_uint8.from_address(block + 2008).value -= 1",
    ],
)
def test_a_write_past_a_block_is_seen(damage):
    filled = "ctypes.memset(block, 0x41, 2008); ctypes.memset(block + 2016, 0x42, 2008)"
    assert printed(f"{filled}\nprint(is_heap_damaged())\n{damage}\nprint(is_heap_damaged())") == [
        "False",
        "True",
    ]


def test_memory_that_other_code_took_with_sbrk_is_no_damage():
    code = """
libc.sbrk.restype = ctypes.c_size_t
ctypes.memset(libc.sbrk(8192), 0x41, 8192)
print(is_heap_damaged())
more = [libc.malloc(50_000) for _ in range(400)]
print(is_heap_damaged())
"""
    assert printed(code) == ["False", "False"]


def test_a_thread_that_allocates_meanwhile_is_no_damage():
    code = """
import os, random, sys, threading
sys.setswitchinterval(1e-5)
def churn(rng=random.Random(0)):
    held = [0] * 300
    while True:
        place = rng.randrange(len(held))
        libc.free(held[place])
        held[place] = libc.malloc(size := rng.randrange(1100, 60_000))
        ctypes.memset(held[place], 0x41, size)
libc.mallopt(-8, 1)  # M_ARENA_MAX, which makes every thread use the main heap.
threading.Thread(target=churn, daemon=True).start()
print(any(is_heap_damaged() for _ in range(40)), flush=True)
os._exit(0)
"""
    assert printed(code) == ["False"]


@pytest.mark.parametrize("python", EVERY_STACK)
def test_only_damage_from_before_the_cell_is_told_and_a_restart_cures_it(start_kernel, python):
    front = Frontend(start_kernel(load=False, python=python), "loaded")
    front.ok(f"{BLOCK}\ndel libc\nscores = [0.9]")
    assert front.run(f"{OVERFLOW}\n{SEGFAULT}").error == "CellCrashed"
    assert "heap-damaged" not in codes(front)
    front.ok(OVERFLOW)
    for cell in (SEGFAULT, f"%%isolate\n{SEGFAULT}"):
        assert "heap was already damaged" in " ".join(front.run(cell).added_text.split())
        assert "heap-damaged" in codes(front)
    front.ok("%triage restart")
    assert front.run(SEGFAULT).error == "CellCrashed"
    assert "heap-damaged" not in codes(front)
    assert front.evaluate("scores") == [0.9]


@pytest.mark.parametrize("size", [56, 808, 2008], ids=["fastbin", "tcache", "bin"])
@pytest.mark.parametrize("in_thread", [False, True], ids=["main", "thread"])
def test_a_write_to_a_freed_block_is_seen_in_any_arena(size, in_thread):
    code = f"""
import os, threading
def work():
    blocks = sorted(libc.malloc({size}) for _ in range(200))[100::2]
    for block in blocks[: 1 if {size} == 808 else 9]:  # A thread's cache takes the first seven.
        libc.free(block)
    before = is_heap_damaged()
    for block in blocks[0:1] if {size} == 808 else blocks[7:9]:
        ctypes.memset(block, 0x41, 8)
    os.write(1, f"{{before}} {{is_heap_damaged()}}".encode())
    os._exit(0)
is_heap_damaged()
threading.Thread(target=work).start() if {in_thread} else work()
"""
    assert printed(code) == ["False", "True"]


def test_arenas_of_several_heaps_that_threads_are_using_are_no_damage():
    code = """
import os, random, threading
grown = threading.Barrier(4)
def churn(seed):
    rng, held = random.Random(seed), [libc.malloc(100_000) for _ in range(1500)]
    grown.wait()
    while True:
        place = rng.randrange(len(held))
        libc.free(held[place])
        held[place] = libc.malloc(rng.choice([24, 100, 900, 3000, 100_000]))
for seed in range(3):
    threading.Thread(target=churn, args=[seed], daemon=True).start()
sys = __import__("sys"); sys.setswitchinterval(1e-5)
grown.wait()
print(any(is_heap_damaged() for _ in range(15)), flush=True)
os._exit(0)
"""
    assert printed(code) == ["False"]
