"""Turns pasted traces and saved reports into one diagnosed report."""

import dataclasses
import gzip
import io
import json
import re
import typing
import zlib
from collections.abc import Iterator, Sequence

from . import parsing
from .diagnosis import diagnose
from .monitor import join_ranks
from .parsing.text import decode
from .report import Outcome, Report, ReportFormatError

_GZIP = b"\x1f\x8b"
_FENCE = re.compile(r"^[ \t]{0,12}(?:```|~~~).*", re.M)
_OUTCOMES = typing.get_args(Outcome)
_KEYS = {"version", *(field.name for field in dataclasses.fields(Report))}
# No other program's JSON shares this many keys with a report, and no later format will share fewer.
_DECISIVE_KEYS = 12
_START_OF_SAVED = re.compile(
    r'\s*\{\s*"version"\s*:\s*\d+\s*,\s*"outcome"\s*'
    rf'(?::\s*"(?:{"|".join(_OUTCOMES)})"\s*,\s*"state"|[^,}}]{{0,40}}(?:,[\s"\w]{{0,20}})?\Z)'
)


class DamagedArchive(ValueError):
    """The data starts as gzip does, and cannot be decompressed."""


def read_file(source: str | int) -> bytes:
    """Read a path or a descriptor, up to one byte past the size limit, so that `decode` refuses a larger file."""
    with open(source, "rb", closefd=isinstance(source, str)) as file:
        return file.read(parsing.MAX_SIZE + 1)


def read_any(texts: Sequence[str | bytes]) -> Report:
    """Several saved reports are the ranks of one job. Several traces are read as one."""
    for text in texts:
        if not isinstance(text, (str, bytes)):
            raise TypeError(f"Give the trace's text, not a {type(text).__name__}. For a file, read it first.")
    decoded = [decode(_decompressed(text)) for text in texts]
    saved = [_saved_reports(text) for text in decoded]
    reports = [report for found in saved for report in found]
    if pasted := [text for text, found in zip(decoded, saved, strict=True) if not found]:
        reports.append(diagnose(parsing.read("\n".join(pasted))))
    return reports[0] if len(reports) == 1 else diagnose(join_ranks(reports))


def _decompressed(data: str | bytes) -> str | bytes:
    """Unpack gzip data up to one byte past the size limit, so that `decode` refuses a larger text."""
    if isinstance(data, str) or not data.startswith(_GZIP) or len(data) > parsing.MAX_SIZE:
        return data
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            return file.read(parsing.MAX_SIZE + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DamagedArchive(
            f"The gzip file is damaged or cut short ({error}). "
            "Copy it again, or read what is left with `zcat FILE | ipytriage explain -`."
        ) from None


def _saved_reports(text: str) -> list[Report]:
    """The report that the whole text is, or those in its Markdown fences."""
    if '"outcome"' not in text or '"version"' not in text:
        return []
    return list(filter(None, map(_saved, _between_fences(text.removeprefix("\ufeff")))))


def _between_fences(text: str) -> Iterator[str]:
    """Split the text at Markdown fences. No line of JSON starts with one, so a report is never split."""
    start = 0
    for fence in _FENCE.finditer(text):
        yield text[start : fence.start()]
        start = fence.end()
    yield text[start:]


def _saved(text: str) -> Report | None:
    if not re.match(r"\s*\{", text):
        return None
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _START_OF_SAVED.match(text):
            raise ReportFormatError(
                f"The saved report is damaged or cut short ({error}). Export it again."
            ) from None
        return None
    return Report.from_dict(data) if _is_report(data) else None


def _is_report(data: dict[str, object]) -> bool:
    """Other programs also write "version" and "outcome", so the rest has to agree."""
    if type(data.get("version")) is not int:
        return False
    return len(data.keys() & _KEYS) >= _DECISIVE_KEYS or (
        data.keys() <= _KEYS and data.get("outcome") in _OUTCOMES
    )
