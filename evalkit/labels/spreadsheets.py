"""Exporting a sample as a spreadsheet and importing the labels, for labellers without Jupyter."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit._utils.text import to_text
from evalkit._utils.transcripts import build_transcript_steps
from evalkit.cases import normalize_column_name, parse_bool, read_table_rows, write_table
from evalkit.cases.attachment import ATTACHMENTS_COLUMN
from evalkit.errors import ConfigError, DataError, format_suggestion
from evalkit.labels.grading import amend_label
from evalkit.labels.label_file import (
    Label,
    LabelFile,
    LabelKey,
    get_default_labeller,
    get_labels_path,
)
from evalkit.labels.sampling import Population, PopulationItem, Sample, compute_item_key
from evalkit.records.run import RunRecord, ScorerSetup, Trial, group_by_case

RESERVED_COLUMNS = {"case_id", "input", "output", "passed", "note", "labeller", "rubric", "item"}


def export_labels(
    run: RunRecord, path: str | Path, scorer: str | None = None, *, size: int | None = None
) -> int:
    """Write the labelling widget's sample to a new spreadsheet, and return the number of rows.

    The sheet has empty answer columns, and does not contain the scorer's verdicts.

    Raises:
        DataError: If `path` already exists.
    """
    import pandas as pd

    if Path(path).exists():
        raise DataError(f"{path}: exists already, and may hold labels. Choose another name.")
    population = Population(run, scorer)
    answer_columns = ["passed", *_get_criterion_headers(population).values(), "note", "labeller"]
    case_columns = _select_case_columns(run, population, answer_columns)
    rows = []
    for item in Sample(population, size).items:
        row: dict[str, str | None] = {"case_id": item.trial.case_id, "input": item.input}
        row |= {header: to_text(item.case.get(name)) for header, name in case_columns.items()}
        if steps := build_transcript_steps(population.get_visible_transcript(item)):
            row["transcript"] = "\n".join(f"{speaker}: {text}" for speaker, text in steps)
        row["output"] = item.trial.output
        row |= dict.fromkeys(answer_columns, "")
        if population.setup.rubric or population.setup.criteria:
            row["rubric"] = _format_rubric(population.build_item_setup(item))
        row["item"] = f"{item.key} {population.scorer}"
        rows.append(row)
    write_table(pd.DataFrame(rows), path)
    return len(rows)


def import_labels(
    run: RunRecord, path: str | Path, scorer: str | None = None, labeller: str | None = None
) -> int:
    """Save a spreadsheet's answered rows as labels, and return the number of labels.

    Args:
        run: The run whose outputs were labelled.
        path: Path of the spreadsheet.
        scorer: Name of the scorer. Defaults to the one that the sheet was exported for, else the
            run's only judge, else its only scorer.
        labeller: Name for rows that have none. Defaults to git's `user.name`, else the login name.

    Raises:
        DataError: If any row is invalid, or no row has an answer. Nothing is saved in that case.
    """
    rows = [
        (row.line, {name: to_text(cell).strip() for name, cell in row.cells.items()})
        for row in read_table_rows(path)
    ]
    exported_scorers = (cells["item"].partition(" ")[2] for _, cells in rows if cells.get("item"))
    population = Population(run, scorer or next(exported_scorers, "") or None)
    importer = _SheetImporter(run, population, labeller or get_default_labeller(run.dir))
    first_rows: dict[LabelKey, tuple[int, Label]] = {}
    for line, cells in rows:
        try:
            label = importer.parse_row(cells)
        except (ConfigError, ValueError) as error:
            raise DataError(f"{path}, line {line}: {error}") from error
        if label:
            first_line, first_label = first_rows.setdefault(label.unique_key, (line, label))
            if (first_label.passed, first_label.criteria) != (label.passed, label.criteria):
                raise DataError(
                    f"{path}, line {line}: line {first_line} grades this output differently."
                )
    if not first_rows:
        answer_columns = " or ".join(["passed", *_get_criterion_headers(population).values()])
        raise DataError(f"{path}: no row has an answer under {answer_columns}.")
    importer.save_labels([label for _, label in first_rows.values()])
    return len(first_rows)


class _SheetImporter:
    """Converts spreadsheet rows to labels on a run's outputs, and saves them."""

    def __init__(self, run: RunRecord, population: Population, default_labeller: str) -> None:
        self._population = population
        self._default_labeller = default_labeller
        self._sample = Sample(population, size=1)  # `save_labels` sets the real probabilities
        self._file = LabelFile(get_labels_path(run.dir, run.suite))
        self._trials_by_case = group_by_case(run.trials)
        self._criterion_headers = _get_criterion_headers(population)

    def parse_row(self, cells: dict[str, str]) -> Label | None:
        """Convert a row to a label, or return None if it has no answer.

        Raises:
            ValueError: If a cell is malformed, or the row does not identify one output of the run.
            ConfigError: If the answer is invalid for the rubric.
        """
        passed = parse_bool(cells["passed"]) if cells.get("passed") else None
        scores = {
            name: _parse_number(header, cell)
            for name, header in self._criterion_headers.items()
            if (cell := cells.get(normalize_column_name(header)))
        }
        if passed is None and not scores:
            return None
        for name in scores:
            self._validate_scale(name, cells.get("rubric", ""))
        if cells.get("item"):
            item = self._find_exported_item(cells["item"])
        else:
            item = self._find_item_by_case(cells)
        labeller = cells.get("labeller") or cells.get("labeler") or self._default_labeller
        note = cells.get("note", "")
        if not note and "item" not in cells:  # in an exported sheet, `notes` is a case column
            note = cells.get("notes", "")
        return self._sample.build_label(item, labeller, passed, scores, note)

    def save_labels(self, new_labels: list[Label]) -> None:
        """Add the labels to the file, amending any that the same labeller already has.

        The rows are recorded as a random sample within each stratum, however they were chosen.
        """
        items = self._population.items
        new_keys = {label.item for label in new_labels}
        sampled_counts = Counter(items[key].stratum for key in new_keys)
        with self._file.edit_labels() as stored_labels:
            applicable = self._population.filter_applicable_labels(stored_labels.values())
            existing_labels = {(label.item, label.labeller): label for label in applicable}
            completed_keys = new_keys | {label.item for label in applicable}
            inherited_keys = self._sample.find_inherited_keys(existing_labels.values())
            inherited_by_stratum = {}
            for stratum in sampled_counts:
                prefix = self._sample.list_completed_prefix(stratum, completed_keys)
                inherited_by_stratum[stratum] = [key for key in prefix if key in inherited_keys]

            for label in new_labels:
                if existing := existing_labels.get((label.item, label.labeller)):
                    amended = self._merge_labels(existing, label)
                    if _get_answer_fields(amended) != _get_answer_fields(existing):
                        stored_labels[amended.unique_key] = amended
                else:
                    stratum = items[label.item].stratum
                    draw = replace(
                        label.draw,
                        chance=sampled_counts[stratum] / label.draw.size,
                        # Only the first new label of each stratum records the inherited keys.
                        after=inherited_by_stratum.pop(stratum, []),
                    )
                    stored_labels[label.unique_key] = replace(label, draw=draw)

    def _merge_labels(self, existing: Label, imported: Label) -> Label:
        """Amend `existing` with an imported answer. Blank cells do not erase its note or scores."""
        return amend_label(
            existing,
            self._population.setup,
            passed=imported.passed,
            criteria=imported.criteria or None,
            note=imported.note or existing.note,
        )

    def _validate_scale(self, criterion: str, rubric_text: str) -> None:
        """Raise `ValueError` if the sheet's rubric gives `criterion` another scale than the run."""
        anchor_pattern = rf"^{re.escape(criterion)} (-?\d+):"  # a line from `_format_rubric`
        sheet_scale = set(map(int, re.findall(anchor_pattern, rubric_text, re.MULTILINE)))
        if sheet_scale and sheet_scale != self._population.setup.criteria[criterion].keys():
            raise ValueError(
                f"{criterion} was scored from {min(sheet_scale)} to {max(sheet_scale)}, and this "
                "run has another scale. Use the run that exported the sheet."
            )

    def _find_exported_item(self, item_cell: str) -> PopulationItem:
        """Find the output that an exported `item` cell, "<item key> <scorer>", refers to."""
        key, _, scorer = item_cell.partition(" ")
        if scorer != self._population.scorer:
            raise ValueError(f"item {item_cell!r} was not exported for {self._population.scorer}.")
        if key not in self._population.items:
            raise ValueError("this run has no such output. Use the run that exported the sheet.")
        return self._population.items[key]

    def _find_item_by_case(self, cells: dict[str, str]) -> PopulationItem:
        """Find the one output that matches a row's `case_id`, `repetition` and `output` cells."""
        case_id = cells.get("case_id")
        if not case_id:
            raise ValueError("the row has no case_id.")
        if case_id not in self._trials_by_case:
            suggestion = format_suggestion(case_id, self._trials_by_case)
            raise ValueError(f"this run has no case {case_id!r}. {suggestion}")
        keys = {
            compute_item_key(trial, self._population.setup)
            for trial in self._trials_by_case[case_id]
            if _matches_row(trial, cells)
        }
        if not keys:
            raise ValueError(f"case {case_id!r} has no such output or repetition in this run.")
        if len(keys) > 1:
            raise ValueError(f"case {case_id!r} has several outputs. Add a repetition column.")
        item = self._population.items.get(keys.pop())
        if item is None:
            raise ValueError(f"{self._population.scorer} gave case {case_id!r} no verdict.")
        return item


