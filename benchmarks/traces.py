"""Reading long logs. Run with `python -m benchmarks.traces`."""

import tracemalloc
from functools import partial

from ipytriage import explain
from tests.parsing.pastes import SAMPLES

from .measure import medians, print_ratio, seconds

MB = 10**6
LINE = "[rank1]: 2025-04-12 10:02:11 INFO step 1200 loss 0.4312 lr 3.0e-4 tokens/s 51200\n"


def log(size: int) -> str:
    half = LINE * (size // len(LINE) // 2)
    return half + SAMPLES["gdb"] + half


def peak(text: str) -> float:
    tracemalloc.start()
    assert explain(text).signal == "SIGSEGV"
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most / MB


if __name__ == "__main__":
    texts = log(50 * MB), log(5 * MB), log(5 * MB).replace("\n", " ")
    large, small, one_line = medians(*(partial(seconds, partial(explain, text)) for text in texts), repeats=3)
    print_ratio("50 MB log / 5 MB log, time", large, small, 10)
    print_ratio("50 MB log / 5 MB log, memory", peak(texts[0]), peak(texts[1]), 10, unit="MB")
    print_ratio("One 5 MB line / 5 MB log, time", one_line, small)
