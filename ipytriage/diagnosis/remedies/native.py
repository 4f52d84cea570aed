"""Remedies for crashes in native code on the CPU, and for the installation."""

from dataclasses import replace

from ..facts import Facts
from ..remedy import Remedy, on
from ..rewrites import concurrency, native
from ..rewrites.settings import run_first
from .workers import uses_torch

GUARD = Remedy(
    "guard",
    "Run under checking allocators (--guard), to stop nearer to the cause",
    "reveals",
    "Allocation is slower. A write into another live block still goes unseen.",
    options=("--guard",),
)
RESUME = Remedy(
    "checkpoint-and-retry",
    "Save a checkpoint after each epoch, and restart from the last one (--retry)",
    "avoids",
    "The bug stays. The turn that died runs again, with its side effects.",
    concurrency.resumable_loop,
    "import ipytriage\n\nfor epoch in ipytriage.resumable(range(epochs)):\n    train_one_epoch()",
    # A standby would inherit the damage that has built up, whereas a new interpreter starts clean.
    options=("--retry", "3", "--backend", "fresh"),
)
ISOLATE = Remedy(
    "isolate",
    "Run it again under ipytriage, to get the native and Python frames",
    "reveals",
    "One more run. In a notebook, put %%isolate at the top of the cell.",
    shell="ipytriage run SCRIPT.py",
    when=lambda facts: not facts.live and not (facts.stack.foreign and facts.stack.python),
)
DUMP_STACKS = Remedy(
    "dump-stacks",
    "Take the stacks of the process and its workers while it hangs",
    "reveals",
    "It needs the package py-spy, and may need root. `%%isolate --hang 60` needs neither.",
    shell="py-spy dump --subprocesses --pid PID",
)
MEMORY_LIMIT = Remedy(
    "memory-limit",
    "Stop short of the limit, to see the timeline and the line that allocates",
    "reveals",
    "One more run.",
    options=("--memory-limit", "80%"),
    when=lambda facts: not facts.live,
)
OOM_LOG = Remedy(
    "oom-log",
    "Look for the kill in the system's log",
    "reveals",
    "dmesg may need root.",
    shell="dmesg -T | grep -i -e 'out of memory' -e 'killed process'",
    when=lambda facts: facts.report.memory.oom_killed is None and not facts.report.stopped_by,
)
MORE_MEMORY = (
    Remedy(
        "slurm-memory",
        "Ask Slurm for more memory (--mem)",
        "avoids",
        "The job may wait longer. `sacct -j JOB -o ReqMem,MaxRSS` shows what it had and used. Every rank and "
        "worker on a node counts.",
        shell="sbatch --mem=SIZE JOB.sh",
        when=on("slurm"),
    ),
    Remedy(
        "pod-memory",
        "Raise the pod's memory limit",
        "avoids",
        "The pod is started again, on a node that has the room.",
        shell="kubectl set resources deployment NAME --limits=memory=SIZE",
        when=on("kubernetes"),
    ),
    Remedy(
        "container-memory",
        "Give the container more memory",
        "avoids",
        "The container must be restarted. Docker Desktop has a limit of its own, in its settings.",
        shell="docker run --memory=SIZE IMAGE",
        when=on("docker"),
    ),
)
MORE_TIME = Remedy(
    "slurm-time",
    "Ask Slurm for more time (--time)",
    "avoids",
    "The job may wait longer, and each partition has a maximum.",
    shell="sbatch --time=HH:MM:SS JOB.sh",
    when=on("slurm"),
)
SPARSE_CHECKS = Remedy(
    "sparse-invariants",
    "Check sparse tensors' indices as they are made",
    "reveals",
    "Making a sparse tensor is slower.",
    native.check_sparse_tensors,
    "import torch\ntorch.sparse.check_sparse_tensor_invariants.enable()",
)
NO_MMAP = Remedy(
    "no-mmap",
    "Read the file into memory instead of mapping it",
    "avoids",
    "The whole file must fit in memory, and later changes to it are not seen.",
    native.without_mmap,
    "array = numpy.load(path, mmap_mode=None)",
    when=lambda facts: facts.live or facts.surroundings.mentions("memmap", "mmap"),
)
RECURSION_LIMIT = Remedy(
    "recursion-limit",
    "Keep the recursion limit low, so that Python raises RecursionError",
    "reveals",
    "The recursion still has to be removed.",
    native.default_recursion_limit,
    "import sys\nsys.setrecursionlimit(3000)",
    when=lambda facts: facts.live or facts.mentions("recursion") or len(facts.stack.python) > 10,
)
LARGE_STACK = Remedy(
    "large-stack",
    "Give the call a larger stack",
    "avoids",
    "It helps only if the recursion ends.",
    native.on_a_large_stack,
    "import threading\n\nthreading.stack_size(2**28)\nthread = threading.Thread(target=work)\n"
    "thread.start()\nthread.join()",
)
RELEASE_GIL = Remedy(
    "release-gil",
    "Release the GIL during the call (ctypes.CDLL, not PyDLL)",
    "fixes",
    "The function must then take the GIL itself before it touches a Python object.",
    native.release_the_gil,
)
KEEP_GIL = Remedy(
    "keep-gil",
    "Keep the GIL during the call (ctypes.PyDLL, not CDLL)",
    "fixes",
    "Other Python threads wait while the function runs.",
    native.keep_the_gil,
)
_NO_MKLDNN = "torch.backends.mkldnn.enabled = False"
NO_MKLDNN = Remedy(
    "no-mkldnn",
    "Turn oneDNN (MKL-DNN) off",
    "avoids",
    "Convolutions and recurrent layers on the CPU are slower.",
    run_first("torch", _NO_MKLDNN),
    f"import torch\n{_NO_MKLDNN}",
    when=lambda facts: facts.stack.has(r"mkldnn|dnnl|ideep"),
)
PLAIN_KERNELS = Remedy(
    "plain-cpu-kernels",
    "Use torch's kernels without AVX (ATEN_CPU_CAPABILITY=default)",
    "avoids",
    "CPU operations are slower.",
    env={"ATEN_CPU_CAPABILITY": "default"},
    when=lambda facts: facts.stack.has(r"libtorch|libcaffe2|torch_cpu|/torch/", 3),
)
_OPENBLAS_KERNELS = Remedy(
    "openblas-coretype",
    "Name the kernels that OpenBLAS should use (OPENBLAS_CORETYPE)",
    "fixes",
    "Matrix products are slower. NEHALEM suits x86-64, and ARMV8 suits 64-bit ARM.",
    env={"OPENBLAS_CORETYPE": "NEHALEM"},
)
OPENBLAS_KERNELS = (
    _OPENBLAS_KERNELS,
    replace(
        _OPENBLAS_KERNELS,
        env={"OPENBLAS_CORETYPE": "ARMV8"},
        when=lambda facts: facts.surroundings.mentions(
            "aarch64", "arm64", "neoverse", "armv8", "jetson", "xavier", "tegra", r"0x0000ffff"
        ),
    ),
)
_CPU_FLAGS = Remedy(
    "cpu-flags",
    "Compare this CPU's instruction sets with those that the library needs",
    "reveals",
    "The cure is another build: an older wheel, or one compiled on this machine.",
    shell='python -c "import numpy; numpy.show_runtime()"',
)
CPU_CHECKS = (
    _CPU_FLAGS,
    replace(_CPU_FLAGS, shell="lscpu | grep -i -e 'model name' -e flags", when=on("linux")),
)
TORCH_FIRST = Remedy(
    "import-torch-first",
    "Import torch before the other libraries",
    "avoids",
    "It must be the first import of a new kernel.",
    native.torch_first,
    "import torch  # Before any library that brings its own runtimes.",
    when=uses_torch,
)
NO_LIBRARY_PATH = Remedy(
    "clear-library-path",
    "Empty LD_LIBRARY_PATH, so that the wheel's own libraries are loaded",
    "fixes",
    "Whatever else relied on that path must find its libraries another way.",
    env={"LD_LIBRARY_PATH": ""},
    shell="unset LD_LIBRARY_PATH  # Before starting Jupyter or the script.",
)
# This variant is for failures with other causes too, so it needs a sign of a second copy of the libraries.
NO_LIBRARY_PATH_IF_SET = NO_LIBRARY_PATH.only(
    lambda facts: (
        facts.variable("LD_LIBRARY_PATH")
        or facts.surroundings.mentions("LD_LIBRARY_PATH", r"/usr/local/cuda[\d.-]*/(?:lib|targets)")
    )
)
MKL_GNU = Remedy(
    "mkl-gnu-threads",
    "Make MKL use GNU OpenMP, as torch does (MKL_THREADING_LAYER=GNU)",
    "fixes",
    "Linux only.",
    env={"MKL_THREADING_LAYER": "GNU"},
)
DUPLICATE_OK = Remedy(
    "kmp-duplicate-lib-ok",
    "Let both OpenMP runtimes run (KMP_DUPLICATE_LIB_OK=TRUE)",
    "avoids",
    "Its makers call it unsafe and unsupported: it can crash, or silently give wrong results.",
    env={"KMP_DUPLICATE_LIB_OK": "TRUE"},
    unsafe=True,
)
OBJC_FORK = Remedy(
    "objc-fork-safety-off",
    "Turn off macOS's fork check (OBJC_DISABLE_INITIALIZE_FORK_SAFETY=YES)",
    "avoids",
    "It silences the check only: the worker can still hang or crash.",
    env={"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"},
    unsafe=True,
)
QT_OFFSCREEN = Remedy(
    "qt-offscreen",
    "Let Qt draw without a display (QT_QPA_PLATFORM=offscreen)",
    "avoids",
    "No window appears. The Qt inside OpenCV's wheels lacks this plugin.",
    env={"QT_QPA_PLATFORM": "offscreen"},
)
RUST_BACKTRACE = Remedy(
    "rust-backtrace",
    "Have Rust print the panic's stack (RUST_BACKTRACE=1)",
    "reveals",
    "One more run.",
    env={"RUST_BACKTRACE": "1"},
    when=lambda facts: not facts.text.mentions("^stack backtrace"),
)
NO_GUI = Remedy(
    "agg-backend",
    "Draw figures without a GUI (MPLBACKEND=Agg)",
    "fixes",
    "Figures can be saved, but not shown in a window.",
    env={"MPLBACKEND": "Agg"},
)


