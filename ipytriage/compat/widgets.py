"""After a rollback, makes the front end's widgets agree with the kernel's again."""

from collections.abc import Collection
from typing import Any


def resend_widgets(kernel: Any, comms: Collection[str]) -> None:
    known = kernel.comm_manager.comms
    for name in known.keys() & comms:
        widget = getattr(known[name]._msg_callback, "__self__", None)
        if widget is not None and hasattr(widget, "send_state"):
            widget.send_state()
