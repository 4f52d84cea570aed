"""Starts an ipykernel or a terminal IPython in a new interpreter, configured like that of another process."""

from __future__ import annotations

import os
import pickle
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..common.logs import suppress
from .checks import UnsupportedVersionError, require
from .ipython_shell import current_shell

# The connection, the banner and the start-up code belong to the first process. The caller loads the extensions.
_SKIPPED = (
    *("load_config_file", "init_banner", "init_gui_pylab", "init_extensions", "init_code"),
    *("init_poller", "init_heartbeat", "write_connection_file", "log_connection_info"),
)
_CONNECTION = (
    *("connection_file", "connection_dir", "transport", "ip"),
    *(f"{name}_port" for name in ("shell", "iopub", "stdin", "control", "hb")),
)
_SESSION = ("key", "signature_scheme", "session", "username")


def application_of(shell: Any) -> Any:
    """Return the application that owns the shell, or None if the shell is embedded in another program."""
    from IPython.core.shellapp import InteractiveShellApp

    app = getattr(shell, "kernel", shell).parent
    return app if isinstance(app, InteractiveShellApp) and app.shell is shell else None


@dataclass(frozen=True)
class Application:
    kind: Any
    # Each value is pickled by itself, so that one which cannot be pickled does not lose the rest.
    config: dict[str, dict[str, bytes]]
    kernel_kind: Any = None
    ident: str = ""
    connection: dict[str, Any] = field(default_factory=dict)
    session: dict[str, Any] = field(default_factory=dict)
    cell_folder: str | None = None

    @classmethod
    def of(cls, shell: Any) -> Application:
        app = application_of(shell)
        require("IPython", app, "load_config_file", "init_extensions", "init_code")
        config = {
            name: _pickled(section) for name, section in app.config.items() if isinstance(section, dict)
        }
        config.setdefault("HistoryManager", {})["hist_file"] = pickle.dumps(shell.history_manager.hist_file)
        if (kernel := getattr(shell, "kernel", None)) is None:
            return cls(_importable(type(app)), config)
        require(
            "ipykernel", app, "init_connection_file", "init_heartbeat", "write_connection_file", *_CONNECTION
        )
        compiler = sys.modules.get("ipykernel.compiler")
        return cls(
            _importable(type(app)),
            config,
            _importable(type(kernel)),
            kernel.ident,
            {name: getattr(app, name) for name in _CONNECTION},
            {name: getattr(kernel.session, name) for name in _SESSION},
            compiler.get_tmp_directory() if compiler else None,
        )

    def run(self, started: Callable[[Any], None]) -> None:
        """Run the application until the user leaves. `started` is given the shell before any request or prompt.

        A kernel listens on private sockets until `started` has replaced them with the link to the proxy.
        """
        app = self._initialise()
        if self.kernel_kind is None:
            started(app.shell)
            app.shell.mainloop()
            return
        from tornado.ioloop import IOLoop

        IOLoop.current().add_callback(started, app.shell)
        app.start()

    def take_identity(self, shell: Any) -> None:
        """Make the kernel sign its messages, and name its cells' files, as the first process did."""
        if self.kernel_kind is None:
            return
        kernel = shell.kernel
        kernel.ident = self.ident
        for owner, values in ((kernel.parent, self.connection), (kernel.session, self.session)):
            for name, value in values.items():
                setattr(owner, name, value)
        if self.cell_folder:
            vars(sys.modules["ipykernel.compiler"])["get_tmp_directory"] = lambda: self.cell_folder

    def _initialise(self) -> Any:
        from IPython.core.history import HistoryManager
        from traitlets.config import Config

        app = self.kind.instance(config=Config({name: _unpickled(one) for name, one in self.config.items()}))

        def listen_in_private() -> None:
            app.kernel_class, app.transport = self.kernel_kind, "ipc"
            app.ip = f"@ipytriage-{secrets.token_hex(8)}"  # An abstract address leaves no file behind.
            app.session.key = secrets.token_hex(32).encode()
            for port, name in enumerate(_CONNECTION[4:], 1):
                setattr(app, name, port)

        vars(app).update(
            dict.fromkeys(_SKIPPED, lambda *_, **__: None), init_connection_file=listen_in_private
        )
        environment, new_session = dict(os.environ), HistoryManager.new_session
        HistoryManager.new_session = lambda *_: None  # type: ignore[method-assign]
        try:
            app.initialize([])
        finally:
            HistoryManager.new_session = new_session  # type: ignore[method-assign]
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        return app


def _importable(kind: type) -> type:
    return next(
        base for base in kind.__mro__ if base.__module__ != "__main__" and "<" not in base.__qualname__
    )


def _pickled(section: dict[str, Any]) -> dict[str, bytes]:
    found = {}
    for name, value in section.items():
        with suppress(Exception):  # A configuration file can set anything.
            found[name] = pickle.dumps(value)
    return found


def _unpickled(section: dict[str, bytes]) -> dict[str, Any]:
    found = {}
    for name, value in section.items():
        with suppress(Exception):
            found[name] = pickle.loads(value)
    return found


def self_test() -> None:
    shell = current_shell()
    described = pickle.loads(pickle.dumps(Application.of(shell)))
    if described.session["key"] != shell.kernel.session.key:
        raise UnsupportedVersionError.of("ipykernel", "its session's key cannot be passed on")
