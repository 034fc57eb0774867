"""A JSON and JSON Lines reader that records the offsets of values, for errors and for edits."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.text import format_list, truncate_line
from evalkit.cases.cells import (
    MAX_DEPTH_MESSAGE,
    MISSING_ROW_LIST_MESSAGE,
    ROW_LIST_KEYS,
    build_line_error,
    detect_table_format,
    normalize_column_name,
)
from evalkit.errors import DataError

# Concatenated files may have a byte-order mark between two values.
_NON_WHITESPACE_PATTERN = re.compile(r"[^ \t\r\n\ufeff]")
_NON_SEPARATOR_PATTERN = re.compile(r"[^ \t\r\n,:]")


class JsonSpan(NamedTuple):
    """A JSON value, and the offsets such that `text[start:end]` is its source."""

    start: int
    end: int
    value: Any


def iter_json_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the value of each row of a JSON or JSON Lines file."""
    line = 1
    previous_start = 0
    for start, _, value in parse_json_row_spans(path, text):
        line += text.count("\n", previous_start, start)
        previous_start = start
        yield line, value


def parse_json_row_spans(path: Path, text: str) -> list[JsonSpan]:
    """Return the span of each row of a JSON or JSON Lines file."""
    top_level_spans = _parse_top_level_values(path, text)
    array = find_json_row_array(path, text, top_level_spans)
    return top_level_spans if array is None else list(iter_json_children(text, array))


def find_json_row_array(
    path: Path, text: str, top_level_spans: list[JsonSpan] | None = None
) -> JsonSpan | None:
    """Return the array that lists the rows, or None if each top-level value is a row.

    Pass `top_level_spans` if `text` has already been parsed.
    """
    if top_level_spans is None:
        top_level_spans = _parse_top_level_values(path, text)
    if len(top_level_spans) != 1:
        return None
    root = top_level_spans[0]
    if isinstance(root.value, dict) and detect_table_format(path) == "json":
        for key, span in iter_json_members(text, root):
            if key in ROW_LIST_KEYS and isinstance(span.value, list):
                return span
        cause = f"{MISSING_ROW_LIST_MESSAGE}, but found the keys {format_list(list(root.value))}"
        raise build_line_error(path, 1, cause)
    return root if isinstance(root.value, list) else None


def iter_json_children(text: str, parent: JsonSpan) -> Iterator[JsonSpan]:
    """Yield the items of an array, or the keys and values of an object alternately."""
    end = parent.start + 1
    while match := _NON_SEPARATOR_PATTERN.search(text, end, parent.end - 1):
        value, end = _DECODER.raw_decode(text, match.start())
        yield JsonSpan(match.start(), end, value)


def iter_json_members(text: str, parent: JsonSpan) -> Iterator[tuple[str, JsonSpan]]:
    """Yield each key of an object, normalised as a column name, with the span of its value."""
    children = iter_json_children(text, parent)
    for key_span in children:
        yield normalize_column_name(key_span.value), next(children)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build the dict for a JSON object, raising ValueError for a duplicate key."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        duplicate_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {duplicate_key!r} is given twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def _parse_top_level_values(path: Path, text: str) -> list[JsonSpan]:
    """Parse a sequence of JSON values that are separated by whitespace."""
    spans = []
    end = 0
    while match := _NON_WHITESPACE_PATTERN.search(text, end):
        start = match.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _build_syntax_error(path, text, start, error) from None
        spans.append(JsonSpan(start, end, value))
    return spans


def _build_syntax_error(path: Path, text: str, value_start: int, error: Exception) -> DataError:
    """Convert an error in the value at `value_start` to a DataError, with a hint if one applies."""
    cause = MAX_DEPTH_MESSAGE if isinstance(error, RecursionError) else str(error)
    offset = value_start
    if isinstance(error, json.JSONDecodeError):
        before = text[value_start : error.pos].rstrip()
        after = text[error.pos : error.pos + 40]
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at {truncate_line(after, 30)!r}"
        if after.startswith(("//", "/*", "#")):
            cause += ". JSON has no comments"
        elif (before.endswith(",") and after.startswith(("]", "}"))) or after.startswith(","):
            cause += ". Delete the extra comma"
        # The decoder detects a truncated JSON Lines row only on the following line.
        offset = value_start + len(before) if detect_table_format(path) == "jsonl" else error.pos
    return build_line_error(path, text.count("\n", 0, offset) + 1, cause)
