"""Extraction of a classifier's expected and predicted labels from cases and trials."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from evalkit._utils.text import to_text
from evalkit.cases import Case, normalize_column_name
from evalkit.errors import ConfigError, format_suggestion
from evalkit.records.case_results import find_scorer_name
from evalkit.records.run import RunRecord, ScoreRow, Setup, Trial
from evalkit.scorers.expected_rule import EXPECTED_ANY_COLUMN, get_accepted_values
from evalkit.scorers.output_part import MISSING, get_value_at_path
from evalkit.scorers.term_matching import normalize_label
from evalkit.stats.classification import ConfusionCounts

ERROR_LABEL = "(error)"
_OTHER_LABEL = "(other)"
_PREFERRED_LABEL_COLUMNS = ("expected", "expected_category")


class ClassLabels:
    """The class labels that a set of cases expects.

    Args:
        cases: The cases.
        setup: The run's setup, which records the columns that each scorer reads.
        field: Field of a structured output that holds the label. The expected labels are then
            read from `expected_<field>`, or from that field of `expected`.

    Attributes:
        labels: Every label that at least one case expects.
    """

    def __init__(self, cases: Sequence[Case], setup: Setup, field: str | None = None) -> None:
        self._column = _choose_label_column(cases, setup, field)
        self._field = field or self._column.removeprefix("expected_")
        self._label_scorers = {
            name for name, scorer in setup.scorers.items() if self._column in scorer.columns
        }
        self._expected_by_case = {case["id"]: self._get_expected_labels(case) for case in cases}
        self.labels = {label for labels in self._expected_by_case.values() for label in labels}
        self._labels_by_normalized_text = {
            normalize_label(label): label for label in sorted(self.labels)
        }

    def compute_confusion(self, trials: Sequence[Trial]) -> ConfusionCounts:
        """Count the trials by their pair of expected and predicted labels.

        If a case accepts several labels, its trial counts under the predicted one if that is among
        them, and otherwise under the first. Cases with no expected label are skipped.
        """
        counts: ConfusionCounts = Counter()
        for trial in trials:
            if expected_labels := self._expected_by_case[trial.case_id]:
                predicted = self._get_predicted_label(trial, expected_labels)
                expected = predicted if predicted in expected_labels else expected_labels[0]
                counts[expected, predicted] += 1
        return counts

    def _get_expected_labels(self, case: Case) -> list[str]:
        """Return the non-empty labels that `case` accepts."""
        labels = map(self._extract_label, get_accepted_values(case, [self._column]))
        return [label for label in labels if label]

    def _extract_label(self, value: Any) -> str:
        """Return the label field of `value` if it has one, or else all of `value`, as text."""
        field_value = _extract_json_field(value, self._field)
        return to_text(value if field_value is MISSING else field_value).strip()

    def _get_predicted_label(self, trial: Trial, expected_labels: list[str]) -> str:
        """Return the label that a trial predicted, `ERROR_LABEL`, or `_OTHER_LABEL` if it is none.

        If the answer is not exactly a label, the result agrees with the scorers' verdict.
        """
        if trial.output is None or trial.status == "error":
            return ERROR_LABEL
        scores = {
            row.scorer: row
            for row in trial.scores
            if find_scorer_name(row.scorer, self._label_scorers)
        }
        answer = next((trial.said[name] for name in scores if name in trial.said), trial.output)
        text = self._extract_label(answer)
        if text in self.labels:
            return text

        matched_label = self._labels_by_normalized_text.get(normalize_label(text))
        verdicts = self._collect_verdicts(scores)
        if verdicts == {True}:  # the scorers accepted a different wording of the expected label
            return matched_label or expected_labels[0]
        if matched_label is None or (False in verdicts and matched_label in expected_labels):
            return _OTHER_LABEL
        return matched_label

    def _collect_verdicts(self, scores: Mapping[str, ScoreRow]) -> set[bool]:
        """Return the verdicts of the scorers that read the label column.

        For a scorer with one subscore per field, the label field's subscore is used.
        """
        rows = (
            scores.get(f"{name}.{self._field}") or scores.get(name) for name in self._label_scorers
        )
        return {row.passed for row in rows if row and row.passed is not None}


def validate_label_field(run: RunRecord, field: str) -> None:
    """Raise `ConfigError` if no case and no output has `field`.

    Otherwise a misspelled field would silently give the metrics of the `expected` column.
    """
    if _choose_label_column(run.cases, run.setup, field) != "expected":
        return
    values = [case.get("expected") for case in run.cases] + [trial.output for trial in run.trials]
    if all(_extract_json_field(value, field) is MISSING for value in values):
        raise ConfigError(f"No case expects a field {field!r}, and no output has one.")


def _extract_json_field(value: Any, field: str) -> Any:
    """Return `field` of the JSON object in `value`, ignoring text around it, or else `MISSING`."""
    text = to_text(value)
    try:
        json_text = text[text.index("{") : text.rindex("}") + 1]
        return get_value_at_path(json.loads(json_text), field)
    except ValueError:
        return MISSING


def _choose_label_column(cases: Sequence[Case], setup: Setup, field: str | None) -> str:
    """Return the name of the column that holds the expected labels, or raise `ConfigError`."""
    columns = {name for case in cases for name in case if name.startswith("expected")}
    columns = {"expected" if name == EXPECTED_ANY_COLUMN else name for name in columns}
    if field:
        column = normalize_column_name(f"expected_{field}")
        if column not in columns and "expected" in columns:
            column = "expected"
    else:
        scorer_columns = {name for scorer in setup.scorers.values() for name in scorer.columns}
        column = min(
            (columns & scorer_columns) or columns,
            key=lambda name: (name not in _PREFERRED_LABEL_COLUMNS, name),
            default="expected",
        )
    if column not in columns:
        suggestion = format_suggestion(column, columns)
        raise ConfigError(f"Classification metrics need the column {column}. {suggestion}")
    return column
