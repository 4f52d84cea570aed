"""Turns a report into its ranked diagnoses and their workarounds, by pure functions."""

import dataclasses

from ..report import Report

__all__ = ["diagnose"]


def diagnose(report: Report) -> Report:
    """Add the report's diagnoses, best first, and any cause that they show. A cell that finished gets none."""
    if report.outcome == "finished" and report.origin != "trace":
        return dataclasses.replace(report, diagnoses=())
    # Most cells finish, and those should not pay for loading the catalogue.
    from .ranking import with_diagnoses

    return with_diagnoses(report)
