"""Every kind of mess gives the clean text's result."""

import functools
from dataclasses import replace
from itertools import chain, zip_longest

import pytest

from ipytriage import explain
from ipytriage.parsing import read

from .messes import FILLED, LOSSLESS, LOSSY, prefixed, typographic
from .pastes import SAMPLES, findings, places

pytestmark = pytest.mark.quick

# A JSON file is attached, not pasted through a terminal or a mail program.
PASTED = [name for name in SAMPLES if name != "colab_log"]
# These are undone before the text is split into lines, in the same way whatever the format is.
OF_BYTES = ("CRLF", "BOM", "BOM in a str", "UTF-16", "UTF-16 with no mark", "UTF-32", "after a hole of zeros")


@functools.cache
def clean(name):
    return read(SAMPLES[name])


@pytest.mark.parametrize("mess", [*LOSSLESS, *LOSSY])
def test_a_mess_changes_nothing(mess):
    for name in ("colab_log", "faulthandler", "gdb") if mess in OF_BYTES else PASTED:
        messy = read({**LOSSLESS, **LOSSY}[mess](SAMPLES[name]))
        assert findings(messy) == findings(clean(name)), name
        if mess in LOSSLESS:
            assert messy.output == clean(name).output, name


@pytest.mark.parametrize("name", ["faulthandler", "gdb", "traceback"])
def test_invalid_bytes_are_left_out_and_named(name):
    report = read(b"\xff\xc3" + SAMPLES[name].encode().replace(b"\n", b"\xfe\n\x80"))
    assert [notice.code for notice in report.notices] == ["not-utf-8"]
    assert replace(report, notices=()) == clean(name)


def test_utf_16_keeps_characters_beyond_ascii():
    assert read(SAMPLES["rich"].encode("utf-16")) == clean("rich")


def test_a_file_in_a_windows_code_page_says_how_to_save_it():
    report = read(typographic(SAMPLES["faulthandler"]).encode("cp1252"))
    assert report.signal == "SIGSEGV"
    assert "save the text as UTF-8" in report.notices[0].text


def test_a_lost_escape_character_is_no_invalid_byte():
    assert read("\ufffd[31mSegmentation fault\ufffd[0m") == read("Segmentation fault")


def gist(text):
    report = explain(text)
    families = [diagnosis.family for diagnosis in report.diagnoses[:1]]
    return report.outcome, report.signal, list(map(places, report.threads)), families


@pytest.mark.parametrize("name", PASTED)
def test_refilled_text_keeps_its_frames_and_cause(name):
    """Where a long message ended can no longer be told, so the messages are not compared."""
    expected = gist(SAMPLES[name])
    assert {mess: gist(fill(SAMPLES[name])) for mess, fill in FILLED.items()} == dict.fromkeys(
        FILLED, expected
    )


def test_interleaved_ranks_are_untangled():
    ranks = (prefixed(f"[rank{rank}]: ")(SAMPLES["faulthandler"]).splitlines() for rank in (0, 1))
    report = read("\n".join(chain.from_iterable(zip_longest(*ranks))))
    for rank in (0, 1):
        threads = [thread for thread in report.threads if thread.rank == rank]
        assert sorted(map(places, threads)) == sorted(map(places, clean("faulthandler").threads))
