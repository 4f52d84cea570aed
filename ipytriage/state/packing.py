"""A message and its large buffers, packed so that they outlive the process that packed them."""

import io
import marshal
import mmap
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..common.logs import suppress
from .memory import Host, OtherMemory, address_of, prefer_huge_pages
from .scope import StateError

Progress = Callable[[str], None]

INLINE_LIMIT = 2**20
FETCHED = 4 * 2**20  # From this size, a buffer is quicker to fetch from the sender than to write to a file.
MAX_DESCRIPTORS = 150
PROGRESS_INTERVAL = 0.5
ALIGNMENT = 64
STEP = 16 * 2**20


@dataclass(frozen=True)
class Outgoing:
    """Bytes to send. They are read only while the message is packed, and arrive as `Stored`."""

    size: int
    chunks: Callable[[], Iterable[memoryview]]
    address: int | None = None  # The bytes' address, if the receiver may fetch them itself.


@dataclass(frozen=True)
class Bulk:
    """Containers of plain values. They are read only while the message is packed, and arrive as a list."""

    objects: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return marshal.loads, (marshal.dumps(self.objects),)  # marshal is four times as quick as pickle.
        except ValueError:  # marshal refuses a string of 2 GiB or more.
            return list, (self.objects,)


@dataclass(frozen=True)
class Stored:
    """Bytes that have arrived."""

    buffers: "ReceivedBuffers"
    offset: int
    size: int

    def view(self) -> memoryview:
        return self.buffers.view[self.offset : self.offset + self.size]


@dataclass(frozen=True)
class DescriptorToken:
    """An open file descriptor, or -1 if it could not be carried. The message owns the one that arrives."""

    fd: int


@dataclass(frozen=True)
class _Envelope:
    message: bytes
    inline: bytes
    size: int  # The total size of the buffers that are inline or in the last descriptor.
    descriptors: int
    sender: int  # The sender's pid. The first descriptor reads its memory, if there is anything to fetch.
    # Each buffer's offset in the receiver's copy, its address in the sender, and its size.
    to_fetch: list[tuple[int, int, int]]


@dataclass
class PackedMessage:
    """A pickled message, and the descriptors that must be sent along with it."""

    data: bytes
    fds: tuple[int, ...] = ()
    kept: object = None  # The sender keeps here what it must not free yet, and the receiver what it fetched.

    def fetch(self, progress: Progress | None = None) -> None:
        """Copy the largest buffers out of the sender, which must wait until this returns or raises OSError."""
        envelope: _Envelope = pickle.loads(self.data)
        if not envelope.to_fetch:
            return
        total = envelope.to_fetch[-1][0] + envelope.to_fetch[-1][2]
        Host.require(total)
        staged = memoryview(mmap.mmap(-1, total, flags=mmap.MAP_PRIVATE))
        prefer_huge_pages(address_of(staged), total)
        sender, meter = OtherMemory(envelope.sender, self.fds[0]), Meter(progress, "Copying", total)
        for offset, address, size in envelope.to_fetch:
            for at in range(0, size, STEP):
                sender.copy(address + at, staged[offset + at : offset + min(at + STEP, size)])
                meter.advance(min(STEP, size - at))
        self.kept = staged

    def close(self) -> None:
        fds, self.fds, self.kept = self.fds, (), None
        for fd in fds:
            os.close(fd)


class Meter:
    """Says how far a transfer has come, once it has lasted long enough to be noticed."""

    def __init__(self, progress: Progress | None, verb: str, total: int) -> None:
        self._progress, self._verb, self._total = progress if total > INLINE_LIMIT else None, verb, total
        self._done = 0
        self._last = time.monotonic()

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress and time.monotonic() - self._last > PROGRESS_INTERVAL:
            self._last = time.monotonic()
            self._progress(f"{self._verb} {self._done >> 20:,} of {self._total >> 20:,} MiB")


def no_room(size: int, error: BaseException) -> StateError:
    return StateError(
        f"There is no room for a copy of the cell's data ({size >> 20:,} MiB): "
        f"{getattr(error, 'strerror', None) or error}. "
        "Delete the variables that you no longer need, or run the cell without %%isolate."
    )


