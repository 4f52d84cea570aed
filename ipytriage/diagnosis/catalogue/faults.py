"""Stack overflows, bus errors, illegal instructions and arithmetic traps."""

import collections

from ..entry import Depth, Entry, Explains, Finding, LiveExample, died_of, found
from ..facts import Facts
from ..remedies import native, workers
from ..stacks import Stack, describe, is_interpreter

_DEEP = 1000
_BLAS = r"openblas|_(?:HASWELL|SKYLAKEX|COOPERLAKE|ZEN|NEOVERSE\w+)\b|^gotoblas_"


def _recursion(stack: Stack) -> tuple[int, str] | None:
    """Count how often the commonest function is on the stack, and name it."""
    counts: collections.Counter[str] = collections.Counter()
    for index, frame in enumerate(stack.frames):
        cycle = stack.frames[max(index + 1 - frame.period, 0) : index + 1] if frame.repeats else ()
        for member, times in ((frame, 1), *((member, frame.repeats) for member in cycle)):
            if member.function and (frame.repeats or not is_interpreter(member)):
                counts[describe(member)] += times
    return next(((count, name) for name, count in counts.most_common(1)), None)


def _stack_overflow(facts: Facts) -> Finding | None:
    fault = facts.report.fault
    message = facts.find(
        r"Cannot recover from stack overflow",
        r"fatal (?:exception|Python error|runtime error): .{0,30}stack overflow",
        r"Unrecoverable stack overflow",
        r"\b(?:0x)?c00000fd\b",
        r"AddressSanitizer: stack-overflow",
        r"Thread stack size exceeded",
        r"has overflowed its stack",
        r"Could not determine thread index for stack guard region",
    )
    guard = "The fault is at the end of the thread's stack" if fault and fault.kind == "guard-page" else None
    count, name = _recursion(facts.crash) or (0, "")
    repeated = f"{name} is on the stack {count:,} times" if count >= 8 else None
    if message or guard:
        return found("certain", message or guard, repeated)
    if facts.signal not in ("SIGSEGV", "SIGBUS", None):
        return None
    # A paste holds the top of the stack only, so fewer repeats are enough there.
    deep = count >= _DEEP or (not facts.live and count >= max(16, len(facts.crash.frames) / 5))
    stated = facts.find(r"^The backtrace is over \d+ frames deep", r"^The innermost frame lies past the end")
    if stated and facts.crash.frames:
        return found("likely", stated, repeated, facts.death)
    return found("likely", repeated, facts.death) if deep else None


def _truncated(facts: Facts) -> Finding | None:
    fault = facts.report.fault
    if facts.signal != "SIGBUS" or (fault and (fault.mapping or "").startswith("/dev/shm/torch_")):
        return None
    if fault and (fault.kind == "truncated-mapping" or fault.mapping):
        where = f"The address is in a mapping of {fault.mapping or 'a file'}"
        is_sure = fault.kind == "truncated-mapping"
        return found("certain" if is_sure else "likely", where, facts.death, facts.stack.where)
    mapped = facts.mentions(r"(?:\b|_)(?:memmap|mmap|lmdb|mmap_mode|from_file)\b")
    return found("likely", facts.death, mapped, facts.stack.where) if mapped else None


def _blas_kernel(facts: Facts) -> Finding | None:
    if facts.signal != "SIGILL":
        return None
    # On these boards the OpenBLAS of numpy 1.19.5 fails as it probes the CPU, before any kernel runs.
    board = None if facts.stack.foreign else facts.text.mentions(r"\b(?:jetson|xavier|tegra)\b")
    return found("likely", facts.stack.quote(_BLAS, 4) or (board and facts.death), board, facts.death)


def _at_import(facts: Facts) -> Finding | None:
    if message := facts.find(
        r"compiled to use \w+ instructions, but these aren't available",
        r"built using AVX instructions, which your CPU",
        r"built with baseline optimizations: .{0,200}\s?.{0,200}machine doesn't support",
    ):
        return found("certain", message)
    importing = facts.importing or facts.text.mentions(r"^import \w+$")
    return found("likely", facts.death, importing) if importing and facts.signal == "SIGILL" else None


def _division_overflow(facts: Facts) -> Finding | None:
    kernel = facts.stack.quote(r"\b(?:div_trunc|div_floor|remainder|fmod)_kernel", 12)
    return found("likely", kernel, facts.death, facts.stack.where) if facts.signal == "SIGFPE" else None


