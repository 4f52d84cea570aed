"""The private state of a comm, which is the channel between a widget and the front end."""

import sys
from typing import Any

from .checks import UnsupportedVersionError, require

_STATE = ("_closed", "_msg_callback", "_close_callback")


def state_of(comm: Any) -> tuple[Any, ...]:
    """Whether the comm is closed, and its two callbacks."""
    require("ipykernel", comm, *_STATE)
    return tuple(getattr(comm, name) for name in _STATE)


def set_state(comm: Any, state: tuple[Any, ...]) -> None:
    """Give the comm this state, and let it receive the front end's messages only if it is open."""
    require("ipykernel", comm, *_STATE)
    for name, value in zip(_STATE, state, strict=True):
        setattr(comm, name, value)
    if comm._closed:
        _manager(comm).comms.pop(comm.comm_id, None)
    else:
        _manager(comm).register_comm(comm)


def open_widgets() -> dict[str, Any]:
    """Every open widget, by model id. ipywidgets 8 moved this table from the class to the module."""
    module = sys.modules["ipywidgets.widgets.widget"]
    found: dict[str, Any] = module._instances if hasattr(module, "_instances") else module.Widget.widgets
    return found


def _manager(comm: Any) -> Any:
    kernel: Any = getattr(comm, "kernel", None)
    return kernel.comm_manager if hasattr(kernel, "comm_manager") else sys.modules["comm"].get_comm_manager()


def self_test() -> None:
    import ipywidgets

    widget = ipywidgets.Button()
    comm = widget.comm
    is_known = open_widgets().get(widget.model_id) is widget and not state_of(comm)[0]
    widget.close()
    if not (is_known and state_of(comm)[0]):
        raise UnsupportedVersionError.of("ipywidgets", "its open widgets cannot be told from its closed ones")
