"""GPUs and ranks that wait for each other."""

import re

from ..entry import Depth, Entry, Explains, Finding, either, found, says
from ..facts import Facts
from ..remedies import gpu, native
from ..stacks import LAUNCHER

_COLLECTIVE = r"c10d::|gloo::|^nccl[A-Z]|/distributed_c10d\.py|/cuda/(?:nccl|comm)\.py"
_CALL = r"all_(?:reduce|gather|to_all)\w*|barrier|broadcast\w*|reduce_scatter\w*|gather|scatter|reduce"
_SEVERAL_RANKS = (
    r"\b(?:DDP|FSDP|DistributedDataParallel|torchrun|deepspeed|NCCL INFO|init_process_group|all_reduce)\b",
    r"\b(?:multi(?:ple)?|two|several|[2-8])[-\s]?(?:GPU|node)s?\b",
)
_REMEDIES = (gpu.CHECK_COLLECTIVES, gpu.DDP_JOIN)
_NO_P2P, _NCCL_LOG = (
    remedy.only(lambda facts: facts.surroundings.mentions("nccl")) for remedy in (gpu.NO_P2P, gpu.NCCL_LOG)
)
_SAME_CALLS = (
    "Make every rank call the same collectives in the same order: look for one under `if rank == 0`, "
    "and for ranks with different numbers of batches."
)


def _data_parallel(facts: Facts) -> Finding | None:
    if not facts.hung or not gpu.uses_data_parallel(facts) or facts.interrupted:
        return None
    frames = (stack.quote(r"nn/parallel/(?!distributed)|/cuda/(?:nccl|comm)\.py") for stack in facts.stuck)
    frame = next(filter(None, frames), None)
    if facts.live and (not frame or len(facts.report.memory.devices) < 2):
        return None
    return found("likely", frame or facts.mentions(r"\bDataParallel\b"), facts.hang_words, facts.stack.where)


def _peer_to_peer(facts: Facts) -> Finding | None:
    fault = facts.find(r"AMD-Vi: .{0,30}IO_PAGE_FAULT", r"DMAR: .{0,30}DMA (?:Read|Write)")
    if fault and facts.text.mentions("nvidia", "gpu", "nccl"):
        return found("likely", fault)
    transport = facts.text.mentions(r"via P2P/") if facts.hung else None
    return _data_parallel(facts) or found("possible", transport, facts.hang_words)


def _waiting(facts: Facts) -> Finding | None:
    inside = [s for s in facts.stuck if s.wait == "collective" or (s.python and s.has(_COLLECTIVE, 12))]
    inside = [stack for stack in inside if stack.python] or inside
    if not inside:
        return None
    ranks = {(stack.thread.pid, stack.thread.rank) for stack in inside}
    outside = [s for s in facts.stuck if s.user and (s.thread.pid, s.thread.rank) not in ranks]
    return found(
        "possible" if facts.interrupted else "likely",
        *(f"{stack.where or stack.title}, waiting in a collective" for stack in inside[:3]),
        *(f"{stack.where}, and in no collective" for stack in outside[:3]),
    )


def _in_different_collectives(facts: Facts) -> Finding | None:
    places = {}
    for stack in facts.stuck:
        calls = [frame for frame in stack.python[:6] if re.fullmatch(_CALL, frame.function or "")]
        if calls and (stack.thread.rank is not None or stack.thread.pid):
            places[stack.thread.pid, stack.thread.rank] = (calls[-1].function, stack)
    by_call = dict(reversed(places.values()))
    if len(by_call) < 2:
        return None
    return found(
        "likely", *(f"{stack.where}, waiting in {call}()" for call, stack in reversed(by_call.items()))
    )


def _job_hangs(facts: Facts) -> Finding | None:
    """Match a pasted hang whose stacks, if it has any, show only a launcher or a wait for the GPU."""
    if facts.live or not facts.hung or not (facts.report.outcome == "hung" or facts.stack.wait):
        return None
    if any(stack.wait == "collective" or stack.has(_COLLECTIVE, 12) for stack in facts.stuck):
        return None
    if facts.stack.wait not in (None, "gpu") and not facts.stack.has(LAUNCHER):
        return None
    return found("possible", facts.stack.quote(LAUNCHER) or facts.mentions(*_SEVERAL_RANKS), facts.hang_words)


