"""Versions and settings that a paste mentions: in collect_env's output, in paths or in passing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..common.packages import name_pattern
from ..common.platform import recognise
from .text import Line

_IS = r"(?:[ _]version)?(?: ?[:=]{1,2} ?| |-)?v?"
_NUMBER = r"(\d{1,3}\.\d{1,3}(?:\.\d{1,3})?)"
# Each name's most trustworthy wording comes first. All are matched against lower-case text.
_VERSIONS = {
    "python": (
        r"python(?: version)?:? v?([23]\.\d{1,2}(?:\.\d{1,2})?)",
        r"python([23]\.\d{1,2})\b",
    ),
    "torch": (rf"torch{_IS}([012]\.\d{{1,2}}(?:\.\d)?(?:a0|\.dev\d+|\.post\d+)?(?:\+[\w.]*\w)?)",),
    "cuda": (rf"cuda used to build pytorch: {_NUMBER}", rf"cuda(?:toolkit)?{_IS}{_NUMBER}(?! ?[gm]i?b)"),
    "cudnn": (rf"cudnn{_IS}{_NUMBER}",),
    "nccl": (rf"nccl{_IS}{_NUMBER}",),
    "numpy": (rf"numpy{_IS}{_NUMBER}",),
    "driver": (rf"driver version: {_NUMBER}",),
}
_VARIABLE = re.compile(
    r"\b((?:CUDA|NCCL|TORCH|PYTORCH|OMP|MKL|KMP|OPENBLAS|LD|MALLOC|OBJC)_[A-Z0-9_]{1,60})"
    r"(?:=|['\"]\] ?= ?| set by environment to )['\"]?([^\s'\"`]{0,300}[\w/])"
)
# Error messages recommend settings, which does not make them set.
_ADVICE = re.compile(r"consider|\btry\b|you can|\bset(?:ting)? (?!by)|run with|please|to enable", re.I)
_EXTENSIONS = re.compile(r"^Extension modules: (.*?)(?: \(total: \d+\))?$", re.M)


def read_environment(lines: Sequence[Line], involved: Sequence[str]) -> dict[str, Any]:
    """Build `Report.environment`. `involved` names the packages to look for besides the usual ones."""
    text = "\n".join(line.text for line in lines)
    lowered = text.lower()
    environment: dict[str, Any] = {}
    for name, wordings in _VERSIONS.items():
        if version := next(filter(None, (re.search(wording, lowered) for wording in wordings)), None):
            environment[name] = version[1]
    for package in involved:
        listed = re.search(rf"(?<![\w/.-])({name_pattern(package)}){_IS}{_NUMBER}(?![\d/])", lowered)
        if listed and package not in environment:
            environment[listed[1].replace("_", "-")] = listed[2]
    platform = recognise([line.text for line in lines])
    if len(systems := [name for name in ("Linux", "macOS", "Windows") if platform.has(name.lower())]) == 1:
        environment["platform"] = systems[0]
    if extensions := _EXTENSIONS.search(text):
        environment["extension_modules"] = extensions[1].split(", ")
    variables = {
        name: value
        for line in lines
        if (settings := _VARIABLE.findall(line.text)) and not _ADVICE.search(line.text)
        for name, value in settings
    }
    return {**environment, "variables": variables} if variables else environment
