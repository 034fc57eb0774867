"""Exit codes, and printing of text, JSON and tables without credentials or control sequences."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click

from evalkit._utils.text import sanitize_text, truncate_line

EXIT_CODE_INVALID = 2
EXIT_CODE_INTERRUPTED = 130
EXIT_CODES_BY_VERDICT = {
    "pass": 0,
    "regressed": 1,
    "invalid": EXIT_CODE_INVALID,
    "outdated": EXIT_CODE_INVALID,
}

# Key in `click.Context.meta`. It is true from when --json is parsed until JSON is printed.
JSON_PENDING_KEY = "evalkit.json_pending"

_MAX_CELL_LENGTH = 70
_LOG_WIDTH = 200  # of a table when stdout is not a terminal
# The first character of a CI log command: `::error::` at the start of a line, or `##vso[...]`.
_CI_COMMAND_PATTERN = re.compile(r"^[^\S\n]*:(?=:)|#(?=#\w*\[)", re.MULTILINE)


def print_line(text: str = "", **style: Any) -> None:
    """Print sanitized text. `style` takes the keyword arguments of `click.secho`."""
    click.secho(_escape_ci_commands(sanitize_text(text)), **style)


def print_diagnostic(message: str, level: str = "error") -> None:
    """Print `level: message` to stderr."""
    label = click.style(f"{level}:", fg="red" if level == "error" else "yellow", bold=True)
    click.echo(f"{label} {_escape_ci_commands(sanitize_text(message))}", err=True)


def print_json(data: Any) -> None:
    """Print `data` as one line of JSON, with the `#` of any CI log command as a JSON escape."""
    click.get_current_context().meta[JSON_PENDING_KEY] = False
    line = sanitize_text(json.dumps(data, default=str))
    click.echo(_CI_COMMAND_PATTERN.sub(r"\\u0023", line))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[Any]],
    text_column_count: int = 1,
    highlighted_rows: Collection[int] = (),
) -> None:
    """Print a table, or nothing if it has no rows. Cells are never interpreted as markup.

    Args:
        headers: The column titles.
        rows: The cells of each row. Each is converted to a string and truncated.
        text_column_count: Number of leading columns to align left. The rest are aligned right.
        highlighted_rows: Indexes of the rows to print in red.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            header, justify="left" if index < text_column_count else "right", overflow="fold"
        )
    for index, row in enumerate(rows):
        style = "bold red" if index in highlighted_rows else ""
        table.add_row(*(Text(truncate_line(str(cell), _MAX_CELL_LENGTH), style) for cell in row))
    if not table.rows:
        return
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    with console.capture() as capture:
        console.print(table)
    click.echo(f"\n{_escape_ci_commands(capture.get())}", nl=False)


def _escape_ci_commands(text: str) -> str:
    """Insert a space into anything that a CI runner would execute as a log command."""
    return _CI_COMMAND_PATTERN.sub(r"\g<0> ", text)
