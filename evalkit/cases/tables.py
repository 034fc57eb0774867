"""Loading of any table file as rows of JSON values under normalised column names."""

import io
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.text import truncate_line
from evalkit.cases.cells import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_FILE_BYTES,
    MAX_YAML_BYTES,
    build_line_error,
    detect_table_format,
    normalize_column_name,
    read_bytes,
    read_text,
    to_json_value,
)
from evalkit.cases.json_reader import iter_json_rows
from evalkit.cases.spreadsheets import (
    DEFAULT_HEADER_HINTS,
    SheetRecord,
    iter_keyed_rows,
    parse_csv_records,
    read_xlsx_records,
)
from evalkit.cases.yaml_reader import iter_yaml_rows
from evalkit.errors import DataError


class Row(NamedTuple):
    """A table row: its 1-based line or row number, and its non-blank cells by column name."""

    line: int
    cells: dict[str, Any]


class Table(NamedTuple):
    """The non-blank rows of a table, and its headers.

    Attributes:
        rows: The rows, in the source's order.
        headers: The source's spelling of each column name, including those of blank columns.
    """

    rows: list[Row]
    headers: dict[str, Any]


def read_table_rows(path: str | Path) -> list[Row]:
    """Read the rows of a JSON Lines, JSON, YAML, CSV, TSV, xlsx or Parquet file."""
    return load_table(Path(path)).rows


def build_header_hints(names: Iterable[str | None]) -> set[str]:
    """Return the default header hints together with the normalised `names`."""
    return DEFAULT_HEADER_HINTS | {normalize_column_name(name) for name in names if name}


def load_table(path: Path, header_hints: Collection[str] = DEFAULT_HEADER_HINTS) -> Table:
    """Load a table file in the format that its suffix names.

    `header_hints` are column names that distinguish a spreadsheet's header row from titles.
    """
    table_format = detect_table_format(path)
    if table_format == "parquet":
        return build_table(f"{path}, row", enumerate(_read_parquet_rows(path), 1))
    if table_format == "xlsx":
        return _build_sheet_table(path, read_xlsx_records(path, header_hints))
    text = read_text(path, MAX_YAML_BYTES if table_format == "yaml" else MAX_FILE_BYTES)
    if text.startswith("```"):
        cause = "the file starts with a Markdown code fence. Delete both fences"
        raise build_line_error(path, 1, cause)
    if len(text) > MAX_CELLS and _estimate_cell_count(text) > MAX_CELLS:
        raise DataError(f"{path}: more than the limit of {MAX_CELLS:,} cells. Split it.")
    if table_format == "csv":
        records, _ = parse_csv_records(path, text, header_hints)
        return _build_sheet_table(path, records)
    iter_rows = iter_yaml_rows if table_format == "yaml" else iter_json_rows
    return build_table(f"{path}, line", iter_rows(path, text))


def _estimate_cell_count(text: str) -> int:
    """Count the line breaks and the most frequent separator, as an upper bound on the cells."""
    return text.count("\n") + max(map(text.count, ",;\t"))


def build_table(error_prefix: str, numbered_rows: Iterable[tuple[int, Any]]) -> Table:
    """Copy mappings into a table, normalising column names and omitting blank cells and rows.

    Args:
        error_prefix: The text before a row's number in errors, such as "cases.csv, line" or "Row".
        numbered_rows: Pairs of a line or row number and a mapping.
    """
    column_by_key: dict[Any, str] = {}
    rows = []
    for line, mapping in numbered_rows:
        try:
            # The exact type checks in this loop are fast paths for dicts and ASCII strings.
            if type(mapping) is not dict and not isinstance(mapping, Mapping):
                excerpt = truncate_line(repr(mapping), 40)
                raise ValueError(f"expected named columns, but found {excerpt}")
            cells = {}
            for key, value in mapping.items():
                column = column_by_key.get(key)
                if column is None:
                    column = column_by_key[key] = normalize_column_name(key)
                if column in cells:
                    raise ValueError(
                        f"two columns are named {column!r}, apart from case and spaces"
                    )
                if type(value) is not str or not value.isascii() or len(value) > MAX_CELL_CHARS:
                    value = to_json_value(value)
                if value is not None and value != "":
                    cells[column] = value
        except ValueError as error:
            raise DataError(f"{error_prefix} {line}: {error}.") from None
        if cells:
            rows.append(Row(line, cells))
    return Table(rows, {column: key for key, column in column_by_key.items()})


def _build_sheet_table(path: Path, records: list[SheetRecord]) -> Table:
    """Build a table from spreadsheet records, the first of which is the header."""
    if not records:
        return Table([], {})
    rows = build_table(f"{path}, line", iter_keyed_rows(path, records)).rows
    headers = {
        normalize_column_name(header): header
        for header in map(str, records[0].cells)
        if header.strip() and not re.search(r"\(continued \d+\)", header)
    }
    # A column without a header is listed only if it has a value.
    for column in dict.fromkeys(column for row in rows for column in row.cells):
        headers.setdefault(column, column)
    return Table(rows, headers)


def _read_parquet_rows(path: Path) -> list[dict[str, Any]]:
    """Read a Parquet file, after checking its metadata against the size limits."""
    import pyarrow  # type: ignore[import-untyped,unused-ignore]
    import pyarrow.parquet  # type: ignore[import-untyped,unused-ignore]

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(read_bytes(path)))
        metadata = file.metadata
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        unpacked_bytes = sum(row_group.total_byte_size for row_group in row_groups)
        if metadata.num_rows * metadata.num_columns > MAX_CELLS or unpacked_bytes > MAX_FILE_BYTES:
            raise DataError(f"{path}: unpacks to more than the limit on cells or on file size.")
        return list(file.read().to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path}: not a Parquet file, or damaged: {error}") from None
