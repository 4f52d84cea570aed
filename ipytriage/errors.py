"""The exceptions that reach the user."""

from .report import Report


class CellCrashed(RuntimeError):
    """A cell died. Its report has been shown, and is in `report`."""

    __module__ = "ipytriage"  # Tracebacks and pickles use the public name.

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        from .views import headline

        return headline(self.report)

    def _render_traceback_(self) -> list[str]:
        return [f"CellCrashed: {self}"]
