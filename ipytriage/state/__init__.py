"""What goes to a fresh child and what comes back.

    kernel                                                  child
    depart() numbers each object that ── KernelSide.pack() ──> arrive() makes them, and returns a ChildSide
             the cell can reach                                                │ (the cell runs)
    KernelSide.commit() <── new objects by value, known ones by number, ── ChildSide.changes()
                            and new contents for those that changed

`graph` does the walk, and `handlers/` says how each sort of object is taken apart, made and patched. `message`
encodes the parts, and `decode` makes objects of them again. `process/` carries the settings that no variable
leads to. docs/state.md lists what travels.
"""

from .child_side import ChildSide, arrive
from .cuda import (
    cuda_context_is_dead,
    cuda_fork_hazard,
    is_sticky_cuda_error,
    pending_cuda_error,
    sending_from,
)
from .kernel_side import KernelSide, Returned, depart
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
    "arrive",
    "cuda_context_is_dead",
    "cuda_fork_hazard",
    "depart",
    "instance_attributes",
    "is_sticky_cuda_error",
    "pending_cuda_error",
    "restore_random",
    "save_random",
    "sending_from",
]
