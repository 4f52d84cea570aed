"""The names and descriptions of signals, and the exit codes that stand for them.

Only `signal_name` asks this machine. The rest are tables, because a pasted trace seldom comes from this machine.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from signal import Signals

from ..report import Outcome

# A process receives these signals for what it did itself. Any other signal was sent to it.
FAULT_SIGNALS = frozenset({"SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS"})


@dataclass(frozen=True)
class SignalDescription:
    number: int  # The signal's number on Linux.
    title: str | None = None  # What a report's headline calls it.
    printed: tuple[
        str, ...
    ] = ()  # What shells and runtimes print for it. The first is the one to search for.


SIGNALS = {
    "SIGHUP": SignalDescription(1, printed=("hangup",)),
    "SIGINT": SignalDescription(2),
    "SIGQUIT": SignalDescription(3),
    "SIGILL": SignalDescription(4, "Illegal instruction", (
        "illegal instruction", "invalid instruction", "illegal hardware instruction",
        "非法指令", "ungültiger maschinenbefehl", "instruction non permise",
    )),
    "SIGTRAP": SignalDescription(5, "Trap instruction", ("trace trap", "trace/breakpoint trap", "trace/bpt trap")),
    "SIGABRT": SignalDescription(6, "Aborted", (
        "abort", "aborted", "abort trap", "iot instruction", "已放弃", "abgebrochen",
    )),
    "SIGBUS": SignalDescription(7, "Bus error", ("bus error", "总线错误")),
    "SIGFPE": SignalDescription(8, "Arithmetic fault", (
        "floating point exception", "floating-point exception", "浮点数例外", "gleitkomma-ausnahme",
    )),
    "SIGKILL": SignalDescription(9, "Killed", ("killed", "已杀死", "getötet")),
    "SIGSEGV": SignalDescription(11, "Segmentation fault", (
        "segmentation fault", "segmentation violation", "段错误", "speicherzugriffsfehler",
        "erreur de segmentation", "violación de segmento", "falha de segmentação", "ошибка сегментирования",
        "errore di segmentazione", "세그멘테이션 오류",
    )),
    "SIGPIPE": SignalDescription(13),
    "SIGTERM": SignalDescription(15, "Terminated", ("terminated",)),
    "SIGXCPU": SignalDescription(24),
    "SIGSYS": SignalDescription(31, "Forbidden system call"),
}  # fmt: skip
_BY_NUMBER = {signal.number: name for name, signal in SIGNALS.items()}
_BY_WORDS = {words: name for name, signal in SIGNALS.items() for words in signal.printed}

MACH_SIGNALS = {
    "EXC_BAD_ACCESS": "SIGSEGV",
    "EXC_BAD_INSTRUCTION": "SIGILL",
    "EXC_ARITHMETIC": "SIGFPE",
    "EXC_BREAKPOINT": "SIGTRAP",
    "EXC_CRASH": "SIGABRT",
    "EXC_GUARD": "SIGKILL",
    "EXC_RESOURCE": "SIGKILL",
}

# These are regular expressions. Longer words come first, so that "abort" does not hide "abort trap".
SIGNAL_WORDS = f"(?i:{'|'.join(sorted(_BY_WORDS, key=len, reverse=True))})"
SIGNAL_NAME = f"(?:{'|'.join(SIGNALS)})"


@dataclass(frozen=True)
class WindowsStatus:
    name: str
    signal: str | None  # The signal that means the same.


STACK_OVERFLOW = 0xC00000FD
WINDOWS_STATUSES = {
    0x40000015: WindowsStatus("STATUS_FATAL_APP_EXIT", "SIGABRT"),
    0x80000003: WindowsStatus("STATUS_BREAKPOINT", "SIGTRAP"),
    0xC0000005: WindowsStatus("STATUS_ACCESS_VIOLATION", "SIGSEGV"),
    0xC0000006: WindowsStatus("STATUS_IN_PAGE_ERROR", "SIGBUS"),
    0xC0000017: WindowsStatus("STATUS_NO_MEMORY", None),
    0xC000001D: WindowsStatus("STATUS_ILLEGAL_INSTRUCTION", "SIGILL"),
    0xC000007B: WindowsStatus("STATUS_INVALID_IMAGE_FORMAT", None),
    0xC000008E: WindowsStatus("STATUS_FLOAT_DIVIDE_BY_ZERO", "SIGFPE"),
    0xC0000094: WindowsStatus("STATUS_INTEGER_DIVIDE_BY_ZERO", "SIGFPE"),
    0xC0000095: WindowsStatus("STATUS_INTEGER_OVERFLOW", "SIGFPE"),
    0xC0000096: WindowsStatus("STATUS_PRIVILEGED_INSTRUCTION", "SIGILL"),
    STACK_OVERFLOW: WindowsStatus("STATUS_STACK_OVERFLOW", "SIGSEGV"),
    0xC0000135: WindowsStatus("STATUS_DLL_NOT_FOUND", None),
    0xC0000139: WindowsStatus("STATUS_ENTRYPOINT_NOT_FOUND", None),
    0xC000013A: WindowsStatus("STATUS_CONTROL_C_EXIT", "SIGINT"),
    0xC0000142: WindowsStatus("STATUS_DLL_INIT_FAILED", None),
    0xC0000374: WindowsStatus("STATUS_HEAP_CORRUPTION", "SIGABRT"),
    0xC0000409: WindowsStatus("STATUS_STACK_BUFFER_OVERRUN", "SIGABRT"),
    0xC06D007E: WindowsStatus("ERROR_MOD_NOT_FOUND, for a delay-loaded DLL", None),
    0xC06D007F: WindowsStatus("ERROR_PROC_NOT_FOUND, in a delay-loaded DLL", None),
    0xE06D7363: WindowsStatus("an uncaught C++ exception", "SIGABRT"),
}


def signal_name(number: int) -> str:
    """The name of one of this machine's signals, or "SIG40" for one that has none."""
    try:
        return Signals(number).name
    except ValueError:
        return f"SIG{number}"


def signal_named(word: str) -> str | None:
    """The signal for a name ("SIGSEGV", "SEGV"), a Linux number or a description."""
    if re.fullmatch(r"[0-9]{1,3}", word):
        return _BY_NUMBER.get(int(word))
    name = "SIG" + word.removeprefix("SIG")
    return name if name in SIGNALS else _BY_WORDS.get(word.lower())


def signal_of_exit_code(code: int) -> str | None:
    """Python gives -N for signal N, a shell 128 + N, and a wrapper that exits with Python's code 256 - N."""
    if code in WINDOWS_STATUSES:
        return WINDOWS_STATUSES[code].signal
    if code in (-1, 255):  # These come from exit(-1) far more often than from SIGHUP.
        return None
    if 245 <= code <= 252:
        return _BY_NUMBER.get(256 - code)
    return _BY_NUMBER.get(-code if code < 0 else code - 128)


def outcome_of(signal: str) -> Outcome:
    return "crashed" if signal in FAULT_SIGNALS else "interrupted" if signal == "SIGINT" else "killed"
