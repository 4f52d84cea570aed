"""Remedies for DataLoaders, processes and threads."""

from ..facts import Facts
from ..remedy import Remedy, on
from ..rewrites import concurrency, loaders
from ..rewrites.settings import run_first


def uses_loader(facts: Facts) -> bool:
    named = facts.mentions(r"data_?loader", "num_workers") or facts.has_variable("DataLoader")
    return bool(named or facts.any_stack(r"torch/utils/data/"))


def _has_workers(facts: Facts) -> bool:
    return bool(facts.any_stack(r"^_worker_loop |^_try_get_data ") or facts.find("DataLoader worker"))


def uses_torch(facts: Facts) -> bool:
    return facts.platform.has("torch") or bool(facts.live and facts.report.environment.get("torch"))


def trains(facts: Facts) -> bool:
    """Whether advice about batches and gradients may apply. For a live cell, the rewrite itself decides that."""
    return facts.live or facts.platform.has("torch")


def uses_threads(facts: Facts) -> bool:
    started = facts.any_stack(r"threading\.py|^(?:thread_run|t_bootstrap)\b")
    return bool(
        facts.live or started or facts.mentions(r"ThreadPool", r"threading", r"multi-?thread", r"threads")
    )


NO_WORKERS = Remedy(
    "num-workers-0",
    "Load data in the main process (num_workers=0)",
    "avoids",
    "Loading no longer overlaps with training.",
    loaders.without_workers,
    "loader = DataLoader(dataset, batch_size=batch_size, num_workers=0)",
    when=uses_loader,
)
_NO_WORKERS_ANYWHERE = Remedy(
    "num-workers-0-everywhere",
    "Give every DataLoader num_workers=0 while the cell runs",
    "avoids",
    "Loading no longer overlaps with training.",
    loaders.without_any_workers,
    when=_has_workers,
)
WITHOUT_WORKERS = (NO_WORKERS, _NO_WORKERS_ANYWHERE)
OPEN_IN_WORKER = Remedy(
    "open-in-worker",
    "Let each worker open its own files and connections",
    "fixes",
    "The dataset's constructor runs once more in each worker, and must give the same items each time.",
    loaders.dataset_per_worker,
    "def open_handles(worker_id):\n"
    "    dataset = torch.utils.data.get_worker_info().dataset\n"
    "    dataset.handle = open_handle()  # Whatever __init__ opened: a database, a file, a reader.\n\n"
    "loader = DataLoader(dataset, num_workers=4, worker_init_fn=open_handles)",
    when=uses_loader,
)
SMALLER_BATCH = Remedy(
    "smaller-batch",
    "Halve the batch size",
    "avoids",
    "Gradients get noisier, unless you accumulate two batches for each step.",
    loaders.smaller_batch,
    "loader = DataLoader(dataset, batch_size=batch_size // 2)",
    when=trains,
)
LESS_PREFETCH = Remedy(
    "less-prefetch",
    "Keep one batch in flight (num_workers=1, prefetch_factor=1)",
    "avoids",
    "Loading is slower.",
    loaders.less_prefetching,
    "loader = DataLoader(dataset, batch_size=batch_size, num_workers=1, prefetch_factor=1)",
    when=uses_loader,
)
NO_PINNING = Remedy(
    "no-pin-memory",
    "Do not pin batches (pin_memory=False)",
    "avoids",
    "Copies to the GPU are slower.",
    loaders.without_pinning,
    "loader = DataLoader(dataset, batch_size=batch_size, pin_memory=False)",
    when=uses_loader,
)
COPY_BATCHES = Remedy(
    "copy-kept-batches",
    "Keep copies of the batches, not the workers' shared tensors",
    "fixes",
    "One copy of each batch that is kept.",
    loaders.copy_kept_batches,
    "import copy\n\nkept = [copy.deepcopy(batch) for batch in loader]",
    when=lambda facts: uses_loader(facts) or not facts.live,
)
_SHARE = 'torch.multiprocessing.set_sharing_strategy("file_system")'
SHARE_BY_NAME = Remedy(
    "file-system-sharing",
    "Share tensors by file name (the file_system sharing strategy)",
    "avoids",
    "Files can be left in /dev/shm if the process is killed.",
    run_first("torch", _SHARE),
    f"import torch\n{_SHARE}",
    when=lambda facts: not facts.live or uses_torch(facts),
)
_RAISE = "resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)"
MORE_DESCRIPTORS = Remedy(
    "more-descriptors",
    "Raise the limit on open files",
    "avoids",
    "A leak only takes longer to reach the new limit.",
    lambda cell: None if "RLIMIT_NOFILE" in cell.source else run_first("resource", _RAISE)(cell),
    f"import resource\n{_RAISE}",
    shell='ulimit -n "$(ulimit -Hn)"  # Before starting Jupyter or the script.',
)
LARGER_SHM = (
    Remedy(
        "larger-shm",
        "Give the container a larger /dev/shm",
        "fixes",
        "The container must be restarted.",
        shell="docker run --shm-size=8g IMAGE",
    ),
    Remedy(
        "pod-shm",
        "Mount an emptyDir with medium: Memory at the pod's /dev/shm",
        "fixes",
        "The pod is started again, and what /dev/shm holds counts towards its memory limit.",
        shell="kubectl edit deployment NAME",
        when=on("kubernetes"),
    ),
)


