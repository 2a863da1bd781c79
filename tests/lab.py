"""Drives a real JupyterLab in Chromium, for the browser tests and the README's pictures."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import sync_playwright

PATIENCE_MS = 180_000


def find_chromium():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium())


class Tab:
    """A browser page that keeps a list of console errors and of requests to other hosts."""

    def __init__(self, browser, width=1280, height=1000, **options):
        self.page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.errors, self.outside = [], []
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda m: m.type == "error" and self.errors.append(m.text))
        self.page.route(lambda url: urlsplit(url).hostname not in (None, "127.0.0.1"), self._block)

    def _block(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def command(self, name, **arguments):
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => null)"
        self.page.evaluate(script, [name, arguments])

    def run_all(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.ready")
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'"
        )
        self.command("notebook:run-all-cells")
        failures = self.page.evaluate(
            """() => jupyterapp.shell.currentWidget.model.toJSON().cells
                .flatMap((cell) => cell.outputs ?? []).filter((o) => o.output_type === "error")"""
        )
        assert not failures, failures

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.page.wait_for_selector(
            f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


class Lab:
    def __init__(self, folder, url, token):
        self.folder, self.url, self.token = folder, url, token

    def open(self, browser, cells, **options):
        """Opens a new notebook of these cells, each given as source or as an nbformat cell."""
        name = secrets.token_hex(4)
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(c) if isinstance(c, str) else c for c in cells],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        )
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        tab = Tab(browser, **options)
        tab.page.set_default_timeout(PATIENCE_MS)
        tab.page.goto(f"{self.url}lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}")
        tab.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext")
        tab.page.wait_for_selector("#jupyterlab-splash", state="detached")
        tab.page.evaluate("() => jupyterapp.shell.collapseLeft()")
        tab.page.set_default_timeout(30_000)
        return tab


def _address_in(runtime):
    """None until the server, which listens by then, has written all of its file."""
    with contextlib.suppress(StopIteration, json.JSONDecodeError):
        return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]


@contextlib.contextmanager
def jupyterlab(folder: Path):
    """A server on loopback, with its own settings, that asks nothing of the internet."""
    token, runtime = secrets.token_hex(16), folder / "runtime"
    environment = os.environ | {
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_TOKEN": token,
    }
    settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", f"--ServerApp.root_dir={folder}", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_MS / 1000
            while not (url := _address_in(runtime)):
                assert server.poll() is None, (folder / "server.log").read_text()
                assert time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.2)
            yield Lab(folder, url, token)
        finally:
            server.terminate()
            # A thread of the server's can keep it from ever exiting.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
