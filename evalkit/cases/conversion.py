"""Conversion of a table's cells to the types that cases use: lists, booleans, chats and names."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from evalkit._utils.text import to_text, truncate_line
from evalkit.cases.attachment import ATTACHMENTS_COLUMN
from evalkit.cases.cells import normalize_name, parse_bool, parse_json_container
from evalkit.cases.column_mapping import ColumnMapping
from evalkit.cases.identity import METADATA_COLUMN_PATTERN, sanitize_ids, sanitize_name
from evalkit.cases.python_literals import (
    CONTAINER_PREFIXES,
    is_python_repr,
    parse_container_literal,
)
from evalkit.cases.tables import Row
from evalkit.cases.unsupported_assertions import is_assertion_column, reject_unsupported_assertion
from evalkit.errors import DataError

LIST_COLUMNS = ("tags", "scorers", "expected_contains", "expected_excludes", "expected_any")
# Columns with a fixed type, which is never inferred from their contents.
TYPED_COLUMNS = {"id", "input", "category", "must_pass", ATTACHMENTS_COLUMN, *LIST_COLUMNS}
# A case that has one of these columns needs no `input`.
ALTERNATIVE_INPUT_COLUMNS = ("turns", ATTACHMENTS_COLUMN)

_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")
_ASSISTANT_ROLES = ("assistant", "model", "gpt")
# Text that is intended as a list, valid or not: ["a", [], [1, [np., ('a',) or {'a'}.
_LIST_START_PATTERN = re.compile(
    r"""\s*(\[\s*(["'“‘]|\]\s*$|-?[\d.]+\s*,|np\.)|[({]'(?!.*': ).*'(,?\)|\})$)"""
)
_CHAT_PATTERN = re.compile(r"""\s*\[\s*\{(?=.*["']role["']\s*:).*\]\s*$""", re.DOTALL)
_REPR_START_PATTERN = r"[\[{\s]+['‘’]"
_TRUNCATED_ARRAY_PATTERN = r"\[+ *(\S+\s+){3}\.\.\.(\s+\S+){3} *\]"  # NumPy's [0 1 2 ... 7 8 9]


def infer_column_type(error_prefix: str, rows: list[Row], column: str) -> None:
    """Parse a text column in place if every non-blank cell is a boolean, or a list or an object.

    Otherwise the whole column stays text, including any cell that could be parsed.

    Raises:
        DataError: A cell is a malformed or truncated list or object.
    """
    rows = [row for row in rows if column in row.cells]
    texts = [row.cells[column] for row in rows]
    if not all(isinstance(text, str) for text in texts):
        return
    if all(text.lower() in ("true", "false") for text in texts):
        if not column.startswith("expected"):  # the word itself may be the expected output
            convert_column(error_prefix, rows, column, parse_bool)
    elif all(text.lstrip().startswith(CONTAINER_PREFIXES) for text in texts):
        containers = [parse_container_literal(text) for text in texts]
        if None not in containers:
            for row, container in zip(rows, containers, strict=True):
                row.cells[column] = container
            return
        has_valid_cell = any(container is not None for container in containers)
        for row, text, container in zip(rows, texts, containers, strict=True):
            if container is not None:
                continue
            is_malformed = has_valid_cell and re.match(_REPR_START_PATTERN, text)
            if is_malformed or re.fullmatch(_TRUNCATED_ARRAY_PATTERN, text):
                raise DataError(
                    f"{error_prefix} {row.line}, column {column}: {truncate_line(text, 40)!r} "
                    "starts like a list or an object, but is incomplete. Fix it, or use JSON Lines."
                )


def parse_repr_column(rows: list[Row], column: str, opening_brackets: str) -> None:
    """Parse a column in place if pandas wrote every cell as the `repr` of a list or dict.

    This is for inputs and recorded outputs, in which JSON stays text. So at least one cell must be
    invalid as JSON. Every cell must start with one of `opening_brackets`.
    """
    rows = [row for row in rows if column in row.cells]
    texts = [row.cells[column] for row in rows]
    if not all(
        isinstance(text, str) and text[:1] in opening_brackets and is_python_repr(text)
        for text in texts
    ):
        return
    containers = [parse_container_literal(text) for text in texts]
    if None not in containers and any(parse_json_container(text) is None for text in texts):
        for row, container in zip(rows, containers, strict=True):
            row.cells[column] = container


def convert_standard_columns(
    error_prefix: str, rows: list[Row], columns: list[str], mapping: ColumnMapping
) -> None:
    """Validate and convert, in place, those of `columns` that have a meaning in evalkit."""
    for column in columns:
        source_column = mapping.get(column) or column
        if column.startswith("expected") and is_assertion_column(source_column):
            reject_assertion = partial(reject_unsupported_assertion, source_column)
            convert_column(error_prefix, rows, column, reject_assertion)
        if column in _CONVERTERS:
            convert_column(error_prefix, rows, column, _CONVERTERS[column])
    if "id" in columns:
        sanitize_ids(rows)
    if "expected_category" in columns:
        _fill_default_categories(rows)
    if "input" in columns:
        _fill_blank_inputs(error_prefix, rows, len(columns))
        chat_rows = [row for row in rows if _may_be_chat(row.cells.get("input"))]
        parse_chat = partial(_parse_chat, mapping.get("input") or "input")
        convert_column(error_prefix, chat_rows, "input", parse_chat)


def convert_column(
    error_prefix: str, rows: list[Row], column: str, convert: Callable[[Any], Any]
) -> None:
    """Apply `convert` in place to each non-blank cell of a column. A None result deletes the cell.

    Raises:
        DataError: `convert` raised ValueError. The message names the row and the column.
    """
    # Labels repeat, so results are cached. Lists are mutable, so cases must not share them.
    result_by_text: dict[str, Any] = {}
    for line, cells in rows:
        value = cells.get(column)
        if value is None:
            continue
        if type(value) is str and value in result_by_text:
            cells[column] = result_by_text[value]
            continue
        try:
            cells[column] = result = convert(value)
        except ValueError as error:
            raise DataError(f"{error_prefix} {line}, column {column}: {error}.") from None
        if result is None:
            del cells[column]
        elif type(value) is str and type(result) is not list:
            result_by_text[value] = result


def parse_string_list(value: Any) -> list[str] | None:
    """Convert a cell to a list of strings, or None if the list is empty. Plain text is one item.

    Raises:
        ValueError: The cell is a malformed list, or an item is a list or an object.
    """
    if isinstance(value, str) and _LIST_START_PATTERN.match(value):
        value = _parse_list(value)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        excerpt = truncate_line(to_text(value))
        raise ValueError(f"expected text or a list of texts, but found {excerpt}")
    return [to_text(item) for item in items] or None


def _parse_expected_any(value: Any) -> list[Any] | None:
    """Convert a cell to a list of non-blank answers of any type, or None if there are none."""
    if isinstance(value, str) and (
        _LIST_START_PATTERN.match(value) or isinstance(parse_container_literal(value), list)
    ):
        value = _parse_list(value)
    answers = value if isinstance(value, list) else [value]
    return [answer for answer in answers if answer is not None and answer != ""] or None


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "category": sanitize_name,
    "must_pass": parse_bool,
    **dict.fromkeys(LIST_COLUMNS, parse_string_list),
    "expected_any": _parse_expected_any,
    ATTACHMENTS_COLUMN: parse_string_list,
}


def _parse_list(text: str) -> list[Any]:
    """Parse a list in JSON or Python syntax, or raise ValueError."""
    items = parse_container_literal(text)
    if not isinstance(items, list):
        raise ValueError(f"{truncate_line(text, 40)!r} starts like a list, but is not valid JSON")
    return items


def _may_be_chat(value: Any) -> bool:
    """Return whether an input is a list, or text that resembles a list of objects with a `role`."""
    if type(value) is str:
        return "[" in value and _CHAT_PATTERN.match(value) is not None
    return type(value) is list


def _parse_chat(source_column: str, value: str | list[Any]) -> str | list[Any]:
    """Return an input as a list of messages, or unchanged if it is text with other roles.

    Raises:
        ValueError: The list is malformed, or ends with an assistant message. Logs and fine-tuning
            files do, and the task must not receive that answer.
    """
    messages = _parse_list(value) if isinstance(value, str) else value
    if isinstance(value, str) and not all(
        isinstance(message, dict) and message.get("role") in _CHAT_ROLES for message in messages
    ):
        return value  # such as a list of employees and their roles
    last = messages[-1] if messages else None
    if isinstance(last, dict) and last.get("role", last.get("from")) in _ASSISTANT_ROLES:
        content_key = next((key for key in ("content", "value", "parts") if key in last), "content")
        raise ValueError(
            "the chat ends with the assistant's answer, which would be sent to the model. "
            f'Split it off with columns: {{"input": "{source_column}[:-1]", '
            f'"expected": "{source_column}[-1].{content_key}"}}'
        )
    return messages


def _fill_default_categories(rows: list[Row]) -> None:
    """Set `category` from `expected_category` in the rows that have only the latter."""
    sanitize_label = cache(sanitize_name)  # labels repeat
    for _, case in rows:
        label = case.get("expected_category")
        if label is not None and "category" not in case:
            label_text = label if type(label) is str else normalize_name(label)
            case["category"] = sanitize_label(label_text) or ""


def _fill_blank_inputs(error_prefix: str, rows: list[Row], column_count: int) -> None:
    """Set each blank `input` to the empty string, which is a valid input.

    Raises:
        DataError: The row seems to have its input under another name, or to be a note.
    """
    blank_rows = [row for row in rows if "input" not in row.cells]
    if not blank_rows:
        return
    if len(rows) > 1 and len(blank_rows) == len(rows):
        return  # an entirely blank column is treated as absent
    usual_columns = {
        column for _, cells in rows if "input" in cells or len(rows) == 1 for column in cells
    }
    for line, cells in blank_rows:
        if not cells.keys().isdisjoint(ALTERNATIVE_INPUT_COLUMNS):
            continue
        for column in cells:
            if column not in usual_columns and not METADATA_COLUMN_PATTERN.fullmatch(column):
                cause = f"this row has {column!r} where others have 'input'"
                raise DataError(f"{error_prefix} {line}: {cause}.")
        if len(cells) <= column_count / 2 and cells.keys().isdisjoint({"id", "expected"}):
            raise DataError(
                f"{error_prefix} {line}: this row has no input and few other values. "
                "Delete it, or give it an id if it is a case."
            )
        cells["input"] = ""
