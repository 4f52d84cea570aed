"""Takes each isolated cell from IPython at the point where its statements would run.

A magic is an ordinary call, so a cell that it ran could not await on the kernel's event loop. A cell that is taken
here can, and the tasks that it starts outlive it.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..common.logs import suppress
from ..errors import CellCrashed
from ..fresh import IsolatedCell, Options, is_for_the_kernel
from ..monitor.stacks.cell_lines import as_comments
from .program import Program, isolate_arguments, replaced

# Such a function runs a cell, and returns any exception whose traceback it has shown.
Isolate = Callable[[IsolatedCell, Callable[[], Program]], Awaitable[BaseException | None]]


class Interceptor:
    def __init__(self, shell: Any, defaults: Callable[[], Options], isolate: Isolate) -> None:
        self.automatic: Sequence[str] | None = None  # The options of `%isolate on`.
        self._shell, self._defaults, self._isolate = shell, defaults, isolate
        self._magic = shell.find_cell_magic("isolate")
        self._pending: str | None = None
        self._depth = 0
        self.outermost = ""  # The text of the cell that is running.
        self._run_nodes, self._should_run_async = shell.run_ast_nodes, shell.should_run_async
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(replaced(shell, "run_ast_nodes", self._run))
        self._hooks.enter_context(replaced(shell, "should_run_async", self._needs_loop))
        shell.events.register("pre_run_cell", self._note)
        shell.events.register("post_execute", self._forget)

    def close(self) -> None:
        self.automatic = None
        self._hooks.close()
        self._shell.events.unregister("pre_run_cell", self._note)
        self._shell.events.unregister("post_execute", self._forget)

    def _note(self, info: Any) -> None:
        # Front ends run code of their own without history, and so do magics that run a cell's body.
        own = info.store_history or not getattr(self._shell, "kernel", None)
        isolated = self.automatic is not None and own and not is_for_the_kernel(info.raw_cell)
        self._pending = info.raw_cell if isolated else None

    def _forget(self) -> None:
        self._pending = None

    def _explicit(self, source: str | None) -> tuple[str, str] | None:
        """Return the line and the body of an `%%isolate` cell. In a throwaway copy that name is another magic's."""
        is_ours = self._shell.magics_manager.magics["cell"].get("isolate") == self._magic
        return isolate_arguments(source) if source and is_ours else None

    def _needs_loop(self, raw_cell: str, **known: Any) -> Any:
        if not self._depth and (explicit := self._explicit(known.get("transformed_cell"))):
            with suppress(Exception):  # If this fails, the error is shown when the cell runs.
                return self._needs_loop(explicit[1], transformed_cell=self._shell.transform_cell(explicit[1]))
        return self._should_run_async(raw_cell, **known)

    def _show(self, failure: BaseException) -> None:
        """Show the failure. A death has no traceback, so `sys.last_traceback` stays as it was."""
        earlier = vars(sys).get("last_traceback")
        self._shell.showtraceback()
        if earlier and isinstance(failure, CellCrashed):
            sys.last_traceback = earlier

    def _move_below_header(self, cell: IsolatedCell, nodes: list[ast.stmt], file: str) -> str:
        """Restore the blank lines that IPython has dropped from the top of a cell, and return its new file name."""
        for node in nodes:
            ast.increment_lineno(node, cell.offset)
        source = as_comments(cell.header) + "".join(linecache.getlines(file))
        return str(
            self._shell.compile.cache(source, self._shell.displayhook.prompt_count, raw_code=cell.text)
        )

    async def _run(
        self,
        nodes: list[ast.stmt],
        file: str,
        interactivity: str = "last_expr",
        compiler: Any = compile,
        result: Any = None,
    ) -> Any:
        raw, self._pending = self._pending, None
        explicit = self._explicit("".join(linecache.getlines(file))) if len(nodes) == 1 and result else None
        outermost, text = not self._depth, result.info.raw_cell if result and result.info else ""
        if outermost:
            self.outermost = text

        def run_as_is(file: str = file) -> Any:
            return self._run_nodes(nodes, file, interactivity=interactivity, compiler=compiler, result=result)

        def program() -> Program:
            if explicit:
                return Program.of_cell(self._shell, cell, result, outermost)
            moved = self._move_below_header(cell, nodes, file) if cell.header else file
            return Program(self._shell, moved, result, lambda: run_as_is(moved))

        self._depth += 1
        try:
            if not result or not (explicit or (raw is not None and self.automatic is not None)):
                return await run_as_is()
            try:
                if explicit:
                    cell = IsolatedCell.parse(*explicit, self._defaults())
                else:
                    cell = IsolatedCell.of_words(self.automatic or (), raw or "", self._defaults())
                cell = cell.as_typed(text, self.outermost)
                error = await self._isolate(cell, program)
            except BaseException as failure:
                result.error_before_exec, result.error_in_exec = None, failure
                self._show(failure)
                return True
            if error is not None and result.success:
                result.error_in_exec = error
            return error is not None
        finally:
            self._depth -= 1
