"""Case ids, and the comparison of values independently of the format that stored them."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

from evalkit._utils.redaction import redact_text
from evalkit._utils.text import compute_digest, to_text, truncate_line
from evalkit.cases.attachment import ATTACHMENTS_COLUMN, strip_attachment_digest
from evalkit.cases.cells import Case, normalize_name, parse_json_container
from evalkit.cases.tables import Row
from evalkit.errors import DataError

# Columns that describe how a case is scored or grouped. They are not hashed into its default id.
METADATA_COLUMN_PATTERN = re.compile(
    r"_*expected.*|id|category|notes|tags|split|must_pass|scorers|assert|evaluators|unnamed_\d+"
)


def canonicalize_value(value: Any) -> str:
    """Return a comparison key that is equal for 12 and "12", or for a list and its JSON text."""
    if not isinstance(value, str):
        is_container = isinstance(value, list | dict)
        return compute_digest(value, 32) if is_container else normalize_name(value)
    text = unicodedata.normalize("NFC", value.strip()).replace("\r\n", "\n").replace("\r", "\n")
    # The checks of the first and last characters are fast paths.
    if text[:1] in "[{" and (container := parse_json_container(text)) is not None:
        return compute_digest(container, 32)
    if text[-1:] == "0" and re.fullmatch(r"-?\d+\.\d+", text):
        return text.rstrip("0").rstrip(".")
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def sanitize_name(cell: Any) -> str | None:
    """Return an id or a category as text, or None if it is blank.

    Names are committed in baselines, so one that contains a credential becomes `redacted-<hash>`.
    """
    name = normalize_name(cell)
    if redact_text(name) != name:
        return f"redacted-{compute_digest(name)}"
    return name or None


def sanitize_ids(rows: list[Row]) -> None:
    """Apply `sanitize_name` to every id in place, deleting those that are blank."""
    cases = [case for _, case in rows if "id" in case]
    case_ids = [normalize_name(case["id"]) for case in cases]
    # Credentials are rare, and one search of all ids is much faster than one search per id.
    joined_ids = "\n".join(case_ids)
    if redact_text(joined_ids) != joined_ids:
        case_ids = [sanitize_name(case_id) or "" for case_id in case_ids]
    for case, case_id in zip(cases, case_ids, strict=True):
        if case_id:
            case["id"] = case_id
        else:
            del case["id"]


def format_input_line(case: Case, input_columns: Collection[str] = ()) -> str:
    """Format a case's `input` and its `input_columns` as one line, to display or compare it.

    If the case has none of those, all columns except metadata and `output` are used.
    """
    columns = sorted({"input", *input_columns} & case.keys()) or _list_data_columns(
        case, ["output"]
    )
    values = [case[column] for column in columns]
    messages = case.get("input")
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        contents = (to_text(message.get("content") or message) for message in messages)
        values[columns.index("input")] = " | ".join(contents)
    text = " | ".join(filter(None, map(to_text, values)))
    return unicodedata.normalize("NFC", " ".join(text.split()))


def assign_default_ids(
    rows_by_prefix: dict[str, list[Row]], excluded_columns: Collection[str]
) -> None:
    """Give each case without an id a hash of its input. Equal hashes get `-2`, `-3` and so on.

    Args:
        rows_by_prefix: The rows of each table, keyed by its error prefix (see `build_table`).
        excluded_columns: Columns that are not hashed, in addition to the metadata columns.

    Raises:
        DataError: Two cases have the same explicit id.
    """
    explicit_id_locations: dict[str, tuple[str, int]] = {}
    cases_by_hash: dict[str, list[Case]] = defaultdict(list)
    for error_prefix, rows in rows_by_prefix.items():
        for line, case in rows:
            if "id" not in case:
                cases_by_hash[_hash_case_input(case, excluded_columns)].append(case)
                continue
            location = (error_prefix, line)
            first_location = explicit_id_locations.setdefault(case["id"], location)
            if first_location != location:
                raise _build_duplicate_id_error(case["id"], location, first_location)

    for input_hash, cases in cases_by_hash.items():
        if len(cases) > 1:  # sorting makes the suffixes independent of the row order
            cases.sort(key=partial(_build_sort_key, excluded_columns=excluded_columns))
        suffix = 0
        for case in cases:
            suffix += 1
            case["id"] = input_hash if suffix == 1 else f"{input_hash}-{suffix}"
            while case["id"] in explicit_id_locations:
                suffix += 1
                case["id"] = f"{input_hash}-{suffix}"


def _list_data_columns(case: Case, excluded_columns: Collection[str]) -> list[str]:
    """Return the case's sorted non-blank columns, except metadata and `excluded_columns`."""
    return sorted(
        column
        for column, value in case.items()
        if value is not None
        and column not in excluded_columns
        and not METADATA_COLUMN_PATTERN.fullmatch(column)
    )


def _hash_case_input(case: Case, excluded_columns: Collection[str]) -> str:
    """Hash the input and attachment paths of a case, or its data columns if it has no input."""
    if "input" in case:
        key = canonicalize_value(case["input"])
        if ATTACHMENTS_COLUMN in case:
            key += "".join(map(strip_attachment_digest, case[ATTACHMENTS_COLUMN]))
    else:
        columns = _list_data_columns(case, excluded_columns)
        key = repr([(column, canonicalize_value(case[column])) for column in columns])
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def _build_sort_key(case: Case, excluded_columns: Collection[str]) -> list[tuple[int, str, str]]:
    """Build the key that orders cases with the same hash.

    Expected values come first and metadata last, so that editing a note rarely changes an id.
    `must_pass` is omitted, so that setting it never does.
    """
    key = []
    for column, value in case.items():
        if column == "must_pass":
            continue
        if column.startswith("expected"):
            priority = 0
        elif column in excluded_columns or METADATA_COLUMN_PATTERN.fullmatch(column):
            priority = 2
        else:
            priority = 1
        key.append((priority, column, canonicalize_value(value)))
    return sorted(key)


def _build_duplicate_id_error(
    case_id: str, location: tuple[str, int], first_location: tuple[str, int]
) -> DataError:
    """Build the error for a repeated id. A location is an error prefix and a line number."""
    error_prefix, line = location
    first_prefix, first_line = first_location
    if first_prefix == error_prefix:  # the same table: shorten "cases.csv, line" to "line"
        first_prefix = first_prefix.rpartition(", ")[2].lower()
    return DataError(
        f"{error_prefix} {line}: the id {truncate_line(case_id)!r} is already used by "
        f"{first_prefix} {first_line}. Change one, or ignore the column with columns: {{id: null}}."
    )
