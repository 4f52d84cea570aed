"""The child's side: run one cell in an IPython shell whose every output goes to the kernel."""

from .magics import is_for_the_kernel
from .main import serve_copy, serve_fresh
from .shell import make_shell

__all__ = ["is_for_the_kernel", "make_shell", "serve_copy", "serve_fresh"]
