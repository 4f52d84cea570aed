"""The shell's own settings, which a fresh child's shell must share with the kernel's."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

INLINE_BACKEND = "matplotlib_inline.backend_inline"
SHELL_TRAITS = ("ast_node_interactivity", "autoawait", "autocall", "automagic", "call_pdb", "colors")


@dataclass(frozen=True)
class ShellSettings:
    traits: dict[str, dict[str, Any]]  # By the names that `_configurables` gives.
    execution_count: int
    compiler_flags: int  # `from __future__` imports of earlier cells.
    cell_numbers: dict[str, int]  # By file name, for tracebacks.
    traceback_mode: str
    hidden: list[str]  # The shell's own variables, which `%who` leaves out.
    aliases: list[tuple[str, str]]
    request: dict[str, Any] | None  # The header of the front end's request.
    figure_formats: list[str] | None  # The MIME types that show a figure, once plots are inline.

    @classmethod
    def of(cls, shell: Any) -> "ShellSettings":
        traits = {
            name: {trait: value for trait in names if _is_plain(value := getattr(owner, trait))}
            for name, owner, names in _configurables(shell)
        }
        return cls(
            traits=traits,
            execution_count=shell.execution_count,
            compiler_flags=shell.compile.flags,
            cell_numbers=dict(getattr(shell.compile, "_filename_map", {})),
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
        getattr(shell.compile, "_filename_map", {}).update(self.cell_numbers)
        shell.InteractiveTB.set_mode(self.traceback_mode)
        for name, command in set(self.aliases) - set(shell.alias_manager.aliases):
            shell.alias_manager.soft_define_alias(name, command)
        if self.request:
            shell.set_parent({"header": self.request})
        if self.figure_formats is not None and self.figure_formats != _figure_formats(shell):
            sys.modules[INLINE_BACKEND].set_matplotlib_formats(*self.figure_formats)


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
        yield (
            "inline",
            config.InlineBackend.instance(),
            ("figure_formats", "print_figure_kwargs", "close_figures"),
        )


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


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, (list, tuple, set)):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
