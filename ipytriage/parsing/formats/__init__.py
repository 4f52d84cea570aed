"""One reader a format. A reader gets the lines of one writer that no earlier reader claimed."""

from . import (
    backtraces,
    c10,
    dmesg,
    exit_codes,
    faulthandler,
    gdb,
    glibc,
    jupyter,
    last_words,
    launchers,
    lldb,
    mach,
    macos,
    nccl,
    prose,
    pyspy,
    pystack,
    rust,
    shell,
    shortened,
    tracebacks,
    windows,
)

# Stacks come first, so that a word in a frame or in a line of source is not taken for a message.
_STACKS = (
    rust,
    macos,
    pystack,
    pyspy,
    faulthandler,
    lldb,
    c10,
    backtraces,
    gdb,
    glibc,
    shortened,
    tracebacks,
)
_MESSAGES = (last_words, nccl, dmesg, windows, mach, launchers, jupyter, shell, exit_codes, prose)

STACK_READERS = (shortened.mark, *(module.read for module in _STACKS))
MESSAGE_READERS = tuple(module.read for module in _MESSAGES)
