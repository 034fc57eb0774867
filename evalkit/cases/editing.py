"""Appending, updating and deleting cases in a file, preserving all other text byte for byte.

Every edited text is parsed and checked before it replaces the file. The file is locked from the
read to the write, so that concurrent edits are all kept.
"""

import codecs
import difflib
import io
import tempfile
from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from evalkit._utils.files import lock_file, write_text_atomically
from evalkit._utils.redaction import redact_data, register_secrets
from evalkit.cases.attachment import ATTACHMENTS_COLUMN, rebase_attachment_paths
from evalkit.cases.cells import Case, read_bytes
from evalkit.cases.column_mapping import ColumnMapping
from evalkit.cases.conversion import ALTERNATIVE_INPUT_COLUMNS
from evalkit.cases.identity import canonicalize_value, format_input_line, sanitize_name
from evalkit.cases.loading import read_cases
from evalkit.cases.tables import build_table
from evalkit.cases.text_edits import CasesDocument, TextEdit, open_document
from evalkit.errors import DataError, format_suggestion


class AppendResult(NamedTuple):
    """The result of adding cases to a file.

    Attributes:
        added: The new cases as they are read from the file, with their ids.
        duplicates: For each row that was skipped, the case that already has its input.
    """

    added: list[Case]
    duplicates: list[Case]


def append_cases(
    path: str | Path,
    new_rows: Iterable[Mapping[str, Any]],
    columns: ColumnMapping | None = None,
    input_columns: Collection[str] = (),
    output_column: str = "output",
    validate: Callable[[list[Case]], None] | None = None,
    other_cases: Sequence[Case] = (),
) -> AppendResult:
    """Append rows to a cases file, skipping each row whose input a case already has.

    Args:
        path: A JSON Lines, JSON, YAML, CSV or TSV file.
        new_rows: The rows, keyed by evalkit's column names. Credentials in them are redacted.
        columns: The file's column mapping.
        input_columns: The columns that the task reads in addition to `input`. Rows that differ in
            one of them are not duplicates.
        output_column: The column of recorded outputs.
        validate: Called with all resulting cases before the file is saved. It may raise to cancel.
        other_cases: The cases in the suite's other files.
    """
    register_secrets()
    with lock_file(Path(path)):
        document = open_document(Path(path), columns, output_column)
        cases = [*other_cases, *document.cases]
        old_count = len(cases)
        index_by_input = {format_input_line(case, input_columns): i for i, case in enumerate(cases)}
        unique_rows: list[Case] = []
        duplicate_indices = []
        for _, cells in build_table("New case", enumerate(new_rows, 1)).rows:
            row = _sanitize_row(document, cells)
            input_text = format_input_line(read_cases([row])[0], input_columns)
            if input_text in index_by_input:
                duplicate_indices.append(index_by_input[input_text])
            else:
                index_by_input[input_text] = old_count + len(unique_rows)
                unique_rows.append(row)
        if unique_rows:
            text, file_cases = _build_appended_text(document, unique_rows, other_cases)
            cases = [*other_cases, *file_cases]
            if validate:
                validate(cases)
            _save_text(document, text)
    return AppendResult(cases[old_count:], [cases[index] for index in duplicate_indices])


def mark_must_pass(
    path: str | Path,
    case_ids: Iterable[str],
    columns: ColumnMapping | None = None,
    write: bool = True,
    output_column: str = "output",
) -> str:
    """Set `must_pass` on the cases with `case_ids`, and save the file if `write` is true.

    Returns:
        The change as a unified diff, or "" if the cases are already marked.
    """
    with lock_file(Path(path)) if write else nullcontext():
        document = open_document(Path(path), columns, output_column)
        case_ids = set(case_ids)
        existing_ids = {case["id"] for case in document.cases}
        if unknown_ids := case_ids - existing_ids:
            unknown_id = min(unknown_ids)
            suggestion = format_suggestion(unknown_id, existing_ids)
            raise DataError(f"{path}: there is no case {unknown_id!r}. {suggestion}")
        marked_cases = [
            case | {"must_pass": True} if case["id"] in case_ids else case
            for case in document.cases
        ]
        edits = _compute_edits(document, marked_cases)
        if not edits:
            return ""
        text = document.apply_edits(edits)
        _verify_text(document, text, marked_cases)
        if write:
            _save_text(document, text)
    return _format_diff(document, edits)


