"""The private parts of IPython's shell, and of its kernel, that running a cell needs on either back end."""

import contextlib
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from .checks import UnsupportedVersionError, private, require


@dataclass(frozen=True)
class PrivateMethod:
    """A private method that ipytriage calls or replaces. Each use checks that it is still there."""

    library: str
    name: str

    def of(self, owner: object) -> Any:
        return private(self.library, owner, self.name)

    def replace(self, owner: object, replacement: object) -> None:
        require(self.library, owner, self.name)
        setattr(owner, self.name, replacement)


# The shell sends a formatted traceback to the front end with this.
SHOW_TRACEBACK = PrivateMethod("IPython", "_showtraceback")
# `run_line_magic` finds a magic with this, which may bypass `find_line_magic`.
FIND_MAGIC = PrivateMethod("IPython", "_find_with_lazy_load")
# The shell sets `sys.last_value` and its like with this.
RECORD_EXCEPTION = PrivateMethod("IPython", "_get_exc_info")
# The display publisher checks the arguments of `publish` with this.
VALIDATE_DISPLAY = PrivateMethod("IPython", "_validate_data")
# The kernel's `input` and `getpass` both ask the front end with this.
REQUEST_INPUT = PrivateMethod("ipykernel", "_input_request")


def cell_numbers(shell: Any) -> dict[str, int]:
    """Return the shell's own table of the cells' numbers by file name. IPython 7 keeps none."""
    return getattr(shell.compile, "_filename_map", {})


def autoreload_times(shell: Any) -> dict[str, float]:
    """Return when each module was last changed, as autoreload has recorded it."""
    reloader = getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)
    return dict(getattr(reloader, "modules_mtimes", {}))


def prompt_loop() -> Any:
    """Return the event loop in which a terminal's prompt waits, if it has made one."""
    return getattr(sys.modules.get("IPython.core.async_helpers"), "_asyncio_event_loop", None)


def leave_records_to_the_kernel(shell: Any) -> None:
    """Stop a child's shell from keeping a copy of the output, and from giving advice on SystemExit.

    The kernel's shell keeps the history, and gives that advice when it raises the exception again.
    """
    from IPython.core import interactiveshell

    shell._tee = lambda channel: contextlib.nullcontext()  # Only IPython 9 has it.
    warn = private("IPython", interactiveshell, "warn")
    vars(interactiveshell)["warn"] = lambda text, *rest, **named: (
        "To exit" in text or warn(text, *rest, **named)
    )


def resend_widgets(kernel: Any, comms: Collection[str]) -> None:
    """Send the state of these comms' widgets again, so that the front end agrees with the kernel after a rollback."""
    known = kernel.comm_manager.comms
    for name in known.keys() & comms:
        widget = getattr(getattr(known[name], "_msg_callback", None), "__self__", None)
        if widget is not None and hasattr(widget, "send_state"):
            widget.send_state()


def plain_traits(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named traits that hold only built-in data, which any process can unpickle."""
    return {name: value for name in names if _is_plain(value := getattr(owner, name))}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str)


def current_shell() -> Any:
    """Return the shell in which a self-test runs."""
    return sys.modules["IPython"].get_ipython()


def self_test() -> None:
    from ipykernel.comm import Comm
    from IPython.core import async_helpers, interactiveshell

    shell = current_shell()
    SHOW_TRACEBACK.of(shell)
    RECORD_EXCEPTION.of(shell)
    REQUEST_INPUT.of(shell.kernel)
    VALIDATE_DISPLAY.of(shell.display_pub)({"text/plain": ""}, {})
    require("IPython", interactiveshell, "warn")
    require("ipykernel", Comm(primary=False), "_msg_callback")
    if sys.modules["IPython"].version_info >= (8,):
        require("IPython", shell.compile, "_filename_map")
        require("IPython", async_helpers, "_asyncio_event_loop")
    if FIND_MAGIC.of(shell)("line", "who") != shell.find_line_magic("who"):
        raise UnsupportedVersionError.of("IPython", "its magics are found in another way")