def pack(
    message: object, progress: Progress | None = None, sender: OtherMemory | None = None
) -> PackedMessage:
    """Pickle a message of plain data, with the buffers and descriptors in it carried out of band.

    If `sender` is this process's memory, the largest buffers stay where they are for `PackedMessage.fetch`.
    """
    stream = io.BytesIO()
    pickler = _Packer(stream, sender)
    pickler.dump(message)
    chunks = _padded_chunks(pickler.buffers)
    inline, fds = b"", list[int]()
    try:
        fds.extend(os.dup(fd) for fd in pickler.descriptors)
        if pickler.size <= INLINE_LIMIT:
            inline = b"".join(bytes(chunk) for chunk in chunks)
        else:
            Host.require(pickler.size)
            fds.append(_anonymous_file())
            _write(fds[-1], chunks, Meter(progress, "Copying", pickler.size))
    except BaseException as error:
        PackedMessage(b"", tuple(fds)).close()
        if isinstance(error, OSError | MemoryError):
            raise no_room(pickler.size, error) from error
        raise
    envelope = _Envelope(stream.getvalue(), inline, pickler.size, len(fds), os.getpid(), pickler.to_fetch)
    return PackedMessage(pickle.dumps(envelope), tuple(fds))


class ReceivedBuffers:
    """Buffers that have arrived. They stay valid after the message is closed."""

    def __init__(self, source: Any, size: int = 0) -> None:
        """`source` is a buffer, or a file's descriptor."""
        self.file = io.FileIO(os.dup(source)) if isinstance(source, int) else None
        self._mapping = mmap.mmap(source, size, access=mmap.ACCESS_READ) if self.file else None
        self.view = memoryview(source if self._mapping is None else self._mapping)

    def close(self) -> None:
        if self.file and self._mapping:
            self.file.close()
            # A slice that is still held somewhere keeps the mapping until it is collected.
            with suppress(BufferError):
                self.view.release()
                self._mapping.close()


def unpack(packed: PackedMessage, progress: Progress | None = None) -> tuple[Any, ReceivedBuffers, Meter]:
    """Read a whole message. None of the user's objects is made or changed yet."""
    try:
        envelope: _Envelope = pickle.loads(packed.data)
        if envelope.descriptors != len(packed.fds) or (envelope.to_fetch and packed.kept is None):
            raise ValueError("a part of it is missing")
        buffers = ReceivedBuffers(
            packed.fds[-1] if envelope.size > len(envelope.inline) else envelope.inline, envelope.size
        )
        meter = Meter(progress, "Loading", envelope.size + sum(size for *_, size in envelope.to_fetch))
        message = _Unpacker(
            envelope.message, (buffers, ReceivedBuffers(packed.kept or b"")), packed.fds
        ).load()
        return message, buffers, meter
    except Exception as error:
        raise StateError(
            f"The cell's data arrived damaged ({error}), so nothing was changed. Run the cell again."
        ) from error


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, sender: OtherMemory | None) -> None:
        super().__init__(stream, protocol=5)
        self.buffers: list[tuple[int, Outgoing]] = []
        self.to_fetch: list[tuple[int, int, int]] = []
        self.descriptors = [sender.fd] if sender else []
        self.size = self._fetched = 0
        self._can_fetch = sender is not None

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Outgoing) and self._can_fetch and obj.address and obj.size >= FETCHED:
            self.to_fetch.append((self._fetched, obj.address, obj.size))
            self._fetched += obj.size
            return Stored, (True, self.to_fetch[-1][0], obj.size)
        if isinstance(obj, Outgoing):
            offset = self.size + -self.size % ALIGNMENT
            self.buffers.append((offset, obj))
            self.size = offset + obj.size
            return Stored, (False, offset, obj.size)
        if isinstance(obj, DescriptorToken):
            if len(self.descriptors) == MAX_DESCRIPTORS:
                return DescriptorToken, (-1,)
            self.descriptors.append(obj.fd)
            return DescriptorToken, (len(self.descriptors) - 1,)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(
        self, data: bytes, buffers: tuple[ReceivedBuffers, ReceivedBuffers], fds: tuple[int, ...]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._makers: dict[str, Callable[..., object]] = {
            Stored.__name__: lambda fetched, offset, size: Stored(buffers[fetched], offset, size),
            DescriptorToken.__name__: lambda index: DescriptorToken(fds[index] if index >= 0 else -1),
        }

    def find_class(self, module: str, name: str) -> Any:
        return (module == __name__ and self._makers.get(name)) or super().find_class(module, name)


def _padded_chunks(buffers: list[tuple[int, Outgoing]]) -> Iterable[memoryview]:
    end = 0
    for offset, buffer in buffers:
        yield memoryview(bytes(offset - end))
        yield from buffer.chunks()
        end = offset + buffer.size


def _anonymous_file() -> int:
    # A memfd is not limited by the size of /dev/shm, which is 64 MB in Docker.
    if hasattr(os, "memfd_create"):
        with suppress(OSError):
            return os.memfd_create("ipytriage")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _write(fd: int, chunks: Iterable[memoryview], meter: Meter) -> None:
    with open(fd, "wb", buffering=2**18, closefd=False) as file:
        for chunk in chunks:
            file.write(chunk)
            meter.advance(len(chunk))
