"""Open files. Each side has its own position, so that a cell that dies has not moved the kernel's."""

import gc
import io
import os
import stat
import sys
from dataclasses import dataclass
from typing import Any

from ...common.logs import suppress
from ..packing import DescriptorToken
from .base import CannotTravelError, ChoosingHandler, Handler, Parts, WalkContext
from .opaque import Opaque

NEWLINES = ("", "\n", "\r", "\r\n")
BLOCK = 2**16


def raw_file(obj: object) -> io.FileIO | None:
    with suppress(ValueError):  # It has been detached.
        layer = obj.buffer if isinstance(obj, io.TextIOWrapper) else obj
        layer = layer.raw if isinstance(layer, io.BufferedIOBase) and hasattr(layer, "raw") else layer
        return layer if type(layer) is io.FileIO else None
    return None


def reopen(fd: int) -> int:
    """Open the same file with a position of its own. A pipe, or a file outside Linux, can only be shared."""
    if sys.platform == "linux" and stat.S_ISREG(os.fstat(fd).st_mode):
        import fcntl

        with suppress(OSError):
            own = os.open(
                f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            )
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            return own
    return os.dup(fd)


def _position(obj: Any) -> int | None:
    if not obj.seekable():
        return None
    try:
        return int(obj.tell())
    except OSError:  # A text file that is being iterated over refuses to tell.
        return _find_line_start(obj)


def _find_line_start(text: Any) -> int:
    """Read on until the file can tell again, and then step back over those lines."""
    text.flush()
    ahead, lines = text.buffer.tell(), 0
    while text.buffer.tell() == ahead and text.readline():
        lines += 1
    end, span = text.tell() & (2**64 - 1), BLOCK
    while True:
        start = max(end - span, 0)
        found = os.pread(text.fileno(), end - start, start).splitlines(keepends=True)
        if len(found) > lines or not start:
            return int(text.seek(end - sum(map(len, found[len(found) - lines :]))))
        span *= 4


def _newline(text: Any) -> str | None:
    """The `newline` that a text file was opened with. It has no attribute for that, but holds the value."""
    held = gc.get_referents(text)
    for decoder in (part for part in held if type(part) is io.IncrementalNewlineDecoder):
        state = decoder.getstate()
        decoder.reset()
        translates = "\r" not in decoder.decode("\r\n".encode(text.encoding))
        decoder.setstate(state)
        return None if translates else ""
    return next((part for part in held if type(part) is str and part in NEWLINES), None)


class File(ChoosingHandler):
    def choose(self, obj: object, context: WalkContext) -> Handler:
        if raw_file(obj):
            return self
        return Opaque("a stream that is not a plain file", "Open and close it in one cell.")

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        raw = raw_file(obj)
        assert raw is not None
        text: Parts = ()
        if isinstance(obj, io.TextIOWrapper):
            text = obj.encoding, obj.errors, _newline(obj), obj.line_buffering, obj.write_through
        descriptor = None if obj.closed else DescriptorToken(obj.fileno())
        return (descriptor, raw.name, raw.mode, type(obj.buffer if text else obj), *text)

    def make(self, *recipe: Any) -> object:
        descriptor, name, mode, layer, *text = recipe
        if descriptor and descriptor.fd < 0:
            raise CannotTravelError("one of too many open files", "Close the files that you no longer need.")
        raw = io.FileIO(reopen(descriptor.fd) if descriptor else os.open(os.devnull, os.O_RDWR), mode)
        raw.name = name
        binary = raw if layer is io.FileIO else layer(raw)
        return io.TextIOWrapper(binary, *text) if text else binary

    def contents(self, obj: Any) -> Parts:
        self.flush(obj)
        mode = vars(obj).get("mode")
        return mode, obj.closed, None if obj.closed else _position(obj)

    def fill(self, obj: Any, contents: Parts) -> None:
        mode, closed, position = contents
        if mode:
            obj.mode = mode
        if closed:
            obj.close()
        elif position is not None:
            obj.seek(0, os.SEEK_END)  # Drop the read-ahead buffer, whose bytes the cell may have overwritten.
            obj.seek(position)

    def flush(self, obj: Any) -> None:
        with suppress(OSError, ValueError):  # The file's owner will get the error at its own next write.
            if obj.writable():
                obj.flush()


@dataclass(frozen=True)
class MemoryFile(Handler):
    base: Any

    def make(self, *recipe: Any) -> object:
        made = self.base.__new__(*recipe)
        self.base.__init__(made)
        return made

    def contents(self, obj: Any) -> Parts:
        # The last item of the state is a copy of the attributes.
        return () if obj.closed else self.base.__getstate__(obj)[:-1]

    def fill(self, obj: object, contents: Parts) -> None:
        self.base.__setstate__(obj, (*contents, None)) if contents else self.base.close(obj)
