"""Workers that die, and the shared memory and descriptors that they run out of."""

from dataclasses import replace

from ...common.units import size_text
from .. import timeline
from ..causes import flaw_sentence
from ..entry import Depth, Entry, Explains, Finding, found, says
from ..facts import Facts
from ..remedies import gpu, native, workers
from ..remedy import on

_DEATHS = (
    r"DataLoader worker \(pid.{0,200}(?:exited unexpectedly|is killed by signal)",
    r"DataLoader worker (?:exited unexpectedly|is killed by signal)",
    r"Unexpected (?:segmentation fault|floating-point exception) encountered in worker",
    r"process in the process pool was terminated abruptly",
    r"child process terminated abruptly",
    r"worker process managed by the executor was unexpectedly terminated",
    r"subprocesses has abruptly died",
    r"workers? (?:is|are) no longer alive",
    r"WorkerLostError",
    r"KilledWorker",
)
# Supervisors print these however a process ended, even if it was by an ordinary exception.
_FROM_SUPERVISOR = (
    r"ChildFailedError",
    r"process (?:with PID )?\d+ terminated with (?:exit code|code|signal)",
    r"Pin memory thread exited unexpectedly",
    r"\b(?:worker|actor|proc|process)\b.{0,60} died unexpectedly(?!, relaunching)",
    r"Engine core initialization failed",
    r"The Raylet died",
    r"Engine process \(pid \d+\) died",
    r"Worker \w+ pid \d+ died, exit code: -(?!15)",
    r"worker died (?:or was killed|\(-?\d)",
    r"node down: Not properly terminated",
    r"worker '\w+' crashed while running",
    r"Python worker exited unexpectedly",
)
_SHM_FULL = (
    r"Unexpected bus error encountered in worker",
    r"DataLoader worker .{0,40}killed by signal: Bus error",
    r"out of shared memory",
    r"insufficient shared memory",
    r"unable to allocate shared memory",
    r"unable to (?:write to|resize) file <[^>]{0,40}torch_",
    r"No space left on device.{0,20}/dev/shm",
    r"unable to open shared memory object .{0,100}No space left",
)


def _shm_use(facts: Facts) -> str | None:
    memory = facts.report.memory
    used = timeline.peak(memory.samples, lambda sample: sample.shm)
    if not (memory.shm_limit and used):
        return None
    return f"/dev/shm held up to {size_text(used)} of its {size_text(memory.shm_limit)}"


def _shm_full(facts: Facts) -> Finding | None:
    memory, fault = facts.report.memory, facts.report.fault
    if fault and fault.mapping and facts.signal == "SIGBUS":
        where = f"The fault is in {fault.mapping}" if fault.mapping.startswith("/dev/shm/") else None
        return found("likely", where, facts.death, _shm_use(facts))
    if message := facts.find(*_SHM_FULL):
        is_bus_error = "bus error" in message.quote.lower()
        return found("likely" if is_bus_error else "certain", message, _shm_use(facts))
    full = memory.shm_limit and timeline.peak(memory.samples, lambda s: s.shm) >= 0.9 * memory.shm_limit
    failed = facts.death if facts.signal == "SIGBUS" else facts.find("No space left on device")
    return found("likely", failed, _shm_use(facts)) if full else None


def _descriptor_use(facts: Facts) -> str | None:
    memory = facts.report.memory
    climb = timeline.growth(memory.samples, lambda sample: sample.descriptors, least=20)
    limit = f"; the limit is {memory.descriptor_limit}" if memory.descriptor_limit else ""
    return climb.describe("Open descriptors", lambda count: f"{count:.0f}") + limit if climb else None


def _batch_descriptors(facts: Facts) -> Finding | None:
    message = facts.find(
        r"received 0 items of ancdata", r"Too many open files\. Communication with the workers"
    )
    shares_tensors = workers.uses_loader(facts) or facts.text.mentions("/torch_", "torch/multiprocessing")
    if not message and shares_tensors:
        message = facts.find("Too many open files")
    return found("certain", message, _descriptor_use(facts))


