"""Libraries, locks and handles that do not survive a fork."""

import itertools
import re

from ..entry import Depth, Entry, Finding, LiveExample, either, found, says
from ..facts import Facts
from ..remedies import native, workers
from ..stacks import Stack

_IN_LOADER = (r"in DataLoader worker process", r"DataLoader worker \(pid")
_FORKED = r"^_launch @ .*popen_fork\.py"
_CUDA_FORKED = (
    r"Cannot re-initialize (?:CUDA|XPU|MTIA) in forked subprocess",
    r"CUDA initialized before forking",
    r"can't create new processes if CUDA is already initialized",
    r"has been initialized before the `?notebook_launcher",
)
_CUDA_INIT = (
    r"CUDA (?:runtime )?error(?: \(3\))? ?: initialization error",
    r"CUDA_ERROR_NOT_INITIALIZED",
)
_AUTOGRAD = r"Unable to handle autograd's threading in combination with fork"
_OPENMP_CALLER = r"^GOMP_parallel|^gomp_team_(?:start|end)|^__kmpc_fork"
_OPENMP_LIBRARY = re.compile(r"lib[gi]?omp")
_WITHOUT_FORK = (*workers.WITHOUT_WORKERS, workers.SPAWN, workers.THREAD_POOL)


def _stuck_workers(facts: Facts) -> list[Stack]:
    return [stack for stack in facts.stuck if stack.thread.role == "worker" or stack.has(_FORKED)]


def _our_fork(facts: Facts) -> Finding | None:
    in_worker = facts.in_worker or facts.text.mentions(*_IN_LOADER, "RemoteTraceback")
    if facts.report.backend != "fork" or in_worker:
        return None
    message = facts.find(*_CUDA_FORKED, *_CUDA_INIT, _AUTOGRAD)
    return found("likely", message, "The cell ran on the fork back end")


def _cuda_init(facts: Facts) -> Finding | None:
    forked = facts.mentions(
        *_IN_LOADER, "multiprocessing", r"\bfork", "num_workers", "DataLoader workers", "celery", "gunicorn"
    )
    return found("likely" if forked else "possible", facts.find(*_CUDA_INIT), forked)


def _openmp(facts: Facts) -> Finding | None:
    if message := facts.find(r"fork\(\) called from a process already using GNU OpenMP"):
        return found("certain", message)
    if (missing := _missing_pool(facts)) and _OPENMP_LIBRARY.match(missing[0]):
        return missing[1]
    for stack in facts.stuck:
        if stack.wait != "openmp" or not (stack.python or stack.has(_OPENMP_CALLER)):
            continue
        if stack in _stuck_workers(facts):
            evidence = f"{stack.title} waits at an OpenMP barrier in a forked process"
            return found("likely", stack.where, evidence)
        own = (other for other in facts.stuck if other.thread.pid == stack.thread.pid)
        if not any(other.has(r"^gomp_thread_start|^__kmp_launch") for other in own):
            evidence = "It waits at an OpenMP barrier, and no OpenMP thread is shown"
            return found("likely", stack.where, evidence)
    return None


def _missing_pool(facts: Facts) -> tuple[str, Finding] | None:
    """Match a forked worker that waits in a library whose threads only its parent has, and name the library."""
    parents = [stack for stack in facts.stuck if stack.thread.role == "child"]
    for stack in _stuck_workers(facts):
        pool = _pool_of(stack) if stack.wait and stack.thread.tid == stack.thread.pid else None
        own = (other for other in facts.stuck if other.thread.pid == stack.thread.pid and other is not stack)
        if not pool or not stack.has(_FORKED) or any(_pool_of(other) == pool for other in own):
            continue
        if theirs := [one for one in parents if one.thread.tid != one.thread.pid and _pool_of(one) == pool]:
            threads = f"Its parent has {len(theirs)} of that pool's threads, and the worker has none"
            evidence = (f"{stack.title} waits in {pool}", threads, stack.where or stack.title)
            return pool, Finding("likely", evidence)
    return None


