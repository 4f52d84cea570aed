"""Copies of the GPU's live memory, and of pinned memory, in ordinary memory that a standby inherits.

A copy is brought up to date in place, a piece at a time. A standby keeps the old contents of those pages, as it
does for any other memory.
"""

from __future__ import annotations

import bisect
import itertools
import mmap
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..common.logs import suppress
from ..common.maps import read_maps
from ..compat import torch_cuda
from ..compat.torch_cuda import PIECE, Span
from ..monitor.memory.ceiling import Ceiling
from ..state.memory import address_of, are_equal, prefer_huge_pages, view

_SMALL = 2**16  # Neighbouring blocks below this size share a copy, since each transfer costs a wait.


@dataclass(frozen=True)
class Shortage:
    needed: int
    room: int


class _HostCopy:
    def __init__(self, span: Span) -> None:
        self.memory = memoryview(mmap.mmap(-1, span.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self.checksums: dict[Span, int] = {}  # The checksums of the pieces as they were saved.
        self._start = span.address
        prefer_huge_pages(address_of(self.memory), span.size)

    def of(self, piece: Span) -> memoryview:
        return self.memory[piece.address - self._start : piece.end - self._start]


class Copies:
    """The host copies of the GPU's memory. After `update`, each one that is held is whole and current."""

    def __init__(self) -> None:
        self.pinned: list[Span] = []  # All pinned memory, whether it was saved or not.
        self._copies: dict[Span, _HostCopy] = {}
        self._spans: list[Span] = []  # The keys of `_copies`, in order.

    def find(self, address: int, size: int) -> int | None:
        """Return the address of the copy of this memory, or None if it has none."""
        index = bisect.bisect_right(self._spans, address, key=lambda span: span.address)
        if not index or address + size > (span := self._spans[index - 1]).end:
            return None
        return address_of(self._copies[span].memory) + address - span.address

    def clear(self) -> None:
        self._copies, self._spans = {}, []

    def update(self, limit: int | None, check_again: bool) -> Shortage | None:
        """Bring the copies up to date. Return a Shortage if the host has no room for that.

        With a `limit`, the smallest blocks are saved up to that size, and other copies stay only while they are
        unchanged. `check_again` drops the copies of what another thread has changed meanwhile.
        """
        # `find` sees no copy until the end, so an error leaves none that is half updated.
        copies = self._copies
        self.clear()
        spans = self._live_spans()
        wanted = set(spans) if limit is None else _smallest(spans, limit)
        ceiling = Ceiling.find()
        spare = copies.keys() - wanted
        if spare and _size(spare) > (ceiling.room() or 0):  # The user's own work may need that memory.
            spare = set()
        _keep(copies, wanted | spare.intersection(spans))

        sums = _checksums(wanted | copies.keys())
        _keep(copies, [span for span in copies if span in wanted or _has_sums(span, sums)])
        changed = {span: _changed(span, copies.get(span), sums) for span in wanted | copies.keys()}
        _keep(copies, [span for span in copies if span in wanted or not changed[span]])

        needed = sum(_size(changed[span]) for span in wanted)
        room = _room(ceiling, may_take_all=limit is None) if needed else 0
        shortage = Shortage(needed, room) if needed > room else None
        if shortage:
            _keep(copies, [span for span in copies if not changed[span]])
        for span in () if shortage else wanted:
            copies[span] = copy = copies.get(span) or _HostCopy(span)
            for piece in changed[span]:
                copy.checksums.pop(piece, None)
                _read(piece, copy.of(piece))
            copy.checksums.update({piece: sums[piece] for piece in _pieces(span) if piece in sums})

        if check_again:
            sums = _checksums(copies)
            _keep(copies, [span for span, copy in copies.items() if not _changed(span, copy, sums)])
        self._copies, self._spans = copies, sorted(copies)
        return shortage

    def _live_spans(self) -> list[Span]:
        # The driver gives out pinned memory as shared mappings, and torch keeps no list of them.
        shared = read_maps(os.getpid()).shared()
        self.pinned = [Span(one.start, one.size, None) for one in shared if torch_cuda.is_pinned(one.start)]
        spans: list[Span] = []
        joins = False
        for block in torch_cuda.live_blocks():
            last = spans[-1] if joins and block.size < _SMALL else None
            # One transfer must not cross from one of the driver's allocations into the next.
            if last and last.end == block.address and block.address % torch_cuda.SEGMENT_ALIGNMENT:
                spans[-1] = last._replace(size=last.size + block.size)
            else:
                spans.append(block)
            joins = block.size < _SMALL
        return spans + self.pinned


def _keep(copies: dict[Span, _HostCopy], spans: Iterable[Span]) -> None:
    for span in copies.keys() - set(spans):
        del copies[span]


def _size(spans: Iterable[Span]) -> int:
    return sum(span.size for span in spans)


def _smallest(spans: Iterable[Span], limit: int) -> set[Span]:
    ordered = sorted(spans, key=lambda span: (span.size, span.address))
    totals = itertools.accumulate(span.size for span in ordered)
    return {span for span, total in zip(ordered, totals, strict=True) if total <= limit}


def _room(ceiling: Ceiling, may_take_all: bool) -> int:
    """Return the bytes that copies may take. A cell is stopped one margin below the ceiling, so two are left."""
    room = ceiling.room()
    return 2**63 if room is None else max(0, room - 2 * ceiling.margin) // (1 if may_take_all else 2)


def _pieces(span: Span) -> list[Span]:
    return [Span(at, min(PIECE, span.end - at), span.device) for at in range(span.address, span.end, PIECE)]


def _checksums(spans: Collection[Span]) -> dict[Span, int]:
    """Checksum the pieces, except on a device that is full, or that holds so little that reading it is as quick."""
    sums: dict[Span, int] = {}
    for device in {span.device for span in spans} - {None}:
        pieces = [piece for span in spans if span.device == device for piece in _pieces(span)]
        if _size(pieces) > PIECE:
            with suppress(RuntimeError):  # If the context has died, the reads that follow raise.
                sums.update(zip(pieces, torch_cuda.checksums(pieces), strict=True))
    return sums


def _has_sums(span: Span, sums: dict[Span, int]) -> bool:
    return _pieces(span)[0] in sums


def _changed(span: Span, copy: _HostCopy | None, sums: dict[Span, int]) -> list[Span]:
    pieces = _pieces(span)
    return [piece for piece in pieces if not _is_saved(piece, copy, sums)] if copy else pieces


def _is_saved(piece: Span, copy: _HostCopy, sums: dict[Span, int]) -> bool:
    if piece in sums and piece in copy.checksums:
        return sums[piece] == copy.checksums[piece]
    now = memoryview(bytearray(piece.size))
    _read(piece, now)
    return are_equal(now, copy.of(piece))


def _read(piece: Span, target: memoryview) -> None:
    if piece.device is None:
        target[:] = view(piece.address, piece.size)
    else:
        torch_cuda.read(piece, target)