ENTRIES = (
    Entry(
        "stack-overflow",
        "stack-overflow",
        Depth.CAUSE,
        "The thread ran out of stack",
        "A recursion went deeper than the stack allows: it has no end, or it walks a long chain of objects, "
        "as pickling, copying and freeing do. Raising Python's recursion limit removes the check, not the "
        "limit. One very large local array in C does the same.",
        _stack_overflow,
        "Fatal Python error: Cannot recover from stack overflow.",
        (native.LARGE_STACK, native.RECURSION_LIMIT),
        "If the recursion is yours, replace it by a loop, or store the chain as a flat list.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "truncated-mapping",
        "bus-error",
        Depth.CAUSE,
        "A memory-mapped file is shorter than its mapping, or its disk is full",
        "The page that was touched has no file behind it. The file was truncated or rewritten while it was "
        "mapped, its disk is full, or its network file system has dropped it.",
        _truncated,
        LiveExample(
            "import mmap, tempfile\nfile = tempfile.TemporaryFile()\nfile.truncate(2**20)\n"
            "view = mmap.mmap(file.fileno(), 0)\nfile.truncate(0)\nview[2**19]"
        ),
        (native.NO_MMAP,),
        "Write new contents to another file and os.replace() it, then map it again.",
    ),
    Entry(
        "bus-error",
        "bus-error",
        Depth.GENERAL,
        "The cause is unknown: the process touched a page that has nothing behind it",
        "On Linux that is a mapped file that shrank, a library replaced while in use, or shared memory on a "
        "full /dev/shm. On macOS and on ARM it can be any bad or misaligned pointer.",
        died_of("SIGBUS"),
        "Bus error (core dumped)",
        (
            *workers.WITHOUT_WORKERS,
            *workers.if_shm_is_used(workers.LARGER_SHM),
            native.NO_MMAP,
            native.OTHER_VERSION,
            native.ISOLATE,
        ),
        "Check whether a mapped file or an installed package changed during the run. `df -h /dev/shm` shows whether "
        "shared memory is full.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "blas-wrong-cpu",
        "illegal-instruction",
        Depth.ERROR,
        "OpenBLAS chose kernels that this CPU cannot run",
        "OpenBLAS picks its kernels by the CPU's model, and guesses wrong on some ARM boards and in virtual "
        "machines that hide instruction sets.",
        _blas_kernel,
        "Program received signal SIGILL, Illegal instruction.\n"
        "#0  0x00007ffff4a1c2d0 in dgemm_kernel_SKYLAKEX () from /env/lib/libopenblas.so.0",
        native.OPENBLAS_KERNELS,
    ),
    Entry(
        "wheel-needs-newer-cpu",
        "illegal-instruction",
        Depth.ERROR,
        "A package was built for a newer CPU than this one",
        "It dies as soon as it is imported, because its build assumes instructions such as AVX, AVX2 or "
        "ARMv8.1 atomics. Old processors, virtual machines and emulators lack them.",
        _at_import,
        ">>> import torch\nIllegal instruction (core dumped)",
        native.CPU_CHECKS,
    ),
    Entry(
        "illegal-instruction",
        "illegal-instruction",
        Depth.GENERAL,
        "The CPU was given an instruction that it does not have",
        "A library was probably built for a newer processor, with AVX or AVX2 for instance, which old CPUs, "
        "emulators and some virtual machines lack. Compilers also plant such an instruction where code must never "
        "arrive.",
        died_of("SIGILL"),
        "Illegal instruction (core dumped)",
        (native.PLAIN_KERNELS, native.NO_MKLDNN, *native.CPU_CHECKS, native.ISOLATE),
        "Rebuild the innermost library on this machine, or install a build for a plainer CPU. "
        "In a virtual machine, pass the host's CPU type through.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "division-overflow",
        "arithmetic-fault",
        Depth.ERROR,
        "An integer division overflowed",
        "torch checks for a zero divisor, but the most negative integer divided by -1 traps on x86 as well. "
        "That integer is what NaN or infinity becomes when it is cast.",
        _division_overflow,
        "Program received signal SIGFPE, Arithmetic exception.\n"
        "#0  0x00007fffe3b01a44 in at::native::div_trunc_kernel(at::TensorIteratorBase&) () from "
        "libtorch_cpu.so",
        next_step="Check torch.isfinite() on the values before they are cast to integers.",
    ),
    Entry(
        "integer-division",
        "arithmetic-fault",
        Depth.GENERAL,
        "Native code divided an integer by zero",
        'Despite the name "floating point exception", this is nearly always integer division or remainder: '
        "by zero, or of the most negative value by -1. An empty tensor, or a stride or group count of zero, "
        "is the usual source.",
        died_of("SIGFPE"),
        "Floating point exception (core dumped)",
        (native.ISOLATE, native.NO_MKLDNN, native.OTHER_VERSION),
        "Look for a zero among the shapes and integer arguments of the innermost call.",
        explains=Explains.MECHANISM,
    ),
)
