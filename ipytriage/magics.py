"""The magics and their settings. They parse options, and leave the work to the controller."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.error import StdinNotImplementedError, UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from traitlets import Bool, Dict, Enum, Float, Int, TraitError, Unicode, validate

from . import blackbox, explain, views
from .common.logs import suppress
from .controller import Controller
from .experiments import ExperimentError
from .fresh import forget, reraise
from .kernel.last_death import PostMortemError
from .kernel.loading import hands_over_at_once
from .kernel.program import Program, finish_now
from .kernel.runner import ProtectionSettings
from .monitor import Monitor, doctor, parse_size
from .options import IsolatedCell, MagicParser, Options, parse_options, seconds, split_words
from .report import Latest, Notice, Report, ReportFormatError, Workaround

_RERUNS = ("verify", "minimize", "locate")


def _triage_parser() -> MagicParser:
    parser = MagicParser("%triage")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.add_parser("show")
    commands.add_parser("explain").add_argument("files", nargs="+", metavar="FILE")
    commands.add_parser("doctor")
    commands.add_parser("restart")
    apply = commands.add_parser("apply")
    apply.add_argument("number", nargs="?", type=int, default=1, metavar="N")
    apply.add_argument("--id")
    commands.add_parser("keep").add_argument("names", nargs="*", metavar="NAME")
    for name in _RERUNS:
        rerun = commands.add_parser(name)
        rerun.add_argument("--yes", "-y", action="store_true")
        rerun.add_argument("--budget", type=seconds)
        if name == "minimize":
            rerun.add_argument("--allow-writes", action="store_true")
    export = commands.add_parser("export")
    export.add_argument("file", nargs="?")
    export.add_argument("--private", action="store_true")
    export.add_argument("--overwrite", action="store_true")
    return parser


@magics_class
class TriageMagics(Magics):
    """Set the defaults with `%config TriageMagics.timeout = 600`."""

    backend = Enum(["auto", "fork", "fresh"], "auto", help="As --backend.").tag(config=True)
    timeout = Float(None, allow_none=True, min=1e-3, help="As --timeout.").tag(config=True)
    hang = Float(None, allow_none=True, min=1e-3, help="As --hang.").tag(config=True)
    memory_limit = Unicode(None, allow_none=True, help="As --memory-limit.").tag(config=True)
    env = Dict(Unicode(), help="As --env, for each name and value.").tag(config=True)
    guard = Bool(False, help="As --guard.").tag(config=True)
    retry = Int(0, min=0, help="As --retry.").tag(config=True)
    trace = Bool(True, help="False is as --no-trace, for every cell and the time between.").tag(config=True)
    protect = Bool(True, help="Survive a death outside isolated cells too.").tag(config=True)
    gpu_copy_limit = Unicode(
        "1G", help="The most GPU memory that is saved to the host for an ordinary cell. 0 saves none."
    ).tag(config=True)
    stall_note = Float(
        30.0, min=0, help="Seconds without progress before a note says where a cell waits."
    ).tag(config=True)
    output_limit = Int(Options.output_limit, min=1, help="Characters that a cell may print at once.").tag(
        config=True
    )
    black_box = Bool(True, help="Keep a record for the kernel's own death. It is read on loading.").tag(
        config=True
    )

    shell: Any

    def open(self, monitor: Monitor) -> None:
        self.controller = Controller(self.shell, self._defaults, monitor)
        self.controller.runner.protect(self.controller, self._settings)
        self.observe(self._apply_settings, ["protect", "trace"])
        kernel = getattr(self.shell, "kernel", None)
        if kernel is not None and not hasattr(kernel, "io_loop") and hasattr(kernel, "shell_stream"):
            # The configuration is loading ipytriage before the kernel has started. This callback runs when it
            # has, and before any cell.
            from tornado.ioloop import IOLoop

            IOLoop.current().add_callback(self._start, hand_over=True)
        else:
            self._start(hands_over_at_once(self.shell))

    def _start(self, hand_over: bool) -> None:
        if hand_over:
            self.controller.runner.hand_over()
            views.show_notices(self.controller.runner.protection_notices if self.protect else ())
        self.start_black_box()

    def start_black_box(self) -> None:
        """Start recording, and show the report of this kernel's last death if the user has not seen it."""
        if self.black_box and (report := blackbox.install(self.shell, self.controller.runner.first_pid)):
            Latest.report = report
            self.controller.show(report)

    def close(self) -> None:
        self.controller.close()
        blackbox.uninstall()
        forget(self.shell)
        for table in self.shell.magics_manager.magics.values():
            for name in ("isolate", "triage"):
                table.pop(name, None)
        with suppress(ValueError):
            self.shell.configurables.remove(self)

    @no_var_expand
    @line_cell_magic
    def isolate(self, line: str, cell: str | None = None) -> None:
        """Run the cell so that a crash or a hang leaves the notebook alive.

        The cell runs in place, beside a stopped copy of the kernel. If it dies, that copy takes over with your
        variables as they were, and a report shows where and why. What it did to files and the network stays done.

        %%isolate [options]       isolate this cell
        %isolate on [options]     isolate every following cell
        %isolate off

        --backend auto|fork|fresh   in place beside a standby (fork), or in a new interpreter; auto prefers fork
        --timeout SECONDS           end the cell after this long
        --hang SECONDS              end it after this long with no progress
        --memory-limit SIZE         end it at this much host memory: 700M, 4G, 50%
        --env NAME=VALUE            run it in a new interpreter with this variable set; may be repeated
        --guard                     use checking allocators, so that corruption shows nearer its cause
        --retry N                   after a death, go on from the last checkpoint, up to N times
        --discard                   run it in a throwaway copy, and keep no changes
        --no-trace                  leave ptrace to your own debugger or profiler
        """
        if cell is not None:
            # The interceptor handles a typed `%%isolate` cell, so another magic or a program has called this.
            parsed = IsolatedCell.parse(line, cell, self._defaults())
            parsed = parsed.as_typed(f"%%isolate {line}\n{cell}", self.controller.interceptor.outermost)
            error = finish_now(self.controller.isolate(parsed, lambda: Program.of_cell(self.shell, parsed)))
            if error is not None:
                reraise(self.shell, error)
            return
        switch, *words = split_words(line, "%isolate") or [""]
        if switch not in ("on", "off") or (words and switch == "off"):
            raise UsageError(
                f"%isolate takes `on [options]` or `off`, not {line.strip()!r}. For one cell, use %%isolate."
            )
        parse_options(words, self._defaults())
        self.controller.interceptor.automatic = words if switch == "on" else None

    @no_var_expand
    @line_cell_magic
    def triage(self, line: str, cell: str | None = None) -> None:
        """Work with the last report, or read a pasted trace.

        %%triage                       the cell's body is a trace or a log
        %triage explain FILE...        the same for files: logs, gzipped or not, and saved reports
        %triage [show]                 the last report again, or a finished cell's memory timeline
        %triage apply [N] [--id ID]    put workaround N in a new cell, or the one whose card shows this id
        %triage verify [--yes]         re-run the cell with and without each workaround, and count
        %triage minimize [--yes]       shrink the cell to the least that still dies in the same way
        %triage locate [--yes]         re-run the cell to find the line or the item that caused the failure
        %triage keep NAME...           take these variables as they were at the death
        %triage export [FILE]          write the report as .md, .html or .json
        %triage restart                move the variables to a clean process
        %triage doctor                 what works on this machine

        verify, minimize and locate repeat the cell's side effects, so they ask first. --budget SECONDS bounds
        their time. minimize makes your files read-only to its runs where it can, unless --allow-writes.
        After a death, %debug opens pdb in the dead cell's frames.
        export leaves out locals, home paths and tokens unless --private, and replaces a file only with --overwrite.
        """
        if cell is not None:
            text = f"{line}\n{cell}" if line.strip() else cell  # A paste may begin on the magic's own line.
            self._when_free(lambda: self.controller.show(explain(text)))
        elif (words := split_words(line, "%triage"))[:1] == ["restart"]:
            _triage_parser().parse_args(words)
            self._restart()
        else:
            self._when_free(lambda: self._command(_triage_parser().parse_args(words)))

    def _when_free(self, action: Callable[[], None]) -> None:
        self.controller.when_free(_as_usage_errors()(action))

    def _restart(self) -> None:
        if self.controller.runner.first_pid == os.getpid():
            raise UsageError(
                "`%triage restart` needs a child kernel, and there is none here. It works on Linux, in Jupyter and "
                "in terminal IPython, if `%load_ext ipytriage` comes in the first cell, before CUDA is initialised. "
                "Save your work and restart the kernel instead."
            )
        from .kernel.restart import command  # That module can be imported only on Linux.

        command(self.shell)

    def _command(self, arguments: Namespace) -> None:
        match arguments.command:
            case "doctor":
                views.show_text(views.render_checks(doctor()))
            case "explain":
                self._explain(arguments.files)
            case "keep":
                names = " ".join(arguments.names).replace(",", " ").split()
                views.show_notices(self.controller.last_death.keep(names))
            case "apply" if arguments.id is not None:
                self._apply(self._on_card(arguments.id))
            case "apply":
                self._apply(_numbered(_required(self.controller.last_failure), arguments.number))
            case "export":
                report, file = _required(Latest.report), arguments.file or views.unused_file_name()
                flags = {"private": arguments.private, "overwrite": arguments.overwrite}
                views.show_text(views.export_and_describe(report, file, **flags))
            case command if command in _RERUNS:
                self._rerun(_required(self.controller.last_failure), arguments)
            case _:
                self.controller.show(_required(Latest.report))

    def _explain(self, files: list[str]) -> None:
        from .reading import read_any, read_file

        try:
            Latest.report = read_any([read_file(os.path.expanduser(file)) for file in files])
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}. Check the path.") from None
        self.controller.show(Latest.report)

    def _on_card(self, card: str) -> Workaround:
        if card not in self.controller.shown.workarounds:
            raise UsageError(
                f"No workaround with the id {card!r} has been shown since ipytriage was loaded in this kernel. "
                "Copy the code from its card, or run the failed cell again."
            )
        return self.controller.shown.workarounds[card]

    def _apply(self, workaround: Workaround) -> None:
        if workaround.cell:
            self.shell.set_next_input(workaround.cell)
        if workaround.shell:
            views.show_text(f"Run this yourself, in a terminal:\n{workaround.shell}")

    def _rerun(self, report: Report, arguments: Namespace) -> None:
        if not self.controller.can_rerun(report):
            raise UsageError(
                "The last report has no failed cell to run again. Run one under %%isolate first."
            )
        options = {
            name: value for name, value in vars(arguments).items() if name in ("budget", "allow_writes")
        }
        warning = self.controller.warning(report, arguments.command, **options)
        if not arguments.yes and not _agrees(warning, arguments.command):
            views.show_text("Nothing was run.")
            return
        if arguments.yes and (drift := self.controller.drift_warning(report)):
            views.show_notices([Notice("variables-changed", (), drift)])
        work = getattr(self.controller, arguments.command)
        with contextlib.closing(views.Gauge()) as gauge:
            report = work(report, gauge.progress, **options)
        self.controller.show(report)

    def _defaults(self) -> Options:
        return Options(
            backend=self.backend,  # type: ignore[arg-type]
            timeout=self.timeout,
            hang=self.hang,
            memory_limit=parse_size(self.memory_limit) if self.memory_limit else None,
            env=tuple(self.env.items()),
            guard=self.guard,
            retry=self.retry,
            trace=self.trace,
            stall_note=self.stall_note,
            output_limit=self.output_limit,
        )

    def _settings(self) -> ProtectionSettings:
        return ProtectionSettings(self.protect, self.trace, _size_or_zero(self.gpu_copy_limit))

    def _apply_settings(self, _change: Any) -> None:
        if protection := self.controller.runner.protection:
            protection.apply_settings()

    @validate("memory_limit", "gpu_copy_limit")
    def _check_size(self, proposal: Any) -> str | None:
        read = _size_or_zero if proposal.trait.name == "gpu_copy_limit" else parse_size
        try:
            read(proposal.value or "1G")
        except ValueError as error:
            raise TraitError(str(error)) from None
        return proposal.value  # type: ignore[no-any-return]


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    """Show the errors that are written for the user as one line, without a traceback."""
    # The parsers take long to import, and most notebooks need none.
    from .parsing import TraceTooLarge
    from .reading import DamagedArchive

    bad_input = (DamagedArchive, ReportFormatError, TraceTooLarge)
    try:
        yield
    except (*bad_input, PostMortemError, ExperimentError, views.ExportError) as error:
        raise UsageError(str(error)) from None


def _required(report: Report | None) -> Report:
    if report is None:
        raise UsageError(
            "There is no report yet. One comes when a cell dies or runs under %%isolate. You can also "
            "paste a trace under %%triage."
        )
    return report


def _numbered(report: Report, number: int) -> Workaround:
    if not 1 <= number <= len(report.workarounds):
        has = f"workarounds 1 to {len(report.workarounds)}" if report.workarounds else "no workarounds"
        raise UsageError(
            f"There is no workaround {number}: the last report has {has}. Use the command on a workaround's card."
        )
    return report.workarounds[number - 1]


def _size_or_zero(text: str) -> int:
    return 0 if text.strip() in ("", "0") else parse_size(text)


def _agrees(warning: str, command: str) -> bool:
    try:
        return input(f"{warning} Go on? [y/N] ").strip().lower() in ("y", "yes")
    except (StdinNotImplementedError, EOFError):
        raise UsageError(
            f"{warning} This front end cannot ask, so run `%triage {command} --yes` to agree."
        ) from None
