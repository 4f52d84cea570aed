"""The kernel's end of a child's stdout and stderr."""

import codecs
import os
import sys
import time
from collections.abc import Callable, Sequence

from ..common.fatal_lines import last_lines
from ..report import Notice

NAMES = ("stdout", "stderr")
PIPE_SIZE = 2**20  # A pipe holds at most this much, so one read empties it.
TAIL = 2**14
ERRORS_KEPT = 2**16  # This many characters hold a fatal line and the stacks of all threads after it.
ERROR_LINES = 60
RECORDED = 2**20  # IPython keeps a copy of all that a cell prints. Past this many characters it is bypassed.
REFILL = 2**18  # This many characters a second pass once the limit is spent.
# This many switches between the streams in a second keep their order. Each costs a message, and the server drops a
# flood of those.
ORDERED_SWITCHES = 200


class Streams:
    """Republishes what the child writes, in order, and within a budget that bounds the kernel's memory."""

    def __init__(
        self,
        descriptors: Sequence[int],
        limit: int,
        muted: bool,
        write: Callable[[str, str], None] | None = None,
    ) -> None:
        """Without `write`, the text goes to this process's own streams."""
        self.open = dict(zip(descriptors, NAMES, strict=False))
        self._write = write or self._write_here
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in NAMES}
        self._errors = ""  # This holds the last characters of stderr.
        self._held = dict.fromkeys(NAMES, "")  # The last of the text that was over the budget, by stream.
        self._limit, self._muted = limit, muted
        self._budget, self._switches = float(limit), float(ORDERED_SWITCHES)
        self._refilled = time.monotonic()
        self._written = self._dropped = 0
        self._last: str | None = None
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)

    def pump(self) -> bool:
        """Take what has been written so far, and return whether there was any."""
        found = False
        for descriptor, name in list(self.open.items()):
            try:
                data = os.read(descriptor, PIPE_SIZE)
            except BlockingIOError:
                continue
            if not data:
                del self.open[descriptor]
            if text := self._decoders[name].decode(data, final=not data):
                found = True
                self.take(name, text)
        return found

    def take(self, name: str, text: str) -> None:
        if name == "stderr":
            self._errors = (self._errors + text)[-ERRORS_KEPT:]
        if not self._muted:
            self._spend(name, text)

    def flush(self) -> None:
        if self._last:
            getattr(sys, self._last).flush()
            self._last = None

    def finish(self) -> tuple[Notice, ...]:
        self.pump()
        for name, text in self._held.items():
            if text:
                self._dropped -= len(text)
                self._write(name, text)
        self.flush()
        if not self._dropped:
            return ()
        text = (
            f"The cell printed faster than a notebook can take, so {self._dropped:,} characters were left out. "
            "Write them to a file, or raise `%config TriageMagics.output_limit`."
        )
        return (Notice("output-dropped", (), text),)

    def last_errors(self, died: bool) -> list[str]:
        """Return the last lines of stderr, each as a terminal would leave it."""
        shown = (line.rstrip("\r").rpartition("\r")[2] for line in self._errors.split("\n"))
        return last_lines([line for line in shown if line.strip()], ERROR_LINES, died)

    def _spend(self, name: str, text: str) -> None:
        now = time.monotonic()
        elapsed, self._refilled = now - self._refilled, now
        self._budget = min(self._limit, self._budget + elapsed * REFILL)
        self._switches = min(ORDERED_SWITCHES, self._switches + elapsed * ORDERED_SWITCHES)
        if len(text) > self._budget:
            self._dropped += len(text)
            self._held[name] = (self._held[name] + text)[-TAIL:]
            return
        self._budget -= len(text)
        self._held[name] = ""
        self._write(name, text)

    def _write_here(self, name: str, text: str) -> None:
        if self._last not in (name, None) and self._switches >= 1:
            self._switches -= 1
            self.flush()
        self._last = name
        self._written += len(text)
        stream = getattr(sys, name)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        if encoding.lower() != "utf-8":
            text = text.encode(encoding, "replace").decode(encoding)
        if self._written > RECORDED and hasattr(type(stream), "write"):
            type(stream).write(stream, text)
        else:
            stream.write(text)
        if not hasattr(stream, "flush_interval"):  # ipykernel's streams flush themselves.
            stream.flush()
