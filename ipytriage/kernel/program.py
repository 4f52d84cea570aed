"""An isolated cell's code, run in the shell exactly as IPython runs any other cell's."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import re
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from IPython.core.error import InputRejected
from IPython.core.interactiveshell import ExecutionResult

from ..common.logs import suppress
from ..compat.cpython import outside_event_loop
from ..fresh import IsolatedCell
from ..fresh.child.outputs import ends_in_semicolon
from ..fresh.child.shell import run_on_loop
from ..fresh.settings import is_plotting_hook
from ..fresh.tracebacks import error_of
from ..monitor.stacks.cell_lines import as_comments, source_below

Result = TypeVar("Result")
_ISOLATE_CALL = re.compile(r"get_ipython\(\)\.run_cell_magic\('isolate', (.*)\)\s*", re.DOTALL)


class StoppedEarly(KeyboardInterrupt):
    """Stop came during ipytriage's own work. IPython shows it as one line."""

    def __init__(self, what: str = "the cell was stopped before it started.") -> None:
        super().__init__()
        self._what = what

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self._what}"]


StoppedEarly.__name__ = "KeyboardInterrupt"


def as_python(shell: Any, cell: str) -> str:
    """Return the cell with its magics turned into calls, or unchanged if that fails."""
    with suppress(Exception):  # Input transformers are the user's to extend, so they can raise anything.
        return str(shell.transform_cell(cell))
    return cell


def isolate_arguments(source: str) -> tuple[str, str] | None:
    """Return the line and the body, if this source is what IPython makes of an `%%isolate` cell."""
    if found := _ISOLATE_CALL.fullmatch(source):
        with suppress(SyntaxError, ValueError, TypeError):
            line, body = ast.literal_eval(found[1])
            return line, body
    return None


def finish_now(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that awaits nothing, and return its result."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise RuntimeError("An isolated cell that awaits something must be run by IPython, and not by a magic.")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while. If the cell sets it too, the cell's value stays."""
    own = vars(owner)
    missing, old = name not in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if own.get(name) is value:
            own.pop(name) if missing else own.update({name: old})


class Program:
    def __init__(self, shell: Any, file: str, result: Any, run: Callable[[], Awaitable[object]]) -> None:
        self.file, self._shell, self._result, self._run = file, shell, result, run

    @classmethod
    def of_body(cls, shell: Any, body: str) -> Program:
        return cls.of_cell(shell, IsolatedCell(body))

    @classmethod
    def of_cell(cls, shell: Any, cell: IsolatedCell, result: Any = None, may_wait: bool = False) -> Program:
        """Compile a cell. `may_wait` says that it runs on the kernel's own loop, which a magic's caller does not."""
        result = result or ExecutionResult(None)
        body, failure = cell.body, None
        try:
            source = source_below(cell.header, shell.transform_cell, body)
        except Exception:  # Input transformers are the user's to extend, so they can raise anything.
            source, failure = as_comments(cell.header) + body, sys.exc_info()
        file = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=cell.text or body)

        async def run() -> None:
            if failure:
                result.error_before_exec = failure[1]
                shell.showtraceback(failure)
                return
            try:
                tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
            except (InputRejected, OverflowError, SyntaxError, ValueError, TypeError, MemoryError) as error:
                result.error_before_exec = error
                shell.showtraceback() if isinstance(error, InputRejected) else shell.showsyntaxerror()
                return
            interactivity = "none" if result.info and result.info.silent else shell.ast_node_interactivity
            work = shell.run_ast_nodes(tree.body, file, interactivity, shell.compile, result)
            with replaced(shell.displayhook, "quiet", lambda: ends_in_semicolon(body)):
                if may_wait or not shell.should_run_async(body, transformed_cell=source):
                    await work
                else:
                    with outside_event_loop(), contextlib.closing(asyncio.new_event_loop()) as loop:
                        run_on_loop(loop, work)

        return cls(shell, file, result, run)

    async def run(self) -> BaseException | None:
        """Run the cell, and return its exception, whose traceback has been shown."""
        await self._run()
        return error_of(self._result)

    def draw_figures(self) -> None:
        """Draw the cell's figures now. IPython would do so just after the cell, and so outside its protection."""
        hooks = self._shell.events.callbacks
        every = hooks["post_execute"]
        if drawing := list(filter(is_plotting_hook, every)):
            hooks["post_execute"] = drawing
            try:
                self._shell.events.trigger("post_execute")
            finally:
                hooks["post_execute"] = every
