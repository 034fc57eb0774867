"""Start an isolated JupyterLab server on loopback, and drive its notebooks with Playwright."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import nbformat

SETTINGS_BY_PLUGIN = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows the page's colour scheme
    "notebook-extension/tracker": {"windowingMode": "none"},
}
KERNEL_ATTEMPT_COUNT = 4
KERNEL_ATTEMPT_TIMEOUT_MS = 30_000
LOG_TAIL_LINE_COUNT = 40

# `kernel.status` cannot show readiness. JupyterLab ignores the status messages of the
# `kernel_info_request` that it sends on connecting, so the status may stay "unknown" or "starting"
# until something is executed. `done` needs both a shell reply and an IOPub "idle" message.
KERNEL_ROUND_TRIP_SCRIPT = """
    const context = panel.sessionContext;
    const roundTrip = async () => {
        await context.ready;
        const kernel = context.session.kernel;
        if (argument.shouldReconnect) await kernel.reconnect();
        await kernel.requestExecute({ code: "", silent: true, store_history: false }).done;
        return null;
    };
    const timeout = new Promise((resolve) => setTimeout(resolve, argument.timeoutMs, "timeout"));
    const error = await Promise.race([roundTrip().catch(String), timeout]);
    const kernel = context.session?.kernel;
    return error && `${error} (connection: ${kernel?.connectionStatus}, kernel: ${kernel?.status})`;
"""


class JupyterLabServer:
    def __init__(self, root_directory, port, token):
        self.root_directory = root_directory
        self.url = f"http://127.0.0.1:{port}"
        self.token = token
        self.log_path = root_directory / ".lab/log"

    def call_api(self, path, method="GET"):
        """Send a request to the server's REST API, and return the decoded JSON response."""
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", None, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    @contextmanager
    def open_notebook(self, browser, name=None, width=1280, height=1100, **page_options):
        """Yield a driver for the notebook `name`, or for a new one with two empty cells."""
        if name is None:
            name = f"{secrets.token_hex(4)}.ipynb"
            metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            cells = [nbformat.v4.new_code_cell() for _ in range(2)]
            empty_notebook = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
            nbformat.write(empty_notebook, self.root_directory / name)
        page = browser.new_page(viewport={"width": width, "height": height}, **page_options)
        page.set_default_timeout(60_000)
        try:
            yield NotebookDriver(page, f"{self.url}/doc/tree/{name}?token={self.token}", self.url)
        except Exception as error:
            log_lines = self.log_path.read_text(errors="replace").splitlines()
            error.add_note("\n".join(["The server's log ends:", *log_lines[-LOG_TAIL_LINE_COUNT:]]))
            raise
        finally:
            page.close()
            for session in self.call_api("sessions"):
                if session["path"] == name:
                    self.call_api(f"sessions/{session['id']}", "DELETE")


