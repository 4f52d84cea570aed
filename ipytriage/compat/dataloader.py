"""Restarts a DataLoader's workers in the middle of an epoch.

torch's iterator forgets which items it has asked for, so they are noted as it asks. New workers get the old
seed and all those items again. They then draw the random numbers that the old ones drew, and the batches
that were already handed out are skipped.
"""

from __future__ import annotations

import array
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ..common.logs import suppress

_MODULE = "torch.utils.data.dataloader"
_ITERATORS: weakref.WeakSet[Any] = weakref.WeakSet()
_SETTINGS = (
    *("dataset", "num_workers", "prefetch_factor", "in_order", "multiprocessing_context", "worker_init_fn"),
    *("pin_memory", "pin_memory_device", "timeout", "collate_fn", "drop_last", "persistent_workers"),
    *("_dataset_kind", "_IterableDataset_len_called", "_auto_collation"),
)


class _Order:
    """Stands in for the sampler's iterator, and remembers what that gave."""

    def __init__(self, indices: Iterator[Any], loader: Any) -> None:
        self.rest = indices
        self.given: list[Any] = []
        # The loader itself holds a persistent iterator, which would then keep both alive.
        self.settings = {name: getattr(loader, name) for name in _SETTINGS if hasattr(loader, name)}

    def __iter__(self) -> _Order:
        return self

    def __next__(self) -> Any:
        index = kept = next(self.rest)
        if type(index) is list and index and type(index[0]) is int:
            with suppress(TypeError, OverflowError):
                kept = array.array("q", index)
        elif type(index) is list and self.settings["_dataset_kind"] and self.given:
            kept = self.given[-1] if len(self.given[-1]) == len(index) else index  # It holds only None.
        self.given.append(kept)
        return index

    def again(self) -> Iterator[Any]:
        given = (kept.tolist() if type(kept) is array.array else kept for kept in self.given)
        return itertools.chain(given, self.rest)


class _Loader:
    """What an iterator reads from its loader as it starts."""

    def __init__(self, iterator: Any, order: _Order, indices: Iterator[Any]) -> None:
        vars(self).update(order.settings, generator=sys.modules["torch"].Generator(), _index_sampler=indices)
        self._iterator, self._seed = iterator, iterator._base_seed

    @property
    def worker_init_fn(self) -> Any:
        """This is read after the iterator has drawn a seed, and before it starts the workers."""
        self._iterator._base_seed = self._seed
        return vars(self)["worker_init_fn"]


def watch() -> None:
    """From now on, note the order of each epoch that has workers. It does nothing until torch is imported."""
    module = sys.modules.get(_MODULE)
    base, with_workers = (
        getattr(module, f"_{name}DataLoaderIter", None) for name in ("Base", "MultiProcessing")
    )
    if base is None or with_workers is None or getattr(base._reset, "notes_order", False):
        return
    reset = base._reset

    @functools.wraps(reset)
    def reset_and_note(self: Any, loader: Any, *arguments: Any, **named: Any) -> None:
        reset(self, loader, *arguments, **named)
        if type(self) is with_workers:
            self._sampler_iter = _Order(self._sampler_iter, loader)
            _ITERATORS.add(self)

    vars(reset_and_note)["notes_order"] = True
    base._reset = reset_and_note


def restart_when_used() -> list[Any]:
    """For a copy of the process that owned the workers. Returns the iterators that will get new ones."""
    running = [iterator for iterator in _ITERATORS if not iterator._shutdown]
    for iterator in running:
        iterator._shutdown = True
        _stop_watching_workers(iterator)
        if done := getattr(iterator, "_pin_memory_thread_done_event", None):
            done.set()
        for queue in (*iterator._index_queues, iterator._worker_result_queue):
            queue.cancel_join_thread()
            queue.close()
        own = weakref.ref(iterator)
        iterator._next_data = functools.partial(_go_on, own)
        iterator._reset = functools.partial(_start_epoch, own)
    return running


def forget_dead_workers() -> None:
    """After a cell has failed of one. torch would raise again, in any later code, at each SIGCHLD."""
    for iterator in list(_ITERATORS):
        if not iterator._shutdown and any(worker.exitcode for worker in iterator._workers):
            _stop_watching_workers(iterator)


def _stop_watching_workers(iterator: Any) -> None:
    if iterator._worker_pids_set:
        sys.modules[_MODULE]._utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def _restart(iterator: Any, indices: Iterator[Any]) -> None:
    del iterator._next_data, iterator._reset
    sampler = iterator._index_sampler
    type(iterator).__init__(iterator, _Loader(iterator, iterator._sampler_iter, indices))
    iterator._index_sampler = sampler


def _go_on(own: weakref.ref[Any]) -> Any:
    iterator: Any = own()
    finished = iterator._num_yielded
    _restart(iterator, iterator._sampler_iter.again())
    for _ in range(finished):
        next(iterator)
    return iterator._next_data()


def _start_epoch(own: weakref.ref[Any], *arguments: Any, **named: Any) -> None:
    iterator: Any = own()
    _restart(iterator, iter(()))
    iterator._reset(*arguments, **named)
