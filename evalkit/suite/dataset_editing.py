"""Edits to a suite's cases file: adding cases, and marking them as `must_pass`."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.text import format_count, format_list, truncate_line
from evalkit.cases import Case, normalize_column_name, read_cases
from evalkit.cases.attachment import (
    ATTACHMENTS_COLUMN,
    build_attachment_reference,
    rebase_attachment_paths,
)
from evalkit.cases.column_mapping import ColumnMapping, normalize_column_mapping
from evalkit.cases.editing import AppendResult, append_cases, mark_must_pass, revise_cases
from evalkit.cases.feedback import read_feedback
from evalkit.cases.globs import expand_glob
from evalkit.cases.identity import METADATA_COLUMN_PATTERN
from evalkit.cases.loading import read_case_table
from evalkit.errors import ConfigError, DataError
from evalkit.gate.graduate import find_graduating_cases
from evalkit.labels.promotion import Promotion, PromotionTarget
from evalkit.optimization.candidate_review import has_keep_column, select_approved_cases
from evalkit.runner.plan import Plan
from evalkit.storage.history import list_stored_runs
from evalkit.storage.store import Store
from evalkit.tasks.recorded import Recorded
from evalkit.tasks.task import Task

NewCases = str | Path | Mapping[str, Any] | Iterable[Mapping[str, Any]]

_MAX_GRADUATION_RUNS = 100


class _LocatedCase(NamedTuple):
    """A case and the file that contains it.

    Attributes:
        path: The file.
        file_case: The case as that file alone defines it.
        suite_id: Its id in the suite. A default id can differ from the one in `file_case`.
    """

    path: Path
    file_case: Case
    suite_id: str


@dataclass(frozen=True)
class CasesFile:
    """A suite's cases file or glob, with the settings for reading it.

    Attributes:
        path: The file or glob.
        column_mapping: Mapping from evalkit's column names to the file's.
        recorded_column: Name of the column that holds recorded outputs.
    """

    path: Path
    column_mapping: ColumnMapping | None
    recorded_column: str

    def locate_cases(self) -> list[_LocatedCase]:
        """Read every case, with the file that contains it."""
        column_mapping = normalize_column_mapping(self.column_mapping)
        recorded_column = normalize_column_name(self.recorded_column)
        located_cases = [
            _LocatedCase(path, row.cells, row.cells["id"])
            for path in expand_glob(self.path)
            for row in read_case_table(path, column_mapping, recorded_column).rows
        ]
        if len({located.path for located in located_cases}) < 2:
            return located_cases  # with one file, the suite has the same ids
        suite_cases = read_cases(self.path, self.column_mapping, self.recorded_column)
        return [
            located._replace(suite_id=suite_case["id"])
            for located, suite_case in zip(located_cases, suite_cases, strict=True)
        ]


def get_recorded_column(task: Task) -> str:
    """Return the name of the column that holds recorded outputs: the task's, or "output"."""
    return task.column if isinstance(task, Recorded) else "output"


def is_labels_file(source: NewCases) -> bool:
    """Return whether `source` is the path of a `.labels.jsonl` file."""
    return isinstance(source, str | Path) and str(source).endswith(".labels.jsonl")


def add_cases(cases_file: CasesFile, plan: Plan, source: NewCases) -> AppendResult:
    """Append the cases in `source` to the last file that `cases_file` matches. See `Suite.add`."""
    rows: Sequence[Mapping[str, Any]]
    if is_labels_file(source):
        rows = _promote_labels(Path(str(source)), cases_file, plan)
    elif has_keep_column(source) and "keep" not in _get_used_columns(plan):
        rows = select_approved_cases(source)
    elif isinstance(source, str | Path):
        rows = read_feedback(source, cases_file.column_mapping, _get_used_columns(plan))
    else:
        rows = [source] if isinstance(source, Mapping) else list(source)
    _require_columns(rows, _find_required_columns(plan) - {"input"})

    target_path = expand_glob(cases_file.path)[-1]
    is_glob = target_path != cases_file.path
    located_cases = cases_file.locate_cases() if is_glob else []
    other_files_cases = [
        rebase_attachment_paths(target_path.parent, located.file_case, located.path.parent)
        for located in located_cases
        if located.path != target_path
    ]

    def validate_cases(cases: list[Case]) -> None:
        """Reject a case with no applicable scorer or a missing attachment: it stops every run."""
        try:
            replace(plan, cases=cases).with_scorers(plan.scorers)
            for case in cases[len(other_files_cases) :]:
                for path in case.get(ATTACHMENTS_COLUMN, ()):
                    build_attachment_reference(path, target_path.parent, plan.directory)
        except (ConfigError, DataError) as error:
            raise type(error)(f"Nothing was added. {error}") from None

    return append_cases(
        target_path,
        rows,
        cases_file.column_mapping,
        plan.task.columns,
        cases_file.recorded_column,
        validate_cases,
        other_files_cases,
    )


def _get_used_columns(plan: Plan) -> set[str]:
    """Return the columns that the task or a scorer reads."""
    return {*plan.setup.columns, *(name for scorer in plan.scorers for name in scorer.columns)}


