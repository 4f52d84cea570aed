"""`--retry` where CUDA is in use.

A standby cannot use the GPU, so it cannot simply go on from its checkpoint. It sends the variables and the
position of the cell's loops to a new child kernel, which finds the way back as a retry on `fresh` does.
"""

from __future__ import annotations

import ast
import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..fresh import IsolatedCell
from ..fresh.child import replay_risks
from ..fresh.child.checkpoints import TOP_LEVEL, Replay
from ..fresh.child.wrappers import open_blocks
from ..fresh.messages import Position
from ..monitor.stacks.cell_lines import source_below
from ..outcome import Retries
from ..report import Notice, Report
from .program import replaced

_LEAD_IN = (
    "On its way back to the resumable() loop, the retry ran the code that leads up to it again. If that code "
    "changes your objects, it did so twice. Put it in a statement of its own before the loop."
)
_NESTING = (ast.For, ast.AsyncFor, ast.With, ast.AsyncWith)


@dataclass(frozen=True)
class Place:
    """Where a retry goes on. With no position, that is the cell's start."""

    position: Position | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)  # Such as the locals of the functions around it.


@dataclass(frozen=True)
class Sequel:
    """What a new child kernel is told of the isolated cell that died."""

    retries: Retries
    notices: tuple[Notice, ...]
    death: Report | None  # None if a retry follows.
    file: str  # The name that the cell has in that report's frames.
    interrupted: bool
    place: Place = field(default_factory=Place)


class Follower(Replay):
    """Follows a cell that runs in place, so that each of its standbys knows its own `place`."""

    def __init__(
        self, shell: Any, cell: IsolatedCell, file: str, place: Place, checkpoint: Callable[[], None]
    ) -> None:
        super().__init__(shell.user_ns, cell.body, file, place.position, place.extras)
        self._header = cell.header
        self.place, self.after_death = place, tuple[Notice, ...]()
        self._shell, self._checkpoint, self._pid = shell, checkpoint, os.getpid()
        self._dropped: set[int] | None = None  # The first lines of the statements that are not run again.

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        run_code = self._shell.run_code

        async def run_statement(code: types.CodeType, *arguments: Any, **named: Any) -> Any:
            if code.co_filename == self._file:
                if self._is_dropped(code):
                    return False
                self._before_statement()
            return await run_code(code, *arguments, **named)

        try:
            with replaced(self._shell, "run_code", run_statement):
                yield
        finally:
            Replay.current = None

    def took_over(self) -> None:
        """In a standby from before CUDA, which goes on by itself."""
        self._pid = os.getpid()

    def _is_dropped(self, code: types.CodeType) -> bool:
        """IPython has compiled the cell already, and runs it a statement at a time."""
        if self._dropped is None:
            source = source_below(self._header, self._shell.transform_cell, self._body)
            tree = self._shell.compile.ast_parse(source)
            lines = {statement.lineno for statement in tree.body}
            self._dropped = lines - {statement.lineno for statement in self.visit(tree).body}
        last = max(line or 0 for _, _, line in code.co_lines())
        return max((s.lineno for s in self._statements or () if s.lineno <= last), default=0) in self._dropped

    @property
    def _keeps_checkpoints(self) -> bool:
        return True

    @property
    def _in_worker(self) -> bool:
        return self._pid != os.getpid()

    def _keep(self, extras: dict[str, Any], notices: tuple[Notice, ...]) -> None:
        self.place, self.after_death = Place(self._position, extras), notices
        self._checkpoint()

    def _lead_in_risks(self) -> list[str]:
        """No second copy of the objects is there to compare with, so the cell's text has to tell."""
        frames = self._frames()
        node: ast.stmt | None = next((s for s in self._statements or () if s.lineno == self._line), None)
        while len(frames) == 1 and isinstance(node, _NESTING):
            if frames[0].f_lineno < node.body[0].lineno or node.lineno == node.end_lineno:
                return []
            node = node.body[0]
        return [_LEAD_IN]

    def _skipping_risks(self) -> list[str]:
        return []  # The items' checksums tell of an iterable that gives other items the second time.

    def _notices(self, texts: Iterable[str]) -> tuple[Notice, ...]:
        return _as_notices(texts)


def blocks_left_open(file: str) -> tuple[Notice, ...]:
    """For a standby from a checkpoint. It cannot leave the cell's `with` blocks, since that may call CUDA."""
    blocks: list[str] = []
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("IPython", "ipytriage"):
            blocks += open_blocks(frame, grad_enabled=False)
        is_cell = frame.f_code.co_filename == file and frame.f_code.co_name.startswith(TOP_LEVEL)
        frame = None if is_cell else frame.f_back
    return _as_notices(map(replay_risks.BLOCK_LEFT_OPEN.format, reversed(blocks)))


def torch_modes() -> Callable[[], None]:
    """Returns what puts back the modes that such blocks most often switch."""
    torch: Any = sys.modules.get("torch")
    known = hasattr(torch, "is_autocast_enabled")
    grad, autocast = (torch.is_grad_enabled(), torch.is_autocast_enabled()) if known else (True, False)

    def put_back() -> None:
        if hasattr(now := sys.modules.get("torch"), "is_autocast_enabled") and now:
            now.set_grad_enabled(grad)
            now.set_autocast_enabled(autocast)

    return put_back


def _as_notices(texts: Iterable[str]) -> tuple[Notice, ...]:
    return tuple(
        replace(one, text=one.text.replace(replay_risks.OR_USE_FORK, ""))
        for one in replay_risks.notices(texts)
    )
