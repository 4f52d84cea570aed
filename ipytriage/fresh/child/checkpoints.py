"""`checkpoint()` and `resumable()` where a retry replays the cell in a new process: on `fresh`, and with CUDA.

A retry starts from the last checkpoint's variables, at the cell's statement that holds the loop. Code inside
that statement but before the loop (a function's first lines, say) runs again, with the random generators wound
back so that it draws what it drew before. On reaching the innermost loop the variables, the locals of the
functions around it and the random generators are put back as they were at the checkpoint.

A replay cannot always be exact. It is refused where it would empty a file. `replay_risks` has notices for the rest.
"""

import abc
import ast
import functools
import itertools
import os
import pickle
import re
import sys
import time
import traceback
import types
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ... import state
from ...common.logs import log_exception
from ...compat import cpython
from ...monitor import is_user_file
from ...report import Notice
from ..messages import Checkpoint, Job, Position
from . import replay_risks
from .link import KernelLink
from .rng_states import RngStates, start_workers, started_loaders
from .wrappers import catch_up, open_blocks, overwriting_call, overwriting_calls, skip

Item = TypeVar("Item")
# An extra whose name starts with this is given back to a retry. A function's variable is one.
LOCAL = "local "
ITEMS, MID_ITEM, STARTED = f"{LOCAL}items ", f"{LOCAL}mid-item", f"{LOCAL}started loaders"
CHECKSUMS, LENGTH = f"{LOCAL}checksums ", f"{LOCAL}length "
RISKS, OVERWRITES, STATEMENT = f"{LOCAL}risks", f"{LOCAL}overwrites", f"{LOCAL}statement"
TOP_LEVEL = ("<module>", "<cell line")  # IPython 8.0 to 8.4 gave a cell's code the second name.
_SEQUENCES = ("range", "list", "tuple", "dict", "set", "ndarray", "Tensor")
# Checkpoints get a notice once there are this many, and they have taken this long and half of the cell's time.
_SLOW_COUNT, _SLOW_SECONDS = 10, 2.0


@dataclass(eq=False)
class _Loop:
    """One running `resumable()` loop."""

    number: int = 0  # Its place among the loops of one statement, or of one item of the outer loop.
    lead_in: RngStates | None = None  # The random state at the start of that statement or item.
    start: RngStates | None = None
    # A sequence is kept, since `range(len(history), n)` would differ if it were made again.
    items: object = None
    finished: int = 0
    inner_loops: int = 0
    item_start: RngStates | None = None
    source: object = None
    length: int | None = None
    # If `items` is not kept, each item has a checksum from before its turn and one from after, since the loop's body
    # may change it.
    checksums: "array[int]" = field(default_factory=lambda: array("I"))