def _cannot_start(facts: Facts) -> Finding | None:
    """Unpickling a saved model gives the same AttributeError, so the report must also show a worker."""
    worker = facts.text.mentions(*_DEATHS, r"spawn\.py", "PoolWorker") or facts.any_stack(r"/spawn\.py")
    missing = facts.find(r"Can't get attribute .{0,80} on <module '__(?:mp_)?main__'") if worker else None
    return found("certain", missing or facts.find(r"finished its bootstrapping phase"))


def _worker_death(facts: Facts) -> Finding | None:
    death, where = (facts.death, facts.stack.where) if facts.in_worker else (None, None)
    return found("certain", facts.find(*_DEATHS) or death, death, where)


def _death_in_container(facts: Facts) -> Finding | None:
    """Guess only for a paste with no signal or error of its own. A live report has measured the memory."""
    if facts.live or facts.signal or facts.own_exception or not facts.platform.has("docker", "kubernetes"):
        return None
    return found("likely", facts.find(*_DEATHS), "It ran in a container")


def _worker_crash(facts: Facts) -> Finding | None:
    finding = _worker_death(facts) if facts.signal == "SIGSEGV" else None
    lacking = [flaw_sentence(flaw) for flaw in facts.report.flaws if flaw.kind == "not-inherited"]
    return finding and replace(finding, evidence=(*finding.evidence, *lacking[:1]))


