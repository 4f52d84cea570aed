"""Samples the lines that a running child is on, from its memory and without stopping it."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from ...common.maps import read_maps
from ...common.processes.procfs import stat_fields
from ...common.processes.tree import ProcessTree
from ...common.user_code import is_user_file, starts_process
from ...report import Frame
from ..agent.channels import Channels
from ..native.memory import RemoteMemory
from ..observer import Observer
from ..stacks.python_reader import Interpreter, PythonFrame

_DEEPEST = 200
_LINE_SAMPLES = 15
# These modules only wait for work and pass it on, except in the functions that run or transfer it.
_WAITING = re.compile(
    r"/python3[.\dt]*/(?:selectors|threading|queue|contextlib|(?:multiprocessing|concurrent/futures)/\w+)"
    r"\.py:(?!run$|worker$|\w*mapstar$|_feed$|recv$|dumps$|get$)"
)


class LineSampler(Observer):
    def __init__(self, tree: ProcessTree, channels: Channels, untraced: str | None) -> None:
        super().__init__(tree, channels, untraced)
        self._memory = RemoteMemory(tree.root)
        self._interpreter: Interpreter | None = None

    def user_line(self) -> Frame | None:
        if not self.reads_lines:
            return None
        self._interpreter = self._interpreter or Interpreter.of(read_maps(self.tree.root), self._memory)
        interpreter = self._interpreter and self._interpreter.again()
        for thread in interpreter.threads() if interpreter else ():
            if interpreter and thread.tid == self.tree.root:
                for frame in itertools.islice(interpreter.frames(thread), _DEEPEST):
                    if starts_process(frame.code.file, frame.code.name):
                        break
                    if is_user_file(frame.code.file):
                        return Frame("python", frame.code.name, frame.code.file, interpreter.line(frame))
        return None

    def positions(self) -> Iterator[Hashable]:
        for pid in self.tree.pids:
            with RemoteMemory(pid) as memory:
                interpreter = Interpreter.of(read_maps(pid), memory)
                for thread in interpreter.threads() if interpreter else ():
                    assert interpreter
                    # Only the user's lines count: a library that polls in a loop is still waiting.
                    frames = itertools.islice(interpreter.frames(thread), _DEEPEST)
                    yield thread.tid, *(frame for frame in frames if is_user_file(frame.code.file))

    def pollers(self, pid: int) -> set[int]:
        """Find the threads that are mostly seen in the standard library's waiting code, and never in the user's."""
        if stat_fields(f"{pid}/task/{pid}")[:1] == ["R"]:
            return set()
        votes: Counter[int] = Counter()
        with RemoteMemory(pid) as memory:
            interpreter = Interpreter.of(read_maps(pid), memory)
            for thread in interpreter.threads() * _LINE_SAMPLES if interpreter else ():
                assert interpreter
                if thread.tid and thread.tid != pid:
                    votes[thread.tid] += _vote(interpreter.frames(thread))
        return {tid for tid, count in votes.items() if count > 0}

    def close(self) -> None:
        self._memory.close()


def _vote(frames: Iterable[PythonFrame]) -> int:
    """Return 1 for waiting, -1 for working, and 0 if a running thread's frames changed as they were read."""
    codes = [frame.code for frame in itertools.islice(frames, _DEEPEST)]
    if not codes or codes[-1].name != "_bootstrap":
        return 0
    innermost = next(code for code in codes if not code.file.startswith("<"))
    is_waiting = _WAITING.search(f"{innermost.file}:{innermost.name}")
    return 1 if is_waiting and not any(is_user_file(code.file) for code in codes) else -1