class Replay(abc.ABC):
    """Follows the loops of the cell that this process runs, and finds the way back to `position` in them."""

    current: "Replay | None" = None

    def __init__(
        self,
        namespace: dict[str, Any],
        body: str,
        file: str,
        position: Position | None,
        extras: Mapping[str, Any],
    ) -> None:
        self._namespace, self._body, self._file = namespace, body, file
        self._loops: list[_Loop] = []
        self._line, self._statement = 0, _Loop()
        self._statement_start: RngStates | None = None
        self._position = position
        self._target = position if position and position.numbers else None
        self._extras = {name: value for name, value in extras.items() if name.startswith(LOCAL)}
        self._risks: list[str] = list(self._extras.pop(RISKS, ()))  # These come from the earlier attempts.
        self._risks += [replay_risks.TURN_REPEATED] if self._extras.pop(MID_ITEM, False) else []
        self._reached: int = self._extras.get(STATEMENT, 0)  # The statements before this line have run once.
        # Grad mode at the statement's start. It is read only if statements are watched.
        self._grad_enabled = False
        self._began = self._last_sent = time.monotonic()
        self._count, self._seconds = 0, 0.0  # These count the checkpoints that `every` could have spared.
        self._slow = False
        self._statements: list[ast.stmt] | None = None
        self._saved = self._namespace | self._extras if self._target else {}
        self._saved_rng_states = RngStates.read(self._saved) if self._target else None
        if position:
            _guard_files_from_now()
        Replay.current = self

    @property
    @abc.abstractmethod
    def _keeps_checkpoints(self) -> bool: ...

    @property
    @abc.abstractmethod
    def _in_worker(self) -> bool: ...

    @abc.abstractmethod
    def _keep(self, extras: dict[str, Any], notices: tuple[Notice, ...]) -> None:
        """Make a checkpoint of the variables and `extras`. The notices are for a death that comes after it."""

    @abc.abstractmethod
    def _lead_in_risks(self) -> list[str]:
        """Return the risks from the code that has run again on the way back to the innermost loop."""

    @abc.abstractmethod
    def _skipping_risks(self) -> list[str]:
        """Return the risks from skipping the finished items of an iterable that was made again."""

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self._notices([*self._risks, *([replay_risks.NOT_REACHED] if self._target else [])])

    def visit(self, module: ast.Module) -> ast.Module:
        """Drop the statements whose effects the checkpoint holds. IPython calls this, as on any AST transformer."""
        if self._statements is not None or not isinstance(module, ast.Module):
            return module  # This is not the cell itself, but code that one of its magics runs.
        self._statements = module.body
        if position := self._position:
            module.body = [
                statement
                for statement in module.body
                if statement.lineno >= position.line or _binds_any(statement, position.lost)
            ]
            again = overwriting_calls(one for one in module.body if one.lineno < position.line)
            if call := next(map(ast.unparse, again), None) or self._extras.get(OVERWRITES):
                self._target = None
                raise replay_risks.RetryRefusedError.before(f"run `{call}`")
            stepped = position.lost & set(re.findall(r"\bnext\(\s*(\w+)", self._body))
            self._risks += map(replay_risks.ITERATOR_RESTARTED.format, sorted(stepped))
        return module

    def save(self) -> None:
        """Take the checkpoint of a plain `checkpoint()` call."""
        line = self._enter_statement()
        if self._target:  # The code before the loop is running again, and the kernel holds a later state.
            return
        last = [statement for statement in self._statements or () if statement.lineno == line][-1:]
        if last and _is_checkpoint(last[0]) and len(self._frames()) == 1:
            self._position, self._extras = Position(line + 1, (), (), ()), {}
        elif self._loops:
            self._mark()
            self._extras[MID_ITEM] = True
        else:
            self._position = self._position or Position(0, (), (), ())  # The whole cell runs again.
            self._extras[MID_ITEM] = True
        self._send()

    def iterate(self, iterable: Iterable[Item], every: float | None) -> Iterator[Item]:
        self._enter_statement()
        depth, target = len(self._loops), self._target
        parent = self._loops[-1] if depth else self._statement
        lead_in = parent.item_start if depth else self._statement_start
        loop = _Loop(parent.inner_loops, lead_in, self._rng_states(), source=iterable)
        if type(iterable) is set:
            iterable = list(iterable)  # A set may have another order in another process.
        loop.items = iterable if type(iterable).__name__ in _SEQUENCES else None
        parent.inner_loops += 1
        if target and (self._line, loop.number) < (target.line, target.numbers[depth]):
            if self._line == target.line:
                self._risks.append(replay_risks.RAN_AGAIN)
            return
        self._loops.append(loop)
        try:
            items = self._resume(loop, iterable, target, sys._getframe()) if target else iter(iterable)
            loop.length = _length(iterable) if loop.items is None else None
            for item in items:
                if loop.items is None:
                    self._begin_item(loop, item)
                if self._target:
                    self._wind_back(self._target, depth + 1)
                loop.inner_loops, loop.item_start = 0, self._rng_states()
                yield item
                if loop.items is None:
                    loop.checksums.append(replay_risks.checksum(item))
                loop.finished += 1
                self._give_up_target()
                if loop in self._loops:
                    del self._loops[depth + 1 :]
                if every is None or time.monotonic() - self._last_sent >= every:
                    self._save_after_item(loop, every)
        finally:
            if loop in self._loops:
                del self._loops[depth:]

    def _begin_item(self, loop: _Loop, item: object) -> None:
        checksum = replay_risks.checksum(item)
        unfinished = loop.checksums[2 * loop.finished :]  # This is the item that an earlier attempt died in.
        if unfinished and unfinished[0] != checksum:
            self._risks.append(replay_risks.OTHER_ITEMS)
        loop.checksums[2 * loop.finished :] = array("I", [checksum])

    def _save_after_item(self, loop: _Loop, every: float | None) -> None:
        start = time.monotonic()
        if loop in self._loops:
            self._mark()
        self._send()
        if every is None:
            now = time.monotonic()
            self._count, self._seconds = self._count + 1, self._seconds + now - start
            self._slow |= self._count >= _SLOW_COUNT and self._seconds > max(
                _SLOW_SECONDS, (now - self._began) / 2
            )

    def guard_file(self, arguments: tuple[Any, ...]) -> None:
        """Handle the audit event `open`: stop code that is running for the second time before it empties a file."""
        if not arguments[2] & os.O_TRUNC or self._in_worker:
            return
        path, line = arguments[0], self._running_statement()
        again = 0 < line < self._reached or (self._target and line == self._target.line)
        if again and not isinstance(path, int) and os.path.isfile(path) and os.path.getsize(path):
            raise replay_risks.RetryRefusedError.before(f"open {os.fsdecode(path)!r} for writing")

    def _before_statement(self) -> None:
        if self._target and not self._loops:
            self._wind_back(self._target, 0)
        self._statement_start = self._rng_states()
        self._grad_enabled = "torch" not in sys.modules or sys.modules["torch"].is_grad_enabled()

    def _enter_statement(self) -> int:
        """Record which statement is running. Any loop that an earlier statement left by `break` is over."""
        line = self._running_statement()
        if line != self._line and (line or not self._loops):
            self._line, self._statement, self._loops = line, _Loop(), []
        if self._target and line > self._target.line:
            self._give_up_target()
        return line

    def _running_statement(self) -> int:
        """Return the first line of the running statement, or 0 in a thread that is not running the cell."""
        frames = self._frames()
        running = frames[0].f_lineno if frames and frames[0].f_code.co_filename == self._file else 0
        return max((s.lineno for s in self._statements or () if s.lineno <= running), default=0)

    def _give_up_target(self) -> None:
        if self._target:
            self._target, self._saved = None, {}
            self._risks.append(replay_risks.NOT_REACHED)

    def _resume(
        self, loop: _Loop, iterable: Iterable[Item], target: Position, frame: types.FrameType
    ) -> Iterator[Item]:
        assert self._saved_rng_states
        depth = len(self._loops) - 1
        innermost = depth == len(target.finished) - 1
        self._restore(self._saved_rng_states.holders - target.lost)
        if innermost:
            self._saved_rng_states.write(self._saved)
            self._risks += self._lead_in_risks()
        loop.lead_in, loop.start = pickle.loads(target.seeds[depth])
        loop.finished, loop.items = target.finished[depth], self._extras.get(f"{ITEMS}{depth}")
        iterable = iterable if loop.items is None else loop.items
        loop.checksums = array("I", self._extras[f"{CHECKSUMS}{depth}"])
        assert loop.start
        loop.start.write(self._variables())  # A shuffled loader must give the same order again.
        items = iter(iterable)
        if self._came_advanced(items):
            self._risks += [] if innermost else [replay_risks.ITEM_LOST]
        elif loop.items is None:
            # A loader's batches may differ by its own randomness, and are then still known by their places.
            length = self._extras[f"{LENGTH}{depth}"]
            by_place = bool(self._extras.get(STARTED)) or (length is not None and length == _length(iterable))
            items = self._skip_finished(loop, items, by_place)
        else:
            skip(items, loop.finished)
        if loop.finished and not catch_up(frame, loop.finished, self._came_advanced):
            self._risks.append(replay_risks.WRAPPED)
        if innermost:
            self._restore(self._saved.keys() - target.lost)
            if started := self._extras.get(STARTED):
                start_workers(started, self._variables())
                self._risks.append(replay_risks.WORKERS_RESTARTED)
            self._saved_rng_states.write(self._saved)
            if loop.items is None and replay_risks.RAN_AGAIN not in self._risks:
                self._risks += self._skipping_risks()
            self._target, self._saved = None, {}
        return items

    def _skip_finished(self, loop: _Loop, items: Iterator[Item], by_place: bool) -> Iterator[Item]:
        """Skip the finished items. Unless `by_place`, stop at one that differs, so as not to lose it."""
        skipped, rest = 0, items
        for item in itertools.islice(items, loop.finished):
            known = loop.checksums[2 * skipped : 2 * skipped + 2]
            if not known or replay_risks.UNKNOWN in known:
                self._risks.append(replay_risks.ITEMS_UNCHECKED)
            elif replay_risks.checksum(item) not in known:
                self._risks.append(replay_risks.OTHER_ITEMS)
                if not by_place:
                    rest = itertools.chain([item], items)
                    break
            skipped += 1
        if skipped < loop.finished:
            self._risks.append(replay_risks.OTHER_ITEMS)
            loop.finished = skipped
            del loop.checksums[2 * skipped :]
        return rest

    def _came_advanced(self, items: object) -> bool:
        return any(value is items for value in self._saved.values())

    def _wind_back(self, target: Position, depth: int) -> None:
        if lead_in := pickle.loads(target.seeds[depth])[0]:
            lead_in.write(self._variables())

    def _restore(self, names: Collection[str]) -> None:
        self._namespace.update({name: self._saved[name] for name in names if not name.startswith(LOCAL)})
        for index, frame in enumerate(self._function_frames()):
            variables = frame.f_locals
            for name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
                if (key := f"{LOCAL}{index} {name}") in names:
                    variables[name] = self._saved[key]
            cpython.store_locals(frame)

    def _mark(self) -> None:
        self._position = Position(
            self._line,
            tuple(loop.number for loop in self._loops),
            tuple(loop.finished for loop in self._loops),
            tuple(pickle.dumps((loop.lead_in, loop.start)) for loop in self._loops),
        )
        self._extras = self._locals()
        for depth, loop in enumerate(self._loops):
            self._extras[f"{ITEMS}{depth}"] = loop.items
            self._extras[f"{CHECKSUMS}{depth}"] = loop.checksums.tobytes()
            self._extras[f"{LENGTH}{depth}"] = loop.length
        self._extras[STARTED] = started_loaders(self._variables())

    def _send(self) -> None:
        if not self._keeps_checkpoints or self._in_worker:
            return
        frames = self._stack()
        self._extras[STATEMENT] = max(self._line, self._position.line if self._position else 0)
        if self._extras[STATEMENT] == self._line and not self._extras.get(
            OVERWRITES
        ):  # A retry runs it again.
            calls = (overwriting_call(frame, self._line) for frame in frames if self._is_users(frame))
            self._extras[OVERWRITES] = next(filter(None, calls), None)
        blocks = (block for frame in frames for block in open_blocks(frame, self._grad_enabled))
        # These risks apply only if the cell dies before the next checkpoint, so they are sent with this one alone.
        texts = tuple(dict.fromkeys([*self._risks, *map(replay_risks.BLOCK_LEFT_OPEN.format, blocks)]))
        self._keep(self._extras | {RISKS: texts}, self._notices(texts))
        self._last_sent = time.monotonic()

    def _notices(self, texts: Iterable[str]) -> tuple[Notice, ...]:
        slow = [replay_risks.slow_checkpoints(self._count, self._seconds)] if self._slow else []
        return (*replay_risks.notices(texts), *slow)

    def _rng_states(self) -> RngStates:
        return RngStates.read(self._variables())

    def _variables(self) -> dict[str, Any]:
        return {**self._namespace, **self._locals()}

    def _locals(self) -> dict[str, Any]:
        return {
            f"{LOCAL}{index} {name}": value
            for index, frame in enumerate(self._function_frames())
            for name, value in frame.f_locals.items()
        }

    def _frames(self) -> list[types.FrameType]:
        """Return the frames of the notebook and of the user's modules in this thread, outermost first."""
        return list(filter(self._is_users, frames_in_cell(self._file)))

    def _stack(self) -> list[types.FrameType]:
        """Return the frames that a checkpoint is in, with a library's decorators and the items' generator."""
        sources = (loop.source for loop in self._loops)
        paused = [one.gi_frame for one in sources if isinstance(one, types.GeneratorType) and one.gi_frame]
        callers = itertools.filterfalse(is_machinery, frames_in_cell(self._file))
        return [*callers, *filter(self._is_users, paused)]

    def _is_users(self, frame: types.FrameType) -> bool:
        return frame.f_globals is self._namespace or is_user_file(frame.f_code.co_filename)

    def _function_frames(self) -> list[types.FrameType]:
        return [frame for frame in self._frames() if not frame.f_code.co_name.startswith("<")]