ENTRIES = (
    Entry(
        "peer-to-peer-hang",
        "collective-hang",
        Depth.ERROR,
        "A multi-GPU run hangs, probably in the transfers between the GPUs",
        "With PCI access control (ACS) or the IOMMU switched on, direct copies from one GPU to another can "
        "be lost, and the threads wait for them for ever. The sign is code that runs on one GPU, or on "
        "another machine, and hangs at its first step here.",
        _peer_to_peer,
        'The first step hangs with two GPUs.\nThread 71 (idle): "MainThread"\n'
        "    _wait_for_tstate_lock (threading.py:1116)\n    join (threading.py:1096)\n"
        "    parallel_apply (torch/nn/parallel/parallel_apply.py:100)",
        (gpu.ONE_GPU, gpu.NO_P2P, gpu.CHECK_ACS),
        "p2pBandwidthLatencyTest, from NVIDIA's CUDA samples, tests the link without torch.",
    ),
    Entry(
        "collectives-differ",
        "collective-hang",
        Depth.ERROR,
        "The ranks disagree on a collective",
        "They called different collectives, or the same one with tensors of different sizes.",
        either(
            _in_different_collectives,
            says(
                r"Detected mismatch between collectives",
                r"op\.preamble\.length <= op\.nbytes",
                r"DDP expects same model across all ranks",
                r"failed to pass monitoredBarrier",
                r"Detected a disagreement on list length between rank",
                r"by subset of ranks and are waiting for remainder",
            ),
        ),
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: "
        "CollectiveFingerPrint(OpType=BARRIER)",
        _REMEDIES,
        _SAME_CALLS,
    ),
    Entry(
        "unused-parameters",
        "collective-hang",
        Depth.ERROR,
        "DDP still waits for gradients from the step before",
        "Some parameters took no part in the loss, so their share of the all-reduce never started.",
        says(
            r"Expected to have finished reduction in the prior iteration",
            r"LightningModule has parameters that were not used",
        ),
        "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.",
        (gpu.FIND_UNUSED, gpu.CHECK_COLLECTIVES),
    ),
    Entry(
        "collective-timeout",
        "collective-hang",
        Depth.ERROR,
        "A collective timed out because a rank never joined it",
        "The rank that reports the timeout is the one that waited. Another had died, had run out of "
        "batches, was busy alone, or skipped the call. If it is the very first collective, suspect the "
        "transport between the GPUs.",
        says(
            r"Watchdog caught collective operation timeout",
            r"ran for \d+ milliseconds before timing out",
            r"Timed out waiting \d+ ?ms for (?:send|recv)",
            r"Some NCCL operations have failed or timed out",
            r"gloo/.{0,80}Read timeout",
            r"but not all of them arrived on time",
            r"watchdog got stuck for",
            r"Heartbeat monitor timed out",
            r"NCCL (?:operation timed out|timeout)",
            r"Timeout at NCCL work",
            r"Received a dump signal due to a collective timeout",
            r"Observed flight recorder dump signal from another rank",
        ),
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5120, OpType=ALLREDUCE, "
        "Timeout(ms)=600000) ran for 600041 milliseconds before timing out.",
        (*_REMEDIES, _NO_P2P, _NCCL_LOG),
        f"{_SAME_CALLS} If one rank was only slow, as in preparing data or saving, do that work beforehand, or give "
        "init_process_group() a longer timeout.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "rendezvous-timeout",
        "collective-hang",
        Depth.CONSEQUENCE,
        "The ranks never all met",
        "Fewer processes arrived than world_size says, or they cannot reach the master's address and port.",
        says(
            r"Timed out initializing process group",
            r"Timed out after \d+ seconds waiting for clients",
            r"client socket has timed out after",
            r"RendezvousTimeoutError",
            r"connection to the C10d store has failed",
            r"Gloo connectFullMesh failed",
            r"Error: connect\(\) timed out",
            r"(?:RuntimeError|DistStoreError|DistNetworkError|got error): (?:Socket Timeout|wait timeout after)",
        ),
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined.",
        (_NCCL_LOG,),
        "Check WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every node, and that every rank started.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "waiting-in-collective",
        "collective-hang",
        Depth.ERROR,
        "A rank waits in a collective that the others have not entered",
        "A collective returns only when every rank of the group has called it.",
        _waiting,
        'Thread 512 (idle): "MainThread"\n    barrier (torch/distributed/distributed_c10d.py:4164)\n'
        "    save (train.py:88)",
        (*_REMEDIES, _NO_P2P),
        _SAME_CALLS,
    ),
    Entry(
        "distributed-hang",
        "collective-hang",
        Depth.GENERAL,
        "A job with several ranks stands still",
        "Most often the ranks wait for each other in different collectives, or the transport between the "
        "GPUs does not work. Nothing here shows where they wait.",
        _job_hangs,
        "With DDP, training hangs at the end of the first epoch.",
        (native.DUMP_STACKS, gpu.CHECK_COLLECTIVES, gpu.NO_P2P, gpu.NCCL_LOG),
        "Take every rank's stack, and look for the one that differs.",
    ),
    Entry(
        "peer-gone",
        "collective-hang",
        Depth.GENERAL,
        "Another rank went away in the middle of a collective",
        "This rank is a bystander: its connection closed because a peer had ended or could not be reached.",
        says(
            r"gloo/.{0,80}Connection (?:closed|reset) by peer",
            r"Connection closed by (?:remote peer|peer \[)",
            r"is setting up NCCL communicators? and retrieving",
            r"DeadLock detected from rank",
            r"Did the remote server shutdown or crash",
            r"ncclRemoteError",
            r"NCCL communicator was aborted",
            confidence="likely",
        ),
        "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.7]:4411",
        (gpu.DDP_JOIN, _NCCL_LOG),
        "Find the rank whose log ends first, and read its last lines.",
        explains=Explains.MECHANISM,
    ),
)
