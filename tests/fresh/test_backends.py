"""`auto` forks only where that is safe, and a healthy cell is never the worse for it."""

import os
import signal

from ..support.processes import compile_library, has_ended, helpers
from ..support.text import dedented

DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


def chosen(kernel, cell="pass"):
    kernel.ok(f"%%isolate --timeout 60\n{cell}")
    report = kernel.report()
    return report["backend"], report["backend_reason"]


def test_an_initialised_driver_rules_out_a_throwaway_copy(kernel):
    library = compile_library(kernel.folder, "libcuda.so.1", DRIVER, "-Wl,-soname,libcuda.so.1")
    kernel.ok(f"import ctypes\ndriver = ctypes.CDLL({str(library)!r})")
    assert chosen(kernel)[0] == "fork"
    assert (
        kernel.evaluate("driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))") == 3
    )  # The probe started nothing.
    kernel.ok("driver.cuInit(0)")
    assert chosen(kernel)[0] == "fork"
    kernel.ok("%%isolate --discard\npass")
    assert kernel.report()["backend_reason"] == "the CUDA driver is initialised, and a fork could not use it"


def test_a_sticky_cuda_error_rolls_back(kernel):
    library = compile_library(kernel.folder, "libcuda.so.1", DRIVER, "-Wl,-soname,libcuda.so.1")
    error = "raise RuntimeError('CUDA error: device-side assert triggered')"
    result = kernel.run(f"%%isolate\nimport ctypes\nctypes.CDLL({str(library)!r}).cuInit(0)\nx = 1\n{error}")
    report = kernel.report()
    assert (result.error, report["state"], report["diagnoses"][0]["family"]) == (
        "CellCrashed",
        "rolled-back",
        "cuda-assert",
    )
    assert kernel.evaluate("'x' in dir()") is False


def test_a_users_thread_does_not_rule_out_a_fork(kernel):
    kernel.ok("""
        import threading
        threading.Thread(target=lambda: threading.Event().wait(), name='mine', daemon=True).start()
        """)
    assert chosen(kernel)[0] == "fork"


def test_used_thread_pools_still_run_in_parallel(kernel, backend):
    work = dedented("""
        torch.rand(900, 900).exp() @ torch.rand(900, 900); KMeans(3, n_init=1).fit(np.random.rand(3000, 4))
        np.ones((500, 500)) @ np.ones((500, 500)); list(torch.utils.data.DataLoader(range(4), num_workers=1))
        print(torch.get_num_threads(), sorted(pool['num_threads'] for pool in threadpool_info()))
        """)
    kernel.ok("""
        import numpy as np, torch
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_info
        """)
    in_place = kernel.ok(work).stdout
    assert kernel.ok(f"%%isolate --backend {backend} --timeout 60\n{work}").stdout == in_place
    assert kernel.ok(work).stdout == in_place


def test_env_reaches_the_new_interpreter_only(kernel):
    result = kernel.ok("""
        %%isolate --env PYTHONOPTIMIZE=1 --env 'A=$x {y}'
        import os, sys
        print(sys.flags.optimize, os.environ['A'])
        """)
    assert result.stdout == "1 $x {y}\n"
    assert kernel.evaluate("os.environ.get('A')") is None


def test_the_spare_follows_the_kernel(kernel):
    cell = dedented("""
        %%isolate --backend fresh
        import os, mine
        print(os.environ.get('A'), mine.version(), os.getcwd()[-3:])
        """)
    (kernel.folder / "mine.py").write_text("def version(): return 1")
    kernel.ok("""
        import importlib, os, sys, mine
        sys.path.append(os.getcwd())
        os.mkdir('sub')
        """)
    assert kernel.ok(cell).stdout.startswith("None 1")
    (kernel.folder / "mine.py").write_text("def version(): return 22")
    kernel.ok("""
        os.environ['A'] = 'b'
        importlib.reload(mine)
        os.chdir('sub')
        """)
    assert kernel.ok(cell).stdout == "b 22 sub\n"


def test_the_spare_follows_autoreload(kernel):
    cell, path = "%%isolate --backend fresh\nmine.version(), thing.version()", kernel.folder / "mine.py"
    source = dedented("""
        def version(): return {0}
        class Thing:
            def version(self): return {0}

        """)
    path.write_text(source.format(1))
    kernel.ok("""
        %load_ext autoreload
        %autoreload 2
        import mine
        thing = mine.Thing()
        """)
    assert kernel.ok(cell).value == "(1, 1)"
    path.write_text(source.format(22))
    os.utime(path, (path.stat().st_mtime + 5,) * 2)
    assert kernel.ok(cell).value == "(22, 22)"


def test_a_dead_spare_is_replaced(kernel):
    kernel.ok("%%isolate --backend fresh\nx = 1")
    (spare,) = helpers(kernel)[1]
    os.kill(spare, signal.SIGKILL)
    assert has_ended(spare)
    assert kernel.ok("%%isolate --backend fresh\nx + 1").value == "2"


def test_pools_that_libraries_keep_for_reuse(kernel, backend):
    work = "joblib.Parallel(2)(joblib.delayed(abs)(-i) for i in range(3)), loky.get_reusable_executor(1).submit(abs, -4).result()"
    kernel.ok(f"import joblib, loky\n{work}")
    assert kernel.ok(f"%%isolate --backend {backend} --timeout 60\n{work}").value == "([0, 1, 2], 4)"
    assert kernel.evaluate(work) == ([0, 1, 2], 4)


def test_a_large_output_does_not_rule_out_a_fork(kernel):
    kernel.ok("display({'text/plain': 'x' * 200_000}, raw=True)")  # ZeroMQ starts a thread to free it.
    assert chosen(kernel)[0] == "fork"
