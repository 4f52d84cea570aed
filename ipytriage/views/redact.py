"""Take out of a report what its owner would not want on a public tracker."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from ..report import Report

HIDDEN = "<redacted>"
_SECRET_WORD = r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|auth|authorization|cookie|key)"
# The word ends the name, so `tokenizer` and `num_tokens` are safe. A bare `key` is a dictionary's.
_SECRET_NAME = rf"(?!key\b)(?<![\w-])[\w-]{{0,40}}?{_SECRET_WORD}(?:_?id)?(?<!sort_key)(?<!monkey)"
_KNOWN_SHAPES = re.compile(
    r"""\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abeprs]-|pypi-|npm_|AIza|ya29\.)
        (?=[\w-]*[A-Z\d]|[a-z]{30})[\w-]{16,}
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b
    | \beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    | -----BEGIN[ A-Z]*PRIVATE\ KEY-----[\s\S]*?(?:-----END[ A-Z]*-----|\Z)
    """,
    re.VERBOSE,
)
# Each of these has one group: the secret itself.
_IN_CONTEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_SECRET_NAME}["']?\]?\s*(?::\s*str\s*=|[:=,](?<=["'],)|[:=])\s*[rbf]?["']([^"'\n]{{4,}})["']""",
        rf"""(?:^|[\s?&;"']){_SECRET_NAME}=(?=[^\s&"']*\d)([\w+/=.~%-]{{6,}})(?![\w(\[.])""",
        rf"--{_SECRET_WORD.replace('key', 'api-key')}[ =]([^\s\"']{{4,}})",
        r"""\bkey\s*=\s*["']([\w+/=-]{20,})["']""",
        r"\b(?:Bearer|Basic) (?=\S*\d)([\w+/=.~-]{12,})",
        r"://[^\s/:@]{0,80}:([^\s/@]+)@",
    )
]
_RANDOM_LITERAL = re.compile(r"""(?<=["'])(?=[\w+=-]*\d)(?!_Z)[A-Za-z\d+=]{32,}(?=["'])""")
_HOME = re.compile(r"(?<![\w.])(?:/home|/Users|[A-Za-z]:\\{1,2}Users)(?:/|\\{1,2})[^/\\\s\"':,)]+")


def redact(report: Report) -> Report:
    """The report without locals, the notebook's variables, home directories and anything like a token."""
    data = report.to_dict()
    data["variables"], data["keepable"] = [], {}
    if data["cause"]:
        data["cause"]["locals"] = {}
    for holder in data["memory"]["holders"]:
        holder["summary"] = ""
    for thread in data["threads"]:
        for frame in thread["frames"]:
            frame["locals"] = {}
    return Report.from_dict(_Scrubber(data).scrub(data))


class _Scrubber:
    """A secret that is recognised in one place is removed from every other too."""

    def __init__(self, data: Any) -> None:
        self.secrets = {value for name, value in os.environ.items() if _holds_secret(name, value)}
        self.seen: set[str] = set()
        self._collect(data)
        # A short one, such as "test", would take ordinary words with it.
        everywhere = sorted((secret for secret in self.secrets if len(secret) >= 8), key=len, reverse=True)
        self.anywhere = re.compile("|".join(map(re.escape, everywhere)) or "(?!)")
        home = ""
        with contextlib.suppress(RuntimeError):  # The user has none.
            home = str(Path.home()).rstrip("/")
        self.home = re.compile(rf"(?<![\w.]){re.escape(home)}(?![\w-])" if home else "(?!)")
        self.clean: dict[str, str] = {}

    def _collect(self, value: Any) -> None:
        if isinstance(value, str) and value not in self.seen:
            self.seen.add(value)
            self.secrets.update(match[1] for pattern in _IN_CONTEXT for match in pattern.finditer(value))
        elif isinstance(value, (list, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                self._collect(item)

    def scrub(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: HIDDEN if _holds_secret(k, item) else self.scrub(item) for k, item in value.items()}
        if isinstance(value, list):
            return [self.scrub(item) for item in value]
        if not isinstance(value, str):
            return value
        if value not in self.clean:
            self.clean[value] = self._scrub_text(value)
        return self.clean[value]

    def _scrub_text(self, text: str) -> str:
        for pattern in _IN_CONTEXT:
            text = pattern.sub(_hide_group, text)
        for pattern in (self.anywhere, _KNOWN_SHAPES, _RANDOM_LITERAL):
            text = pattern.sub(HIDDEN, text)
        return _HOME.sub("~", self.home.sub("~", text))


def _holds_secret(name: str, value: object) -> bool:
    named = name not in ("PWD", "OLDPWD") and re.fullmatch(_SECRET_NAME, str(name), re.IGNORECASE)
    return bool(named and value and isinstance(value, str))


def _hide_group(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start(1)] + HIDDEN + match.string[match.end(1) : match.end()]
