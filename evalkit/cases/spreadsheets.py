"""Reading of CSV, TSV and xlsx files, with detection of the separator, sheet and header row."""

import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.text import format_count, format_list
from evalkit.cases.cells import (
    MAX_CELL_CHARS,
    MAX_CELL_CHARS_MESSAGE,
    MAX_CELLS,
    MAX_FILE_BYTES,
    build_line_error,
    normalize_column_name,
    read_bytes,
)
from evalkit.errors import DataError

# Column names that identify the header row, even below title rows.
DEFAULT_HEADER_HINTS = {"id", "case_id", "input", "expected", "category", "output"}
DEFAULT_HEADER_HINTS |= {"question", "answer", "prompt", "text", "label"}
# Ends the header of a column that holds the remainder of text too long for one xlsx cell.
CONTINUATION_HEADER_SUFFIX = " (continued {})"

_MAX_HEADER_SEARCH_ROWS = 20
_SEPARATOR_SAMPLE_CHARS = 200_000
_NUMBER_PATTERN = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?")
_TOTAL_LABEL_PATTERN = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
# An apostrophe before a formula character is an escape, unless it opens a quotation ('+' adds).
# An apostrophe and a tab is always an escape.
_FORMULA_ESCAPE_PATTERN = re.compile(r"'\t|'(?=[=+\-@])(?!.*'\B)", re.DOTALL)


class SheetRecord(NamedTuple):
    """A spreadsheet row, with the 1-based lines on which it starts and ends."""

    line: int
    last_line: int
    cells: list[Any]


class _HeaderScore(NamedTuple):
    """How much a record resembles a header. Scores are compared as tuples."""

    hint_count: int  # cells that are header hints
    name_count: int  # non-blank cells


def escape_formula(text: str) -> str:
    """Escape a CSV cell so that spreadsheets do not evaluate it. `_unescape_formula` inverts it."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    if (not is_formula or _NUMBER_PATTERN.fullmatch(text)) and _unescape_formula(text) == text:
        return text
    return f"'{text}" if _unescape_formula(f"'{text}") == text else f"'\t{text}"


def _unescape_formula(cell: str) -> str:
    """Remove the prefix that `escape_formula` adds, if the cell has one."""
    if cell[:1] == "'" and (match := _FORMULA_ESCAPE_PATTERN.match(cell)):
        return cell[match.end() :]
    return cell


def parse_csv_records(
    path: Path, text: str, header_hints: Collection[str]
) -> tuple[list[SheetRecord], str]:
    """Parse CSV or TSV text. Return its records, starting with the header, and its separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    separator = _detect_separator(path, text, header_hints)
    try:
        records = list(_iter_csv_records(path, text, separator, strict=True))
    except DataError:
        if separator != "\t":
            raise
        # Plain TSV has no quoting, so a cell may start with a literal quotation mark.
        records = list(_iter_csv_records(path, text, separator, quoting=csv.QUOTE_NONE))
    records = _drop_title_rows(records, header_hints)
    if records:
        _check_field_counts(path, records, separator)
    return records, separator


def _detect_separator(path: Path, text: str, header_hints: Collection[str]) -> str:
    """Return the separator that gives the best header. The file's suffix breaks ties."""

    def score_separator(separator: str) -> _HeaderScore:
        sample = _iter_csv_records(path, text[:_SEPARATOR_SAMPLE_CHARS], separator, strict=False)
        records = _drop_title_rows(list(islice(sample, _MAX_HEADER_SEARCH_ROWS)), header_hints)
        return _score_header(records[0], header_hints) if records else _HeaderScore(0, 0)

    return max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=score_separator)


def _check_field_counts(path: Path, records: list[SheetRecord], separator: str) -> None:
    """Raise DataError if a record has more or fewer fields than the header, `records[0]`."""
    header_width = len(records[0].cells)
    allowed_widths = {header_width}
    if not records[0].cells[-1].strip():  # the header has a trailing separator
        allowed_widths.add(header_width - 1)
    # A trailing separator on every row is harmless. On only some, it indicates unquoted text.
    if len(records) > 2 and not any(record.cells[-1].strip() for record in records[1:]):
        allowed_widths.add(header_width + 1)
    for line, _, cells in records:
        if len(cells) not in allowed_widths:
            cause = f"{format_count(len(cells), 'field')} against {header_width} in the header"
            advice = f"Put quotes around text that holds {separator!r} or a line break"
            raise build_line_error(path, line, f"{cause}. {advice}")


