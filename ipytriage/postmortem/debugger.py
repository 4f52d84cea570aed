"""Opens pdb in a dead cell's frames. pdb runs in a fork of the post-mortem copy, and the kernel relays its text."""

from __future__ import annotations

import builtins
import functools
import io
import pdb
import sys
import types
from typing import Any

from ..common.channel import Channel
from ..monitor import is_user_file
from ..report import Frame
from .copy import DeathContext
from .requests import served

_PROMPT = "ipdb> "
_CRASHED = (
    "The debugger's process crashed, as it does when it touches what killed the cell. Only the debugger has "
    "ended: `%debug` opens it again."
)


def debug(keeper: int, original: int, place: Frame | None) -> None:
    """Debug the thread that was at `place`. Raises NoCopyError."""
    where = (place.file, place.line) if place else None
    try:
        with served(keeper, original, functools.partial(_serve, where)) as channel:
            while (message := channel.receive()) is not None:
                is_prompt, text = message
                if is_prompt:
                    channel.send(_read(text))
                else:
                    print(text, end="", flush=True)
    except EOFError:
        print(_CRASHED, file=sys.stderr)
    except KeyboardInterrupt:
        print("The debugger was stopped.", file=sys.stderr)


def _read(prompt: str) -> str:
    try:
        return f"{input(prompt)}\n"
    except EOFError:
        return ""


class _Terminal(io.TextIOBase):
    """pdb's stdin and stdout. Whole lines are sent at once, and an unfinished line becomes the next prompt."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._unfinished = channel, ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._channel.send((False, lines + newline))
        return len(text)

    def ask(self, prompt: object = "") -> str:
        self.write(str(prompt))
        if not (line := self.readline()):
            raise EOFError
        return line.removesuffix("\n")

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        prompt, self._unfinished = self._unfinished, ""
        self._channel.send((True, prompt))
        try:
            return str(self._channel.receive())
        except EOFError:
            return ""


class _Debugger(pdb.Pdb):
    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[types.FrameType, int]], int]:
        """Start at the user's innermost frame. `down` leads into the libraries that it has called."""
        stack, _ = super().get_stack(None, t)
        users = [index for index, (frame, _) in enumerate(stack) if is_user_file(frame.f_code.co_filename)]
        return stack, users[-1] if users else len(stack) - 1


def _serve(where: tuple[str | None, int | None] | None, channel: Channel, death: DeathContext) -> None:
    def rank(item: tuple[int, list[types.FrameType]]) -> tuple[bool, bool, bool]:
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in item[1]]
        return where in places, any(is_user_file(file) for file, _ in places), item[0] == death.ident

    _, frames = max(death.stacks.items(), key=rank)
    traceback = None
    for frame in _without_ipython(frames):
        traceback = types.TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
    terminal: Any = _Terminal(channel)
    sys.stdin = sys.stdout = sys.stderr = terminal
    # ipykernel's `input` would wait for a front end that this copy cannot reach.
    vars(builtins)["input"] = terminal.ask
    debugger = _Debugger(stdin=terminal, stdout=terminal, nosigint=True, readrc=False)
    debugger.prompt = _PROMPT
    debugger.reset()
    debugger.interaction(None, traceback)
    channel.send(None)


def _without_ipython(frames: list[types.FrameType]) -> list[types.FrameType]:
    """Drop the frames outside the user's outermost one, which are IPython's."""
    users = [index for index, frame in enumerate(frames) if is_user_file(frame.f_code.co_filename)]
    return frames[: users[-1] + 1] if users else frames
