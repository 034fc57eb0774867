"""Writing of a report's three files: its data, its executed notebook and its HTML page.

A Jupyter kernel loads its own copy of the data. `stage_report_data` and `load_and_write_report`
let the CLI release the first copy before then, so that a large run is not in memory twice.
"""

import filecmp
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypedDict, Unpack

from evalkit._utils.files import (
    get_bundled_path,
    replace_atomically,
    to_safe_file_stem,
    write_text_atomically,
)
from evalkit.errors import ReportError, format_suggestion
from evalkit.reporting.report_data import REPORT_DATA_SUFFIX, ReportData, write_report_data

_DEFAULT_TEMPLATE_PATH = "notebooks/regression_report.ipynb"


class ReportOptions(TypedDict, total=False):
    """Options of every function that writes a report.

    Attributes:
        template: Path of the notebook to execute. Default: the bundled regression report.
        parameters: Values for the variables in the template's cell tagged `parameters`.
        name: Stem of the output files' names. Default: the suite's name.
    """

    template: str | Path | None
    parameters: Mapping[str, Any] | None
    name: str | None


class _StagedData(NamedTuple):
    """A report's data file in a temporary directory, with what is needed to name the report."""

    path: Path
    suite_name: str
    page_title: str


def write_report(
    data: ReportData, output_directory: str | Path, **options: Unpack[ReportOptions]
) -> Path:
    """Write a report's files to `output_directory`, and return the path of its HTML page.

    Raises:
        ReportError: An option is invalid, or the template failed to execute.
    """
    with stage_report_data(data) as write_staged_report:
        return write_staged_report(output_directory, options)


@contextmanager
def stage_report_data(data: ReportData) -> Iterator[Callable[[str | Path, ReportOptions], Path]]:
    """Write `data` to a temporary file, so that the caller can drop its references to it.

    Yields:
        A function of the output directory and the options that writes the report from that file,
        and returns the path of its HTML page. It can be called once.
    """
    with TemporaryDirectory(prefix="evalkit-") as temp_directory:
        staged = _stage_data(data, temp_directory)
        del data  # the suspended generator would otherwise keep it alive
        yield partial(_write_staged_report, lambda: staged)


def load_and_write_report(
    load_data: Callable[[], ReportData],
    output_directory: str | Path,
    **options: Unpack[ReportOptions],
) -> Path:
    """Write the report of the data that `load_data` returns, and return the path of its HTML page.

    `load_data` must be picklable. It runs in a subprocess, concurrently with the validation of the
    template. The subprocess then exits, which releases its memory before the kernel needs as much.
    """
    with (
        TemporaryDirectory(prefix="evalkit-") as temp_directory,
        ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as executor,
    ):
        future = executor.submit(_load_and_stage_data, load_data, temp_directory)
        future.add_done_callback(lambda _: executor.shutdown(wait=False))
        return _write_staged_report(future.result, output_directory, options)


def resolve_template(options: ReportOptions) -> tuple[Path, Any, dict[str, Any]]:
    """Validate `options`, and return the template's path, its notebook and its parameters.

    Raises:
        ReportError: An option is unknown, the template is invalid, or it rejects a parameter.
    """
    from evalkit.reporting.notebook_execution import normalize_parameters, read_template

    if unknown_names := options.keys() - ReportOptions.__optional_keys__:
        name = unknown_names.pop()
        suggestion = format_suggestion(name, ReportOptions.__optional_keys__)
        raise ReportError(f"A report has no option {name!r}. {suggestion}")
    parameters = normalize_parameters(options.get("parameters") or {})
    template_path = Path(options.get("template") or get_bundled_path(_DEFAULT_TEMPLATE_PATH))
    return template_path, read_template(template_path, parameters), parameters


def _load_and_stage_data(load_data: Callable[[], ReportData], directory: str) -> _StagedData:
    return _stage_data(load_data(), directory)


def _stage_data(data: ReportData, directory: str) -> _StagedData:
    """Write `data` to a file in `directory`."""
    path = Path(directory, "data")
    with replace_atomically(path) as temp_path:
        write_report_data(data, temp_path)
    outcome = data.check.verdict if data.check else "run"
    return _StagedData(path, data.run.suite, page_title=f"{data.run.suite}: {outcome}")


def _write_staged_report(
    get_staged_data: Callable[[], _StagedData], output_directory: str | Path, options: ReportOptions
) -> Path:
    """Move the data file to `output_directory`, execute the template, and write the HTML page.

    `get_staged_data` may block, so it is called after the slow import of papermill.

    Returns:
        The path of the HTML page.
    """
    from evalkit.reporting.notebook_execution import execute_template

    template_path, template, parameters = resolve_template(options)
    staged = get_staged_data()
    path_prefix = Path(
        output_directory, to_safe_file_stem(options.get("name") or staged.suite_name)
    )
    html_path = Path(f"{path_prefix}.html")
    notebook_path = Path(f"{path_prefix}.report.ipynb")
    data_path = Path(f"{path_prefix}{REPORT_DATA_SUFFIX}")
    with replace_atomically(data_path) as temp_path:
        shutil.move(staged.path, temp_path)
        # Delete a page of different data now, so that a later failure leaves no stale verdict.
        try:
            if not (data_path.exists() and filecmp.cmp(data_path, temp_path, shallow=False)):
                html_path.unlink(missing_ok=True)
        except OSError as error:
            raise ReportError(f"{html_path} cannot be written: {error.strerror}.") from error
    notebook = execute_template(template, parameters | {"data": data_path.name}, notebook_path)

    # nbconvert is imported after the kernel has exited, which lowers the peak memory use.
    from evalkit.reporting.html_export import render_report_page

    page = render_report_page(notebook, staged.page_title, template_path.parent)
    write_text_atomically(html_path, page)
    return html_path