def _iter_csv_records(
    path: Path, text: str, separator: str, **dialect: Any
) -> Iterator[SheetRecord]:
    """Yield the non-blank records of `text`, unescaped. `dialect` is passed to `csv.reader`."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield SheetRecord(line, reader.line_num, list(map(_unescape_formula, cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f'a quoted cell is not closed properly ({error}). Write a quote inside one as ""'
        if "field limit" in str(error):
            cause = MAX_CELL_CHARS_MESSAGE
        raise build_line_error(path, line, cause) from None


def _get_non_blank_cells(record: SheetRecord) -> list[str]:
    """Return the record's non-blank cells as trimmed text."""
    return [text for cell in record.cells if (text := str(cell).strip())]


def _score_header(record: SheetRecord, header_hints: Collection[str]) -> _HeaderScore:
    names = _get_non_blank_cells(record)
    # Truncation bounds the time spent normalising a long data cell.
    hint_count = sum(normalize_column_name(name[:200]) in header_hints for name in names)
    return _HeaderScore(hint_count, len(names))


def _drop_title_rows(
    records: list[SheetRecord], header_hints: Collection[str]
) -> list[SheetRecord]:
    """Return the records from the header on, without the titles or export details above it.

    The header is the first record, unless a later one has no numbers, is wider than all before it,
    and either has more header hints than they do or follows one-cell titles that have none.
    """
    header_index = max_hint_count = max_name_count = 0
    for index, record in enumerate(records[:_MAX_HEADER_SEARCH_ROWS]):
        hint_count, name_count = _score_header(record, header_hints)
        is_wider = index > 0 and name_count > max_name_count
        if is_wider and not any(map(_NUMBER_PATTERN.fullmatch, _get_non_blank_cells(record))):
            follows_title = max_name_count == 1 and _is_title(records[index - 1], record)
            if hint_count > max_hint_count or (follows_title and not max_hint_count):
                header_index = index
        max_hint_count = max(max_hint_count, hint_count)
        max_name_count = max(max_name_count, name_count)
    return records[header_index:]


def _is_title(record: SheetRecord, next_record: SheetRecord) -> bool:
    """Return whether a record with one non-blank cell is a title rather than a header.

    A title is followed by a blank line, is padded to the next record's width, or is a comment.
    """
    return (
        record.last_line + 1 < next_record.line
        or len(record.cells) == len(next_record.cells)
        or _get_non_blank_cells(record)[0].startswith(("#", "sep="))
    )


