"""Threads that wait for ever."""

from ...report import FULL_PIPE
from ..entry import Depth, Entry, Explains, Finding, LiveExample, found, says
from ..facts import Facts
from ..remedies import gpu, native, workers
from ..stacks import LAUNCHER, Stack

_BARRIER = r"^_wait @ .*threading\.py|^_*pthread_barrier_wait"
_BLOCKED_ON_THREAD = ("lock", "join", "barrier", "pipe", "condition")
_BLOCKED = (*_BLOCKED_ON_THREAD, "gil", "openmp", "process", "queue", "event", "future")
_AWAITING = ("process", "join", "pipe", "sleep")
_LOADER = r"^_(?:try_)?get_(?:data|batch) @ .*dataloader\.py"
_HANG = "--hang 1"


def _waiting(stack: Stack) -> str:
    wait = stack.thread.wait
    detail = f" ({wait.detail})" if wait and wait.detail else ""
    return f"{stack.where or stack.title}, and waits: {stack.wait}{detail}"


def _gil(facts: Facts) -> Finding | None:
    for holder in facts.stuck:
        if holder.thread.holds_gil and holder.wait in _BLOCKED_ON_THREAD:
            own = (stack for stack in facts.stuck if stack.thread.pid == holder.thread.pid)
            blocked = next((_waiting(stack) for stack in own if stack.wait == "gil"), None)
            return found("likely", f"{_waiting(holder)}, holding the GIL", blocked)
    wanting = next((stack for stack in facts.stuck if stack.wait == "gil" and not stack.python), None)
    joining = next((stack for stack in facts.stuck if stack.wait in ("join", "lock") and stack.foreign), None)
    return found("possible", _waiting(wanting), _waiting(joining)) if wanting and joining else None


def _barrier(facts: Facts) -> Finding | None:
    waiting = [stack for stack in facts.stuck if stack.wait == "barrier" or stack.has(_BARRIER, 4)]
    if not waiting:
        return None
    return found("likely", f"Threads at the barrier: {len(waiting)}", *(stack.where for stack in waiting[:3]))


def _cycle(stacks: list[Stack]) -> list[Stack]:
    """Find a ring of threads, of which each is known to wait for the next."""
    by_tid = {stack.thread.tid: stack for stack in stacks if stack.thread.tid}
    for start in by_tid.values():
        chain = [start]
        while (
            (wait := chain[-1].thread.wait) and wait.kind != "gil" and wait.tid in by_tid and len(chain) < 20
        ):
            if by_tid[wait.tid] is start is not chain[-1]:
                return chain
            chain.append(by_tid[wait.tid])
    return []


def _lock_cycle(facts: Facts) -> Finding | None:
    if cycle := _cycle(facts.stuck):
        pairs = zip(cycle, [*cycle[1:], cycle[0]], strict=True)
        return found("certain", *(f"{_waiting(stack)}, for {other.title}" for stack, other in pairs))
    locked = [stack for stack in facts.stuck if stack.wait == "lock" and stack.user and not stack.idle]
    places = {(stack.thread.pid, stack.user.line) for stack in locked if stack.user}
    if len(places) < 2 or len({pid for pid, _ in places}) == len(places) or _running(facts):
        return None
    return found("likely", *map(_waiting, locked[:4]))


def _own_lock(facts: Facts) -> Finding | None:
    active = [stack for stack in facts.stuck if stack.user]
    if not facts.live or len(active) != 1 or active[0].wait != "lock" or active[0].idle:
        return None
    if not active[0].python[0].user or active[0].foreign:
        return None
    return found("likely", _waiting(active[0]), "No other thread is running your code")


def _thread_died(facts: Facts) -> Finding | None:
    lines = facts.report.output if facts.live and facts.hung and not _running(facts) else ()
    start = max((n for n, line in enumerate(lines) if line.startswith("Exception in thread ")), default=None)
    if start is None or facts.stack.wait is None:
        return None
    name = lines[start].removeprefix("Exception in thread ").rstrip(":")
    error = next((line for line in lines[start + 2 :] if line[:1].strip()), "")
    trace = "\n".join(lines[start:])
    why = "It was unpickling a worker's result or exception" if "_ForkingPickler.loads" in trace else None
    return found("likely", f"The thread {name} died: {error[:300]}", why, _waiting(facts.stack))


