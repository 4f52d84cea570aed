"""Saved reports and compressed logs, and what only looks like them."""

import gzip
import json

import pytest

from ipytriage import Report, explain, parsing
from ipytriage.parsing.text import decoding
from ipytriage.reading import DamagedArchive
from ipytriage.report import ReportFormatError

from ..support.text import dedented

pytestmark = pytest.mark.quick

SAVED = Report(outcome="crashed", signal="SIGBUS", message="``` is no fence here")


@pytest.mark.parametrize(
    "post",
    [
        "\ufeff{}",
        dedented("""
            ```json
            {}
            ```
            """),
        "It died:\r\n\r\n~~~\r\n{}\r\n~~~\r\nAny idea?",
        dedented("""
            I ran
            ```python
            f()
            ```
            and got
              ````json
            {}

            """),
    ],
)
def test_a_saved_report_in_a_post(post):
    assert explain(post.format(SAVED.to_json())) == SAVED


@pytest.mark.parametrize(
    "text",
    [
        '{"version": 3, "outcome": "failed", "log": "exit code 139"}',
        '{"version": 1, "outcome": "crashed", "log": "exit code 139"}',
        '{"version": "2.1", "outcome": "crashed", "message": "exit code 139"}',
        '{"version": 2, "outcome": {"passed": 0}, "message": "exit code 139"}',
        '{"version": 2, "outcome": "ok"}\n{"version": 2, "outcome": "exit code 139"}',
    ],
)
def test_another_programs_json_is_plain_text(text):
    assert explain(text).signal == explain(f"```\n{text}\n```").signal == "SIGSEGV"


@pytest.mark.parametrize(
    "post",
    [
        "{}",
        dedented("""
            See:
            ```
            {}
            ```
            """),
    ],
)
def test_a_later_or_damaged_report_says_what_to_do(post):
    later = {**SAVED.to_dict(), "version": 2, "outcome": "vanished", "new": 1}
    with pytest.raises(ReportFormatError, match="Upgrade"):
        explain(post.format(json.dumps(later)))
    with pytest.raises(ReportFormatError, match="cut short"):
        explain(post.format(SAVED.to_json()[:200]))


def test_gzip_holds_a_log_or_a_report():
    assert explain(gzip.compress(b"epoch 1\n") + gzip.compress(b"exit code 139")).signal == "SIGSEGV"
    assert explain(gzip.compress(SAVED.to_json().encode())) == SAVED


def test_damaged_gzip():
    whole = gzip.compress(b"exit code 139\n" * 50)
    for data in (whole[:2], whole[:-9], whole[:10] + b"\xff" * 20, whole[:-8] + bytes(8)):
        with pytest.raises(DamagedArchive, match="damaged or cut short"):
            explain(data)


def test_the_size_limit_holds_after_decompression(monkeypatch):
    for module in (parsing, decoding):
        monkeypatch.setattr(module, "MAX_SIZE", 1000)
    with pytest.raises(parsing.TraceTooLarge):
        explain(gzip.compress(b"x" * 1001))
