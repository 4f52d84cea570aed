"""A Python that was built against an old C library, as conda's are, lacks some of the `os` module."""

import pytest

from ..support.frontend import EVERY_STACK, SEGFAULT

SETUP = """
import multiprocessing, os
for name in ("memfd_create", "MFD_CLOEXEC", "pidfd_open"):
    vars(os).pop(name, None)
log = open("log.txt", "w")
count = multiprocessing.Value("i", 1)
"""


@pytest.mark.parametrize("python", EVERY_STACK)
def test_logs_and_shared_memory_need_none_of_it(start_kernel, python):
    kernel = start_kernel(python=python)
    kernel.ok(SETUP)
    assert (
        kernel.run(f"""
            %%isolate
            print('one', file=log, flush=True)
            {SEGFAULT}
            """).error
        == "CellCrashed"
    )
    kernel.ok("%%isolate --discard\ncount.value = 2")
    kernel.ok("print('two', file=log, flush=True)")
    assert (kernel.evaluate("count.value"), (kernel.folder / "log.txt").read_text()) == (1, "one\ntwo\n")
