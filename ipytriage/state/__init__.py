"""What goes to a fresh child and what comes back.

1. `start_in_kernel` numbers each object that the cell can reach, and `KernelSide.pack` serializes them.
2. `start_in_child` makes them again, and returns a `ChildSide`. Then the cell runs.
3. `ChildSide.changes` serializes new objects by value, known ones by number, and the contents that changed.
4. `KernelSide.commit` applies these changes to the kernel's own objects.

`graph` does the walk, and `handlers/` says how each sort of object is taken apart, made and patched. `message`
encodes the parts, and `decode` makes objects of them again. `process/` carries the settings that no variable
leads to. docs/state.md lists what travels.
"""

from .child_side import ChildSide, start_in_child
from .cuda import (
    cuda_context_is_dead,
    cuda_fork_hazard,
    is_sticky_cuda_error,
    pending_cuda_error,
    sending_from,
)
from .kernel_side import KernelSide, Returned, start_in_kernel
from .notices import StateNotice
from .origins import instance_attributes
from .packing import PackedMessage
from .process import restore_random, save_random
from .scope import Scope, StateError

__all__ = [
    "ChildSide",
    "KernelSide",
    "PackedMessage",
    "Returned",
    "Scope",
    "StateError",
    "StateNotice",
    "cuda_context_is_dead",
    "cuda_fork_hazard",
    "instance_attributes",
    "is_sticky_cuda_error",
    "pending_cuda_error",
    "restore_random",
    "save_random",
    "sending_from",
    "start_in_child",
    "start_in_kernel",
]
