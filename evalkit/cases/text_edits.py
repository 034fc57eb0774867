"""The text edits that append rows, set cells and delete rows in JSON, YAML and CSV files.

Files are edited by offset and never serialised again, so all other text is preserved byte for byte.
A round-trip YAML library would not do that: it normalises spacing, line wrapping and `~`.
"""

import json
import re
import textwrap
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.text import to_text
from evalkit.cases.cells import Case, detect_table_format, normalize_column_name, read_bytes
from evalkit.cases.column_mapping import ColumnMapping, normalize_column_mapping
from evalkit.cases.json_reader import (
    JsonSpan,
    find_json_row_array,
    iter_json_children,
    iter_json_members,
    parse_json_row_spans,
)
from evalkit.cases.loading import read_case_table
from evalkit.cases.spreadsheets import SheetRecord, escape_formula, parse_csv_records
from evalkit.cases.tables import build_header_hints, build_table
from evalkit.cases.yaml_reader import TAG_PREFIX, find_yaml_row_list
from evalkit.errors import DataError

_NEWLINE_PATTERN = re.compile(r"\r\n|\r|\n")

CellChanges = dict[int, Case]  # new values by column, by the index of the case. None is a blank


class TextEdit(NamedTuple):
    """The replacement of `text[start:end]`. It is an insertion if `start == end`."""

    start: int
    end: int
    replacement: str


class CasesDocument(ABC):
    """A snapshot of a cases file. Subclasses compute edits for one format, and write nothing.

    Attributes:
        raw_bytes: The file's contents.
        text: The decoded contents, with the original line endings and no byte-order mark.
        newline: The file's first line ending, which new lines use too.
        table: The file's headers and rows, with their line numbers.
        cases: The cases, as `read_cases` returns them.
    """

    def __init__(self, path: Path, columns: ColumnMapping | None, output_column: str) -> None:
        self.path = path
        self.column_mapping = normalize_column_mapping(columns)
        self.output_column = normalize_column_name(output_column)
        self.raw_bytes = read_bytes(path)
        self.table = read_case_table(path, self.column_mapping, self.output_column)
        self.cases = [row.cells for row in self.table.rows]
        self.text = self.raw_bytes.decode("utf-8-sig")
        first_newline = _NEWLINE_PATTERN.search(self.text)
        self.newline = first_newline[0] if first_newline else "\n"

    @abstractmethod
    def append_rows(self, rows: list[Case]) -> list[TextEdit]:
        """Return the edits that append rows, which are keyed by the file's headers."""

    @abstractmethod
    def set_cells(self, changes: CellChanges) -> list[TextEdit]:
        """Return the edits that replace or add cells in existing cases."""

    @abstractmethod
    def delete_rows(self, indices: Collection[int]) -> list[TextEdit]:
        """Return the edits that delete the cases at `indices`."""

    @cached_property
    def line_offsets(self) -> list[int]:
        """The start offset of each line, followed by the length of the text."""
        line_ends = (match.end() for match in _NEWLINE_PATTERN.finditer(self.text))
        return [0, *line_ends, len(self.text)]

    def get_line_index(self, offset: int) -> int:
        """Return the 0-based index of the line that contains `offset`."""
        return bisect(self.line_offsets, offset, hi=len(self.line_offsets) - 1) - 1

    def to_source_columns(self, row: Case) -> Case:
        """Rename a row's columns to the file's headers, nesting those mapped to a dotted path."""
        headers = self.table.headers
        source_row: Case = {}
        for column, value in row.items():
            source = self.column_mapping.get(column) or column
            *parent_keys, key = [source] if source in headers else source.split(".")
            container = source_row
            for parent_key in parent_keys:
                container = container.setdefault(parent_key, {})
            container[str(headers.get(key, key))] = value
        return source_row

    def apply_edits(self, edits: list[TextEdit], start: int = 0, end: int | None = None) -> str:
        """Return `text[start:end]` with the edits applied. They must not overlap."""
        parts = []
        offset = start
        for edit in sorted(edits):
            parts += [self.text[offset : edit.start], self._convert_newlines(edit.replacement)]
            offset = edit.end
        return "".join(parts) + self.text[offset:end]

    def _convert_newlines(self, text: str) -> str:
        """Convert the line endings of new text to those of the file."""
        return _NEWLINE_PATTERN.sub(self.newline, text)

    def _find_line_end(self, end: int) -> int:
        """Return the offset just past the line that contains the character before `end`."""
        if self.text[end - 1] in "\r\n":
            return end
        match = _NEWLINE_PATTERN.search(self.text, end)
        return match.end() if match else len(self.text)

    def _insert_lines(self, offset: int, lines: str) -> TextEdit:
        """Return an edit that inserts lines at `offset`, ending the previous line if needed."""
        is_line_start = offset == 0 or self.text[offset - 1] in "\r\n"
        return TextEdit(offset, offset, lines if is_line_start else self.newline + lines)

    def _delete_lines(self, start: int, end: int) -> TextEdit:
        """Return an edit that deletes every line that `text[start:end]` touches."""
        return TextEdit(self.line_offsets[self.get_line_index(start)], self._find_line_end(end), "")