def if_shm_is_used(remedies: tuple[Remedy, ...]) -> tuple[Remedy, ...]:
    """Offer the remedies only if something points to a container or to shared memory."""

    def is_pointed_to(facts: Facts) -> bool:
        named = facts.text.find("/dev/shm", "shared memory") or uses_loader(facts)
        return bool(named) or facts.platform.has("docker", "kubernetes")

    return tuple(remedy.also(is_pointed_to) for remedy in remedies)


RAYON_THREADS = Remedy(
    "one-rayon-thread",
    "Start fewer of Rust's threads (RAYON_NUM_THREADS=1, POLARS_MAX_THREADS=1)",
    "avoids",
    "tokenizers, polars and other Rust libraries use one core.",
    env={"RAYON_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"},
    when=lambda facts: facts.text.mentions("rayon", "ThreadPoolBuildError"),
)
SPAWN = Remedy(
    "spawn",
    "Start workers with spawn instead of fork",
    "fixes",
    "Workers start slowly, and what they run must be importable: move it from the notebook to a .py file.",
    concurrency.spawn_workers,
    'import multiprocessing\nmultiprocessing.set_start_method("spawn", force=True)',
    when=lambda facts: not facts.platform.has("windows"),  # Windows always spawns its workers.
)
THREAD_POOL = Remedy(
    "threads-for-processes",
    "Use a pool of threads instead of processes",
    "avoids",
    "Only code that releases the GIL, as torch and numpy do, runs in parallel. Globals and seeds are shared.",
    concurrency.threads_for_processes,
)
FRESH = Remedy(
    "fresh-backend",
    "Run the cell in a fresh interpreter (--backend fresh)",
    "fixes",
    "The variables that the cell uses are copied in.",
    options=("--backend", "fresh"),
    when=lambda facts: facts.report.backend == "fork",
)
FORK = Remedy(
    "fork-backend",
    "Run the cell in a fork of the kernel, where its raw pointers are valid (--backend fork)",
    "avoids",
    "A fork cannot use CUDA once the kernel has.",
    options=("--backend", "fork"),
    when=lambda facts: (
        facts.report.backend == "fresh"
        and facts.has_variable("CDLL")
        and not any(word.startswith(("--env", "--guard")) for word in facts.report.options)
    ),
)
ONE_THREAD = Remedy(
    "one-thread",
    "Use one thread or pool worker",
    "avoids",
    "The work is no longer parallel.",
    concurrency.one_thread,
    "with ThreadPoolExecutor(max_workers=1) as pool:\n    results = list(pool.map(work, items))",
    when=uses_threads,
)
THREADS_IN_TURN = Remedy(
    "threads-in-turn",
    "Run the threads one after another",
    "avoids",
    "The work is no longer parallel.",
    concurrency.threads_in_turn,
)
LOCK_THE_CALL = Remedy(
    "lock-the-call",
    "Put a lock around the call that crashed",
    "fixes",
    "Threads take turns at this line. Other calls that use the same state need the same lock.",
    concurrency.lock_the_call,
)
ONE_TORCH_THREAD = Remedy(
    "one-torch-thread",
    "Use one intra-op thread (torch.set_num_threads(1))",
    "avoids",
    "Each of torch's CPU operations uses one core.",
    concurrency.one_torch_thread,
    "import torch\ntorch.set_num_threads(1)",
    when=lambda facts: not facts.live or uses_torch(facts),
)
ONE_NATIVE_THREAD = Remedy(
    "one-native-thread",
    "Start no OpenMP or BLAS threads (OMP_NUM_THREADS=1)",
    "avoids",
    "Numerical libraries use one core.",
    env={"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
)
NO_OPENCV_THREADS = Remedy(
    "no-opencv-threads",
    "Turn off OpenCV's thread pool (cv2.setNumThreads(0))",
    "fixes",
    "Each OpenCV call uses one core. It must run before OpenCV's first parallel call.",
    run_first("cv2", "cv2.setNumThreads(0)"),
    "import cv2\ncv2.setNumThreads(0)",
)
REENTRANT = Remedy(
    "reentrant-lock",
    "Use a lock that its holder may take again (threading.RLock)",
    "fixes",
    "The inner call sees whatever the outer one has left half done.",
    concurrency.reentrant_locks,
)
BARRIER_TIMEOUT = Remedy(
    "barrier-timeout",
    "Give the barrier a timeout",
    "reveals",
    "The cell ends with BrokenBarrierError instead of hanging.",
    concurrency.barrier_timeouts,
)
JOIN_DAEMONS = Remedy(
    "join-daemon-threads",
    "Let threads end before the interpreter does",
    "fixes",
    "A thread that never returns now keeps the process alive.",
    concurrency.join_daemon_threads,
    "stop.set()  # An Event that the thread's loop checks.\nthread.join()",
)
