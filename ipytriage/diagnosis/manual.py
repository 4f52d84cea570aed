"""Generates docs/diagnoses.md and the pages of docs/diagnoses/ from the catalogue."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .catalogue import CATALOGUE
from .entry import Entry, Explains, LiveExample

COMMAND = "python -m ipytriage.diagnosis.manual --write docs"
_INDEX = "diagnoses.md"
_INTRODUCTION = """\
A diagnosis is what ipytriage takes to be the cause of a failure. A report lists up to four, with first causes
before their consequences. Each has a stable `code`, a `family` and the evidence that it rests on. An ordinary
exception, a warning or a breakpoint gets none.

| confidence | meaning |
|---|---|
| certain | The program or the system named the cause, or a value or a re-run shows it. |
| likely | The evidence fits this cause best, but another could give it too. Or it shows how, and not why. |
| possible | The evidence is thin, or only the symptom is known and the title says so. Take the next step. |

Confidence is about the cause: that there was a segmentation fault is a fact for the headline. Where the cause is
not known, the diagnosis names the package that owns the innermost frame, its version, and words to search its
tracker for. A second diagnosis is left out if the first explains it.

## Workarounds

A workaround **fixes** the bug, **avoids** it, or **reveals** it by turning the death into a clear error or
showing more. For an isolated cell it is that cell, rewritten, and it is offered only if the cell or the
variables that it uses hold something to change. For a pasted trace it is a snippet, offered if something
in the text points to it. Each one [fits the platform](traces.md#advice-for-your-platform).
Shell commands are never run for you. [One table](diagnoses/workarounds.md) lists them all, with their costs.

## Families and codes

Each family has a page, with an explanation and an example for every code. These are the general kinds of failure.
Those of particular libraries are [known signatures](traces.md#known-signatures). A diagnosis that rests on a
[bad value or a bad item](causes.md) takes the family of the death that it led to.

The tests run or paste every example. The CUDA, ROCm, NCCL, MPS, macOS and Windows entries are tested on text
and constructed reports alone: neither they nor their workarounds have been run on such a machine."""


def pages() -> dict[str, str]:
    """The text of each page, by its path within docs/."""
    families: dict[str, list[Entry]] = {}
    for entry in sorted(CATALOGUE, key=lambda entry: entry.family):
        families.setdefault(entry.family, []).append(entry)
    made = {_INDEX: _page("Diagnoses", _INTRODUCTION, "\n".join(_index_rows(families)))}
    for family, entries in families.items():
        back = f"The [index of diagnoses](../{_INDEX}) lists the other families, and explains confidence."
        sections = (block for entry in entries for block in _section(entry))
        made[f"diagnoses/{family}.md"] = _page(f"Diagnoses: {family}", back, *sections)
    back = (
        f"The [index of diagnoses](../{_INDEX}#workarounds) explains the effects, and when each is offered."
    )
    made["diagnoses/workarounds.md"] = _page("All workarounds", back, "\n".join(_workaround_rows()))
    return made


def _page(title: str, *blocks: str) -> str:
    return "\n\n".join([f"# {title}", f"<!-- Generated: {COMMAND} -->", *blocks]) + "\n"


def _index_rows(families: dict[str, list[Entry]]) -> Iterator[str]:
    yield "| family | code | title |\n|---|---|---|"
    for family, entries in families.items():
        page = f"diagnoses/{family}.md"
        for entry in entries:
            heading = f"**[{family}]({page})**" if entry is entries[0] else ""
            yield f"| {heading} | [{entry.code}]({page}#{entry.code}) | {_escaped(entry.title)} |"


def _section(entry: Entry) -> Iterator[str]:
    yield f"## {entry.code}"
    yield f"**{_escaped(entry.title)}.** {_escaped(entry.explanation)}"
    if entry.explains is not Explains.CAUSE:
        yield f"Its confidence is never more than *{entry.explains.value}*."
    example = entry.example
    if isinstance(example, str):
        yield f"```text\n{example}\n```"
    elif isinstance(example, LiveExample):
        yield f"```python\n{example.cell}\n```"
        if example.locate:
            yield "Then run `%triage locate`."
    elif example:
        yield "It is recognised from the GPU's use of memory over time, for a cell such as:"
        yield f"```python\n{example.cell}\n```"
    if ids := dict.fromkeys(f"`{remedy.id}`" for remedy in entry.remedies):
        yield f"[Workarounds](workarounds.md): {', '.join(ids)}."
    if entry.next_step:
        yield f"Next step: {_escaped(entry.next_step)}"


def _workaround_rows() -> Iterator[str]:
    yield "| id | what it does | effect | cost |\n|---|---|---|---|"
    remedies = {remedy.id: remedy for entry in CATALOGUE for remedy in entry.remedies}
    for name, remedy in sorted(remedies.items()):
        effect = remedy.effect + (", **unsafe**" if remedy.unsafe else "")
        yield f"| `{name}` | {_escaped(remedy.title)} | {effect} | {_escaped(remedy.cost)} |"


def _escaped(text: str) -> str:
    return text.replace("__", r"\_\_")


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the index of diagnoses, docs/diagnoses.md.")
    parser.add_argument("--write", metavar="FOLDER", type=Path, help="write all the pages there instead")
    folder = parser.parse_args().write
    if folder is None:
        print(pages()[_INDEX], end="")
        return
    try:
        (folder / "diagnoses").mkdir(parents=True, exist_ok=True)
        for path, text in pages().items():
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