def _full_pipe(facts: Facts) -> Finding | None:
    writer = next((s for s in facts.stuck if s.thread.wait and s.thread.wait.detail == FULL_PIPE), None)
    awaiting = next((s for s in facts.stuck if s.user and s is not writer and s.wait in _AWAITING), None)
    if writer and (awaiting or writer.user):
        who = writer.title if writer.frames else f"The program `{writer.thread.name}`"
        evidence = f"{who} is blocked on a full pipe that nothing reads"
        return found("likely", evidence, _waiting(awaiting) if awaiting else None)
    feeder = next((s for s in facts.stuck if s.has(r"^_feed @ ") and s.has(r"^_send(?:_bytes)? @ ", 3)), None)
    joining = next((s for s in facts.stuck if s.has(r"^join @ .*multiprocessing/process\.py")), None)
    if feeder and joining:
        return found("likely", f"{feeder.title} is writing to a queue that nothing reads", joining.where)
    waiting = next((s for s in facts.stuck if s.has(r"^_?wait @ .*subprocess\.py", 3)), None)
    piped = facts.code.mentions(r"std(?:out|err) ?= ?(?:\w+\.)?PIPE")
    return found("likely", waiting.where, piped) if waiting and piped else None


def _loader(facts: Facts) -> Finding | None:
    if message := facts.find(r"DataLoader timed out after"):
        return found("likely", message)
    waiting = next((stack for stack in facts.stuck if stack.has(_LOADER)), None)
    if waiting is None:
        return None
    busy = [stack for stack in facts.stuck if stack.thread.role == "worker" and stack.has(r"^fetch @ ")]
    blocked = not busy or any(stack.wait in _BLOCKED for stack in busy)
    waits = f"{waiting.title} waits for a batch from a DataLoader worker"
    return found(
        "likely" if blocked and not facts.interrupted else "possible", waits, *(s.where for s in busy[:2])
    )


def _running(facts: Facts) -> Stack | None:
    return next((stack for stack in facts.stuck if stack.user and stack.wait in (None, "sleep")), None)


def _blocked(facts: Facts) -> Finding | None:
    blocked = [stack for stack in facts.stuck if stack.wait in _BLOCKED]
    if not facts.live:  # A launcher waits for its ranks, whatever they do.
        blocked = [stack for stack in blocked if not stack.has(LAUNCHER)]
    blocked = [stack for stack in blocked if stack.user] or blocked
    if facts.live and _running(facts):
        return None
    if blocked:
        return found("possible" if facts.interrupted else "likely", *map(_waiting, blocked[:3]))
    still = facts.report.stopped_by == "hang" or (facts.hung and not facts.live)
    return found("possible", facts.stack.where, facts.hang_words) if still else None


def _reported_in_words(facts: Facts) -> Finding | None:
    unseen = not facts.live and facts.report.outcome == "hung" and not facts.stack.frames
    return found("possible", facts.hang_words) if unseen else None


def _still_running(facts: Facts) -> Finding | None:
    if not facts.live or facts.report.outcome != "hung":
        return None
    stack = _running(facts) or facts.stack
    state = "asleep" if stack.wait == "sleep" else "not waiting for anything that is known"
    return found("likely", f"{stack.where or stack.title}, {state}")


