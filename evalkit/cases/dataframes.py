"""Conversion of cases to DataFrames, and export of DataFrames to files."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit._utils.files import replace_atomically
from evalkit._utils.redaction import replace_lone_surrogates
from evalkit._utils.text import to_text
from evalkit.cases.attachment import ATTACHMENTS_COLUMN
from evalkit.cases.cells import Case, detect_table_format, parse_json_container, to_json_value
from evalkit.cases.column_mapping import ColumnMapping
from evalkit.cases.globs import get_base_directory, is_glob
from evalkit.cases.loading import (
    BASE_DIRECTORY_ATTR,
    JSON_COLUMNS_ATTR,
    CaseSource,
    get_frame_directory,
    read_cases,
    reset_named_index,
)
from evalkit.cases.spreadsheets import CONTINUATION_HEADER_SUFFIX, escape_formula
from evalkit.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

_MAX_XLSX_CELL_UNITS = 32_767  # UTF-16 code units, of which a character takes one or two
_MAX_XLSX_ROWS = 1_048_575
_MAX_XLSX_COLUMNS = 16_384


def load_cases(source: CaseSource, columns: ColumnMapping | None = None) -> pd.DataFrame:
    """Load cases into a DataFrame, as a suite would read them.

    Args:
        source: A file, a glob, a DataFrame or a list of dicts. A file is JSON Lines, JSON, YAML,
            CSV, TSV, xlsx or Parquet, according to its suffix.
        columns: Maps evalkit's column names to the source's, as in `{"input": "text"}`. A value
            may be a path such as `"messages[-1].content"`, or None to ignore that column. By
            default, the source's names are used, in lower case and with `_` for spaces and hyphens.

    Returns:
        One row per case, with `id` as the first column. A case without an id gets a hash of its
        input. Lists and objects are JSON text, which a suite parses when it is given the DataFrame.

    Raises:
        DataError: The source is unreadable, invalid or empty, two cases have the same id, or
            `columns` names a column that does not exist.

    Examples:
        >>> rows = [{"Text": "I was charged twice", "Label": "billing"}]
        >>> cases = ek.load_cases(rows, columns={"input": "text", "expected": "label"})
        >>> list(cases.columns)
        ['id', 'text', 'label', 'input', 'expected']
        >>> cases.loc[0, "expected"]
        'billing'
    """
    if not isinstance(source, str | Path):
        return build_cases_frame(read_cases(source, columns), get_frame_directory(source))
    base_directory = get_base_directory(Path(source)).resolve()
    # The files of a glob may be in different directories, so give attachments a common base.
    suite_directory = base_directory if is_glob(Path(source)) else None
    cases = read_cases(source, columns, suite_directory=suite_directory)
    return build_cases_frame(cases, base_directory)


def build_cases_frame(
    cases: Sequence[Case], base_directory: str | Path | None = None
) -> pd.DataFrame:
    """Build a DataFrame with one row per case, in which lists and objects are JSON text.

    Its `attrs` let `read_cases` restore the cases. They record the JSON columns and
    `base_directory`, which attachment paths are relative to.
    """
    import pandas as pd

    names = dict.fromkeys(chain(["id"], *cases))
    columns = {name: [case.get(name) for case in cases] for name in names}
    frame = pd.DataFrame({name: _build_series(values) for name, values in columns.items()})
    frame.attrs[JSON_COLUMNS_ATTR] = [
        name for name, values in columns.items() if {list, dict} & set(map(type, values))
    ]
    if base_directory and ATTACHMENTS_COLUMN in names:
        frame.attrs[BASE_DIRECTORY_ATTR] = str(base_directory)
    return frame


def _build_series(values: list[Any]) -> pd.Series[Any]:
    """Build a boolean or numeric Series if that loses nothing, and a text Series otherwise."""
    import pandas as pd

    value_types = set(map(type, values))
    has_nulls = type(None) in value_types
    value_types.discard(type(None))
    if value_types == {bool}:
        return pd.Series(values, dtype="boolean" if has_nulls else "bool")
    if value_types == {str}:
        return pd.Series(values, dtype=get_text_dtype())
    # int64 and float64 hold integers exactly only below these magnitudes.
    integer_limit = 2**63 if value_types == {int} else 2**53
    is_numeric = value_types and value_types <= {int, float}
    if is_numeric and all(abs(value) < integer_limit for value in values if type(value) is int):
        integer_dtype = "Int64" if has_nulls else "int64"
        return pd.Series(values, dtype="float64" if float in value_types else integer_dtype)
    texts = [None if value is None else to_text(value) for value in values]
    return pd.Series(texts, dtype=get_text_dtype())


def get_text_dtype() -> Any:
    """Return the string dtype with NaN for blanks. pandas 3 calls it `str`; pandas 2 does not."""
    import pandas as pd

    if pd.__version__.startswith("2.2."):
        return pd.api.types.pandas_dtype("string[pyarrow_numpy]")
    return pd.StringDtype(na_value=float("nan"))


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a DataFrame atomically as CSV, TSV, xlsx, Parquet, JSON Lines or JSON, by suffix.

    Text is never written as a spreadsheet formula.

    Raises:
        DataError: The suffix is unsupported, or the format cannot hold the data.
    """
    path = Path(path)
    table_format = detect_table_format(path)
    if table_format == "yaml":
        raise DataError(f"{path}: tables are not written as YAML. Use .jsonl, .csv or .xlsx.")
    frame = reset_named_index(frame)
    try:
        columns = {
            replace_lone_surrogates(str(name)): to_json_value(series.tolist())
            for name, series in frame.items()
        }
        if len(columns) < len(frame.columns):
            raise ValueError("two columns have the same name")
        if table_format == "parquet":
            data = _encode_parquet(frame, columns)
        elif table_format == "xlsx":
            data = _encode_xlsx(columns)
        elif table_format == "csv":
            data = _encode_csv(columns, separator="\t" if path.suffix.lower() == ".tsv" else ",")
        else:
            data = _encode_json(columns, frame.attrs.get(JSON_COLUMNS_ATTR, ()), table_format)
    except ValueError as error:
        raise DataError(f"{path}: could not be written: {error}.") from None
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def _encode_parquet(frame: pd.DataFrame, columns: dict[str, list[Any]]) -> bytes:
    """Encode `frame` as Parquet, rebuilding each `object` column from `columns` with one dtype."""
    import pandas as pd

    rebuilt_columns = {
        str(name): _build_series(columns[str(name)]).array
        for name, dtype in frame.dtypes.items()
        if pd.api.types.is_object_dtype(dtype)
    }
    return frame.rename(columns=str).assign(**rebuilt_columns).to_parquet(index=False)


