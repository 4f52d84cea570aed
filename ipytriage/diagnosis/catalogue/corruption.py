"""A damaged heap, and reference counts gone wrong."""

from ..entry import Depth, Entry, Explains, Finding, LiveExample, Rule, dies_in, either, found, says
from ..facts import Facts
from ..remedies import gpu, native, workers
from ..text import Hit

_DOUBLE_FREE = (
    r"double free (?:or corruption|detected)",
    r"free\(\): double free",
    r"malloc: (?:\*+ error for object \w+: )?double free",
    r"attempting double-free",
)
_BAD_POINTER = (
    r"\b(?:free|realloc|munmap_chunk|mremap_chunk)\(\): invalid pointer",
    r"pointer being (?:freed|realloc'd) was not allocated",
    r"attempt to free invalid pointer",
    r"Non-aligned pointer (?:\w+ )?being freed",
    r"attempting free on address which was not malloc",
)
_DAMAGE = (
    r"\b(?:malloc|free|realloc|malloc_consolidate|_?int_\w+|tcache_\w+)\(\): ?"
    r"(?:invalid|corrupt|memory corruption|unaligned|unsorted|smallbin|largebin|mismatching|too many|chunk)",
    r"corrupted (?:size vs\.? prev_size|double-linked list|top size|unsorted chunks)",
    r"malloc\.c:\d+.{0,40}assertion",
    r"sysmalloc.{0,3}assertion",
    r"glibc detected \*",
    r"incorrect checksum for freed object",
    r"heap corruption detected",
    r"malloc: .{0,40}(?:corrupt|Region cookie)",
    r"memory corruption of free block",
    r"\b(?:0x)?c0000374\b",
    r"^==\d+== Invalid free\(\)",
)
# A memory checker such as AddressSanitizer stops at the faulty access itself, which the allocator cannot do.
_USE_AFTER_FREE = (
    r"AddressSanitizer: heap-use-after-free",
    r"is \d+ bytes inside a block of size [\d,]+ free'd",
)
_OUT_OF_BOUNDS = (
    r"AddressSanitizer: (?:heap|stack|global)-buffer-(?:over|under)flow",
    r"^==\d+== Invalid write of size",
)
_DEBUG_HOOKS = (r"bad (?:trailing|leading) pad byte", r"bad ID: Allocated using API", "Debug memory block at")
_OVERRUN = (r"stack smashing detected", r"\* buffer overflow detected")
_ALLOCATOR = (
    r"^_*(?:GI_+)?(?:libc_)?(?:int_)?(?:malloc|c?free|realloc|calloc|memalign|posix_memalign)"
    r"(?:_(?:\w*(?:consolidate|chunk)|check|zone_\w+|tiny|small|medium|large))?(?:\.\S+)? "
    r"|^(?:unlink_chunk|tcache_\w+|munmap_chunk|arena_for_chunk|_PyObject_(?:Malloc|Free)|pymalloc_\w+)\b"
    r"|^(?:nanov2|szone|tiny|small)_(?:malloc|free)|^szone_error"
)
_COLLECTOR = r"^(?:visit_decref|visit_reachable|subtract_refs|update_refs|move_unreachable)\b"
_CHECK_FAILED = r"^malloc_(?:printerr|report|zone_error|vreport)"
# In a libc without symbols, only the allocator's public function shows as the caller of abort().
_STRIPPED_CHECK = r"^_*(?:libc_)?(?:malloc|c?free|realloc|calloc) @ .*\blibc[.-]"
_REMEDIES = (native.GUARD, gpu.NO_CUDNN, gpu.ONE_GPU, *workers.WITHOUT_WORKERS, native.OTHER_VERSION)
_FIND_THE_WRITER = (
    "Suspect the native calls that ran before this line, and the indices and sizes given to them. "
    "In a notebook, `%triage locate` finds the line that did the damage. The tool valgrind names the write in C."
)


def _allocator_error(facts: Facts) -> Hit | str | None:
    frames = f"{_CHECK_FAILED}|{_STRIPPED_CHECK}" if facts.signal == "SIGABRT" else _CHECK_FAILED
    return facts.find(*_DOUBLE_FREE, *_BAD_POINTER, *_DAMAGE) or facts.crash.quote(frames, 8)


def _noticed(facts: Facts) -> str | None:
    where = facts.stack.where
    return where and f"{where}: there the damage was noticed, not necessarily done"


