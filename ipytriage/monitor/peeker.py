"""Where a running child is, read from its memory without stopping it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator

from ..capture.child.channels import Channels
from ..capture.native.maps import read_maps
from ..capture.native.memory import Memory
from ..capture.observer import Observer
from ..capture.python.reader import Interpreter
from ..capture.stacks.origin import is_own_file, is_user_file
from ..capture.system.tree import ProcessTree
from ..report import Frame

_DEEPEST = 200
_OUTERMOST = "_serve"  # Beyond it, a fork still has the kernel's frames.


class Peeker(Observer):
    def __init__(self, tree: ProcessTree, channels: Channels, untraced: str | None) -> None:
        super().__init__(tree, channels, untraced)
        self._memory = Memory(tree.root)
        self._interpreter: Interpreter | None = None

    def user_line(self) -> Frame | None:
        if not self.running:
            return None
        self._interpreter = self._interpreter or Interpreter.of(read_maps(self.tree.root), self._memory)
        interpreter = self._interpreter and self._interpreter.again()
        for thread in interpreter.threads() if interpreter else ():
            if interpreter and thread.tid == self.tree.root:
                for frame in itertools.islice(interpreter.frames(thread), _DEEPEST):
                    if frame.code.name == _OUTERMOST and is_own_file(frame.code.file):
                        break
                    if is_user_file(frame.code.file):
                        return Frame("python", frame.code.name, frame.code.file, interpreter.line(frame))
        return None

    def positions(self) -> Iterator[Hashable]:
        for pid in self.tree.pids:
            with contextlib.closing(Memory(pid)) as memory:
                interpreter = Interpreter.of(read_maps(pid), memory)
                for thread in interpreter.threads() if interpreter else ():
                    assert interpreter
                    # Only the user's lines count: a library that polls in a loop is still waiting.
                    frames = itertools.islice(interpreter.frames(thread), _DEEPEST)
                    yield thread.tid, *(frame for frame in frames if is_user_file(frame.code.file))

    def close(self) -> None:
        self._memory.close()
