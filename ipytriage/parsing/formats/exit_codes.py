"""Exit codes: a shell's 139, Python's -11, and Windows's in hexadecimal, signed or unsigned."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import STACK_OVERFLOW, WINDOWS_STATUSES, outcome_of, signal_of_exit_code
from ...report import Outcome
from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_CODE = r"(?P<code>0x[0-9a-f]{1,8}|-?[0-9]{1,10})(?!\w|[.:]\d)"
_WORDED = re.compile(
    r"(?:\bexit(?:ed|s|ing)?(?: unexpectedly)?(?: with)?(?: (?:an? |non-?zero |exit |error |return )*)?"
    r"[ _-]?(?:code|status|value)?|\breturn[ _]?code|non-zero code|\berrorlevel|\brc(?==)|\$\?"
    r"|\b(?:terminated|died|failed) with (?:error )?code(?= -)|\bdied(?= \(-))"
    rf"(?: of| is| was)?[\"']? ?[:=]? ?[(\['\"`]?{_CODE}",
    re.I,
)
_ALONE = re.compile(rf"(?:(?:error |status )?code:? )?{_CODE}$", re.I)
_WINDOWS = re.compile(r"(?<![\w.])(?P<code>(?:0x)?[c8e]0[0-9a-f]{6}|-107\d{7}|322\d{7})(?!\w)", re.I)
_PAST_SIGNALS = -256


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for at, line in enumerate(lines):
        windows = [_value(match["code"], 16) for match in _WINDOWS.finditer(line.text)]
        if status := next((code for code in windows if code in WINDOWS_STATUSES), None):
            add_windows_status(found, line, status, exited="exception" not in line.text.lower())
        elif worded := _WORDED.search(line.text):
            add_exit_code(found, "exit-code", line, _value(worded["code"]))
        elif alone := _ALONE.match(line.text):
            code = _value(alone["code"])
            if lines[at - 1].text.endswith("$?") or (len(lines) == 1 and signal_of_exit_code(code)):
                add_exit_code(found, "exit-code", line, code)


def add_exit_code(
    found: ParsedFindings, format_name: str, line: Line, code: int, rank: int | None = None
) -> None:
    if code in WINDOWS_STATUSES:
        add_windows_status(found, line, code, exited=True)
    elif signal := signal_of_exit_code(code):
        found.add_ending(
            format_name, Ending(line, Weight.STATUS, outcome_of(signal), None, signal, code, rank)
        )
    else:
        outcome: Outcome = "exited" if code else "finished"
        found.add_ending(format_name, Ending(line, Weight.ECHO, outcome, exit_code=code, rank=rank))


def add_windows_status(found: ParsedFindings, line: Line, code: int, *, exited: bool) -> None:
    status = WINDOWS_STATUSES.get(code)
    signal = status.signal if status else None
    outcome = outcome_of(signal) if signal else "crashed"
    found.add_ending(
        "windows", Ending(line, Weight.STATUS, outcome, line.text, signal, code if exited else None)
    )
    found.stack_overflow |= code == STACK_OVERFLOW
    if status:
        found.remarks[line.number] = f"Exit code 0x{code:08X} is {status.name}"


def _value(code: str, base_of_eight_digits: int = 10) -> int:
    """Windows's codes come out unsigned, whichever way they were written."""
    base = 16 if code[:2].lower() == "0x" else base_of_eight_digits if len(code) == 8 else 10
    value = int(code, base)
    return value % 2**32 if value < _PAST_SIGNALS else value
