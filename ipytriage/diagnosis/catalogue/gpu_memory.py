"""A GPU's memory running out."""

import re
from dataclasses import dataclass

from ...common.units import size_text
from ...report import Confidence, Device, ExceptionInfo, GpuUse, Memory, Report, Sample
from .. import timeline
from ..causes import exhaustion, holder_sentence
from ..entry import Depth, Entry, Finding, found, says
from ..facts import Facts
from ..remedies import gpu, workers
from ..rewrites.gradients import kept_with_graph
from ..timeline import MIB, SIZE, size_in

_LARGE_GPU = 96 * 2**30  # This capacity is assumed when the message gives none.
_FROM_TORCH = (
    r"\b(?:CUDA|HIP|XPU) out of memory",
    r"torch\.(?:cuda\.)?OutOfMemoryError",
    r"Allocation on device",
)
_FROM_OTHERS = (
    r"\b(?:CUDA|HIP) (?:runtime |driver )?(?:error|failure)(?: \(?2\)?)? ?:? '?out of memory",
    r"CUDA_ERROR_OUT_OF_MEMORY",
    r"cudaMalloc failed: out of memory",
    r"OOM when allocating tensor",
    r"RESOURCE_EXHAUSTED: Out of memory",
    r"Out of memory allocating [\d,]+ bytes",
    r"\[CUDA\]: out of memory",
    r"\bCUDA(?::| failed with error) out of memory",
    r"out of memory to allocate \d+ bytes",
    r"cudaSuccess \(2 vs\. 0\)",
    r"Failed to CUDA (?:c|m)alloc (?:async )?\d+ bytes",
    r"Failed to allocate memory for requested buffer of size",
    r"Dst tensor is not initialized",
)
_REMEDIES = (workers.SMALLER_BATCH, gpu.DETACH.if_in_cell, gpu.NO_GRAD, gpu.AUTOCAST)


@dataclass(frozen=True)
class _Figures:
    """The sizes in torch's message, in bytes. 0 stands for one that it does not give."""

    asked: int
    total: int
    free: int
    allocated: int
    unused: int  # torch has reserved this much without allocating it.
    process: int


def _figures(facts: Facts) -> _Figures:
    def size(*patterns: str) -> int:
        hit = facts.find(*patterns)
        return size_in(hit.groups[0]) if hit else 0

    allocated = size(
        rf"{SIZE} already allocated", rf"{SIZE} is allocated by PyTorch", rf"Currently allocated : {SIZE}"
    )
    reserved = size(rf"{SIZE} reserved in total")
    return _Figures(
        asked=size(rf"Tried to allocate (?:more than )?{SIZE}", rf"Requested : {SIZE}"),
        total=size(rf"{SIZE} total capacity", rf"total capaci?ty of {SIZE}", rf"Device limit : {SIZE}"),
        free=size(rf"{SIZE} (?:is )?free\b"),
        allocated=allocated,
        unused=max(reserved - allocated, 0)
        or size(rf"{SIZE} is reserved by PyTorch but", rf"{SIZE} cached\)"),
        process=size(rf"this process has {SIZE} memory in use"),
    )


def _peak_use(facts: Facts) -> GpuUse:
    fullest = timeline.fullest_gpu(facts.report.memory)
    return fullest[1] if fullest else GpuUse()


def _out_of_memory(facts: Facts, confidence: Confidence, *evidence: str | None) -> Finding | None:
    tensors = facts.report.memory.tensors[:5]
    largest = ", ".join(f"{tensor.name} ({size_text(tensor.size)})" for tensor in tensors)
    message = facts.find(*_FROM_TORCH, *_FROM_OTHERS)
    return found(confidence, message, *evidence, largest and f"The largest live tensors: {largest}")


def _huge_request(facts: Facts) -> Finding | None:
    figures = _figures(facts)
    if figures.asked <= (figures.total or _LARGE_GPU):
        return None
    whole = f"; the whole GPU has {size_text(figures.total)}" if figures.total else ""
    confidence: Confidence = "certain" if figures.total or figures.asked >= 2**40 else "likely"
    return _out_of_memory(facts, confidence, f"One request asked for {size_text(figures.asked)}{whole}")


def _kernel_holds(facts: Facts) -> Finding | None:
    use = _peak_use(facts)
    if not (use.kernel and use.used and use.kernel >= use.used / 4):
        return None
    share = f"The kernel itself holds {size_text(use.kernel)} of the {size_text(use.used)} in use"
    return _out_of_memory(facts, "likely", share)


