"""A reader for each format. A reader gets the lines of one writer that no earlier reader has claimed."""

from . import (
    backtraces,
    exit_status,
    gdb,
    host_logs,
    lldb,
    macos,
    messages,
    python_dumps,
    shortened,
    tracebacks,
)

# Stacks are read first, so that a word in a frame or in a line of source is not taken for a message.
STACK_READERS = (
    shortened.mark,
    backtraces.read_rust,
    macos.read_crash_report,
    python_dumps.read_pystack,
    python_dumps.read_py_spy,
    python_dumps.read_faulthandler,
    lldb.read,
    backtraces.read_c10,
    backtraces.read_crash_handlers,
    gdb.read,
    backtraces.read_glibc,
    shortened.read,
    tracebacks.read,
)
MESSAGE_READERS = (
    messages.read_fatal_messages,
    host_logs.read_nccl,
    host_logs.read_dmesg,
    exit_status.read_windows,
    macos.read_mach_exceptions,
    host_logs.read_launchers,
    host_logs.read_jupyter,
    exit_status.read_signals,
    exit_status.read_exit_codes,
    messages.read_prose,
)
