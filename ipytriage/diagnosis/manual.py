"""Writes docs/diagnoses.md from the catalogue: `python -m ipytriage.diagnosis.manual > docs/diagnoses.md`."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from .catalogue import CATALOGUE
from .entry import Entry, LiveExample, Tells
from .remedy import Remedy

_INTRODUCTION = """\
# Diagnoses

<!-- Generated: python -m ipytriage.diagnosis.manual > docs/diagnoses.md -->

A report lists up to four diagnoses, first causes before their echoes. Each has a stable `code`, a `family`
and the evidence that it rests on. An ordinary exception, a warning or a breakpoint gets none.

| confidence | meaning |
|---|---|
| certain | The program or the system named the cause, or a value or a re-run shows it. |
| likely | The evidence fits this cause best, but another could give it too. Or it shows how, and not why. |
| possible | The evidence is thin, or only the symptom is known and the title says so. Take the next step. |

Confidence is about the cause: that there was a segmentation fault is a fact for the headline. Where the cause is
not known, the diagnosis names the package that owns the innermost frame, its version, and words to search its
tracker for. A second diagnosis is left out if the first explains it.

This page lists the general kinds of failure. Those of particular libraries are
[known signatures](traces.md#known-signatures).

A diagnosis that rests on a [bad value or a bad item](causes.md) takes the family of the death that it led to.

A workaround **fixes** the bug, **avoids** it, or **reveals** it by turning the death into a clear error or
showing more. For an isolated cell it is that cell, rewritten, and it is offered only if the cell or the
variables that it uses hold something to change. For a pasted trace it is a snippet, offered if something
in the text points to it. Each one [fits the platform](traces.md#advice-for-your-platform).
Shell commands are never run for you.

The tests run or paste every example below. The CUDA, ROCm, NCCL, MPS, macOS and Windows entries are tested on text
and constructed reports alone: neither they nor their workarounds have been run on such a machine.
"""


def manual() -> str:
    families: dict[str, list[Entry]] = {}
    for entry in sorted(CATALOGUE, key=lambda entry: entry.family):
        families.setdefault(entry.family, []).append(entry)
    index = ["| family | codes |", "|---|---|"]
    for family, entries in families.items():
        index.append(f"| {family} | {', '.join(f'[{entry.code}](#{entry.code})' for entry in entries)} |")
    blocks = [_INTRODUCTION.rstrip(), "\n".join(index)]
    for family, entries in families.items():
        blocks += [f"## Family {family}", *(block for entry in entries for block in _section(entry))]
    remedies = {remedy.id: remedy for entry in CATALOGUE for remedy in entry.remedies}
    table = ["| id | what it does | effect | cost |", "|---|---|---|---|"]
    table += [_row(remedies[name]) for name in sorted(remedies)]
    return "\n\n".join([*blocks, "## Workarounds", "\n".join(table)]) + "\n"


def _section(entry: Entry) -> Iterator[str]:
    yield f"### {entry.code}"
    yield f"**{_escaped(entry.title)}.** {_escaped(entry.explanation)}"
    if entry.tells is not Tells.CAUSE:
        yield f"It is never more than *{entry.tells.value}*."
    example = entry.example
    if isinstance(example, str):
        yield f"```text\n{example}\n```"
    elif isinstance(example, LiveExample):
        yield f"```python\n{example.cell}\n```"
        if example.locate:
            yield "And then `%triage locate`."
    elif example:
        yield f"Told from the GPU's timeline, for a cell such as:\n\n```python\n{example.cell}\n```"
    if entry.remedies:
        yield f"Workarounds: {', '.join(dict.fromkeys(f'`{remedy.id}`' for remedy in entry.remedies))}."
    if entry.next_step:
        yield f"Next step: {_escaped(entry.next_step)}"


def _row(remedy: Remedy) -> str:
    effect = remedy.effect + (", **unsafe**" if remedy.unsafe else "")
    return f"| `{remedy.id}` | {_escaped(remedy.title)} | {effect} | {_escaped(remedy.cost)} |"


def _escaped(text: str) -> str:
    return text.replace("__", r"\_\_")


if __name__ == "__main__":
    sys.stdout.write(manual())
