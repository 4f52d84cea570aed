"""Bad memory accesses on the CPU."""

from collections.abc import Callable

from ..entry import Depth, Entry, Explains, Finding, LiveExample, Rule, either, found
from ..facts import Facts
from ..remedies import gpu, native, workers
from ..stacks import AT_EXIT
from .values import flawed

_CLOSED = "mapping that has been closed"
_TORCH_KERNEL = r"at::native::|at::TensorIterator|libtorch_cpu|libcaffe2|libATen|libTH\b"
_GPU_LIBRARY = (
    r"libcuda\.so|libcudnn|libcublas|libnccl|libnvidia|^cudnn|^cublas|libamdhip|libhsa-|librocblas|librccl"
)
_UNCHECKED_INDICES = r"ctc_loss|unpool|embedding_bag|_pool\w*_backward|segment_reduce|_unsafe_|pack_padded"


def _segfault(detail: Callable[[Facts], str | None]) -> Rule:
    """Make the rule for a segfault about which `detail` has something to say."""
    return lambda facts: (
        found("likely", detail(facts), facts.death, facts.stack.where) if facts.signal == "SIGSEGV" else None
    )


def _near_null(facts: Facts) -> str | None:
    fault = facts.report.fault
    null = fault and (fault.kind == "null" or (fault.kind is None and 0 < (fault.address or 0) < 4096))
    return "The address is null, or a small offset from it" if null else None


def _in_operator(facts: Facts, pattern: str) -> str | None:
    """Search the sibling threads too, since a crash in an OpenMP thread shows the operator only in its caller."""
    stack = next((s for s in (facts.stack, *facts.siblings) if s.has(pattern, 14)), None)
    return stack.quote(pattern, 14) if stack else None


def _sparse(facts: Facts) -> str | None:
    frame = _in_operator(facts, r"(?i)^(?:mkl_|at::|torch::)\S*(?:sparse|spmm|csr|coalesce)")
    made = facts.code.mentions(r"torch\.sparse_\w+_tensor\(", r"torch\.sparse\.")
    in_torch = not facts.stack.foreign or facts.stack.has(f"{_TORCH_KERNEL}|mkl", 4)
    return frame or (f"The code makes a sparse tensor: `{made.quote}`" if made and in_torch else None)


def _freed_storage(facts: Facts) -> str | None:
    hit = facts.code.mentions(r"storage\(\)\.resize_\(", r"\b_?free_storage\(", r"refcheck ?= ?False")
    return f"The code resizes memory that others may still use: `{hit.quote}`" if hit else None


def _stale(facts: Facts) -> Finding | None:
    """In a fresh interpreter, a raw pointer from the kernel points at nothing although nothing was freed."""
    if flawed("stale", _CLOSED)(facts):
        return None
    is_foreign = any(notice.code == "native-state" for notice in facts.report.notices)
    return None if is_foreign and flawed("stale", "unmapped")(facts) else flawed("stale")(facts)


def _closed_mapping(facts: Facts) -> str | None:
    hit = facts.code.mentions(r"_mmap\.close\(", r"munmap\(")
    if not hit and facts.code.mentions(r"SharedMemory\(") and facts.code.mentions(r"\.buf\b"):
        hit = facts.code.mentions(r"SharedMemory\(")
    return f"The code holds a view of a mapping that can be closed: `{hit.quote}`" if hit else None


def _foreign_call(facts: Facts) -> str | None:
    called = facts.stack.has(r"^ffi_call|^_ctypes_callproc|^string_at @ .*ctypes", 8)
    return "The native function was called through ctypes or cffi" if called else None


def _caught_by_ctypes(facts: Facts) -> Finding | None:
    """On Windows, ctypes turns the fault into an exception."""
    return found("certain", facts.find(r"exception: access violation (?:reading|writing)"), facts.stack.where)


