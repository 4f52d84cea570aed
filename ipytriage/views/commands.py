"""The `%triage` commands that a report names."""

import hashlib
import re

from ..report import Diagnosis, Report, Workaround

_SENTENCE_WITH_COMMAND = re.compile(r"(?:^|(?<=\. ))(?:(?!\. ).)*?%(?:triage|debug)\b.*?(?:\.(?= )|$)")
_RUN_AGAIN = "Run the cell again with ipytriage protecting it, for a report that can search for the cause."


def workaround_id(workaround: Workaround) -> str:
    """It follows from the code alone. A card's number means other code after the next report, or after Verify."""
    return hashlib.sha256((workaround.cell or "").encode(errors="replace")).hexdigest()[:6]


def apply_command(number: int, workaround: Workaround) -> str:
    return f"%triage apply {number} --id {workaround_id(workaround)}"


def next_step(report: Report, diagnosis: Diagnosis) -> str | None:
    """A black box's cell ran in a kernel that is gone, so no command can run it again or open its frames."""
    if report.origin != "black-box" or not diagnosis.next_step:
        return diagnosis.next_step
    return _SENTENCE_WITH_COMMAND.sub(_RUN_AGAIN, diagnosis.next_step)
