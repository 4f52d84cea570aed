"""The child's standard streams. Nothing is buffered, so nothing printed before a death is lost."""

import builtins
import ctypes
import functools
import getpass
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...common.logs import suppress
from ..messages import Input
from .link import KernelLink

_IONBF = 2  # This mode of setvbuf turns buffering off.


def flush_native_streams() -> None:
    """Flush Python's and C's buffers. Otherwise a fork would write their contents twice, and `os._exit` never."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(OSError, ValueError):  # The user may have closed it.
            if stream:
                type(stream).flush(stream)
    ctypes.CDLL(None).fflush(None)


def redirect_descriptors(outputs: Sequence[int]) -> None:
    for target, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, target)
    nothing = os.open(os.devnull, os.O_RDONLY)
    if nothing != 0:
        os.dup2(nothing, 0)
        os.close(nothing)
    unbuffer_native_stdout()


@functools.cache
def unbuffer_native_stdout() -> None:
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setvbuf(stdout, None, _IONBF, ctypes.c_size_t(0))


def redirect_streams(
    link: KernelLink, outputs: Sequence[int], terminals: Sequence[bool], older: Sequence[Any]
) -> None:
    """Change the stream objects in place, since logging handlers and progress bars hold them.

    `older` are the shell's own streams, which a redirection around the cell may have set aside.
    """
    for index, name in enumerate(("stdout", "stderr")):
        methods = _Writer(link, name, outputs[index], terminals[index])
        for stream in (*older[index : index + 1], getattr(sys, name)):
            for method in ("write", "writelines", "flush", "fileno", "isatty"):
                setattr(stream, method, _as_method(stream, getattr(methods, method)))


def _as_method(stream: object, action: Callable[..., Any]) -> types.MethodType:
    """Bind the action to the stream. A variable that keeps `sys.stdout.write` then returns as the kernel's own."""

    def method(_: object, *arguments: Any) -> Any:
        return action(*arguments)

    method.__name__ = action.__name__
    return types.MethodType(method, stream)


def redirect_input(link: KernelLink) -> None:
    def ask(prompt: object = "") -> str:
        return link.send(Input(str(prompt), password=False)) or ""

    def ask_password(prompt: str = "Password: ", stream: object = None, **_: object) -> str:
        return link.send(Input(str(prompt), password=True)) or ""

    builtins.input, getpass.getpass = ask, ask_password


class _Writer:
    def __init__(self, link: KernelLink, name: str, descriptor: int, terminal: bool) -> None:
        self._link, self._name, self._descriptor, self._terminal = link, name, descriptor, terminal

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._link.turn_to(self._name)
        data = text.encode("utf-8", "backslashreplace")
        while data:
            data = data[os.write(self._descriptor, data) :]
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        pass

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return self._terminal
