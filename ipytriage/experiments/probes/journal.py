"""A journal is a folder with a file for each key, so what a probe writes there survives a crash."""

from __future__ import annotations

import json
import os
import signal
from pathlib import Path
from typing import Any, NoReturn

from ...report import Cause, from_json, to_json


class Journal:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._files: dict[str, int] = {}
        self._root = 0

    def open(self) -> None:
        """Call this in the throwaway copy before it starts any worker, so that `end_run` knows whom to kill."""
        self._root = os.getpid()

    def put(self, key: str, value: Any) -> None:
        """Replace the key's value. That takes one system call, which is cheap enough for every line of a cell."""
        if key not in self._files:
            self._files[key] = os.open(self._folder / key, os.O_WRONLY | os.O_CREAT, 0o600)
        os.pwrite(self._files[key], f"{json.dumps(value)}\n".encode(), 0)

    def add(self, key: str, value: Any) -> None:
        """Append to a list that every process of the run shares."""
        if key not in self._files:
            self._files[key] = os.open(self._folder / key, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(self._files[key], f"{json.dumps(value)}\n".encode())

    def put_cause(self, cause: Cause) -> None:
        self.put("cause", to_json(cause))

    def end_run(self) -> NoReturn:
        """Kill the throwaway copy, and with it its workers, because the probe has what it needs."""
        os.kill(self._root, signal.SIGKILL)
        os._exit(0)

    def get(self, key: str) -> Any:
        path = self._folder / key
        return json.loads(path.read_text().partition("\n")[0] or "null") if path.exists() else None

    def added(self, key: str) -> list[Any]:
        path = self._folder / key
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def cause(self) -> Cause | None:
        found = self.get("cause")
        return from_json(Cause, found, "cause") if found else None
