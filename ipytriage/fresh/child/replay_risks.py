"""The notices for a replayed retry that may differ from an unbroken run, and the checksums that detect some."""

import os
import pickle
import sys
import types
import zlib
from collections.abc import Iterable
from typing import Any

from IPython.core.error import InputRejected

from ...common.logs import log_exception, suppress
from ...errors import BriefError
from ...report import Notice

UNKNOWN = 0  # The checksum of an item that cannot be pickled.
_MOST_BYTES = 2**20
_MOST_ELEMENTS = 1024

OR_USE_FORK = ", or use `--backend fork`"  # With CUDA, `fork` replays too, so its notices leave this out.
RAN_AGAIN = (
    "On its way back to the resumable() loop, the retry ran code again that changes your objects. Put that code "
    "in a statement of its own before the loop, or make the loop that it is in resumable() too."
)
WRAPPED = (
    "The retry skipped items that the code around resumable() did not see. Use it in a for statement, as the "
    "outermost call: `for a, b in resumable(zip(x, y))`."
)
TURN_REPEATED = (
    "The last checkpoint was a plain checkpoint() within a statement, so the retry did again what the cell had "
    "done since the checkpoint before. Leave a loop's checkpoints to resumable()."
)
NOT_REACHED = "The retry did not come back to the resumable() loop, so that loop's other items did not run."
ITEM_LOST = (
    "The retry could not get the unfinished item back from the iterator that an outer resumable() was given. "
    "Give it a list or a range."
)
ITERATOR_RESTARTED = (
    "`{}` could not be kept at its position, so the retry made it anew. Give it to resumable() instead of "
    "calling next()."
)
WORKERS_RESTARTED = (
    "The retry started a DataLoader's persistent workers anew. The order of the batches is the same, but any "
    "random numbers that the dataset itself draws are not. With persistent_workers=False they are."
)
BLOCK_LEFT_OPEN = (
    "The cell died after a checkpoint inside {}, so that block never ended. What it switched on or opened may "
    "still be so, even after a retry, and is yours to undo. Put the block inside the loop, or use `--backend fork`."
)
OTHER_ITEMS = (
    "Made again, the iterable of resumable() gave other items than before, so the retry may have skipped or "
    "repeated some. Give it a list, or use `--backend fork`."
)
ITEMS_UNCHECKED = (
    "The retry could not check that the items that it skipped were the finished ones, since they cannot be "
    "pickled. Give resumable() a list, or use `--backend fork`."
)
SKIPPING_CHANGED = (
    "Skipping the finished items changed your objects, as taking from a queue does, so some items may be lost. "
    "Give resumable() a list, or use `--backend fork`."
)


class RetryRefusedError(BriefError, InputRejected):
    """A retry would have emptied a file. IPython lets an AST transformer raise only an InputRejected."""

    @classmethod
    def before(cls, action: str) -> "RetryRefusedError":
        return cls(
            f"The retry was stopped, because on its way back to the checkpoint it would {action} again, and so "
            "erase what the cell has written. The last checkpoint's variables are kept. Open the file in an "
            "earlier cell, or for each item in append mode, or use `--backend fork`."
        )


def notices(texts: Iterable[str]) -> tuple[Notice, ...]:
    return tuple(Notice("resumed-inexactly", (), text) for text in dict.fromkeys(texts))


def slow_checkpoints(count: int, seconds: float) -> Notice:
    text = (
        f"{count:,} checkpoints took {seconds:.0f} s. On the fresh back end each one copies all that the cell has "
        "changed so far. Take fewer with `resumable(items, every=60)`, or use `--backend fork`."
    )
    return Notice("slow-checkpoints", (), text)


def checksum(item: object) -> int:
    """Return a number that is the same for an equal item in another process, or UNKNOWN."""
    total = _Total()
    try:
        with suppress(_EnoughError):
            _Sampler(total).dump(item)
    except Exception as error:  # An item's own pickling methods can raise anything.
        log_exception(error)
        return UNKNOWN
    return total.crc or UNKNOWN + 1


class _EnoughError(Exception):
    """The rest of a large item is not worth reading."""


class _Total:
    """A file that keeps only the CRC of its first bytes."""

    def __init__(self) -> None:
        self.crc, self._left = 0, _MOST_BYTES

    def write(self, data: Any) -> None:
        part = pickle.PickleBuffer(data).raw()[: self._left]
        self.crc, self._left = zlib.crc32(part, self.crc), self._left - len(part)
        if not self._left:
            raise _EnoughError


class _Sampler(pickle.Pickler):
    """A pickler whose output is only checksummed. It leaves out what differs between processes."""

    def __init__(self, total: _Total) -> None:
        super().__init__(total, protocol=5)
        self.fast = True  # With a memo, equal strings would pickle differently from identical ones.

    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        if isinstance(obj, type | types.FunctionType):
            return str, (obj.__qualname__,)
        if isinstance(obj, os.PathLike):
            return str, (os.fspath(obj),)
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
            # A tensor's own pickle holds an address, and the whole storage of a view.
            sample = obj.detach().flatten()[:: obj.numel() // _MOST_ELEMENTS + 1]
            return str, (tuple(obj.shape), sample.tolist())
        return NotImplemented