def _checker_says(*patterns: str) -> Rule:
    def rule(facts: Facts) -> Finding | None:
        access = facts.find(r"^(?:READ|WRITE) of size", r"^==\d+== Invalid (?:read|write) of size")
        where = facts.stack.where and f"{facts.stack.where}: that is the faulty access itself"
        return found("certain", facts.find(*patterns), access, where)

    return rule


def _in_worker(facts: Facts) -> Finding | None:
    if not (facts.in_worker or facts.find(r"DataLoader worker .{0,30}killed by signal: Abort")):
        return None
    return found("likely", _allocator_error(facts), "It happened in a worker process", _noticed(facts))


def _in_backward(facts: Facts) -> Finding | None:
    backward = facts.stack.quote(r"autograd::Engine::|^_engine_run_backward |^backward @ .*torch/")
    return found("certain", _allocator_error(facts), backward, _noticed(facts)) if backward else None


def _singleton(facts: Facts) -> Finding | None:
    message = facts.find(
        r"deallocating (?:None|True or False|NotImplemented|the empty)", r"\b(?:none|bool)_dealloc:"
    )
    frame = facts.crash.quote(r"^(?:none|bool|notimplemented)_dealloc\b", 10)
    return found("certain", message or frame, frame, facts.stack.where)


ENTRIES = (
    Entry(
        "singleton-refcount",
        "refcount",
        Depth.CAUSE,
        "The reference count of None, True or False was driven to zero",
        "A C extension gives up a reference that it does not own, typically by returning None without "
        "Py_INCREF. Each call takes one off, so the process dies after a fixed number of calls, at whichever "
        "line drops the last one. From Python 3.12 these objects are immortal and the bug is harmless.",
        _singleton,
        "Fatal Python error: none_dealloc: deallocating None: bug likely caused by a refcount error",
        (
            native.RESUME,
            native.command(
                "newer-python",
                "Use Python 3.12 or later, or upgrade the extension",
                "conda create -n py312 python=3.12",
                "Every package must be installed again.",
            ),
        ),
        "In a notebook, `%triage locate` finds the line across which sys.getrefcount(None) falls.",
    ),
    Entry(
        "object-refcount",
        "refcount",
        Depth.ERROR,
        "A Python object was freed while still in use",
        "The interpreter found an object whose count or garbage-collector state is impossible. A C extension "
        "has released a reference too many, or changed a count without the GIL.",
        either(
            says(
                r"negative ref count",
                r"_Py_NegativeRefcount",
                r"refcount is too small",
                r"GC object already tracked",
                r"object already tracked by the garbage collector",
                r"Inconsistent interned string state",
                r"Fatal Python error: .{0,60}(?:refcount|deallocat|deletion of interned)",
                r"gc_refs.{0,12}(?:!=|>) 0.{0,6}failed",
            ),
            dies_in(_COLLECTOR, 4, "possible"),
        ),
        "Fatal Python error: GC object already tracked",
        (native.GUARD, native.RESUME),
        "In a notebook, `%triage locate` looks for the line that loses references. Otherwise upgrade or remove "
        "the compiled packages one at a time.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "use-after-free",
        "heap-corruption",
        Depth.CAUSE,
        "Memory was used after it was freed",
        "The checker stopped the program at the access, so the innermost frame is the code that used the stale "
        "pointer.",
        _checker_says(*_USE_AFTER_FREE),
        "==31==ERROR: AddressSanitizer: heap-use-after-free on address 0x602000000110",
        next_step="The checker's next stack shows who freed the block. Keep its owner alive for as long as the "
        "pointer is in use.",
    ),
    Entry(
        "access-out-of-bounds",
        "heap-corruption",
        Depth.CAUSE,
        "Native code read or wrote outside a buffer",
        "The checker stopped the program at the access, so the innermost frame is the code with the wrong index or "
        "length.",
        lambda facts: None if facts.find(*_USE_AFTER_FREE) else _checker_says(*_OUT_OF_BOUNDS)(facts),
        "==31==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000118",
        next_step="Compare the index in that frame with the block's size, which the checker prints below it.",
    ),
    Entry(
        "heap-corruption-in-worker",
        "heap-corruption",
        Depth.CAUSE,
        "A worker's heap is corrupt, probably through a handle that it inherited",
        "A forked worker gets a copy of every database connection, reader and file that its parent had "
        "open. Few native libraries allow that: they free or reuse state that is no longer theirs alone.",
        _in_worker,
        "free(): double free detected in tcache 2\n"
        "RuntimeError: DataLoader worker (pid 812) is killed by signal: Aborted.",
        (*workers.WITHOUT_WORKERS, workers.OPEN_IN_WORKER, workers.SPAWN, workers.THREAD_POOL, native.GUARD),
    ),
    Entry(
        "heap-corruption-in-backward",
        "heap-corruption",
        Depth.ERROR,
        "Heap corruption surfaced during backward()",
        "The backward pass frees and allocates a great deal, so it is where earlier damage tends to be "
        "noticed. The bad write may be many batches old: an index out of range in a custom operator, a bug "
        "in cuDNN, or a library that the data loader shares with its workers.",
        _in_backward,
        "malloc(): invalid size (unsorted)\nFatal Python error: Aborted\n\n"
        "Current thread 0x00007f10aa5fe740 (most recent call first):\n"
        '  File "/env/site-packages/torch/autograd/graph.py", line 825 in _engine_run_backward\n'
        '  File "fit.py", line 31 in <module>',
        (
            *workers.WITHOUT_WORKERS,
            gpu.NO_CUDNN,
            native.GUARD,
            workers.OPEN_IN_WORKER,
            gpu.ONE_GPU,
            native.OTHER_VERSION,
        ),
        _FIND_THE_WRITER,
        explains=Explains.MECHANISM,
    ),
    Entry(
        "buffer-overrun",
        "heap-corruption",
        Depth.ERROR,
        "Native code wrote outside a buffer",
        "The guard bytes around a buffer were overwritten, or a checked copy was longer than its target. "
        "The sizes or types passed to a native function probably do not match what it expects.",
        lambda facts: found(
            "certain",
            facts.find(*_DEBUG_HOOKS, *_OVERRUN)
            or facts.crash.quote(r"^_*(?:GI_+)?(?:stack_chk_fail|chk_fail|fortify_fail)", 8),
            _noticed(facts),
        ),
        "*** stack smashing detected ***: terminated",
        (native.GUARD,),
        "Compare each buffer's length and dtype with the function's declaration.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "double-free",
        "heap-corruption",
        Depth.ERROR,
        "Memory was freed twice, or its header was overwritten",
        "Two owners each freed the same block: two threads, two copies of one handle, or two libraries that bring "
        "the same symbols. A write past the end of the block before it looks the same to the allocator.",
        says(*_DOUBLE_FREE, note=_noticed),
        LiveExample(
            "import ctypes\nlibc = ctypes.CDLL(None)\nlibc.malloc.restype = ctypes.c_void_p\n"
            "block = ctypes.c_void_p(libc.malloc(900))\nlibc.free(block)\nlibc.free(block)"
        ),
        (*_REMEDIES, workers.ONE_THREAD),
        _FIND_THE_WRITER,
        explains=Explains.MECHANISM,
    ),
    Entry(
        "invalid-free",
        "heap-corruption",
        Depth.ERROR,
        "free() was given a pointer that malloc() never returned",
        "Either the block's header was overwritten earlier, or the block came from another allocator, as "
        "when two libraries bring different C++ runtimes or one is run under a preloaded tcmalloc.",
        says(*_BAD_POINTER, note=_noticed),
        "munmap_chunk(): invalid pointer\nAborted (core dumped)",
        (*_REMEDIES, native.TORCH_FIRST),
        _FIND_THE_WRITER,
        explains=Explains.MECHANISM,
    ),
    Entry(
        "heap-damaged",
        "heap-corruption",
        Depth.ERROR,
        "The allocator found its own records overwritten",
        "Native code wrote past the end of a block, or into one that was already freed. The allocator "
        "notices only when it next touches that block, so the line shown is usually the victim.",
        lambda facts: found("certain", _allocator_error(facts), _noticed(facts)),
        "corrupted size vs. prev_size\nAborted (core dumped)",
        (*_REMEDIES, workers.ONE_THREAD),
        _FIND_THE_WRITER,
        explains=Explains.MECHANISM,
    ),
    Entry(
        "crash-in-allocator",
        "heap-corruption",
        Depth.CONSEQUENCE,
        "The allocator itself crashed",
        "malloc and free fault only on a damaged heap or a wild pointer, so the bug is in code that ran earlier.",
        lambda facts: found("likely", facts.crash.quote_top(_ALLOCATOR), facts.death, _noticed(facts)),
        "Program received signal SIGSEGV, Segmentation fault.\n"
        "#0  0x00007ffff7a9c1d2 in _int_malloc () from /lib64/libc.so.6\n"
        "#1  0x00007ffff7a9e78c in malloc () from /lib64/libc.so.6",
        _REMEDIES,
        _FIND_THE_WRITER,
        explains=Explains.MECHANISM,
    ),
)
