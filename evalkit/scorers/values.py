"""Scorers that compare values: `exact`, `number` and `valid_json`."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.file_access import observe_reads
from evalkit._utils.fingerprint import compute_fingerprint
from evalkit._utils.structured import Schema, find_json
from evalkit._utils.text import compute_digest, to_text, truncate_line
from evalkit.cases import Case, normalize_column_name
from evalkit.scorers.base import (
    PASSING_SCORE,
    Rule,
    Score,
    Scorer,
    ScorerInput,
    build_failing_score,
)
from evalkit.scorers.equality import EqualityComparator, format_reason_value
from evalkit.scorers.expected_rule import (
    EXPECTED_ANY_HINT,
    ExpectedRule,
    is_list_cell,
    resolve_label_columns,
)
from evalkit.scorers.numerals import find_last_numeral, parse_single_number
from evalkit.scorers.output_part import PartOptions

_MAX_REPORTED_SCHEMA_ERRORS = 10


@document_options(PartOptions)
def exact(
    *,
    column: str = "expected",
    ignore_case: bool = False,
    name: str = "exact",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the output equals `expected`.

    Leading and trailing whitespace is ignored, and JSON is compared as data.

    Args:
        column: Column with the expected value. The default also accepts any item of
            `expected_any`, and falls back to `expected_category`.
        ignore_case: Whether to compare strings case-insensitively.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `ignore_case` or an option is invalid.

    Examples:
        >>> cases = [{"input": "yes", "expected": "YES"}, {"input": "no", "expected": "maybe"}]
        >>> suite = ek.Suite(cases, lambda input: input, [ek.exact(ignore_case=True)])
        >>> suite.run(progress=False).pass_rate
        0.5
    """
    return _ExactRule(column, ignore_case, name).with_part(part)


class _ExactRule(ExpectedRule):
    """Implementation of `exact`."""

    def __init__(self, column: str, ignore_case: bool, name: str) -> None:
        super().__init__(name, ["exact", ignore_case], resolve_label_columns(column))
        self._comparator = EqualityComparator(ignore_case)

    def _check_output(self, scorer_input: ScorerInput, expected: Any) -> Score:
        actual = scorer_input.data
        if self._comparator.is_equal(actual, expected):
            return PASSING_SCORE
        return build_failing_score(
            f"expected {format_reason_value(expected)}, got {format_reason_value(actual)}"
        )


@document_options(PartOptions)
def number(
    *,
    tolerance: float = 0,
    relative: float = 0,
    column: str = "expected",
    name: str = "number",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the last number in the output equals `expected`.

    It parses forms such as "-$1,250", "1/2", "1.2e3" and "1.2 thousand". If the last numeral is
    not a single number, such as a date or a range, the output fails.

    Args:
        tolerance: Maximum absolute difference from the expected number.
        relative: Maximum difference as a fraction of the expected number. The larger of the two
            limits applies.
        column: Column with the expected number. The default also accepts any item of
            `expected_any`.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `tolerance` or `relative` is negative, or an option is invalid.

    Examples:
        >>> suite = ek.Suite([{"expected": 1250}], lambda: "2 items cost $1,250.", [ek.number()])
        >>> suite.run(progress=False).pass_rate
        1.0
    """
    return _NumberRule(tolerance, relative, normalize_column_name(column), name).with_part(part)


class _NumberRule(ExpectedRule):
    """Implementation of `number`."""

    def __init__(self, tolerance: float, relative: float, column: str, name: str) -> None:
        self._comparator = EqualityComparator(tolerance=tolerance, relative=relative)
        super().__init__(name, ["number", float(tolerance), float(relative)], [column])

    def _get_expected(self, case: Case) -> list[Decimal] | None:
        cells = self._read_expected_values(case, self.columns)
        return [self._parse_expected_number(cell) for cell in cells] or None

    def _parse_expected_number(self, cell: Any) -> Decimal:
        """Parse a cell as one number, or raise ValueError."""
        value = parse_single_number(to_text(cell))
        if value is None:
            hint = f". {EXPECTED_ANY_HINT}" if is_list_cell(cell) else ""
            raise ValueError(
                f"{self.columns[0]} is {format_reason_value(cell)}, "
                f"which is not a number like 1234.5{hint}"
            )
        return value

    def _check_output(self, scorer_input: ScorerInput, expected: Decimal) -> Score:
        numeral = find_last_numeral(scorer_input.text)
        if numeral is None:
            return build_failing_score("the output holds no number")
        if numeral.value is None:
            return build_failing_score(
                f"expected {expected}, got {truncate_line(numeral.text)}, which is not one number"
            )
        if self._comparator.is_within_tolerance(numeral.value, expected):
            return PASSING_SCORE
        return build_failing_score(f"expected {expected}, got {truncate_line(numeral.text)}")


@document_options(PartOptions)
def valid_json(
    schema: Any = None, *, name: str = "valid_json", **part: Unpack[PartOptions]
) -> Scorer:
    """Create a scorer that passes when the output is JSON that matches `schema`.

    The JSON may be the entire output, or the contents of its only code fence.

    Args:
        schema: A JSON Schema, or a pydantic model class, whose validators are run. Default: any
            JSON passes.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `schema` is not a valid JSON Schema, or an option is invalid.
    """
    return _ValidJsonRule(None if schema is None else Schema(schema), name).with_part(part)


class _ValidJsonRule(Rule):
    """Implementation of `valid_json`."""

    def __init__(self, schema: Schema | None, name: str) -> None:
        self._schema = schema
        super().__init__(name, ["valid_json", schema and schema.json], [])

    def _get_expected(self, case: Case) -> bool:
        """Return a placeholder, because the rule applies to every case."""
        return True

    def _check_output(self, scorer_input: ScorerInput, expected: bool) -> Score:
        data = scorer_input.data
        if isinstance(data, str):
            try:
                data = find_json(data)
            except ValueError as error:
                return build_failing_score(f"not JSON: {error}")
        with observe_reads(self._schema and self._schema.model):
            schema_errors = list(self._schema.iter_errors(data)) if self._schema else []
        if not schema_errors:
            return PASSING_SCORE
        messages = schema_errors[:_MAX_REPORTED_SCHEMA_ERRORS]
        return build_failing_score("; ".join(truncate_line(message, 200) for message in messages))

    def compute_fingerprint(self) -> str:
        """Hash the JSON Schema and, for a pydantic model, the code of its validators."""
        if self._schema and self._schema.model:
            return compute_digest(
                [super().compute_fingerprint(), compute_fingerprint(self._schema.model)]
            )
        return super().compute_fingerprint()

    @property
    def user_functions(self) -> list[Callable[..., Any]]:
        """The `extract` function and the pydantic model, if there are any."""
        model = self._schema.model if self._schema else None
        return [*super().user_functions, model] if model else super().user_functions
