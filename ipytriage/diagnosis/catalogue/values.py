"""Bad values that reached the failing call, as the dying process found them."""

from ...report import Confidence, Flaw, FlawKind
from ..causes import flaw_sentence
from ..entry import Depth, Entry, Finding, LiveExample, Rule, found
from ..facts import Facts
from ..remedies import native, values

_CLOSURE = r"^ @ $|ffi_closure|closure_fcn|_CallPythonObject|@ .*(?:libffi|_ctypes)"
JIT_EXAMPLE = LiveExample(
    "import numba, numpy\n@numba.njit\ndef mark(grid, place):\n    grid[place] = 1\nmark(numpy.zeros(4), 2**44)"
)
_LOCATE = "`%triage locate` re-runs the cell to find the line that {}."


def _blame(
    facts: Facts, flaws: list[Flaw], confidence: Confidence, depth: float = Depth.CAUSE
) -> Finding | None:
    """Make a finding that rests on these flaws. It is certain if the faulting address belongs to one of them."""
    if not flaws:
        return None
    at_fault = [flaw for flaw in flaws if flaw.at_fault]
    shown = [*at_fault, *(flaw for flaw in flaws if not flaw.at_fault)][:3]
    owned = f"The address that faulted belongs to `{at_fault[0].name}`" if at_fault else None
    first, *rest = map(flaw_sentence, shown)
    evidence = (*rest, owned, facts.death, facts.stack.where)
    return found("certain" if at_fault else confidence, first, *evidence, depth=depth, flaw=shown[0])


def flawed(kind: FlawKind, detail: str = "") -> Rule:
    """Make the rule for a flaw that is enough to crash whatever uses the value."""

    def rule(facts: Facts) -> Finding | None:
        flaws = [flaw for flaw in facts.report.flaws if flaw.kind == kind and detail in flaw.detail]
        return _blame(facts, flaws, "likely") if facts.signal else None

    return rule


def _callback(facts: Facts) -> Finding | None:
    """The flaw only says that the source makes a callback which nothing keeps, so the crash has to fit too."""
    return flawed("callback")(facts) if facts.crash.quote_top(_CLOSURE) or _in_closure(facts) else None


def _in_closure(facts: Facts) -> bool:
    python = next((index for index, frame in enumerate(facts.crash.frames) if frame.kind == "python"), 0)
    inner = [frame.function or "" for frame in facts.crash.frames[:python]]
    return any("closure" in name or "CallPythonObject" in name for name in inner)


def _is_in_one_call(facts: Facts) -> bool:
    """Whether the cell was stopped in native code, on a line that it had not left for half of its time."""
    report, frame = facts.report, facts.report.user_frame
    late = [one.line for one in report.memory.samples if one.t > (report.duration or 0) / 2 and one.line]
    is_native = any(stack.foreign and stack.wait is None for stack in facts.stuck)
    return bool(frame and is_native and (facts.in_worker or all(line == frame.line for line in late)))


def _confidence(facts: Facts) -> Confidence:
    """Rate a value that sound programs have too. An illegal instruction more often means another kind of CPU."""
    return "possible" if facts.signal == "SIGILL" else "likely"


def _not_finite(facts: Facts) -> Finding | None:
    flaws = [flaw for flaw in facts.report.flaws if flaw.kind == "nan"]
    if facts.hung:
        return _blame(facts, flaws, "likely") if _is_in_one_call(facts) else None
    has_nan = any("NaN" in flaw.detail for flaw in flaws)  # Masks and bounds hold inf on purpose.
    confidence = _confidence(facts) if has_nan else "possible"
    return _blame(facts, flaws, confidence, Depth.CONSEQUENCE + 0.5) if facts.signal else None


def _empty(facts: Facts) -> Finding | None:
    flaws = [flaw for flaw in facts.report.flaws if flaw.kind == "empty"]
    fits = facts.signal or _is_in_one_call(facts)
    return _blame(facts, flaws, _confidence(facts), Depth.CONSEQUENCE + 0.4) if fits else None


def _jitted(facts: Facts) -> Finding | None:
    """Match a fault in machine code that belongs to no library, in a process that has loaded numba."""
    top = next((frame for frame in facts.crash.frames if frame.kind == "native"), None)
    is_jitted = top is not None and not top.library and facts.libraries(r"/numba/")
    if not is_jitted or facts.signal not in ("SIGSEGV", "SIGBUS"):
        return None
    basis = "The fault is in code that numba compiled"
    return found("likely", basis, facts.death, facts.stack.where, takes_family=True)


