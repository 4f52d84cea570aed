"""Libraries that do not fit each other, the GPU or the driver."""

import itertools
import re

from ...common.packages import package_of
from ..entry import Depth, Entry, Explains, Finding, either, found, says
from ..facts import Facts
from ..remedies import gpu, native
from ..stacks import describe

# The frameworks' namespaces are left out, because extensions are meant to define functions in them.
_NAMESPACE = re.compile(
    r"(?:google::)?(?!(?:at|c10d?|torch|caffe2|pybind11|tensorflow|google)::)(?P<name>\w+)::"
)
_CUDA_PART = r"lib(cudnn|cublas|cusparse|cusolver|cufft|nvJitLink|nccl|cudart)"


def _mixed_copies(facts: Facts, part: str) -> str | None:
    """Describe a CUDA library that is loaded partly from a wheel and partly from the system."""
    named = [(match[1], path) for path in facts.libraries(part) if (match := re.search(_CUDA_PART, path))]
    wheels = {name: path for name, path in named if "-packages/" in path}
    for name, path in named:
        if name in wheels and "-packages/" not in path and path.startswith(("/usr/", "/opt/cuda", "/lib")):
            return f"Both {path} and {wheels[name]} are loaded"
    return None


def _library_path(facts: Facts) -> str | None:
    path = facts.variable("LD_LIBRARY_PATH")
    return f"LD_LIBRARY_PATH is {path}" if path else None


def _cudnn_shadowed(facts: Facts) -> Finding | None:
    message = facts.find(
        r"cuDNN version (?:incompatibility|mismatch)",
        r"libcudnn\w*\.so[\d.]*: (?:undefined )?symbol",
        r"version libcudnn\w*\.so",
        r"CUDNN_STATUS_(?:(?:SUBLIBRARY_)?VERSION_MISMATCH|SUBLIBRARY_LOADING_FAILED)",
        r"Loaded runtime CuDNN library",
    )
    mixed = _mixed_copies(facts, "libcudnn")
    failed = facts.find("CUDNN_STATUS_", "unable to find an engine") or facts.crash.quote(r"(?i)cudnn", 6)
    if message:
        return found("certain", message, mixed, _library_path(facts))
    return found("likely", mixed, failed, _library_path(facts)) if failed else None


def _cuda_shadowed(facts: Facts) -> Finding | None:
    message = facts.find(
        r"undefined symbol: _*(?:nvJitLink|cublas|nccl|cusparse|cusolver|cupti|cuda[a-z]|nvrtc)",
        r"symbol \w+,? version lib(?:cu|nv)\w+\.so[\d.]* not defined",
    )
    mixed = _mixed_copies(facts, r"lib(?!cudnn)(?:cu|nv|nccl)")
    failed = facts.find(r"\bCU(?:BLAS|SOLVER|SPARSE)_STATUS_") or facts.crash.quote(_CUDA_PART, 6)
    if message:
        return found("likely", message, mixed, _library_path(facts))
    return found("likely", mixed, failed, _library_path(facts)) if failed else None


def _wrong_gpu(facts: Facts) -> Finding | None:
    error = facts.find(
        r"no kernel image is available",
        r"invalid device function",
        r"NO_?BINARY_?FOR_?GPU",
        r"CU\w+_STATUS_ARCH_MISMATCH",
        r"invalid value for --gpu-architecture",
        r"Value 'sm_\w+' is not defined for option",
        r"Unsupported gpu architecture",
        r"computeCapability not supported",
    )
    warning = facts.text.mentions(
        r"is not compatible with the current PyTorch installation",
        r"no longer supports this GPU",
        r"does not include kernels for this GPU",
        r"CCs this version of PyTorch was built for",
    )
    alone = not (facts.live or facts.own_exception)
    return found("certain", error, warning) or (found("likely", warning) if alone else None)


def _second_interpreter(facts: Facts) -> Finding | None:
    unstarted = facts.find(r"PyThreadState_Get: no current thread", r"Interpreter not initialized \(version")
    frame = facts.crash.quote(r"^_?PyThreadState_Get ", 8)
    return found("likely", unstarted or frame, facts.importing) if facts.importing else None


