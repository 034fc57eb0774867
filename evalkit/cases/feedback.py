"""New cases from production data: thumbs-down feedback, and samples of logs."""

import random
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from evalkit._utils.text import to_text
from evalkit.cases.attachment import ATTACHMENTS_COLUMN
from evalkit.cases.cells import Case, build_line_error, normalize_column_name, parse_bool
from evalkit.cases.column_mapping import ColumnMapping, get_cell_value, normalize_column_mapping
from evalkit.cases.conversion import parse_string_list
from evalkit.cases.identity import canonicalize_value
from evalkit.cases.tables import Row, Table, build_header_hints, load_table, read_table_rows
from evalkit.errors import DataError

# The names that logs commonly use for each column, in order of preference.
_INPUT_NAMES = (
    "input", "question", "prompt", "query", "user_message", "message", "messages", "text"
)  # fmt: skip
_OUTPUT_NAMES = (
    "output", "actual_output", "model_output", "response", "completion", "reply", "answer"
)  # fmt: skip
_CORRECTION_NAMES = ("expected", "correction", "expected_output", "corrected_output")
_VOTE_NAMES = ("feedback", "user_feedback", "thumbs", "thumb", "thumbs_up", "thumbs_down", "vote")
_FALLBACK_VOTE_NAMES = ("rating", "helpful", "liked")  # not used as header hints
_NOTE_NAMES = ("notes", "comment", "reason", "feedback")

_UPVOTES = ("up", "positive", "good", "like", "helpful", "+1", "👍")
_DOWNVOTES = ("down", "negative", "bad", "dislike", "unhelpful", "not helpful", "-1", "-1.0", "👎")


def find_input_column(row: Case, output: str | None) -> str:
    """Return the name of the column that holds a logged row's input.

    This is `input` if the row has it, or else the first common input name whose value differs from
    `output`. If there is none, it is `input`.
    """
    if "input" in row:
        return "input"
    names = (name for name in _INPUT_NAMES if name in row and to_text(row[name]) != output)
    return next(names, "input")


def read_feedback(
    path: str | Path, columns: ColumnMapping | None = None, used_columns: Collection[str] = ()
) -> list[Case]:
    """Convert the thumbs-down rows of a file to new cases, or all rows if it has no vote column.

    A rejected output is copied to `notes`, never to `expected`. Columns that the suite does not
    use, such as a user's email address, are omitted.

    Args:
        path: The feedback file, in any table format.
        columns: The suite's column mapping.
        used_columns: The columns that the suite's task and scorers read.
    """
    path = Path(path)
    mapping = normalize_column_mapping(columns)
    table = load_table(path, build_header_hints([*mapping.values(), *_VOTE_NAMES]))
    vote_column, rows = _select_downvoted_rows(path, table)
    sources_by_column = _list_source_columns(table, mapping, used_columns, bool(vote_column))
    input_columns = ["input", *map(normalize_column_name, used_columns)]
    # A used column that the file has stays in the case when blank, so it is not reported missing.
    nullable_columns = table.headers.keys() & (set(used_columns) - {"input", "expected"})
    cases = []
    for line, cells in rows:
        case = {
            name: _get_first_value(cells, sources) for name, sources in sources_by_column.items()
        }
        if all(case.get(column) is None for column in input_columns):
            cause = f"no input. Name its column one of {', '.join(_INPUT_NAMES)}"
            raise build_line_error(path, line, cause)
        _add_notes(case, cells, vote_column)
        if case.get(ATTACHMENTS_COLUMN) and mapping.get(ATTACHMENTS_COLUMN, ATTACHMENTS_COLUMN):
            case[ATTACHMENTS_COLUMN] = _resolve_paths(path, line, case[ATTACHMENTS_COLUMN])
        cases.append(
            {
                key: value
                for key, value in case.items()
                if value is not None or key in nullable_columns
            }
        )
    return cases


def _get_first_value(cells: Case, column_paths: list[str]) -> Any:
    """Return the first non-blank value among `column_paths`, or None."""
    values = (get_cell_value(cells, column_path) for column_path in column_paths)
    return next((value for value in values if value is not None), None)


