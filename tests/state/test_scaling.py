"""The work of moving many objects grows in step with their number. It is counted in lines run, not in seconds."""

import itertools
import sys
import types

import pytest

from ipytriage.state import Scope, start_in_child, start_in_kernel

from ..support.text import dedented

SETUP = "import argparse, mmap, threading, numpy as np"
MAKERS = [
    "list(np.ones((count, 2)))",
    "[argparse.Namespace(step=step) for step in range(count)]",
    "[threading.Lock() for _ in range(count)]",
    "[mmap.mmap(-1, 1) for _ in range(count)]",
]


def blank_scope():
    module = types.ModuleType("__main__")
    return Scope(module, vars(module), {}, frozenset({"__builtins__"}))


def lines_to_send(maker, count):
    kernel, child, lines = blank_scope(), blank_scope(), itertools.count()
    exec(
        dedented(f"""
            {SETUP}
            count = {count}
            data = {maker}
            """),
        kernel.namespace,
    )

    def trace(*_):
        next(lines)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        kernel_side = start_in_kernel(kernel, "data", {})
        packed = kernel_side.pack(undisturbed=False)
        start_in_child(child, packed)
    finally:
        sys.settrace(previous)
    packed.close()
    kernel_side.rollback()
    assert len(child.namespace["data"]) == count
    return next(lines)


@pytest.mark.parametrize("maker", MAKERS)
def test_each_further_object_costs_the_same(maker):
    _, few, more, most = (lines_to_send(maker, count) for count in (1, 150, 300, 450))
    assert most - more < 1.1 * (more - few)
