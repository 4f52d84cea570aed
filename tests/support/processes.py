"""Look at the processes that a test has started."""

import contextlib
import os
import select
import subprocess
import sys
import time

import psutil

from ipytriage.common.processes.procfs import POST_MORTEM_NAME

from .limits import cap_resources, user_environment

CRASH = "import ctypes; ctypes.string_at(8)"


def has_ended(pid, seconds=20):
    try:
        handle = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([handle], [], [], seconds)[0])
    finally:
        os.close(handle)


def descendants(pid, post_mortem=False):
    """A post-mortem copy is meant to outlive its cell, so it is listed only when asked for, and then alone."""
    found = set()
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process.name() == POST_MORTEM_NAME) == post_mortem:
                found.add(process.pid)
    return found


def post_mortem_copies(kernel):
    return [pid for pid in descendants(kernel.pid, post_mortem=True) if not has_ended(pid, 0)]


def standbys(kernel, lasting):
    """What is left besides the lasting processes, once the standbys that were dropped have had time to end."""
    others, deadline = descendants(kernel.pid) - set(lasting), time.monotonic() + 20
    while len(others) > 1 and time.monotonic() < deadline:
        others = {pid for pid in others if not has_ended(pid, 0.05)}
    return others


def helpers(kernel):
    """The monitor's pid, and those of the spares."""
    isolator = "get_ipython().magics_manager.registry['TriageMagics'].controller.isolator"
    return kernel.evaluate(f"{isolator}.monitor.pid, {isolator}.spares.pids")


def when_printed(word, action):
    """For `on_message`: call `action` with the rest of the first line that starts with `word`."""
    text = []

    def on_message(message):
        if message["msg_type"] == "stream" and None not in text:
            text.append(message["content"]["text"])
            for line in "".join(text).splitlines(keepends=True):
                if line.startswith(word) and line.endswith("\n"):
                    text.append(None)
                    action(line[len(word) :].strip())
                    return

    return on_message


def run_program(*command, folder=None, stdin="", timeout=120, **environment):
    options = {"env": user_environment(**environment), "preexec_fn": cap_resources, "timeout": timeout}
    return subprocess.run(
        list(map(str, command)), cwd=folder, input=stdin, capture_output=True, text=True, **options
    )


def ipytriage(*arguments, python=sys.executable, **options):
    """The command line, with no site-packages: it must work with the standard library alone."""
    return run_program(python, "-S", "-m", "ipytriage", *arguments, **options)


def compile_library(folder, name, source, *flags, suffix="c"):
    (folder / f"{name}.{suffix}").write_text(source)
    library = folder / (name if ".so" in name else f"lib{name}.so")
    compiler = "cc" if suffix == "c" else "g++"
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-O1", *flags, "-o", library, folder / f"{name}.{suffix}"], check=True
    )
    return library
