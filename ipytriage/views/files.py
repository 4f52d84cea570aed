"""Writes a report to a file, as Markdown, JSON or an HTML page that stands alone."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from ..report import Report
from .markdown import render_markdown
from .page import frame, render_html
from .page.background import section
from .page.markup import code_line, tag
from .phrases import count
from .places import editor_line, in_this_cell
from .redact import redact
from .wording import cell_frame, headline, whole_cell


def _render_document(report: Report) -> str:
    """The report as an HTML page that stands alone, for a reader who does not have the notebook."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">'
        f"{tag('title', '', headline(report))}</head>"
        '<body style="font-family:system-ui,sans-serif;margin:24px">'
        f"{render_html(report)}{_cell(report)}</body></html>\n"
    )


def _cell(report: Report) -> str:
    if not report.cell:
        return ""
    blamed = report.blamed_frame
    cited = blamed if blamed and in_this_cell(report, blamed.file) else cell_frame(report)
    current = cited and cited.line and editor_line(report, cited.file, cited.line)
    lines = whole_cell(report).rstrip().split("\n")
    rows = (
        code_line("line-current" if n == current else "line", str(n), line) for n, line in enumerate(lines, 1)
    )
    return frame(section("Cell", count(len(lines), "line"), tag("div", "code", rows), opened=True))


_WRITERS: dict[str, Callable[[Report], str]] = {
    ".md": render_markdown,
    ".markdown": render_markdown,
    ".html": _render_document,
    ".htm": _render_document,
    ".json": lambda report: report.to_json() + "\n",
}


class ExportError(Exception):
    """The report was not written. The message says why, and what to do."""


def export(
    report: Report, path: str | os.PathLike[str], *, private: bool = False, overwrite: bool = False
) -> Path:
    """Write Markdown, HTML or JSON, by the suffix. `private` keeps locals, home paths and secrets in."""
    return _write(report, path, private, overwrite)[0]


def _write(report: Report, path: str | os.PathLike[str], private: bool, overwrite: bool) -> tuple[Path, int]:
    """The file, and how many secrets were masked in it."""
    target = Path(os.path.expanduser(path))
    write = _WRITERS.get(target.suffix.lower())
    if write is None:
        raise ExportError(f"Cannot tell a format from {str(path)!r}. End the name in .md, .html or .json.")
    report, masked = (report, 0) if private else redact(report)
    text = write(report)
    try:
        with open(target, "w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ExportError(f"{target} already exists. Choose another name, or remove it first.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ExportError(f"Cannot write {target}: {reason}. Choose another place.") from None
    return target, masked


def export_and_describe(
    report: Report, path: str | os.PathLike[str], *, private: bool = False, overwrite: bool = False
) -> str:
    """Export, and return what to tell the user."""
    target, masked = _write(report, path, private, overwrite)
    if private:
        secrets = "Nothing was masked, so it holds your locals and any secrets."
    else:
        secrets = f"Masked {count(masked, 'secret')}." if masked else "No secrets were recognised."
    return f"Wrote {target.resolve()}. {secrets} Read it before you share it."


def unused_file_name() -> str:
    names = (f"ipytriage-report{f'-{number}' if number > 1 else ''}.md" for number in itertools.count(1))
    return next(name for name in names if not os.path.exists(name))