def _others_hold(facts: Facts) -> Finding | None:
    figures = _figures(facts)
    use = _peak_use(facts)
    # torch does not count the CUDA context, which can take a gigabyte.
    own = figures.process or figures.allocated + figures.unused + 1024 * MIB
    total, others = figures.total, figures.total - figures.free - own
    if use.used and use.process:
        total, others = use.used, use.used - use.process - (use.kernel or 0)
    elif not facts.find(rf"{SIZE} (?:is )?free\b") or figures.free > figures.asked:
        return None
    if not total or others < total / 4:
        return None
    share = f"About {size_text(others)} of {size_text(total)} is held outside this process"
    return _out_of_memory(facts, "likely", share)


def _graph_kept(facts: Facts) -> Finding | None:
    holder = exhaustion(facts).holder
    if holder and holder.is_mostly_graph and holder.graph > 4 * holder.largest and _adds_up(facts):
        return _out_of_memory(facts, "certain", holder_sentence(holder))
    if not _out_of_memory(facts, "likely") or not (statement := kept_with_graph(facts.cell)):
        return None
    climb = timeline.gpu_growth(facts.report.memory)
    kept = f"`{statement}` keeps each step's graph"
    return _out_of_memory(facts, "likely", climb.describe("GPU memory"), kept) if climb else None


def _adds_up(facts: Facts) -> bool:
    """Whether the holder's line accumulates. One step's own graph is large too, but nothing is added to it."""
    holder = exhaustion(facts).holder
    source = holder.filled_by.source if holder and holder.filled_by else None
    return bool(source and re.search(r"\+=|\.(?:append|extend)\(|\] *=", source))


def _steady(facts: Facts) -> Finding | None:
    if (holder := exhaustion(facts).holder) and holder.largest < holder.size / 2 and _adds_up(facts):
        return _out_of_memory(facts, "likely", holder_sentence(holder))
    climb = timeline.gpu_growth(facts.report.memory)
    return _out_of_memory(facts, "likely", climb.describe("GPU memory")) if climb and climb.steady else None


def _fragmented(facts: Facts) -> Finding | None:
    figures = _figures(facts)
    use = _peak_use(facts)
    allocated, unused = figures.allocated, figures.unused
    if not allocated and use.allocated and use.reserved:
        allocated, unused = use.allocated, use.reserved - use.allocated
    if unused < max(figures.asked, allocated / 6, 256 * MIB):
        return None
    evidence = f"torch has {size_text(unused)} reserved but unused, beside {size_text(allocated)} allocated"
    return _out_of_memory(facts, "likely", evidence)


def _example(cell: str, uses: list[GpuUse]) -> Report:
    samples = tuple(Sample(float(second), 900 * MIB, {"0": use}) for second, use in enumerate(uses))
    error = ExceptionInfo("torch.OutOfMemoryError", "CUDA out of memory. Tried to allocate 512.00 MiB.")
    memory = Memory(samples, devices=(Device("0", total=8192 * MIB),))
    return Report("raised", cell=cell, exception=error, memory=memory)


_CLIMB = [GpuUse(allocated=step * 1000 * MIB) for step in range(1, 9)]

