"""The bytes of a block in a message: all of them, the pieces that changed, or where the kernel has them."""

import bisect
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .memory import CHUNK, Block, OtherMemory, are_equal, prefer_huge_pages
from .packing import STEP, Meter, Outgoing, Stored


@dataclass(frozen=True)
class Pieces:
    pieces: tuple[tuple[int, Any], ...]  # Each piece's start, and its Outgoing or Stored bytes.


@dataclass(frozen=True)
class InKernel:
    """The block's bytes are still in the kernel, and the child reads them from there."""

    address: int
    size: int


@dataclass(frozen=True)
class Inside:
    """The block is part of another object's, as a tensor made by `from_numpy` is."""

    owner: int  # The owner is given by its number in the graph.
    offset: int
    size: int


Payload = Pieces | InKernel | Inside | None


def pieces_of(block: Block, ranges: Iterable[tuple[int, int]] | None = None) -> Pieces:
    def chunks(start: int, stop: int) -> Iterator[memoryview]:
        return (block.read(at, min(at + STEP, stop)) for at in range(start, stop, STEP))

    def piece(start: int, stop: int) -> tuple[int, Outgoing]:
        address = block.address + start if block.on_host and not block.borrowed else None
        return start, Outgoing(stop - start, functools.partial(chunks, start, stop), address)

    return Pieces(tuple(piece(*span) for span in ([(0, block.size)] if ranges is None else ranges)))


def load(block: Block, payload: Payload, kernel: OtherMemory | None, meter: Meter) -> None:
    spans: Iterable[tuple[int, Any]] = [(0, payload)] if isinstance(payload, InKernel) else ()
    for start, source in payload.pieces if isinstance(payload, Pieces) else spans:
        if start + source.size > block.size:
            raise ValueError("its memory has another size on this side")
        if block.on_host and not block.borrowed and source.size == block.size:
            prefer_huge_pages(block.address, block.size)
        for at in range(0, source.size, STEP):
            with block.writing(start + at, start + min(at + STEP, source.size)) as target:
                _copy(source, at, target, kernel)
                meter.advance(len(target))


def _copy(source: Stored | InKernel, at: int, target: memoryview, kernel: OtherMemory | None) -> None:
    if isinstance(source, InKernel):
        assert kernel is not None
        kernel.copy(source.address + at, target)
    # Reading the file is faster than faulting in its mapping.
    elif source.buffers.file and len(target) >= CHUNK and hasattr(os, "preadv"):
        os.preadv(source.buffers.file.fileno(), [target], source.offset + at)
    else:
        target[:] = source.view()[at : at + len(target)]


class Comparer:
    """Finds what a cell changed in a block, by its bytes."""

    def __init__(self, kernel: OtherMemory | None) -> None:
        self._kernel = kernel

    @functools.cached_property
    def _scratch(self) -> memoryview:
        return memoryview(bytearray(CHUNK))

    def changes(self, block: Block, original: Stored | InKernel) -> Pieces | None:
        if block.external or not block.size:
            return None
        if original.size != block.size:
            return pieces_of(block)
        ranges: list[tuple[int, int]] = []
        for start in range(0, block.size, CHUNK):
            stop = min(start + CHUNK, block.size)
            if self._is_same(block, original, start, stop):
                continue
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, stop))
        return pieces_of(block, ranges) if ranges else None

    def _is_same(self, block: Block, original: Stored | InKernel, start: int, stop: int) -> bool:
        if isinstance(original, Stored):
            return are_equal(block.read(start, stop), original.view()[start:stop])
        assert self._kernel is not None
        try:
            self._kernel.copy(original.address + start, self._scratch[: stop - start])
        except OSError:
            return False
        return are_equal(block.read(start, stop), self._scratch[: stop - start])


class Owners:
    """Tells which block a borrowed one lies in."""

    def __init__(self, blocks: Iterable[tuple[int, Block]]) -> None:
        on_host = ((number, block) for number, block in blocks if block.on_host and block.size)
        self._outermost: list[tuple[int, Block]] = []
        end = 0
        for number, block in sorted(
            on_host, key=lambda item: (item[1].address, -item[1].size, item[1].borrowed)
        ):
            if block.address + block.size > end:
                end = block.address + block.size
                self._outermost.append((number, block))

    def of(self, number: int, block: Block) -> Inside | None:
        index = bisect.bisect_right(self._outermost, block.address, key=lambda item: item[1].address)
        if not index or not block.on_host or not block.size:
            return None
        owner, outer = self._outermost[index - 1]
        offset = block.address - outer.address
        return (
            Inside(owner, offset, block.size)
            if owner != number and offset + block.size <= outer.size
            else None
        )
