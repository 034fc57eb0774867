"""`Report`, through which a report notebook loads and displays saved results."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.files import get_bundled_path
from evalkit.errors import ConfigError, format_suggestion
from evalkit.gate.stored_checks import load_decision
from evalkit.reporting.report_data import ReportData, build_report_data, read_report_data
from evalkit.reporting.report_writer import ReportOptions, write_report
from evalkit.results.check import Check
from evalkit.results.run import Run, load_run
from evalkit.storage.history import build_history_frame, resolve_run_reference

if TYPE_CHECKING:
    import pandas as pd


class Report:
    """The saved results that a report notebook displays, as returned by `ek.load_report`.

    Args:
        data: The contents of a report's data file.

    Attributes:
        run: The `Run` that the report is about.
        check: The gate's `Check` of that run. None if the run was not a check.
        agreements: The `Agreement` of each scorer that has labels, by scorer name.
        history: DataFrame of the suite's runs up to this one.
    """

    def __init__(self, data: ReportData) -> None:
        self._data = data
        self.run = Run(data.run)
        self.check = Check(data.check) if data.check else None
        self.agreements = {agreement.scorer: agreement for agreement in data.agreements}

    @classmethod
    def example(cls) -> Self:
        """Load the bundled example report, without running or storing anything.

        Returns:
            The report of a prompt edit that made the example suite regress.
        """
        path = get_bundled_path("reports/example/support-triage.report.json.gz")
        return cls(read_report_data(path))

    @property
    def history(self) -> pd.DataFrame:
        """The suite's last 60 full runs up to this one, in the columns of `ek.list_runs()`."""
        return build_history_frame(self._data.history)

    def show(self, section: str, rows: int | None = None) -> None:
        """Display one section of the report in a notebook. An empty section displays nothing.

        Args:
            section: "verdict", "categories", "prompt", "flipped", "judge", "trend", "cases" or
                "provenance". "flipped" is "cases" restricted to the cases that changed.
            rows: Maximum number of rows in the section's table. "flipped" and "cases" always
                include the cases that made the check fail. Default: depends on the section.

        Raises:
            ConfigError: If `section` is unknown, or `rows` is not a positive integer.
        """
        from IPython.display import display

        from evalkit.display.theme import to_mime_bundle
        from evalkit.reporting.sections import SECTION_RENDERERS

        if section not in SECTION_RENDERERS:
            suggestion = format_suggestion(section, SECTION_RENDERERS)
            raise ConfigError(f"A report has no section {section!r}. {suggestion}")
        if rows is not None and not (isinstance(rows, int) and rows > 0):
            raise ConfigError(f"rows must be a positive integer, not {rows!r}.")
        render = SECTION_RENDERERS[section]
        parts = render(self._data) if rows is None else render(self._data, rows)
        for part in parts:
            display(to_mime_bundle(part), raw=True)  # type: ignore[no-untyped-call]

    @document_options(ReportOptions)
    def write(self, dir: str | Path = "reports", **options: Unpack[ReportOptions]) -> Path:
        """Write the report as HTML, together with its executed notebook and its data file.

        Args:
            dir: The output directory.
            **options: The report options below.

        Returns:
            The path of the HTML file.

        Raises:
            ReportError: If an option or the template is invalid, or the notebook fails.
        """
        return write_report(self._data, dir, **options)

    def __repr__(self) -> str:
        subject = self.run if self.check is None else self.check
        return f"<Report of {subject!r}>"


def load_report(source: str | Path | None = None) -> Report:
    """Load a report from a data file or from the store, without running anything.

    Args:
        source: The path of a `.report.json.gz` file, a run id, or a suite's name or path, which
            selects that suite's latest run. Default: the latest run of any suite.

    Returns:
        The report.

    Raises:
        StoreError: If no stored run matches `source`.
        DataError: If the data file cannot be read.
    """
    return Report(load_report_data(source))


def load_report_data(source: str | Path | None) -> ReportData:
    """Load the data of the report that `source` identifies. See `load_report`."""
    if source and Path(source).name.endswith(".gz"):
        return read_report_data(Path(source))
    run_id = resolve_run_reference(str(source or ""))
    decision = load_decision(run_id)
    run = decision.run if decision else load_run(run_id).record
    return build_report_data(run, decision)
