"""The reports, summary files and pull request comment that the `check` command writes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from evalkit._utils.files import write_text_atomically
from evalkit._utils.redaction import format_error
from evalkit.cli.output import print_diagnostic, print_line
from evalkit.cli.report_commands import parse_template_parameters
from evalkit.errors import EvalkitError
from evalkit.reporting import FILE_FORMATS
from evalkit.reporting.report_data import build_report_data
from evalkit.reporting.report_writer import ReportOptions, resolve_template, stage_report_data
from evalkit.reporting.summary import Summary
from evalkit.results.check import Check
from evalkit.storage.store import Store


@dataclass
class CheckOutputs:
    """The outputs that the flags of `check` request.

    Attributes:
        report_directory: Directory of the HTML reports, or None to write no report.
        report_options: The reports' template and its parameters.
        should_comment: Whether to post the GitHub comment and job summary.
        paths_by_format: The summary files, by their key in `FILE_FORMATS`.
    """

    report_directory: Path | None
    report_options: ReportOptions
    should_comment: bool
    paths_by_format: dict[str, Path]
    _has_failed: bool = False

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        """Remove the output flags from `flags`, and validate them before any trial is paid for."""
        template = flags.pop("template")
        parameters = parse_template_parameters(flags.pop("parameter"))
        outputs = cls(
            report_directory=flags.pop("report"),
            report_options=ReportOptions(template=template, parameters=parameters),
            should_comment=flags.pop("comment"),
            paths_by_format={name: path for name in FILE_FORMATS if (path := flags.pop(name))},
        )
        if outputs.report_directory and (template or parameters):
            resolve_template(outputs.report_options)
        return outputs

    def write_all(self, checks: list[Check], log_to_stderr: bool) -> bool:
        """Write every requested output, continuing after one fails.

        Args:
            checks: The results. Writing reports empties this list, to release their memory.
            log_to_stderr: Whether to print the paths of the reports to stderr, not stdout.

        Returns:
            Whether every requested file was written.
        """
        self._write_summaries([check.summary for check in checks])
        if self.report_directory:
            self._write_reports(self.report_directory, checks, log_to_stderr)
        return not self._has_failed

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        """Print an EvalkitError from the block and record the failure, instead of raising it."""
        try:
            yield
        except EvalkitError as error:
            self._has_failed = True
            print_diagnostic(format_error(error))

    def _write_summaries(self, summaries: list[Summary]) -> None:
        """Write the summary files and post the comment. A failure to post is only a warning."""
        for format_name, path in self.paths_by_format.items():
            with self._record_failure():
                text = import_module(f"evalkit.reporting.{format_name}").render(summaries)
                write_text_atomically(path, text)
                with Store() as store:
                    store.add_output_file(path)
        if self.should_comment:
            from evalkit.reporting.github import publish_summaries

            for warning in publish_summaries(summaries):
                print_diagnostic(warning, "warning")

    def _write_reports(self, directory: Path, checks: list[Check], log_to_stderr: bool) -> None:
        """Write an HTML report for each check, and empty `checks`.

        Every check is staged on disk and released before any report is rendered, so that this
        process and the report's kernel do not both hold the trials in memory.
        """
        suite_counts: Counter[str] = Counter()
        report_writers = []
        with ExitStack() as stack:
            while checks:
                decision = checks.pop(0).decision
                name = decision.run.suite
                suite_counts[name] += 1
                if suite_counts[name] > 1:  # suites with one name must not overwrite each other
                    name = f"{name}-{suite_counts[name]}"
                with self._record_failure():
                    write_report = stack.enter_context(
                        stage_report_data(build_report_data(decision.run, decision))
                    )
                    options = self.report_options | {"name": name}
                    report_writers.append(partial(write_report, directory, options))
                del decision
            for report_writer in report_writers:
                with self._record_failure():
                    print_line(f"Report: {report_writer()}", err=log_to_stderr)
