"""Finds the versions and environment variables that bear on a crash, without importing any package."""

from __future__ import annotations

import functools
import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.logs import suppress
from ..common.packages import name_pattern
from ..common.processes.procfs import read_text

_ALWAYS_LISTED = (
    r"torch.*|triton|numpy|scipy|pandas|pyarrow|scikit-learn|numba|tensorflow|jax|jaxlib|transformers"
    r"|tokenizers|accelerate|deepspeed|xformers|flash-attn|bitsandbytes|opencv.*|pillow|h5py|mkl|faiss.*"
    r"|lightgbm|xgboost|ipython|ipykernel|ipytriage|nvidia-(?:cudnn|nccl|cublas|cuda-runtime).*|cuda|hip"
)
_DISTRIBUTION = re.compile(r"([\w.]+)-([^-]+)\.dist-info")
_VARIABLES = re.compile(
    r"(CUDA|CUDNN|CUBLAS|NCCL|GLOO|TORCH|PYTORCH|ATEN|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC|HIP|ONEDNN|DNNL)_"
    r"|(LD_LIBRARY_PATH|LD_PRELOAD|PYTHONMALLOC|GLIBC_TUNABLES|TOKENIZERS_PARALLELISM|CONDA_PREFIX"
    r"|RANK|LOCAL_RANK|WORLD_SIZE|SLURM_JOB_ID|KUBERNETES_SERVICE_PORT|COLAB_RELEASE_TAG)$"
)
_SECRET = re.compile(r"KEY|SECRET|PASS|TOKEN(?!IZERS)")


def relevant_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in environ if _VARIABLES.match(name) and not _SECRET.search(name)}


def describe_environment(variables: Mapping[str, str] | None, involved: Sequence[str] = ()) -> dict[str, Any]:
    """`variables` are the child's, if it could be asked. `involved` names packages to list besides the usual ones."""
    is_listed = re.compile("|".join([_ALWAYS_LISTED, *map(name_pattern, involved)])).fullmatch
    versions: dict[str, str | None] = {"torch": None}
    for folder in reversed(sys.path):
        if isinstance(folder, str) and folder.endswith("-packages"):
            with suppress(OSError):
                installed = _installed(folder, os.stat(folder).st_mtime_ns)
                versions.update((name, installed[name]) for name in filter(is_listed, installed))
    for name in ("torch", "numpy"):  # The version in use may not be the one that is installed.
        if isinstance(loaded := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"), str):
            versions[name] = str(loaded)
    chosen = relevant_variables(os.environ) if variables is None else dict(variables)
    return {**_machine(), **versions, "variables": chosen}


@functools.cache
def _machine() -> dict[str, Any]:
    facts = {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()}",
        "machine": platform.machine(),
        "cpus": os.cpu_count(),
    }
    with suppress(AttributeError, ValueError, OSError):
        facts["libc"] = os.confstr("CS_GNU_LIBC_VERSION")
    return facts


@functools.lru_cache(maxsize=32)
def _installed(folder: str, modified: int) -> dict[str, str]:
    """The versions in a site-packages folder. `modified` is there to invalidate the cache after an install."""
    matches = filter(None, map(_DISTRIBUTION.fullmatch, os.listdir(folder)))
    versions = {match[1].lower().replace("_", "-"): match[2] for match in matches}
    build = read_text(os.path.join(folder, "torch", "version.py")) if "torch" in versions else ""
    versions.update(re.findall(r"^(cuda|hip)\b[^=\n]*= *['\"]([^'\"]+)", build, re.MULTILINE))
    return versions
