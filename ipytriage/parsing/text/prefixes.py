"""Removes what loggers, launchers and people put in front of each line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .line import LANDMARK, RUST_SYMBOL, Writer
from .sections import heading

_TIME = r"\d{1,2}:\d\d:\d\d(?:[.,:]\d{1,9})?(?: ?[AP]M\b)?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_DATE = (
    r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{2,4}"
    r"|(?:[A-Z][a-z]{2} )?[A-Z][a-z]{2} [ \d]?\d(?:, \d{4})?)"
)
_STAMP = rf"(?:{_DATE}(?:[T_]|,? ))?{_TIME}(?: \d{{4}}(?=\]))?"
_LEVEL = r"(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL)"
_PLACE = r"[\w./-]{1,200}:\d+\]"

# A group named rank, pid or label tells the writers of one log apart.
_KNOWN = (
    r">(?:>(?!> ))*(?!>)|//(?= |$)|#(?= |$)|[│┃|](?= |$)|E(?=   )",  # quotes, comments, boxes, pytest
    r"\[(?:rank|default|Rank)(?P<rank>\d{1,6})\]:?|\[rank (?P<rank>\d{1,6})\]:?",  # torchrun
    r"\[\d+,(?P<rank>\d{1,6})\]<std(?:err|out)>:",  # mpirun --tag-output
    r"\[(?P<label>[A-Za-z][\w.-]{0,80}) {0,20}:(?P<pid>\d{3,8})(?: ?:\d+(?::\d+)?)?\]",  # Open MPI, UCX
    r"\((?P<label>[\w:. ]{1,60}) pid=(?P<pid>\d{1,8})(?:, ip=[\d.]+)?\)",  # Ray, vLLM
    rf"(?P<rank>\d{{1,4}}):(?= |$)(?! (?:{RUST_SYMBOL}))",  # srun --label
    r"(?P<label>\d{1,3}(?:\.\d{1,3}){3}|[a-z][a-z-]{0,30}\d[a-z\d.-]{0,40}):(?= |$)",  # pdsh
    r"(?P<label>[a-z][\w.-]{0,60}[-_]\d+) +\|",  # docker compose
    r"(?P<label>[a-z][\w.-]{0,60})  +\|(?= |$)",  # the same, for a service with no number
    r"#\d{1,3} \d{1,5}\.\d{1,3}(?= |$)",  # docker build
    r"\[(?P<label>pod/[\w./-]{1,200})\]",  # kubectl --prefix
    rf"{_STAMP} [\w.-]+ (?:kernel|[\w.-]+\[(?P<pid>\d{{1,8}})\]):",  # syslog
    rf"\[[IWEFCD] {_STAMP} \w+\]|(?:info|warn|error|debug) {_STAMP}:",  # Jupyter, VS Code
    rf"\[?[IWE]\d{{3,4}} {_TIME} (?:\d+ )? *{_PLACE}|\[[IWE] {_PLACE}",  # glog and c10, unless it is fatal
    rf"\[{_STAMP} [IWEFC] \d+ \d+\] (?:\(\w+\) )?\w+\.cc:\d+:",  # Ray's native log
    rf"\[{_STAMP} (?P<label>(?:[DTPE]P\d{{1,4}} ?){{1,4}})\]",  # SGLang
    rf"{_LEVEL} \d\d-\d\d {_TIME} \[?{_PLACE}",  # vLLM
    rf"(?:\[{_STAMP}\]:?|{_STAMP}(?::|(?=\s|$)))(?: [-|](?= ))?"
    rf"(?:\s(?:\[(?i:{_LEVEL})\]|{_LEVEL}\b:?(?: +[-|](?= ))?|std(?:err|out) F))?",
    r"\[ *\d{1,10}\.\d{3,9}\]|\d+\.\ds\t\d+(?=\s)",  # dmesg, Kaggle
)
_MAX_DEPTH = 8
_MAX_LEARNT = 4
_MAX_LENGTH = 160


def _one_pattern(alternatives: Sequence[str]) -> re.Pattern[str]:
    """Join the alternatives. Group names may not repeat in a pattern, so each gets its position as a suffix."""
    joined = "|".join(alternatives)
    numbered = re.sub(r"\(\?P<(\w+)>", lambda group: f"(?P<{group[1]}_{group.start()}>", joined)
    return re.compile(rf"[ \t]{{0,12}}(?:{numbered}) ?")


_PREFIX = _one_pattern(_KNOWN)


@dataclass(frozen=True, slots=True)
class Row:
    """A line as pasted, less its prefixes."""

    text: str
    writer: Writer
    width: int  # This includes the prefixes, since they count when a terminal wraps the line.


def without_prefixes(texts: Sequence[str]) -> list[Row]:
    rows = [strip_known(Row(text, Writer(), len(text))) for text in texts]
    # A prefix that never has anything after it, such as `[rank 1]`, is a heading for the lines below.
    writers = {Writer(), *(row.writer for row in rows if row.text.strip())}
    rows = [
        Row(text, Writer(), row.width) if row.writer not in writers and heading(text.strip()) else row
        for text, row in zip(texts, rows, strict=True)
    ]
    for pattern, names_writer in _learn(rows):
        rows = [_strip_learnt(row, pattern, names_writer) for row in rows]
    return rows


def strip_known(row: Row) -> Row:
    start, writer = 0, row.writer
    for _ in range(_MAX_DEPTH):
        prefix = _PREFIX.match(row.text, start)
        if not prefix:
            break
        start = prefix.end()
        if prefix.lastgroup:
            named = {name.partition("_")[0]: value for name, value in prefix.groupdict().items() if value}
            writer = Writer(
                writer.label + named.get("label", ""),
                int(named["rank"]) if "rank" in named else writer.rank,
                int(named["pid"]) if "pid" in named else writer.pid,
            )
    return Row(row.text[start:], writer, row.width) if start else row


def _learn(rows: Sequence[Row]) -> list[tuple[re.Pattern[str], bool]]:
    """Find unknown prefixes, and whether each names a process.

    A prefix is text that stands before several landmarks, and differs only in its numbers.
    """
    seen: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        landmark = LANDMARK.search(row.text, 0, _MAX_LENGTH + 500)
        # pystack starts each frame with its language, which is no prefix.
        before = row.text[: landmark.start()].strip() if landmark else ""
        prefix = before.removesuffix("(Python)").removesuffix("(C)").strip()
        if 0 < len(prefix) <= _MAX_LENGTH:
            seen[_shape(prefix)].append(prefix)
    common = sorted(seen.items(), key=lambda item: -len(item[1]))[:_MAX_LEARNT]
    # Numbers that come back name a process. Those that never do are a clock or a line count.
    return [
        (re.compile(rf"\s*({shape}) ?"), len(set(prefixes)) * 2 <= len(prefixes) and ":\\d+:" not in shape)
        for shape, prefixes in common
        if len(prefixes) >= 2
    ]


def _shape(prefix: str) -> str:
    parts = re.findall(r"\d+|\s+|.", prefix)
    return "".join(
        r"\d+" if part.isdecimal() else r"\s+" if part.isspace() else re.escape(part) for part in parts
    )


def _strip_learnt(row: Row, pattern: re.Pattern[str], names_writer: bool) -> Row:
    prefix = pattern.match(row.text)
    if not prefix:
        return row
    writer = replace(row.writer, label=row.writer.label + prefix[1]) if names_writer else row.writer
    return strip_known(Row(row.text[prefix.end() :], writer, row.width))
