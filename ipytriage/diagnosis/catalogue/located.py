"""Causes that `%triage locate` has found by re-running the cell."""

from dataclasses import replace

from ...report import CauseKind
from ..entry import Depth, Entry, Finding, LiveExample, Rule, found
from ..facts import Facts
from ..remedies import native, values
from .values import JIT_EXAMPLE


def _located(kind: CauseKind, takes_family: bool = False) -> Rule:
    def rule(facts: Facts) -> Finding | None:
        cause = facts.report.cause
        if cause is None or cause.kind != kind or cause.found_by != "re-run":
            return None
        basis = facts.death or "A re-run failed in the same way"
        return found("certain", basis, facts.stack.where, takes_family=takes_family)

    return rule


def _checked(facts: Facts) -> Finding | None:
    if not (facts.report.cause and facts.report.cause.found_by == "check"):
        return None
    return found("certain", facts.death or facts.stack.where, takes_family=True)


ENTRIES = (
    Entry(
        "heap-writer",
        "heap-corruption",
        Depth.LOCATED,
        "The heap was damaged earlier than the crash, and a re-run found where",
        "The allocator's records were checked between the lines of your code. The line that crashed only came "
        "across the damage.",
        _located("heap"),
        LiveExample(
            "import ctypes\nlibc = ctypes.CDLL(None)\nlibc.calloc.restype = ctypes.POINTER(ctypes.c_long)\n"
            "counts = libc.calloc(300, 8)\nfor label in (7, -1, 3):\n    counts[label] += 2\nlibc.free(counts)",
            locate=True,
        ),
        next_step="Check the indices, lengths and pointers that this line gives to native code, at the values shown.",
    ),
    Entry(
        "refcount-drain",
        "refcount",
        Depth.LOCATED,
        "One line gives up references that it does not own",
        "Native code that it calls lowers an object's reference count without a reference being dropped, typically "
        "by returning an object without Py_INCREF. The object is freed while it is in use.",
        _located("refcount"),
        LiveExample(
            "import ctypes\nblock = bytes(2**26)\nowners = [block] * 5\nfor step in range(50):\n"
            "    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(id(block)))\n    owners[0][0]",
            locate=True,
        ),
        (native.RESUME,),
        "Upgrade or fix the extension that this line calls. A `restype` of `py_object` takes over a reference.",
    ),
    Entry(
        "bad-item",
        "segfault",
        Depth.LOCATED,
        "One item makes the cell fail",
        "Other items pass, and this one fails when it is run alone. So loading in the main process would not help.",
        _located("item", takes_family=True),
        LiveExample(
            "import ctypes\nnames = [b'a', b'b', 16, b'd']\nfor name in names:\n    ctypes.string_at(name)",
            locate=True,
        ),
        (values.SKIP_ITEM, values.REPLACE_ITEM, values.LIST_ITEMS),
        "Look at how the item differs from the others, and repair or drop it where the data is made.",
    ),
    Entry(
        "check-failed",
        "segfault",
        Depth.LOCATED,
        "The library's own check names the error",
        "The cell was run again with a checking mode switched on, which is off by default because it is slow.",
        _checked,
        replace(JIT_EXAMPLE, locate=True),
        next_step="Correct the index or the value at the line shown.",
    ),
)
