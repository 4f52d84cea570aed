"""Imports go one way, and the package installs and works by itself."""

import ast
import collections
import graphlib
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
    ["fencing"],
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


SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.glob("ipytriage/**/*.py"))
}


def imports_of(module):
    """The modules of the package that this one imports, anywhere in its text. A package is its `__init__`."""
    package = module.split(".")[:-1]
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = ".".join([*package[: len(package) + 1 - node.level], *filter(None, [node.module])])
            for alias in node.names:
                choices = (f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__")
                yield next(choice for choice in choices if choice in SOURCES)


def part_of(module):
    return module.split(".")[1]


@pytest.mark.quick
def test_every_part_has_a_layer():
    assert set(map(part_of, SOURCES)) == {*MAY_IMPORT, "__init__", "__main__"}


@pytest.mark.quick
@pytest.mark.parametrize("part", MAY_IMPORT)
def test_import_rules(part):
    imported = {
        part_of(found) for module in SOURCES if part_of(module) == part for found in imports_of(module)
    }
    assert imported - {part, "__init__"} <= MAY_IMPORT[part]


@pytest.mark.quick
def test_no_modules_import_each_other():
    # The two that every user imports load the rest on demand.
    on_demand = ("ipytriage.__init__", "ipytriage.errors")
    graph = {module: set(imports_of(module)) for module in SOURCES if module not in on_demand}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)


@pytest.mark.quick
def test_no_class_name_is_defined_twice():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["Report"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.quick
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
