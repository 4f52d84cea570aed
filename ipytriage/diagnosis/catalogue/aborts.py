"""Uncaught C++ exceptions, and native code that ends the process on purpose."""

from ...common.fatal_lines import Kind
from ..entry import Depth, Entry, Explains, Finding, LiveExample, died_of, dies_in, either, found, says
from ..facts import Facts
from ..remedies import native, workers

_SENT_TO_END = ("SIGTERM", "SIGXCPU", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGALRM")
_TERMINATE = (
    r"^(?:std::terminate|__cxxabiv1::__terminate|__gnu_cxx::__verbose_terminate|__cxa_call_terminate"
    r"|terminate @ ucrtbase)"
)


def _uncaught(facts: Facts) -> Finding | None:
    error = facts.report.native_exception
    message = facts.find(
        r"terminate called (?:after throwing|recursively)",
        r"terminating (?:with|due to) uncaught",
        r"Terminating app due to uncaught exception",
        r"libc\+\+abi(?:\.dylib)?: terminat",
        r"\b(?:0x)?e06d7363\b",
    )
    named = f"Nothing caught {error.type}: {error.message[:200]}".removesuffix(": ") if error else None
    what = None if error else facts.find(r"what\(\):")
    alone = None if facts.live else what
    basis = message or named or facts.crash.quote(_TERMINATE, 12) or alone
    return found("certain", basis, named, what, facts.stack.where)


def _fatal_line(facts: Facts, kind: Kind, wording: str) -> Finding | None:
    """Quote the first fatal line of that kind, and then its gist by itself, since the line can be long."""
    line = next((line for line in facts.fatal if line.kind == kind), None)
    if line is None:
        return None
    gist = f"{wording}: `{line.what[:300].replace('`', chr(39))}`" if line.what else None
    return found("certain", facts.text.hit_at(line.index, line.before), gist, facts.stack.where)


def _failed_check(facts: Facts) -> Finding | None:
    if facts.own_exception and not facts.signal:  # Some libraries put the same words in an exception.
        return None
    frame = facts.crash.quote(r"^_*(?:GI_+)?assert_(?:fail|rtn)|LogMessageFatal|^_?Py_FatalError", 8)
    quoted = _fatal_line(facts, "check", "The condition that did not hold")
    return quoted or found("certain", frame, facts.last_output, facts.death)


def _panic(facts: Facts) -> Finding | None:
    raised = facts.find(r"PanicException: ", r"panic in a function that cannot unwind")
    return _fatal_line(facts, "panic", "The panic's message") or found("certain", raised, facts.stack.where)


def _abort(facts: Facts) -> Finding | None:
    if facts.signal in ("SIGABRT", "SIGTRAP"):
        return found("certain", facts.death, facts.last_output, facts.stack.where)
    return found("likely", facts.find(r"\b(?:0x)?c0000409\b"), facts.last_output)


def _stops_at_import(facts: Facts) -> Finding | None:
    if facts.signal != "SIGABRT" or not facts.importing:
        return None
    # The lower depth puts any message that names a cause first.
    return found("likely", facts.importing, facts.last_output, facts.death, depth=Depth.CONSEQUENCE + 0.5)


def _fortran_stop(facts: Facts) -> Finding | None:
    if facts.own_exception or facts.signal not in (None, "SIGABRT"):
        return None
    if facts.live and facts.report.outcome not in ("exited", "crashed"):
        return None
    message = facts.find(
        r"^forrtl: (?:error|severe) ",
        r"On entry to \w+ {0,6}parameter number {1,3}\d+ had an illegal value",
        r"^Fortran runtime error: ",
        r"^ERROR STOP\b",
        r"MPI_ABORT was invoked on rank",
    )
    return found("likely", message)


def _exit_called(facts: Facts) -> Finding | None:
    report = facts.report
    if not facts.live or report.outcome != "exited" or report.exception:
        return None
    code = f"The process exited with code {report.exit_code} before the code had finished"
    return found("certain", code, facts.stack.where, facts.last_output)


def _killed(facts: Facts) -> Finding | None:
    scheduler = facts.find(r"CANCELLED AT .{0,40}DUE TO (?:PREEMPTION|NODE FAILURE)")
    if facts.report.stopped_by or not (scheduler or facts.signal in _SENT_TO_END):
        return None
    no_oom = facts.report.memory.oom_killed is False
    count = "The system's count of out-of-memory kills did not rise" if no_oom else None
    return found("certain" if scheduler else "likely", scheduler or facts.death, count)


def _died_somehow(facts: Facts) -> Finding | None:
    message = facts.find(
        r"kernel (?:appears to have died|died|crashed|has died)",
        r"KernelRestarter: restarting kernel",
        r"session crashed for an unknown reason",
        r"DeadKernelError",
    )
    stated = None if facts.live or facts.own_exception else facts.report.message
    ended = facts.report.outcome in ("crashed", "killed") and not facts.report.stopped_by
    return found("possible", message or (facts.death or stated if ended else None))


ENTRIES = (
    Entry(
        "thread-not-joined",
        "cpp-exception",
        Depth.CONSEQUENCE,
        "A C++ thread was torn down while it was still running",
        "std::terminate ran with no exception in flight. Either a std::thread was destroyed before it was "
        "joined, or a daemon thread was inside C++ code when the interpreter shut down and ended it.",
        says(
            "terminate called without an active exception",
            r"FATAL: exception not rethrown",
            r"QThread: Destroyed while thread .{0,60}still running",
        ),
        "terminate called without an active exception\nAborted (core dumped)",
        (workers.JOIN_DAEMONS, *workers.WITHOUT_WORKERS),
        "Stop and join background threads before the program ends. With torch.distributed, call "
        "destroy_process_group() too.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "pure-virtual-call",
        "cpp-exception",
        Depth.CONSEQUENCE,
        "A C++ object was used during or after its destruction",
        "A virtual method was called on an object whose derived part is gone, often by a thread that outlived it.",
        either(
            says("pure virtual method called", "Pure virtual function called"),
            dies_in(r"cxa_pure_virtual", 12, "certain"),
        ),
        "pure virtual method called\nAborted (core dumped)",
        (workers.JOIN_DAEMONS, native.GUARD),
        "Keep the Python object that owns it in a variable until its threads have finished.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "uncaught-cpp-exception",
        "cpp-exception",
        Depth.CONSEQUENCE,
        "A C++ exception was thrown where nothing catches it",
        "An exception that leaves a C++ thread, a destructor or a plain C interface never becomes a Python "
        "exception: the runtime aborts. Its type and text say what went wrong.",
        _uncaught,
        "terminate called after throwing an instance of 'std::out_of_range'\n  what():  map::at",
        (native.OTHER_VERSION, native.ISOLATE),
        "Start from the exception's text. try/except in Python cannot catch it.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "qt-platform",
        "native-exit",
        Depth.ERROR,
        "Qt aborted because it cannot open a window",
        "cv2.imshow and Qt back ends need a display and a platform plugin, and a notebook server usually has "
        "neither. Where there is a display, a system library that the plugin needs is missing, or the plugin is from "
        "another copy of Qt.",
        says(
            r"no Qt platform plugin could be initialized",
            r"Could not load the Qt platform plugin",
            r"cannot connect to X server",
            r"qt\.qpa\.\w+: could not connect to display",
            confidence="likely",
        ),
        'qt.qpa.plugin: Could not load the Qt platform plugin "xcb" in "" even though it was found.',
        (native.QT_OFFSCREEN,),
        "Show images with matplotlib or IPython.display instead. QT_DEBUG_PLUGINS=1 shows why a plugin fails.",
    ),
    Entry(
        "failed-check",
        "native-exit",
        Depth.CONSEQUENCE,
        "A native library stopped at a failed check of its own",
        "An assert or a fatal log message ended the process on purpose. The text names the "
        "condition that did not hold.",
        _failed_check,
        "python: grid.c:88: cell_at: Assertion `row < grid->rows' failed.\nAborted (core dumped)",
        (native.OTHER_VERSION, native.ISOLATE),
        "If the condition is about your input, correct that. Otherwise it is a bug in the library, or a build that "
        "does not suit this machine.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "rust-panic",
        "native-exit",
        Depth.CONSEQUENCE,
        "A Rust extension panicked",
        "It met a state that its authors had ruled out, and its message says which. A panic reaches Python as a "
        "PanicException, which `except Exception` does not catch, or it aborts the process.",
        _panic,
        "thread '<unnamed>' panicked at src/rows.rs:52:9:\nindex out of bounds: the len is 3 but the index is 7",
        (native.OTHER_VERSION, native.RUST_BACKTRACE),
        "Follow the panic's message. If it is not about your input, it is a bug in the extension.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "abort-at-import",
        "library-mismatch",
        Depth.ERROR,
        "A compiled module aborted while it was being imported",
        "No input of yours had reached it yet. Usually it clashes with a package that was imported before it and "
        "brings its own copy of a C++ library, or it was built against other versions than those installed.",
        _stops_at_import,
        ">>> import shapes\nterminate called after throwing an instance of 'std::bad_cast'\nAborted (core dumped)",
        (native.OTHER_VERSION, native.TORCH_FIRST),
        "Import it alone in a new interpreter. If that works, change the order of the imports, or the version of one "
        "of the two packages.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "internal-error",
        "unknown",
        Depth.FALLBACK,
        "The cause is unknown: native code reported a fault of its own",
        "It met a state that its authors had ruled out. That is a bug in the library, or input that it should have "
        "refused with a clear error.",
        says(
            r"INTERNAL ASSERT FAILED at",
            r"SystemError: .{0,300}(?:without (?:setting an )?(?:exception|error)|a result with an \w+ set)",
        ),
        'RuntimeError: rows > 0 INTERNAL ASSERT FAILED at "aten/src/ATen/native/Grid.cpp":84',
        (native.OTHER_VERSION,),
        "Check the shapes, types and devices of the arguments at that line.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "library-stopped",
        "native-exit",
        Depth.CONSEQUENCE,
        "A Fortran or MPI library stopped the process",
        "LAPACK, Fortran's runtime and MPI end the whole process on an error. A NaN or an empty matrix "
        "given to a LAPACK routine is a common reason.",
        _fortran_stop,
        "** On entry to DLASCL parameter number 4 had an illegal value",
        (native.ISOLATE,),
        "Check the arguments with numpy.isfinite(). For MPI, read the lines that the named rank printed first.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "exit-called",
        "native-exit",
        Depth.CONSEQUENCE,
        "The process was ended by a call to exit()",
        "Some C and Fortran libraries handle an error by printing a line and exiting, which Python cannot "
        "catch. os._exit() does the same.",
        _exit_called,
        LiveExample("import ctypes\nctypes.CDLL(None).exit(3)"),
        next_step="Its last output usually names the bad input. Check for that before the call, or skip the item.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "abort",
        "native-exit",
        Depth.FALLBACK,
        "The cause is unknown: native code aborted the process",
        "A library met something that it could not go on from. It nearly always prints the reason just before.",
        _abort,
        "Aborted (core dumped)",
        (native.OTHER_VERSION, native.ISOLATE),
        "Read the lines on stderr just before the abort. In a plain notebook they are in the server's log.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "job-time-limit",
        "killed",
        Depth.CONSEQUENCE,
        "The scheduler ended the job at its time limit",
        "The job ran for longer than it had asked for. If its output had stopped well before that, it was hanging.",
        says(r"CANCELLED AT .{0,40}DUE TO TIME LIMIT", r"walltime .{0,30}exceeded"),
        "slurmstepd: error: *** JOB 4410 ON node7 CANCELLED AT 2025-03-02T10:00:11 DUE TO TIME LIMIT ***",
        (native.MORE_TIME,),
        "Ask for more time, or save checkpoints and resume from them in a further job.",
    ),
    Entry(
        "terminal-closed",
        "killed",
        Depth.GENERAL,
        "The job's terminal was closed",
        "SIGHUP goes to a terminal's programs when its window closes or its SSH connection drops. nohup does not "
        "protect torchrun, which sets a handler of its own for that signal.",
        died_of("SIGHUP"),
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 412 got signal: 1",
        next_step="Start the job inside tmux or screen, or with setsid.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "killed-from-outside",
        "killed",
        Depth.FALLBACK,
        "Something else ended the process",
        "A signal of this kind is sent, not caused by a fault: by a scheduler, "
        "a person, or a launcher after another rank had failed.",
        _killed,
        "slurmstepd: error: *** JOB 4410 ON node7 CANCELLED AT 2025-03-02T10:00:11 DUE TO PREEMPTION ***",
        next_step="Read the scheduler's or the launcher's log for that moment.",
    ),
    Entry(
        "unexplained-death",
        "unknown",
        Depth.FALLBACK,
        "The cause is unknown: the process died, and nothing here says why",
        "A native crash and a kill for lack of memory look the same from outside.",
        _died_somehow,
        "The kernel appears to have died. It will restart automatically.",
        (native.ISOLATE, native.OOM_LOG.also(lambda facts: not facts.text.mentions("core dumped"))),
        "Run the cell again with %%isolate on its first line.",
        explains=Explains.SYMPTOM,
    ),
)
