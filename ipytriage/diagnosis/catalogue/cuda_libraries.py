"""Errors from cuBLAS, cuDNN, NCCL and the CUDA runtime, which are often consequences of an earlier one."""

from ..entry import Depth, Entry, Explains, Finding, either, found, says
from ..facts import Facts
from ..remedies import gpu, native, workers
from .cuda_errors import gpu_says


def _not_compiled(facts: Facts) -> Finding | None:
    message = facts.find(
        r"ptxas fatal",
        r"Internal Triton PTX codegen error",
        r"PassManager::run failed",
        r"Autotuning failed for HLO",
        r"Unsupported CUDA architecture: sm",
    )
    stage = facts.stack.quote(r"^make_\w+ @ .*triton/backends/", 1) if facts.own_exception else None
    return found("certain", message or stage)


ENTRIES = (
    Entry(
        "library-handle",
        "cuda-library-error",
        Depth.CONSEQUENCE,
        "cuBLAS or cuDNN could not start",
        "The library sets itself up at its first use. It fails if the GPU is nearly full, if an earlier kernel has "
        "already failed on a bad index, or if its version does not fit the driver or the other CUDA libraries.",
        says(
            r"\bCU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_(?:ALLOC_FAILED|NOT_INITIALIZED)",
            r"Could not create cudnn handle",
            r"DNN library (?:initialization failed|is not found)",
            r"Fail to find the dnn implementation",
        ),
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        (gpu.ON_CPU, *gpu.BLOCKING, workers.SMALLER_BATCH, *gpu.WHO_HOLDS_GPU, native.NO_LIBRARY_PATH_IF_SET),
        explains=Explains.MECHANISM,
    ),
    Entry(
        "cudnn-no-algorithm",
        "cuda-library-error",
        Depth.CONSEQUENCE,
        "cuDNN found no way to run the operation",
        "Most often too little memory is left for its workspace. Otherwise the input is too large, not "
        "contiguous or of a type that it lacks, or the wrong cuDNN is loaded.",
        says(
            r"Unable to find a valid cuDNN algorithm",
            r"unable to find an engine to execute this computation",
            r"Failed to get convolution algorithm",
            r"CUDNN_STATUS_NOT_SUPPORTED",
        ),
        "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution",
        (workers.SMALLER_BATCH, gpu.NO_CUDNN.only(workers.trains), native.NO_LIBRARY_PATH_IF_SET),
        explains=Explains.MECHANISM,
    ),
    Entry(
        "cudnn-error",
        "cuda-library-error",
        Depth.CONSEQUENCE,
        "The cause is unknown: a call to cuDNN or MIOpen failed",
        "The status rarely names the cause. It can echo an earlier kernel's failure, a full GPU, or a "
        "build that does not fit this GPU.",
        gpu_says(
            r"CUDNN_STATUS_(?!SUCCESS)\w+",
            r"cuDNN (?:Frontend )?error:",
            r"miopenStatus(?!Success)",
            r"MIOpen Error: ",
        ),
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        (gpu.NO_CUDNN, *gpu.BLOCKING, gpu.ON_CPU, workers.SMALLER_BATCH, native.NO_LIBRARY_PATH_IF_SET),
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "cublas-error",
        "cuda-library-error",
        Depth.CONSEQUENCE,
        "The cause is unknown: a call to one of the GPU's maths libraries failed",
        "A matrix product is often just the first call after a kernel that failed on a bad index. Other "
        "causes are shapes that do not match, NaN in a solver's input, and a second copy of the library.",
        gpu_says(
            r"\b(?:CU|HIP|ROC)(?:BLAS|SOLVER|SPARSE|RAND)_STATUS_(?!SUCCESS)\w+",
            r"cublas runtime error",
            r"cuFFT error",
            r"CUFFT_(?:INTERNAL_ERROR|EXEC_FAILED|INVALID_SIZE|ALLOC_FAILED)",
            r"Blas \w+ launch failed",
            r"cublasLt ran into an error",
        ),
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle, ...)`",
        (gpu.ON_CPU, *gpu.BLOCKING, native.NO_LIBRARY_PATH_IF_SET, workers.SMALLER_BATCH),
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "nccl-duplicate-gpu",
        "cuda-library-error",
        Depth.ERROR,
        "Two ranks use the same GPU",
        "NCCL needs a GPU of its own for each rank, and every process starts on GPU 0.",
        says(r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        "ncclInvalidUsage: Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3000",
        next_step="Call torch.cuda.set_device(local_rank) first, and start no more ranks than there are GPUs.",
    ),
    Entry(
        "nccl-error",
        "cuda-library-error",
        Depth.CONSEQUENCE,
        "The cause is unknown: an NCCL call failed",
        "The status is only a category. Behind it is an earlier GPU error, too little shared memory, the wrong "
        "network interface, or peer-to-peer transport that does not work.",
        says(
            r"NCCL error(?: in)?\b",
            r"nccl(?:System|Internal|UnhandledCuda)Error",
            r"ncclInvalid(?:Usage|Argument)",
            r"NCCL WARN Cuda failure",
        ),
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error",
        (gpu.NCCL_LOG, gpu.NO_P2P, *workers.if_shm_is_used(workers.LARGER_SHM), gpu.ONE_GPU),
        "The first `NCCL WARN` line in NCCL's own log names the cause. For ranks in separate containers, use "
        "`docker run --network=host`.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "gpu-unavailable",
        "cuda-library-error",
        Depth.ERROR,
        "The GPU cannot be opened",
        "There is none with that number, it is hidden by CUDA_VISIBLE_DEVICES or from the container, another process "
        "has it in exclusive mode, or its driver is missing or needs reloading, as after a suspend.",
        says(
            r"CUDA-capable (?:devices are|device\(s\) is/are) busy or unavailable",
            r"invalid device ordinal",
            r"device < num_gpus INTERNAL ASSERT FAILED",
            r"no CUDA-capable device is detected",
            r"No CUDA GPUs are available",
            r"CUDA unknown error",
            r"CUDA driver initialization failed",
            r"system not yet initialized",
            r"Found no NVIDIA driver on your system",
            r"Error: Unexpected error from cudaGetDeviceCount",
            r"CUDA driver is a stub library",
        ),
        "RuntimeError: CUDA error: invalid device ordinal",
        (*gpu.WHO_HOLDS_GPU, *gpu.GPU_HEALTH),
        "Compare the device's number with `nvidia-smi -L` and CUDA_VISIBLE_DEVICES, which renumbers from 0.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "launch-configuration",
        "cuda-library-error",
        Depth.ERROR,
        "A GPU kernel was launched with a size that the GPU does not allow",
        "A dimension of the input is zero, or too large for the kernel's grid.",
        says(r"invalid configuration argument", r"too many resources requested for launch"),
        "RuntimeError: CUDA error: invalid configuration argument",
        (workers.SMALLER_BATCH, *gpu.BLOCKING),
        "Print the shapes at that line.",
        explains=Explains.MECHANISM,
    ),
    Entry(
        "kernel-too-large",
        "cuda-library-error",
        Depth.ERROR,
        "A Triton kernel needs more on-chip memory than this GPU has",
        "Its block sizes were chosen for a larger GPU. This shared memory is part of the GPU's cores: it has "
        "nothing to do with /dev/shm or with the GPU's free memory.",
        says(r"out of resource: [\w\s]{1,30}, Required: \d+"),
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072, "
        "Hardware limit: 101376.",
        next_step="Lower the kernel's block sizes or num_stages, or choose an implementation without Triton.",
    ),
    Entry(
        "graph-capture",
        "cuda-library-error",
        Depth.ERROR,
        "A call that cannot be recorded ran while a CUDA graph was being captured",
        "During capture nothing may wait for the GPU: no .item(), .cpu() or print of a tensor, and no shape "
        "that depends on the data. Every later call fails too, until the capture ends.",
        either(
            says(r"operation not permitted when stream is capturing"),
            says(r"failed due to a previous error during capture", confidence="possible"),
        ),
        "torch.AcceleratorError: CUDA error: operation not permitted when stream is capturing",
        next_step="Run the same code once without CUDA graphs, and move the call in the first traceback out of "
        "the captured part.",
    ),
    Entry(
        "kernel-not-compiled",
        "cuda-library-error",
        Depth.FALLBACK,
        "The cause is unknown: a GPU kernel could not be compiled",
        "The framework generates kernels as it runs. That fails if the GPU lacks a data type or an instruction, if "
        "the CUDA tools are of another version than the framework expects, or through a bug in the compiler.",
        _not_compiled,
        "ptxas fatal   : Ptx assembly aborted due to errors",
        (native.OTHER_VERSION,),
        "Read the compiler's first error above, and check that this version supports your GPU.",
        explains=Explains.SYMPTOM,
    ),
    Entry(
        "cuda-error",
        "cuda-library-error",
        Depth.FALLBACK,
        "The cause is unknown: a call to the GPU failed",
        "The error may belong to an earlier kernel, since kernels run after their launch has returned.",
        says(
            r"\b(?:CUDA|HIP) (?:runtime |driver )?error(?: \(\d+\))? ?: (?!initialization error)\w",
            r"CUDA_ERROR_(?!NOT_INITIALIZED)\w+",
            r"\b(?:CUDA|HIP) (?:failure|call failed|function failed)|Failed to launch (?:CUDA|ROCm) kernel",
            r"CUDARuntimeError: cudaError\w+",
            r"operation (?:gpu|cuda|hip)\w+\(.{0,200}\) failed: ",
            r"CUDA kernel errors might be asynchronously reported",
            r"THCudaCheck FAIL",
            r"Triton Error \[(?:CUDA|HIP)\]",
            r"NVRM: Xid",
            confidence="likely",
        ),
        "RuntimeError: CUDA error: unknown error",
        (*gpu.BLOCKING, gpu.ON_CPU, *gpu.GPU_HEALTH),
        explains=Explains.SYMPTOM,
    ),
)
