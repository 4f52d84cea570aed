"""Turns a remedy into a workaround for one report: the user's cell, rewritten, or a general snippet."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ..report import Effect, Workaround
from .facts import Facts
from .rewrites.cell import CellSource
from .rewrites.options import options_line, with_options

_YOUR_CODE = "# Your code goes here."


@dataclass(frozen=True)
class Remedy:
    id: str
    title: str
    effect: Effect
    cost: str
    rewrite: Callable[[CellSource], str | None] | None = (
        None  # None from it: there is nothing here to change.
    )
    snippet: str | None = None  # Stands in for the rewrite where there is no cell.
    env: Mapping[str, str] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    shell: str | None = None
    unsafe: bool = False
    when: Callable[[Facts], object] | None = None  # What in the evidence has to point to it.
    package: Callable[[Facts], str | None] | None = None  # The name to write in the place of PACKAGE.

    def only(self, when: Callable[[Facts], object] | None) -> Remedy:
        """The same remedy under another condition, or under none."""
        return replace(self, when=when)

    def also(self, when: Callable[[Facts], object]) -> Remedy:
        """The same remedy under one more condition."""
        own = self.when
        return self.only(lambda facts: (own is None or own(facts)) and when(facts))

    @property
    def if_in_cell(self) -> Remedy:
        """The same remedy, offered only as a rewrite: as general advice it would be a guess."""
        return replace(self, snippet=None)


def on(*traits: str) -> Callable[[Facts], bool]:
    """The condition that the evidence shows one of these platforms."""
    return lambda facts: facts.platform.has(*traits)


def _for_package(remedy: Remedy, name: str) -> Remedy:
    return replace(
        remedy,
        id=remedy.id.replace("PACKAGE", name),
        title=remedy.title.replace("PACKAGE", name),
        cost=remedy.cost.replace("PACKAGE", name),
        shell=remedy.shell and remedy.shell.replace("PACKAGE", name),
    )


class Workshop:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._report = facts.report

    def workarounds(self, remedies: tuple[Remedy, ...]) -> tuple[Workaround, ...]:
        """Those of the remedies that apply, fit the platform and are not in force already.

        Remedies that share an id are forms of one for different platforms, and the last that fits is taken.
        """
        made = {workaround.id: workaround for workaround in map(self._make, remedies) if workaround}
        return tuple(made.values())

    def _make(self, remedy: Remedy) -> Workaround | None:
        if remedy.when and not remedy.when(self._facts):
            return None
        if remedy.package and (name := remedy.package(self._facts)):
            remedy = _for_package(remedy, name)
        snippet = remedy.snippet if self._report.cell is None else None
        if not self._facts.platform.fits(
            " ".join(filter(None, (remedy.title, remedy.shell, snippet, *remedy.env)))
        ):
            return None
        env = {name: self._merged(name, value) for name, value in remedy.env.items()}
        if env and all(self._facts.variable(name) == value for name, value in env.items()):
            return None
        shell = remedy.shell
        if self._report.cell is None:
            cell = self._snippet(remedy, env)
            shell = shell or self._command(env)
        else:
            cell = self._rewritten(remedy, env)
        if cell is None and shell is None:
            return None
        return Workaround(
            remedy.id, remedy.title, cell, shell, None, remedy.effect, remedy.cost, remedy.unsafe
        )

    def _rewritten(self, remedy: Remedy, env: Mapping[str, str]) -> str | None:
        body = remedy.rewrite(self._facts.cell) if remedy.rewrite else self._facts.cell.source
        options = with_options(self._report.options, remedy.options, env)
        if body is None or (body == self._facts.cell.source and options == self._report.options):
            return None
        return f"{options_line(options)}\n{body}"

    def _snippet(self, remedy: Remedy, env: Mapping[str, str]) -> str | None:
        if not (remedy.snippet or remedy.options or env):
            return None
        return f"{options_line(with_options((), remedy.options, env))}\n{remedy.snippet or _YOUR_CODE}"

    def _command(self, env: Mapping[str, str]) -> str | None:
        if self._facts.platform.has("windows") and not self._facts.platform.has("linux", "macos"):
            return " && ".join(f'set "{name}={value}"' for name, value in env.items()) or None
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
        if settings and self._report.command:
            return f"{settings} ipytriage run {shlex.join(self._report.command)}"
        return f"export {settings}" if settings else None

    def _merged(self, name: str, value: str) -> str:
        """torch reads only the first of the allocator's variables that is set, so keep the user's keys."""
        if name != "PYTORCH_CUDA_ALLOC_CONF":
            return value
        names = (name, "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        current = next(filter(None, map(self._facts.variable, names)), "")
        key = value.partition(":")[0]
        kept = [item for item in current.split(",") if item and item.partition(":")[0].strip() != key]
        return current if value in current.split(",") else ",".join([*kept, value])