def _add_notes(case: Case, cells: Case, vote_column: str | None) -> None:
    """Set the case's `notes` from a feedback row's comments and rejected output.

    An `expected` value that only repeats the rejected output is cleared.
    """
    notes = [to_text(cells[name]) for name in _NOTE_NAMES if name in cells and name != vote_column]
    output_column = next((name for name in _OUTPUT_NAMES if name in cells), None)
    if vote_column and output_column:
        rejected_output = cells[output_column]
        notes.append(f"Rejected output: {to_text(rejected_output)}")
        if canonicalize_value(rejected_output) == canonicalize_value(case["expected"]):
            case["expected"] = None
    case["notes"] = " | ".join(notes) or None


def _list_source_columns(
    table: Table, mapping: ColumnMapping, used_columns: Collection[str], has_votes: bool
) -> dict[str, list[str]]:
    """Map each column of a new case to the table columns that may hold it, best first."""
    names = {"category", "tags", "split", "scorers", *mapping}
    names.update(map(normalize_column_name, used_columns))
    names |= {name for name in table.headers if name.startswith("expected_")} - {*_CORRECTION_NAMES}
    names -= {"input", "expected", "output"}
    copied_names = sorted(names - {"id"}) if has_votes else [*sorted(names), "id", "must_pass"]
    sources_by_column = {"input": list(_INPUT_NAMES), "expected": list(_CORRECTION_NAMES)}
    sources_by_column |= {name: [name] for name in copied_names}
    for target, source in mapping.items():
        # A suite may map `expected` to "answer", but beside a vote that is the rejected output.
        is_rejected_output = has_votes and source in _OUTPUT_NAMES
        if source and target in sources_by_column and not is_rejected_output:
            sources_by_column[target].insert(0, source)
    return sources_by_column


def _resolve_paths(feedback_path: Path, line: int, cell: Any) -> list[str]:
    """Return a cell's attachment paths as absolute paths, since the case moves to another file."""
    try:
        entries = parse_string_list(cell) or []
    except ValueError as error:
        raise build_line_error(feedback_path, line, error) from None
    return [str(feedback_path.parent.resolve() / entry.strip()) for entry in entries]


def _select_downvoted_rows(path: Path, table: Table) -> tuple[str | None, list[Row]]:
    """Return the first column that holds only votes, and its downvoted rows. A blank is no vote.

    If no column has a vote column's name, return None and all rows.

    Raises:
        DataError: Every column with such a name holds something other than votes.
    """
    columns = [name for name in (*_VOTE_NAMES, *_FALLBACK_VOTE_NAMES) if name in table.headers]
    columns.sort(key=lambda name: all(name not in row.cells for row in table.rows))  # blanks last
    errors = []
    for column in columns:
        try:
            return column, [row for row in table.rows if _is_downvoted(path, row, column)]
        except DataError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None, table.rows


def _is_downvoted(path: Path, row: Row, vote_column: str) -> bool:
    """Return whether a row has a negative vote, raising DataError if its cell is not a vote."""
    if vote_column not in row.cells:
        return False
    vote = row.cells[vote_column]
    # Remove a "thumbs" prefix, and a skin tone modifier after an emoji.
    word = re.sub(r"^thumbs?[ _-]?|(?<=[👍👎]).+", "", str(vote).strip().lower())
    if word in _UPVOTES or word in _DOWNVOTES:
        return word in _DOWNVOTES
    try:
        return parse_bool(word) if vote_column == "thumbs_down" else not parse_bool(word)
    except ValueError:
        cause = f"{vote_column} is {vote!r}, which is not up or down, yes or no, 1 or 0"
        raise build_line_error(path, row.line, cause) from None


def sample_rows(path: str | Path, sample_size: int, seed: int = 0) -> list[Case]:
    """Return a uniform random sample of up to `sample_size` rows of a file, in the file's order."""
    rows = read_table_rows(path)
    if sample_size < 1:
        raise DataError(f"{path}: a sample needs at least one row, not {sample_size}.")
    indices = random.Random(seed).sample(range(len(rows)), min(sample_size, len(rows)))
    return [rows[index].cells for index in sorted(indices)]