def open_document(path: Path, columns: ColumnMapping | None, output_column: str) -> CasesDocument:
    """Read a cases file for editing. xlsx and Parquet files raise DataError."""
    match detect_table_format(path):
        case "json" | "jsonl":
            return _JsonDocument(path, columns, output_column)
        case "yaml":
            return _YamlDocument(path, columns, output_column)
        case "csv":
            return _CsvDocument(path, columns, output_column)
    raise DataError(
        f"{path}: evalkit edits only text files, as rewriting this one could lose its "
        "formulas and formatting. Make the change manually, or save the cases as CSV."
    )


class _JsonDocument(CasesDocument):
    """A JSON or JSON Lines file."""

    def append_rows(self, rows: list[Case]) -> list[TextEdit]:
        is_jsonl = detect_table_format(self.path) == "jsonl"
        # Several cases in a file that starts with an object are not in an array: skip the parse.
        has_top_level_rows = is_jsonl and len(self.cases) > 1 and self.text.startswith("{")
        array = None if has_top_level_rows else find_json_row_array(self.path, self.text)
        if array is None and is_jsonl:
            lines = "".join(_format_json(row) + "\n" for row in rows)
            return [self._insert_lines(len(self.text), lines)]
        if array is not None and array.value:
            return [self._extend_array(array, rows)]
        new_array = "[\n" + ",\n".join(f"  {_format_json(row)}" for row in rows) + "\n]"
        if array is None:
            return [TextEdit(0, 0, new_array + "\n")]
        return [TextEdit(array.start, array.end, new_array)]

    def set_cells(self, changes: CellChanges) -> list[TextEdit]:
        spans = self._parse_case_spans()
        edits = []
        for index, cells in changes.items():
            span = spans[index]
            existing_columns = set(map(normalize_column_name, span.value))
            for column, value in cells.items():
                if column in existing_columns:
                    value_span = dict(iter_json_members(self.text, span))[column]
                    edits.append(TextEdit(value_span.start, value_span.end, _format_json(value)))
                else:
                    edits.append(self._insert_member(span, column, value))
        return edits

    def delete_rows(self, indices: Collection[int]) -> list[TextEdit]:
        ranges = [(span.start, span.end) for span in self._parse_case_spans()]
        if find_json_row_array(self.path, self.text) is None:
            return [self._delete_lines(*ranges[index]) for index in indices]
        return _delete_list_items(ranges, indices)

    def _parse_case_spans(self) -> list[JsonSpan]:
        """Return the span of each case. Blank rows are not cases, and are skipped."""
        spans = parse_json_row_spans(self.path, self.text)
        if len(spans) == len(self.cases):
            return spans
        return [span for span in spans if build_table("", [(0, span.value)]).rows]

    def _extend_array(self, array: JsonSpan, rows: list[Case]) -> TextEdit:
        """Return an edit that appends rows to a non-empty array, indented like its last item."""
        *_, last_item = iter_json_children(self.text, array)
        whitespace = self.text[_skip_whitespace_back(self.text, last_item.start) : last_item.start]
        item_indent = re.split(r"[\r\n]", whitespace)[-1]
        key_match = re.match(r"\{[\r\n]+([ \t]*)", self.text[last_item.start : last_item.end])
        key_indent = key_match[1].removeprefix(item_indent) if key_match else None
        items = (_format_json(row, key_indent).replace("\n", "\n" + item_indent) for row in rows)
        insertion = "".join(f",{whitespace}{item}" for item in items)
        return TextEdit(last_item.end, last_item.end, insertion)

    def _insert_member(self, span: JsonSpan, key: str, value: Any) -> TextEdit:
        """Return an edit that adds a key to an object, spaced like its first key."""
        body = self.text[span.start + 1 : span.end - 1]
        whitespace = body.removesuffix(body.lstrip())
        if whitespace.strip(" "):
            # One key per line. A new last key would also add a comma to the previous line.
            _, first_value = next(iter_json_members(self.text, span))
            offset = first_value.end
        else:
            offset = _skip_whitespace_back(self.text, span.end - 1)
        member = f"{_format_json(key)}: {_format_json(value)}"
        return TextEdit(offset, offset, f",{whitespace or ' '}{member}")