def revise_cases(
    path: str | Path,
    revise: Callable[[Case], Case | None],
    columns: ColumnMapping | None = None,
    output_column: str = "output",
) -> list[tuple[Case, Case | None]]:
    """Replace each case in a file with `revise(case)`, or delete it if that is None.

    Returns:
        The old and the new version of each case that changed.
    """
    with lock_file(Path(path)):
        document = open_document(Path(path), columns, output_column)
        revised_cases = [revise(case) for case in document.cases]
        pairs = zip(document.cases, revised_cases, strict=True)
        changed_pairs = [
            (old_case, new_case) for old_case, new_case in pairs if old_case != new_case
        ]
        if changed_pairs:
            text = document.apply_edits(_compute_edits(document, revised_cases))
            _verify_text(document, text, [case for case in revised_cases if case is not None])
            _save_text(document, text)
    return changed_pairs


def _sanitize_row(document: CasesDocument, row: Case) -> Case:
    """Return a row with credentials redacted, and attachment paths relative to the file."""
    if "id" in row:
        row = row | {"id": sanitize_name(row["id"])}
    is_column_ignored = not document.column_mapping.get(ATTACHMENTS_COLUMN, ATTACHMENTS_COLUMN)
    if ATTACHMENTS_COLUMN in row and not is_column_ignored:
        [case] = read_cases([row])
        if any(Path(path).is_absolute() for path in case.get(ATTACHMENTS_COLUMN, ())):
            directory = document.path.parent.resolve()
            rebased_case = rebase_attachment_paths(directory, case, directory)
            row = row | {ATTACHMENTS_COLUMN: rebased_case[ATTACHMENTS_COLUMN]}
    return dict(redact_data(row))


def _build_appended_text(
    document: CasesDocument, rows: list[Case], other_cases: Sequence[Case]
) -> tuple[str, list[Case]]:
    """Return the document's verified text with `rows` appended, and the cases in that text."""
    has_input = any(case.keys() & {"input", *ALTERNATIVE_INPUT_COLUMNS} for case in document.cases)
    if document.cases and not has_input and any("input" in row for row in rows):
        raise DataError(f"{document.path}: there is no input column. Map one with `columns`.")
    # Reading all cases together gives the new ones ids that are unique in the suite. Files that
    # were read separately may share a default id, which must not be reported as a duplicate.
    file_ids = {case["id"] for case in document.cases}
    other_cases = [case for case in other_cases if case["id"] not in file_ids]
    expected_cases = read_cases([*other_cases, *document.cases, *rows])[len(other_cases) :]
    existing_cases = expected_cases[: len(document.cases)]
    new_cases = expected_cases[len(document.cases) :]
    if document.column_mapping.get("id", "id") in document.table.headers:
        # The placeholder makes `id` the first key.
        rows = [
            {"id": None, **row} | {"id": case["id"]}
            for row, case in zip(rows, new_cases, strict=True)
        ]
    edits = document.append_rows([document.to_source_columns(row) for row in rows])
    text = document.apply_edits(edits)
    return text, _verify_text(document, text, existing_cases, new_cases)


def _compute_edits(document: CasesDocument, new_cases: Sequence[Case | None]) -> list[TextEdit]:
    """Return the edits that turn each case into the same item of `new_cases`. None deletes it."""
    changes = {}
    deleted_indices = []
    for index, (old_case, new_case) in enumerate(zip(document.cases, new_cases, strict=True)):
        if new_case is None:
            deleted_indices.append(index)
        elif new_case != old_case:
            changes[index] = {
                document.column_mapping.get(column) or column: new_case.get(column)
                for column in old_case | new_case
                if old_case.get(column) != new_case.get(column)
            }
    deletions = sorted(document.delete_rows(deleted_indices)) if deleted_indices else []
    updates = document.set_cells(changes) if changes else []

    def is_deleted(offset: int) -> bool:
        preceding_count = bisect(deletions, offset, key=lambda deletion: deletion.start)
        return preceding_count > 0 and offset < deletions[preceding_count - 1].end

    # Adding a column to a CSV file updates every row, including those being deleted.
    return deletions + [update for update in updates if not is_deleted(update.start)]


