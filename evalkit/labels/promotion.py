"""Converting labelled outputs, such as production logs, to cases."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit._utils.text import format_list, to_text
from evalkit.cases import Case
from evalkit.cases.attachment import rebase_attachment_paths
from evalkit.cases.column_mapping import ColumnMapping, get_cell_value
from evalkit.cases.feedback import find_input_column
from evalkit.cases.identity import canonicalize_value, format_input_line
from evalkit.errors import DataError
from evalkit.labels.label_file import Label, LabelFile, get_labels_path
from evalkit.labels.sampling import compute_item_key
from evalkit.storage.store import Store


@dataclass(frozen=True)
class PromotionTarget:
    """The requirements of the suite that receives the new cases.

    Attributes:
        task_columns: The columns that its task reads. Their values identify a case.
        used_columns: The columns that its task and scorers read, except for expected values.
        required_columns: The used columns that every case must have.
        column_mapping: The suite's mapping from case columns to the columns of its cases file.
        recorded_column: The column for outputs, if the suite scores recorded outputs.
        cases_directory: The directory of its cases file. Attachment paths are relative to it.
    """

    task_columns: Collection[str]
    used_columns: set[str]
    required_columns: set[str]
    column_mapping: ColumnMapping
    recorded_column: str | None
    cases_directory: Path

    def build_input_key(self, case: Case) -> str:
        """Return a key that is equal for cases that give the task the same input."""
        return format_input_line(case, self.task_columns)


class Promotion:
    """The cases that a label file yields for a target suite.

    The latest passed output of an input becomes its `expected`. An output that any labeller failed
    is never used as `expected`.

    Attributes:
        cases: One case per labelled input, with the labels' notes and without the log's own ID.
    """

    def __init__(self, path: Path, target: PromotionTarget) -> None:
        self._target = target
        labels = _load_labels(path)
        rows_by_key = _build_case_rows(path, labels, target)
        self._labels_by_input: dict[str, list[Label]] = {}
        for label in labels:
            input_key = target.build_input_key(rows_by_key[label.item])
            self._labels_by_input.setdefault(input_key, []).append(label)
        self.cases = [
            self._build_case(rows_by_key[input_labels[0].item], input_labels)
            for input_labels in self._labels_by_input.values()
        ]

    def correct_case(self, case: Case) -> Case:
        """Return an existing case, updated from its labels only if they fail its `expected`."""
        labels = self._labels_by_input.get(self._target.build_input_key(case), [])
        return _apply_labels(case, labels) if _expects_failed_output(case, labels) else case

    def _build_case(self, row: Case, labels: list[Label]) -> Case:
        """Build a new case from one input's columns and labels."""
        case = _apply_labels(row, labels)
        if self._target.recorded_column:
            case[self._target.recorded_column] = _select_output(labels)
        return case


def build_example_case(path: Path, recorded_column: str) -> Case:
    """Build one case that has every column that the label file at `path` can supply."""
    labels = _load_labels(path)
    stored_cases = _load_stored_cases(path, {label.item for label in labels})
    example: Case = {}
    for label in labels:
        row = stored_cases.get(label.item, {}) | label.case
        row["input"] = row.get(find_input_column(row, label.output))
        example |= {name: value for name, value in row.items() if value is not None}
    output = _select_output(labels)
    return example | {"expected": output, recorded_column: output}


def _load_labels(path: Path) -> list[Label]:
    """Load a file's labels, oldest first. Raise `DataError` if it is missing or empty."""
    if not path.exists():
        raise DataError(f"{path}: there is no such file.")
    labels = LabelFile(path).read_labels()
    if not labels:
        raise DataError(f"{path}: it holds no labels.")
    return sorted(labels, key=lambda label: label.at)


def _apply_labels(case: Case, labels: list[Label]) -> Case:
    """Return a copy of `case` with `expected` set or removed, and new label notes appended."""
    case = dict(case)
    if _filter_passed_labels(labels):
        case["expected"] = _select_output(labels)
    elif _expects_failed_output(case, labels):
        del case["expected"]
    for label in labels:
        notes = to_text(case.get("notes"))
        # The delimiters make this match a whole note instead of a substring of one.
        if label.note and f"; {label.note};" not in f"; {notes};":
            case["notes"] = f"{notes}; {label.note}" if notes else label.note
    return case


