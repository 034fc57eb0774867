"""Commands for a suite's cases and file: lint, add, sample, graduate and schema."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalkit._utils.text import format_count, format_list
from evalkit.cases import build_cases_frame, write_table
from evalkit.cases.feedback import sample_rows
from evalkit.cli.options import PATH_TYPE, json_option, suite_argument
from evalkit.cli.output import print_json, print_line
from evalkit.cli.suite_loading import open_suite
from evalkit.errors import DataError
from evalkit.suite.initial_cases import add_cases_to_suite
from evalkit.suite.schema import build_json_schema


@click.command("lint")
@suite_argument
@click.option("--strict", is_flag=True, help="Exit 1 if there is any finding.")
@json_option
def lint_cases(suite_path: Path, strict: bool, as_json: bool) -> None:
    """Find duplicate cases, label mistakes and undersized categories."""
    with open_suite(suite_path, {}) as (suite, _):
        findings = suite.lint()
    if as_json:
        print_json({"suite": suite.name, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print_line(f"{finding.kind}: {finding.message}")
        print_line(f"{suite.name}: {format_count(len(findings), 'finding')}", bold=True)
    if strict and findings:
        sys.exit(1)


@click.command("add")
@suite_argument
@click.argument("file", type=PATH_TYPE, required=False)
@click.option("--input", help="The input of one new case.")
@click.option("--expected", help="The new case's expected output.")
@click.option("--category", help="The new case's category.")
@click.option("--notes", help="Notes on the new case, such as its source.")
@click.option(
    "--set", "assignments", multiple=True, metavar="COLUMN=VALUE", help="Set any other column."
)
def add_cases(
    suite_path: Path, file: Path | None, assignments: tuple[str, ...], **cells: Any
) -> None:
    """Append a bug report, thumbs-down feedback or labelled logs.

    FILE is a table of feedback or of new cases, or a .labels.jsonl file.
    """
    if not all("=" in assignment for assignment in assignments):
        raise click.UsageError("--set takes COLUMN=VALUE.")
    new_case = {column: value for column, value in cells.items() if value is not None}
    new_case |= dict(assignment.split("=", 1) for assignment in assignments)
    if bool(file) == bool(new_case):
        raise click.UsageError("Give either a FILE, or one case with --input and the rest.")
    with redirect_stdout(sys.stderr):  # keep what the suite's code prints out of the results
        added, duplicates = add_cases_to_suite(suite_path, file or new_case)
    if duplicates:
        duplicate_ids = format_list([duplicate["id"] for duplicate in duplicates])
        print_line(f"Skipped {format_count(len(duplicates), 'duplicate')} of {duplicate_ids}.")
    added_ids = format_list([case["id"] for case in added])
    print_line(f"Added {format_count(len(added), 'case')}. {added_ids}".strip())
    if added:
        print_line("A failing new case blocks the gate until it is fixed, or until you accept it.")


@click.command("sample")
@click.argument("log", type=PATH_TYPE)
@click.argument("file", type=PATH_TYPE)
@click.option(
    "--size", type=click.IntRange(1), default=100, show_default=True, help="Number of rows."
)
@click.option("--seed", type=int, default=0, help="Random seed.")
def sample_log(log: Path, file: Path, size: int, seed: int) -> None:
    """Sample rows of a production log into FILE, for review."""
    if file.exists():
        raise DataError(f"{file} already exists. Choose another name.")
    rows = sample_rows(log, size, seed)
    write_table(build_cases_frame(rows), file)
    print_line(f"Wrote {format_count(len(rows), 'row')} to {file}.")


@click.command("graduate")
@suite_argument
@click.option("--min-runs", default=5, show_default=True, help="Runs that a case must have passed.")
@click.option(
    "--min-versions", default=2, show_default=True, help="Task versions that those runs must span."
)
@click.option("--dry-run", is_flag=True, help="Only show the diff.")
def graduate_cases(suite_path: Path, min_runs: int, min_versions: int, dry_run: bool) -> None:
    """Mark the cases that have always passed as must_pass."""
    with open_suite(suite_path, {}) as (suite, _):
        diff = suite.graduate(min_runs=min_runs, min_versions=min_versions, write=not dry_run)
    if diff:
        print_line(diff.rstrip("\n"))
    else:
        print_line(
            f"No unmarked case has passed in {format_count(min_runs, 'run')} and "
            f"{format_count(min_versions, 'version')} of the task without ever failing."
        )


@click.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of suite.yaml, for editors."""
    click.echo(json.dumps(build_json_schema(), indent=2))
