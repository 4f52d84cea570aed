"""The limits of Apple's GPUs."""

from ..entry import Depth, Entry, Explains, dies_in, either, says
from ..remedies import gpu, workers

_IN_METAL = dies_in(r"MetalPerformanceShaders|at::(?:native::)?mps::|AGXMetal|MTLReportFailure", 12)

ENTRIES = (
    Entry(
        "mps-out-of-memory",
        "mps",
        Depth.CAUSE,
        "The Mac's GPU ran out of memory",
        "The GPU shares the Mac's memory with every other program, and may use only a part of it.",
        says(
            r"MPS backend out of memory",
            r"Failed to allocate memory on MPS device",
            r"kIOGPUCommandBufferCallbackErrorOutOfMemory",
        ),
        "RuntimeError: MPS backend out of memory (MPS allocated: 17.2 GB, other allocations: 880 MB, "
        "max allowed: 18.1 GB).",
        (
            workers.SMALLER_BATCH,
            gpu.DETACH.if_in_cell,
            gpu.NO_GRAD,
            gpu.CPU_FOR_MPS,
            gpu.MPS_NO_LIMIT.only(lambda facts: facts.find("MPS backend")),
        ),
        "Use a smaller batch, input or model, and close other programs that hold memory.",
    ),
    Entry(
        "mps-tensor-too-large",
        "mps",
        Depth.CAUSE,
        "One tensor is too large for Metal",
        "Metal limits the size of a single buffer, whatever memory is free.",
        says(
            r"Invalid buffer size: [\d.]+ ?Gi?B",
            r"total bytes of NDArray > 2\*\*32",
            r"product of dimension sizes > 2\*\*31",
            r"NDArray dimension length > INT_MAX",
            r"MPSGraph does not support tensor dims larger",
            r"larger than 2\*\*32 elements for matmul",
        ),
        "RuntimeError: Invalid buffer size: 24.50 GB",
        (workers.SMALLER_BATCH, gpu.CPU_FOR_MPS),
        "Use a smaller batch or input, or work through it in chunks.",
    ),
    Entry(
        "mps-missing-operator",
        "mps",
        Depth.ERROR,
        "torch has no MPS version of this operator",
        "The MPS back end covers only part of torch, and more with each release.",
        says(
            r"not current(?:ly)? implemented for the MPS device",
            r"with arguments from the '(?:Sparse)?MPS' backend",
            r"not implemented on MPS device",
            r"not currently supported with MPS",
        ),
        "NotImplementedError: The operator 'aten::_ctc_loss' is not currently implemented for the MPS device.",
        (gpu.MPS_FALLBACK, gpu.CPU_FOR_MPS),
    ),
    Entry(
        "mps-unsupported-type",
        "mps",
        Depth.ERROR,
        "MPS does not support this data type",
        "Metal has no float64, which is numpy's default, and lacks some other types on older systems.",
        says(
            r"MPS framework doesn't support float64",
            r"to the MPS backend but it does not have support",
            r"\bis not supported on MPS",
            r"MPS(?: device)? does not support",
        ),
        "TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.",
        (gpu.CPU_FOR_MPS,),
        "Cast to float32 before moving the tensor to the device.",
    ),
    Entry(
        "metal-failure",
        "mps",
        Depth.ERROR,
        "Metal stopped at a check of its own",
        "Metal aborts instead of raising an error. Mixed data types in one operation, an empty or oddly strided "
        "tensor, and two threads using MPS at once are the usual reasons.",
        either(
            says(
                r"(?:MPS|Metal|MTL|AGX)\w*.{0,300}failed assertion",
                r"failed assertion .{0,200}(?:MPS|MTL|command ?(?:buffer|encoder))",
                r"error: 'mps[._]\w+' op",
                r'loc\("mps_\w+".{0,400}error: ',
                r"MPSGraph\w*\.mm.{0,200}error",
                r"command buffer (?:exited with error|\d+ failed with) status",
                r"INTERNAL ASSERT FAILED.{0,200}(?:/mps/|MPS\w+\.mm)",
                r"Placeholder (?:storage has not been allocated on MPS|tensor is empty)",
            ),
            lambda facts: None if facts.importing else _IN_METAL(facts),
        ),
        "MPSNDArray.mm:126: failed assertion `[MPSNDArrayDescriptor sliceDimension:withSubrange:] error'",
        (gpu.CPU_FOR_MPS, workers.ONE_THREAD),
        "The CPU raises a clear error if the input is at fault. If it does not, upgrade the framework and macOS.",
        explains=Explains.MECHANISM,
    ),
)
