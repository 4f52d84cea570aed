"""From a report to its ranked diagnoses and their workarounds, by pure functions."""

from __future__ import annotations

import dataclasses

from ..report import Report

__all__ = ["diagnose"]


def diagnose(report: Report) -> Report:
    """The report with its diagnoses, best first, and any cause that they show. If nothing is wrong, it gets none."""
    if report.outcome == "finished" and report.origin != "trace":
        return dataclasses.replace(report, diagnoses=())
    # Most cells finish, and those should not pay for loading the catalogue.
    from .ranking import with_diagnoses

    return with_diagnoses(report)
