"""Restarts a DataLoader's workers in the middle of an epoch.

torch's iterator forgets which indices it has asked its workers for, so they are recorded as it asks. New workers
get the old seed and all those indices again. They then draw the random numbers that the old ones drew, and the
batches that were already handed out are skipped.
"""

from __future__ import annotations

import array
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ..common.logs import log, suppress
from .checks import UnsupportedVersionError, require

_MODULE = "torch.utils.data.dataloader"
_ITERATORS: weakref.WeakSet[Any] = weakref.WeakSet()
_SETTINGS = (
    *("dataset", "num_workers", "prefetch_factor", "in_order", "multiprocessing_context", "worker_init_fn"),
    *("pin_memory", "pin_memory_device", "timeout", "collate_fn", "drop_last", "persistent_workers"),
    *("_dataset_kind", "_IterableDataset_len_called", "_auto_collation"),
)
_ITERATOR_PARTS = (
    *("_sampler_iter", "_index_sampler", "_base_seed", "_num_yielded", "_next_data", "_persistent_workers"),
    *("_shutdown", "_workers", "_worker_pids_set", "_index_queues", "_worker_result_queue"),
)


class _Order:
    """Wraps the sampler's iterator, and records the indices that it gives."""

    def __init__(self, indices: Iterator[Any], loader: Any) -> None:
        self.rest = indices
        self.given: list[Any] = []
        # Only the settings are kept. The loader holds its persistent iterator, so holding it would make a cycle.
        self.settings = {name: getattr(loader, name) for name in _SETTINGS if hasattr(loader, name)}

    def __iter__(self) -> _Order:
        return self

    def __next__(self) -> Any:
        index = kept = next(self.rest)
        if type(index) is list and index and type(index[0]) is int:
            with suppress(TypeError, OverflowError):
                kept = array.array("q", index)
        elif type(index) is list and self.settings["_dataset_kind"] and self.given:
            # For an iterable dataset each index is a list of None, so equal lists can be shared.
            kept = self.given[-1] if len(self.given[-1]) == len(index) else index
        self.given.append(kept)
        return index

    def again(self) -> Iterator[Any]:
        given = (kept.tolist() if type(kept) is array.array else kept for kept in self.given)
        return itertools.chain(given, self.rest)


class _Loader:
    """Stands in for the DataLoader from which an iterator reads its settings as it starts."""

    def __init__(self, iterator: Any, order: _Order, indices: Iterator[Any]) -> None:
        vars(self).update(order.settings, generator=sys.modules["torch"].Generator(), _index_sampler=indices)
        self._iterator, self._seed = iterator, iterator._base_seed

    @property
    def worker_init_fn(self) -> Any:
        """Restore the old seed. torch reads this after it has drawn a seed and before it starts the workers."""
        self._iterator._base_seed = self._seed
        return vars(self)["worker_init_fn"]


def watch() -> None:
    """Record the order of each later epoch that has workers. This does nothing until torch is imported."""
    module = sys.modules.get(_MODULE)
    base, with_workers = (
        getattr(module, f"_{name}DataLoaderIter", None) for name in ("Base", "MultiProcessing")
    )
    reset = getattr(base, "_reset", None)
    if module and reset is None:
        log("torch's DataLoader has no `_reset`, so its workers will not outlive a takeover")
    if base is None or reset is None or getattr(reset, "notes_order", False):
        return

    @functools.wraps(reset)
    def reset_and_note(self: Any, loader: Any, *arguments: Any, **named: Any) -> None:
        reset(self, loader, *arguments, **named)
        if type(self) is with_workers:
            with suppress(
                UnsupportedVersionError
            ):  # The loader still works, but does not outlive a takeover.
                require("torch", self, *_ITERATOR_PARTS)
                require("torch", module, "_utils.signal_handling._remove_worker_pids")
                self._sampler_iter = _Order(self._sampler_iter, loader)
                _ITERATORS.add(self)

    vars(reset_and_note)["notes_order"] = True
    base._reset = reset_and_note


def restart_when_used() -> list[Any]:
    """In a copy of the process, make each running iterator start new workers at its next use. Return them."""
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


def is_persistent(iterator: Any) -> bool:
    """Whether one of those iterators has `persistent_workers`."""
    return bool(iterator._persistent_workers)


def has_persistent_workers(attributes: Mapping[str, Any]) -> bool:
    """Whether the DataLoader with these instance attributes has started its persistent workers."""
    return attributes.get("_iterator") is not None


def forget_dead_workers() -> None:
    """Stop watching dead workers. torch would otherwise raise at each SIGCHLD, in whatever code then runs."""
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


def self_test() -> None:
    from torch.utils.data import DataLoader

    watch()
    loader = DataLoader(range(3), batch_size=None, num_workers=1)
    require("torch", loader, "_iterator")
    iterator = iter(loader)
    first = next(iterator)
    is_restarted = iterator in restart_when_used() and not is_persistent(iterator)
    if not is_restarted or has_persistent_workers(vars(loader)) or [first, *iterator] != [0, 1, 2]:
        raise UnsupportedVersionError.of(
            "torch", "a DataLoader's workers cannot be restarted within an epoch"
        )
