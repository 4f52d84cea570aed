"""Start a child: from a spare interpreter, or as a plain fork."""

from .choice import Choice, foreign_thread
from .fork import fork_child
from .process import Child
from .spare import Spares
from .wires import Wires

__all__ = ["Child", "Choice", "Spares", "Wires", "foreign_thread", "fork_child"]
