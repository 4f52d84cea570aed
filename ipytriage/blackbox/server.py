"""A Jupyter Server extension: it adds a dead kernel's exit status to its record, and serves the report."""

import asyncio
import json
from dataclasses import replace
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from .. import views
from ..common.logs import suppress
from ..common.signals import SIGNALS
from ..monitor import Ceiling
from ..report import Notice
from .record import AUTOLOADS, EXIT, SHOWN, Record, dead_records, folder_and_name

_KERNEL_EVENTS = "https://events.jupyter.org/jupyter_server/kernel_actions/v1"
_NOT_LOADED = Notice(
    "not-loaded",
    (),
    "A restarted kernel starts without ipytriage, so protection is off until you run `%load_ext ipytriage` again.",
)


class _KernelWatcher:
    """Watches every kernel that the server starts."""

    def __init__(self, kernels: Any) -> None:
        self.connection_files: dict[str, str] = {}  # The server itself forgets a kernel that stays dead.
        self._kernels, self._ceiling = kernels, Ceiling.find()
        self._oom_kills = self._ceiling.oom_kills()

    async def on_event(self, logger: Any, schema_id: str, data: dict[str, Any]) -> None:
        kernel_id = data.get("kernel_id")
        if data.get("status") != "success" or not kernel_id:
            return
        if data["action"] == "start" and kernel_id in self._kernels:
            manager = self._kernels.get_kernel(kernel_id)
            await asyncio.wrap_future(manager.ready)
            self.connection_files[kernel_id] = manager.connection_file
            self._oom_kills = self._ceiling.oom_kills()
            for event in ("restart", "dead"):
                manager.add_restart_callback(lambda: self._note_death(manager), event)
        elif data["action"] in ("restart", "shutdown"):  # The user asked for this, so it is no crash.
            for record in self.records(kernel_id):
                if record.has(SHOWN) or not record.shows_death:
                    record.remove()

    def records(self, kernel_id: str) -> list[Record]:
        connection = self.connection_files.get(kernel_id)
        return dead_records(*folder_and_name(connection)) if connection else []

    def _note_death(self, manager: Any) -> None:
        """Add the exit status to the record. This runs just before the restart, while the manager still has it."""
        returncode = getattr(getattr(manager.provisioner, "process", None), "returncode", None)
        before, self._oom_kills = self._oom_kills, self._ceiling.oom_kills()
        counted = (
            returncode == -SIGNALS["SIGKILL"].number and before is not None and self._oom_kills is not None
        )
        status = {"returncode": returncode, "oom_killed": self._oom_kills != before if counted else None}
        for record in dead_records(*folder_and_name(manager.connection_file)):
            with suppress(OSError), open(record.path / EXIT, "x", encoding="utf-8") as file:
                json.dump(status, file)


class BlackBoxHandler(APIHandler):
    auth_resource = "kernels"

    def initialize(self, watcher: _KernelWatcher) -> None:
        self._watcher = watcher

    @web.authenticated
    @authorized
    async def get(self, kernel_id: str, _: str | None) -> None:
        records = [one for one in self._watcher.records(kernel_id) if one.shows_death and not one.has(SHOWN)]
        deaths = await asyncio.to_thread(lambda: [death for death in map(_death, records) if death])
        self.finish(json.dumps(deaths))

    @web.authenticated
    @authorized
    def delete(self, kernel_id: str, pid: str | None) -> None:
        """Mark the record as shown. It stays for `%triage` until the kernel loads ipytriage or ends."""
        for record in self._watcher.records(kernel_id):
            if str(record.pid) == pid:
                with suppress(FileNotFoundError):
                    record.mark(SHOWN)
        self.set_status(204)
        self.finish()


def _death(record: Record) -> dict[str, Any] | None:
    """Return the JSON for the `Death` of labextension/src/black-box.ts."""
    report, cell = record.report(), record.cell
    if report is None:
        return None
    if not record.has(AUTOLOADS):
        report = replace(report, notices=(_NOT_LOADED, *report.notices))
    data = {
        "text/plain": views.render_text(report, color=False, width=100),
        "text/html": views.render_html(report),
    }
    return {"id": str(record.pid), "cell_id": cell and cell.id, "source": cell and cell.source, "data": data}


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    watcher = _KernelWatcher(server.kernel_manager)
    server.event_logger.add_listener(schema_id=_KERNEL_EVENTS, listener=watcher.on_event)
    route = url_path_join(server.web_app.settings["base_url"], r"ipytriage/black-box/([\w-]+)(?:/(\d+))?")
    server.web_app.add_handlers(".*$", [(route, BlackBoxHandler, {"watcher": watcher})])
