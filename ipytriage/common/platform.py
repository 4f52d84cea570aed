"""The system, GPU vendor, framework and launcher of a failure, and whether a piece of advice fits them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

# On each axis the signs come in tiers, and the first tier with a match decides. So a path or a library's name
# outweighs a passing word, and ROCm, whose errors also say "cuda", is not taken for NVIDIA.
_SIGNS: dict[str, tuple[dict[str, str], ...]] = {
    "system": (
        {
            "linux": r"linux-gnu|libc\.so|/lib64/|/home/\w|/root/|/dev/shm|dist-packages|^os: (?!mac|micro|win)"
            r"|\(core dumped\)|\.so\.\d|oom[-_]kill|killed process \d|slurmstepd|^platform:? linux",
            "macos": r"\.dylib\b|exc_bad_|/opt/homebrew/|-darwin\.so|(?<![:\w/])/users/\w|abort trap|objc\[\d"
            r"|libc\+\+abi|\[metal\]|kiogpu|\bmps(?:graph|ndarray| backend)|^os(?: version)?: mac"
            r"|^platform:? (?:darwin|mac)|\] on darwin",
            "windows": r"windows fatal exception|\b[a-z]:(?:\\+|/)\w|\.(?:dll|pyd)\b|python\.exe"
            r"|winerror|dll load failed"
            r"|\b0xc0000[0-9a-f]{3}\b|(?<![\w.])(?:322122\d{4}|-107374\d{4})\b|^os: (?:micro|win)|^platform:? win"
            r"|\\site-packages\\",
        },
        {
            "linux": r"\b(?:linux|ubuntu|debian|centos|rhel|fedora|wsl2?|colab|kaggle)\b",
            "macos": r"\b(?:mac ?os|os ?x|mac(?:book)?|apple silicon)\b|\bmlx|\bzsh: ",
            "windows": r"\bwindows ?(?:\d|server)|\bon windows\b|\bwin1[01]\b",
        },
    ),
    "gpu": (
        {
            "amd": r"\bhip(?: error| out of|error|blas|_error)|\[hip\]|rocblas|miopen(?! runtime version)"
            r"|\bgfx\d{3}|\bhsa_|\brccl\b|libamdhip|\+rocm|/opt/rocm|fault by gpu node|^hip \d"
            r"|rocm used to build pytorch: \d",
            "apple": r"\[metal\]|kiogpu|\bmps(?:graph|ndarray| backend| device| framework| tensor)|agxmetal|\bmlx",
            "intel": r"\bxpu (?:out of|error)|\+xpu|level.zero|libsycl|\b(?:ur|pi)_(?:result_)?error_",
            "tpu": r"libtpu|/tpu/|\btpu v\d",
        },
        {
            "nvidia": r"nvidia|cudnn|cublas|libcuda|\bnvrm\b|\bsm_\d\d|\b[rg]tx ?\d|\b[avh][12]00\b|\+cu1\d\d"
            r"|\bcuda[ _]?error"
        },
        {"amd": r"\brocm\b|radeon"},
    ),
    "framework": (
        {
            "torch": r"torch|\bc10d?\b|\baten\b|\bat::|dataloader|num_workers|ancdata|\bmps (?:backend|device|tensor)"
            r"|out of memory\. tried to|runtimeerror: (?:cuda|hip|cudnn|nccl|cufft|cusolver)\b|\b(?:ddp|fsdp)\b"
            r"|dataparallel|processgroupnccl|worknccl|\.cu:\d+: .*block: \[",
            "jax": r"\bjax|\bflax\b",
            "tensorflow": r"tensorflow|\btf\.\w|oom when allocating tensor",
            "mlx": r"\bmlx|\[metal\]",
            "other": r"\bcupy|\bpaddle|onnxruntime|\bggml|llama[._-]cpp|ctranslate2|\bcu(?:df|ml)\b|numba\.cuda",
        },
    ),
    "launcher": (
        {
            "slurm": r"slurm|\bsrun\b|\bsbatch\b",
            "kubernetes": r"kubernetes|\bk8s\b|kubectl|reason: oomkilled|\bpod/",
            "colab": r"colab|/content/|/kaggle/|all available ram|notebook tried to allocate",
        },
        {"docker": r"\bdocker"},
    ),
}
_ABSENT = re.compile(r": (?:N/A|None|False|Could not collect)$")  # torch's collect_env prints these.
_AXIS = {trait: axis for axis, tiers in _SIGNS.items() for tier in tiers for trait in tier}
TRAITS = frozenset(_AXIS)

# Advice that names one of these tools or switches needs one of the traits beside it.
_NEEDS = {
    r"\b(?:lscpu|dmesg|lspci|ldd|valgrind)\b|/dev/shm|/proc/|\bLD_|GNU OpenMP|NCCL|expandable_segments": "linux",
    r"\b(?:ulimit|unset|grep|sudo|setrlimit|fork)\b": "linux macos",
    r"nvidia-smi": "linux windows",
    r"\botool\b|\bOBJC_": "macos",
    r"\b(?:winget|dumpbin)\b": "windows",
    r"nvidia-smi|compute-sanitizer|cuDNN|cudnn|NVIDIA|CUDA_LAUNCH_BLOCKING": "nvidia",
    r"rocm-smi|rocminfo|ROCm|\bHSA_|\bAMD_": "amd",
    r"torch|TORCH_|ATEN_|DataLoader|DataParallel|\bDDP\b|\.(?:detach|cpu|backward)\(|model\.to\("
    r"|init_process_group": "torch",
    r"\bdocker run\b": "docker",
}


@dataclass(frozen=True)
class Platform:
    """The traits that the evidence shows. An axis on which it shows none is unknown."""

    traits: frozenset[str] = frozenset()

    def has(self, *traits: str) -> bool:
        """Whether the evidence shows one of these."""
        return not self.traits.isdisjoint(traits)

    def allows(self, *traits: str) -> bool:
        """Whether the evidence leaves room for one of these traits, which must all be on one axis."""
        return self.has(*traits) or all(_AXIS[known] != _AXIS[traits[0]] for known in self.traits)

    def fits(self, advice: str) -> bool:
        """Whether everything that the advice names could be there."""
        return all(self.allows(*traits) for traits in _needs(advice))


def recognise(*sources: Iterable[str]) -> Platform:
    """Find the traits in some texts. On each axis the first text that shows one decides, so give the surest first."""
    texts = ["\n".join(line for line in lines if not _ABSENT.search(line)).lower() for lines in sources]
    traits: set[str] = set()
    for tiers in _SIGNS.values():
        seen = (
            {name for name, signs in tier.items() if re.search(signs, text, re.MULTILINE)}
            for text in texts
            for tier in tiers
        )
        traits |= next(filter(None, seen), set())
    return Platform(frozenset(traits))


@functools.lru_cache(maxsize=512)
def _needs(advice: str) -> list[list[str]]:
    return [traits.split() for names, traits in _NEEDS.items() if re.search(names, advice)]
