"""The signal or exit code with which a process ended, as shells, parent processes and Windows report it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import (
    SIGNAL_NAME,
    SIGNAL_WORDS,
    STACK_OVERFLOW,
    WINDOWS_STATUSES,
    outcome_of,
    signal_named,
    signal_of_exit_code,
)
from ...report import Outcome
from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight, native_frame
from ..text import Line

_SIGNAL = rf"(?P<signal>{SIGNAL_NAME}|{SIGNAL_WORDS}|\d{{1,2}}\b|SEGV|ABRT|KILL|BUS|ILL|FPE)"
_WORDS = rf"(?P<signal>{SIGNAL_WORDS})"
# The shell's own line is also the best message that such a paste has.
_SHELL = (
    re.compile(rf"^{_WORDS}(?:: \d+)?(?: ?\([^()]{{1,40}}\))?[.!]?$"),
    re.compile(rf"{_WORDS} ?\((?i:core dumped)\)"),
    re.compile(rf"(?:line \d+: \d+|^\[\d+\] ?[+-]? ?(?:\d+)?|^zsh:|^\S*sh: \d+) {_WORDS}(?!\w)"),
    re.compile(r"(?<=[^\w\s\"'`]|\d)(?P<signal>Segmentation fault|Killed|Aborted|Bus error)$"),
)
_OTHERS = (
    re.compile(
        r"(?i:(?:killed|terminated|interrupted|exited|died|failed|stopped|crashed) (?:by|with|on|due to|from)"
        rf"|caught|received|got|fatal|due to) (?:fatal |deadly )?(?i:signal)(?: number)?:? ?['(]?{_SIGNAL}"
    ),
    re.compile(rf"Worker \(pid:\d+\) was sent (?P<signal>{SIGNAL_NAME})!"),  # gunicorn
    re.compile(rf"Received (?:Signals\.)?{_SIGNAL} death signal"),
    re.compile(rf"^(?:traceback ?: )?Signal:? {_SIGNAL}|Signals\.(?P<enum>{SIGNAL_NAME})"),
    re.compile(
        rf"\*\*\* (?P<signal>{SIGNAL_NAME}) |(?P<loky>{SIGNAL_NAME})\(-\d+\)|^(?P<alone>{SIGNAL_NAME})$"
    ),
    re.compile(rf"Unexpected {_WORDS} encountered in worker|code=(?:killed|dumped), status=(?P<systemd>\d+)"),
    re.compile(
        r"AddressSanitizer: (?P<signal>SEGV|BUS|FPE|ILL)|`(?P<paddle>Segmentation fault)` is detected"
    ),
)
_ADDRESS = re.compile(r"(?:at address:?|unknown address|SIG[A-Z]+ \(@) ?(0x[0-9a-f]{1,16}|\(nil\))")


def read_signals(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read a signal, as a shell, a parent process or a crash handler reports it."""
    for line in lines:
        for pattern in (*_SHELL, *_OTHERS):
            if match := pattern.search(line.text):
                words = next(group for group in match.groups() if group)
                message = line.text[match.start("signal") :] if pattern in _SHELL else None
                found.add_signal("signal", line, signal_named(words), message)
                break
        else:
            if line.text.lower().endswith("(core dumped)"):  # The signal's name is in another language.
                found.add_ending("signal", Ending(line, Weight.STATUS, "crashed", line.text))
        if address := _ADDRESS.search(line.text):
            found.add_fault(address[1])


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


def read_exit_codes(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read a shell's 139, Python's -11, and Windows's codes in hexadecimal, signed or unsigned."""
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
    """The code as a number. Windows's codes come out unsigned, whichever way they were written."""
    base = 16 if code[:2].lower() == "0x" else base_of_eight_digits if len(code) == 8 else 10
    value = int(code, base)
    return value % 2**32 if value < _PAST_SIGNALS else value


_WINDOWS_FATAL = re.compile(r"Windows fatal exception: (?:code (?P<code>0x[0-9a-f]{8})|(?P<words>.+))")
_WINDOWS_CODES = {
    "access violation": 0xC0000005,
    "page error": 0xC0000006,
    "float divide by zero": 0xC000008E,
    "int divide by zero": 0xC0000094,
    "integer overflow": 0xC0000095,
    "stack overflow": STACK_OVERFLOW,
}
_WINDOWS_MODULE = re.compile(r"(?:Faulting module name|Fault Module Name): ([^,\s]+)")
_WINDOWS_THROWN = re.compile(
    r"(?:Exception thrown|(?:Unhandled|First-chance) exception) at (?P<address>0x[0-9A-Fa-f]{1,16})"
    r" \((?P<library>[^()]{1,260})\)"
)
_WINDOWS_ADDRESS = re.compile(
    r"(?i:access violation) (?:reading|writing)(?: location)? (0x[0-9A-Fa-f]{1,16})"
)


def read_windows(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read fatal exceptions, as faulthandler, the Event Viewer and Visual Studio word them."""
    for line in lines:
        if thrown := _WINDOWS_THROWN.search(line.text):
            frame = native_frame(None, **thrown.groupdict())
            found.add_stack("windows", ParsedStack(line, Part.FAULTED, frames=[frame]))
        if fatal := _WINDOWS_FATAL.match(line.text):
            code = int(fatal["code"], 16) if fatal["code"] else _WINDOWS_CODES.get(fatal["words"], 0)
            add_windows_status(found, line, code, exited=False)
        elif module := _WINDOWS_MODULE.search(line.text):
            found.add_stack(
                "windows", ParsedStack(line, Part.FAULTED, frames=[native_frame(None, library=module[1])])
            )
        elif address := _WINDOWS_ADDRESS.search(line.text):
            found.add_fault(address[1])