def _general(facts: Facts) -> Finding | None:
    if facts.signal != "SIGSEGV":
        return None
    return found("certain", facts.death, facts.stack.where, _near_null(facts))


ENTRIES = (
    Entry(
        "sparse-index",
        "segfault",
        Depth.CONSEQUENCE,
        "A sparse tensor or matrix holds an index out of range",
        "torch and scipy do not check sparse indices unless asked to, and their kernels use them as addresses.",
        either(flawed("sparse"), _segfault(_sparse)),
        LiveExample(
            "import torch\ncolumns = torch.tensor([0, 10**11])\n"
            "matrix = torch.sparse_csr_tensor(torch.tensor([0, 1, 2]), columns, torch.ones(2), (2, 2))\n"
            "matrix @ torch.ones(2, 8)"
        ),
        (native.SPARSE_CHECKS.only(lambda facts: not facts.stack.has("scipy")),),
        "Compare the smallest and largest index with the shape. In scipy, `check_format(full_check=True)` does.",
    ),
    Entry(
        "freed-storage",
        "segfault",
        Depth.CONSEQUENCE,
        "A tensor or array was used after its storage was freed or resized",
        "Resizing a storage leaves every view of it with its old shape, pointing at memory that is gone. "
        "Offloading and sharding code does this on purpose, and must restore the storage before any use.",
        either(_stale, _segfault(_freed_storage)),
        LiveExample(
            "import torch\nweights = torch.ones(4096)\nweights.untyped_storage().resize_(0)\n"
            "weights * weights"
        ),
        next_step="`%triage locate` re-runs the cell to find the line that freed it. Copy the view before that line.",
    ),
    Entry(
        "closed-mapping",
        "segfault",
        Depth.CONSEQUENCE,
        "An array was used after its mapping was closed",
        "An array over an mmap or a SharedMemory block does not keep it open. Once the block is closed or "
        "garbage-collected, the array points at nothing.",
        either(flawed("stale", _CLOSED), _segfault(_closed_mapping)),
        LiveExample(
            "import tempfile, numpy\narray = numpy.memmap(tempfile.TemporaryFile(), mode='w+', shape=2**24)\n"
            "array._mmap.close()\narray.sum()"
        ),
        next_step="Copy the array before closing, or keep the mapping in a variable for as long as the array.",
    ),
    Entry(
        "unchecked-index",
        "segfault",
        Depth.CONSEQUENCE,
        "An operator that trusts its indices was probably given one out of range",
        "A few of torch's CPU kernels use labels, lengths or offsets as addresses without checking them. "
        "The crash comes and goes with the batch that holds the bad value.",
        _segfault(lambda facts: _in_operator(facts, _UNCHECKED_INDICES)),
        LiveExample(
            "import torch\nscores = torch.randn(9, 1, 5).log_softmax(2)\n"
            "torch.nn.functional.ctc_loss(scores, torch.tensor([[1, 2**42]]), [9], [2])"
        ),
        next_step="Before the call, assert that every label or index is at least 0 and below its dimension's size.",
    ),
    Entry(
        "crash-at-import",
        "segfault",
        Depth.CONSEQUENCE,
        "A compiled module crashed while it was being imported",
        "It was built against other versions than those installed, or it clashes with a library that was "
        "imported before it, such as a second C++ runtime, protobuf or LLVM.",
        _segfault(lambda facts: facts.importing),
        "Fatal Python error: Segmentation fault\n\n"
        "Current thread 0x00007f51c0a1b740 (most recent call first):\n"
        '  File "<frozen importlib._bootstrap>", line 241 in _call_with_frames_removed\n'
        '  File "<frozen importlib._bootstrap_external>", line 1233 in create_module',
        (native.OTHER_VERSION, native.TORCH_FIRST, native.REBUILD, native.NO_LIBRARY_PATH_IF_SET),
        "Import the module alone in a new interpreter. If that works, the order of imports is the cause.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "crash-at-exit",
        "segfault",
        Depth.CONSEQUENCE,
        "The process crashed while shutting down",
        "The program's own work was over. A destructor or a thread that was still running used something "
        "that had already been torn down.",
        _segfault(lambda facts: facts.stack.quote(AT_EXIT)),
        "Program received signal SIGSEGV, Segmentation fault.\n"
        "#0  0x00007fffe01a22c0 in Pool::~Pool() () from /env/lib/libpool.so\n"
        "#1  0x00007ffff7c45495 in __run_exit_handlers () from /lib64/libc.so.6",
        (workers.JOIN_DAEMONS.only(workers.uses_threads), native.OTHER_VERSION),
        "Close pools, loaders and process groups, and delete native objects, before the program ends.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "crash-in-gpu-library",
        "segfault",
        Depth.CONSEQUENCE,
        "A GPU library crashed on the host",
        "The fault is inside the GPU's driver, its runtime or one of its maths libraries. Most often these come from "
        "different installations, or their versions do not suit the driver or this GPU.",
        _segfault(lambda facts: facts.stack.quote(_GPU_LIBRARY, 3)),
        "Program received signal SIGSEGV, Segmentation fault.\n"
        "#0  0x00007fff8a1c02f1 in ?? () from /usr/lib/x86_64-linux-gnu/libcuda.so.1",
        (
            native.NO_LIBRARY_PATH_IF_SET,
            gpu.NO_CUDNN,
            gpu.ONE_GPU,
            native.OTHER_VERSION,
            *native.MATCHING_BUILD,
        ),
        explains=Explains.MECHANISM,
    ),
    Entry(
        "foreign-call",
        "segfault",
        Depth.CONSEQUENCE,
        "A function called through ctypes or cffi used a bad pointer",
        "Nothing checks such a call. Without argtypes and restype, ctypes cuts a 64-bit pointer to 32 bits. "
        "A pointer also goes bad when its tensor, array or callback is freed, or when a length is too large.",
        either(_segfault(_foreign_call), _caught_by_ctypes),
        LiveExample("import ctypes\nctypes.string_at(16)"),
        (workers.FORK, native.GUARD, native.KEEP_GIL.only(lambda facts: facts.stack.has(r"^_?Py", 2))),
        "Compare argtypes, restype and each length with the C declaration, and keep the buffers in variables.",
    ),
    Entry(
        "segfault",
        "segfault",
        Depth.GENERAL,
        "The cause is unknown: native code touched memory that is not its own",
        "Python code alone cannot do this. A compiled library has a bug, was given input that it does not "
        "check, or does not match the libraries around it.",
        _general,
        "Segmentation fault (core dumped)",
        (
            gpu.ONE_GPU,
            *workers.WITHOUT_WORKERS,
            gpu.NO_CUDNN,
            native.NO_MKLDNN,
            native.GUARD.only(lambda facts: facts.live),
            workers.ONE_NATIVE_THREAD.only(lambda facts: facts.stack.has(r"(?i)blas|mkl|omp", 12)),
            native.OTHER_VERSION,
            native.ISOLATE,
        ),
        "In a notebook, `%triage locate` re-runs the cell to find the line or the item behind it, and "
        "`%triage minimize` shrinks the cell to what it needs to crash.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "native-backtrace",
        "segfault",
        Depth.FALLBACK,
        "The cause is unknown: the backtrace does not say how the process ended",
        "The frames show where the program was. The line above them, with the signal or the message, says why.",
        lambda facts: (
            None if facts.signal or not facts.crash.foreign else found("possible", facts.crash.where)
        ),
        "#0  0x00007fffd2a41b10 in tile_copy () from /env/lib/libtiles.so\n"
        "#1  0x00007fffd2a41f02 in tile_render () from /env/lib/libtiles.so",
        (native.ISOLATE,),
        "Paste the lines before the backtrace too.",
        explains=Explains.SYMPTOM,
    ),
)