def _collect_failed_outputs(labels: list[Label]) -> set[str]:
    """Return the canonical form of every output that a labeller failed."""
    return {canonicalize_value(label.output) for label in labels if not label.passed}


def _filter_passed_labels(labels: list[Label]) -> list[Label]:
    """Select the labels whose output no labeller failed."""
    failed_outputs = _collect_failed_outputs(labels)
    return [label for label in labels if canonicalize_value(label.output) not in failed_outputs]


def _expects_failed_output(case: Case, labels: list[Label]) -> bool:
    """Return whether the case's `expected` is an output that a labeller failed."""
    expected = case.get("expected")
    return expected is not None and canonicalize_value(expected) in _collect_failed_outputs(labels)


def _select_output(labels: list[Label]) -> Any:
    """Return the latest output that nobody failed, else the latest one, decoded if structured."""
    label = (_filter_passed_labels(labels) or labels)[-1]
    return json.loads(label.output) if label.structured else label.output


def _build_case_rows(path: Path, labels: list[Label], target: PromotionTarget) -> dict[str, Case]:
    """Return each labelled output's case columns, by item key, renamed as `target` reads them.

    Raises:
        DataError: If a required column is in neither the labels nor the stored runs.
    """
    outputs_by_key = {label.item: label.output for label in labels}
    label_cases: dict[str, Case] = {}
    for label in labels:  # each scorer's label stores only the columns that the scorer reads
        label_cases.setdefault(label.item, {}).update(label.case)
    # Columns that nothing read, such as a user ID, are only in the stored run.
    incomplete_keys = {
        key for key, case in label_cases.items() if target.used_columns - case.keys()
    }
    stored_cases = _load_stored_cases(path, incomplete_keys) if incomplete_keys else {}

    rows = {}
    for key, label_case in label_cases.items():
        source_row = stored_cases.get(key, {}) | label_case
        input_column = find_input_column(source_row, outputs_by_key[key])
        row = _extract_used_columns(source_row, input_column, target)
        if missing_columns := sorted(target.required_columns - row.keys()):
            raise DataError(
                f"{path}: nothing was added. The suite reads the column "
                f"{format_list(missing_columns)}, but case {label_case['id']} has only "
                f"{format_list(sorted(source_row), 12)}, in its label and in the stored runs. "
                "Run the log again with that column."
            )
        excluded_columns = {"id", input_column, *target.column_mapping.values()}
        for name, value in label_case.items():
            if name not in excluded_columns and value is not None:
                row[name] = value
        rows[key] = rebase_attachment_paths(target.cases_directory, row, path.parent.resolve())
    return rows


def _extract_used_columns(row: Case, input_column: str, target: PromotionTarget) -> Case:
    """Extract the columns that `target` reads from a log row, under `target`'s names for them."""
    columns = {}
    for name in sorted(target.used_columns, key=lambda name: (name != "input", name)):
        if name in row:
            columns[name] = row[name]
        elif (mapped_value := get_cell_value(row, target.column_mapping.get(name))) is not None:
            columns[name] = mapped_value
        elif name == "input" and input_column in row:
            columns[name] = row[input_column]
    return columns


def _load_stored_cases(labels_path: Path, item_keys: set[str]) -> dict[str, Case]:
    """Load the complete case of each item key from the latest stored run that has the output.

    Only runs of the label file's suite are searched. Keys that no run has are omitted.
    """
    cases_by_key: dict[str, Case] = {}
    with Store() as store:
        for entry in reversed(store.list_runs(None)):
            if len(cases_by_key) == len(item_keys):
                break
            if get_labels_path("", entry.run.suite).name != labels_path.name:
                continue
            run = store.load_run(entry.run.id)
            null_columns = dict.fromkeys(set[str]().union(*run.cases))
            cases_by_id = {case["id"]: case for case in run.cases}
            for trial in run.trials:
                key = compute_item_key(trial)
                if key in item_keys:
                    cases_by_key.setdefault(key, null_columns | cases_by_id[trial.case_id])
    return cases_by_key
