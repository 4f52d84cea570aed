"""What cannot travel on fresh is named, costs only itself, and is never passed over in silence.

The tests that take `backend` hold on both back ends.
"""

import pytest

from ..support.processes import CRASH
from ..support.text import dedented

FRESH = "%%isolate --backend fresh"
NAMED = {
    "it = iter(torch.utils.data.DataLoader(range(4), num_workers=1))": "it",
    "holder = {'a': [types.SimpleNamespace(sock=socket.socket())]}": "holder",
    "pool = multiprocessing.Pool(1)": "pool",
    dedented("""
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        address = libc.malloc(8)
        """): "address",
    "pointer = ctypes.pointer(ctypes.c_int(1))": "pointer",
    "known.append(i for i in 'ab')": "known",
    "shared = multiprocessing.Manager().dict()": "shared",
    "digest = hashlib.sha256(b'a')": "digest",
    dedented("""
        class Fussy(itertools.repeat):
            __reduce__ = lambda self: (int, ('no number',))
        fussy = Fussy(1)
        """): "fussy",
}
SETUP = dedented("""
    import ctypes, hashlib, itertools, multiprocessing, socket, types, torch
    known = []
    """)


@pytest.mark.parametrize("cell", NAMED)
def test_one_notice_names_the_variable(shared_kernel, cell):
    shared_kernel.ok(SETUP)
    result = shared_kernel.ok("\n".join([FRESH, cell, "other = [1]"]))
    assert [notice["names"] for notice in shared_kernel.report()["notices"]] == [[NAMED[cell]]], (
        result.added_text
    )
    assert shared_kernel.evaluate("other") == [1]


def test_a_placeholder_raises_with_the_name(shared_kernel):
    shared_kernel.ok(f"{FRESH}\nstream = (i for i in 'ab')")
    assert "`stream` held a generator" in shared_kernel.run("next(stream)").traceback
    assert shared_kernel.ok(f"{FRESH}\nheld = [stream]").added == []


def test_an_input_that_cannot_go_in_matters_only_if_used(shared_kernel):
    shared_kernel.ok("""
        import socket
        bag = {'sock': socket.socket(), 'n': 1}
        sock = bag['sock']
        """)
    assert shared_kernel.ok(f"{FRESH}\nbag['n'] += 1").added == []
    assert shared_kernel.evaluate("bag['n'], bag['sock'] is sock") == (2, True)
    assert shared_kernel.run(f"{FRESH}\nbag['sock'].fileno()").error == "LeftBehindError"
    assert shared_kernel.report()["notices"][0]["names"] == ["bag"]


def test_a_cut_graph_raises_on_backward(shared_kernel):
    shared_kernel.ok("""
        import torch
        w = torch.ones(2, requires_grad=True)
        """)
    shared_kernel.ok(f"{FRESH}\nloss = (w * w).sum()")
    assert "same cell" in shared_kernel.run("(loss * 2).backward()").traceback


def test_a_replaced_object_that_is_still_held_has_a_notice(shared_kernel):
    shared_kernel.ok("""
        import itertools
        ids = itertools.chain('ab')
        alias = ids
        hidden = [ids]
        """)
    shared_kernel.ok(f"{FRESH}\nnext(ids);")
    assert [notice["code"] for notice in shared_kernel.report()["notices"]] == ["rebound"]
    assert shared_kernel.evaluate("alias is ids, next(ids)") == (True, "b")


def test_rollback_is_real(shared_kernel, backend):
    shared_kernel.ok("""
        import mmap, os, random, torch
        open('r.txt', 'w').write('x' * 50_000 + 'end')
        file, shared, anonymous = open('r.txt', 'rb', 0), torch.zeros(3).share_memory_(), mmap.mmap(-1, 10)
        (batch,) = torch.utils.data.DataLoader(torch.zeros(2), 2, num_workers=1)
        state = random.getstate()
        """)
    result = shared_kernel.run(f"""
        %%isolate --backend {backend}
        file.read()
        shared += 1
        batch += 1
        anonymous[0] = 1
        random.random()
        os.environ['LOST'] = '1'
        {CRASH}
        """)
    assert result.error == "CellCrashed"
    probe = "file.tell(), shared.sum().item(), batch.sum().item(), anonymous[0], random.getstate() == state, 'LOST' in os.environ"
    assert shared_kernel.evaluate(probe) == (0, 0, 0, 0, True, False)


def test_a_death_leaves_a_shared_value_and_its_lock_as_they_were(shared_kernel, backend):
    shared_kernel.ok("""
        import multiprocessing
        value, raw = multiprocessing.Value('i'), multiprocessing.RawArray('b', 2)
        """)
    result = shared_kernel.run(f"""
        %%isolate --backend {backend}
        value.value = raw[0] = 1
        value.acquire()
        {CRASH}
        """)
    assert result.error == "CellCrashed"
    assert shared_kernel.evaluate("value.acquire(False), value.get_obj().value, raw[:]") == (True, 0, [0, 0])


