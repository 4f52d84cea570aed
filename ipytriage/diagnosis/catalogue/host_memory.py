"""The host's memory running out."""

from dataclasses import replace

from ...common.units import size_text
from .. import timeline
from ..causes import exhaustion, holder_sentence
from ..entry import Depth, Entry, Finding, LiveExample, found, says
from ..facts import Facts
from ..remedies import gpu, native, workers
from ..rewrites.gradients import kept_with_graph
from ..text import Hit
from ..timeline import SIZE, size_in

_START_UP = 128 * 2**20  # Starting a few workers takes this much.
_HUGE = 16 * 2**30
_LIMITS = {"option": "--memory-limit", "cgroup": "the container's limit", "machine": "the machine's memory"}
_SYSTEM_KILL = (
    r"out of memory: Kill(?:ed)? process",
    r"invoked oom-killer",
    r"oom[-_]kill(?::constraint| event)",
    r"oom_reaper: reaped",
    r"OOMKilled",
    r"Exceeded (?:job|step) memory limit",
    r"\bOUT_OF_ME(?:MORY|\+)(?<!_error_out_of_memory)(?<!_err_out_of_memory)",
    r"srun: error: .{0,80}Out Of Memory",
    r"TERM_MEMLIMIT",
    r"killed by YARN for exceeding (?:physical )?memory",
    r"crashed after using all available RAM",
    r"tried to allocate more memory than is available",
    r"killed due to (?:the node running low on memory|memory pressure)",
    r"exceeded \d+% memory budget",
)
_REFUSED = (
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    r"not enough memory: you tried to allocate",
    r"Unable to allocate [\d.]+ ?\w+ for an array",
    r"(?:\b|_Array|Arrow)MemoryError\b(?![,)]|.{0,40}cudaError)",
    r"std::bad_alloc(?!.{0,300}cudaError)",  # Thrust and RMM throw it for the GPU's memory.
    r"St9bad_alloc",
    r"\bbad allocation(?!: cudaError)",
    r"Cannot allocate memory(?! in static TLS)",
    r"memory allocation of \d+ bytes failed",
    r"Insufficient memory\) Failed to allocate",
    r"Memory allocation still failed",
    r"LLVM ERROR: out of memory",
    r"WinError (?:8|14)\]",
    r"tokenizing data\. C error: out of memory",
    r"libgomp: Out of memory",
)
_REMEDIES = (
    gpu.DETACH.if_in_cell,
    workers.SMALLER_BATCH,
    gpu.NO_GRAD.if_in_cell,
    workers.LESS_PREFETCH,
    *workers.WITHOUT_WORKERS,
)


def _host_growth(facts: Facts) -> timeline.Growth | None:
    return timeline.growth(facts.report.memory.samples, lambda sample: sample.host)


def _limit(facts: Facts) -> str | None:
    memory = facts.report.memory
    if not memory.limit or not memory.samples:
        return None
    peak = timeline.peak(memory.samples, lambda sample: sample.host)
    source = _LIMITS.get(memory.limit_source or "", "the limit")
    return f"The peak was {size_text(peak)}; {source} is {size_text(memory.limit)}"


def _confirmed_kill(facts: Facts) -> Hit | str | None:
    if facts.report.stopped_by == "memory-limit":
        return "ipytriage stopped it at the memory limit"
    if facts.report.memory.oom_killed and facts.signal == "SIGKILL":
        return "The system's count of out-of-memory kills rose"
    return facts.find(*_SYSTEM_KILL)


def _exhausted(facts: Facts, *evidence: str | None) -> Finding | None:
    """Match a process that ran out of memory, or that was killed while its memory was near its peak."""
    report = facts.report
    if sure := _confirmed_kill(facts) or facts.find(*_REFUSED):
        return found("certain", sure, *evidence, _limit(facts))
    climb = _host_growth(facts)
    if facts.signal != "SIGKILL" or report.stopped_by or not climb:
        return None
    if climb.peak - climb.start < _START_UP:
        return None
    if not facts.in_worker and timeline.peak(report.memory.samples[-5:], lambda s: s.host) < climb.peak / 2:
        return None
    sender = "The system's count of out-of-memory kills did not rise: a job monitor or a person sent it"
    return found("likely", facts.death, *evidence, sender if report.memory.oom_killed is False else None)


def _rise(facts: Facts, climb: timeline.Growth) -> str:
    """Describe the growth. If a variable is known to hold the memory, the most sampled line is left out."""
    return replace(climb, source=None if exhaustion(facts).holder else climb.source).describe("Memory")


def _graph_kept(facts: Facts) -> Finding | None:
    climb = _host_growth(facts)
    if climb and (holder := exhaustion(facts).holder):
        is_graph = holder.is_mostly_graph
        return _exhausted(facts, holder_sentence(holder), _rise(facts, climb)) if is_graph else None
    statement = kept_with_graph(facts.cell) if climb and not exhaustion(facts).request else None
    if not (climb and statement):
        return None
    finding = _exhausted(facts, climb.describe("Memory"), f"`{statement}` keeps each step's graph")
    return finding and replace(finding, confidence="likely")


