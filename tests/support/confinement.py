"""Interpreters that start under the restrictions of a container or a small machine."""

import shlex
import subprocess
import sys

import pytest

from .text import dedented

# It makes one system call fail with this errno, in the calling thread and all that it starts.
FORBID = """
import ctypes, platform, struct
def forbid(name, errno):
    numbers = {"x86_64": {"ptrace": 101, "clone": 56}, "aarch64": {"ptrace": 117, "clone": 220}}
    number = numbers[platform.machine()][name]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | errno), (6, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(program)), 0, 0) == 0
"""


def _program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def python_without_ptrace(folder):
    start = dedented("""
        import os, sys
        forbid('ptrace', 1)
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
        """)
    return _program(folder / "python-without-ptrace", f"#!{sys.executable}\n{FORBID}\n{start}")


class SmallMachine:
    """Its `python` sees a /proc/meminfo that the test writes, so that no real memory has to run out."""

    def __init__(self, folder):
        self._meminfo = folder / "meminfo"
        self._meminfo.touch()
        self.set_available(4 * 2**30)
        mount = f"mount --bind {shlex.quote(str(self._meminfo))} /proc/meminfo"
        if subprocess.run(["sh", "-c", f"unshare -rm {mount}"], capture_output=True).returncode:
            pytest.skip("this system has no mount namespaces for users")
        inner = shlex.quote(f'{mount} && exec {shlex.quote(sys.executable)} "$@"')
        self.python = _program(folder / "python-small", f'#!/bin/sh\nexec unshare -rm sh -c {inner} sh "$@"')

    def set_available(self, size):
        """A total of 1 GiB makes the margin 64 MiB."""
        with self._meminfo.open("r+") as file:
            file.write(
                dedented(f"""
                    MemTotal: {2**20} kB
                    MemAvailable: {size // 1024:12} kB
                    SwapFree: 0 kB

                    """)
            )
