"""Commands that measure a judge's agreement with labels: label, agreement and rejudge."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalkit._utils.text import format_count
from evalkit._utils.units import format_percent
from evalkit.cli.options import PATH_TYPE, budget_option, json_option, run_argument, suite_argument
from evalkit.cli.output import print_json, print_line, print_table
from evalkit.cli.suite_loading import open_suite
from evalkit.labels.agreement import Agreement
from evalkit.results.run import load_run

_scorer_option = click.option(
    "--scorer", metavar="NAME", help="The scorer. Default: the run's only judge."
)


@click.command("label")
@run_argument
@click.option(
    "--export", "export_path", type=PATH_TYPE, metavar="FILE", help="Write a spreadsheet to grade."
)
@click.option(
    "--import", "import_path", type=PATH_TYPE, metavar="FILE", help="Save a spreadsheet's labels."
)
@click.option("--size", type=click.IntRange(1), help="Number of outputs. Default: 10%, or 20.")
@click.option("--labeller", metavar="NAME", help="The labeller of rows that do not name one.")
@_scorer_option
def label_outputs(
    run_id: str,
    export_path: Path | None,
    import_path: Path | None,
    size: int | None,
    labeller: str | None,
    scorer: str | None,
) -> None:
    """Export a blind sample of a run to grade, or import the grades."""
    if export_path and not import_path:
        output_count = load_run(run_id).export_labels(export_path, scorer, size=size)
        outputs = format_count(output_count, "output")
        print_line(f"Wrote {outputs} to {export_path}. Once it is graded, --import it.")
    elif import_path and not export_path:
        label_count = load_run(run_id).import_labels(import_path, scorer, labeller=labeller)
        print_line(f"Saved {format_count(label_count, 'label')}. Next: evalkit agreement {run_id}")
    else:
        raise click.UsageError("Give either --export FILE or --import FILE.")


@click.command("agreement")
@run_argument
@_scorer_option
@json_option
def show_agreement(run_id: str, scorer: str | None, as_json: bool) -> None:
    """Show how well a scorer agrees with the saved labels."""
    agreement = load_run(run_id).agreement(scorer)
    if as_json:
        print_json(asdict(agreement))
    else:
        _print_agreement(agreement)


def _print_agreement(agreement: Agreement) -> None:
    """Print the statistics, the corrected pass rate, and the cases where labellers disagree."""
    outputs = format_count(agreement.n, "labelled output")
    print_line(f"{agreement.scorer} against {outputs}", bold=True)
    rows = [
        (name, f"{getattr(agreement, name):.2f}", f"{low:.2f} to {high:.2f}")
        for name, (low, high) in agreement.intervals.items()
    ]
    print_table(["statistic", "value", "95% interval"], rows)
    if corrected := agreement.corrected:
        rate = format_percent(corrected.rate)
        label = "rough 95% interval" if corrected.rough else "95% interval"
        interval = f"{label} {format_percent(corrected.low)} to {format_percent(corrected.high)}"
        print_line(f"\nIt passed {format_percent(agreement.judge_rate)}.")
        print_line(f"Corrected for its mistakes, the pass rate is {rate} ({interval}).")
    for caveat in agreement.caveats:
        print_line(caveat, fg="yellow")
    disputed_rows = [
        (case.case_id, case.passed_by, case.failed_by, "tie" if case.tie else "")
        for case in agreement.divided
    ]
    headers = ["people split on", "passed by", "failed by", ""]
    print_table(headers, disputed_rows, text_column_count=4)


@click.command("rejudge")
@suite_argument
@budget_option
def rejudge_labels(suite_path: Path, **flags: Any) -> None:
    """Score the labelled outputs again, after a rubric change."""
    with open_suite(suite_path, flags) as (suite, options):
        result = suite.rejudge(**options)
    if result:
        print_line(f"Judged {format_count(result, 'labelled output')} again.")
    else:
        print_line("No label is stale.")
    for scorer, before, after in result.changes:
        print_line(f"\n{scorer} against {format_count(after.n, 'labelled output')}", bold=True)
        rows = [
            (name, _format_statistic(before, name), _format_statistic(after, name))
            for name in before.intervals | after.intervals
        ]
        print_table(["with 95% intervals", "before", "after"], rows)
        for caveat in after.caveats:
            print_line(caveat, fg="yellow")


def _format_statistic(agreement: Agreement, name: str) -> str:
    """Format a statistic and its interval, as in "0.80 (0.65 to 0.91)", or return "undefined"."""
    if name not in agreement.intervals:
        return "undefined"
    low, high = agreement.intervals[name]
    return f"{getattr(agreement, name):.2f} ({low:.2f} to {high:.2f})"