def test_what_the_cell_deletes_is_freed(shared_kernel, backend):
    shared_kernel.ok("""
        import gc, weakref
        class Big: pass
        big = Big()
        watch = weakref.ref(big)
        gc.disable()
        """)
    shared_kernel.ok(f"%%isolate --backend {backend}\ndel big")
    assert shared_kernel.evaluate("watch() is None, gc.enable()") == (True, None)


def test_a_library_whose_settings_cannot_be_read(kernel):
    kernel.ok("""
        import sys, types
        pandas = sys.modules['pandas'] = types.ModuleType('pandas')
        """)
    assert kernel.ok(f"{FRESH}\nx = 1").added == []
    assert "settings of pandas do not travel" in kernel.ok(f"{FRESH}\nimport pandas").added_text


def test_a_replaced_object_inside_one_that_cannot_be_refilled(shared_kernel, backend):
    shared_kernel.ok("""
        import itertools
        pairs = zip(itertools.chain('abc'), 'xyz')
        """)
    shared_kernel.ok(f"%%isolate --backend {backend}\nnext(pairs);")
    assert shared_kernel.evaluate("next(pairs)") == ("b", "y")
    assert shared_kernel.report()["notices"] == []


def test_a_seed_in_a_part_of_a_library_that_the_kernel_has_not_loaded(kernel):
    kernel.ok(f"""
        {FRESH}
        import numpy as np
        np.random.seed(4)
        """)
    assert kernel.evaluate("np.random.rand() == np.random.RandomState(4).rand()")


def test_edits_to_sys_modules(shared_kernel, backend):
    shared_kernel.ok("""
        import colorsys, json, sys
        sys.modules.pop('old_name', 0)
        """)
    shared_kernel.ok(f"""
        %%isolate --backend {backend}
        sys.modules['old_name'] = json
        del sys.modules['colorsys']
        """)
    assert shared_kernel.evaluate("sys.modules['old_name'] is json, 'colorsys' in sys.modules") == (
        True,
        False,
    )


GROUP = (
    "dist.init_process_group('gloo', init_method=f'file://{os.getcwd()}/{os.getpid()}', rank=0, world_size=1)"
)


def test_a_process_group_stays_in_its_process(shared_kernel):
    kernel = shared_kernel
    kernel.ok("import os, torch.distributed as dist")
    assert "`init_process_group` could not be carried" in kernel.ok(f"{FRESH}\n{GROUP}").added_text
    made_and_ended = kernel.ok(f"""
        {FRESH}
        {GROUP}
        dist.destroy_process_group()
        """)
    assert made_and_ended.added == []
    kernel.ok(GROUP)
    using, not_using = kernel.run(f"{FRESH}\ndist.barrier()"), kernel.run(f"{FRESH}\nx = 1")
    kernel.ok("dist.destroy_process_group()")
    assert "`init_process_group` could not be carried" in using.added_text
    assert (not_using.error, not_using.added) == (None, [])


def test_a_failed_patch_is_undone(shared_kernel):
    shared_kernel.ok("""
        import collections, os
        class Key:
            home = os.getpid()
            def __hash__(self):
                return 1 // (os.getpid() != self.home)
        members, ordered = {1, 2}, collections.OrderedDict(a=1, b=2)
        """)
    result = shared_kernel.ok(f"""
        {FRESH}
        members.clear()
        members.add(Key())
        del ordered['a']
        ordered[Key()] = 3
        """)
    assert "as it was before the cell" in result.added_text
    assert shared_kernel.evaluate("members, list(ordered.items())") == ({1, 2}, [("a", 1), ("b", 2)])


def test_a_patch_that_cannot_be_undone_is_not_said_to_have_left_the_object_alone(shared_kernel):
    shared_kernel.ok("""
        import os
        class Pair:
            home = os.getpid()
            def __getstate__(self):
                return [self.first, self.second]
            def __setstate__(self, state):
                self.first = state[0]
                self.second = state[1] // (__import__('os').getpid() != self.home)
        pair = Pair()
        pair.first = pair.second = 1
        pair.handle = (number for number in [1])
        """)
    shared_kernel.ok(f"{FRESH}\npair.first = pair.second = 2")
    assert [(one["code"], one["names"]) for one in shared_kernel.report()["notices"] if one["names"]] == [
        ("half-updated", ["pair"])
    ]


def test_counters_that_python_keeps_read_only_start_again(shared_kernel):
    shared_kernel.ok(f"""
        {FRESH}
        import csv, functools
        rows, cached = csv.reader(["a", "b", "c"]), functools.cache(abs)
        next(rows), next(rows), cached(-1), cached(-1)
        """)
    assert shared_kernel.evaluate("rows.line_num, next(rows)") == (0, ["c"])
    assert shared_kernel.evaluate("tuple(cached.cache_info())") == (0, 1, None, 1)


def test_an_unknown_version_is_named_in_the_notice(shared_kernel):
    result = shared_kernel.ok(f"""
        {FRESH}
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        del pool._max_workers
        """)
    assert [notice["names"] for notice in shared_kernel.report()["notices"]] == [["pool"]]
    assert "ipytriage does not know Python" in " ".join(result.added_text.split())
