"""Reading of a reviewer's decisions on candidate cases, from the column `keep`."""

import warnings
from itertools import compress
from pathlib import Path
from typing import Any

from evalkit._utils.text import format_count
from evalkit.cases import Case, parse_bool, read_cases
from evalkit.cases.tables import load_table
from evalkit.errors import DataError


def parse_keep_decisions(candidates: list[Case]) -> list[bool | None]:
    """Return whether to keep each candidate, or None for one that has not been reviewed.

    Raises:
        DataError: If a value of `keep` is neither blank nor a boolean.
    """
    try:
        return [
            None if case.get("keep") is None else parse_bool(case["keep"]) for case in candidates
        ]
    except ValueError as error:
        raise DataError(f"In the column keep, {error}.") from None


def has_keep_column(source: Any) -> bool:
    """Return whether a spreadsheet file, a DataFrame or a list of dicts has the column `keep`."""
    if isinstance(source, str | Path):
        return "keep" in load_table(Path(source)).headers
    if isinstance(source, list):
        return any(isinstance(row, dict) and "keep" in row for row in source)
    return "keep" in getattr(source, "columns", ())


def select_approved_cases(source: Any) -> list[Case]:
    """Return the candidates whose `keep` is true, without that column. Warn of unreviewed ones.

    Raises:
        DataError: If no candidate is approved.
    """
    candidates = read_cases(source)
    decisions = parse_keep_decisions(candidates)
    if not any(decisions):
        raise DataError("Nothing was added. Review the candidates first, and put yes under keep.")
    if None in decisions:
        count = format_count(decisions.count(None), "candidate")
        warnings.warn(f"Left out {count} that nobody has reviewed.", stacklevel=4)
    return [drop_derived_columns(case, "keep") for case in compress(candidates, decisions)]


def drop_derived_columns(case: Case, *extra_columns: str) -> Case:
    """Copy a case without `extra_columns`, its id, and a category taken from `expected_category`.

    `read_cases` derives the id and that category, so they would be stale after an edit.
    """
    dropped_columns = {"id", *extra_columns}
    if case.get("category") == case.get("expected_category"):
        dropped_columns.add("category")
    return {name: value for name, value in case.items() if name not in dropped_columns}
