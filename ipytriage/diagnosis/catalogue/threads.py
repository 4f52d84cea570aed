"""Races between threads, and native code that uses Python without the GIL."""

from ..entry import Depth, Entry, Explains, Finding, either, found, says
from ..facts import Facts
from ..remedies import gpu, native, workers
from ..stacks import Stack

_GENERATOR = r"THRandom_|mt19937|CPUGenerator\w*::random"
_PYTHON_THREAD = r"^(?:t_bootstrap|thread_run|pythread_wrapper)\b|^_bootstrap(?:_inner)? @ .*threading\.py"
_TAKING_GIL = r"^(?:take_gil|PyEval_(?:Acquire|Restore)Thread|_?PyThreadState_Get)\b"
_REPLICA = r"^_worker @ .*parallel_apply\.py"
# These libraries are made to be called from many threads, so finding several inside one proves nothing.
_THREAD_SAFE = ("libtorch", "libc10", "libgomp", "libiomp", "libomp", "libmkl", "_multiarray_umath", "libzmq")
_REMEDIES = (workers.ONE_THREAD, workers.LOCK_THE_CALL, workers.THREADS_IN_TURN, gpu.ONE_GPU)


def _library(stack: Stack) -> str | None:
    library = next((frame.library for frame in stack.foreign if frame.library), None)
    return None if library is None or any(name in library for name in _THREAD_SAFE) else library


def _generator(facts: Facts) -> Finding | None:
    frame = facts.crash.quote(_GENERATOR, 4)
    threaded = "It is not the main thread" if facts.crash.has(_PYTHON_THREAD) else None
    replicas = facts.mentions(r"\bDataParallel\b")
    return found("likely", frame, threaded, replicas, facts.death) if threaded or replicas else None


def _same_code(facts: Facts) -> Finding | None:
    """Only threads that Python started count: a library's own pool runs the same code by design."""
    crash = facts.crash
    if not (crash.python or crash.has(_PYTHON_THREAD)):
        return None
    library = _library(crash)
    others = [stack for stack in facts.siblings if stack.python or stack.has(_PYTHON_THREAD)]
    in_library = [stack for stack in others if library and _library(stack) == library and not stack.idle]
    if in_library:
        together = f"{len(in_library) + 1} threads were inside {library} at once"
        return found("likely", together, crash.where, in_library[0].where, facts.death)
    if not crash.python or not crash.has(_PYTHON_THREAD):
        return None
    own = crash.user if library and crash.user else crash.python[0]
    in_function = [
        s for s in others if any((f.file, f.function) == (own.file, own.function) for f in s.python)
    ]
    if not in_function:
        return None
    together = f"{len(in_function) + 1} threads were running {own.function} at once"
    return found("likely" if library else "possible", together, crash.where, facts.death)


def _alone_in_thread(facts: Facts) -> Finding | None:
    """The thread that did the damage may have finished its call by the time that the other one faults."""
    crash = facts.crash
    pool = [stack for stack in facts.siblings if stack.has(r"^_?worker @ .*(?:futures/thread|pool)\.py")]
    if facts.signal != "SIGSEGV" or not crash.has(_PYTHON_THREAD) or not (pool and _library(crash)):
        return None
    return found("possible", f"It is one of {len(pool) + 1} threads of a pool", crash.where, facts.death)


def _no_gil(facts: Facts) -> Finding | None:
    message = facts.find(
        r"must be called with the GIL held",
        r"PyThreadState_Get: no current thread",
        r"called without holding the GIL",
        r"PyGILState_Check\(\) failure",
        r"while the GIL is either not held or invalid",
        r"Fatal Python error: .{0,60}(?:NULL tstate|GIL is not locked|thread state|tstate mix-up|auto-releasing)",
    )
    if not message and (taking := facts.crash.quote(_TAKING_GIL, 2)):
        return found("likely", taking, facts.death, facts.stack.where) if facts.signal == "SIGSEGV" else None
    if message or facts.crash.thread.holds_gil is not False:
        return found("certain", message, facts.stack.where)
    api = facts.crash.quote_top(r"^_?Py(?!Thread_|Eval_|GILState|Mem_Raw)\w+|^_?pymalloc")
    return found("likely", api, "It does not hold the GIL", facts.death)


def _while_finalizing(facts: Facts) -> Finding | None:
    finalizing = facts.text.mentions(r"runtime state\b.{0,8}finalizing")
    error = facts.find(r"Fatal Python error: .{0,40}(?:GILState|tstate|thread state|GIL\b)")
    return found("likely", error, finalizing) if finalizing else None


