"""Remedies for crashes in native code on the CPU, and for the installation."""

from __future__ import annotations

from ..remedy import Remedy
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
    # A standby would inherit the damage that has built up, and a new interpreter does not.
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
_SPARSE = "torch.sparse.check_sparse_tensor_invariants.enable()"
SPARSE_CHECKS = Remedy(
    "sparse-invariants",
    "Check sparse tensors' indices as they are made",
    "reveals",
    "Making a sparse tensor is slower.",
    native.check_sparse_tensors,
    f"import torch\n{_SPARSE}",
)
NO_MMAP = Remedy(
    "no-mmap",
    "Read the file into memory instead of mapping it",
    "avoids",
    "The whole file must fit in memory, and later changes to it are not seen.",
    native.without_mmap,
    "array = numpy.load(path, mmap_mode=None)",
)
RECURSION_LIMIT = Remedy(
    "recursion-limit",
    "Keep the recursion limit low, so that Python raises RecursionError",
    "reveals",
    "The recursion still has to be removed.",
    native.default_recursion_limit,
    "import sys\nsys.setrecursionlimit(3000)",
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
    when=lambda facts: facts.stack.has(r"libtorch|libcaffe2|/torch/", 3) or not facts.stack.frames,
)
CPU_FLAGS = Remedy(
    "cpu-flags",
    "Compare this CPU's instruction sets with those that the library needs",
    "reveals",
    "The cure is another build: an older wheel, or one compiled on this machine.",
    shell="lscpu | grep -i -e 'model name' -e flags",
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
NO_GUI = Remedy(
    "agg-backend",
    "Draw figures without a GUI (MPLBACKEND=Agg)",
    "fixes",
    "Figures can be saved, but not shown in a window.",
    env={"MPLBACKEND": "Agg"},
)


def command(name: str, title: str, shell: str, cost: str = "The kernel must be restarted.") -> Remedy:
    """A change to the installation, which no cell can make."""
    return Remedy(name, title, "fixes", cost, shell=shell)


UPGRADE_TORCH = Remedy(
    "upgrade-torch",
    "Try the newest torch",
    "avoids",
    "It helps only if the bug has been fixed since. Compiled extensions must be rebuilt.",
    shell="pip install --upgrade torch",
    when=lambda facts: facts.stack.has(r"libtorch|libcaffe2|libATen|libTH|libc10|cudnn|torch/lib"),
)
MATCHING_TORCH = command(
    "matching-torch",
    "Install a torch build for this GPU and driver",
    "nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv; "
    "python -c 'import torch; print(torch.version.cuda, torch.cuda.get_arch_list())'",
    "The command shows both sides. Choose the build on pytorch.org, and restart the kernel.",
)
REBUILD = command(
    "rebuild-extension",
    "Rebuild or reinstall the extension against what is installed now",
    "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation PACKAGE",
)
REINSTALL_TORCH = command(
    "reinstall-torch",
    "Reinstall torch and its companions together, from one source",
    "pip install --force-reinstall torch torchvision",
)
