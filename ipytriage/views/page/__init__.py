"""The report as HTML that needs no kernel, no script and no trust."""

from ...report import Report
from ..folding import Selection
from ..phrases import count
from ..wording import headline
from . import advice, background, stacks
from .markup import Content, Html, join, tag
from .style import DEAD_CONTROLS, ROLES, STYLE_SHEET

# Without these classes, MathJax would typeset whatever stands between two dollar signs.
NO_MATH = ("tex2jax_ignore", "mathjax_ignore")


def render_html(report: Report) -> str:
    """A fragment, for a notebook's output or another page."""
    return whole(report, background.picture(report))


def render_document(report: Report) -> str:
    """A page that stands alone."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">'
        f"{tag('title', '', headline(report))}</head>"
        f'<body style="font-family:system-ui,sans-serif;margin:24px">{render_html(report)}</body></html>\n'
    )


def whole(report: Report, picture: Html, marker: str = "") -> Html:
    """`marker` is a class by which this copy can be found."""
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
