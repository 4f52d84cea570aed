"""What finding a cause costs. Run with `python -m benchmarks.causes [REVISION...]`.

Each revision is a commit of this repository, whose report is timed beside the checkout's.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tests.support.cases import load_case
from tests.support.kernel import Kernel
from tests.support.limits import ROOT, cap_resources

from .measure import cell_seconds, medians, notebook, print_ratio, seconds

HEAP, SEGFAULT = load_case("zoo", "s09_next_word"), load_case("zoo", "s02_offload_params")


def against_valgrind() -> None:
    """valgrind's time is from the cell's first line to its report of the bad write, so imports are left out."""
    with notebook(HEAP.source("setup")) as kernel:
        kernel.run(f"%%isolate\n{HEAP.source('isolate')}")
        ours = medians(partial(seconds, partial(kernel.ok, "%triage locate --yes")), repeats=1)[0]
        assert kernel.report()["cause"]["source"].startswith("lib.histogram_add(")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "cell.py")
        mark = "import sys; print('cell begins', file=sys.stderr, flush=True)"
        script.write_text(f"{HEAP.source('setup')}\n{mark}\n{HEAP.source('isolate')}")
        command = ["valgrind", "-q", "--undef-value-errors=no", sys.executable, script]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, preexec_fn=cap_resources, **pipes) as process:

            def until(words: str) -> None:
                assert any(words in line for line in process.stderr), f"valgrind never said {words!r}."

            start = seconds(partial(until, "cell begins"))
            cell = seconds(partial(until, "histogram_add"))
            process.kill()
    print_ratio("locate / valgrind, from its start", ours, start + cell, 0.2)
    print_ratio("locate / valgrind, from the cell's first line", ours, cell)


@contextlib.contextmanager
def kernel_of(source: Path) -> Iterator[Kernel]:
    with (
        tempfile.TemporaryDirectory(prefix="kernel") as folder,
        contextlib.closing(Kernel(folder, PYTHONPATH=source)) as kernel,
    ):
        kernel.ok(f"%load_ext ipytriage\nimport ipytriage\n{SEGFAULT.source('setup')}")
        assert kernel.evaluate("ipytriage.__file__").startswith(str(source))
        kernel.run("%config TriageMagics.protect = False")  # The timer's own cell needs no standby.
        yield kernel


def crash_seconds(kernel: Kernel) -> float:
    return cell_seconds(kernel, f"%%isolate\n{SEGFAULT.source('isolate')}", finishes=False)


def first_crash(source: Path) -> float:
    with kernel_of(source) as kernel:
        return crash_seconds(kernel)


def against_revision(revision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", revision, "ipytriage"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "ipytriage"], check=True)
        sources = ROOT, Path(folder)
        firsts = medians(*(partial(first_crash, source) for source in sources), repeats=5)
        print_ratio(f"Torch segfault, a kernel's first / {revision}", *firsts, 1.5)
        with kernel_of(sources[0]) as ours, kernel_of(sources[1]) as theirs:
            later = medians(partial(crash_seconds, ours), partial(crash_seconds, theirs), repeats=11)
        print_ratio(f"Torch segfault, a kernel's later / {revision}", *later, 1.5)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        against_revision(name)
    against_valgrind()