class _YamlDocument(CasesDocument):
    """A YAML file. Changed cells and flow-style rows are written as JSON, which is valid YAML."""

    def append_rows(self, rows: list[Case]) -> list[TextEdit]:
        row_list = self._row_list
        if row_list is None:
            return [self._insert_lines(len(self.text), _format_yaml(rows))]
        if not row_list.flow_style:
            offset = self._find_line_end(self._find_node_end(row_list))
            lines = textwrap.indent(_format_yaml(rows), " " * row_list.start_mark.column)
            return [self._insert_lines(offset, lines)]
        items = ", ".join(map(_format_json, rows))
        if row_list.value:
            offset = row_list.value[-1].end_mark.index
            return [TextEdit(offset, offset, f", {items}")]
        offset = row_list.start_mark.index + 1
        return [TextEdit(offset, offset, items)]

    def set_cells(self, changes: CellChanges) -> list[TextEdit]:
        case_nodes = self._list_case_nodes()
        edits = []
        for index, cells in changes.items():
            node = case_nodes[index]
            members = {normalize_column_name(key.value): (key, value) for key, value in node.value}
            for column, value in cells.items():
                if column in members:
                    key_node, value_node = members[column]
                    end = self._find_node_end(value_node)
                    edits.append(TextEdit(key_node.end_mark.index, end, f": {_format_json(value)}"))
                else:
                    # Insert before the second key, if there is one, to keep the `- ` line intact.
                    next_key, _ = node.value[1] if len(node.value) > 1 else node.value[0]
                    mark = next_key.start_mark
                    separator = ", " if node.flow_style else "\n" + " " * mark.column
                    insertion = f"{column}: {_format_json(value)}{separator}"
                    edits.append(TextEdit(mark.index, mark.index, insertion))
        return edits

    def delete_rows(self, indices: Collection[int]) -> list[TextEdit]:
        nodes = self._list_case_nodes()
        ranges = [(node.start_mark.index, self._find_node_end(node)) for node in nodes]
        if self._row_list.flow_style:
            return _delete_list_items(ranges, indices)
        # An item starts at its dash, which may be on an earlier line than its first key.
        return [
            self._delete_lines(self.text.rindex("-", 0, start), end)
            for start, end in (ranges[index] for index in indices)
        ]

    @cached_property
    def _row_list(self) -> Any:
        """The sequence node that lists the rows, or None if there is none yet."""
        return find_yaml_row_list(self.path, self.text)

    def _list_case_nodes(self) -> list[Any]:
        """Return the mapping node of each case. Blank rows are not cases, and are skipped."""
        nodes = self._row_list.value
        return [node for node in nodes if any(value.value for _, value in node.value)]

    def _find_node_end(self, node: Any) -> int:
        """Return the offset at which a node's text ends.

        The end mark of a block collection lies after any comments that follow it, so this uses the
        end mark of its last scalar or flow collection.
        """
        leaf = node
        while not isinstance(leaf.value, str) and not leaf.flow_style:
            leaf = leaf.value[-1][1] if leaf.id == "mapping" else leaf.value[-1]
        last_item = node.value[-1] if node.id == "sequence" and node.value else node
        # An alias has the marks of its anchor, which is earlier in the file.
        is_alias = leaf.start_mark.index < last_item.start_mark.index
        return _skip_whitespace_back(self.text, (node if is_alias else leaf).end_mark.index)


