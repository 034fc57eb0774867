"""Loading of cases from files, globs, DataFrames and mappings."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from evalkit._utils.redaction import register_secrets
from evalkit.cases.attachment import ATTACHMENTS_COLUMN, build_attachment_reference
from evalkit.cases.cells import (
    Case,
    detect_table_format,
    normalize_column_name,
    parse_json_container,
)
from evalkit.cases.column_mapping import ColumnMapping as ColumnMapping
from evalkit.cases.column_mapping import apply_column_mapping, normalize_column_mapping
from evalkit.cases.conversion import (
    TYPED_COLUMNS,
    convert_column,
    convert_standard_columns,
    infer_column_type,
    parse_repr_column,
)
from evalkit.cases.globs import expand_glob, is_glob
from evalkit.cases.identity import METADATA_COLUMN_PATTERN, assign_default_ids
from evalkit.cases.tables import Row, Table, build_header_hints, build_table, load_table
from evalkit.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

CaseSource: TypeAlias = "str | Path | pd.DataFrame | Iterable[Mapping[str, Any]]"

# Keys of `DataFrame.attrs`.
JSON_COLUMNS_ATTR = "json_columns"  # the columns that hold lists and objects as JSON text
BASE_DIRECTORY_ATTR = "folder"  # the directory that attachment paths are relative to


def read_cases(
    source: CaseSource,
    columns: ColumnMapping | None = None,
    output_column: str = "output",
    suite_directory: Path | None = None,
) -> list[Case]:
    """Read cases as dicts, each with an `id`.

    Blank cells are omitted. A custom column that is entirely blank is None in the first case, so
    that callers can distinguish it from a misspelled column name.

    Args:
        source: A file, a glob, a DataFrame or an iterable of mappings.
        columns: Maps evalkit's column names to the source's, or to None to ignore a column.
        output_column: The column of recorded outputs. JSON in it stays text, and it does not
            affect default ids.
        suite_directory: If set, attachments are validated and become `path#digest` references
            relative to this directory.

    Raises:
        DataError: The source is unreadable or invalid, or has no cases.
    """
    register_secrets()
    mapping = normalize_column_mapping(columns)
    output_column = normalize_column_name(output_column)
    rows_by_prefix: dict[str, list[Row]] = {}
    directory_by_prefix: dict[str, Path | None] = {}
    all_columns: dict[str, None] = {}  # an ordered set
    for table_source in expand_glob(Path(source)) if isinstance(source, str | Path) else [source]:
        error_prefix, table, table_columns = _load_converted(table_source, mapping, output_column)
        if not table.rows:
            continue
        all_columns |= dict.fromkeys(table_columns)
        rows_by_prefix[error_prefix] = table.rows
        if isinstance(table_source, Path):
            directory_by_prefix[error_prefix] = table_source.parent
            if is_glob(Path(str(source))):
                _reject_candidates_file(table_source, table)
        else:
            directory_by_prefix[error_prefix] = get_frame_directory(table_source)
    if not rows_by_prefix:
        dataset_name = source if isinstance(source, str | Path) else "The dataset"
        raise DataError(f"{dataset_name}: there are no cases.")
    _finalize_cases(rows_by_prefix, all_columns, mapping, output_column)
    if suite_directory and ATTACHMENTS_COLUMN in all_columns:
        for error_prefix, rows in rows_by_prefix.items():
            base_directory = directory_by_prefix[error_prefix] or suite_directory
            build_references = partial(_build_references, base_directory, suite_directory)
            convert_column(error_prefix, rows, ATTACHMENTS_COLUMN, build_references)
    return [row.cells for rows in rows_by_prefix.values() for row in rows]


def read_case_table(path: Path, mapping: ColumnMapping, output_column: str) -> Table:
    """Read one file, which may be empty, as a table whose rows hold what `read_cases` returns.

    `mapping` and `output_column` must already be normalised.
    """
    register_secrets()
    error_prefix, table, columns = _load_converted(path, mapping, output_column)
    if table.rows:
        _finalize_cases({error_prefix: table.rows}, columns, mapping, output_column)
    return table


def get_frame_directory(source: CaseSource) -> Path | None:
    """Return the base directory of attachments, if `source` is a DataFrame that records one."""
    directory = getattr(source, "attrs", {}).get(BASE_DIRECTORY_ATTR)
    return Path(directory) if directory else None


def reset_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its index as a column if the index has a name, such as `id`."""
    is_named = any(name is not None and name not in frame.columns for name in frame.index.names)
    return frame.reset_index() if is_named else frame


