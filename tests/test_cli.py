"""The command line."""

import gzip
import json
import random
import signal
import sys

import pytest

from ipytriage.course import copy_notebooks, split_arguments

from .support.processes import CRASH, ipytriage, run_program
from .support.scripts import watch


@pytest.mark.parametrize(
    ("source", "status", "reports"),
    [
        ("pass", 0, False),
        ("raise SystemExit(3)", 3, False),
        ("1 / 0", 1, False),
        ("import os; os._exit(5)", 5, True),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, True),
        (CRASH, -signal.SIGSEGV, True),
    ],
)
@pytest.mark.quick
def test_run_exits_as_the_script_did(tmp_path, source, status, reports):
    done, _ = watch(tmp_path, source)
    assert (done.returncode, "Environment" in done.stderr) == (status, reports)
    assert "\x1b" not in done.stderr


def test_the_script_gets_its_arguments_and_input(tmp_path):
    (tmp_path / "s.py").write_text("print(__name__, __import__('sys').argv, input())")
    done = ipytriage(
        "run", "--timeout", "60", "s.py", "--json", "-m", "x y", folder=tmp_path, stdin="typed\n"
    )
    assert done.stdout == "__main__ ['s.py', '--json', '-m', 'x y'] typed\n"
    assert ipytriage("run", "-m", "s", "-v", folder=tmp_path, stdin="a\n").stdout.endswith("'-v'] a\n")


def test_explain_opens_a_saved_report_whole(tmp_path):
    _, report = watch(tmp_path, CRASH)
    assert json.loads(ipytriage("explain", "--json", tmp_path / "report.json").stdout) == report.to_dict()


def test_explain_reads_a_gzipped_log(tmp_path):
    (tmp_path / "x.log.gz").write_bytes(gzip.compress(b"Process finished with exit code 139"))
    assert "Segmentation fault" in ipytriage("explain", tmp_path / "x.log.gz").stdout
    piped = run_program(
        "sh", "-c", '"$0" -S -m ipytriage explain - < x.log.gz', sys.executable, folder=tmp_path
    )
    assert "Segmentation fault" in piped.stdout


@pytest.mark.quick
def test_explain_reads_standard_input():
    assert "Segmentation fault" in ipytriage("explain", "-", stdin="exit code 139").stdout
    assert "faulthandler" in ipytriage("explain", "-", stdin="good morning").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["explain", "absent.txt"], "absent.txt: No such file"),
        (["explain", "."], "Is a directory"),
        (["explain", "cut.json"], "cut short"),
        (["explain", "cut.gz"], "gzip file is damaged"),
        (["run"], "Name a script"),
        (["run", "absent.py"], "no script 'absent.py'"),
        (["run", "--memory-limit", "big", "cut.json"], "'big' is not a size"),
        (["run", "--json", "absent/r.json", "cut.json"], "folder that exists"),
        (["lab"], "JupyterLab is not installed"),
        (["lab", "--port", "9000"], "in ipytriage-course, but"),
        (["lab", "one", "--ip", "::1", "two"], "Both 'one' and 'two'"),
    ],
)
def test_bad_input_is_one_line(tmp_path, arguments, words):
    (tmp_path / "cut.json").write_text('{"version": 1, "outcome": "cra')
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"Segmentation fault")[:-9])
    done = ipytriage(*arguments, folder=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


def test_lab_keeps_a_learners_edits(tmp_path):
    tour = copy_notebooks(tmp_path)
    tour.write_text("mine")
    copy_notebooks(tmp_path)
    assert (tour.name, tour.read_text()) == ("01-tour.ipynb", "mine")
    assert len(list(tmp_path.glob("*.ipynb"))) >= 8


JUPYTER_OPTIONS = {
    "--ip 127.0.0.1": "--ip=127.0.0.1",
    "--port 9000": "--port=9000",
    "--port-retries=0": "--port-retries=0",
    "--ServerApp.base_url /x/": "--ServerApp.base_url=/x/",
    "--ServerApp.shutdown_no_activity_timeout -1": "--ServerApp.shutdown_no_activity_timeout=-1",
    "--IdentityProvider.token ": "--IdentityProvider.token=",
    **{flag: flag for flag in ("--no-browser", "--debug", "-y", "--allow-root", "--expose-app-in-browser")},
}


def test_lab_finds_its_folder_anywhere_among_jupyters_options():
    chance = random.Random(1)
    for _ in range(40):
        options = chance.sample(sorted(JUPYTER_OPTIONS), chance.randrange(5))
        folder, place = chance.choice([[], ["mine"], ["9000"]]), chance.randint(0, len(options))
        words = [word for part in options[:place] + folder + options[place:] for word in part.split(" ")]
        found, passed_on = split_arguments(words)
        assert [str(found)] == (folder or ["ipytriage-course"])
        assert passed_on == [JUPYTER_OPTIONS[option] for option in options]


def test_lab_gives_jupyter_its_options(tmp_path):
    (tmp_path / "mine.py").write_text("c.ServerApp.base_url = '/mine/'")
    options = ["--ip", "127.0.0.1", "--show-config-json", "here", "--port", "9000", "--config", "mine.py"]
    done = run_program(sys.executable, "-m", "ipytriage", "lab", *options, folder=tmp_path)
    settings = json.loads(done.stdout)["ServerApp"]
    assert (settings["ip"], int(settings["port"]), settings["base_url"]) == ("127.0.0.1", 9000, "/mine/")
    assert {path.name for path in tmp_path.iterdir()} == {"here", "mine.py"}
