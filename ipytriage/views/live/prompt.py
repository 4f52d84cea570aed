"""The strip under the buttons, which asks before a re-run and then shows its progress."""

from collections.abc import Callable, Sequence
from functools import partial

import ipywidgets

from ...common.logs import log_exception
from ...report import Notice, Report
from ..actions import Progress
from ..files import ExportError, export_and_describe, unused_file_name
from ..page.markup import Content, join, progress_line, prose, tag
from .widgets import WidgetSet


class Prompt:
    """A question with its buttons. The controls are made on first use, since most reports are only read."""

    def __init__(self, widgets: WidgetSet) -> None:
        self._widgets = widgets
        self._message = widgets.html("", "ipt-grow")
        self.box = widgets.box([], "ipt-row", "ipt-prompt")
        self._on_yes: Callable[[], None] | None = None
        self._controls: dict[str, ipywidgets.Widget] = {}
        self._running = False

    def say(self, *contents: Content) -> None:
        self._on_yes = None
        self._message.value = str(tag("div", "", join(*contents), role="status"))
        self.box.children = [self._message]

    def confirm_rerun(self, warning: str, work: Callable[[Progress], str]) -> None:
        """Show the warning, and run `work` if the user agrees. `work` returns what to say afterwards."""
        if not self._running:
            self._ask(warning, "Re-run the cell", partial(self._run, work))

    def offer_export(self, report: Report) -> None:
        if self._running:
            return
        self._ask(
            "Write a `.md`, `.html` or `.json` file, without locals, home paths or tokens:",
            "Save",
            partial(self._export, report),
            suggestion=unused_file_name(),
        )

    def offer_keeping(self, names: Sequence[str], keep: Callable[[Sequence[str]], Sequence[Notice]]) -> None:
        def work(_: Progress) -> str:
            return " ".join(
                notice.text for notice in keep(self._controls["name"].value.replace(",", " ").split())
            )

        if not self._running:
            text = "Replace these variables by what they were at the death:"
            self._ask(text, "Keep", partial(self._run, work), suggestion=" ".join(names))

    def _ask(self, text: str, answer: str, on_yes: Callable[[], None], suggestion: str = "") -> None:
        """Show a question. A `suggestion` appears in a field in which the user can change it."""
        if not self._controls:
            self._controls = {
                "name": self._widgets.make(ipywidgets.Text),
                "yes": self._widgets.button("", "", self._yes, "ipt-confirm"),
                "no": self._widgets.button("Cancel", "", self._dismiss),
            }
            # The field's only message is for Enter. `on_submit` listens to the same, but is deprecated.
            self._controls["name"].on_msg(self._yes)
        name, yes, no = self._controls.values()
        name.value, yes.description = suggestion, answer
        name.placeholder = "File name" if answer == "Save" else "Names"
        self.say(prose(text))
        self._on_yes = on_yes
        self.box.children = [self._message, *([name] if suggestion else []), yes, no]

    def _yes(self, *_: object) -> None:
        if self._on_yes:  # A double click arrives after the first has been answered.
            self._on_yes()

    def _dismiss(self) -> None:
        self._on_yes = None
        self.box.children = []

    def _export(self, report: Report) -> None:
        try:
            done = export_and_describe(report, self._controls["name"].value.strip())
        except ExportError as error:
            self._message.value = str(join(str(error)))
        else:
            self.say(done)

    def _run(self, work: Callable[[Progress], str]) -> None:
        hint = tag("span", "muted", " Interrupt the kernel to stop.")
        self._running = True
        self.say("Starting…", hint)
        try:
            self.say(
                prose(work(lambda done, total, text: self.say(progress_line(done, total, text)[1], hint)))
            )
        except KeyboardInterrupt:
            self.say("Stopped.")
        except Exception as error:  # A button has no cell in which a traceback could appear.
            log_exception(error)
            self.say(prose(str(error) or type(error).__name__))
        finally:
            self._running = False
