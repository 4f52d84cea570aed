"""A report as text, HTML, Markdown, widgets and a timeline.

Importing this package needs only the standard library. IPython, ipywidgets and matplotlib are imported
by what uses them.
"""

from .actions import Actions, is_same_run, run_of
from .display import ShownReports, show_notices, show_text
from .files import ExportError, export, export_and_describe, unused_file_name
from .gauge import Gauge
from .markdown import render_markdown
from .page import render_html
from .text import render_checks, render_text, wants_color
from .wording import attempt_line, headline

__all__ = [
    "Actions",
    "ExportError",
    "Gauge",
    "ShownReports",
    "attempt_line",
    "export",
    "export_and_describe",
    "headline",
    "is_same_run",
    "render_checks",
    "render_html",
    "render_markdown",
    "render_text",
    "run_of",
    "show_notices",
    "show_text",
    "unused_file_name",
    "wants_color",
]
