"""Code shared by all table formats: size limits, file reading, column names and cell values."""

import dataclasses
import datetime
import enum
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from evalkit._utils.redaction import replace_lone_surrogates
from evalkit._utils.text import to_text, truncate_line
from evalkit.errors import DataError

Case = dict[str, Any]

MAX_FILE_BYTES = 256_000_000
MAX_YAML_BYTES = 32_000_000
MAX_CELL_CHARS = 10_000_000
MAX_CELLS = 10_000_000
MAX_DEPTH = 100
MAX_CELL_CHARS_MESSAGE = f"a cell is longer than the limit of {MAX_CELL_CHARS:,} characters"
MAX_DEPTH_MESSAGE = f"values are nested more than {MAX_DEPTH} deep, which is the limit"

# The top-level keys under which a JSON or YAML file may list its rows.
ROW_LIST_KEYS = ("cases", "tests")
MISSING_ROW_LIST_MESSAGE = "expected a list of rows, at the top or under `cases` or `tests`"

_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".json": "json",
    ".yaml": "yaml",
    ".csv": "csv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".ndjson": "jsonl",
    ".yml": "yaml",
    ".tsv": "csv",
}
_TRUE_WORDS = {"true", "t", "yes", "y", "pass", "passed", "1", "1.0", "x", "✓", "✔", "✅"}
_FALSE_WORDS = {"false", "f", "no", "n", "fail", "failed", "0", "0.0", "✗", "✘", "❌"}


def detect_table_format(path: Path) -> str:
    """Return "jsonl", "json", "yaml", "csv", "xlsx" or "parquet", by suffix. TSV is "csv"."""
    suffix = path.suffix.lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        suffixes = ", ".join(_FORMAT_BY_SUFFIX)
        raise DataError(f"{path}: not a supported table format. Use one of {suffixes}.")
    return _FORMAT_BY_SUFFIX[suffix]


def build_line_error(path: object, line: int, cause: object) -> DataError:
    """Build an error with the message "<path>, line <line>: <cause>."."""
    return DataError(f"{path}, line {line}: {cause}.")


def read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Read a file, raising DataError if it is unreadable or larger than `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            raise DataError(f"{path}: larger than the limit of {max_bytes // 10**6} MB. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: could not be read: {error.strerror}.") from error


def read_text(path: str | Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Read a UTF-8 file, removing any byte-order mark and converting line endings to LF."""
    try:
        text = read_bytes(Path(path), max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = 'not UTF-8 text. Save the file as UTF-8 (in Excel, "CSV UTF-8")'
        raise build_line_error(path, line, cause) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def normalize_column_name(header: object) -> str:
    """Convert a header to a column name: " Must Pass" and "must-pass" both become `must_pass`."""
    return _normalize_header_text(str(header))  # a header may be unhashable, so cache by its text


@lru_cache(maxsize=1024)
def _normalize_header_text(header: str) -> str:
    text = unicodedata.normalize("NFKC", replace_lone_surrogates(header)).lower()
    text = re.sub("[\ufeff\u200b]", "", text)  # byte-order marks and zero-width spaces
    return re.sub(r"[\s-]+", "_", text.strip())


def parse_bool(cell: object) -> bool:
    """Parse yes/no, pass/fail, true/false or 1/0, in any letter case, or raise ValueError."""
    word = str(cell).strip().lower()
    if word not in _TRUE_WORDS and word not in _FALSE_WORDS:
        raise ValueError(
            f"{truncate_line(str(cell), 40)!r} is not yes/no, pass/fail, true/false or 1/0"
        )
    return word in _TRUE_WORDS


def normalize_name(cell: Any) -> str:
    """Convert an id or a category to trimmed text. The number 12.0 becomes "12"."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    return to_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def parse_json_container(cell: Any) -> Any:
    """Parse a cell that holds a JSON array or object as text. Return None for any other cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return to_json_value(json.loads(cell))
    return None


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Return a JSON-serialisable copy of `value`. NaN, NA and NaT become None.

    Raises:
        ValueError: The value has an unsupported type, or exceeds MAX_CELL_CHARS or MAX_DEPTH.
    """
    if value is None or type(value) in (int, bool):
        return value
    if type(value) is str:
        if len(value) > MAX_CELL_CHARS:
            raise ValueError(MAX_CELL_CHARS_MESSAGE)
        return replace_lone_surrogates(value)
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return None if math.isnan(value) else str(value)
    if depth >= MAX_DEPTH:
        raise ValueError(MAX_DEPTH_MESSAGE)
    if isinstance(value, list | tuple):
        return [to_json_value(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {
            str(to_json_value(key)): to_json_value(item, depth + 1) for key, item in value.items()
        }
    return to_json_value(_convert_to_builtin(value), depth + 1)


def _convert_to_builtin(value: Any) -> Any:
    """Convert the outermost object, such as a date or a dataclass, to a built-in type."""
    type_name = type(value).__name__  # compared by name, to avoid importing pandas and uuid
    if type_name in ("NAType", "NaTType"):
        return None
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if hasattr(value, "tolist"):  # NumPy
        return value.tolist()
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, str | Path | Decimal | datetime.timedelta) or type_name == "UUID":
        return str(value)
    raise ValueError(f"a cell holds a {type_name}, which JSON cannot store")