class NotebookDriver:
    """Controls one notebook in a Playwright page.

    Attributes:
        page_errors: The page's uncaught exceptions.
        external_request_urls: URLs requested outside `origin`. These requests are aborted.
        websocket_frames: The WebSocket frames that the page has received.
    """

    def __init__(self, page, url, origin):
        self.page = page
        self.page_errors = []
        self.external_request_urls = []
        self.websocket_frames = []
        page.on("pageerror", lambda error: self.page_errors.append(error))
        page.on(
            "websocket",
            lambda websocket: websocket.on(
                "framereceived", lambda frame: self.websocket_frames.append(frame)
            ),
        )
        page.route(
            lambda request_url: not request_url.startswith(origin), self._abort_external_request
        )
        page.goto(url)
        self._wait_until_ready()

    def _wait_until_ready(self):
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext")
        self._wait_until_kernel_responds()
        self._evaluate_in_panel("await panel.revealed; jupyterapp.shell.collapseLeft()")

    def _abort_external_request(self, route):
        self.external_request_urls.append(route.request.url)
        route.abort()

    def _evaluate_in_panel(self, script, argument=None):
        """Evaluate JavaScript with the notebook `panel` and `argument` in scope."""
        script_prefix = "async (argument) => { const panel = jupyterapp.shell.currentWidget;"
        return self.page.evaluate(f"{script_prefix} {script} }}", argument)

    def _wait_until_kernel_responds(self):
        """Wait until the kernel has executed an empty request. Reconnect after each failure."""
        failures = []
        for _ in range(KERNEL_ATTEMPT_COUNT):
            options = {"shouldReconnect": bool(failures), "timeoutMs": KERNEL_ATTEMPT_TIMEOUT_MS}
            if not (failure := self._evaluate_in_panel(KERNEL_ROUND_TRIP_SCRIPT, options)):
                return
            failures.append(failure)
        raise TimeoutError(f"The kernel did not respond. Attempts: {'; '.join(failures)}")

    def run_cell(self, code, cell_index=0):
        """Execute `code` in a cell, wait until it finishes, and return the output area."""
        self._evaluate_in_panel(
            "panel.content.activeCellIndex = argument[1];"
            "panel.content.activeCell.model.sharedModel.setSource(argument[0]);"
            "await jupyterapp.commands.execute('notebook:run-cell')",
            [code, cell_index],
        )
        output = self.page.locator(".jp-Cell").nth(cell_index).locator(".jp-OutputArea")
        error_output = output.locator("[data-mime-type='application/vnd.jupyter.error']")
        assert not error_output.count(), error_output.inner_text()
        return output

    def run_all_cells(self):
        self._evaluate_in_panel("await jupyterapp.commands.execute('notebook:run-all-cells')")

    def submit_code(self, code):
        """Send `code` to the kernel without waiting for it."""
        self._evaluate_in_panel(
            "panel.sessionContext.session.kernel.requestExecute({ code: argument })", code
        )

    def display_widget(self, code):
        """Execute `code` in the first cell, and return the locator of the widget's panel."""
        panel = self.run_cell(code).locator(".ekw-panel")
        panel.wait_for()
        return panel

    def save_and_reload(self):
        """Save the notebook, and reload the page."""
        self._evaluate_in_panel("await panel.context.save()")
        self.page.reload()
        self._wait_until_ready()

    def restart_kernel(self):
        self._evaluate_in_panel("await panel.sessionContext.restartKernel()")
        self._wait_until_kernel_responds()

    @property
    def cell_types(self):
        return self._evaluate_in_panel(
            "return panel.content.widgets.map((cell) => cell.model.type)"
        )


@contextmanager
def start_jupyterlab(root_directory, **environment):
    """Start JupyterLab in `root_directory`, and yield a `JupyterLabServer`.

    Settings, runtime files and the run store are written to `root_directory / ".lab"`.
    `environment` holds additional environment variables for the server and its kernels.
    """
    for plugin, settings in SETTINGS_BY_PLUGIN.items():
        settings_file = root_directory / f".lab/settings/@jupyterlab/{plugin}.jupyterlab-settings"
        settings_file.parent.mkdir(parents=True, exist_ok=True)
        settings_file.write_text(json.dumps(settings))
    excluded_prefixes = ("ANTHROPIC_", "OPENAI_", "GITHUB_", "SLACK_")
    directory_variables = [
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
        "ANTHROPIC_CONFIG_DIR",
        "EVALKIT_HOME",
    ]
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    server = JupyterLabServer(root_directory, port, secrets.token_hex(16))
    process_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    process_environment |= {
        name: str(root_directory / ".lab" / name.lower()) for name in directory_variables
    }
    process_environment |= {"JUPYTERLAB_SETTINGS_DIR": str(root_directory / ".lab/settings")}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", f"--port={port}", "--port-retries=0", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    process_environment |= {"JUPYTER_TOKEN": server.token, **environment}
    with server.log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, cwd=root_directory, env=process_environment, stdout=log_file, stderr=log_file
        )
    try:
        for _ in range(600):
            assert process.poll() is None, server.log_path.read_text()
            with suppress(OSError):
                server.call_api("status")
                break
            time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        process.wait()
