"""The report as an HTML page that stands alone, for a reader who does not have the notebook."""

from ..report import Report
from .markdown import whole_cell
from .page import frame, render_html
from .page.background import section
from .page.markup import code_line, tag
from .phrases import count
from .places import editor_line, in_this_cell
from .wording import cell_frame, headline


def render_document(report: Report) -> str:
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