ENTRIES = (
    Entry(
        "shm-full",
        "shared-memory",
        Depth.CAUSE,
        "Shared memory is too small for the batches in flight",
        "Workers hand over batches through /dev/shm, two for each worker at a time. Docker gives a "
        "container 64 MB of it unless told otherwise.",
        _shm_full,
        "RuntimeError: unable to write to file </torch_311_2204_0>: No space left on device (28)",
        (
            *workers.WITHOUT_WORKERS,
            workers.SMALLER_BATCH,
            workers.LESS_PREFETCH,
            workers.COPY_BATCHES,
            *workers.LARGER_SHM,
        ),
        "`df -h /dev/shm` shows its size.",
    ),
    Entry(
        "nccl-shm-full",
        "shared-memory",
        Depth.CAUSE,
        "NCCL could not get shared memory",
        "Ranks on one machine talk through /dev/shm, which is small in a container.",
        says(
            r"Error while (?:creating|attaching to) shared memory segment(?!.{0,100}\(size 0\))",
            r"failed to create shared memory file",
            r"failed to extend /dev/shm/nccl",
            r"posix_fallocate failed ?: No space left",
        ),
        "node1:77:91 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-x1Yz to 9637892 bytes",
        (*workers.LARGER_SHM, gpu.NO_NCCL_SHM),
    ),
    Entry(
        "descriptors-held-by-batches",
        "file-descriptors",
        Depth.CAUSE,
        "Tensors from workers have used up the file descriptors",
        "Each tensor that comes from a worker keeps a descriptor open for as long as it lives. A list of "
        "batches, or batches made of many small tensors, reaches the limit.",
        _batch_descriptors,
        "RuntimeError: received 0 items of ancdata",
        (workers.COPY_BATCHES, workers.SHARE_BY_NAME, *workers.WITHOUT_WORKERS, workers.MORE_DESCRIPTORS),
    ),
    Entry(
        "descriptors-used-up",
        "file-descriptors",
        Depth.CAUSE,
        "The process has too many files open",
        "Files, sockets or pools are opened faster than they are closed. The line that failed is only the "
        "first to find no descriptor left.",
        says(
            "Too many open files",
            r"\[Errno 24\]",
            "Error: too many fds",
            r"filedescriptor out of range in select",
            note=_descriptor_use,
        ),
        "OSError: [Errno 24] Too many open files: 'frames/0912.png'",
        (workers.MORE_DESCRIPTORS,),
        "Open files in `with` blocks. `ls -l /proc/PID/fd` shows what is held.",
    ),
    Entry(
        "shared-mappings",
        "shared-memory",
        Depth.CAUSE,
        "A shared tensor could not be mapped",
        "Each tensor shared between processes is a mapping of its own, and the system allows a process only "
        "so many, and only so much memory behind them.",
        says(
            r"unable to mmap \d+ bytes from file <(?:/torch_|filename not specified)",
            r"unable to open shared memory object",
            r"Couldn't open shared (?:file mapping|event)",
            r"torch_shm_manager",
            r"Shared memory manager connection has timed out",
            confidence="likely",
        ),
        "RuntimeError: unable to mmap 128 bytes from file </torch_907_118_65011>: Cannot allocate memory (12)",
        (workers.COPY_BATCHES, *workers.WITHOUT_WORKERS, workers.MORE_DESCRIPTORS, *workers.LARGER_SHM),
    ),
    Entry(
        "worker-cannot-start",
        "worker-died",
        Depth.CAUSE,
        "A spawned worker could not load the code that it was to run",
        "A spawned process imports the main module again. It cannot find what a notebook defines, and it "
        'runs a script from the top unless the script has an `if __name__ == "__main__":` guard.',
        _cannot_start,
        "AttributeError: Can't get attribute 'Clips' on <module '__main__' (built-in)>\n"
        "RuntimeError: DataLoader worker (pid(s) 7120) exited unexpectedly",
        (*workers.WITHOUT_WORKERS, workers.THREAD_POOL),
        "Move the dataset or function to a .py file and import it; in a script, add the guard.",
    ),
    Entry(
        "worker-segfault",
        "worker-died",
        Depth.ERROR,
        "A worker process crashed",
        "The fault is in what the worker runs, such as the dataset's __getitem__. If it works without "
        "workers, it uses a handle or a library that was opened in the parent and does not survive the "
        "fork. If not, one item of the data crashes its decoder.",
        _worker_crash,
        "RuntimeError: DataLoader worker (pid 4188) is killed by signal: Segmentation fault.",
        (
            *workers.WITHOUT_WORKERS,
            workers.OPEN_IN_WORKER,
            workers.SPAWN,
            workers.THREAD_POOL,
            native.OTHER_VERSION,
            native.ISOLATE,
        ),
        explains=Explains.MECHANISM,
    ),
    Entry(
        "worker-at-container-limit",
        "worker-died",
        Depth.CONSEQUENCE,
        "A worker died, probably at one of the container's limits",
        "Workers hand over their batches through shared memory, of which a container has 64 MB unless told "
        "otherwise. They are also the first to be killed when the container's own memory runs out.",
        _death_in_container,
        "In Docker:\nRuntimeError: DataLoader worker (pid(s) 25) exited unexpectedly",
        (*workers.LARGER_SHM, *workers.WITHOUT_WORKERS, workers.LESS_PREFETCH, native.OOM_LOG),
        "Check `df -h /dev/shm` and the container's memory limit, and look above this error for the worker's own.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "worker-died",
        "worker-died",
        Depth.CONSEQUENCE,
        "The cause is unknown: a worker process died",
        "The parent knows only that it is gone. The usual reasons are a kill for lack of memory, too little "
        "shared memory in a container, a native crash, or a failure to start.",
        _worker_death,
        "RuntimeError: DataLoader worker (pid(s) 301, 302) exited unexpectedly",
        (
            *workers.WITHOUT_WORKERS,
            workers.LESS_PREFETCH,
            workers.OPEN_IN_WORKER,
            workers.THREAD_POOL,
            *(remedy.also(on("docker", "kubernetes")) for remedy in workers.LARGER_SHM),
            native.OOM_LOG,
        ),
        "Look above this error for the worker's own output. Without workers, the real error shows directly.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "rank-failed",
        "worker-died",
        Depth.FALLBACK,
        "The cause is unknown: one process of a distributed job or a server failed",
        "The launcher's or the server's notice names the process, not the reason.",
        lambda facts: None if facts.own_exception else found("possible", facts.find(*_FROM_SUPERVISOR)),
        "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with exit code 1",
        next_step="Read that process's own output, further up in the log.",
        explains=Explains.SYMPTOM,
    ),
)
