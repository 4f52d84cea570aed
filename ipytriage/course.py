"""`ipytriage lab` copies the teaching notebooks to a folder of the learner's own, and opens JupyterLab there."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

DEFAULT_FOLDER = "ipytriage-course"
_PACKAGE = Path(__file__).parent
_TAKES_PATH = re.compile(r"(config|file|dir|[-_]ca)$")


def split_arguments(words: Sequence[str]) -> tuple[Path, list[str]]:
    """Separate the course's folder from Jupyter's options, which may come in any order.

    argparse cannot do this, because it would take the value of an option that it does not know for the folder.
    """
    folders: list[str] = []
    options, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            folders, rest = folders + rest, []
        elif not word.startswith("-"):
            folders.append(word)
        elif "=" in word:
            options.append(_option(*word.split("=", 1)))
        elif rest and not re.match(r"-\D", rest[0]) and _takes_value(word):
            options.append(_option(word, rest.pop(0)))
        else:
            options.append(word)
    if len(folders) > 1:
        raise ValueError(
            f"Both {folders[0]!r} and {folders[1]!r} were given as the course's folder. "
            "Give one, and write an option's value as --name=value."
        )
    return Path(folders[0] if folders else DEFAULT_FOLDER), options


def _takes_value(option: str) -> bool:
    """Every option takes a value unless it is a flag. The flags differ between versions, so Jupyter is asked."""
    if option.startswith(("--no-", "--help")):
        return False
    try:
        apps = [
            import_module("jupyterlab.labapp").LabApp(),
            import_module("jupyter_server.serverapp").ServerApp(),
        ]
    except ImportError:
        return True
    flags = (key if isinstance(key, tuple) else (key,) for app in apps for key in app.flags)
    return not any(option.lstrip("-") in names for names in flags)


def _option(name: str, value: str) -> str:
    """Make a path absolute, since Jupyter starts in the course's folder, where it would name another file."""
    is_path = _TAKES_PATH.search(name) and os.path.exists(value)
    return f"{name}={os.path.abspath(value) if is_path else value}"


def copy_notebooks(folder: Path) -> Path:
    """Copy the notebooks and figures that the folder lacks, and return the first notebook."""
    # In a checkout the notebooks are beside the package, and in a wheel inside it.
    source = next(
        place for place in (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks") if place.is_dir()
    )
    for file in (*source.glob("*.ipynb"), *source.glob("figures/*")):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(copy):
            shutil.copyfile(file, copy)
    return folder / min(source.glob("*.ipynb")).name


def open_lab(notebook: Path, options: Sequence[str]) -> int:
    if importlib.util.find_spec("jupyterlab") is None:
        raise ValueError(
            f"The notebooks are in {notebook.parent}, but JupyterLab is not installed. "
            "Run `pip install 'ipytriage[lab,torch]'`, and then this command again."
        )
    command = [sys.executable, "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{notebook.name}"]
    if os.name == "posix" and os.geteuid() == 0:  # Most containers run as root, which Jupyter refuses.
        command.append("--allow-root")
    command += options
    os.chdir(notebook.parent)
    if os.name == "posix":
        os.execv(sys.executable, command)
    return subprocess.call(command)