def _verify_text(
    document: CasesDocument, text: str, existing_cases: list[Case], new_cases: Sequence[Case] = ()
) -> list[Case]:
    """Parse an edited text and return its cases.

    Raises:
        DataError: The text does not hold `existing_cases` followed by `new_cases`. A new case may
            have additional columns.
    """
    with tempfile.TemporaryDirectory() as directory:
        draft_path = Path(directory, document.path.name)
        draft_path.write_bytes(text.encode())
        try:
            cases = open_document(draft_path, document.column_mapping, document.output_column).cases
        except DataError as error:
            cause = str(error).replace(str(draft_path), "the edited text")
            raise DataError(f"{document.path}: not modified, because of {cause}") from None
    # Ids are checked separately, and the source of a mapped column changes with its target.
    ignored_columns = {"id", *document.column_mapping.values()}

    def canonicalize_case(case: Case) -> set[tuple[str, str]]:
        """Return the name and canonical value of each non-blank cell that is compared."""
        cells = ((key, canonicalize_value(case[key])) for key in case.keys() - ignored_columns)
        return {(key, value) for key, value in cells if value}

    is_valid = (
        len(cases) == len(existing_cases) + len(new_cases)
        and {case["id"] for case in existing_cases} <= {case["id"] for case in cases}
        and all(
            actual == expected or canonicalize_case(actual) == canonicalize_case(expected)
            for actual, expected in zip(cases, existing_cases, strict=False)
        )
        and all(
            canonicalize_case(actual) >= canonicalize_case(expected)
            for actual, expected in zip(cases[len(existing_cases) :], new_cases, strict=True)
        )
    )
    if not is_valid:
        raise DataError(
            f"{document.path}: cannot be edited safely, because the edited text would not hold the "
            "intended cases. Make the change manually."
        )
    return cases


def _save_text(document: CasesDocument, text: str) -> None:
    """Replace the file atomically, unless an editor changed it. Keep a byte-order mark."""
    if read_bytes(document.path) != document.raw_bytes:
        raise DataError(f"{document.path}: changed while it was being edited. Try again.")
    byte_order_mark = "\ufeff" if document.raw_bytes.startswith(codecs.BOM_UTF8) else ""
    write_text_atomically(document.path, byte_order_mark + text)


def _format_diff(document: CasesDocument, edits: list[TextEdit]) -> str:
    """Format edits as a unified diff with one line of context.

    Only the edited lines are passed to difflib, which takes quadratic time on a whole file.
    """
    old_lines = _split_lines(document.text)
    offsets = document.line_offsets
    diff_lines: list[str] = []  # every line of the file, prefixed with " ", "-" or "+"
    previous_stop = 0
    for start, group in groupby(sorted(edits), lambda edit: document.get_line_index(edit.start)):
        line_edits = list(group)
        stop = document.get_line_index(line_edits[-1].end) + 1
        new_lines = _split_lines(document.apply_edits(line_edits, offsets[start], offsets[stop]))
        diff_lines += [f" {line}" for line in old_lines[previous_stop:start]]
        diff_lines += _compare_lines(old_lines[start:stop], new_lines)
        previous_stop = stop
    diff_lines += [f" {line}" for line in old_lines[previous_stop:]]
    file_header = [f"--- {document.path}", f"+++ {document.path}"]
    return "\n".join([*file_header, *_iter_hunk_lines(diff_lines)]) + "\n"


def _split_lines(text: str) -> list[str]:
    """Split at LF, CR and CRLF only. `str.splitlines` also splits at characters such as U+2028."""
    return [line.rstrip("\n") for line in io.StringIO(text, newline=None)]


def _compare_lines(old_lines: list[str], new_lines: list[str]) -> list[str]:
    """Return the lines of both versions, each prefixed with " ", "-" or "+"."""
    if len(old_lines) == len(new_lines) == 1 and old_lines != new_lines:  # the common case
        return [f"-{old_lines[0]}", f"+{new_lines[0]}"]
    diff = difflib.unified_diff(old_lines, new_lines, n=len(new_lines), lineterm="")
    return list(diff)[3:]  # without the ---, +++ and @@ lines


def _iter_hunk_lines(diff_lines: list[str]) -> Iterator[str]:
    """Yield the `@@` header and the lines of each hunk, given every prefixed line of a file."""
    changed_indices = [index for index, line in enumerate(diff_lines) if line[0] != " "]
    hunk_indices = {index + offset for index in changed_indices for offset in (-1, 0, 1)}
    old_start = new_start = 1
    for is_hunk, indices in groupby(range(len(diff_lines)), lambda index: index in hunk_indices):
        lines = [diff_lines[index] for index in indices]
        old_count = sum(line[0] != "+" for line in lines)
        new_count = sum(line[0] != "-" for line in lines)
        if is_hunk:
            yield f"@@ -{old_start},{old_count} +{new_start},{new_count} @@"
            yield from lines
        old_start += old_count
        new_start += new_count