def command(name: str, title: str, shell: str, cost: str = "The kernel must be restarted.") -> Remedy:
    """Make the remedy for a change to the installation, which no cell can make."""
    return Remedy(name, title, "fixes", cost, shell=shell)


def _owner(facts: Facts) -> str | None:
    return facts.owner.package if facts.owner else None


def extension(facts: Facts) -> str | None:
    """Name the package that failed, unless it is one that others are built against."""
    return None if _owner(facts) in ("torch", "numpy") else _owner(facts)


OTHER_VERSION = Remedy(
    "upgrade-PACKAGE",
    "Try another version of PACKAGE",
    "avoids",
    "It helps if this release has the bug, or does not fit the packages around it. If it is the newest already, "
    "try the one before. If ordinary use of it fails, reinstall PACKAGE in a new environment.",
    shell="pip install --upgrade PACKAGE",
    when=_owner,
    package=_owner,
)
_BUILD_COST = "The command shows both sides. Choose the build on pytorch.org, and restart the kernel."
MATCHING_BUILD = (
    command(
        "matching-torch",
        "Install a torch build for this GPU and driver",
        "nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv && "
        'python -c "import torch; print(torch.version.cuda, torch.cuda.get_arch_list())"',
        _BUILD_COST,
    ),
    command(
        "matching-rocm-torch",
        "Install a ROCm build of torch for this GPU",
        'rocminfo | grep gfx && python -c "import torch; print(torch.version.hip, torch.cuda.get_arch_list())"',
        _BUILD_COST,
    ).only(on("amd")),
    command(
        "matching-build",
        "Install a build of the framework for this GPU and driver",
        "nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv",
        "Compare what it shows with the framework's installation page, and restart the kernel.",
    ).only(lambda facts: not facts.platform.allows("torch")),
)
REBUILD = replace(
    command(
        "rebuild-extension",
        "Rebuild or reinstall the extension against what is installed now",
        "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation PACKAGE",
    ),
    package=extension,
)
UPGRADE_EXTENSION = replace(
    command("upgrade-package", "Upgrade the package that failed to import", "pip install --upgrade PACKAGE"),
    package=extension,
)
REINSTALL_TORCH = command(
    "reinstall-torch",
    "Reinstall torch and its companions together, from one source",
    "pip install --force-reinstall torch torchvision",
).only(uses_torch)
