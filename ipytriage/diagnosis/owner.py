"""Finds the package whose code failed, which a diagnosis names when it does not know the cause."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.packages import name_pattern, package_of
from ..report import Frame
from .stacks import Stack, describe, label

# These packages and frames only pass a call on to someone else's code, or load it.
_CALLERS = {"ipykernel", "ipython", "ipytriage", "cffi", "pytest", "pluggy", "joblib", "cloudpickle"}
_LOADER = re.compile(r"^load_library @ |^_?(?:wrapped_)?call_impl @ ")


@dataclass(frozen=True)
class Owner:
    package: str  # pip's name for it, which has only letters, digits and hyphens and so is safe in a command.
    version: str | None
    frame: Frame
    callee: Frame | None  # The frame that failed, where that is in a library outside any package.

    @property
    def sentence(self) -> str:
        name = f"{self.package} {self.version}" if self.version else f"{self.package} (version not shown)"
        if self.callee:
            return f"The innermost frame, {describe(self.callee)}, is in no package. It was called by {name}"
        return f"The innermost frame, {describe(self.frame)}, belongs to {name}"


def owner_of(stack: Stack, environment: Mapping[str, Any]) -> Owner | None:
    """Find the package of the innermost frame that has one, unless the user's own code comes first."""
    foreign = {id(frame) for frame in stack.foreign}
    callee = None
    for frame in stack.frames:
        if frame.kind == "native" and id(frame) not in foreign:
            continue
        package = package_of(frame)
        if package is None and not frame.user:
            callee = callee or (frame if frame.kind == "native" and frame.library else None)
        elif package is None or package in _CALLERS or _LOADER.match(label(frame)):
            return None
        else:
            names = (name for name in sorted(environment) if re.fullmatch(name_pattern(package), name))
            name = next(names, package)
            version = environment.get(name)
            return Owner(name, version if isinstance(version, str) else None, frame, callee)
    return None
