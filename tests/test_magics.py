"""The magics' own behaviour: options, defaults, help, loading and unloading."""

import gzip
import json
import re
import sys

import pytest

from ipytriage.options import PARSER, split_words

from .support.processes import CRASH, has_ended, helpers, run_program
from .support.text import dedented

MISTAKES = {
    "%%isolate --timeuot 3\n1": "--timeuot",
    "%%isolate --timeout soon\n1": "'soon'",
    "%%isolate --timeout -1\n1": "--timeout",
    "%%isolate --memory-limit 4X\n1": "'4X'",
    "%%isolate --backend spawn\n1": "spawn",
    "%%isolate --env NAME\n1": "NAME=VALUE",
    "%%isolate --env 'A=b\n1": "quotes",
    "%%isolate --backend fork --guard\n1": "--backend fork",
    "%%isolate --retry 1.5\n1": "--retry",
    "%isolate": "on [options]",
    "%isolate on --bad": "--bad",
    "%triage frobnicate": "frobnicate",
    "%triage apply two": "two",
    "%triage apply 1 --id 000000": "'000000'",
}


@pytest.mark.parametrize("cell", MISTAKES)
@pytest.mark.quick
def test_a_mistake_is_one_line_that_names_it(shared_kernel, cell):
    result = shared_kernel.run(cell)
    assert result.error == "UsageError"
    assert result.stderr.count("\n") == 1
    assert MISTAKES[cell] in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("# It's only a comment.", []),
        ("--timeout 3  # It's a comment # with two marks.", ["--timeout", "3"]),
        ("--env A=b#c", ["--env", "A=b#c"]),
        ("--env 'A=b #c' #d", ["--env", "A=b #c"]),
        (r"--env A=b\ #c", ["--env", "A=b #c"]),
        ('export "#1.md"', ["export", "#1.md"]),
    ],
)
def test_a_line_is_split_as_a_shell_splits_it(line, words):
    assert split_words(line, "%%isolate") == words


def test_discard(shared_kernel, backend):
    result = shared_kernel.ok(f"""
        %%isolate --discard --backend {backend}
        x = 1
        x
    """)
    assert result.value == "1"
    assert (shared_kernel.evaluate("'x' in dir()"), shared_kernel.report()["state"]) == (False, "rolled-back")


def test_nested_isolate_just_runs(shared_kernel, backend):
    result = shared_kernel.ok(f"""
        %%isolate --backend {backend}
        %%isolate
        x = 4
        x
    """)
    assert (result.value, shared_kernel.evaluate("x")) == ("4", 4)


@pytest.mark.quick
def test_isolate_on_and_off(shared_kernel):
    shared_kernel.ok("%isolate on --timeout 30")
    result = shared_kernel.ok("""
        import asyncio
        x = await asyncio.sleep(0, 5)
        x
    """)
    assert result.value == "5"
    assert "line 2 of this cell" in shared_kernel.run(f"x = 0\n{CRASH}").traceback
    assert shared_kernel.report()["options"] == ["--timeout", "30"]
    assert shared_kernel.evaluate("In[-2]") == f"x = 0\n{CRASH}"
    shared_kernel.ok("%isolate off")
    last = shared_kernel.report()
    assert (shared_kernel.evaluate("x"), shared_kernel.report()) == (5, last)


def test_config_sets_the_defaults(kernel):
    kernel.ok("""
        %config TriageMagics.backend = 'fresh'
        %config TriageMagics.timeout = 0.3
        import time
    """)
    kernel.run("%%isolate\ntime.sleep(600)")
    assert (kernel.report()["backend"], kernel.report()["outcome"]) == ("fresh", "hung")
    kernel.ok("%%isolate --backend fork --timeout 60\ntime.sleep(0.5)")
    assert "is not a size" in kernel.run("%config TriageMagics.memory_limit = 'lots'").stderr


@pytest.mark.quick
def test_help_lists_every_option(shared_kernel):
    text = shared_kernel.ok("%%isolate?").reply["payload"][0]["data"]["text/plain"]
    options = re.findall(r"--[\w-]+", PARSER.format_usage())
    assert "--no-trace" in options and [option for option in options if option not in text] == []


def test_reload_and_unload(kernel):
    kernel.ok("%%isolate --backend fresh\nx = 1")
    monitor, (spare,) = helpers(kernel)
    kernel.ok("%isolate on")
    kernel.ok("%reload_ext ipytriage")
    assert has_ended(monitor) and has_ended(spare)
    assert kernel.run(f"%%isolate\n{CRASH}").error == "CellCrashed"
    kernel.ok("%unload_ext ipytriage")
    assert "not found" in kernel.run("%%isolate\n1").stderr


@pytest.mark.quick
def test_loading_imports_no_heavy_library(kernel):
    kernel.ok("%%isolate\nx = 1")
    loaded = set(kernel.evaluate("list(__import__('sys').modules)"))
    assert loaded & {"ipytriage", "torch", "matplotlib", "numpy", "ipywidgets"} == {"ipytriage"}


def test_a_pasted_trace_and_its_export(shared_kernel):
    trace = dedented("""
        free(): invalid pointer
        Fatal Python error: Aborted

        Current thread 0x1 (most recent call first):
          File "t.py", line 4 in {x}$y
        """)
    assert "Aborted" in shared_kernel.ok(f"%%triage\n{trace}").added_text
    assert shared_kernel.report()["diagnoses"][0]["family"] == "heap-corruption"
    shared_kernel.ok("%triage export 'my report.json'")
    assert "already exists" in shared_kernel.run("%triage export 'my report.json'").stderr
    saved = json.loads((shared_kernel.folder / "my report.json").read_text())
    assert saved["threads"][0]["frames"][0]["function"] == "{x}$y"
    assert "no failed cell" in shared_kernel.run("%triage verify --yes").stderr


