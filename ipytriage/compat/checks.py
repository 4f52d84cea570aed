"""Checks that a private part of another project is still there, before ipytriage relies on it."""

import sys
from operator import attrgetter
from typing import Any

from ..common.logs import log


class UnsupportedVersionError(RuntimeError):
    """This version of Python or of a library lacks a private part that ipytriage needs."""

    @classmethod
    def of(cls, library: str, problem: str) -> "UnsupportedVersionError":
        """`library` is "Python" or the name of a module, and `problem` a clause such as "it has no `_fid`"."""
        if library == "Python":
            version = sys.version.split()[0]
        else:
            version = getattr(sys.modules.get(library), "__version__", "of an unknown version")
        error = cls(
            f"ipytriage does not know {library} {version}: {problem}. "
            f"Upgrade ipytriage, or use a version of {library} that docs/platforms.md lists."
        )
        log("%s", error)
        return error


def private(library: str, owner: object, path: str) -> Any:
    """The attribute of `owner` at a dotted path, such as "_C._set_neg"."""
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        name = getattr(owner, "__name__", type(owner).__name__)
        raise UnsupportedVersionError.of(library, f"it has no `{name}.{path}`") from None


def require(library: str, owner: object, *paths: str) -> None:
    """Check every part that a change needs before the change begins, so that it is never left half done."""
    for path in paths:
        private(library, owner, path)