ENTRIES = (
    Entry(
        "gpu-huge-request",
        "cuda-oom",
        Depth.CAUSE,
        "One tensor is larger than the whole GPU",
        "No freeing would make room for it. Usually two shapes broadcast into their product, attention runs "
        "over a very long sequence, or the whole dataset goes in as one batch.",
        _huge_request,
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 149.01 GiB. GPU 0 has a total "
        "capacity of 23.64 GiB of which 22.90 GiB is free.",
        (workers.SMALLER_BATCH,),
        "Print the operands' shapes at that line. If they are right, work through one of them in chunks.",
    ),
    Entry(
        "gpu-graph-kept",
        "cuda-oom",
        Depth.CAUSE,
        "The loop keeps every step's autograd graph on the GPU",
        "A tensor that requires gradients holds all the activations that led to it. Summing or collecting "
        "such tensors keeps them for every step.",
        _graph_kept,
        _example("for x, y in batches:\n    total += criterion(model(x), y)", _CLIMB),
        (gpu.DETACH, gpu.NO_GRAD, workers.SMALLER_BATCH),
    ),
    Entry(
        "gpu-held-by-kernel",
        "cuda-oom",
        Depth.CAUSE,
        "The kernel's own tensors take much of the GPU",
        "An isolated cell is a second process on the GPU, beside the kernel. It may fit without %%isolate.",
        _kernel_holds,
        _example("model(x)", [GpuUse(used=8000 * MIB, process=4000 * MIB, kernel=4000 * MIB)]),
        _REMEDIES,
        "In a plain cell, delete the GPU variables that you no longer need and call torch.cuda.empty_cache().",
    ),
    Entry(
        "gpu-held-by-others",
        "cuda-oom",
        Depth.CAUSE,
        "Another process holds much of the GPU",
        "Another notebook's kernel, an earlier run that never ended or another user has the memory. So does "
        "every rank that loads a checkpoint onto GPU 0.",
        _others_hold,
        "RuntimeError: CUDA out of memory. Tried to allocate 64.00 MiB (GPU 0; 15.78 GiB total capacity; "
        "1.20 GiB already allocated; 21.75 MiB free; 1.25 GiB reserved in total by PyTorch)",
        (*gpu.WHO_HOLDS_GPU, workers.SMALLER_BATCH),
    ),
    Entry(
        "gpu-steady-growth",
        "cuda-oom",
        Depth.CAUSE,
        "GPU memory grew steadily until there was none left",
        "Something on the GPU is kept from every step: outputs in a list, a hidden state that is never "
        "detached, or a cache.",
        _steady,
        _example("for x in batches:\n    kept.append(x.cuda())", _CLIMB),
        (gpu.DETACH, gpu.NO_GRAD, workers.SMALLER_BATCH),
        "Move what you keep to the CPU, with .detach().cpu().",
    ),
    Entry(
        "gpu-fragmented",
        "cuda-oom",
        Depth.CAUSE,
        "The GPU's free memory is in pieces too small to use",
        "torch has reserved enough, but no single gap fits the request. Batches whose sizes vary cause this.",
        _fragmented,
        "RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (GPU 0; 23.70 GiB total capacity; "
        "14.10 GiB already allocated; 612.00 MiB free; 21.90 GiB reserved in total by PyTorch)",
        (gpu.EXPANDABLE, *_REMEDIES),
    ),
    Entry(
        "gpu-full",
        "cuda-oom",
        Depth.CAUSE,
        "The work does not fit in the GPU's memory",
        "Weights, gradients, the optimiser's state and one batch's activations must all fit at once. If it "
        "fails only after many steps, something is being kept from each.",
        lambda facts: _out_of_memory(facts, "likely") if facts.find(*_FROM_TORCH) else None,
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB.",
        (*_REMEDIES, gpu.EXPANDABLE.also(lambda facts: facts.live)),
        "Use a smaller input or model. In training, activation checkpointing (torch.utils.checkpoint) trades time "
        "for memory.",
    ),
    Entry(
        "gpu-full-unreported",
        "cuda-oom",
        Depth.CAUSE,
        "The GPU ran out of memory, and torch failed while reporting it",
        "For its out-of-memory message, torch asks the driver which processes are on the GPU. On a MIG slice "
        "and in some containers the driver refuses, and this assertion takes the message's place.",
        says(r"NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,200}CUDACachingAllocator", confidence="likely"),
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":995',
        _REMEDIES,
    ),
    Entry(
        "no-room-for-cache",
        "cuda-oom",
        Depth.CAUSE,
        "The model's weights leave no room for the inference server's cache",
        "The server takes a fixed share of the GPU, and what the weights leave of it must hold the keys and "
        "values of at least one sequence of the full length.",
        says(
            r"No available memory for the cache blocks",
            r"larger than the maximum number of tokens that can be stored in KV cache",
            r"KV cache is needed, which is larger than the available",
            r"Not enough memory\. Please try to increase --mem-fraction-static",
        ),
        "ValueError: No available memory for the cache blocks.",
        gpu.WHO_HOLDS_GPU,
        "In vLLM, lower max_model_len or raise gpu_memory_utilization. In SGLang, raise --mem-fraction-static.",
    ),
    Entry(
        "gpu-driver-out-of-memory",
        "cuda-oom",
        Depth.CAUSE,
        "The GPU had no memory left to give",
        "At the program's first use of the GPU, this means that other processes have filled it. Later it means that "
        "the model or the batch does not fit, or that pinned host memory has run out.",
        lambda facts: None if facts.find(*_FROM_TORCH) else _out_of_memory(facts, "likely"),
        "RuntimeError: CUDA error: out of memory",
        (*gpu.WHO_HOLDS_GPU, workers.SMALLER_BATCH, workers.NO_PINNING),
        "If nothing else is on the GPU, use a smaller batch, input or model.",
    ),
)