def _pool_of(stack: Stack) -> str | None:
    """Name the library in which a thread waits, unless that is one of Python's own modules."""
    if stack.has(r"^(?:result|wait|as_completed|_worker) @ .*concurrent/futures/(?:_base|thread)\.py", 3):
        return "concurrent.futures"
    inner = itertools.takewhile(lambda frame: frame.kind == "native", stack.frames)
    libraries = (frame.library for frame in inner if frame in stack.foreign and frame.library)
    return next((library.rpartition("/")[2] for library in libraries if "lib-dynload" not in library), None)


def _other_pool(facts: Facts) -> Finding | None:
    pool, finding = _missing_pool(facts) or ("", None)
    return None if _OPENMP_LIBRARY.match(pool) else finding


def _warned_of_pool(facts: Facts) -> Finding | None:
    """JAX and polars warn at every fork, so that counts only for a hang whose stacks were not pasted."""
    warning = facts.text.mentions(r"JAX is multithreaded", r"fork\(\) can cause Polars to deadlock")
    return found("likely", facts.hang_words, warning) if warning and facts.hung and not facts.stuck else None


def _opencv(facts: Facts) -> Finding | None:
    # A pasted native stack does not show the fork, but the words around it may.
    words = (r"\bworkers?\b", "num_workers", r"\bfork", "multiprocessing")
    mention = None if facts.live else facts.mentions(*words)
    stacks = facts.stuck if mention else _stuck_workers(facts)
    frames = (stack.quote(r"^cv::|/cv2[./]|libopencv") for stack in stacks if stack.wait)
    return found("likely", next(filter(None, frames), None), mention or "It waits there, in a forked worker")


def _held_lock(facts: Facts) -> Finding | None:
    for stack in _stuck_workers(facts):
        own = [s for s in facts.stuck if s.thread.pid == stack.thread.pid and s.user]
        if stack.wait == "lock" and own == [stack] and stack.has(_FORKED) and not stack.idle:
            evidence = "It waits for a lock, and no other thread of that worker runs your code"
            return found("likely", stack.where, evidence)
    return None


def _forked_on_macos(facts: Facts) -> Finding | None:
    if facts.signal not in ("SIGSEGV", "SIGABRT", "SIGTRAP") or facts.fatal or facts.crash.foreign:
        return None
    words = ("gunicorn", "celery", "uwsgi", r"\bfork(?:ed)?\b")
    forked = facts.crash.quote(_FORKED) or facts.text.mentions(*words)
    return found("likely", forked, facts.death) if forked and facts.platform.has("macos") else None


def _shared_handle(facts: Facts) -> Finding | None:
    hit = facts.find(
        r"Can't (?:synchronously )?read data \((?:wrong B-tree signature|inflate\(\) failed)",
        r"MDB_BAD_RSLOT",
        r"decryption failed or bad record mac",
        r"Bad CRC-32 for file",
        r"Error -3 while decompressing",
    )
    worker = facts.text.mentions(*_IN_LOADER, "RemoteTraceback")
    return found("likely", hit, worker) if worker else None


