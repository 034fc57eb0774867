"""The `fields` scorer, which compares a JSON output field by field."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self, Unpack

from evalkit._utils.docstrings import document_options
from evalkit.cases import Case, normalize_column_name
from evalkit.errors import ConfigError, format_suggestion, validate_option_names
from evalkit.pipeline.context import TrialContext
from evalkit.scorers.base import (
    PASSING_SCORE,
    Score,
    Scorer,
    ScorerInput,
    Scores,
    build_failing_score,
)
from evalkit.scorers.equality import EqualityComparator, format_reason_value
from evalkit.scorers.expected_rule import ExpectedRule
from evalkit.scorers.output_part import MISSING, PartOptions, get_value_at_path, try_parse_json

FieldNames = Sequence[str] | str | Mapping[str, Mapping[str, Any] | None]


@document_options(PartOptions)
def fields(
    names: FieldNames,
    *,
    ignore_case: bool = False,
    name: str = "fields",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when each field of a JSON output equals `expected_<field>`.

    If that column is blank, the expected value is the same field of an object in `expected`. The
    score is the fraction of fields that match. With several fields, or with a mapping, each field
    also has a subscore.

    Args:
        names: One field or a list of them, as dotted paths such as "vendor.name". A mapping gives
            each field None or its own options: `tolerance` (absolute), `relative` (a fraction of
            the expected number), `ordered` (False ignores the order of lists) and `ignore_case`.
        ignore_case: Whether to compare strings case-insensitively, unless a field overrides it.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `names` is empty or malformed, or an option is invalid.

    Examples:
        >>> cases = [{"expected_vendor": "Acme", "expected_total": 12.5}]
        >>> scorer = ek.fields({"vendor": None, "total": {"tolerance": 0.01}})
        >>> suite = ek.Suite(cases, lambda: {"vendor": "Acme", "total": 12.499}, [scorer])
        >>> suite.run(progress=False).pass_rate
        1.0
    """
    field_names = [names] if isinstance(names, str) else names
    if not (field_names and all(isinstance(field, str) for field in field_names)):
        example = "{total: {tolerance: 0.01}, vendor: null}"
        raise ConfigError(f"{name} needs a list of field names, or a mapping such as {example}.")
    options_by_field = names if isinstance(names, Mapping) else dict.fromkeys(field_names)
    default_comparator = EqualityComparator(ignore_case)
    comparators = {
        field: _build_comparator(field, options, default_comparator)
        for field, options in options_by_field.items()
    }
    rule = _FieldsRule(comparators, default_comparator, name).with_part(part)
    rule.subscores = list(comparators) if len(comparators) > 1 or isinstance(names, Mapping) else []
    return rule


def _build_comparator(
    field: str, options: Any, default_comparator: EqualityComparator
) -> EqualityComparator:
    """Validate one field's options, and apply them to a copy of `default_comparator`."""
    if options is None:
        return default_comparator
    if not isinstance(options, Mapping):
        raise ConfigError(f"{field} takes options such as {{tolerance: 0.01}}, not {options!r}.")
    validate_option_names(field, options, asdict(default_comparator))
    return replace(default_comparator, **options)


class _FieldsRule(ExpectedRule):
    """Implementation of `fields`. Each expected value is a dict of values by field name."""

    def __init__(
        self,
        comparators: dict[str, EqualityComparator],
        default_comparator: EqualityComparator,
        name: str,
    ) -> None:
        self._comparators = comparators
        self._columns_by_field = {
            field: normalize_column_name(f"expected_{field}") for field in comparators
        }
        overrides = [
            [field, asdict(comparator)]
            for field, comparator in comparators.items()
            if comparator != default_comparator
        ]
        fingerprint_options = ["fields", default_comparator.ignore_case, *overrides]
        super().__init__(name, fingerprint_options, [*self._columns_by_field.values(), "expected"])

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Check that some case expects each field, since a misspelled field would never fail."""
        for field, column in self._columns_by_field.items():
            if any(field in values for case in cases for values in self._get_expected(case) or ()):
                continue
            if field in column_names:
                hint = f"To use the column {field}, add columns: {{{column}: {field}}}."
            else:
                hint = format_suggestion(column, column_names)
            raise ConfigError(f"{self.name} checks {field!r}, but no case has {column}. {hint}")
        return super().bind(cases, column_names, has_fixture)

    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Return the main score, and the subscores for the expected object that matches best."""
        scorer_input = self._extract_part(scorer_input)
        scores = {self.name: self._score_output(scorer_input, case)}
        if self.subscores:
            data = try_parse_json(scorer_input.data)
            best_scores = max(
                (self._score_fields(data, expected) for expected in self._get_expected(case) or ()),
                key=lambda field_scores: sum(score.value for score in field_scores.values()),
            )
            scores |= {f"{self.name}.{field}": score for field, score in best_scores.items()}
        return scores

    def _find_field_column(self, column_names: Collection[str]) -> None:
        """Return None, because each compared field already has its own column."""

    def _get_expected(self, case: Case) -> list[dict[str, Any]] | None:
        cells = self._read_expected_values(case, ["expected"]) or [None]
        alternatives = (self._collect_field_values(case, try_parse_json(cell)) for cell in cells)
        return [values for values in alternatives if values] or None

    def _collect_field_values(self, case: Case, expected_object: Any) -> dict[str, Any]:
        """Return each field's expected value from its column, or else from `expected_object`.

        A field that is in neither is omitted.
        """
        values = {}
        for field, column in self._columns_by_field.items():
            if case.get(column) is not None:
                values[field] = case[column]
            elif (value := _get_object_field(expected_object, field)) is not MISSING:
                values[field] = value
        return values

    def _score_fields(self, data: Any, expected: dict[str, Any]) -> Scores:
        """Return a score for each field of `expected`, by field name."""
        scores = {}
        for field, expected_value in expected.items():
            value = _get_object_field(data, field)
            if value is not MISSING and self._comparators[field].is_equal(value, expected_value):
                scores[field] = PASSING_SCORE
                continue
            mismatch = (
                "but it is missing" if value is MISSING else f"got {format_reason_value(value)}"
            )
            reason = f"expected {format_reason_value(expected_value)}, {mismatch}"
            scores[field] = build_failing_score(reason)
        return scores

    def _check_output(self, scorer_input: ScorerInput, expected: dict[str, Any]) -> Score:
        data = try_parse_json(scorer_input.data)
        if not isinstance(data, dict):
            return build_failing_score(
                f"the output is not a JSON object: {format_reason_value(scorer_input.data)}"
            )
        mismatches = [
            f"{field}: {score.reason}"
            for field, score in self._score_fields(data, expected).items()
            if not score.passed
        ]
        return Score(1 - len(mismatches) / len(expected), not mismatches, "; ".join(mismatches))


def _get_object_field(data: Any, field: str) -> Any:
    """Return the value of `field`, or `MISSING` if `data` is not an object or lacks it."""
    return get_value_at_path(data, field) if isinstance(data, dict) else MISSING
