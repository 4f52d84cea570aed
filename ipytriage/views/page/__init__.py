"""The report as HTML that works without a kernel or a script, and in an untrusted notebook."""

from ...report import Report
from ..folding import Selection
from ..phrases import count
from . import advice, background, stacks
from .markup import Content, Html, join
from .style import DEAD_CONTROLS, ROLES, STYLE_SHEET

# Without these classes, MathJax would typeset whatever stands between two dollar signs.
NO_MATH = ("tex2jax_ignore", "mathjax_ignore")


def render_html(report: Report) -> str:
    """The report as an HTML fragment, for a notebook's output or another page."""
    return whole(report, background.picture(report))


def whole(report: Report, picture: Html, marker: str = "") -> Html:
    """The report around a timeline that is already drawn. `marker` is a CSS class that identifies this copy."""
    threads = stacks.threads(report, Selection()) if report.threads else None
    return frame(
        Html(f"<style>{STYLE_SHEET}{DEAD_CONTROLS if marker else ''}</style>"),
        advice.opening(report),
        advice.workarounds(report),
        advice.minimal_cell(report),
        advice.keepable(report),
        background.section("Stacks", stacks_note(report), threads, opened=True) if threads else None,
        background.memory(report, picture),
        background.closing(report),
        marker=marker,
    )


def frame(*contents: Content, marker: str = "") -> Html:
    classes = " ".join(filter(None, ["ipt-report", *NO_MATH, marker]))
    return Html(f'<div class="{classes}" style="{ROLES["report"]}">{join(*contents)}</div>')


def stacks_note(report: Report) -> str:
    return f"{count(len(report.threads), 'thread')}, innermost frame first"