def _workers_grow(facts: Facts) -> Finding | None:
    climbs, total = timeline.growing_workers(facts.report.memory.samples), _host_growth(facts)
    if not total or sum(c.peak - c.start for c in climbs.values()) < (total.peak - total.start) / 2:
        return None
    return _exhausted(facts, *(climb.describe(f"Worker {pid}") for pid, climb in list(climbs.items())[:4]))


def _steady(facts: Facts) -> Finding | None:
    climb = _host_growth(facts)
    how = exhaustion(facts)
    if not climb or how.request or how.one_call or (how.holder and how.holder.is_mostly_graph):
        return None
    if how.holder:
        return _exhausted(facts, holder_sentence(how.holder), _rise(facts, climb))
    finding = _exhausted(facts, climb.describe("Memory")) if climb.steady else None
    return finding and replace(finding, confidence="likely")


def _one_call(facts: Facts) -> Finding | None:
    climb = _host_growth(facts)
    return _exhausted(facts, climb.describe("Memory")) if climb and exhaustion(facts).one_call else None


def _huge_request(facts: Facts) -> Finding | None:
    hit = facts.find(
        rf"you tried to allocate {SIZE}", rf"Unable to allocate {SIZE} for", rf"allocation of {SIZE} failed"
    )
    size = size_in(hit.groups[0]) if hit else 0
    if size < (facts.report.memory.limit or _HUGE):
        request = exhaustion(facts).request if facts.live else None
        return _exhausted(facts, f"One request asked for {size_text(request)}") if request else None
    return found("certain", hit, f"One request asked for {size_text(size)}", facts.stack.where)


def _filled(facts: Facts) -> Finding | None:
    climb = _host_growth(facts)
    if facts.find(*_REFUSED) and not _confirmed_kill(facts):
        return None
    return _exhausted(facts, climb.describe("Memory") if climb else None)


def _sigkill(facts: Facts) -> Finding | None:
    report = facts.report
    if compiler := facts.find(r"Killed signal terminated program", r"internal compiler error: Killed"):
        return found("likely", compiler)
    if facts.signal != "SIGKILL" or report.stopped_by or report.memory.oom_killed is False:
        return None
    if facts.find(
        r"DUE TO (?:TIME LIMIT|PREEMPTION)",
        r"Watchdog caught collective",
        r"watchdog timeout",
        r"forcefully exiting via",
    ):
        return None
    killed = facts.find(r"killed by signal: Killed") or facts.death
    return found("possible" if facts.live else "likely", killed, _limit(facts))


