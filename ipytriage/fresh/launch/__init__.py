"""Start a child: from a spare interpreter, or as a plain fork."""

from .choice import Choice, foreign_thread
from .descriptors import ChildDescriptors
from .fork import fork_child
from .process import Child
from .spare import Spares

__all__ = ["Child", "ChildDescriptors", "Choice", "Spares", "foreign_thread", "fork_child"]
