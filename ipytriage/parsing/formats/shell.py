"""A signal, as a shell, a parent process or a crash handler reports it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import SIGNAL_NAME, SIGNAL_WORDS, signal_named
from ..findings import Ending, ParsedFindings, Weight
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


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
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
