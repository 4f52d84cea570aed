"""macOS crash reports, and the Mach exceptions that people quote from them."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from ...common.signals import MACH_SIGNALS, SIGNAL_NAME, outcome_of
from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight, native_frame
from ..text import Line

_TYPE = re.compile(rf"(?:Exception Type: |^)(?P<mach>EXC_[A-Z_]+)(?: \((?P<signal>{SIGNAL_NAME}))?")
_ADDRESS = re.compile(r"KERN_(?:INVALID_ADDRESS|PROTECTION_FAILURE) at (0x[0-9a-f]+)")
_OVERFLOW = re.compile(r"Thread stack size exceeded|-{1,3}> STACK GUARD", re.I)
_THREAD = re.compile(
    r"Thread (?P<number>\d+)(?P<crashed> Crashed)?:(?::? (?:Dispatch queue: )?(?P<name>.+))?$"
)
_FRAME = re.compile(
    r"(?P<number>\d{1,4}) (?!LWP |Thread 0x|process \d)(?P<library>\S+(?: \S+){0,2}?) (?P<address>0x[0-9a-f]{6,16}) "
    r"(?P<symbol>.+?)(?: \+ \d+)?(?: \((?P<file>[^() ]+):(?P<line>\d+)\))?(?: \[inlined\])?$"
)
_IMAGE = re.compile(r"0x[0-9a-f]+ - 0x[0-9a-f]+ [^/]*(/.*)?")
_REGISTERS = re.compile(r"(?:\w{2,6}: 0x[0-9a-f]{8,16} ?){2,}")


def read_crash_report(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read a crash report, as text or as the JSON of an .ips file."""
    stack: ParsedStack | None = None
    header: re.Match[str] | None = None
    for line in lines:
        if thread := _THREAD.match(line.text):
            header, stack = thread, None
            if "EXC_" not in line.text:  # Xcode puts the exception where a report has the thread's name.
                found.claim(line)
        elif frame := _FRAME.match(line.text):
            if not stack or frame["number"] == "0":
                stack, header = found.add_stack("macos", _stack(line, header)), None
            place = {name: frame[name] for name in ("library", "address", "file", "line")}
            symbol = None if frame["symbol"].startswith("0x") else frame["symbol"]
            stack.frames.append(native_frame(symbol, **place))
            found.claim(line)
        elif image := _IMAGE.match(line.text):
            found.libraries += filter(None, [image[1]])
            found.claim(line)
        elif _REGISTERS.match(line.text):
            found.claim(line)
        else:
            _read_exception(line, line.text, found)
    if "macos" not in found.formats:  # Console shows the text and then the same report as JSON.
        _read_json(lines, found)


def _stack(line: Line, header: re.Match[str] | None) -> ParsedStack:
    if not header:
        return ParsedStack(line, Part.SHOWN)
    if "EXC_" in header[0]:
        return ParsedStack(line, Part.FAULTED)
    return ParsedStack(line, Part.FAULTED if header["crashed"] else Part.BYSTANDER, header["name"])


def _read_exception(line: Line, text: str, found: ParsedFindings) -> None:
    if "EXC_" in text and (kind := _TYPE.search(text)):
        found.add_signal("macos", line, kind["signal"] or MACH_SIGNALS.get(kind["mach"]))
    if address := _ADDRESS.search(text):
        found.add_fault(address[1])
    found.stack_overflow |= bool(_OVERFLOW.search(text))


def _read_json(lines: Sequence[Line], found: ParsedFindings) -> None:
    if not any('"faultingThread"' in line.text for line in lines):
        return
    text = "".join(line.text for line in lines)
    exception = _json_value(text, "exception", {})
    summary = "{} ({}) {}".format(*(exception.get(key, "") for key in ("type", "signal", "subtype")))
    _read_exception(lines[0], summary, found)
    paths = [_string(image, "path") for image in _json_value(text, "usedImages", [])]
    found.libraries += filter(None, paths)
    for thread in _json_value(text, "threads", []):
        if not isinstance(thread, dict) or not isinstance(thread.get("frames"), list):
            continue
        part = Part.FAULTED if thread.get("triggered") else Part.BYSTANDER
        stack = found.add_stack(
            "macos", ParsedStack(lines[0], part, _string(thread, "name") or _string(thread, "queue"))
        )
        for frame in thread["frames"]:
            index = frame.get("imageIndex") if isinstance(frame, dict) else None
            library = paths[index] if isinstance(index, int) and 0 <= index < len(paths) else None
            stack.frames.append(native_frame(_string(frame, "symbol"), library=library))


def _json_value(text: str, key: str, default: Any) -> Any:
    """The value of one key. The keys are read one by one, because a pasted report is seldom whole."""
    start = re.search(rf'"{key}" ?: ?', text)
    try:
        value = json.JSONDecoder().raw_decode(text, start.end())[0] if start else default
    except (ValueError, RecursionError):
        return default
    return value if isinstance(value, type(default)) else default


def _string(record: object, key: str) -> str | None:
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, str) else None


_MACH_EXCEPTION = re.compile(
    rf"\b(?P<name>{'|'.join(MACH_SIGNALS)})\b"
    rf"(?P<details>`? ?[(/] ?(?:(?P<signal>{SIGNAL_NAME})|code ?=|KERN_)|.{{0,40}}?0x[0-9a-f])?"
)
_MACH_ADDRESS = re.compile(r"(?:address ?[=:]?|\bat) ?(0x[0-9a-fA-F]{1,16})\b")
_MACH_DENIAL = re.compile(r"(?:\b(?:no|not|never|without)|n't) [^.,;]{0,30}$")


def read_mach_exceptions(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read exceptions such as EXC_BAD_ACCESS that are quoted outside a crash report or lldb's own line."""
    understood = {ending.line.number for ending in found.endings}
    for line in lines:
        exception = _MACH_EXCEPTION.search(line.text) if "EXC_" in line.text else None
        if not exception or _MACH_DENIAL.search(line.text, 0, exception.start()):
            continue
        if exception["name"] == "EXC_BAD_ACCESS" and (
            address := _MACH_ADDRESS.search(line.text, exception.end("name"))
        ):
            found.add_fault(address[1])
        if line.number in understood:
            continue
        signal = exception["signal"] or MACH_SIGNALS[exception["name"]]
        if exception["details"]:
            found.add_signal("macos", line, signal)
        else:
            found.add_ending("prose", Ending(line, Weight.HEARSAY, outcome_of(signal), signal=signal))
