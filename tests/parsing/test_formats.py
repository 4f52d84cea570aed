"""What each form of trace is read as."""

import random

import pytest

from ipytriage import explain
from ipytriage.parsing import MAX_SIZE, TraceTooLarge, read

from .pastes import SAMPLES, places

pytestmark = pytest.mark.quick

# The outcome, the signal, the culprit's innermost function, and the first family.
EXPECTED = {
    "c10": ("crashed", "SIGABRT", "c10::Error::Error", "cuda-illegal-access"),
    "colab": ("raised", None, "forward", "cuda-oom"),
    "colab_log": ("crashed", "SIGABRT", None, "heap-corruption"),
    "dmesg": ("crashed", "SIGSEGV", None, "segfault"),
    "faulthandler": ("crashed", "SIGSEGV", "_conv_forward", "segfault"),
    "gdb": ("crashed", "SIGSEGV", "at::native::gather_rows", "segfault"),
    "gdb_core": ("crashed", "SIGABRT", "__GI_raise", "heap-corruption"),
    "gdb_threads": ("interrupted", "SIGINT", "do_futex_wait", "collective-hang"),
    "glibc": ("crashed", "SIGABRT", None, "heap-corruption"),
    "glog": ("crashed", "SIGSEGV", "table::Cursor::next", "segfault"),
    "ipython": ("raised", None, "cross_entropy", "cuda-assert"),
    "lldb": ("crashed", "SIGSEGV", "__kmp_fork_barrier", "openmp-conflict"),
    "macos": ("crashed", "SIGSEGV", "objc_msgSend", "mps"),
    "nccl": ("hung", None, None, "collective-hang"),
    "py_spy": ("hung", None, "all_reduce", "collective-hang"),
    "rich": ("raised", None, None, "fork-unsafe"),
    "sanitizer": ("crashed", "SIGABRT", "table::Cursor::next", "heap-corruption"),
    "slurm": ("killed", "SIGKILL", None, "host-oom"),
    "torchrun": ("killed", "SIGKILL", None, "host-oom"),
    "traceback": ("raised", "SIGBUS", "_try_get_data", "shared-memory"),
    "vscode": ("crashed", "SIGABRT", None, "openmp-conflict"),
    "windows": ("crashed", "SIGSEGV", "load_tensor", "segfault"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_sample(name):
    outcome, signal, function, family = EXPECTED[name]
    report = explain(SAMPLES[name])
    assert (report.outcome, report.signal, report.diagnoses[0].family) == (outcome, signal, family)
    assert function is None or places(report.culprit)[0].startswith(function)


@pytest.mark.parametrize(
    ("text", "signal"),
    [
        ("Process finished with exit code 139 (interrupted by signal 11: SIGSEGV)", "SIGSEGV"),
        ("exitcode: -6", "SIGABRT"),
        ("exit code 137", "SIGKILL"),
        ("Process finished with exit code -1073741819 (0xC0000005)", "SIGSEGV"),
        ("ExitCode: 3221225477", "SIGSEGV"),
        ("Illegal instruction (core dumped)", "SIGILL"),
    ],
)
def test_a_bare_exit_code(text, signal):
    assert read(text).signal == signal


@pytest.mark.parametrize(
    "text", ["", "hello", "UserWarning: x is deprecated", "Breakpoint 1, main () at a.c:3", "ValueError: 139"]
)
def test_nothing_wrong_gets_no_diagnosis(text):
    assert explain(text).diagnoses == ()


def test_too_much_is_refused():
    with pytest.raises(TraceTooLarge):
        read(bytes(MAX_SIZE + 1))


@pytest.mark.parametrize("seed", range(4))
def test_fuzz(seed):
    """Lines that are cut, joined or stretched to thousands of characters still give a report that can be saved."""
    rng = random.Random(seed)
    lines = [line for text in SAMPLES.values() for line in text.splitlines()]

    def damaged(line):
        start, end = sorted(rng.randrange(len(line) + 1) for _ in range(2))
        piece = line[start:end]
        return rng.choice(
            [
                line,
                line,
                line[:start] + line[end:],
                line[:start] + piece[:3] * rng.choice([20, 20, 20, 20, 3000]) + line[end:],
                piece + rng.choice(lines),
            ]
        )

    for _ in range(60):
        start = rng.randrange(len(lines))
        report = explain("\n".join(map(damaged, lines[start : start + rng.randrange(1, 25)])))
        assert type(report).from_dict(report.to_dict()) == report