ENTRIES = (
    Entry(
        "isolated-by-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "The cell was isolated by fork, which CUDA does not survive",
        "This is no bug in the cell. The kernel had already used the CUDA driver, and a fork of it cannot.",
        _our_fork,
        LiveExample(
            "raise RuntimeError('Cannot re-initialize CUDA in forked subprocess.')", "--backend fork"
        ),
        (workers.FRESH,),
    ),
    Entry(
        "cuda-after-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "A forked worker tried to use CUDA",
        "Once a process has touched CUDA, even by torch.cuda.is_available(), its forks cannot. A dataset "
        "that holds or makes CUDA tensors is the usual way in.",
        either(says(*_CUDA_FORKED), _cuda_init),
        "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
        "you must use the 'spawn' start method",
        _WITHOUT_FORK,
        "Keep datasets on the CPU, and move each batch to the GPU in the training loop.",
    ),
    Entry(
        "autograd-after-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "backward() was called in a fork of a process that had already called it",
        "Autograd's device threads start at the first backward pass, and a fork does not copy threads.",
        says(_AUTOGRAD),
        "RuntimeError: Unable to handle autograd's threading in combination with fork-based multiprocessing.",
        _WITHOUT_FORK,
    ),
    Entry(
        "apple-frameworks-after-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "A forked process used Metal or another of Apple's frameworks",
        "On macOS the Objective-C runtime, CoreFoundation and Metal cannot be used between fork and exec. "
        "Looking up the proxy settings for a web request is enough.",
        either(
            says(
                r"may have been in progress in another thread when fork\(\) was called",
                r"crashed on child side of fork pre-exec",
                r"multi-threaded process forked",
                r"process has forked and you cannot use this CoreFoundation",
            ),
            _forked_on_macos,
        ),
        "objc[5120]: +[NSNumber initialize] may have been in progress in another thread when fork() was called.",
        (workers.SPAWN, *workers.WITHOUT_WORKERS, native.OBJC_FORK),
    ),
    Entry(
        "openmp-after-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "A forked process waits for OpenMP threads that it does not have",
        "The parent had used GNU OpenMP's pool before it forked. The fork copies the pool's records but not "
        "its threads, so the first parallel operation waits for ever.",
        _openmp,
        "Terminating: fork() called from a process already using GNU OpenMP, this is unsafe.",
        (
            workers.ONE_TORCH_THREAD,
            workers.THREAD_POOL,
            workers.ONE_NATIVE_THREAD,
            workers.SPAWN,
            *workers.WITHOUT_WORKERS,
        ),
    ),
    Entry(
        "opencv-after-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "A forked worker is stuck in OpenCV's thread pool",
        "OpenCV started its threads in the parent. The worker has the pool's locks, but not the threads.",
        _opencv,
        "The worker hangs:\n#0  0x00007f1c2e1b2ad3 in pthread_cond_wait () from /lib64/libpthread.so.0\n"
        "#1  0x00007f1bd04c11f0 in cv::ThreadPool::run(cv::Range const&) () from /env/cv2/cv2.abi3.so\n"
        "#2  0x00007f1bd04c2a18 in cv::resize(cv::_InputArray const&) () from /env/cv2/cv2.abi3.so",
        (workers.NO_OPENCV_THREADS, *_WITHOUT_FORK),
    ),
    Entry(
        "pool-after-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "A forked worker waits for a thread pool that only its parent has",
        "The parent had started the pool before it forked: an executor, or a library's own, such as rayon in polars "
        "and tokenizers. A fork copies the pool's records but not its threads, so work given to it is never done.",
        either(_other_pool, _warned_of_pool),
        LiveExample(
            "import multiprocessing\nfrom concurrent.futures import ThreadPoolExecutor\n"
            "helpers = ThreadPoolExecutor(1)\nhelpers.submit(int).result()\n"
            "worker = multiprocessing.get_context('fork').Process(target=lambda: helpers.submit(int).result())\n"
            "worker.start()\nworker.join()",
            "--hang 1",
        ),
        (workers.THREAD_POOL, workers.SPAWN, *workers.WITHOUT_WORKERS),
        "Use threads or spawn, or start the workers before the parent first uses the pool.",
    ),
    Entry(
        "lock-held-at-fork",
        "fork-unsafe",
        Depth.CAUSE,
        "A worker waits for a lock that was held when it was forked",
        "A fork copies each lock as it is at that instant, but only the thread that forks. A lock that "
        "another thread was holding stays locked in the worker for ever.",
        _held_lock,
        LiveExample(
            "import multiprocessing, threading\nlock = threading.Lock()\ndef work():\n    lock.acquire()\n"
            "worker = multiprocessing.get_context('fork').Process(target=work)\n"
            "with lock:\n    worker.start()\nworker.join()",
            "--hang 1",
        ),
        _WITHOUT_FORK,
        "Start workers before threads, or make the lock anew in the worker (os.register_at_fork).",
    ),
    Entry(
        "handle-shared-with-workers",
        "fork-unsafe",
        Depth.ERROR,
        "Workers read through one inherited file or connection",
        "A handle opened before the fork has one position for all the workers, so their reads interleave "
        "and sound data looks damaged. If it also fails without workers, the file really is damaged.",
        _shared_handle,
        "OSError: Caught OSError in DataLoader worker process 1.\n"
        "OSError: Can't read data (wrong B-tree signature)",
        (workers.OPEN_IN_WORKER, *workers.WITHOUT_WORKERS),
    ),
)
