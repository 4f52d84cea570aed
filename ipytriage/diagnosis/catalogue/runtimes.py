"""OpenMP and MKL runtimes that conflict with each other."""

from ..entry import Depth, Entry, Finding, either, found, says
from ..facts import Facts
from ..remedies import native, workers

_OPENMP = r"lib(?:gomp|iomp5|omp)\w*[.-]"
_ONE_RUNTIME = native.command(
    "one-openmp",
    "Install the numerical packages from one source, so that they share one OpenMP",
    "python -m threadpoolctl -i torch numpy sklearn",
    "The command, from the package threadpoolctl, lists who brings which. Reinstall those from pip or conda alone.",
)


def _two_loaded(facts: Facts) -> Finding | None:
    """Several copies of libgomp are routine in wheels; it is LLVM's and Intel's that clash with another."""
    inside = facts.crash.quote(r"^_*kmpc?_|lib(?:iomp5|omp)\w*[.-]", 3)
    runtimes = facts.libraries(_OPENMP)
    if len(runtimes) > 1:
        loaded = f"These OpenMP runtimes are loaded: {', '.join(runtimes)}"
        return found("likely", inside, loaded, facts.death)
    # A GOMP_ function in Intel's or LLVM's runtime was called by code that was built for GNU's.
    idle = facts.crash.quote(r"^__kmp_(?:suspend|fork_barrier|launch_worker)|^GOMP_.* @ .*libi?omp", 3)
    return None if facts.live else found("likely", idle, facts.death)


ENTRIES = (
    Entry(
        "two-openmp-runtimes",
        "openmp-conflict",
        Depth.CAUSE,
        "Two copies of the OpenMP runtime were loaded",
        "Two packages each bring their own, typically one from conda with MKL and one from pip. The second "
        "to start aborts the process.",
        says(
            r"OMP: Error #15",
            r"Initializing lib\w+\.\w+, but found \S+ already initialized",
            r"multiple copies of the OpenMP runtime",
        ),
        "OMP: Error #15: Initializing libiomp5.dylib, but found libomp.dylib already initialized.",
        (_ONE_RUNTIME, native.TORCH_FIRST, native.DUPLICATE_OK),
    ),
    Entry(
        "mkl-threading-layer",
        "openmp-conflict",
        Depth.CAUSE,
        "MKL's Intel threading clashes with GNU OpenMP",
        "torch has loaded libgomp, and MKL is set to use Intel's runtime. Worker processes inherit that setting.",
        says(
            r"MKL_THREADING_LAYER=INTEL is incompatible",
            r"libmkl_(?:intel|gnu)_thread\.so.{0,6}: undefined symbol: (?:omp|__kmp|GOMP)",
        ),
        "Error: mkl-service + Intel(R) MKL: MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1 library.",
        (native.MKL_GNU, _ONE_RUNTIME),
    ),
    Entry(
        "crash-in-openmp",
        "openmp-conflict",
        Depth.ERROR,
        "The OpenMP runtime itself failed, probably beside a second copy",
        "When two runtimes export the same symbols, threads started by one end up in the other's code.",
        either(_two_loaded, says(r"OMP: Error #(?:13|179)\b", confidence="likely")),
        "OMP: Error #179: Function pthread_mutex_init failed:",
        (workers.ONE_NATIVE_THREAD, native.TORCH_FIRST, _ONE_RUNTIME),
    ),
    Entry(
        "mkl-incomplete",
        "library-mismatch",
        Depth.CAUSE,
        "MKL's parts are missing or of different versions",
        "MKL loads its kernels when first used, and exits if it cannot. torch builds that need "
        "iJIT_NotifyEvent also fail with MKL 2024.1 and later.",
        says(r"MKL FATAL ERROR", r"undefined symbol: iJIT_"),
        "Intel MKL FATAL ERROR: Cannot load libmkl_avx2.so or libmkl_def.so.",
        (
            native.command("reinstall-mkl", "Install an MKL that fits", 'conda install "mkl<2024.1" numpy'),
            native.NO_LIBRARY_PATH_IF_SET,
        ),
    ),
    Entry(
        "static-tls",
        "library-mismatch",
        Depth.CAUSE,
        "A library was imported too late to get thread-local storage",
        "The loader sets aside a little room for libraries such as libgomp, and earlier imports have used "
        "it up. It has nothing to do with free memory.",
        says(r"cannot allocate memory in static TLS block", r"cannot load any more object with static TLS"),
        "ImportError: /usr/lib/aarch64-linux-gnu/libgomp.so.1: cannot allocate memory in static TLS block",
        (
            native.TORCH_FIRST,
            native.command(
                "preload",
                "Load the library that the message names at start-up",
                "export LD_PRELOAD=/PATH/TO/libgomp.so.1",
            ),
        ),
        "Import the package that failed before all others.",
    ),
)
