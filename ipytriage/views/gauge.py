"""The small display that shows how a long cell is doing, and goes when it ends."""

import sys
from collections import deque
from collections.abc import Sequence

from ..common.units import duration_text, size_text
from ..report import Report, Sample, Thread
from . import page
from .display import Output, in_notebook
from .folding import Selection
from .page import stacks
from .page.markup import Html, bar, details, progress_line, tag
from .phrases import one_line, printable
from .timeline import sparkline

_APPEARS_AFTER = 3.0  # A cell that ends within this many seconds shows no gauge.


def _place(threads: Sequence[Thread]) -> str:
    frame = Report(threads=tuple(threads)).user_frame
    return f" at {one_line(frame.source, 100)}" if frame and frame.source else ""


class Gauge:
    """A running cell's memory, progress and stalls. It adds no output until it has something to show."""

    def __init__(self) -> None:
        self._output = Output("gauge")
        self._parts: dict[str, tuple[str, Html]] = {}
        self._history: deque[int] = deque(maxlen=24)

    def memory(self, sample: Sample, limit: int | None) -> None:
        self._history.append(sample.host)
        # In a terminal, a line that rewrites itself would garble the cell's own output.
        if sample.t < _APPEARS_AFTER or not in_notebook():
            return
        amounts = [f"host {size_text(sample.host)}" + (f" of {size_text(limit)}" if limit else "")]
        for name, use in (sample.gpu or {}).items():
            if amount := use.allocated or use.process:
                amounts.append(f"GPU {name} {size_text(amount)}")
        elapsed, text = f"isolated, {duration_text(sample.t // 1)}", " · ".join(amounts)
        trend = tag("span", "call", sparkline(self._history))
        level = bar(sample.host / limit) if limit else " · "
        self._set("memory", (f"{elapsed} · {text}", tag("span", "muted", elapsed, level, text, " ", trend)))

    def stalled(self, seconds: float, threads: Sequence[Thread]) -> None:
        """Say where a cell that makes no progress is. With no threads, take the message away."""
        text = f"No progress for {duration_text(seconds // 1)}{_place(threads)}."
        self._set_stacks(f"{text} Interrupt the kernel to get a report.", threads)

    def unanswered(self, threads: Sequence[Thread]) -> None:
        """Say where an ordinary cell is that has not answered Stop."""
        text = (
            f"The cell has not answered Stop: it is in native code{_place(threads)}. You can wait for it. "
            "A second Stop ends it and rolls your variables back."
        )
        self._set_stacks(text, threads or [Thread()])

    def status(self, text: str) -> None:
        """Say what is being waited for. An empty text takes it away."""
        self._set("status", (one_line(text), tag("span", "muted", one_line(text))) if text else None)

    def progress(self, done: int, total: int, text: str) -> None:
        self._set("status", progress_line(done, total, text))

    def close(self) -> None:
        self._parts.clear()
        if self._output.shown:
            self._output.set("", "")

    def _set_stacks(self, text: str, threads: Sequence[Thread]) -> None:
        shown = threads and details(
            "notice", text, stacks.threads(Report(threads=tuple(threads)), Selection())
        )
        self._set("stalled", (text, Html(shown)) if shown else None)

    def _set(self, name: str, part: tuple[str, Html] | None) -> None:
        if part == self._parts.get(name):
            return
        if part is None:
            del self._parts[name]
        else:
            self._parts[name] = part
        if in_notebook():
            html = page.frame(tag("div", "", markup) for _, markup in self._parts.values())
            self._output.set(printable("\n".join(text for text, _ in self._parts.values())), html)
        elif part:
            print(printable(part[0]), file=sys.stderr)
