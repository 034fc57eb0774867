"""Commands that use a writer model: improve and generate."""

import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalkit._utils.files import to_safe_file_stem, write_text_atomically
from evalkit._utils.text import format_count
from evalkit.cases import write_table
from evalkit.cli.options import (
    PATH_TYPE,
    budget_option,
    concurrency_option,
    json_option,
    suite_argument,
)
from evalkit.cli.output import EXIT_CODE_INTERRUPTED, EXIT_CODE_INVALID, print_json, print_line
from evalkit.cli.suite_loading import open_suite
from evalkit.errors import DataError
from evalkit.runner.runner import USER_INTERRUPT_REASON
from evalkit.storage.paths import get_store_directory, resolve_suite_file
from evalkit.suite.importer import SuiteImporter
from evalkit.suite.initial_cases import generate_cases_for_suite

_writer_option = click.option(
    "--writer", metavar="MODEL", help="The writer model. Default: the task's model."
)


@click.command("improve")
@suite_argument
@_writer_option
@click.option("--writer-function", metavar="MODULE:NAME", help="Use a function as the writer.")
@click.option("--max-calls", default=3000, show_default=True, help="Maximum trials in the search.")
@click.option("--seed", default=0, help="Random seed of the search.")
@budget_option
@concurrency_option
@click.option("--dry-run", is_flag=True, help="Only estimate the cost.")
@click.option("--write", is_flag=True, help="Write the prompt file, if the gain is confirmed.")
@json_option
def improve_prompt(
    suite_path: Path, writer_function: str | None, write: bool, as_json: bool, **flags: Any
) -> None:
    """Search for a better prompt, and test it on the holdout."""
    if writer_function and flags["writer"]:
        raise click.UsageError("Give --writer or --writer-function, not both.")
    with open_suite(suite_path, flags) as (suite, options):
        if writer_function:
            options["writer"] = SuiteImporter(suite.dir).import_function(writer_function)
        result = suite.improve(**options)
    has_proposal = result.prompt != result.original
    proposal_path = get_store_directory() / f"{to_safe_file_stem(suite.name)}.proposed.md"
    if has_proposal:
        write_text_atomically(proposal_path, result.prompt)
    if as_json:
        print_json(asdict(result) | {"improved": result.improved})
    elif not flags["dry_run"] or result.verdict == "too small":
        print_line(repr(result))
    if write and result.improved and result.file:
        result.save()
        print_line(f"Wrote {result.file}. Review it, and run `evalkit accept`.", err=as_json)
    elif has_proposal:
        message = f"Your prompt is unchanged. The proposed one is in {proposal_path}."
        print_line(message, err=as_json)
    if result.verdict == "unconfirmed" and not flags["dry_run"]:
        _exit_after_early_stop(result.reason)


@click.command("generate")
@suite_argument
@click.option("-n", "size", default=50, show_default=True, help="Number of candidates.")
@_writer_option
@budget_option
@click.option(
    "--cache/--no-cache", default=True, help="Reuse model replies. Disable it for new candidates."
)
@click.option(
    "--output",
    "output_path",
    type=PATH_TYPE,
    metavar="FILE",
    help="The spreadsheet to write. Default: candidates.csv in the suite's directory.",
)
def generate_cases(
    suite_path: Path, size: int, writer: str | None, output_path: Path | None, **options: Any
) -> None:
    """Generate candidate cases with a model, as a spreadsheet to review."""
    output_path = output_path or resolve_suite_file(suite_path).parent / "candidates.csv"
    if output_path.exists():
        raise DataError(f"{output_path} already exists. Delete it, or give another with --output.")
    if output_path.suffix.lower() not in (".csv", ".tsv", ".xlsx"):
        raise DataError(f"{output_path}: --output must be .csv, .tsv or .xlsx.")
    with redirect_stdout(sys.stderr):  # keep what the suite's code prints out of the results
        candidates = generate_cases_for_suite(suite_path, size, writer, **options)
    write_table(candidates, output_path)
    description = format_count(len(candidates), "model-written, model-labelled candidate")
    print_line(f"Wrote {description} to {output_path}.")
    print_line("Check each, correct its label, and put yes or no under keep. Then:")
    print_line(f"  {shlex.join(['evalkit', 'add', str(suite_path), str(output_path)])}")
    if stop_reason := candidates.attrs["stopped"]:
        _exit_after_early_stop(stop_reason)


def _exit_after_early_stop(stop_reason: str) -> None:
    """Exit with 130 if the user interrupted the command, and otherwise with 2."""
    was_interrupted = stop_reason == USER_INTERRUPT_REASON
    context = click.get_current_context()
    context.exit(EXIT_CODE_INTERRUPTED if was_interrupted else EXIT_CODE_INVALID)
