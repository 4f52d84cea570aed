"""IPYTRIAGE_LOG collects what every process does, and changes nothing that the user sees."""

import re
import sys

import pytest

from ..support.processes import CRASH, ipytriage, run_program
from ..support.text import dedented

pytestmark = pytest.mark.quick

RECORD = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} (.+?)\[(\d+)\] ([\w.]*):\d+ (.*)", re.MULTILINE)
SUPPRESSING = dedented("""
    from ipytriage.common.logs import suppress
    for _ in range(100):
        with suppress(KeyError):
            {}["narrow"]
    with suppress(Exception):
        1 / 0
    with suppress(KeyError):
        raise SystemExit(7)
    """)


def test_every_process_of_a_notebook_writes_to_one_file(start_kernel):
    kernel = start_kernel(load=False)
    kernel.ok("""
        %env IPYTRIAGE_LOG=triage.log
        %load_ext ipytriage
        import os
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        password = "open" + "sesame"
        """)
    first = kernel.evaluate("os.getpid()")
    assert kernel.run(f"%%isolate\n{CRASH}").error == "CellCrashed"
    second = kernel.evaluate("os.getpid()")
    quiet = kernel.ok("%%isolate --backend fresh\nfresh = os.getpid()")
    assert (quiet.stdout, quiet.stderr, quiet.added) == ("", "", [])

    text = (kernel.folder / "triage.log").read_text()
    writers = {(role, int(pid)) for role, pid, _, _ in RECORD.findall(text)}
    assert {
        ("proxy", kernel.pid),
        ("child kernel", first),
        ("child kernel", second),
        ("fresh child", kernel.evaluate("fresh")),
    } <= writers
    assert {"monitor", "spare"} <= {role for role, _ in writers}
    assert "opensesame" not in text and "string_at" not in text
    assert list((kernel.folder / "elsewhere").iterdir()) == []


def test_a_log_that_cannot_be_written_is_named_and_stops_nothing(start_kernel, tmp_path):
    path = tmp_path / "missing" / "triage.log"
    kernel = start_kernel(load=False, IPYTRIAGE_LOG=path)
    loaded = kernel.ok("%load_ext ipytriage")
    assert "cannot be written: No such file" in " ".join((loaded.added_text + loaded.stderr).split())
    assert kernel.run(CRASH).error == "CellCrashed"


@pytest.mark.parametrize("folder", [".", "missing"])
def test_a_script_has_a_log_too(tmp_path, folder):
    (tmp_path / "script.py").write_text(CRASH)
    done = ipytriage("run", "script.py", folder=tmp_path, IPYTRIAGE_LOG=f"{folder}/triage.log")
    assert done.returncode == -11 and "Segmentation fault" in done.stderr
    assert done.stderr.count("cannot be written") == (folder == "missing")
    if folder == ".":
        assert any("watcher" in role for role, *_ in RECORD.findall((tmp_path / "triage.log").read_text()))


def test_suppressed_exceptions_are_recorded_up_to_a_limit(tmp_path):
    done = run_program(sys.executable, "-c", SUPPRESSING, folder=tmp_path, IPYTRIAGE_LOG="triage.log")
    assert (done.returncode, done.stderr) == (7, "")
    text = (tmp_path / "triage.log").read_text()
    *narrow, broad = (message for *_, message in RECORD.findall(text))
    assert narrow == ["suppressed: KeyError: 'narrow'"] * 19 + [
        "suppressed (no more from this line): KeyError: 'narrow'"
    ]
    assert broad.startswith("suppressed: Traceback") and text.endswith(
        "ZeroDivisionError: division by zero\n"
    )


def test_it_is_off_unless_it_is_asked_for(tmp_path):
    done = run_program(sys.executable, "-c", SUPPRESSING, folder=tmp_path, IPYTRIAGE_LOG="")
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (7, "", [])
