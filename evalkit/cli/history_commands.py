"""Commands that need only the run store: runs, export and prune.

To start quickly, this module imports neither `evalkit.results` nor `evalkit.suite`.
"""

from pathlib import Path
from typing import Any

import click

from evalkit._utils.text import format_count
from evalkit._utils.units import format_percent, format_usd
from evalkit.cases import write_table
from evalkit.cli.options import PATH_TYPE, json_option, run_argument
from evalkit.cli.output import print_json, print_line, print_table
from evalkit.records.frames import build_wide_frame
from evalkit.storage.history import build_history_row, find_suite_runs, prune
from evalkit.storage.store import Store


@click.command("runs")
@click.argument("suite", required=False, metavar="[SUITE]")
@click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="Number of runs."
)
@json_option
def list_runs(suite: str | None, limit: int, as_json: bool) -> None:
    """List the latest stored runs, of all suites or of one, by its name or its path."""
    rows = list(map(build_history_row, find_suite_runs(suite, include_extra=True)[-limit:]))
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        formatted_rows = [_format_history_row(row) for row in rows]
        headers = list(formatted_rows[0])
        print_table(headers, (list(row.values()) for row in formatted_rows), text_column_count=6)
    else:
        print_line("No runs are stored yet.")


def _format_history_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return the table cells of one stored run, by column header."""
    spent_usd = (row["spent_usd"] or 0.0) + (row["discarded_usd"] or 0.0)
    is_spend_known = row["spent_usd"] is not None or (spent_usd and not row["trials"])
    return {
        "run": row["run_id"],
        "started (UTC)": row["started"][:16].replace("T", " "),
        "suite": row["suite"],
        "variant": row["variant"],
        "for": row["purpose"],
        "result": (row["verdict"] or "") if row["complete"] else "incomplete",
        "trials": row["trials"] or "",
        "passed": row["gap"] or (format_percent(row["pass_rate"]) if row["trials"] else ""),
        "spent": format_usd(spent_usd) if is_spend_known else "",
    }


@click.command("export")
@run_argument
@click.argument("file", type=PATH_TYPE)
def export_run(run_id: str, file: Path) -> None:
    """Write a run's trials as .csv, .xlsx, .parquet or .jsonl."""
    with Store() as store:
        run = store.load_run(run_id)
        write_table(build_wide_frame(run), file)
        store.add_output_file(file)
    print_line(f"Wrote {format_count(len(run.trials), 'trial')} to {file}.")


@click.command("prune")
@click.option(
    "--older-than", type=float, required=True, metavar="DAYS", help="Minimum age. 0 deletes all."
)
@click.option("--keep-runs", is_flag=True, help="Delete only cached replies.")
@click.option("--keep-cache", is_flag=True, help="Delete only runs.")
def prune_store(older_than: float, keep_runs: bool, keep_cache: bool) -> None:
    """Delete old runs and cached replies. A run in progress is kept."""
    run_count, reply_count = prune(older_than, runs=not keep_runs, replies=not keep_cache)
    replies = format_count(reply_count, "cached reply", "cached replies")
    print_line(f"Deleted {format_count(run_count, 'run')} and {replies}.")
