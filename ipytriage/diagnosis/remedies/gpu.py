"""Remedies for GPUs and for memory that training holds."""

from dataclasses import replace

from ..facts import Facts
from ..remedy import Remedy, on
from ..rewrites import devices, gradients
from ..rewrites.settings import run_first
from .workers import trains

_NEEDS_GPU = (
    "vllm|sglang|deepspeed|megatron|unsloth|bitsandbytes|xformers|flash_attn|tensorrt|nvdiffrast|triton"
)


def uses_data_parallel(facts: Facts) -> bool:
    named = facts.mentions(r"\bDataParallel\b") or facts.has_variable("DataParallel")
    return bool(named or facts.any_stack(r"nn/parallel/(?:data_parallel|parallel_apply)\.py"))


def _uses_cudnn(facts: Facts) -> bool:
    return bool(facts.stack.has(r"(?i)cudnn") or facts.find("CUDNN_STATUS", "cuDNN error", "cudnn"))


def _on_gpu(facts: Facts) -> bool:
    """Whether the work is on a GPU, and could be done without one."""
    if not facts.live and facts.surroundings.mentions(rf"\b(?:{_NEEDS_GPU})\b"):
        return False
    if not facts.live or facts.report.memory.devices:
        return trains(facts)
    return bool(facts.mentions("cuda", r"\bmps") or facts.stack.has(r"(?i)cuda|cudnn|mps"))


