"""The exceptions that reach the user."""

from .report import Report


class BriefError(Exception):
    """IPython shows such an error as one line, since a traceback through ipytriage would tell the user nothing."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class IsolationError(BriefError, RuntimeError):
    """The cell could not be run in a child, or its changes could not be brought back. Nothing was changed."""


class CellCrashed(BriefError, RuntimeError):
    """A cell died. Its report has been shown, and is in `report`."""

    __module__ = "ipytriage"  # Tracebacks and pickles use the public name.

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        from .views import headline

        return headline(self.report)
