"""The names of signals and exit codes. They are tables, since a paste seldom comes from this machine."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..report import Outcome

_BY_NUMBER = {
    1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS",
    8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV", 13: "SIGPIPE", 15: "SIGTERM", 24: "SIGXCPU", 31: "SIGSYS",
}  # fmt: skip
_BY_WORDS = {
    "segmentation fault": "SIGSEGV",
    "segmentation violation": "SIGSEGV",
    "aborted": "SIGABRT",
    "abort trap": "SIGABRT",
    "abort": "SIGABRT",
    "iot instruction": "SIGABRT",
    "bus error": "SIGBUS",
    "illegal instruction": "SIGILL",
    "invalid instruction": "SIGILL",
    "illegal hardware instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "floating-point exception": "SIGFPE",
    "trace/breakpoint trap": "SIGTRAP",
    "trace/bpt trap": "SIGTRAP",
    "trace trap": "SIGTRAP",
    "killed": "SIGKILL",
    "terminated": "SIGTERM",
    "hangup": "SIGHUP",
    # As shells print them in other languages.
    **dict.fromkeys(("段错误", "speicherzugriffsfehler", "erreur de segmentation"), "SIGSEGV"),
    **dict.fromkeys(("violación de segmento", "falha de segmentação", "ошибка сегментирования"), "SIGSEGV"),
    **dict.fromkeys(("errore di segmentazione", "세그멘테이션 오류"), "SIGSEGV"),
    **dict.fromkeys(("已放弃", "abgebrochen"), "SIGABRT"),
    **dict.fromkeys(("已杀死", "getötet"), "SIGKILL"),
    **dict.fromkeys(("非法指令", "ungültiger maschinenbefehl", "instruction non permise"), "SIGILL"),
    **dict.fromkeys(("浮点数例外", "gleitkomma-ausnahme"), "SIGFPE"),
    "总线错误": "SIGBUS",
}
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP", "SIGSYS")

MACH_SIGNALS = {
    "EXC_BAD_ACCESS": "SIGSEGV",
    "EXC_BAD_INSTRUCTION": "SIGILL",
    "EXC_ARITHMETIC": "SIGFPE",
    "EXC_BREAKPOINT": "SIGTRAP",
    "EXC_CRASH": "SIGABRT",
    "EXC_GUARD": "SIGKILL",
    "EXC_RESOURCE": "SIGKILL",
}

SIGNAL_WORDS = f"(?i:{'|'.join(_BY_WORDS)})"
SIGNAL_NAME = f"(?:{'|'.join(_BY_NUMBER.values())})"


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


def signal_named(word: str) -> str | None:
    """The signal for a name ("SIGSEGV", "SEGV"), a Linux number or a description."""
    if re.fullmatch(r"[0-9]{1,3}", word):
        return _BY_NUMBER.get(int(word))
    name = "SIG" + word.removeprefix("SIG")
    return name if name in _BY_NUMBER.values() else _BY_WORDS.get(word.lower())


def signal_of_exit_code(code: int) -> str | None:
    """Python gives -N for signal N, a shell 128 + N, and a wrapper that exits with Python's code 256 - N."""
    if code in WINDOWS_STATUSES:
        return WINDOWS_STATUSES[code].signal
    if code in (-1, 255):  # Far more often exit(-1) than a hang-up.
        return None
    if 245 <= code <= 252:
        return _BY_NUMBER.get(256 - code)
    return _BY_NUMBER.get(-code if code < 0 else code - 128)


def outcome_of(signal: str) -> Outcome:
    return "crashed" if signal in _FAULTS else "interrupted" if signal == "SIGINT" else "killed"