ENTRIES = (
    Entry(
        "thread-died",
        "deadlock",
        Depth.CAUSE,
        "A thread died of an exception, and another still waits for it",
        "An exception ends only the thread that it is raised in, and whoever waits for that thread's work is not "
        "told. A multiprocessing pool's result thread dies in this way when what a worker returns or raises cannot "
        "be unpickled, such as an exception whose __init__ takes several arguments.",
        _thread_died,
        LiveExample(
            "import queue, threading\nresults = queue.Queue()\n"
            "threading.Thread(target=lambda: results.put(1 / 0)).start()\nresults.get()",
            _HANG,
        ),
        (workers.THREAD_POOL,),
        "Fix that exception: its traceback is in the cell's output. concurrent.futures passes such errors on.",
    ),
    Entry(
        "gil-deadlock",
        "deadlock",
        Depth.ERROR,
        "A thread waits while it holds the GIL",
        "Native code kept the GIL and then waited for another thread. If that one needs the GIL, for "
        "instance to run a Python callback, neither can go on, and an interrupt is never seen.",
        _gil,
        LiveExample(
            "import ctypes\nlibc, thread = ctypes.PyDLL(None), ctypes.c_ulong()\n"
            "callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: __import__('time').sleep(0.2))\n"
            "libc.pthread_create(ctypes.byref(thread), None, callback, None)\n"
            "libc.pthread_join(thread, None)",
            _HANG,
        ),
        (native.RELEASE_GIL,),
        "In an extension, release the GIL around the wait (Py_BEGIN_ALLOW_THREADS, or gil_scoped_release).",
    ),
    Entry(
        "barrier-short",
        "deadlock",
        Depth.ERROR,
        "A barrier waits for more threads than will come",
        "Fewer threads reached the barrier than it was made for. One has failed or left early, or a short "
        "last batch was split into fewer pieces than there are replicas.",
        _barrier,
        LiveExample("import threading\nthreading.Barrier(2).wait()", _HANG),
        (workers.ONE_THREAD, gpu.ONE_GPU, workers.BARRIER_TIMEOUT),
        "Size the barrier by the threads that really start, or drop the last batch (drop_last=True).",
    ),
    Entry(
        "full-pipe",
        "deadlock",
        Depth.ERROR,
        "A process is awaited before its output is read",
        "A pipe holds little. The other process cannot end until its output is read, and this one will not "
        "read until the other has ended.",
        _full_pipe,
        LiveExample(
            "import multiprocessing\ncontext = multiprocessing.get_context('fork')\nqueue = context.Queue()\n"
            "worker = context.Process(target=queue.put, args=(bytes(2**20),))\nworker.start()\nworker.join()",
            _HANG,
        ),
        next_step="Empty the queue before join(); for a subprocess, call communicate() instead of wait().",
    ),
    Entry(
        "lock-cycle",
        "deadlock",
        Depth.ERROR,
        "Threads wait for each other's locks",
        "Each of these threads is blocked on a lock, at a different line, and none is left to release one. "
        "They probably take the same locks in opposite orders.",
        _lock_cycle,
        LiveExample(
            "import threading\na, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)\n"
            "def other():\n    with b:\n        both.wait()\n        a.acquire()\n"
            "threading.Thread(target=other).start()\nwith a:\n    both.wait()\n    b.acquire()",
            _HANG,
        ),
        (workers.THREADS_IN_TURN, workers.ONE_THREAD),
        "Take the locks in one order everywhere, or use one lock.",
    ),
    Entry(
        "lock-never-released",
        "deadlock",
        Depth.CONSEQUENCE,
        "A thread waits for a lock that no thread will release",
        "The thread holds the lock already, or whoever took it has ended without releasing it.",
        _own_lock,
        LiveExample("import threading\nlock = threading.Lock()\nwith lock:\n    lock.acquire()", _HANG),
        (workers.REENTRANT,),
    ),
    Entry(
        "loader-stalled",
        "deadlock",
        Depth.CONSEQUENCE,
        "The DataLoader waits for a batch that does not come",
        "A worker is stuck or very slow. Workers are forked, so a lock or a thread pool that the parent was "
        "using, in OpenCV, HDF5 or a tokenizer for example, can block them for ever.",
        _loader,
        "RuntimeError: DataLoader timed out after 60 seconds",
        (*workers.WITHOUT_WORKERS, workers.OPEN_IN_WORKER, workers.SPAWN, workers.NO_PINNING),
    ),
    Entry(
        "deadlock-detected",
        "deadlock",
        Depth.CONSEQUENCE,
        "A lock's own check found a deadlock",
        "A thread tried to join itself, to take a lock that it holds, or to import a module that another "
        "thread is importing in the opposite order.",
        says(r"Resource deadlock (?:avoided|would occur)", r"deadlock detected by _ModuleLock"),
        "_frozen_importlib._DeadlockError: deadlock detected by _ModuleLock('shapes.io') at 1402",
        (workers.ONE_THREAD,),
        "Import modules before starting threads, and close pools from the thread that made them.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "blocked",
        "deadlock",
        Depth.GENERAL,
        "The program is waiting, and nothing shown will wake it",
        "It is blocked on a lock, a queue, a pipe or another thread. What should answer has ended, is "
        "blocked too, or is outside this process.",
        _blocked,
        LiveExample("import queue\nqueue.Queue().get()", _HANG),
        (gpu.ONE_GPU, *workers.WITHOUT_WORKERS, workers.ONE_THREAD, workers.THREAD_POOL),
        "Find who should release, put or reply, and read that thread's stack. A timeout on the wait turns it "
        "into an error.",
    ),
    Entry(
        "unexplained-hang",
        "deadlock",
        Depth.FALLBACK,
        "The cause is unknown: the program stands still, and nothing here says where",
        "A deadlock, a wait for the network and slow work look the same from outside.",
        _reported_in_words,
        "The script hangs after the second epoch.",
        (native.DUMP_STACKS, *workers.WITHOUT_WORKERS),
        "Paste the stacks of all its threads.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "still-running",
        "timeout",
        Depth.FALLBACK,
        "The code was still running when its time ran out",
        "No deadlock was seen. The work is slow, or a loop never reaches its end.",
        _still_running,
        LiveExample("while True:\n    pass", "--timeout 1"),
        next_step="Check the loop's condition at the line shown, or allow more time.",
    ),
)
