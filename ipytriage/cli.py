"""The command line. Every command but `lab` works with the standard library alone."""

import argparse
import functools
import os
import re
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import __version__, course, monitor, parsing, views
from .common.logs import suppress
from .diagnosis import diagnose
from .options import seconds
from .reading import read_any, read_file
from .report import Report
from .script import run_script
from .script.output import REPORT_END, REPORT_START

_BAD_INPUT = 2
_DESCRIPTOR = re.compile(r"/dev/stdout|/(dev|proc/self)/fd/\d+")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra and arguments.action is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    arguments.extra = extra
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        status: int = arguments.action(arguments)
    except BrokenPipeError:  # The reader of stdout, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError, parsing.TraceTooLarge) as error:
        named = isinstance(error, OSError) and error.filename
        reason = f"{error.filename}: {error.strerror}. Check the path." if named else error  # type: ignore[union-attr]
        print(f"ipytriage: {reason}", file=sys.stderr)
        return _BAD_INPUT
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ipytriage", description="See where and why Python crashed or hung.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    explain = commands.add_parser("explain", help="diagnose traces, logs or saved reports")
    explain.add_argument("files", nargs="+", metavar="FILE", help="or - for standard input")
    explain.add_argument("--json", action="store_true", help="print the report as JSON")
    explain.set_defaults(action=_explain)

    run = commands.add_parser("run", help="watch a script, and exit as it did", allow_abbrev=False)
    run.add_argument("--json", metavar="FILE", help="write the report here; {rank} and {pid} are filled in")
    run.add_argument("--timeout", type=seconds, metavar="SECONDS", help="end it after this long")
    run.add_argument(
        "--hang", type=seconds, metavar="SECONDS", help="end it after this long with no progress"
    )
    run.add_argument("--memory-limit", metavar="SIZE", help="end it at this much host memory: 700M, 4G, 50%%")
    run.add_argument("--no-trace", action="store_true", help="leave ptrace to your own debugger")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    run.set_defaults(action=_run)

    commands.add_parser("doctor", help="what works on this machine").set_defaults(action=_doctor)

    lab = commands.add_parser(
        "lab",
        help="copy the teaching notebooks, and open JupyterLab on them",
        usage="%(prog)s [DIR] [Jupyter's options]",
        description=f"Copy the teaching notebooks to DIR ({course.DEFAULT_FOLDER}), and open JupyterLab there.",
        allow_abbrev=False,
    )
    lab.set_defaults(action=_lab)
    return parser


def _explain(arguments: argparse.Namespace) -> int:
    report = read_any([read_file(sys.stdin.fileno() if name == "-" else name) for name in arguments.files])
    print(report.to_json() if arguments.json else views.render_text(report))
    return 0


def _run(arguments: argparse.Namespace) -> NoReturn:
    memory = monitor.parse_size(arguments.memory_limit) if arguments.memory_limit else None
    limits = monitor.Limits(arguments.timeout, arguments.hang, memory, not arguments.no_trace)
    # The watcher writes the report. Its pid and descriptors differ from this process's, so resolve both now.
    path, fd = arguments.json and arguments.json.replace("{pid}", str(os.getpid())), None
    folder = os.path.dirname(arguments.json or "") or os.curdir
    if path and _DESCRIPTOR.fullmatch(path):
        path = f"/dev/fd/{(fd := os.open(path, os.O_WRONLY))}"
    elif path and "{" not in folder and not os.access(folder, os.W_OK):
        raise ValueError(f"The report could not be written in {folder!r}. Give --json a folder that exists.")
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    argv = script if arguments.module is None else ["-m", *arguments.module, *script]
    run_script(argv, limits, _report_stall, functools.partial(_write_report, path=path), fd)


def _write_report(report: Report, path: str | None) -> None:
    report = diagnose(report)
    if path:
        file = Path(path.replace("{rank}", str(report.rank or 0)))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(report.to_json() + "\n", encoding="utf-8")
        except OSError as error:
            _warn(
                f"ipytriage: the report could not be written to {file}: {error.strerror}. Give --json another place."
            )
    if report.diagnoses or report.signal or not (report.outcome == "finished" or report.exception):
        text = views.render_text(report, color=views.wants_color(sys.stderr))
        if report.rank is not None:
            text = f"{REPORT_START} {report.rank}\n{text}\n{REPORT_END} {report.rank}"
        _warn(f"\n{text}")
    elif lost_rights := [notice.text for notice in report.notices if notice.code == "setuid-ignored"]:
        _warn(f"ipytriage: {lost_rights[0]}")


def _report_stall(event: monitor.Event) -> None:
    if isinstance(event, monitor.Stalled) and event.threads:
        frame = Report(threads=event.threads).user_frame
        place = f" at {frame.file}:{frame.line}" if frame else ""
        text = f"ipytriage: no progress for {event.seconds:.0f} s{place}. It is still running."
        # Stderr may be a full pipe, which must not keep the watcher from its limits.
        threading.Thread(target=_warn, args=(text,), daemon=True).start()


def _warn(text: str) -> None:
    """Write a line to stderr. If stderr is closed or full, the command must still exit as the script did."""
    with suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        stderr.write(f"{text}\n")


def _doctor(_: argparse.Namespace) -> int:
    print(views.render_checks(monitor.doctor()))
    return 0


def _lab(arguments: argparse.Namespace) -> int:
    folder, options = course.split_arguments(arguments.extra)
    return course.open_lab(course.copy_notebooks(folder), options)
