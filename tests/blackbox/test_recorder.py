"""A kernel that dies with no standby leaves a record, which its successor shows once."""

import pytest

from ..support.processes import CRASH


def die_and_restart(kernel, cell):
    kernel.ok("%config TriageMagics.protect = False")
    with pytest.raises(ChildProcessError):
        kernel.run(cell)
    kernel.restart()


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
    wait = "while not any(p.stat().st_size for p in pathlib.Path('ipytriage').glob('*/samples')): time.sleep(0.01)"
    die_and_restart(kernel, f"import os, pathlib, time\n{wait}\nos.kill(os.getpid(), 9)")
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
    kernel.ok(f"import os\nif not os.fork():\n    {CRASH}\nos.wait()")
    kernel.restart()
    assert kernel.ok("%load_ext ipytriage").added == []
