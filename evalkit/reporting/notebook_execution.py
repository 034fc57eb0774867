"""Validation and execution of a report's template notebook, with papermill."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import nbformat
import papermill
import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode

from evalkit._utils.files import write_text_atomically
from evalkit._utils.redaction import format_error, redact_text
from evalkit.display.markup import add_inline_styles
from evalkit.errors import ReportError, format_suggestion
from evalkit.reporting.case_table import PACKED_ROWS_PATTERN
from evalkit.storage.paths import get_store_directory

_KERNEL_SPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
_CELL_TIMEOUT_S = 600
_MAX_SOCKET_SUFFIX_BYTES = 3  # jupyter_client appends "-<number>" to the path of each socket


def read_template(path: Path, parameters: Mapping[str, Any]) -> NotebookNode:
    """Read a template notebook, and set its kernel to Python.

    Raises:
        ReportError: The file is not a notebook, or its `parameters` cell does not declare `data`
            and every key of `parameters`.
    """
    try:
        notebook = _parse_notebook(path.read_text("utf-8-sig"))
        notebook.metadata.kernelspec = _KERNEL_SPEC
        declared_parameters = papermill.inspect_notebook(notebook)
    except Exception as error:  # nbformat raises many exception types for JSON of another shape
        raise ReportError(f"{path} cannot be read as a notebook. {format_error(error)}") from error
    if "data" not in declared_parameters:
        raise ReportError(
            f"{path} needs a cell tagged `parameters` that sets `data = None`. evalkit sets `data` "
            "to the path of the report's data file, which `ek.load_report(data)` opens."
        )
    valid_names = declared_parameters.keys() - {"data"}
    if unknown_names := parameters.keys() - valid_names:
        name = unknown_names.pop()
        suggestion = format_suggestion(name, valid_names)
        raise ReportError(f"{path.name} takes no parameter {name!r}. {suggestion}")
    return notebook


def normalize_parameters(parameters: Mapping[str, Any]) -> Any:
    """Convert template parameters to JSON types: paths to strings, and tuples to lists.

    papermill would otherwise pass the `str()` of any value that is not of a JSON type.

    Raises:
        ReportError: A value cannot be converted.
    """
    try:
        return json.loads(json.dumps(dict(parameters), default=os.fspath))
    except (TypeError, ValueError) as error:
        raise ReportError(f"A report's parameters must be JSON values or paths: {error}.") from None


def execute_template(
    template: NotebookNode, parameters: Mapping[str, Any], output_path: Path
) -> NotebookNode:
    """Execute `template` on this interpreter, in the directory of `output_path`.

    The executed notebook is redacted and written to `output_path`, even if a cell fails.

    Returns:
        The executed notebook, without the inline styles that are added to the file.

    Raises:
        ReportError: The kernel failed, or a cell raised an exception or exited.
    """
    failure_message = None
    with tempfile.TemporaryDirectory(prefix="evalkit-") as temp_directory:
        temp_path = Path(temp_directory, "report.ipynb")
        try:
            papermill.execute_notebook(
                template,
                str(temp_path).replace("{", "{{").replace("}", "}}"),  # used as a format string
                parameters,
                progress_bar=False,
                request_save_on_cell_execute=False,
                execution_timeout=_CELL_TIMEOUT_S,
                kernel_manager_class=_create_kernel_manager_class(Path(temp_directory)),
                # Sets the kernel's working directory. `cwd` would also change this process's.
                resources={"metadata": {"path": str(output_path.parent)}},
            )
        except papermill.PapermillExecutionError as error:
            failure_message = f"Cell {error.exec_count} raised {error.ename}: {error.evalue}"
        except (RuntimeError, TimeoutError, OSError) as error:
            raise ReportError(f"The report's kernel failed. {format_error(error)}") from error
        notebook = _parse_notebook(_redact_notebook_json(temp_path.read_text("utf-8")))
    for key in ("input_path", "output_path"):
        notebook.metadata.papermill.pop(key, None)
    _write_notebook(notebook, output_path)
    # papermill treats `sys.exit(0)` as success, although it leaves the report incomplete.
    has_error_output = any(output.output_type == "error" for output in _iter_outputs(notebook))
    if failure_message is None and has_error_output:
        failure_message = "A cell exited before the end"
    if failure_message:
        message = f"The report failed. {failure_message.rstrip('.')}. See {output_path}."
        raise ReportError(redact_text(message))
    return notebook


def _parse_notebook(notebook_json: str) -> NotebookNode:
    notebook: NotebookNode = nbformat.reads(notebook_json, as_version=4)  # type: ignore[no-untyped-call]
    return notebook


def _redact_notebook_json(notebook_json: str) -> str:
    """Redact credentials everywhere except in the case table's packed rows.

    Those were redacted before they were encoded, and base64 can match a key's pattern by chance.
    """
    segments = PACKED_ROWS_PATTERN.split(notebook_json)  # odd indexes hold the packed rows
    segments[::2] = map(redact_text, segments[::2])
    return "".join(segments)


def _write_notebook(notebook: NotebookNode, path: Path) -> None:
    """Write a copy of `notebook` whose HTML outputs have inline styles.

    Jupyter does not trust a notebook that was executed elsewhere, and removes its style sheets.
    """
    notebook = copy.deepcopy(notebook)
    for output in _iter_outputs(notebook):
        if html := output.get("data", {}).get("text/html"):
            output.data["text/html"] = add_inline_styles(html)
    write_text_atomically(path, nbformat.writes(notebook))  # type: ignore[no-untyped-call]


def _iter_outputs(notebook: NotebookNode) -> Iterator[Any]:
    for cell in notebook.cells:
        yield from cell.get("outputs", ())


def _create_kernel_manager_class(socket_directory: Path) -> type[AsyncKernelManager]:
    """Create a kernel manager class that starts this interpreter with the current run store.

    The kernel listens on Unix sockets in `socket_directory`. It uses loopback TCP instead on
    Windows, or if that path is too long for a socket.
    """
    socket_prefix = str(socket_directory / "kernel")
    socket_path_bytes = len(os.fsencode(socket_prefix)) + _MAX_SOCKET_SUFFIX_BYTES

    class ReportKernelManager(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            # Without kernel directories, "python3" resolves to this interpreter.
            options["kernel_spec_manager"] = KernelSpecManager(kernel_dirs=[])
            if os.name != "nt" and socket_path_bytes < zmq.IPC_PATH_MAX_LEN:
                options |= {"transport": "ipc", "ip": socket_prefix}
            super().__init__(**options)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            environment = os.environ | {
                "EVALKIT_HOME": str(get_store_directory().resolve()),
                "PLOTLY_RENDERER": "plotly_mimetype",
            }
            # The notebook captures the cells' output, so only the kernel's own log is discarded.
            await super().start_kernel(**options, stdout=DEVNULL, stderr=DEVNULL, env=environment)

    return ReportKernelManager