def _calls_another_copy(facts: Facts) -> Finding | None:
    """Match adjacent frames of one C++ namespace, of which the inner is in a file that only carries a copy of it."""
    for callee, caller in itertools.pairwise(facts.crash.foreign[:12]):
        inner, outer = (_NAMESPACE.match(frame.function or "") for frame in (callee, caller))
        if not (inner and outer and inner[0] == outer[0] and callee.library and caller.library):
            continue
        folder, _, name = callee.library.rpartition("/")
        other_folder = folder != caller.library.rpartition("/")[0]
        is_apart = other_folder and package_of(callee) != (package_of(caller) or "")
        # A template is compiled into whichever file uses it.
        if is_apart and inner["name"].lower() not in name.lower() and "<" not in (callee.function or ""):
            crossing = f"{describe(caller)} called {describe(callee)}: one namespace, in two files"
            return found("likely", crossing, facts.death)
    return None


ENTRIES = (
    Entry(
        "cudnn-shadowed",
        "library-mismatch",
        Depth.CAUSE,
        "Another cuDNN is loaded than the one that the framework was built for",
        "cuDNN comes in several files, whose versions must match each other and the framework. A copy on the "
        "system's library path, or one that another package installed, was found first.",
        _cudnn_shadowed,
        "Could not load library libcudnn_cnn_train.so.8. Error: /usr/local/cuda/lib64/libcudnn_cnn_train.so.8: "
        "undefined symbol: _ZN5cudnn3cnn6Engine4initEv, version libcudnn_cnn_infer.so.8",
        (native.NO_LIBRARY_PATH, gpu.NO_CUDNN),
        "Take the other copy off the library path, or install the version of cuDNN that the framework asks for.",
    ),
    Entry(
        "cuda-library-shadowed",
        "library-mismatch",
        Depth.CAUSE,
        "CUDA libraries of different versions are mixed",
        "One of the wheel's CUDA libraries was resolved against the system's toolkit, or against another "
        "package's older copy.",
        _cuda_shadowed,
        "ImportError: /env/site-packages/nvidia/cusparse/lib/libcusparse.so.12: undefined symbol: "
        "__nvJitLinkComplete_12_4, version libnvJitLink.so.12",
        (native.NO_LIBRARY_PATH, native.TORCH_FIRST, native.REINSTALL_TORCH),
    ),
    Entry(
        "built-for-another-torch",
        "library-mismatch",
        Depth.CAUSE,
        "An extension was built for another version of torch",
        "torch's C++ interface changes with every release, so torchvision, flash-attn and every other "
        "compiled extension must match the installed torch and its CUDA version exactly.",
        says(
            r"(?:undefined symbol|Symbol not found(?: in flat namespace)?):? [('\s]?"
            r"_+Z\w{0,8}(?:2at|3c10|5torch|6caffe2)",
            r"(?:undefined symbol|Symbol not found): _?(?:aoti_)?torch_\w+",
            r"operator torchvision::\w+ does not exist",
            r"Couldn't load custom C\+\+ ops",
            r"module 'torchvision' has no attribute 'extension'",
            r"compiled with different CUDA (?:major )?versions",
            r"detected CUDA version .{0,20} mismatches",
        ),
        "ImportError: /env/site-packages/fused_ops.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
        (native.REBUILD, native.REINSTALL_TORCH, native.TORCH_FIRST),
    ),
    Entry(
        "built-for-another-numpy",
        "library-mismatch",
        Depth.CAUSE,
        "A module was built for another version of numpy",
        "A module compiled against numpy 1 cannot run with numpy 2, nor one built for a newer numpy with an older.",
        says(
            r"numpy\.\w+ size changed, may indicate binary incompatibility",
            r"compiled using NumPy 1\.x cannot be run",
            r"compiled against (?:API|ABI) version",
            r"numpy\._?core\.(?:multiarray|umath) failed to import",
            r"_ARRAY_API not found",
            r"RuntimeError: Numpy is not available",
        ),
        "ValueError: numpy.dtype size changed, may indicate binary incompatibility. Expected 96 from C "
        "header, got 88 from PyObject",
        (
            native.UPGRADE_EXTENSION,
            native.command(
                "numpy-1", "Go back to numpy 1, if the package has no newer build", 'pip install "numpy<2"'
            ),
        ),
    ),
    Entry(
        "old-libstdcxx",
        "library-mismatch",
        Depth.CAUSE,
        "The C++ runtime that is loaded is older than a library needs",
        "A process has one libstdc++: the first that any import loads. It may be the system's or conda's.",
        says(r"\b(?:GLIBCXX|CXXABI)_[\d.]+\W{0,2} not (?:found|defined)", r"undefined symbol: _Z\w{0,4}St\d"),
        "ImportError: /lib64/libstdc++.so.6: version `GLIBCXX_3.4.29' not found (required by _core.so)",
        (
            native.command(
                "newer-libstdcxx",
                "Install a newer libstdc++, and load it first",
                'conda install -c conda-forge libstdcxx-ng && export LD_PRELOAD="$CONDA_PREFIX/lib/libstdc++.so.6"',
            ),
        ),
    ),
    Entry(
        "built-for-another-system",
        "library-mismatch",
        Depth.CAUSE,
        "A library was built for a newer system or another processor",
        "It needs a newer glibc, another architecture or another Python than this one.",
        says(
            r"GLIBC_[\d.]+\W{0,2} not found",
            r"but is an incompatible architecture",
            r"wrong ELF class",
            r"undefined symbol: _?Py[A-Z_]",
            r"Python version mismatch: module was compiled",
        ),
        "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found (required by _kernels.so)",
        (
            native.command(
                "build-here",
                "Build the package on this machine",
                "pip install --force-reinstall --no-deps --no-binary :all: PACKAGE",
            ),
        ),
    ),
    Entry(
        "gpu-not-in-build",
        "library-mismatch",
        Depth.CAUSE,
        "This build has no code for this GPU",
        "A wheel holds kernels for a range of GPU generations, and this GPU is newer or older than all of them.",
        _wrong_gpu,
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        (*native.MATCHING_BUILD, native.REBUILD.only(native.extension)),
        "If the message names a file of an extension, it is that extension which has to be built for this GPU.",
    ),
    Entry(
        "driver-too-old",
        "library-mismatch",
        Depth.CAUSE,
        "The NVIDIA driver does not fit this CUDA build",
        "The driver is older than the CUDA version that the wheel was built with, or it was upgraded and "
        "the old kernel module is still loaded.",
        either(
            says(
                r"driver version is insufficient",
                r"NVIDIA driver on your system is too old",
                r"PTX was compiled with an unsupported toolchain",
                r"forward compatibility was attempted",
                r"Driver/library version mismatch",
                r"unsupported display driver / cuda driver combination",
                r"not supported in the installed CUDA driver",
            ),
            says(r"device kernel image is invalid", confidence="likely"),
        ),
        "RuntimeError: CUDA error: CUDA driver version is insufficient for CUDA runtime version",
        native.MATCHING_BUILD,
        "Upgrade the driver, or install a build for an older CUDA. If the driver was just upgraded, reboot.",
    ),
    Entry(
        "registered-twice",
        "library-mismatch",
        Depth.ERROR,
        "Two copies of one native library are loaded",
        "Two packages each bring protobuf, LLVM or a set of torch operators, and the second copy fails "
        "when it registers the same names. Which import fails depends on their order.",
        says(
            r"File already exists in database",
            r"Option '[\w-]+' registered more than once",
            r"generic_type: type .{0,80} is already registered",
            r"Only a single TORCH_LIBRARY can be used",
            r"Key already registered with the same priority",
            r"program (?:requires|was compiled against) version .{0,20}of the Protocol Buffer",
        ),
        ": CommandLine Error: Option 'help-list' registered more than once!",
        (native.OTHER_VERSION, native.TORCH_FIRST),
        "Change the order of the imports or the version of one package, or use the two in separate processes.",
    ),
    Entry(
        "symbols-clash",
        "library-mismatch",
        Depth.ERROR,
        "Two copies of one C++ library are loaded, and one called into the other",
        "Each file brings its own copy, with the same symbols. The loader binds a name to the first file that has "
        "it, so a library's call to its own function ran the other's version, on data laid out differently.",
        _calls_another_copy,
        "Program received signal SIGSEGV, Segmentation fault.\n"
        "#0  0x00007f31c2a41b10 in google::protobuf::Arena::Init() () from /env/site-packages/mesh/_core.so\n"
        "#1  0x00007f3188d02f44 in google::protobuf::Message::New() () from /usr/lib/libprotobuf.so.32",
        (native.OTHER_VERSION,),
        "Change the order of the imports, or use the two packages in separate processes. A build that hides its "
        "copy's symbols cures it.",
    ),
    Entry(
        "versions-mixed",
        "library-mismatch",
        Depth.CAUSE,
        "A library found that its parts are of different versions",
        "Two packages each bring HDF5 or Qt, or a module was compiled against one version and loads another. "
        "The library checks for this and aborts.",
        says(
            r"Headers are \d[\d.]+, library is \d",
            r"HDF5 header files used to compile this application do not match",
            r"Cannot mix incompatible Qt library",
        ),
        "Cannot mix incompatible Qt library (5.15.3) with this library (5.15.8)\nAborted (core dumped)",
        (native.NO_LIBRARY_PATH_IF_SET, native.REBUILD),
        "Install the packages that use it from one source. opencv-python-headless brings no Qt.",
    ),
    Entry(
        "second-interpreter",
        "library-mismatch",
        Depth.CAUSE,
        "A compiled module brought a second copy of Python with it",
        "It is linked to another libpython than the interpreter that imports it, and that copy was never started.",
        _second_interpreter,
        ">>> import shapes\nFatal Python error: PyThreadState_Get: no current thread",
        (native.REBUILD,),
        "The module needs no libpython. `ldd` shows which one its file names. `otool -L` shows it on macOS.",
    ),
    Entry(
        "operators-not-loaded",
        "library-mismatch",
        Depth.CONSEQUENCE,
        "An extension's compiled operators are not loaded",
        "The package went on without its compiled part, which failed to load or was built without this "
        "operator. It is usually built for another torch, or for another device.",
        lambda facts: found(
            "likely",
            facts.find(r"'_OpNamespace' (?:'(?!aten|prims)\w+' )?object has no attribute"),
            facts.text.mentions(r"undefined symbol: ", r"cannot open shared object file"),
        ),
        "AttributeError: '_OpNamespace' 'fused_ops' object has no attribute 'rotary'",
        (native.REBUILD, native.REINSTALL_TORCH),
        "Import the compiled module by itself, such as `import PACKAGE._C`, to see why it does not load.",
    ),
    Entry(
        "library-not-loaded",
        "library-mismatch",
        Depth.ERROR,
        "A native library is missing, or is not the version that was expected",
        "The loader could not find a file or a symbol that a compiled module needs. The module was built "
        "for other versions than those installed, or packages from pip and conda are mixed.",
        says(
            r"(?:Error|libraries): .{0,300}undefined symbol: ",
            r"(?:Error|libraries)[:;] ?.{0,300}cannot open shared object file",
            r"Could not load library lib",
            r"Could not locate \w+\.dll",
            r"Unable to load any of \{lib",
            r"Invalid handle\. Cannot load symbol",
            r"DLL load failed",
            r"WinError (?:126|127|182|193|1114)\]",
            r"Library not loaded: ",
            r"Symbol not found: ",
            r"symbol not found in flat namespace",
            r"relocation error: ",
            r"version [`'][\w.]+' not found \(required by",
            r"Library \S+ is not found or cannot be loaded",
            r"failed to open (?:lib)?nvrtc-builtins",
            r"Inconsistency detected by ld\.so",
            r"\b_dl_\w+: Assertion ",
            r"\b(?:0x)?c0(?:000(?:135|139|142|07b)|6d007[ef])\b",
            confidence="likely",
        ),
        "ImportError: libcudart.so.11.0: cannot open shared object file: No such file or directory",
        (
            native.REBUILD.only(native.extension),
            native.TORCH_FIRST.also(lambda facts: facts.find("libc10", "libtorch")),
        ),
        "Install the package that provides the file or the symbol, in the version that the message names. "
        "`ldd` on the module's file shows which libraries it finds, and where.",
        explains=Explains.MECHANISM,
    ),
)