DETACH = Remedy(
    "detach",
    "Detach what the loop keeps",
    "fixes",
    "None, unless you meant to differentiate the total.",
    gradients.detach_kept,
    "total += loss.detach()  # Not `total += loss`, which keeps every step's graph.",
    when=trains,
)
NO_GRAD = Remedy(
    "no-grad",
    "Run without gradients (torch.no_grad())",
    "fixes",
    "Only for evaluation and inference: nothing in the block can be trained.",
    gradients.without_gradients,
    "with torch.no_grad():\n    outputs = model(inputs)",
    when=lambda facts: (
        facts.live or (trains(facts) and not facts.surroundings.mentions("backward", "optimizer"))
    ),
)
AUTOCAST = Remedy(
    "autocast",
    "Run the forward pass in bfloat16 (torch.autocast)",
    "avoids",
    "Activations lose precision, and the GPU must support bfloat16.",
    gradients.in_half_precision,
    'with torch.autocast("cuda", dtype=torch.bfloat16):\n    loss = criterion(model(inputs), targets)',
    when=trains,
)
EXPANDABLE = Remedy(
    "expandable-segments",
    "Let the allocator grow its segments (expandable_segments:True)",
    "fixes",
    "It must be set before torch first uses the GPU.",
    env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    when=trains,
)
_LIST_PROCESSES = Remedy(
    "list-gpu-processes",
    "List the processes on the GPU, then shut down those that you do not need",
    "reveals",
    "In a container, other containers' processes are not listed.",
    shell="nvidia-smi --query-compute-apps=pid,process_name,used_memory --format=csv",
)
WHO_HOLDS_GPU = (_LIST_PROCESSES, replace(_LIST_PROCESSES, shell="rocm-smi --showpids", when=on("amd")))
ON_CPU = Remedy(
    "run-on-cpu",
    "Run the cell on the CPU, which checks indices and names the bad one",
    "reveals",
    "Slow: a few batches are usually enough.",
    devices.on_the_cpu,
    "model.cpu()\nloss = criterion(model(inputs.cpu()), targets.cpu())",
    when=_on_gpu,
)
_CUDA_BLOCKING = Remedy(
    "launch-blocking",
    "Make CUDA launches synchronous, so that the traceback names the faulty call",
    "reveals",
    "GPU work is slower.",
    env={"CUDA_LAUNCH_BLOCKING": "1"},
)
_HIP_BLOCKING = Remedy(
    "serialize-kernels",
    "Make HIP launches synchronous, so that the traceback names the faulty call",
    "reveals",
    "GPU work is slower.",
    env={"AMD_SERIALIZE_KERNEL": "3"},
    when=on("amd"),
)
BLOCKING = (_CUDA_BLOCKING, _HIP_BLOCKING)
_SANITIZER = Remedy(
    "compute-sanitizer",
    "Find the faulty kernel with compute-sanitizer",
    "reveals",
    "Many times slower. It comes with the CUDA toolkit. An allocator that caches, as the frameworks' do, hides "
    "small overruns.",
    shell="compute-sanitizer --tool memcheck python SCRIPT.py",
)
_NO_CUDNN = "torch.backends.cudnn.enabled = False"
NO_CUDNN = Remedy(
    "no-cudnn",
    "Turn cuDNN off",
    "avoids",
    "Convolutions and recurrent layers are slower.",
    run_first("torch", _NO_CUDNN),
    f"import torch\n{_NO_CUDNN}",
    when=_uses_cudnn,
)
SANITIZERS = (
    _SANITIZER,
    replace(
        _SANITIZER,
        shell=f"PYTORCH_NO_CUDA_MEMORY_CACHING=1 {_SANITIZER.shell}",
        when=lambda facts: trains(facts) and facts.platform.allows("linux"),
    ),
)
ONE_GPU = Remedy(
    "one-gpu",
    "Use one GPU instead of DataParallel",
    "avoids",
    "The whole batch must fit on that GPU. DistributedDataParallel uses several without threads.",
    devices.one_gpu,
    "model = torch.nn.DataParallel(model, device_ids=[0])  # With one device it calls the model directly.",
    when=uses_data_parallel,
)
RANDOM_ON_GPU = Remedy(
    "random-on-gpu",
    "Draw random numbers on the GPU, not from the shared CPU generator",
    "avoids",
    "The same seed gives other numbers.",
    devices.random_on_device,
    'noise = torch.empty(shape, device="cuda").normal_()',
)
NO_P2P = Remedy(
    "nccl-p2p-disable",
    "Turn off NCCL's peer-to-peer transport (NCCL_P2P_DISABLE=1)",
    "avoids",
    "GPUs exchange data through host memory, which is slower. Copies that bypass NCCL are not affected.",
    env={"NCCL_P2P_DISABLE": "1"},
)
CHECK_ACS = Remedy(
    "check-acs-iommu",
    "See whether PCI ACS or the IOMMU is on, and turn it off in the BIOS (or boot with iommu=pt)",
    "fixes",
    "Needs root and a reboot, and weakens the isolation of devices. `SrcValid+` means that ACS is on.",
    shell="sudo lspci -vvv | grep ACSCtl; sudo dmesg | grep -i -e DMAR -e IOMMU; nvidia-smi topo -m",
)
NCCL_LOG = Remedy(
    "nccl-debug",
    "Have NCCL print its own account (NCCL_DEBUG=INFO)",
    "reveals",
    "A long log: look for the first WARN line.",
    env={"NCCL_DEBUG": "INFO"},
)
CHECK_COLLECTIVES = Remedy(
    "distributed-debug",
    "Have torch compare the ranks' collectives (TORCH_DISTRIBUTED_DEBUG=DETAIL)",
    "reveals",
    "Each collective is slower.",
    env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
)
DDP_JOIN = Remedy(
    "ddp-join",
    "Allow ranks uneven numbers of batches (DistributedDataParallel.join)",
    "fixes",
    "It covers DDP's own collectives only, not yours or SyncBatchNorm's.",
    devices.join_uneven_inputs,
    "with ddp_model.join():\n    for batch in loader:\n        ddp_model(batch).sum().backward()",
    when=lambda facts: (
        facts.live or facts.surroundings.mentions(r"\bDDP", "DistributedDataParallel", "uneven")
    ),
)
FIND_UNUSED = Remedy(
    "find-unused-parameters",
    "Let DDP look for parameters that a step did not use",
    "fixes",
    "One more walk of the graph at each step.",
    devices.find_unused_parameters,
    "model = DistributedDataParallel(model, find_unused_parameters=True)",
)
_HEALTH = Remedy(
    "gpu-health",
    "Read the driver's log and the GPU's error counters",
    "reveals",
    "On Linux the log may need root. On Windows it is in the Event Viewer.",
    shell="nvidia-smi -q -d ECC,TEMPERATURE,POWER",
)
GPU_HEALTH = (
    _HEALTH,
    replace(_HEALTH, shell=f"dmesg | grep -i -e xid -e nvrm; {_HEALTH.shell}"),
    replace(_HEALTH, shell="dmesg | grep -i amdgpu; rocm-smi", when=on("amd")),
)
MPS_FALLBACK = Remedy(
    "mps-fallback",
    "Run the missing operators on the CPU (PYTORCH_ENABLE_MPS_FALLBACK=1)",
    "avoids",
    "Their inputs are copied to the CPU and back at each call.",
    env={"PYTORCH_ENABLE_MPS_FALLBACK": "1"},
)
MPS_NO_LIMIT = Remedy(
    "mps-no-limit",
    "Lift the MPS memory limit (PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0)",
    "avoids",
    "The whole machine can run out of memory and freeze.",
    env={"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "0.0"},
    unsafe=True,
)
CPU_FOR_MPS = Remedy(
    "cpu-for-mps",
    "Use the CPU instead of MPS",
    "avoids",
    "Slower.",
    devices.on_the_cpu,
    'device = torch.device("cpu")\nmodel.to(device)',
)
NO_NCCL_SHM = Remedy(
    "nccl-shm-disable",
    "Turn off NCCL's shared-memory transport (NCCL_SHM_DISABLE=1)",
    "avoids",
    "Ranks that cannot use peer-to-peer transport talk through sockets, which is slower.",
    env={"NCCL_SHM_DISABLE": "1"},
)
