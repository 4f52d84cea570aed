"""Turns a remedy into a workaround for one report: the user's cell, rewritten, or a general snippet."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ..report import Effect, Workaround
from .facts import Facts
from .rewrites.cell import Rewrite

_YOUR_CODE = "# Your code goes here."
_Words = tuple[str, ...]  # Words of an %%isolate line.


@dataclass(frozen=True)
class Remedy:
    """The recipe for a workaround. One remedy can serve many entries of the catalogue."""

    id: str
    title: str
    effect: Effect
    cost: str
    rewrite: Rewrite | None = None
    snippet: str | None = None  # This code is offered instead of the rewrite where there is no cell.
    env: Mapping[str, str] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    shell: str | None = None
    unsafe: bool = False
    when: Callable[[Facts], object] | None = None  # The remedy is offered only if this is true.
    package: Callable[[Facts], str | None] | None = None  # This gives the name that replaces PACKAGE.

    def only(self, when: Callable[[Facts], object]) -> Remedy:
        """Copy the remedy with another condition in the place of its own."""
        return replace(self, when=when)

    def also(self, when: Callable[[Facts], object]) -> Remedy:
        """Copy the remedy with one more condition."""
        own = self.when
        return self.only(lambda facts: (own is None or own(facts)) and when(facts))

    @property
    def if_in_cell(self) -> Remedy:
        """A copy that is offered only as a rewrite, for where general advice would be a guess."""
        return replace(self, snippet=None)


def on(*traits: str) -> Callable[[Facts], bool]:
    """Make the condition that the evidence shows one of these platforms."""
    return lambda facts: facts.platform.has(*traits)


def workarounds(remedies: tuple[Remedy, ...], facts: Facts) -> tuple[Workaround, ...]:
    """Make a workaround of each remedy that applies, fits the platform and is not in force already.

    Remedies that share an id are variants for different platforms, and the last one that fits is taken.
    """
    made = (_workaround(remedy, facts) for remedy in remedies if not remedy.when or remedy.when(facts))
    return tuple({workaround.id: workaround for workaround in made if workaround}.values())


def _workaround(remedy: Remedy, facts: Facts) -> Workaround | None:
    if remedy.package and (package := remedy.package(facts)):
        remedy = _for_package(remedy, package)
    has_cell = facts.report.cell is not None
    named = (remedy.title, remedy.shell, None if has_cell else remedy.snippet, *remedy.env)
    if not facts.platform.fits(" ".join(filter(None, named))):
        return None
    env = {name: _merged(name, value, facts) for name, value in remedy.env.items()}
    if env and all(facts.variable(name) == value for name, value in env.items()):
        return None
    if has_cell:
        cell, shell = _rewritten(remedy, env, facts), remedy.shell
    else:
        cell, shell = _snippet(remedy, env), remedy.shell or _command(env, facts)
    if cell is None and shell is None:
        return None
    return Workaround(remedy.id, remedy.title, cell, shell, None, remedy.effect, remedy.cost, remedy.unsafe)


def _for_package(remedy: Remedy, name: str) -> Remedy:
    return replace(
        remedy,
        id=remedy.id.replace("PACKAGE", name),
        title=remedy.title.replace("PACKAGE", name),
        cost=remedy.cost.replace("PACKAGE", name),
        shell=remedy.shell and remedy.shell.replace("PACKAGE", name),
    )


def _rewritten(remedy: Remedy, env: Mapping[str, str], facts: Facts) -> str | None:
    body = remedy.rewrite(facts.cell) if remedy.rewrite else facts.cell.source
    options = _with_options(facts.report.options, remedy.options, env)
    if body is None or (body == facts.cell.source and options == facts.report.options):
        return None
    return _isolated(options, body)


def _snippet(remedy: Remedy, env: Mapping[str, str]) -> str | None:
    if not (remedy.snippet or remedy.options or env):
        return None
    return _isolated(_with_options((), remedy.options, env), remedy.snippet or _YOUR_CODE)


def _command(env: Mapping[str, str], facts: Facts) -> str | None:
    """Write the shell command that sets the environment variables."""
    if facts.platform.has("windows") and not facts.platform.has("linux", "macos"):
        return " && ".join(f'set "{name}={value}"' for name, value in env.items()) or None
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
    if settings and facts.report.command:
        return f"{settings} ipytriage run {shlex.join(facts.report.command)}"
    return f"export {settings}" if settings else None


def _merged(name: str, value: str, facts: Facts) -> str:
    """Keep the user's allocator settings, because torch reads only the first of its variables that is set."""
    if name != "PYTORCH_CUDA_ALLOC_CONF":
        return value
    names = (name, "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    current = next(filter(None, map(facts.variable, names)), "")
    key = value.partition(":")[0]
    kept = [item for item in current.split(",") if item and item.partition(":")[0].strip() != key]
    return current if value in current.split(",") else ",".join([*kept, value])


def _isolated(options: _Words, body: str) -> str:
    return f"%%isolate {shlex.join(options)}".rstrip() + f"\n{body}"


def _with_options(options: _Words, added: _Words, env: Mapping[str, str]) -> _Words:
    """Append the added options to the user's, and drop those of the user's that they replace or rule out."""
    own = _grouped(options)
    new = [*_grouped(added), *(("--env", f"{name}={value}") for name, value in env.items())]
    new = [option for option in new if option not in own]
    replaced = {_key(option) for option in new}
    # A fork has already read its environment and chosen its allocator.
    needs_new_interpreter = any(option[0] in ("--env", "--guard") for option in new)
    kept = [
        option
        for option in own
        if _key(option) not in replaced and not (needs_new_interpreter and option == ("--backend", "fork"))
    ]
    return tuple(word for option in (*kept, *new) for word in option) if new else options


def _grouped(words: _Words) -> list[_Words]:
    """Group each option with its values."""
    groups: list[_Words] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append(tuple(word.split("=", 1)))
        else:
            groups[-1] += (word,)
    return groups


def _key(option: _Words) -> str:
    return option[-1].partition("=")[0] if option[0] == "--env" else option[0]