class _CsvDocument(CasesDocument):
    """A CSV or TSV file. A new column adds a field to every record."""

    def append_rows(self, rows: list[Case]) -> list[TextEdit]:
        return self._edit_records({}, rows)

    def set_cells(self, changes: CellChanges) -> list[TextEdit]:
        changes_by_line = {self.table.rows[index].line: cells for index, cells in changes.items()}
        return self._edit_records(changes_by_line, [])

    def delete_rows(self, indices: Collection[int]) -> list[TextEdit]:
        records, _ = self._records_and_separator
        lines = {self.table.rows[index].line for index in indices}
        return [
            TextEdit(self.line_offsets[record.line - 1], self.line_offsets[record.last_line], "")
            for record in records
            if record.line in lines
        ]

    @cached_property
    def _records_and_separator(self) -> tuple[list[SheetRecord], str]:
        header_hints = build_header_hints(self.column_mapping.values())
        return parse_csv_records(self.path, self.text, header_hints)

    def _convert_newlines(self, text: str) -> str:
        """Return `text` unchanged, because a line ending in a quoted field is data."""
        return text

    def _edit_records(
        self, changes_by_line: dict[int, Case], new_rows: list[Case]
    ) -> list[TextEdit]:
        """Return the edits that set cells, append rows, and add the columns that either needs."""
        records, separator = self._records_and_separator
        old_columns = [normalize_column_name(cell) for cell in records[0].cells] if records else []
        rows = [*changes_by_line.values(), *new_rows]
        used_columns = dict.fromkeys(normalize_column_name(key) for row in rows for key in row)
        new_headers = {column: column for column in used_columns if column not in old_columns}
        columns = [*old_columns, *new_headers]

        def format_record(raw_fields: list[str], cells: Case) -> str:
            """Join a record's existing fields, padded to all columns, with `cells` set."""
            fields = raw_fields[: len(old_columns)]
            fields += [""] * (len(columns) - len(fields))
            for key, value in cells.items():
                fields[columns.index(normalize_column_name(key))] = _format_field(value, separator)
            return separator.join(fields)

        # Unlike `csv.reader`, this keeps each field's quotes and spaces.
        field_pattern = re.compile(
            rf'( *"(?:[^"]+|"")*+"(?={separator})|[^{separator}]*){separator}'
        )
        edits = []
        for record in records:
            if not new_headers and record.line not in changes_by_line:
                continue
            start = self.line_offsets[record.line - 1]
            record_text = self.text[start : self.line_offsets[record.last_line]].rstrip("\r\n")
            is_header = record.cells == records[0].cells
            cells = new_headers if is_header else changes_by_line.get(record.line, {})
            replacement = format_record(field_pattern.findall(record_text + separator), cells)
            edits.append(TextEdit(start, start + len(record_text), replacement))
        appended_rows = new_rows if records else [new_headers, *new_rows]
        if appended_rows:
            lines = "".join(format_record([], row) + self.newline for row in appended_rows)
            edits.append(self._insert_lines(len(self.text), lines))
        return edits


def _format_json(value: Any, indent: str | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _format_yaml(rows: list[Case]) -> str:
    """Format rows as a block sequence without aliases."""
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    # PyYAML would not quote the string "1e3", which evalkit's reader parses as a number.
    Dumper.add_implicit_resolver(TAG_PREFIX + "float", re.compile(r"[-.\d]+[eE]"), None)
    return yaml.dump(rows, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _format_field(value: Any, separator: str) -> str:
    """Format a value as a CSV field, with a formula escaped and with quotes only if needed."""
    text = escape_formula(to_text(value))
    if re.search(rf'["\r\n{separator}]|^ ', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def _skip_whitespace_back(text: str, offset: int) -> int:
    """Return `len(text[:offset].rstrip())` without copying the text."""
    while offset > 0 and text[offset - 1].isspace():
        offset -= 1
    return offset


def _delete_list_items(ranges: list[tuple[int, int]], indices: Collection[int]) -> list[TextEdit]:
    """Return the edits that delete items, each with one comma, from a list in brackets.

    Args:
        ranges: The start and end offsets of every item.
        indices: The items to delete.
    """
    starts, ends = zip(*ranges, strict=True)
    last_retained = max(set(range(len(ranges))).difference(indices), default=-1)
    edits = [TextEdit(starts[i], starts[i + 1], "") for i in indices if i < last_retained]
    if last_retained < len(ranges) - 1:  # trailing items are deleted with the comma before them
        start = ends[last_retained] if last_retained >= 0 else starts[0]
        edits.append(TextEdit(start, ends[-1], ""))
    return edits
