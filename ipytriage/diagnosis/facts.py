"""What the catalogue's rules can ask about a report."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from ..common.fatal_lines import FatalLine, fatal_lines
from ..common.platform import Platform, recognise
from ..common.signals import FAULT_SIGNALS
from ..report import Report
from .gpu_codes import spelled_out
from .owner import Owner, owner_of
from .prose import Voice, voice
from .rewrites.cell import CellSource
from .stacks import IMPORTING, Stack
from .text import Hit, Text

_MOST_THREADS = 600
_ABOUT_ANOTHER = re.compile(
    r"ChildFailed|SignalException|ProcessExited|CalledProcess|terminated with|\bdied|Died|Dead|unexpectedly"
    r"|EOFError|Connection(?:Re| re| clo)|BrokenPipe|Empty:|KeyboardInterrupt|SystemExit|Timeout|cancelled"
    r"|failed to start|initialization failed|root cause"
)
_IMPORT = re.compile(r"(?:>>> )?(?:from [\w.]+ )?import \w")
_TYPED = re.compile(r">>> |In \[\d*\]: |(?:\(\S+\) )?\S*[$%] |python[\d.]* -c ")
_WHILE_IMPORTING = r"\b(?:when|while|on|upon|during) (?:I |we )?(?:try(?:ing)? to )?[\"'`]?import(?:ing)?\b"
_NOTICE_OF_DEATH = re.compile(
    r"Fatal Python error: (?:Aborted|Segm|Bus|Illegal|Floating)|\(core dumped\)|Abort trap|^Aborted|SIGABRT"
    r"|\b(?:abort|IOT instruction) +\w|(?i:exit ?code)\W+(?:134|-6|3221226505|-1073740791)\b"
)
_HANG_WORDS = (
    r"\b(?:hang(?:s|ed|ing)?|hung|stuck(?:s|ed)?|(?<!pip )freezes?|(?<!<)frozen|dead-?lock(?:s|ed)?"
    r"|never (?:returns|finishes|terminates))\b",
)


class Facts:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.live = report.origin != "trace"
        self.signal = report.signal
        ending = Text(_ending(report))
        self.ending_lines = len(ending.lines) if self.live else 0
        # A paste's message stays among its lines, because they show whether a program or a person wrote it.
        lines = [*ending.lines, *report.output] if self.live else _pasted(report, ending)
        self.text = Text(map(spelled_out, lines))
        self.find = self.text.find
        threads = sorted(report.threads, key=lambda thread: not thread.culprit)[:_MOST_THREADS]
        self.stacks = [Stack(thread) for thread in threads]
        self.stack = self.stacks[0] if threads else Stack(None)

    @functools.cached_property
    def hung(self) -> bool:
        """Whether the stacks are those of a program that stood still."""
        report = self.report
        if self.live:
            return report.outcome in ("hung", "interrupted")
        if self.signal in FAULT_SIGNALS or self.signal == "SIGKILL":
            return False
        if report.outcome == "hung":
            return True
        if self.text.find(
            r"^Thread .{0,60}hit (?:Temporary )?(?:Breakpoint|Catchpoint)", r"^Breakpoint \d+, "
        ):
            return False
        if any(frame.kind == "native" for frame in self.stack.frames) and self.stack.wait:
            return not self.text.find(r"^frame #\d+: ")
        if report.exception and report.exception.type != "KeyboardInterrupt":
            return False
        waits = self.stack.wait not in (None, "sleep") if report.exception else self.stack.wait
        return bool(self.hang_words or waits)

    @property
    def stuck(self) -> list[Stack]:
        """The stacks, if the program stood still."""
        return self.stacks if self.hung else []

    @property
    def interrupted(self) -> bool:
        """Whether a person stopped it without saying that it hung. They may only have been impatient."""
        report = self.report
        stopped = report.outcome == "interrupted" and report.stopped_by is None
        return stopped and not self.hang_words

    @functools.cached_property
    def own_exception(self) -> bool:
        """Whether the exception is the failure itself, and not a launcher's or a server's account of another one."""
        error = self.report.exception
        return bool(error and not _ABOUT_ANOTHER.search(f"{error.type}: {error.message[:500]}"))

    @functools.cached_property
    def exception_line(self) -> int | None:
        """Where in a paste's text the exception begins, if that is how the program ended."""
        error = self.report.exception
        if self.live or self.signal or not (error and self.own_exception):
            return None
        earliest = error.causes[-1] if error.causes else f"{error.type}: {error.message}"
        first = earliest.partition("\n")[0][:80]
        return next((index for index, line in enumerate(self.text.lines) if first in line), None)

    @functools.cached_property
    def hang_words(self) -> Hit | None:
        return None if self.live else self.text.find(*_HANG_WORDS)

    @functools.cached_property
    def crash(self) -> Stack:
        """The stack that crashed; an empty one if this is no crash. A bare native backtrace counts."""
        if self.signal in FAULT_SIGNALS:
            return self.stack
        bare = self.report.outcome in ("crashed", "unknown") and not (self.live or self.signal or self.hung)
        stopped = self.text.mentions(r"\b(?:Breakpoint|Catchpoint) \d+", "stop reason = breakpoint")
        return self.stack if bare and not stopped and not self.report.exception else Stack(None)

    @functools.cached_property
    def death(self) -> str | None:
        """The signal or exit code, as a line of evidence."""
        who = "A worker" if self.in_worker and self.live else "The process"
        if self.signal:
            fault = self.report.fault
            address = f" at address {fault.address:#x}" if fault and fault.address is not None else ""
            return f"{who} died of {self.signal}{address}"
        return f"{who} exited with code {self.report.exit_code}" if self.report.exit_code else None

    @functools.cached_property
    def in_worker(self) -> bool:
        return self.stack.thread.role == "worker" or bool(self.stack.has(r"^_worker_loop |handler_SIG"))

    @functools.cached_property
    def siblings(self) -> list[Stack]:
        """The other threads of the culprit's process."""
        own = self.stack.thread
        return [s for s in self.stacks[1:] if (s.thread.pid, s.thread.rank) == (own.pid, own.rank)]

    @functools.cached_property
    def code(self) -> Text:
        """The user's source: the cell, the notebook's functions that it reaches, and lines in frames."""
        report = self.report
        sources = [report.cell, *(variable.source for variable in report.variables)]
        sources += [frame.source for stack in self.stacks for frame in stack.frames if frame.user]
        return Text(line for source in sources if source for line in source.splitlines())

    @functools.cached_property
    def cell(self) -> CellSource:
        frames = tuple(frame for stack in self.stacks for frame in stack.frames if frame.user)
        return CellSource(
            self.report.cell or "", self.report.variables, frames, self.report.cause, self.report.flaws
        )

    @functools.cached_property
    def surroundings(self) -> Text:
        """The text, the user's source and the frames of the first threads, in which to look for context."""
        frames = (line for stack in self.stacks[:8] for line in stack.names.lines)
        sources = (frame.source for frame in self.stack.python if frame.source)
        return Text([*self.text.lines, *self.code.lines, *dict.fromkeys(frames), *sources])

    @functools.cached_property
    def platform(self) -> Platform:
        """Where it ran. The failure's own message and frames decide, and after them the text around them."""
        report, environment = self.report, self.report.environment
        imports = (line for line in (*self.text.lines, *self.code.lines) if _IMPORT.match(line))
        failure = [*_ending(report), *self.stack.names.lines, *imports]
        if not self.live:
            return recognise(failure, self.surroundings.lines)
        machine = [f"{name} {environment[name]}" for name in ("platform", "hip") if environment.get(name)]
        machine += ["slurm"] * bool(self.variable("SLURM_JOB_ID"))
        machine += ["kubernetes"] * bool(self.variable("KUBERNETES_SERVICE_PORT"))
        machine += ["colab"] * bool(self.variable("COLAB_RELEASE_TAG"))
        types = (name for variable in report.variables for name in variable.types)
        return recognise(machine, [*failure, *types, *self.surroundings.lines, *self.libraries("torch")])

    @functools.cached_property
    def owner(self) -> Owner | None:
        """The package in which the program crashed or raised."""
        stack = self.stack if self.own_exception and not self.signal else self.crash
        return owner_of(stack, self.report.environment)

    @functools.cached_property
    def fatal(self) -> list[FatalLine]:
        """The lines with which a library ended the process."""
        return [line for line in fatal_lines(self.text.lines) if self.text.hit_at(line.index, line.before)]

    @functools.cached_property
    def last_output(self) -> str | None:
        """The program's fatal line, or else what it printed just before its death was announced."""
        if self.fatal:
            return f"Its last words: {self.fatal[0].text[:300]}"
        lines = [line.strip() for line in self.report.output if line.strip()]
        ends = [index for index, line in enumerate(lines) if _NOTICE_OF_DEATH.search(line)]
        before = lines[: ends[0]] if ends else lines if self.live else []
        last = before[-1] if before else ""
        is_programs = self.live or not (_TYPED.match(last) or voice(last, len(last)) is Voice.PERSON)
        return f"Its last output: {last[:300]}" if last and is_programs else None

    @functools.cached_property
    def importing(self) -> str | None:
        """Evidence that it died in an import: a frame, an import as the last thing typed, or the paste's prose."""
        typed = [line for line in self.text.lines if _TYPED.match(line)] if not self.live else []
        only_imports = typed and re.search(
            r"(?:^>>>|^In \[\d*\]:|-c ['\"])\s?(?:from \S+ )?import [^;]*$", typed[-1]
        )
        stated = None if self.live or self.stack.frames else self.text.mentions(_WHILE_IMPORTING)
        return (
            self.crash.quote(IMPORTING)
            or self.crash.quote(r"^_call_with_frames_removed @ .*importlib", 1)
            or (f"The last thing run: `{typed[-1]}`" if only_imports else None)
            or (stated.quote if stated else None)
        )

    def mentions(self, *patterns: str) -> Hit | None:
        """A match in the text or the user's source, whoever wrote it. It is only context for a diagnosis."""
        return self.code.mentions(*patterns) or self.text.mentions(*patterns)

    def any_stack(self, pattern: str, depth: int | None = None) -> Stack | None:
        return next((stack for stack in self.stacks if stack.has(pattern, depth)), None)

    def has_variable(self, type_name: str) -> bool:
        return any(name.endswith(f".{type_name}") for v in self.report.variables for name in v.types)

    def libraries(self, pattern: str) -> list[str]:
        """The paths of the loaded libraries that match; in a paste, of those named in frames."""
        paths = [library.path for library in self.report.libraries]
        paths += [frame.library for stack in self.stacks for frame in stack.frames if frame.library]
        return [path for path in dict.fromkeys(paths) if re.search(pattern, path)]

    def variable(self, name: str) -> str | None:
        """An environment variable of the process."""
        variables = self.report.environment.get("variables")
        value = variables.get(name) if isinstance(variables, dict) else None
        return None if value is None else str(value)


def _ending(report: Report) -> Iterator[str]:
    if report.message:
        yield from report.message.splitlines()
    for error in filter(None, (report.native_exception, report.exception)):
        for text in (*reversed(error.causes), f"{error.type}: {error.message}"):
            yield from text.splitlines()


def _pasted(report: Report, ending: Text) -> list[str]:
    lines = [part for line in report.output for part in line.splitlines()]
    whole = " ".join(" ".join(lines[:5000]).split())
    return lines + [line for line in ending.lines if line.split(": ", 1)[-1] not in whole]
