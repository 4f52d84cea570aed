"""Imports go one way, and the package installs and works by itself."""

import ast
import sys
import zipfile

import pytest

from .support.limits import ROOT
from .support.processes import CRASH, run_program

# A part may import those in the rows above its own.
LAYERS = [
    ["report"],
    ["errors"],
    ["common"],
    ["fencing", "outcome"],
    ["compat"],
    ["state", "monitor", "parsing", "diagnosis", "views"],
    ["postmortem", "script", "blackbox", "reading", "options"],
    ["fresh"],
    ["kernel"],
    ["experiments", "trying", "course"],
    ["controller", "cli"],
    ["magics"],
]
MAY_IMPORT = {
    part: {lower for row in LAYERS[:level] for lower in row}
    for level, row in enumerate(LAYERS)
    for part in row
}

MAY_IMPORT["errors"].add("views")  # An error words its report only when it is printed.


def imported_parts(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = [
                *(package[: len(package) + 1 - node.level] if node.level else ()),
                *filter(None, (node.module or "").split(".")),
            ]
            names = [[*base, alias.name] for alias in node.names]
        else:
            names = [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name[1] for name in names if name[0] == "ipytriage" and len(name) > 1)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_import_rules(part):
    files = [*ROOT.glob(f"ipytriage/{part}/**/*.py"), *ROOT.glob(f"ipytriage/{part}.py")]
    assert files
    assert {found for path in files for found in imported_parts(path)} & set(MAY_IMPORT) - {
        part
    } <= MAY_IMPORT[part]


def test_the_core_needs_only_the_standard_library():
    parts = (
        "common",
        "fencing",
        "monitor",
        "postmortem",
        "script",
        "parsing",
        "diagnosis",
        "state",
    )
    paths = (path.relative_to(ROOT) for part in parts for path in ROOT.glob(f"ipytriage/{part}/**/*.py"))
    modules = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths]
    done = run_program(sys.executable, "-S", "-c", f"import {', '.join(modules)}")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.timeout(900)
def test_the_wheel_works_with_nothing_else_installed(tmp_path):
    built = run_program(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, folder=ROOT
    )
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    files = " ".join(zipfile.ZipFile(wheel).namelist())
    for shipped in (
        "py.typed",
        "notebooks/01-tour.ipynb",
        "labextensions/ipytriage/static/remoteEntry",
        "config.d/ipytriage.json",
    ):
        assert shipped in files
    run_program(sys.executable, "-m", "venv", tmp_path / "env")
    installed = run_program(
        tmp_path / "env/bin/pip", "install", "-q", "--no-compile", wheel, PYTHONPATH="", timeout=800
    )
    assert installed.returncode == 0, installed.stderr
    cells = [
        "%load_ext ipytriage",
        "%%isolate --backend fresh\nx = 5",
        f"%%isolate\n{CRASH}",
        "print('alive', x)",
    ]
    script = f"for cell in {cells!r}: get_ipython().run_cell(cell)"
    bare = {"PYTHONPATH": "", "PATH": tmp_path / "env/bin", "IPYTHONDIR": tmp_path}
    shown = run_program(tmp_path / "env/bin/ipython", "-c", script, folder=tmp_path, **bare).stdout
    assert "Segmentation fault in line 2" in shown and "libffi" in shown and "alive 5" in shown
