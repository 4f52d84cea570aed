"""The names of the modules that a process has imported."""

import sys
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar


@dataclass(frozen=True)
class Imported:
    names: frozenset[str]
    mark: tuple[int, str]  # How many there are, and the latest.
    _last: ClassVar["Imported | None"] = None

    @classmethod
    def now(cls) -> "Imported":
        """It is the same object until the next import, which spares listing and comparing the names."""
        # In one call into C, so that no other thread can import in between.
        mark = len(sys.modules), next(chain.from_iterable(map(reversed, [sys.modules])))
        if cls._last is None or cls._last.mark != mark:
            cls._last = cls(frozenset(sys.modules), mark)
        return cls._last
