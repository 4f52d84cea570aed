"""The `%triage apply` command that a workaround's card names."""

import hashlib

from ..report import Workaround


def workaround_id(workaround: Workaround) -> str:
    """It follows from the code alone. A card's number means other code after the next report, or after Verify."""
    return hashlib.sha256((workaround.cell or "").encode(errors="replace")).hexdigest()[:6]


def apply_command(number: int, workaround: Workaround) -> str:
    return f"%triage apply {number} --id {workaround_id(workaround)}"
