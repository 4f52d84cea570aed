"""The package that a file belongs to, by the name that pip knows it by."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..report import Frame

_INSTALLED = re.compile(r"(?:site|dist)-packages/(?:google/(?=protobuf))?([A-Za-z]\w{0,60})")
# Pastes often show a library's name with no folder, or a path from the package on.
_WELL_KNOWN = {
    "torch": r"\b(?:libtorch|libc10|libcaffe2|libATen|libTH|torch_(?:cpu|cuda|python)\.dll|c10\.dll)|(?:^|/)torch/",
    "tensorflow": r"libtensorflow|_pywrap_tensorflow|^tensorflow/",
    "jaxlib": r"xla_extension|^jaxlib/",
    "numpy": r"_multiarray_umath|^numpy/",
    "pyarrow": r"^(?:lib)?arrow[._]|^pyarrow/",
    "pandas": r"^pandas/",
    "scipy": r"^scipy/",
    "opencv-python": r"^cv2[./]",
    "triton": r"libtriton|^triton/",
}
_DISTRIBUTIONS = {
    "cv2": "opencv-python",
    "pil": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "zmq": "pyzmq",
    "grpc": "grpcio",
    "yaml": "pyyaml",
    "llama-cpp": "llama-cpp-python",
    "paddle": "paddlepaddle",
    "osgeo": "gdal",
    "fitz": "pymupdf",
    "vtkmodules": "vtk",
    "opengl": "pyopengl",
    "faiss": "faiss-cpu",
    "cupy-backends": "cupy",
    "flash-attn-2-cuda": "flash-attn",
    "nvidia": None,  # These are CUDA's libraries, whose versions the framework chooses.
}
# Several distributions can provide one package, as opencv-python and opencv-python-headless do.
_VARIANT = r"(?:[-_](?:headless|cpu|gpu|rocm|macos|binary|nightly|cuda\d+x))?"


def package_of(frame: Frame) -> str | None:
    path = (frame.library or frame.file or "").replace("\\", "/")
    if installed := _INSTALLED.search(path):
        name = installed[1].lower().replace("_", "-").rstrip("-")
        return _DISTRIBUTIONS.get(name, name)
    return next((name for name, signs in _WELL_KNOWN.items() if re.search(signs, path)), None)


def packages_in(frames: Iterable[Frame]) -> list[str]:
    places = {frame.library or frame.file: frame for frame in frames}
    return list(dict.fromkeys(filter(None, map(package_of, places.values()))))


def name_pattern(package: str) -> str:
    """A regular expression for the lower-case names of the distributions that provide it."""
    return package.removesuffix("-cpu").replace("-", "[-_]") + _VARIANT