ENTRIES = (
    Entry(
        "host-huge-request",
        "host-oom",
        Depth.CAUSE,
        "One allocation asked for far too much memory",
        "No freeing would make room for it. Usually two shapes broadcast into their product, a sparse "
        "matrix is made dense, or a size is computed wrongly.",
        _huge_request,
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.28 TiB for an array with shape "
        "(1000000, 1000000) and data type float64",
        (workers.SMALLER_BATCH.if_in_cell,),
        "Print the operands' shapes at that line. If they are right, work through one of them in chunks.",
    ),
    Entry(
        "host-one-call",
        "host-oom",
        Depth.CAUSE,
        "One call needs more memory than there is",
        "No variable of yours holds it, so this is no leak in your code. The call loads too much at once, or its "
        "memory is quadratic in its input: a cross join, all pairwise distances, or DBSCAN, which stores every "
        "point's neighbourhood.",
        _one_call,
        LiveExample(
            "import itertools\npairs = list(itertools.product(range(3000), repeat=2))", "--memory-limit 300M"
        ),
        (workers.SMALLER_BATCH.if_in_cell,),
        "Give it a sample or chunks of the input, or a setting that keeps less, such as a smaller eps for DBSCAN.",
    ),
    Entry(
        "host-graph-kept",
        "host-oom",
        Depth.CAUSE,
        "The loop keeps every step's autograd graph",
        "A tensor that requires gradients holds all the activations that led to it. Summing or collecting "
        "such tensors keeps them for every step, until memory runs out.",
        _graph_kept,
        LiveExample(
            "import time, torch\nmodel, total = torch.nn.Linear(2048, 1), 0\nfor step in range(150):\n"
            "    total += model(torch.ones(1024, 2048)).mean()\n    time.sleep(0.02)",
            "--memory-limit 700M",
        ),
        (gpu.DETACH, gpu.NO_GRAD, workers.SMALLER_BATCH),
    ),
    Entry(
        "workers-grow",
        "host-oom",
        Depth.CAUSE,
        "The workers' memory grew until there was none left",
        "Each worker has its own copy of whatever it caches. Even reading a large list or dict of Python "
        "objects copies it, page by page, because reading changes reference counts.",
        _workers_grow,
        LiveExample(
            "import multiprocessing, time\ndef work(cache):\n    for step in range(100):\n"
            "        cache.append(b'x' * 2**22)\n        time.sleep(0.02)\n"
            "multiprocessing.get_context('fork').Pool(2).map(work, [[], []])",
            "--memory-limit 400M",
        ),
        (*workers.WITHOUT_WORKERS, workers.LESS_PREFETCH, workers.ONE_THREAD),
        "Hold the dataset's index in a numpy array or an Arrow table, and cache nothing in __getitem__.",
    ),
    Entry(
        "host-steady-growth",
        "host-oom",
        Depth.CAUSE,
        "Memory grew steadily until there was none left",
        "Something is kept from every step: a list of outputs, a cache, open figures, or a leak in a library.",
        _steady,
        LiveExample(
            "import time\nkept = []\nfor step in range(150):\n    kept.append(b'x' * 2**22)\n"
            "    time.sleep(0.02)",
            "--memory-limit 350M",
        ),
        _REMEDIES,
        "See what the line named above adds to, and keep a summary or write it to disk instead.",
    ),
    Entry(
        "out-of-memory-kill",
        "host-oom",
        Depth.CAUSE,
        "The process was killed for using too much memory",
        "It reached the limit of the machine, the container or the job. This is the host's RAM, not the GPU's.",
        _filled,
        "[8812.40] Out of memory: Killed process 2219 (python) total-vm:41203312kB, anon-rss:15730012kB",
        (*native.MORE_MEMORY, *_REMEDIES, native.MEMORY_LIMIT),
        "Load the data in pieces, or ask for more memory.",
    ),
    Entry(
        "page-file",
        "host-oom",
        Depth.CAUSE,
        "Windows has no more memory to commit",
        "Windows sets aside memory or page file for all that a process maps. A model's weights count in full, and so "
        "do the gigabytes of CUDA libraries that each worker process loads.",
        says(r"paging file is too small", r"WinError 1455", r"error code: <1455>"),
        "OSError: [WinError 1455] The paging file is too small for this operation to complete.",
        (workers.NO_WORKERS.only(workers.trains),),
        "Use fewer workers, or enlarge the page file in the system's settings.",
    ),
    Entry(
        "allocation-refused",
        "host-oom",
        Depth.ERROR,
        "The system refused an allocation",
        "The host's memory, or a limit set on the process, is used up. A nonsensical size, from damaged "
        "input or mismatched libraries, gives the same error.",
        lambda facts: found("likely", facts.find(*_REFUSED), facts.stack.where, _limit(facts)),
        "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc",
        (*native.MORE_MEMORY, *_REMEDIES, native.MEMORY_LIMIT),
    ),
    Entry(
        "sigkill",
        "host-oom",
        Depth.ERROR,
        "The process was killed, most often a sign that memory ran out",
        "SIGKILL leaves no trace in the process. The system sends it when the machine or the container has "
        "no memory left, but a scheduler or a person can send it too.",
        lambda facts: None if _exhausted(facts) else _sigkill(facts),
        "RuntimeError: DataLoader worker (pid 9021) is killed by signal: Killed.",
        (*native.MORE_MEMORY, *_REMEDIES, native.OOM_LOG, native.MEMORY_LIMIT),
        "The system's log confirms it or rules it out.",
    ),
    Entry(
        "thread-limit",
        "resource-limit",
        Depth.CAUSE,
        "The limit on threads and processes was reached",
        "A user, a job or a container may have only so many. Every worker starts thread pools of its own, each as "
        "large as the whole machine. A limit on address space, which their stacks use up, looks the same.",
        says(
            r"libgomp: Thread creation failed",
            r"blas_thread_init: pthread_create",
            r"can't start new thread",
            r"OMP: Error #34",
            r"tried to allocate too many memory regions",
            r"ThreadPoolBuildError.{0,200}(?:WouldBlock|temporarily unavailable)",
            r"(?:spawn|create|start) (?:\w+ ){0,2}threads?\b.{0,120}(?:WouldBlock|temporarily unavailable)",
            r"\b(?:thread(?: constructor failed)?|fork(?:: retry)?): Resource temporarily unavailable",
            r"pthread_create.{0,80}(?:failed|temporarily unavailable|EAGAIN)",
            r"Thread \S+ creation via pthread_create\(\) failed",
            r"system_error'? what\(\): Resource temporarily unavailable",
            confidence="likely",
        ),
        "libgomp: Thread creation failed: Resource temporarily unavailable",
        (workers.RAYON_THREADS, workers.ONE_NATIVE_THREAD, *workers.WITHOUT_WORKERS, workers.ONE_THREAD),
        "Start fewer workers, or tell the launcher of fewer CPUs. `ulimit -u` shows a user's limit and can raise it. "
        "A container's limit is in /sys/fs/cgroup/pids.max.",
    ),
)