def _find_required_columns(plan: Plan) -> set[str]:
    """Return the non-metadata columns that the suite reads and that every existing case has."""
    return {
        name
        for name in {"input", *_get_used_columns(plan)}
        if not METADATA_COLUMN_PATTERN.fullmatch(name)
        and all(case.get(name) is not None for case in plan.cases)
    }


def _require_columns(rows: Sequence[Mapping[str, Any]], required_columns: set[str]) -> None:
    """Raise DataError if a row lacks one of `required_columns`."""
    for row_number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            continue  # `append_cases` reports it
        if missing_columns := sorted(required_columns - set(map(normalize_column_name, row))):
            raise DataError(
                f"Nothing was added. New case {row_number} has no column "
                f"{format_list(missing_columns)}, which the suite reads and every other case has. "
                "Add the column, with a blank value if that is intended."
            )


def _promote_labels(labels_path: Path, cases_file: CasesFile, plan: Plan) -> list[Case]:
    """Convert labels into new cases, and correct the existing cases that the labels contradict.

    Returns:
        The new cases. Those that no scorer applies to are skipped, with a warning.
    """
    paths = expand_glob(cases_file.path)
    required_columns = _find_required_columns(plan)
    target = PromotionTarget(
        task_columns=plan.task.columns,
        used_columns={
            name
            for name in _get_used_columns(plan) | required_columns
            if not METADATA_COLUMN_PATTERN.fullmatch(name)
        },
        required_columns=required_columns,
        column_mapping=normalize_column_mapping(cases_file.column_mapping),
        recorded_column=cases_file.recorded_column if isinstance(plan.task, Recorded) else None,
        cases_directory=paths[-1].parent.resolve(),
    )

    @cache  # attachment paths are relative to the cases file, so each directory needs its own
    def load_promotion(cases_directory: Path) -> Promotion:
        return Promotion(labels_path, replace(target, cases_directory=cases_directory))

    new_cases = load_promotion(target.cases_directory).cases
    for path in paths:
        correct_case = load_promotion(path.parent.resolve()).correct_case
        _correct_expected_outputs(correct_case, replace(cases_file, path=path), plan)
    if skipped_cases := [case for case in new_cases if not _has_applicable_scorer(case, plan)]:
        inputs = [repr(truncate_line(target.build_input_key(case), 40)) for case in skipped_cases]
        warnings.warn(
            f"Skipped {format_count(len(skipped_cases), 'labelled input')} that no scorer can "
            f"check without an expected output: {format_list(inputs)}.",
            stacklevel=4,
        )
    return [case for case in new_cases if _has_applicable_scorer(case, plan)]


def _correct_expected_outputs(
    correct_case: Callable[[Case], Case], cases_file: CasesFile, plan: Plan
) -> None:
    """Rewrite the cases whose expected output is labelled as a failure, and warn about each.

    A case that is left with no applicable scorer is removed, as it would stop every run.
    """

    def correct_or_remove(case: Case) -> Case | None:
        corrected_case = correct_case(case)
        if corrected_case == case or _has_applicable_scorer(corrected_case, plan):
            return corrected_case
        return None

    changes = revise_cases(
        cases_file.path, correct_or_remove, cases_file.column_mapping, cases_file.recorded_column
    )
    for old_case, new_case in changes:
        if new_case is None:
            outcome = "No scorer applies without that output, so the case is removed"
        elif "expected" in new_case:
            outcome = "It now expects an output that is labelled as a pass"
        else:
            outcome = "That expected output is removed"
        warnings.warn(
            f"Case {old_case['id']} expected an output that is labelled as a failure. {outcome}.",
            stacklevel=5,
        )


def _has_applicable_scorer(case: Case, plan: Plan) -> bool:
    """Return whether any of the scorers that `case` selects, by default all, applies to it."""
    scorer_names = case.get("scorers") or [scorer.name for scorer in plan.scorers]
    try:
        return any(
            scorer.is_applicable(case) for scorer in plan.scorers if scorer.name in scorer_names
        )
    except ValueError:
        return True  # the scorer applies, and reports the invalid value when the case is validated


def graduate_cases(
    cases_file: CasesFile, plan: Plan, min_runs: int, min_versions: int, write: bool
) -> str:
    """Mark the cases that have always passed as `must_pass`, and return the diff."""
    recent_runs = list_stored_runs(plan.name, plan.directory)[-_MAX_GRADUATION_RUNS:]
    run_ids = [stored.run.id for stored in recent_runs if stored.run.purpose != "rescore"]
    with Store() as store:
        runs = map(store.load_run, run_ids)  # lazy, so that one run is in memory at a time
        graduated_ids = set(
            find_graduating_cases(
                runs, plan.cases, plan.setup, min_runs=min_runs, min_versions=min_versions
            )
        )
    if not graduated_ids:
        return ""
    case_ids_by_path: dict[Path, list[str]] = {}
    for located in cases_file.locate_cases():
        if located.suite_id in graduated_ids:
            case_ids_by_path.setdefault(located.path, []).append(located.file_case["id"])
    return "".join(
        mark_must_pass(path, case_ids, cases_file.column_mapping, write, cases_file.recorded_column)
        for path, case_ids in case_ids_by_path.items()
    )
