"""torch's optimisers."""

from dataclasses import dataclass
from typing import Any

from .base import Parts
from .instances import Bare


@dataclass(frozen=True)
class Optimizer(Bare):
    """Its constructor wraps `step` in the class itself, and without that wrapper no step hook is called."""

    def complete(self, obj: Any, contents: Parts) -> None:
        if "_zero_grad_profile_name" in vars(obj):  # A wrapper of another optimiser skips the constructor.
            obj._patch_step_function()