def _load_converted(
    source: CaseSource, mapping: ColumnMapping, output_column: str
) -> tuple[str, Table, list[str]]:
    """Load one table, apply the column mapping and convert its cells.

    Returns:
        The table's error prefix (see `build_table`), the table, and its column names.
    """
    error_prefix, table, needs_type_inference = _load_source(source, mapping)
    if not table.rows:
        return error_prefix, table, []
    columns = apply_column_mapping(error_prefix, table, mapping)
    if needs_type_inference:
        for column in columns:
            if column != output_column and column not in TYPED_COLUMNS:
                infer_column_type(error_prefix, table.rows, column)
        if isinstance(source, Path):
            parse_repr_column(table.rows, "input", opening_brackets="{")
            parse_repr_column(table.rows, output_column, opening_brackets="{[")
    convert_standard_columns(error_prefix, table.rows, columns, mapping)
    return error_prefix, table, columns


def _load_source(source: CaseSource, mapping: ColumnMapping) -> tuple[str, Table, bool]:
    """Load a file, a DataFrame or mappings as a table.

    Returns:
        The table's error prefix, the table, and whether its text cells may encode other types.
        They may in CSV, in xlsx, and in a DataFrame that evalkit did not build.
    """
    if isinstance(source, str | Path):
        path = Path(source)
        table = load_table(path, build_header_hints(mapping.values()))
        is_spreadsheet = detect_table_format(path) in ("csv", "xlsx")
        if is_spreadsheet:
            _strip_single_line_cells(table.rows)
        return f"{path}, line", table, is_spreadsheet
    # A DataFrame can exist only if pandas has been imported, so there is no need to import it.
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return "Row", _build_frame_table(source), JSON_COLUMNS_ATTR not in source.attrs
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise DataError("Cases must be a path, a DataFrame or a list of dicts.")
    return "Case", build_table("Case", enumerate(source, 1)), False


def _strip_single_line_cells(rows: list[Row]) -> None:
    """Strip whitespace from text cells in place. Multi-line cells keep their indentation."""
    for _, cells in rows:
        for column, value in cells.items():
            if type(value) is str and "\n" not in value:
                cells[column] = value.strip()


def _build_frame_table(frame: Any) -> Table:
    """Convert a DataFrame to a table, parsing the columns that its `attrs` mark as JSON."""
    json_columns = frame.attrs.get(JSON_COLUMNS_ATTR, ())
    frame = reset_named_index(frame)
    if frame.columns.has_duplicates:
        raise DataError(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}.")
    # pandas stores an integer column with a blank as floats. `convert_dtypes` restores it.
    column_values = [
        (series.convert_dtypes() if series.dtype == float and series.hasnans else series).tolist()
        for _, series in frame.items()
    ]
    headers = list(frame.columns)
    rows = (dict(zip(headers, values, strict=True)) for values in zip(*column_values, strict=True))
    table = build_table("Row", enumerate(rows, 1))
    for column in json_columns:
        for _, cells in table.rows:
            if (container := parse_json_container(cells.get(column))) is not None:
                cells[column] = container
    return table


def _reject_candidates_file(path: Path, table: Table) -> None:
    """Raise DataError if a glob matched a file of unreviewed candidates from `generate`."""
    is_generated = any("model-written" in row.cells.get("tags", ()) for row in table.rows)
    if is_generated and "keep" in table.headers:
        raise DataError(
            f"{path} holds candidates, not cases. Move it to a path that the glob does not match."
        )


def _finalize_cases(
    rows_by_prefix: dict[str, list[Row]],
    columns: Iterable[str],
    mapping: ColumnMapping,
    output_column: str,
) -> None:
    """Assign default ids, and set entirely blank custom columns to None in the first case.

    Both steps depend on the rows of all tables.
    """
    # The source of a mapped metadata or output column stays in the case, and must not be hashed.
    unhashed_columns = {output_column}
    for target, source in mapping.items():
        if target == output_column or METADATA_COLUMN_PATTERN.fullmatch(target):
            unhashed_columns.add(source or target)
    assign_default_ids(rows_by_prefix, unhashed_columns)
    cases = [row.cells for rows in rows_by_prefix.values() for row in rows]
    for column in columns:
        is_custom = column not in TYPED_COLUMNS and not column.startswith("expected")
        if is_custom and not any(column in case for case in cases):
            cases[0][column] = None


def _build_references(base_directory: Path, suite_directory: Path, paths: list[str]) -> list[str]:
    """Convert attachment paths to references, raising ValueError as `convert_column` expects."""
    try:
        return [
            build_attachment_reference(path.strip(), base_directory, suite_directory)
            for path in paths
        ]
    except DataError as error:
        if any("." in path for path in paths):  # they resemble file names
            raise ValueError(str(error).rstrip(".")) from None
        hint = "If these are not files, use columns: {other_name: attachments, attachments: null}"
        raise ValueError(f"{error} {hint}") from None
