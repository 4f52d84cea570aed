"""The sample traces, and what of a report to compare."""

from dataclasses import replace
from pathlib import Path

SAMPLES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted((Path(__file__).parent / "samples").glob("*.txt"))
}


def places(thread):
    """Each frame as `function@line`, or as its function alone."""
    return [f"{frame.function}@{frame.line}" if frame.line else frame.function for frame in thread.frames]


def findings(report):
    """A report less the things that a prefix may rightly add, and the lines that are only quoted."""
    threads = tuple(replace(thread, rank=None, pid=None) for thread in report.threads)
    return replace(report, threads=threads, rank=None, output=())