def _encode_json(
    columns: dict[str, list[Any]], json_columns: Collection[str], table_format: str
) -> bytes:
    """Encode columns as "json" or "jsonl". JSON text in `json_columns` becomes nested data."""
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    for name in columns.keys() & json_columns:
        for row in rows:
            if (container := parse_json_container(row[name])) is not None:
                row[name] = container
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    if table_format == "json":
        return ("[\n" + ",\n".join(lines) + "\n]\n").encode()
    return "".join(f"{line}\n" for line in lines).encode()


def _encode_csv(columns: dict[str, list[Any]], separator: str) -> bytes:
    """Encode columns as CSV or TSV, with formulas escaped."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    for row in [tuple(columns), *zip(*columns.values(), strict=True)]:
        writer.writerow(
            cell if type(cell) in (int, float) else escape_formula(to_text(cell)) for cell in row
        )
    # Without a byte-order mark, Excel assumes the local code page.
    return buffer.getvalue().encode("utf-8-sig")


def _encode_xlsx(columns: dict[str, list[Any]]) -> bytes:
    """Encode columns as a workbook with one sheet and a frozen header row."""
    import xlsxwriter

    grid = [part for name, values in columns.items() for part in _split_xlsx_column(name, values)]
    if len(grid) > _MAX_XLSX_COLUMNS or any(len(column) > _MAX_XLSX_ROWS for column in grid):
        raise ValueError("the table is larger than a worksheet. Use .csv or .parquet")
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        for column_index, column in enumerate(grid):
            for row_index, cell in enumerate(column):
                if not isinstance(cell, str):
                    sheet.write(row_index, column_index, cell)
                elif cell.startswith("<r>"):  # xlsxwriter would treat this as rich text markup
                    sheet.write_rich_string(row_index, column_index, "<", "r", cell[2:])
                elif cell:
                    sheet.write_string(row_index, column_index, cell)
    return buffer.getvalue()


def _is_xlsx_number(value: Any) -> bool:
    """Return whether `value` is a float, or an integer within Excel's precision of 15 digits."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15)


def _split_xlsx_column(name: str, values: list[Any]) -> list[list[Any]]:
    """Return a column with its header, and continuation columns for text too long for one cell."""
    cells = [value if _is_xlsx_number(value) else to_text(value) for value in values]
    texts = [cell if isinstance(cell, str) else "" for cell in cells]
    has_surrogate_pairs = any(max(text) > "\uffff" for text in texts if not text.isascii())
    max_chars = _MAX_XLSX_CELL_UNITS // 2 if has_surrogate_pairs else _MAX_XLSX_CELL_UNITS
    columns = [[name, *(cell[:max_chars] if isinstance(cell, str) else cell for cell in cells)]]
    for start in range(max_chars, max(map(len, texts), default=0), max_chars):
        header = name + CONTINUATION_HEADER_SUFFIX.format(len(columns))
        columns.append([header, *(text[start : start + max_chars] for text in texts)])
    return columns
