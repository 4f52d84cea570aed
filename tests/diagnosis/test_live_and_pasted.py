"""A live crash's own output, pasted with the shell's line after it, gets the same family and message."""

import signal

import pytest

from ipytriage import explain

from ..support.processes import compile_library
from ..support.scripts import watch
from ..support.text import dedented

SOURCE = r"""
#include <cassert>
#include <cstdlib>
#include <stdexcept>
extern "C" void check(int rows) { assert(rows > 0); }
extern "C" void toss() noexcept { [] { throw std::out_of_range("no such row"); }(); }
extern "C" void free_twice() { void *volatile block = malloc(900); free(block); free(block); }
"""


def printing(text, ending="os.abort()"):
    return dedented(f"""
        os.write(2, {text.encode()!r} + b'\\n')
        {ending}
        """)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("fatal"), "fatal", SOURCE, "-w", suffix="cpp")


@pytest.mark.parametrize(
    ("cell", "family", "message"),
    [
        ("library.check(0)", "native-exit", "rows > 0"),
        ("library.toss()", "cpp-exception", "std::out_of_range"),
        ("library.free_twice()", "heap-corruption", "double free"),
        ("ctypes.pythonapi.Py_FatalError(b'no rows')", "native-exit", "no rows"),
        (
            printing("F0301 08:00:00.100000 41 pool.cc:56] Check failed: arena != nullptr"),
            "native-exit",
            "arena",
        ),
        (
            printing("F0301 08:00:00.100000 41 pool.cc:56] The pool is closed"),
            "native-exit",
            "pool is closed",
        ),
        (printing("thread '<unnamed>' panicked at src/a.rs:5:9:\nno rows"), "native-exit", "no rows"),
        (printing("OMP: Error #15: Initializing libiomp5.so, but found libomp.so"), "openmp-conflict", "#15"),
        (
            printing("==9==ERROR: AddressSanitizer: heap-use-after-free on address 0x6030", "os._exit(1)"),
            "heap-corruption",
            "use-after-free",
        ),
        (printing("Fortran runtime error: End of file", "os._exit(2)"), "native-exit", "End of file"),
        (printing("*** Epoch 3 done ***"), "native-exit", None),
        (printing("libgomp: using 4 threads", "ctypes.string_at(8)"), "segfault", None),
    ],
)
def test_both_read_the_same_fatal_line(shared_kernel, library, cell, family, message):
    shared_kernel.run(
        dedented(f"""
            %%isolate --discard
            import ctypes, os
            library = ctypes.CDLL({str(library)!r})
            {cell}
            """)
    )
    live = shared_kernel.report()
    shell = signal.strsignal(signal.Signals[live["signal"]]) if live["signal"] else ""
    pasted = explain("\n".join([*live["output"], shell]))
    assert (live["diagnoses"][0]["family"], pasted.diagnoses[0].family) == (family, family)
    if message:
        assert message in live["message"] and message in pasted.message
    else:
        assert (live["message"], pasted.message) == (None, shell)


BURIED = """
import os
os.write(2, b"Fortran runtime error: End of file\\n" + b"  a line of some thread's stack\\n" * 500)
os._exit(2)
"""


def test_a_cell_keeps_a_fatal_line_that_long_stacks_follow(shared_kernel, backend):
    shared_kernel.run(f"%%isolate --backend {backend}{BURIED}")
    assert shared_kernel.report()["message"] == "Fortran runtime error: End of file"


def test_a_script_keeps_a_fatal_line_that_long_stacks_follow(tmp_path):
    assert watch(tmp_path, BURIED)[1].message == "Fortran runtime error: End of file"


def test_a_live_crash_names_the_package_with_its_version(shared_kernel):
    shared_kernel.run(
        """
        %%isolate --discard
        import pyarrow
        print(pyarrow.foreign_buffer(16, 8).equals(pyarrow.py_buffer(bytes(8))))
        """
    )
    (only,) = shared_kernel.report()["diagnoses"]
    version = shared_kernel.evaluate("__import__('importlib.metadata').metadata.version('pyarrow')")
    assert f"belongs to pyarrow {version}" in only["evidence"][-1]
    assert "upgrade-pyarrow" in [workaround["id"] for workaround in only["workarounds"]]
