"""Writes docs/diagnoses.md from the catalogue: `python -m ipytriage.diagnosis.manual > docs/diagnoses.md`."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from .catalogue import CATALOGUE
from .entry import Entry, Run
from .remedy import Remedy

_INTRODUCTION = """\
# Diagnoses

<!-- Generated: python -m ipytriage.diagnosis.manual > docs/diagnoses.md -->

A report lists up to four diagnoses, first causes before their echoes. Each has a stable `code`, a `family`
and the evidence that it rests on. An ordinary exception, a warning or a breakpoint gets none.

| confidence | meaning |
|---|---|
| certain | The program or the system said so, or a value or a re-run shows it. |
| likely | The evidence fits this cause best, but another could give it too. |
| possible | The evidence is thin. Take the next step that the diagnosis names. |

A diagnosis that rests on a [bad value or a bad item](causes.md) takes the family of the death that it led to.

A workaround **fixes** the bug, **avoids** it, or **reveals** it by turning the death into a clear error or
showing more. For an isolated cell it is that cell, rewritten, and it is offered only if the cell or the
variables that it uses hold something to change. For a pasted trace it is a snippet. Shell commands are never run
for you.

The tests run or paste every example below. The CUDA, NCCL, MPS, macOS and Windows entries are tested on text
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
    example = entry.example
    if isinstance(example, str):
        yield f"```text\n{example}\n```"
    elif isinstance(example, Run):
        yield f"```python\n{example.cell}\n```"
        if example.locate:
            yield "And then `%triage locate`."
    else:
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
