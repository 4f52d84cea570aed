"""A kernel that dies with no standby leaves a record, which its successor shows once."""

import pytest

from ipytriage.blackbox.record import dead_records
from ipytriage.blackbox.server import _death

from ..support.processes import CRASH
from ..support.text import dedented

WAIT_FOR_A_SAMPLE = dedented("""
    import os, pathlib, time
    while not any(p.stat().st_size for p in pathlib.Path('ipytriage').glob('*/samples')): time.sleep(0.01)
    """)


def die_and_restart(kernel, cell):
    kernel.ok("%config TriageMagics.protect = False")
    with pytest.raises(ChildProcessError):
        kernel.run(cell)
    kernel.restart()


@pytest.mark.quick
def test_the_next_load_shows_the_death_once(kernel, start_kernel):
    other = start_kernel()
    kernel.ok(f"def read():\n    {CRASH}")
    die_and_restart(kernel, "x = 1\nread()")
    assert other.ok("%reload_ext ipytriage").added == []
    shown = " ".join(kernel.ok("%load_ext ipytriage").added_text.split())
    assert "Segmentation fault in read(), line 2 of another cell, reached from line 2" in shown
    report = kernel.report()
    assert (report["signal"], report["cell"], report["origin"]) == ("SIGSEGV", "x = 1\nread()", "black-box")
    assert kernel.ok("%reload_ext ipytriage").added == []


def test_a_killed_kernel_leaves_its_memory(kernel):
    die_and_restart(kernel, f"{WAIT_FOR_A_SAMPLE}\nos.kill(os.getpid(), 9)")
    kernel.ok("%load_ext ipytriage")
    report = kernel.report()
    assert (report["outcome"], report["memory"]["samples"][0]["line"]) == ("unknown", 2)


def test_records_are_private_and_cleaned_up(kernel):
    (record,) = (kernel.folder / "ipytriage").iterdir()
    assert {path.stat().st_mode & 0o077 for path in (record.parent, record, *record.iterdir())} == {0}
    kernel.ok("%unload_ext ipytriage")
    assert not record.exists()


def test_a_childs_or_workers_death_is_not_the_kernels(kernel):
    kernel.run(f"%%isolate --backend fork\n{CRASH}")
    kernel.ok(
        f"""
        import os
        if not os.fork():
            {CRASH}
        os.wait()
        """
    )
    kernel.restart()
    assert kernel.ok("%load_ext ipytriage").added == []


@pytest.mark.parametrize("header", ["\n\n", "%%isolate\n\n"])
def test_its_lines_are_the_editors(kernel, header):
    # An isolated cell survives its own death, so the proxy has to end too.
    body = dedented(f"""
        {WAIT_FOR_A_SAMPLE}
        os.kill({kernel.pid}, 9)
        time.sleep(60)
        """)
    die_and_restart(kernel, header + body)
    kernel.ok("%load_ext ipytriage")
    report = kernel.report()
    assert (report["cell"], report["cell_offset"], report["memory"]["samples"][0]["line"]) == (body, 2, 2)


@pytest.mark.parametrize(
    ("file", "text", "is_off"),
    [
        ("ipython_config.py", "", True),
        ("ipython_config.py", "c.InteractiveShellApp.extensions = ['ipytriage']", False),
        ("startup/load.ipy", "%load_ext ipytriage", False),
    ],
)
def test_the_server_says_that_protection_is_off_only_if_it_is(start_kernel, file, text, is_off):
    kernel = start_kernel(load=False)
    (kernel.folder / "ipython/profile_default" / file).write_text(text)
    kernel.restart()
    kernel.ok("""
        import signal
        %reload_ext ipytriage
        %config TriageMagics.protect = False
    """)
    with pytest.raises(ChildProcessError):
        kernel.run("signal.raise_signal(signal.SIGSEGV)")
    (record,) = dead_records(kernel.folder / "ipytriage", "k")
    data = _death(record)["data"]
    for shown in (data["text/plain"], data["text/html"]):
        assert ("protection is off" in " ".join(shown.split())) == is_off
        assert "%triage" not in shown
    assert "%triage" not in record.report().to_json()
    assert "Run the cell again" in record.report().diagnoses[0].next_step
