"""The shell's own settings, which the shell of a fresh child or of a restarted kernel must share."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..compat.ipython_shell import cell_numbers, plain_traits

INLINE_BACKEND = "matplotlib_inline.backend_inline"
SHELL_TRAITS = ("ast_node_interactivity", "autoawait", "autocall", "automagic", "call_pdb", "colors")


@dataclass(frozen=True)
class ShellSettings:
    traits: dict[str, dict[str, Any]]  # The keys are the names that `_configurables` gives.
    execution_count: int
    compiler_flags: int  # The flags that `from __future__` imports in earlier cells have set.
    cell_numbers: dict[str, int]  # Each cell's number by its file name, which tracebacks show.
    traceback_mode: str
    hidden: list[str]  # The shell's own variables, which `%who` leaves out.
    aliases: list[tuple[str, str]]
    request: dict[str, Any] | None  # The header of the front end's request.
    figure_formats: list[str] | None  # The MIME types that show a figure, once plots are inline.

    @classmethod
    def of(cls, shell: Any) -> "ShellSettings":
        return cls(
            traits={name: plain_traits(owner, names) for name, owner, names in _configurables(shell)},
            execution_count=shell.execution_count,
            compiler_flags=shell.compile.flags,
            cell_numbers=dict(cell_numbers(shell)),
            traceback_mode=shell.InteractiveTB.mode,
            hidden=[name for name, value in shell.user_ns_hidden.items() if shell.user_ns.get(name) is value],
            aliases=list(shell.alias_manager.aliases),
            request=shell.get_parent().get("header") if is_notebook(shell) else None,
            figure_formats=_figure_formats(shell),
        )

    def apply(self, shell: Any) -> None:
        for name, owner, _ in _configurables(shell):
            for trait, value in self.traits.get(name, {}).items():
                if getattr(owner, trait) != value:
                    setattr(owner, trait, value)
        shell.execution_count = self.execution_count
        shell.compile.flags = self.compiler_flags
        cell_numbers(shell).update(self.cell_numbers)
        shell.InteractiveTB.set_mode(self.traceback_mode)
        for name, command in set(self.aliases) - set(shell.alias_manager.aliases):
            shell.alias_manager.soft_define_alias(name, command)
        if self.request:
            shell.set_parent({"header": self.request})
        if self.figure_formats is not None and self.figure_formats != _figure_formats(shell):
            sys.modules[INLINE_BACKEND].set_matplotlib_formats(*self.figure_formats)

    def hide_variables(self, shell: Any) -> None:
        """Hide the shell's own variables from `%who` again, once they have arrived."""
        shell.user_ns_hidden.update(
            {name: shell.user_ns[name] for name in self.hidden if name in shell.user_ns}
        )


def search_path() -> list[str]:
    """Return `sys.path` as strings, for a new interpreter."""
    return [os.fspath(entry) for entry in sys.path if isinstance(entry, (str, os.PathLike))]


def is_plotting_hook(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("matplotlib")


def is_notebook(shell: Any) -> bool:
    return getattr(getattr(shell, "kernel", None), "session", None) is not None


def plots_inline(shell: Any) -> bool:
    return any(
        getattr(hook, "__module__", "") == INLINE_BACKEND for hook in shell.events.callbacks["post_execute"]
    )


def _configurables(shell: Any) -> Iterator[tuple[str, Any, Any]]:
    yield "shell", shell, SHELL_TRAITS
    yield "formatter", shell.display_formatter, ("active_types",)
    text = shell.display_formatter.formatters["text/plain"]
    yield "text", text, [name for name in text.trait_names(config=True) if not name.endswith("_printers")]
    if config := sys.modules.get("matplotlib_inline.config"):
        names = "figure_formats", "print_figure_kwargs", "close_figures"
        yield "inline", config.InlineBackend.instance(), names


def _figure_formats(shell: Any) -> list[str] | None:
    if not plots_inline(shell):
        return None
    figure = sys.modules["matplotlib.figure"].Figure
    formats = []
    for mime, formatter in shell.display_formatter.formatters.items():
        if printer := formatter.type_printers.get(figure):
            retina = getattr(getattr(printer, "func", None), "__name__", "") == "retina_figure"
            formats.append("retina" if retina else mime.split("/")[1].removesuffix("+xml"))
    return formats
