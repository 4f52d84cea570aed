"""Errors inside GPU kernels, after which the CUDA context is dead."""

from ..entry import Depth, Entry, Explains, Rule, either, says
from ..facts import Facts
from ..remedies import gpu, workers

_FIND_IT = (gpu.ON_CPU, *gpu.BLOCKING)


def _late_error_note(facts: Facts) -> str | None:
    if facts.variable("CUDA_LAUNCH_BLOCKING") == "1" or not facts.stack.frames:
        return None
    return "GPU errors come late: without CUDA_LAUNCH_BLOCKING=1 the line shown may not be the faulty one"


def gpu_says(*patterns: str) -> Rule:
    return says(*patterns, note=_late_error_note)


ENTRIES = (
    Entry(
        "label-out-of-range",
        "cuda-assert",
        Depth.CAUSE,
        "A class label is outside the range of the model's outputs",
        "Every target must be at least 0 and below the number of classes, or equal to ignore_index. Labels "
        "that count from 1, a mask value of 255 and a last layer that is too narrow all break this.",
        gpu_says(
            r"\b(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes",
            r"Assertion.{0,60}target.{0,40}(?:n_classes|out of bounds)",
        ),
        "Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], thread: [3,0,0] "
        "Assertion `t >= 0 && t < n_classes` failed.",
        _FIND_IT,
        "Compare targets.min() and targets.max() with outputs.shape[1].",
    ),
    Entry(
        "embedding-index",
        "cuda-assert",
        Depth.CAUSE,
        "An index is outside an embedding or a selected dimension",
        "A token id is not below the embedding's size, as after adding tokens without resizing it, or it is "
        "negative, as a padding label is, or a sequence is longer than the position embedding.",
        gpu_says(r"srcIndex < srcSelectDimSize", r"vectorized gather kernel index out of bounds"),
        "Indexing.cu:1308: indexSelectLargeIndex: block: [41,0,0], thread: [96,0,0] "
        "Assertion `srcIndex < srcSelectDimSize` failed.",
        _FIND_IT,
        "Compare ids.min() with 0, ids.max() with num_embeddings, and the sequence's length with the "
        "model's maximum.",
    ),
    Entry(
        "index-out-of-bounds",
        "cuda-assert",
        Depth.CAUSE,
        "A tensor was indexed out of bounds on the GPU",
        "An index given to [], gather, scatter or one_hot does not fit the dimension that it selects from.",
        gpu_says(
            r"Assertion.{0,160}index out of bounds.{0,250}failed",
            r"Assertion.{0,5}(?:indexValue|idx_dim|dstIndex) (?:>=|<)",
            # The bracket ends a GPU thread's number, which Eigen's assertion on the host does not have.
            r"\] Assertion.{0,5}(?:index|idx) (?:>=|<)",
        ),
        "IndexKernel.cu:92: operator(): block: [0,0,0], thread: [1,0,0] Assertion `-sizes[i] <= index && "
        'index < sizes[i] && "index out of bounds"` failed.',
        _FIND_IT,
    ),
    Entry(
        "probability-out-of-range",
        "cuda-assert",
        Depth.CAUSE,
        "A probability is NaN or outside 0 to 1",
        "Binary cross-entropy and sampling check their inputs. A missing sigmoid breaks the check, and so "
        "does a NaN from a diverged model or an overflow in float16.",
        gpu_says(
            r"Assertion.{0,5}(?:input >= 0\.|(?:input|target)_val >= zero) &&",
            r"Assertion.{0,5}probability tensor contains",
            r"Assertion.{0,80}(?:cumdist\[size - 1\] > |>= zero|0 <= p[1-4] )",
        ),
        "Loss.cu:94: operator(): block: [0,0,0], thread: [7,0,0] Assertion `input_val >= zero && "
        "input_val <= one` failed.",
        _FIND_IT,
        "Check torch.isfinite() on the model's output. For a loss, use BCEWithLogitsLoss on the raw scores.",
    ),
    Entry(
        "device-side-assert",
        "cuda-assert",
        Depth.CAUSE,
        "A check failed inside a GPU kernel",
        "Nearly always a label or an index is out of range. Every later CUDA call in the process fails "
        "too, whatever it is, so only the first error counts.",
        either(
            gpu_says(r"thread: ?\[\d+, ?\d+, ?\d+\] Assertion"),
            gpu_says(
                r"device-side assert triggered",
                r"CUDA_ERROR_ASSERT",
                r"Device-side assertion [`']",
                r"HSA_STATUS_ERROR_EXCEPTION",
            ),
        ),
        "RuntimeError: CUDA error: device-side assert triggered",
        _FIND_IT,
        "The kernel prints the condition that failed on stderr. In a plain notebook that is the server's log.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "gpu-hardware",
        "gpu-hardware",
        Depth.CAUSE,
        "The GPU reported a hardware fault",
        "Its memory, its link or its power has failed. The program is not to blame.",
        says(
            r"uncorrectable (?:ECC|NVLink) error",
            r"GPU has fallen off the bus",
            r"GPU is lost",
            r"Xid \(.{0,30}\): (?:48|63|64|74|79|94|95)\b",
        ),
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        gpu.GPU_HEALTH,
        "Use another GPU, and tell whoever runs the machine.",
    ),
    Entry(
        "illegal-access",
        "cuda-illegal-access",
        Depth.CAUSE,
        "A GPU kernel touched memory that is not its own",
        "An index was not checked, a tensor is on another device than the kernel, a tensor of more than "
        "2^31 elements overflowed an index, or a custom kernel has a bug. Every later CUDA call fails too.",
        gpu_says(
            r"illegal memory access",
            r"CUDA_ERROR_ILLEGAL_ADDRESS",
            r"HSA_STATUS_ERROR_MEMORY_(?:APERTURE_VIOLATION|FAULT)",
            r"Invalid access of peer GPU memory",
            r"Memory access fault by GPU",
            r"Invalid __(?:global|shared)__ (?:read|write)",
            r"Warp (?:Illegal|Out of range) Address",
            r"Xid \(.{0,30}\): 31\b",
        ),
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        (*gpu.BLOCKING, gpu.ON_CPU, workers.SMALLER_BATCH, gpu.NO_CUDNN, gpu.ONE_GPU, *gpu.SANITIZERS),
        explains=Explains.MECHANISM,
    ),
    Entry(
        "kernel-fault",
        "cuda-illegal-access",
        Depth.CAUSE,
        "A GPU kernel faulted",
        "It used a misaligned or wild address, or ran into a bad instruction. If that happens at random "
        "places in code that works elsewhere, suspect the card, its power or its cooling.",
        gpu_says(
            r"\b(?:cuda|hip)\b.{0,60}(?:misaligned address|hardware stack error|invalid program counter)",
            r"an illegal instruction was encountered",
            r"unspecified launch failure",
            r"Warp (?:Misaligned Address|Illegal Instruction)",
            r"Xid \(.{0,30}\): 13\b",
            r"operation not supported on global/shared address space",
            r"CUDA_ERROR_(?:LAUNCH_FAILED|MISALIGNED_ADDRESS|ILLEGAL_INSTRUCTION)",
        ),
        "RuntimeError: CUDA error: misaligned address",
        (*gpu.BLOCKING, gpu.ON_CPU, gpu.NO_CUDNN, *gpu.SANITIZERS, *gpu.GPU_HEALTH),
        explains=Explains.MECHANISM,
    ),
    Entry(
        "kernel-timeout",
        "cuda-library-error",
        Depth.ERROR,
        "The display's watchdog ended a GPU kernel",
        "A GPU that also drives a screen allows each kernel only a few seconds.",
        says(r"launch timed out and was terminated", r"CUDA_ERROR_LAUNCH_TIMEOUT"),
        "RuntimeError: CUDA error: the launch timed out and was terminated",
        (workers.SMALLER_BATCH, *gpu.GPU_HEALTH),
        "Compute on a GPU that has no display attached.",
    ),
)
