"""Everything that a report shows, in one file that needs neither the store nor the labels."""

import os
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

from evalkit._utils.redaction import format_error
from evalkit.cases.attachment import get_attachment_references
from evalkit.cases.previews import Preview, build_preview
from evalkit.errors import DataError, EvalkitError, StoreError
from evalkit.gate.decision import Decision
from evalkit.gate.stored_checks import deserialize_decision, serialize_decision
from evalkit.labels import Agreement, compute_run_agreement, list_labelled_scorers
from evalkit.records.run import RunRecord, StoredRun, Trial
from evalkit.reporting.summary import Summary
from evalkit.storage.history import list_full_runs_until
from evalkit.storage.migrations import REPORT_DATA_FORMAT
from evalkit.storage.paths import find_git_root
from evalkit.storage.report_file import read_report_file, write_report_file
from evalkit.storage.serialization import (
    DERIVED_TRIAL_FIELDS,
    derive_trial_fields,
    serialize_trial,
)

REPORT_DATA_SUFFIX = ".report.json.gz"
_MAX_HISTORY_RUNS = 60
_THUMBNAIL_SIZE_PX = 240
_MAX_TOTAL_THUMBNAIL_CHARS = 4_000_000


@dataclass
class ReportData:
    """The content of one report.

    Attributes:
        run: The reported run.
        check: The gate's decision, or None if the run was not a check.
        agreements: The agreement of each labelled scorer with its labels.
        history: The suite's recent runs, ending with this one.
        warnings: Why parts of the report are missing.
        previews: Thumbnails, keyed by the attachment references in the cases.
    """

    run: RunRecord
    check: Decision | None = None
    agreements: list[Agreement] = field(default_factory=list)
    history: list[StoredRun] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    previews: dict[str, Preview] = field(default_factory=dict)

    @cached_property
    def summary(self) -> Summary:
        """The headline, metrics and ordered cases."""
        return Summary.from_decision(self.check) if self.check else Summary(self.run)


def build_report_data(run: RunRecord, check: Decision | None = None) -> ReportData:
    """Collect a run's previews, history and judge agreement.

    An unreadable store or label file becomes a warning, so that the verdict is still reported.
    """
    data = ReportData(run, check)
    if not run.trials:
        return data
    data.previews = _build_previews(data)
    try:
        data.history = list_full_runs_until(run)[-_MAX_HISTORY_RUNS:]
        data.agreements = [
            compute_run_agreement(run, scorer) for scorer in list_labelled_scorers(run)
        ]
    except EvalkitError as error:
        data.warnings.append(f"Part of this report is missing. {format_error(error)}")
    return data


def _build_previews(data: ReportData) -> dict[str, Preview]:
    """Build thumbnails in the report's order of cases, until their total size reaches the limit."""
    references_by_case = {case["id"]: get_attachment_references(case) for case in data.run.cases}
    if not any(references_by_case.values()):
        return {}
    previews: dict[str, Preview] = {}
    total_chars = 0
    for case in data.summary.cases:
        for reference in references_by_case.get(case.case_id, ()):
            if total_chars < _MAX_TOTAL_THUMBNAIL_CHARS and reference not in previews:
                previews[reference] = build_preview(reference, data.run.dir, _THUMBNAIL_SIZE_PX)
                total_chars += len(previews[reference].jpeg)
    return previews


def write_report_data(data: ReportData, path: Path) -> None:
    """Write `data` to `path`, with credentials redacted and the run's directory removed."""
    data = _strip_local_paths(data)
    report = {attribute.name: getattr(data, attribute.name) for attribute in fields(data)}
    trials = [serialize_trial(trial, DERIVED_TRIAL_FIELDS) for trial in data.run.trials]
    report["run"] = vars(data.run) | {"trials": trials}
    report["check"] = data.check and serialize_decision(data.check)
    write_report_file(report, path)


def _strip_local_paths(data: ReportData) -> ReportData:
    """Return a copy of `data` without the runs' directories.

    In the suite's name, the warnings and the gate's messages, paths under the project, the working
    directory or the home directory become relative. Trials are left as they are.
    """
    roots = {
        Path(data.run.dir).resolve().parent,
        Path.cwd(),
        find_git_root(Path.cwd()),
        Path.home(),
    }
    # Reverse order puts a directory before its ancestors.
    prefixes = sorted((f"{root}{os.sep}" for root in roots if root and root.name), reverse=True)

    def strip_prefixes(text: str) -> str:
        for prefix in prefixes:
            text = text.replace(prefix, "")
        return text

    check = data.check
    if check:
        outcomes = [
            replace(outcome, message=strip_prefixes(outcome.message)) for outcome in check.outcomes
        ]
        check = replace(check, outcomes=outcomes, notes=list(map(strip_prefixes, check.notes)))
    return replace(
        data,
        run=replace(data.run, dir=".", suite=strip_prefixes(data.run.suite)),
        check=check,
        history=[replace(stored, run=replace(stored.run, dir=".")) for stored in data.history],
        warnings=list(map(strip_prefixes, data.warnings)),
    )


def read_report_data(path: Path) -> ReportData:
    """Read a report data file of any version.

    Raises:
        DataError: If the file is unreadable, corrupt or from a newer evalkit.
    """
    location = f"{path} cannot be read as a report's data"
    report = read_report_file(path, location)
    with REPORT_DATA_FORMAT.translate_structure_errors(location):
        trials = report["run"].pop("trials")
        check = report.pop("check")
        data = REPORT_DATA_FORMAT.parse_dataclass(ReportData, report, location)
        run = data.run
        fields_by_case = {case["id"]: derive_trial_fields(run, case) for case in run.cases}
        for index, trial in enumerate(trials):
            trial_fields = fields_by_case[trial["case_id"]] | trial
            trial_location = f"{location}: run.trials.{index}"
            run.trials.append(
                REPORT_DATA_FORMAT.parse_dataclass(Trial, trial_fields, trial_location)
            )
        try:
            data.check = check and deserialize_decision(check, run, location)
        except StoreError as error:
            raise DataError(str(error)) from error
    return data