@pytest.mark.quick
def test_apply_makes_a_new_cell(shared_kernel):
    shared_kernel.run(f"%%isolate\n{CRASH}")
    (payload,) = shared_kernel.ok("%triage apply 1").reply["payload"]
    first = shared_kernel.report()["diagnoses"][0]["workarounds"][0]
    assert (payload["text"], payload["replace"]) == (first["cell"], False)
    assert "no workaround 9" in shared_kernel.run("%triage apply 9").stderr


def applied(kernel, command="%triage apply 1"):
    return kernel.ok(command).reply["payload"][0]["text"]


def test_the_failure_outlasts_later_cells(shared_kernel):
    shared_kernel.ok("%isolate on")
    shared_kernel.run(f"unneeded = 1\n{CRASH}")
    for command in ("apply", "verify --yes --budget 10", "locate --yes --budget 2", "minimize --yes"):
        for later in ("typo", "raise KeyboardInterrupt", "print(1)"):
            shared_kernel.run(later)
        result = shared_kernel.ok(f"%triage {command}")
        assert "string_at(8)" in result.added_text + str(result.reply["payload"])
    assert "string_at(8)" in shared_kernel.report()["minimal_cell"]


def test_a_plain_error_is_the_failure_if_it_was_isolated_by_hand_or_there_is_no_other(kernel):
    def minimal():
        kernel.ok("%triage minimize --yes")
        return kernel.report()["minimal_cell"]

    kernel.ok("%isolate on")
    for cell in ("typo", "x = 1\n1 / 0", "print(1)"):
        kernel.run(cell)
    assert "1 / 0" in minimal()
    kernel.run(CRASH)
    kernel.ok("%isolate off")
    kernel.run("""
        %%isolate
        x = 1
        2 / 0
    """)
    assert "2 / 0" in minimal()


def test_a_cards_command_gives_that_cards_code(shared_kernel):
    older = shared_kernel.run(f"older = 1\n{CRASH}").added_text
    code = applied(shared_kernel)
    shared_kernel.run(f"newer = 1\n{CRASH}")
    assert applied(shared_kernel, re.search(r"(%triage apply 1.*) puts", older)[1]) == code
    assert "older" in code and "newer" in applied(shared_kernel)


def test_a_report_that_loses_its_controls_says_why(kernel):
    def updates(result):
        return [one["data"]["text/plain"] for one in result.contents("update_display_data")]

    kernel.run(CRASH)
    nine_more = kernel.ok("""
        import ipytriage
        for _ in range(9):
            ipytriage.explain('Killed')
            %triage
    """)
    assert updates(nine_more) == []
    comms = "len(get_ipython().kernel.comm_manager.comms)"
    before = kernel.evaluate(comms)
    (note,) = updates(kernel.run(CRASH))
    assert "Only the last 10 reports" in note and kernel.evaluate(comms) == before
    (note,) = updates(kernel.ok("%unload_ext ipytriage"))
    assert "unloaded" in note


def test_triage_shows_a_finished_cells_timeline(shared_kernel):
    shared_kernel.ok("%%isolate\nx = 1")
    assert "Host: peak" in shared_kernel.ok("%triage").added_text


def test_terminal_ipython(tmp_path, backend):
    cells = [
        "%load_ext ipytriage",
        "x = [1]",
        dedented(f"""
            %%isolate --backend {backend}
            x.append(2)
            x
            """),
        f"%%isolate\n{CRASH}",
        "print('alive', x)",
    ]
    script = f"for cell in {cells!r}: get_ipython().run_cell(cell, store_history=True)"
    done = run_program(sys.executable, "-m", "IPython", "--simple-prompt", "-c", script, IPYTHONDIR=tmp_path)
    for expected in ("]: [1, 2]", "Segmentation fault in line 2 of this cell", "CellCrashed", "alive [1, 2]"):
        assert expected in done.stdout, done.stderr


def test_magics_that_set_up_the_shell_reach_the_kernel(kernel, backend):
    cell = dedented("""
        %alias say echo
        %precision 2
        %load_ext autoreload
        %config TriageMagics.timeout = 50
        %triage doctor
        """)
    assert "native" in kernel.ok(f"%%isolate --backend {backend}\n{cell}").added_text.lower()
    result = kernel.ok(
        """
        %autoreload 2
        %say hello
        3.14159
        """
    )
    assert (result.stdout.strip(), result.value) == ("hello", "3.14")
    assert kernel.ok("%config TriageMagics.timeout").value == "50.00"


def test_pdb_on_enters_the_cells_frames(kernel, backend):
    kernel.ok("%pdb on")
    result = kernel.run(
        f"""
        %%isolate --backend {backend}
        def f(x):
            1 / 0
        f(21)
        """,
        answers=["p x * 2", "q"],
        timeout=60,
    )
    assert (result.error, result.stdout.split()[-1]) == ("ZeroDivisionError", "42")


def test_triage_explains_a_file(shared_kernel):
    (shared_kernel.folder / "x.log.gz").write_bytes(gzip.compress(b"exit code 139"))
    shared_kernel.ok("%triage explain x.log.gz")
    assert shared_kernel.report()["signal"] == "SIGSEGV"