ENTRIES = (
    Entry(
        "generator-race",
        "thread-race",
        Depth.ERROR,
        "Threads raced in the CPU's random number generator",
        "Old versions of torch have one CPU generator and no lock on it. DataParallel runs each replica in a "
        "thread, so a forward() that draws random numbers on the CPU corrupts the generator's state.",
        _generator,
        "Program received signal SIGSEGV, Segmentation fault.\n"
        "#0  0x00007fffc81027aa in THRandom_random () from /env/torch/lib/libATen.so\n"
        "#1  0x00007ffff7a50c11 in t_bootstrap () from /env/lib/libpython3.6m.so",
        (gpu.RANDOM_ON_GPU, gpu.ONE_GPU, native.OTHER_VERSION, workers.LOCK_THE_CALL, workers.ONE_THREAD),
    ),
    Entry(
        "gil-not-held",
        "thread-race",
        Depth.ERROR,
        "Native code used Python without holding the GIL",
        "An extension touched a Python object from its own thread, or after releasing the GIL. The same "
        "message comes from a module that was built for, or linked to, another Python.",
        _no_gil,
        "Fatal Python error: PyThreadState_Get: the function must be called with the GIL held, but the GIL "
        "is released (the current Python thread state is NULL)",
        (native.KEEP_GIL, native.REBUILD),
        "In the extension, take the GIL around the call (PyGILState_Ensure, or pybind11's gil_scoped_acquire).",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "daemon-thread-at-exit",
        "thread-race",
        Depth.CAUSE,
        "A background thread was still running when the interpreter shut down",
        "Python does not wait for daemon threads or for a library's own. One that holds a lock or is inside native "
        "code at that moment aborts the process, after the program's own work is done.",
        either(says(r"at interpreter shutdown, possibly due to daemon threads"), _while_finalizing),
        "Fatal Python error: _enter_buffered_busy: could not acquire lock for <_io.BufferedWriter "
        "name='<stderr>'> at interpreter shutdown, possibly due to daemon threads",
        (workers.JOIN_DAEMONS,),
    ),
    Entry(
        "gui-off-main-thread",
        "thread-race",
        Depth.CAUSE,
        "A GUI toolkit was used from a thread that does not own it",
        "Tk, Xlib and Cocoa must be used from one thread. A matplotlib figure that is made or garbage-collected "
        "in another is enough.",
        says(
            r"Tcl_AsyncDelete: async handler deleted by the wrong thread",
            r"NSWindow .{0,60}on the main thread",
            r"multi-threaded client and XInitThreads has not been called",
        ),
        "Tcl_AsyncDelete: async handler deleted by the wrong thread\nAborted (core dumped)",
        (native.NO_GUI,),
    ),
    Entry(
        "numba-concurrent",
        "thread-race",
        Depth.CAUSE,
        "Numba's parallel functions were called from several threads at once",
        "Without TBB or OpenMP, Numba falls back on a thread pool that serves one caller at a time, and "
        "aborts when it finds a second.",
        says(r"Concurrent access has been detected", r"Nested parallel kernel launch detected"),
        "Numba workqueue threading layer is terminating: Concurrent access has been detected.",
        (
            workers.ONE_THREAD,
            native.command("install-tbb", "Give Numba a thread-safe pool", "pip install tbb"),
        ),
    ),
    Entry(
        "environment-race",
        "thread-race",
        Depth.ERROR,
        "One thread read the environment while another changed it",
        "Setting a variable can move the table that getenv() is walking. Native threads read it as they "
        "start, and an assignment to os.environ takes no lock that they know of.",
        lambda facts: found("likely", facts.crash.quote_top(r"^_*(?:GI_+)?getenv "), facts.death),
        "Program received signal SIGSEGV, Segmentation fault.\n"
        "#0  0x00007ffff7c44b1d in getenv () from /lib64/libc.so.6",
        (workers.ONE_NATIVE_THREAD,),
        "Set environment variables before importing anything that starts threads.",
    ),
    Entry(
        "race-detected",
        "thread-race",
        Depth.CAUSE,
        "ThreadSanitizer saw two threads use the same memory with no lock",
        "Its two stacks are the two accesses, of which at least one is a write.",
        lambda facts: found(
            "certain", facts.text.mentions(r"^(?:WARNING|SUMMARY): ThreadSanitizer: data race")
        ),
        "WARNING: ThreadSanitizer: data race (pid=4410)",
        _REMEDIES,
    ),
    Entry(
        "replica-race",
        "thread-race",
        Depth.CONSEQUENCE,
        "One of DataParallel's replica threads crashed",
        "DataParallel runs forward() in one thread for each GPU. Anything that the replicas share, such as "
        "a cache, a generator or an extension's static state, is used by all of them at once.",
        lambda facts: found("likely", facts.crash.quote(_REPLICA), facts.stack.where, facts.death),
        "Fatal Python error: Segmentation fault\n\n"
        "Current thread 0x00007f3be17fe700 (most recent call first):\n"
        '  File "net.py", line 52 in forward\n'
        '  File "/env/site-packages/torch/nn/parallel/parallel_apply.py", line 61 in _worker',
        (gpu.ONE_GPU, workers.LOCK_THE_CALL, gpu.RANDOM_ON_GPU),
    ),
    Entry(
        "threads-in-same-code",
        "thread-race",
        Depth.ERROR,
        "Several threads were in the same native code when one crashed",
        "Native calls release the GIL, so Python threads really do run them at once. A library with global "
        "state, or one handle used by all the threads, is then corrupted.",
        either(_same_code, _alone_in_thread),
        'Thread 3 "python" received signal SIGSEGV, Segmentation fault.\n'
        "Thread 3 (Thread 0x7f3be17fe700 (LWP 412)):\n"
        "#0  0x00007f3bd04c11f0 in tile_cache_find () from /env/lib/libtiles.so\n"
        "#1  0x000055d1c2a18e10 in thread_run ()\n"
        "Thread 2 (Thread 0x7f3be0ffd700 (LWP 411)):\n"
        "#0  0x00007f3bd04c1388 in tile_cache_evict () from /env/lib/libtiles.so\n"
        "#1  0x000055d1c2a18e10 in thread_run ()",
        _REMEDIES,
        "If one thread never crashes, it is a race: give each thread its own handle, or lock the calls.",
    ),
)