class Checkpoints(Replay):
    """The replay of a fresh child, which sends each checkpoint to the kernel."""

    def __init__(self, shell: Any, link: KernelLink, child_side: state.ChildSide, job: Job) -> None:
        self._link, self._child_side, self._job = link, child_side, job
        super().__init__(shell.user_ns, job.body, job.file, job.position, child_side.extras)
        shell.ast_transformers.append(self)
        if self._target or _may_resume(job.body, self._namespace):
            self._watch_statements(shell)

    def _watch_statements(self, shell: Any) -> None:
        run_code = shell.run_code

        def run_statement(*arguments: Any, **named: Any) -> Any:
            self._before_statement()
            return run_code(*arguments, **named)

        shell.run_code = run_statement

    @property
    def _keeps_checkpoints(self) -> bool:
        return not self._job.discard

    @property
    def _in_worker(self) -> bool:
        return self._link.in_worker

    def _keep(self, extras: dict[str, Any], notices: tuple[Notice, ...]) -> None:
        packed = self._child_side.changes(extras, map(_as_state_notice, notices))
        try:
            self._link.send(Checkpoint(packed.data, self._position), packed.fds)
        finally:
            packed.close()

    def _lead_in_risks(self) -> list[str]:
        return [replay_risks.RAN_AGAIN] if self._child_side.has_changed_objects() else []

    def _skipping_risks(self) -> list[str]:
        return [replay_risks.SKIPPING_CHANGED] if self._child_side.has_changed_objects() else []


