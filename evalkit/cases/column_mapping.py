"""The `columns` option, which maps evalkit's column names to a source's columns or nested paths."""

import re
from collections.abc import Mapping
from typing import Any

from evalkit.cases.cells import Case, normalize_column_name
from evalkit.cases.python_literals import parse_container_literal
from evalkit.cases.tables import Table, build_table
from evalkit.errors import DataError, format_suggestion

# From evalkit's name to the source's column or path. None ignores the column.
ColumnMapping = Mapping[str, str | None]

_SUBSCRIPT_PATTERN = re.compile(r"\[(?:-?\d+|(?:-?\d+)?:(?:-?\d+)?)\]")  # [-1] or [:-1]
_PATH_SEPARATOR_PATTERN = re.compile(rf"\.|(?={_SUBSCRIPT_PATTERN.pattern})")


def normalize_column_mapping(columns: ColumnMapping | None) -> dict[str, str | None]:
    """Normalise the column names on both sides of a mapping. None gives an empty mapping."""
    return {
        normalize_column_name(target): source and _normalize_column_path(source)
        for target, source in (columns or {}).items()
    }


def _normalize_column_path(column_path: str) -> str:
    """Normalise like a column name, but keep the minus sign in subscripts such as `[-1]`."""
    return re.sub(r"(?<=[\[:])_(?=\d+[:\]])", "-", normalize_column_name(column_path))


def apply_column_mapping(error_prefix: str, table: Table, mapping: ColumnMapping) -> list[str]:
    """Set the mapped columns of every row in place, and return all column names not ignored."""
    columns = dict.fromkeys(table.headers)
    if "vars" in columns:
        columns |= dict.fromkeys(_flatten_promptfoo_vars(error_prefix, table))
    # Read every source before writing any target, because a mapping may swap two columns.
    values_by_target = {
        target: [get_cell_value(row.cells, source) for row in table.rows]
        for target, source in mapping.items()
    }
    for target, source in mapping.items():
        values = values_by_target[target]
        if source and source not in columns and all(value is None for value in values):
            dataset_name = error_prefix.rpartition(", ")[0] or "The dataset"
            suggestion = format_suggestion(source, columns)
            raise DataError(f"{dataset_name}: there is no column {source!r}. {suggestion}")
        for (_, cells), value in zip(table.rows, values, strict=True):
            if value is None or value == "":
                cells.pop(target, None)
            else:
                cells[target] = value
    return [column for column in {**columns, **mapping} if mapping.get(column, column)]


def _flatten_promptfoo_vars(error_prefix: str, table: Table) -> list[str]:
    """Copy the keys under `vars` into each row, and return their names. Existing cells are kept."""
    columns: list[str] = []
    for line, cells in table.rows:
        variables = _parse_if_text(cells.get("vars"))
        if isinstance(variables, dict):
            for variables_row in build_table(error_prefix, [(line, variables)]).rows:
                cells.update(variables_row.cells | cells)
                columns += variables_row.cells
    return columns


def get_cell_value(cells: Case, column_path: str | None) -> Any:
    """Return the value of a column or of a path such as `messages[-1].content`, or else None."""
    if column_path is None or column_path in cells:
        return cells.get(column_path or "")
    segments = _PATH_SEPARATOR_PATTERN.split(column_path)
    if len(segments) == 1:
        return None
    value: Any = cells
    for segment in segments:
        value = _get_child(_parse_if_text(value), segment)
    return value


def _parse_if_text(value: Any) -> Any:
    """Parse a string as a list or dict, giving None if it is neither. Other values pass through."""
    return parse_container_literal(value) if isinstance(value, str) else value


def _get_child(container: Any, segment: str) -> Any:
    """Apply one path segment (a key, an index or a slice), returning None if it selects nothing."""
    if isinstance(container, dict):
        for key, value in container.items():
            if normalize_column_name(key) == segment:
                return value
    if not (isinstance(container, list) and _SUBSCRIPT_PATTERN.fullmatch(segment)):
        return None
    bounds = [int(bound) if bound else None for bound in segment[1:-1].split(":")]
    if len(bounds) == 2:
        return container[slice(*bounds)] or None
    index = bounds[0] or 0
    return container[index] if -len(container) <= index < len(container) else None