def iter_keyed_rows(path: Path, records: list[SheetRecord]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and the cells by header of each record below the header.

    A column without a header is named `unnamed_N`. Continuation columns are joined to their column.

    Raises:
        DataError: Two columns have the same name, or the last row holds totals.
    """
    header = records[0]
    names = [str(cell).strip() or f"unnamed_{index}" for index, cell in enumerate(header.cells, 1)]
    for name, count in Counter(map(normalize_column_name, names)).items():
        if count > 1:
            raise build_line_error(path, header.line, f"two columns are named {name!r}")
    continuations = [
        (name, match[1])
        for name in names
        if (match := re.fullmatch(r"(.+) \(continued \d+\)", name)) and match[1] in names
    ]
    label, *values = _get_non_blank_cells(records[-1])
    is_total_label = _TOTAL_LABEL_PATTERN.fullmatch(label)
    if is_total_label and values and all(map(_NUMBER_PATTERN.fullmatch, values)):
        raise build_line_error(path, records[-1].line, "this is a row of totals. Delete it")
    for line, _, cells in records[1:]:
        if len(names) > 1 and cells == header.cells:
            continue  # a repeated header, from concatenating two files
        row = dict(zip(names, cells, strict=False))
        for continuation_name, base_name in continuations:
            if remainder := row.pop(continuation_name, ""):
                row[base_name] = f"{row[base_name]}{remainder}"
        for name, value in row.items():
            if type(value) is str and value.isspace():
                row[name] = None
        yield line, row


def read_xlsx_records(path: Path, header_hints: Collection[str]) -> list[SheetRecord]:
    """Read the visible sheet that most resembles a table of cases, starting with its header."""
    import python_calamine as calamine

    data = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_workbook(path, archive)
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            sheet.name: _drop_title_rows(_read_sheet(workbook, sheet.name), header_hints)
            for sheet in workbook.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
            and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        }
    except (zipfile.BadZipFile, zlib.error, RuntimeError, calamine.CalamineError) as error:
        raise DataError(f"{path}: not an xlsx workbook, or damaged or locked: {error}.") from None
    records = _select_sheet(path, sheets, header_hints)
    for line, _, cells in records:
        for index, cell in enumerate(cells):
            if isinstance(cell, calamine.CellError):
                cause = f"column {index + 1} holds the error {cell.value}"
                raise build_line_error(path, line, cause)
            if isinstance(cell, float):  # Excel stores 12 as 12.0, and shows 15 digits
                cells[index] = int(cell) if cell.is_integer() else float(f"{cell:.15g}")
            elif isinstance(cell, str):
                cells[index] = cell.replace("\r\n", "\n")
    return records


def _select_sheet(
    path: Path, sheets: dict[str, list[SheetRecord]], header_hints: Collection[str]
) -> list[SheetRecord]:
    """Return the best sheet: one with data rows, then the most header hints, then several columns.

    Raises:
        DataError: Another sheet with data rows has the same header score.
    """
    scores = {name: _score_header(sheets[name][0], header_hints) for name in sheets if sheets[name]}
    if not scores:
        return []

    def rank_sheet(name: str) -> tuple[bool, int, bool]:
        return len(sheets[name]) > 1, scores[name].hint_count, scores[name].name_count > 1

    best_name = max(scores, key=rank_sheet)
    tied = [name for name in scores if scores[name] == scores[best_name] and len(sheets[name]) > 1]
    if len(tied) > 1:
        raise DataError(f"{path}: the sheets {format_list(tied)} look alike. Hide all but one.")
    return sheets[best_name]


def _read_sheet(workbook: Any, name: str) -> list[SheetRecord]:
    """Read a sheet's non-blank rows. A vertically merged cell is copied to each of its rows."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in grid[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = grid[top][left]
    records = (SheetRecord(line, line, cells) for line, cells in enumerate(grid, 1))
    return [record for record in records if _get_non_blank_cells(record)]


def _check_workbook(path: Path, archive: zipfile.ZipFile) -> None:
    """Raise DataError if a workbook exceeds a size limit or has a formula with no saved result.

    This scans the raw XML, because calamine allocates a whole sheet when it opens one.
    """
    size_message = f"{path}: unpacks to more than the limit of {MAX_FILE_BYTES // 10**6} MB."
    if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
        raise DataError(size_message)
    string_sizes: list[int] = []  # of each entry in the shared string table
    string_indices: list[bytes] = []  # one for each cell that refers to a shared string
    cell_count = 0
    for name in archive.namelist():
        if name.lower().endswith("sharedstrings.xml"):
            string_sizes = list(map(len, re.split(rb"<(?:\w+:)?si\b", archive.read(name))[1:]))
        elif re.search(r"worksheets/[^/]+$", name):
            xml = archive.read(name)
            string_indices += re.findall(rb't="s"[^<]*<(?:\w+:)?v>(\d{1,9})<', xml)
            cell_count += _measure_sheet_area(xml)
            if cell_count > MAX_CELLS:
                cause = f"spans more than the limit of {MAX_CELLS:,} cells"
                raise DataError(f"{path}: {cause}. Delete any stray cell far from the table.")
            # A formula of type "str" may have the empty string as its result, so it is skipped.
            if re.search(rb"</f>(<v ?/>|<v></v>)?</c>", re.sub(rb't="str".*?</c>', b"", xml)):
                cause = "a formula has no saved result"
                raise DataError(f"{path}: {cause}. Open the file and save it.")
    # A shared string is stored once, but copied for every cell that refers to it.
    valid_indices = (index for index in map(int, string_indices) if index < len(string_sizes))
    if sum(string_sizes[index] for index in valid_indices) > MAX_FILE_BYTES:
        raise DataError(size_message)


def _measure_sheet_area(xml: bytes) -> int:
    """Return the number of cells from A1 to the last non-empty row and column of a worksheet."""
    addresses = re.findall(rb' r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>', xml)
    width = max(map(_parse_column_letters, {letters for letters, _ in addresses}), default=0)
    height = max((int(row) for _, row in addresses), default=0)
    return width * height


def _parse_column_letters(letters: bytes) -> int:
    """Convert a column's letters to its 1-based number: A is 1, and AA is 27."""
    digits = [letter - ord("A") + 1 for letter in reversed(letters)]
    return sum(digit * 26**exponent for exponent, digit in enumerate(digits))