@functools.cache
def _guard_files_from_now() -> None:
    """Install the audit hook. It cannot be removed, so one serves every cell."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and Replay.current:
            Replay.current.guard_file(arguments)

    sys.addaudithook(hook)


def _may_resume(body: str, namespace: dict[str, Any]) -> bool:
    """Whether the cell may call `resumable()`. Only then are the random generators read before each statement."""
    package = sys.modules[__name__.partition(".")[0]]
    modules = (vars(value) for value in namespace.values() if type(value) is types.ModuleType)
    homes = (namespace, *(found for found in modules if is_user_file(found.get("__file__"))))
    named = (value is package or value is package.resumable for home in homes for value in home.values())
    return "resumable" in body or any(named)


def frames_in_cell(file: str) -> list[types.FrameType]:
    """Return this thread's frames, from that of the cell with this file name inwards."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        frames.append(frame)
        if frame.f_code.co_filename == file and frame.f_code.co_name.startswith(TOP_LEVEL):
            break
    return frames[::-1]


def is_machinery(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("IPython", "ipytriage")


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except Exception as error:  # A `__len__` may raise anything, and a plain loop would not have called it.
        log_exception(error)
        return None


def _as_state_notice(notice: Notice) -> state.StateNotice:
    return state.StateNotice(notice.code, notice.names, notice.text)


def _is_checkpoint(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "checkpoint"


def _binds_any(statement: ast.stmt, names: frozenset[str]) -> bool:
    stores = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return any(isinstance(node.ctx, ast.Store) and node.id in names for node in stores)
