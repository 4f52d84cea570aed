"""Write a report to a file."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from ..report import Report
from .markdown import render_markdown
from .page import render_document
from .redact import redact

_WRITERS: dict[str, Callable[[Report], str]] = {
    ".md": render_markdown,
    ".markdown": render_markdown,
    ".html": render_document,
    ".htm": render_document,
    ".json": lambda report: report.to_json() + "\n",
}


class ExportError(Exception):
    """The report was not written. The message says why, and what to do."""


def export(
    report: Report, path: str | os.PathLike[str], *, private: bool = False, overwrite: bool = False
) -> Path:
    """Write Markdown, HTML or JSON, by the suffix. `private` keeps locals, home paths and tokens in."""
    target = Path(os.path.expanduser(path))
    write = _WRITERS.get(target.suffix.lower())
    if write is None:
        raise ExportError(f"Cannot tell a format from {str(path)!r}. End the name in .md, .html or .json.")
    text = write(report if private else redact(report))
    try:
        with open(target, "w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ExportError(f"{target} already exists. Choose another name, or remove it first.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ExportError(f"Cannot write {target}: {reason}. Choose another place.") from None
    return target


def export_and_describe(
    report: Report, path: str | os.PathLike[str], *, private: bool = False, overwrite: bool = False
) -> str:
    """Export, and return what to tell the user."""
    target = export(report, path, private=private, overwrite=overwrite)
    return f"Wrote {target.resolve()}. Read it before you share it."


def unused_file_name() -> str:
    names = (f"ipytriage-report{f'-{number}' if number > 1 else ''}.md" for number in itertools.count(1))
    return next(name for name in names if not os.path.exists(name))
