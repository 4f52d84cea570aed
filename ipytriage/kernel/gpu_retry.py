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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..fresh.child import replay_risks
from ..fresh.child.checkpoints import Replay, frames_in_cell, is_machinery
from ..fresh.child.wrappers import open_blocks
from ..fresh.isolator import Resume
from ..monitor.stacks.cell_lines import source_below
from ..options import IsolatedCell
from ..report import Notice, Report
from .outcome import Decider
from .program import replaced

_LEAD_IN = (
    "On its way back to the resumable() loop, the retry ran the code that leads up to it again. If that code "
    "changes your objects, it did so twice. Put it in a statement of its own before the loop."
)
_NESTING = (ast.For, ast.AsyncFor, ast.With, ast.AsyncWith)


@dataclass(frozen=True)
class MovedCell:
    """What a new child kernel is told of the isolated cell that died in the old one."""

    decider: Decider
    notices: tuple[Notice, ...]
    death: Report | None  # This is None if a retry follows.
    file: str  # The name that the cell has in that report's frames.
    interrupted: bool
    resume: Resume = field(default_factory=Resume)


class InPlaceReplay(Replay):
    """Follows the loops of a cell that runs in place, so that each standby knows where a retry would resume."""

    def __init__(
        self, shell: Any, cell: IsolatedCell, file: str, resume: Resume, checkpoint: Callable[[], None]
    ) -> None:
        super().__init__(shell.user_ns, cell.body, file, resume.position, resume.extras)
        self._header = cell.header
        self.resume, self.after_death = resume, tuple[Notice, ...]()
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
        """Go on in this process. It is a standby from before CUDA was initialised, so it needs no restart."""
        self._pid = os.getpid()

    def _is_dropped(self, code: types.CodeType) -> bool:
        """Whether to skip this statement. IPython has compiled the cell already, so none can be removed from it."""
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
        self.resume, self.after_death = Resume(self._position, extras), notices
        self._checkpoint()

    def _lead_in_risks(self) -> list[str]:
        """Judge the risk by the cell's text, since there is no second copy of the objects to compare with."""
        frames = self._frames()
        node: ast.stmt | None = next((s for s in self._statements or () if s.lineno == self._line), None)
        while len(frames) == 1 and isinstance(node, _NESTING):
            if frames[0].f_lineno < node.body[0].lineno or node.lineno == node.end_lineno:
                return []
            node = node.body[0]
        return [_LEAD_IN]

    def _skipping_risks(self) -> list[str]:
        return []  # The items' checksums reveal an iterable that gives other items the second time.

    def _notices(self, texts: Iterable[str]) -> tuple[Notice, ...]:
        return _as_notices(texts)


def blocks_left_open(file: str) -> tuple[Notice, ...]:
    """Warn of the `with` blocks around a checkpoint. Its standby cannot leave them, since that may call CUDA."""
    frames = (frame for frame in frames_in_cell(file) if not is_machinery(frame))
    blocks = (block for frame in frames for block in reversed(open_blocks(frame, grad_enabled=False)))
    return _as_notices(map(replay_risks.BLOCK_LEFT_OPEN.format, blocks))


def torch_modes() -> Callable[[], None]:
    """Return a function that restores torch's grad and autocast modes, which such blocks most often switch."""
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
