"""The environment of `--guard`: allocators that check themselves, and CUDA errors raised where they happen."""

import ctypes
import os
import sys

MALLOC_DEBUG = "libc_malloc_debug.so.0"  # From glibc 2.34, MALLOC_CHECK_ acts only with this preloaded.


def guard_variables() -> dict[str, str]:
    variables = {"PYTHONMALLOC": "malloc_debug", "CUDA_LAUNCH_BLOCKING": "1"}
    if sys.platform == "darwin":
        return variables | {"MallocScribble": "1", "MallocGuardEdges": "1"}
    # The per-thread cache hands blocks out again without checking or perturbing them.
    tunables = _appended("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    variables |= {"MALLOC_CHECK_": "3", "MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": tunables}
    if _has_malloc_debug():
        variables["LD_PRELOAD"] = _appended("LD_PRELOAD", MALLOC_DEBUG)
    return variables


def _appended(name: str, item: str) -> str:
    return ":".join(filter(None, [os.environ.get(name), item]))


def _has_malloc_debug() -> bool:
    """Whether it lies beside the C library. Loading it to find out would change the kernel's allocator."""
    try:
        handle = ctypes.CDLL("libc.so.6")._handle
    except OSError:
        return False
    # A glibc handle points to a `struct link_map`, whose second field is the library's path.
    path = ctypes.c_char_p.from_address(handle + ctypes.sizeof(ctypes.c_void_p)).value or b""
    return os.path.exists(os.path.join(os.path.dirname(os.fsdecode(path)), MALLOC_DEBUG))
