"""Equality of an output and an expected value, compared as JSON data."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from evalkit._utils.text import to_text, truncate_line
from evalkit.errors import ConfigError
from evalkit.scorers.numerals import parse_single_number
from evalkit.scorers.output_part import try_parse_json


@dataclass(frozen=True)
class EqualityComparator:
    """Options for comparing two JSON values.

    The attribute names are the per-field options of `fields`, and are part of its fingerprint.

    Attributes:
        ignore_case: Whether to compare strings case-insensitively.
        ordered: Whether the order of list items matters, at any depth.
        tolerance: Maximum absolute difference between numbers.
        relative: Maximum difference between numbers, as a fraction of the expected number.
    """

    ignore_case: bool = False
    ordered: bool = True
    tolerance: float | None = None
    relative: float | None = None

    def __post_init__(self) -> None:
        for option, limit in (("tolerance", self.tolerance), ("relative", self.relative)):
            if limit is not None and not (isinstance(limit, Real | Decimal) and limit >= 0):
                raise ConfigError(f"{option} must be a non-negative number, not {limit!r}.")
        for option, flag in (("ordered", self.ordered), ("ignore_case", self.ignore_case)):
            if flag not in (True, False):
                raise ConfigError(f"{option} must be true or false, not {flag!r}.")

    def is_equal(self, actual: Any, expected: Any) -> bool:
        """Return whether two values are equal, ignoring whitespace around a top-level string.

        A string is parsed as JSON if the other value is not a string, so "12" equals 12. Two
        strings are parsed only if `expected` is an object or a list, so "1.10" is not "1.1".
        """
        if isinstance(actual, str) and isinstance(expected, str):
            if actual == expected or self._is_data_equal(actual.strip(), expected.strip()):
                return True
            if not expected.lstrip().startswith(("{", "[")):
                return False
        return self._is_data_equal(try_parse_json(actual), try_parse_json(expected))

    def is_within_tolerance(self, actual: Decimal, expected: Decimal) -> bool:
        """Return whether two numbers differ by at most the larger of the two tolerances."""
        absolute_limit = Decimal(str(self.tolerance or 0))
        relative_limit = Decimal(str(self.relative or 0)) * abs(expected)
        return abs(actual - expected) <= max(absolute_limit, relative_limit)

    def _is_data_equal(self, actual: Any, expected: Any) -> bool:
        """Compare two parsed values recursively. Unlike in Python, True does not equal 1."""
        if isinstance(actual, dict) and isinstance(expected, dict):
            if actual.keys() != expected.keys():
                return False
            return all(self._is_data_equal(actual[key], expected[key]) for key in actual)
        if isinstance(actual, list) and isinstance(expected, list):
            if len(actual) != len(expected):
                return False
            if all(map(self._is_data_equal, actual, expected)):
                return True
            return not self.ordered and can_match_all(actual, expected, self._is_data_equal)
        if self.tolerance is not None or self.relative is not None:
            actual_number = parse_single_number(to_text(actual))
            expected_number = parse_single_number(to_text(expected))
            if actual_number is not None and expected_number is not None:
                return self.is_within_tolerance(actual_number, expected_number)
        if isinstance(actual, str) and isinstance(expected, str):
            return self._normalize_string(actual) == self._normalize_string(expected)
        return isinstance(actual, bool) == isinstance(expected, bool) and bool(actual == expected)

    def _normalize_string(self, text: str) -> str:
        """Apply NFC, Unix line endings and `ignore_case`. Curly quotes remain distinct."""
        if not text.isascii():
            text = unicodedata.normalize("NFC", text)
        text = text.replace("\r\n", "\n")
        return text.casefold() if self.ignore_case else text


def can_match_all(
    items: Sequence[Any], candidates: Sequence[Any], is_match: Callable[[Any, Any], bool]
) -> bool:
    """Return whether each item can be assigned a different candidate that it matches.

    This is bipartite matching by augmenting paths. A greedy assignment could fail by giving one
    item the only candidate that matches another.

    Args:
        items: Values that each need a candidate.
        candidates: Values that can each be assigned to one item.
        is_match: Predicate called as `is_match(item, candidate)`.
    """
    unassigned_candidates = dict(enumerate(candidates))
    items_by_candidate_index: dict[int, Any] = {}

    def assign_candidate(item: Any, visited_indexes: set[int]) -> bool:
        """Assign a candidate to `item`, reassigning earlier items if necessary."""
        for index, candidate in unassigned_candidates.items():
            if is_match(item, candidate):
                del unassigned_candidates[index]
                items_by_candidate_index[index] = item
                return True
        for index, assigned_item in list(items_by_candidate_index.items()):
            if index not in visited_indexes and is_match(item, candidates[index]):
                visited_indexes.add(index)
                if assign_candidate(assigned_item, visited_indexes):
                    items_by_candidate_index[index] = item
                    return True
        return False

    return all(assign_candidate(item, set()) for item in items)


def format_reason_value(value: Any) -> str:
    """Format a value for a score's reason: truncated, and quoted if it is a string."""
    if isinstance(value, str):
        return f'"{truncate_line(value)}"'
    # Serializing inside a list renders None as "null" rather than "".
    return truncate_line(to_text([value])[1:-1])
