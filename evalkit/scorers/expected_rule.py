"""The base class of rules that accept any of a case's expected values."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Self

from evalkit.cases import Case, normalize_column_name
from evalkit.cases.python_literals import parse_container_literal
from evalkit.scorers.base import Rule, Score, ScorerInput
from evalkit.scorers.output_part import MISSING, get_value_at_path, try_parse_json

EXPECTED_ANY_COLUMN = "expected_any"
EXPECTED_ANY_HINT = (
    f"If any one item of the list is right, put the list in the column {EXPECTED_ANY_COLUMN}"
)
_MAX_LABEL_CHARACTERS = 1000  # including any JSON around the label


def resolve_label_columns(column: str) -> list[str]:
    """Return the columns to read for a `column` option, in order of precedence."""
    if column == "expected":
        return ["expected", "expected_category"]
    return [normalize_column_name(column)]


def get_accepted_values(case: Case, columns: Sequence[str]) -> list[Any]:
    """Return the accepted values from the first of `columns` that has any.

    The values of `expected` include the items of `expected_any`.
    """
    for column in columns:
        values = []
        if column != EXPECTED_ANY_COLUMN and case.get(column) is not None:
            values.append(case[column])
        if column in ("expected", EXPECTED_ANY_COLUMN):
            values.extend(case.get(EXPECTED_ANY_COLUMN) or ())
        if values:
            return values
    return []


def is_list_cell(cell: Any) -> bool:
    """Return whether a cell is a list, or a string that contains a list literal."""
    return isinstance(cell, list) or isinstance(parse_container_literal(cell), list)


class ExpectedRule(Rule):
    """A rule that passes if the output matches any of the case's expected values.

    `_get_expected` returns a list of values, and `_check_output` is called with each of them.
    """

    # With `field="urgency"`, `bind` sets this to "expected_urgency" if the cases have that column.
    _field_column: str | None = None

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Return a rule that reads `expected_<field>` or `expected_any`, if the cases have it."""
        if "expected" not in self.columns:  # the `column` option overrides both
            return self
        if field_column := self._find_field_column(column_names):
            return self._copy_with(
                columns=[field_column],
                required_columns_text=field_column,
                _field_column=field_column,
            )
        if EXPECTED_ANY_COLUMN in column_names and EXPECTED_ANY_COLUMN not in self.columns:
            return self._copy_with(columns=[*self.columns, EXPECTED_ANY_COLUMN])
        return self

    def _find_field_column(self, column_names: Collection[str]) -> str | None:
        """Return the column `expected_<field>`, if it exists and the rule does not yet read it."""
        if not self.part.field:
            return None
        column = normalize_column_name(f"expected_{self.part.field}")
        return column if column in column_names and column not in self.columns else None

    def _get_expected(self, case: Case) -> list[Any] | None:
        return self._read_expected_values(case, self.columns) or None

    def _read_expected_values(self, case: Case, columns: Sequence[str]) -> list[Any]:
        """Return the case's expected values, narrowed to the field that is being scored."""
        values = get_accepted_values(case, columns)
        if self.part.field and not self._field_column:
            return [_narrow_to_field(value, self.part.field) for value in values]
        return values

    def _score_output(self, scorer_input: ScorerInput, case: Case) -> Score:
        """Score the output, and record a short extracted part as the predicted label."""
        score = super()._score_output(scorer_input, case)
        if self.part and score.said is None and len(scorer_input.text) <= _MAX_LABEL_CHARACTERS:
            return replace(score, said=scorer_input.text)
        return score

    def _compare_with_case(self, scorer_input: ScorerInput, case: Case) -> Score:
        expected_values = self._get_expected(case) or []
        if len(expected_values) > 1:
            return self._select_best_score(scorer_input, expected_values)
        score = self._check_output(scorer_input, expected_values[0])
        if not score.passed and self._should_suggest_expected_any(scorer_input, case):
            return replace(score, reason=f"{score.reason}. {EXPECTED_ANY_HINT}")
        return score

    def _should_suggest_expected_any(self, scorer_input: ScorerInput, case: Case) -> bool:
        """Return whether `expected` is a list and the output is not."""
        return (
            "expected" in self.columns
            and is_list_cell(case.get("expected"))
            and not scorer_input.text.lstrip().startswith(("[", "```"))
        )

    def _select_best_score(self, scorer_input: ScorerInput, expected_values: list[Any]) -> Score:
        """Check the output against each expected value, and return the best score."""
        scores = [self._check_output(scorer_input, expected) for expected in expected_values]
        best_score = max(scores, key=lambda score: (score.passed, score.value))
        if best_score.passed:
            return best_score
        reason = f"none of {len(scores)} answers fits: {best_score.reason}"
        return replace(best_score, reason=reason)


def _narrow_to_field(expected: Any, field: str) -> Any:
    """Return the value of `field` if `expected` is an object that has it, or else `expected`."""
    data = try_parse_json(expected)
    if not isinstance(data, dict):
        return expected
    field_value = get_value_at_path(data, field)
    return expected if field_value is MISSING else field_value