ENTRIES = (
    Entry(
        "read-only-write",
        "segfault",
        Depth.CAUSE,
        "A tensor or array in read-only memory was written to",
        "numpy refuses to write to a read-only array, but a tensor made from it and native code know nothing of "
        "that flag. An in-place operation then writes to pages that are not writable.",
        flawed("read-only"),
        LiveExample(
            "import mmap, torch\npages = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)\n"
            "row = torch.frombuffer(pages, dtype=torch.uint8)\nrow += 1"
        ),
        (values.COPY_FIRST, values.COPY_ON_WRITE, native.NO_MMAP.if_in_cell),
        "Copy it before you change it, or use the operation that is not in place.",
    ),
    Entry(
        "strides-beyond-buffer",
        "segfault",
        Depth.CAUSE,
        "A view's strides reach beyond its buffer",
        "as_strided checks nothing, and numpy counts strides in bytes, so they must follow the array's itemsize. "
        "A view also outgrows a storage that has been made smaller.",
        flawed("strides"),
        LiveExample(
            "import numpy\nfrom numpy.lib.stride_tricks import as_strided\nsamples = numpy.ones(8, 'float32')\n"
            "windows = as_strided(samples, (4, 2), (2**44, 4))\nwindows.max()"
        ),
        next_step="Use sliding_window_view or Tensor.unfold, or take the strides from the array's own `.strides`.",
    ),
    Entry(
        "pointer-cut",
        "segfault",
        Depth.CAUSE,
        "A pointer was cut to 32 bits on its way through ctypes",
        "Unless a function has `restype` and `argtypes`, ctypes takes its result and its integer arguments for C "
        "ints, and drops the upper half of an address.",
        flawed("cut-pointer"),
        LiveExample(
            "import ctypes\nlibc = ctypes.CDLL('libc.so.6')\nhandle = libc.calloc(2**26, 1)\n"
            "libc.memset(handle, 1, 8)"
        ),
        next_step="Declare it as `c_void_p`, in the `restype` and `argtypes` of each function that passes it.",
    ),
    Entry(
        "callback-freed",
        "segfault",
        Depth.CAUSE,
        "Native code called a ctypes callback that had been garbage-collected",
        "A library keeps only the callback's address. Once no variable refers to the callback object, it is freed, "
        "and the next call jumps into whatever is there now.",
        _callback,
        LiveExample(
            "import ctypes, gc\nprototype = ctypes.CFUNCTYPE(None)\n"
            "address = int(ctypes.cast(prototype(print), ctypes.c_void_p).value)\n"
            "gc.collect()\nlater = prototype(address)\nlater()"
        ),
        next_step="Keep a reference to the callback in a variable for as long as the library may call it.",
    ),
    Entry(
        "nan-input",
        "segfault",
        Depth.CONSEQUENCE,
        "The call was given NaN or inf",
        "Native code seldom checks for them. Cast to an integer they become a wild index, and an iteration that "
        "compares with them never converges.",
        _not_finite,
        LiveExample(
            "import ctypes, numpy\nweights = numpy.zeros(4) / 0\n"
            "ctypes.string_at(int(weights.astype('int64')[0]) + 2**63 + 16)"
        ),
        (values.ANOMALY,),
        f"{_LOCATE.format('first made it')} Check with `isfinite` before the call.",
    ),
    Entry(
        "empty-input",
        "segfault",
        Depth.CONSEQUENCE,
        "The call was given an empty input",
        "An input with no elements has no first element and often no buffer, and is the case that a library's "
        "tests most often miss.",
        _empty,
        LiveExample(
            "import ctypes, torch\nboxes = torch.zeros(0, 4)\nctypes.c_float.from_address(boxes.data_ptr()).value"
        ),
        (native.OTHER_VERSION,),
        "Skip the call when the input is empty, and see whether a newer release of the library has fixed it.",
    ),
    Entry(
        "jit-out-of-bounds",
        "segfault",
        Depth.ERROR,
        "A function compiled by numba probably indexed out of bounds",
        "numba checks no bounds unless `boundscheck` is on, so an index that is out of range reads or writes "
        "other memory.",
        _jitted,
        JIT_EXAMPLE,
        (values.BOUNDS_CHECK,),
        _LOCATE.format("indexes out of bounds, inside the jitted function"),
    ),
)
