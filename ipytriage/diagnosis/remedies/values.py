"""Remedies for a bad value or a bad item, and libraries' checking modes."""

from ..remedy import Remedy
from ..rewrites import items, native
from ..rewrites.settings import run_first

COPY_FIRST = Remedy(
    "copy-first",
    "Work on a copy",
    "fixes",
    "One copy, and the original no longer sees the changes.",
    native.copy_first,
)
COPY_ON_WRITE = Remedy(
    "copy-on-write",
    'Map the file copy-on-write (mmap_mode="c")',
    "fixes",
    "Each page that is written to takes memory. The file stays as it is.",
    native.copy_on_write,
)
BOUNDS_CHECK = Remedy(
    "numba-bounds-check",
    "Have numba check every index (NUMBA_BOUNDSCHECK=1)",
    "reveals",
    "The functions are compiled again, and run more slowly.",
    env={"NUMBA_BOUNDSCHECK": "1"},
)
ANOMALY = Remedy(
    "anomaly-mode",
    "Stop at the first NaN in backward(), and name the operation (anomaly mode)",
    "reveals",
    "Training is several times slower.",
    run_first("torch", "torch.autograd.set_detect_anomaly(True)"),
    when=lambda facts: facts.code.mentions(r"\.backward\("),
)
SKIP_ITEM = Remedy(
    "skip-item", "Skip the bad item", "avoids", "Another item may be bad too.", items.skip_item
)
REPLACE_ITEM = Remedy(
    "replace-item",
    "Skip the bad item, and use its neighbour in its place",
    "avoids",
    "The neighbour counts twice, and another item may be bad too.",
    items.replace_item,
)
LIST_ITEMS = Remedy(
    "list-bad-items",
    "List all such items, by trying each one in a process of its own",
    "reveals",
    "One pass over the data, whose results are dropped. It cannot use CUDA.",
    items.list_items,
)