def _matches_row(trial: Trial, cells: dict[str, str]) -> bool:
    """Return whether a trial matches a row's `repetition` and `output` cells, where not blank.

    Differences in whitespace are ignored.
    """
    repetition = cells.get("repetition")
    if repetition and _parse_number("repetition", repetition) != trial.repetition:
        return False
    output = cells.get("output")
    return not output or output.split() == (trial.output or "").split()


def _get_answer_fields(label: Label) -> tuple[Any, ...]:
    """Return the fields that an import can change, other than the timestamp."""
    return label.passed, label.criteria, label.note, label.scales


def _parse_number(column: str, cell: str) -> float:
    """Parse a cell as a float. Raise a `ValueError` that names `column` if it is not one."""
    try:
        return float(cell)
    except ValueError:
        raise ValueError(f"{column} is {cell!r}, which is not a number.") from None


def _get_criterion_headers(population: Population) -> dict[str, str]:
    """Map each criterion to its header. A reserved name is prefixed with the scorer's name."""
    headers = {}
    for name in population.setup.criteria:
        is_reserved = normalize_column_name(name) in RESERVED_COLUMNS
        headers[name] = f"{population.scorer}.{name}" if is_reserved else name
    return headers


def _select_case_columns(
    run: RunRecord, population: Population, answer_columns: list[str]
) -> dict[str, str]:
    """Return the case columns to export, by header. A conflicting name is prefixed with "case.".

    They are the non-empty columns that the scorer reads, plus attachments that the task reads.
    """
    names = list(population.setup.columns)
    if ATTACHMENTS_COLUMN in run.setup.columns:
        names.append(ATTACHMENTS_COLUMN)
    reserved = RESERVED_COLUMNS | {normalize_column_name(name) for name in answer_columns}
    columns = {}
    for name in names:
        if name != "input" and any(case.get(name) is not None for case in run.cases):
            header = f"case.{name}" if normalize_column_name(name) in reserved else name
            columns[header] = name
    return columns


def _format_rubric(scorer: ScorerSetup) -> str:
    """Format the rubric, each score's anchor and the passing total, as the text of one cell."""
    lines = [scorer.rubric] if scorer.rubric else []
    for name, anchors in scorer.criteria.items():
        lines += [f"{name} {score}: {anchor}" for score, anchor in anchors.items()]
    if scorer.criteria and scorer.pass_at is not None:
        lines.append(f"Passes at a total of {scorer.pass_at:g}.")
    return "\n".join(lines)
