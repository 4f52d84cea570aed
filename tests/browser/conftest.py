"""A real JupyterLab and Notebook on loopback, and a real Chromium."""

import json
import re
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect, sync_playwright

from ..support.limits import MEMORY_CAP, ROOT, user_environment
from ..support.needs import program

TOKEN = "for-tests"
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
OPTIONS = [
    *("--allow-root", "--no-browser", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={TOKEN}"),
    *("--expose-app-in-browser", "--JupyterNotebookApp.expose_app_in_browser=True"),
    *("--LabApp.extension_manager=readonly", "--LanguageServerManager.autodetect=False"),
]
METADATA = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}
expect.set_options(timeout=60_000)


class Server:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "labextension/prebuilt", folder / "data/labextensions/ipytriage")
        shutil.copytree(ROOT / "labextension/jupyter-config", folder / "config/jupyter_server_config.d")
        for plugin, values in SETTINGS.items():
            path = folder / "config/lab/user-settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        homes = {f"JUPYTER_{name.upper()}_DIR": folder / name for name in ("data", "config", "runtime")}
        command = [
            "prlimit",
            "--core=0",
            f"--data={MEMORY_CAP}",
            sys.executable,
            "-m",
            "jupyterlab",
            *OPTIONS,
        ]
        environment = user_environment(IPYTHONDIR=folder / "ipython", JUPYTER_PREFER_ENV_PATH=0, **homes)
        self.process = subprocess.Popen(
            command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True
        )
        line = next(line for line in self.process.stderr if "http://127.0.0.1:" in line)
        self.url = "http://127.0.0.1:" + line.split("http://127.0.0.1:")[1].split("/")[0]
        with open(folder / "server.log", "w") as log:
            self.drain = subprocess.Popen(["cat"], stdin=self.process.stderr, stdout=log)

    def close(self):
        self.process.terminate()
        self.process.wait()
        self.process.stderr.close()
        self.drain.kill()
        self.drain.wait()


class Notebook:
    def __init__(self, page, server, content, app, trusted):
        """`content` is a whole notebook, or a list of the sources of its cells."""
        self.page, self.server = page, server
        self.path = server.folder / f"n{len(list(server.folder.glob('*.ipynb')))}.ipynb"
        if isinstance(content, list):
            cells = list(map(nbformat.v4.new_code_cell, content))
            content = nbformat.v4.new_notebook(cells=cells, metadata=METADATA)
        nbformat.write(content, self.path)
        if trusted:
            notary = NotebookNotary(data_dir=str(server.folder / "data"))
            notary.sign(content)
            notary.store.close()
        self.cells = page.locator(".jp-Notebook:visible .jp-Cell")
        self.open(app)

    def open(self, app="lab"):
        route = f"lab/workspaces/{self.path.stem}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{self.server.url}/{route}/{self.path.name}?token={TOKEN}")
        context = "window.jupyterapp?.shell.currentWidget?.sessionContext"
        self.page.wait_for_function(f"{context}?.session?.kernel?.status === 'idle'")

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => { void window.jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def start(self, index):
        """Run a cell, without waiting for it."""
        self.page.evaluate(f"window.jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
        self.command("notebook:run-cell")

    def run(self, index):
        """Run a cell that has not run yet, wait for its end, and return it."""
        self.start(index)
        expect(self.cells.nth(index).locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
        return self.cells.nth(index)

    def save(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")

    def source(self, index):
        return self.page.evaluate(
            f"window.jupyterapp.shell.currentWidget.model.cells.get({index}).sharedModel.getSource()"
        )


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    program("chromium", "chromium-browser")
    started = Server(tmp_path_factory.mktemp("lab"))
    yield started
    started.close()


@pytest.fixture(scope="package")
def browser():
    """The tests share one context, so that Chromium fetches and compiles JupyterLab's scripts only once."""
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser")
        context = playwright.chromium.launch(executable_path=path, args=QUIET.split()).new_context(
            viewport={"width": 1280, "height": 1500}, permissions=["clipboard-read", "clipboard-write"]
        )
        context.set_default_timeout(90_000)
        yield context


@pytest.fixture
def open_notebook(server, browser):
    def open_one(content, app="lab", trusted=False):
        return Notebook(browser.new_page(), server, content, app, trusted)

    yield open_one
    for page in browser.pages:
        page.close()
    sessions, token = f"{server.url}/api/sessions", {"token": TOKEN}
    for session in browser.request.get(sessions, params=token).json():
        browser.request.delete(f"{sessions}/{session['id']}", params=token)
    browser.clear_cookies()
