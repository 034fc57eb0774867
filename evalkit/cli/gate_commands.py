"""Commands that use the gate: accept, check, blame and mutate."""

import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalkit._utils.redaction import format_error
from evalkit._utils.text import format_count, truncate_line
from evalkit._utils.units import format_usd
from evalkit.cli.check_outputs import CheckOutputs
from evalkit.cli.options import (
    PATH_TYPE,
    gate_options,
    output_file_options,
    suite_argument,
    suite_options,
    template_options,
)
from evalkit.cli.output import (
    EXIT_CODE_INVALID,
    EXIT_CODES_BY_VERDICT,
    print_diagnostic,
    print_json,
    print_line,
)
from evalkit.cli.suite_loading import open_suite
from evalkit.cli.terminal import print_blame, print_caveats, print_summary
from evalkit.diagnosis.mutants import Mutant
from evalkit.diagnosis.mutation import MutationEstimate
from evalkit.errors import EvalkitError
from evalkit.gate.recording import get_recording_path
from evalkit.records.spend import track_spend
from evalkit.reporting.summary import Summary
from evalkit.results.check import Check
from evalkit.suite.mutation import MutationRunner
from evalkit.suite.suite import Suite


@click.command("accept")
@suite_argument
@gate_options
@click.option("--reason", help="Why a regression is accepted. It is stored in the baseline.")
@click.option("--all", is_flag=True, help="Measure every case, and reuse no model response.")
def accept_suite(suite_path: Path, as_json: bool, **flags: Any) -> None:
    """Measure a suite and write its baseline."""
    with open_suite(suite_path, flags) as (suite, options):
        result = suite.accept(**options)
    if as_json:
        print_json(result.to_dict())
        return
    print_line(repr(result), bold=True)
    if result.run:
        # The run's own pass count is omitted: it lacks the extra trials that the baseline has.
        summary = Summary(result.run.record, extra_usd=result.extra_usd)
        if summary.spend_notes:
            print_line(f"  This run: {'; '.join(summary.spend_notes)}")
        if result.measured_case_count == result.case_count:
            print_caveats(summary)
    else:
        print_line("No case is new or changed, so none was measured. --all measures them again.")
    cases = format_count(result.case_count, "case")
    print_line(f"Wrote the baseline of {cases} to {result.path}. Commit it.")
    if (recording_path := get_recording_path(result.path)).exists():
        print_line(f"Commit {recording_path.name} too, for `evalkit check --affected`.")


@click.command("check")
@click.argument("suite_paths", nargs=-1, required=True, type=PATH_TYPE, metavar="SUITE...")
@gate_options
@click.option(
    "--base", metavar="REF", help="Also show how the baseline differs from this git ref's."
)
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Start with a sample of N cases."
)
@click.option(
    "--affected", is_flag=True, help="Replay the recording, and run only the cases that differ."
)
@click.option("--no-baseline", is_flag=True, help="Apply only the absolute rules.")
@click.option("--min-pass-rate", type=float, help="Minimum pass rate, from 0 to 1.")
@click.option(
    "--min-mean-score", multiple=True, metavar="[NAME=]MEAN", help="Minimum mean of a score."
)
@click.option("--blame", is_flag=True, help="After a regression, find the edit that caused it.")
@click.option(
    "--report", type=PATH_TYPE, metavar="DIR", help="Write an HTML report for each suite."
)
@template_options
@output_file_options
@click.option("--comment", is_flag=True, help="On GitHub, post the comment and the job summary.")
@click.option("--verbose", is_flag=True, help="Print every metric, category, score and note.")
@click.pass_context
def check_suites(
    context: click.Context, /, suite_paths: tuple[Path, ...], as_json: bool, **flags: Any
) -> None:
    """Run suites and test them for regressions, as in CI."""
    if len(suite_paths) > 1 and flags["resume"]:
        raise click.UsageError("--resume continues one run, so give one suite.")
    verbose = flags.pop("verbose")
    outputs = CheckOutputs.from_flags(flags)
    checks = []  # the only reference to each check, so that `write_all` can release them
    for number, suite_path in enumerate(suite_paths, 1):
        suite_flags = dict(flags)
        if flags["id"] and len(suite_paths) > 1:
            suite_flags["id"] = f"{flags['id']}-{number}"
        checks.append(_check_suite(suite_path, **suite_flags))
        if as_json:
            print_json(checks[-1].to_dict())
        else:
            if number > 1:
                print_line()
            print_summary(checks[-1].summary, verbose)
    exit_code = max(EXIT_CODES_BY_VERDICT[check.verdict] for check in checks)
    wrote_all_outputs = outputs.write_all(checks, log_to_stderr=as_json)
    if exit_code == 0 and not wrote_all_outputs:
        exit_code = EXIT_CODE_INVALID
    context.exit(exit_code)


def _check_suite(
    suite_path: Path,
    blame: bool,
    no_baseline: bool,
    min_pass_rate: float | None,
    min_mean_score: tuple[str, ...],
    **flags: Any,
) -> Check:
    """Check one suite. An exception becomes an invalid check, so that the other suites run."""
    suite_name = str(suite_path)
    try:
        with track_spend() as spend, open_suite(suite_path, flags) as (suite, options):
            suite_name = suite.name
            rule_overrides: dict[str, Any] = {}
            if no_baseline:
                rule_overrides["baseline"] = False
            if min_pass_rate is not None:
                rule_overrides["min_pass_rate"] = min_pass_rate
            if min_mean_score:
                rule_overrides["min_mean_score"] = _parse_min_mean_scores(min_mean_score, suite)
            check = suite.check(gate=rule_overrides, **options)
            if blame and check.verdict == "regressed":
                try:
                    check.blame()
                except EvalkitError as error:
                    print_diagnostic(f"Blame did not finish. {format_error(error)}", "warning")
            return check
    except Exception as error:
        if not isinstance(error, EvalkitError):
            print_diagnostic(traceback.format_exc())
        return Check.from_error(suite_name, format_error(error), spend.priced_usd)


def _parse_min_mean_scores(values: tuple[str, ...], suite: Suite) -> dict[str, float | None]:
    """Return the suite's `min_mean_score` rule, updated with these `[NAME=]MEAN` values."""
    min_means = dict(suite.rules.min_mean_score or {})
    for value in values:
        name, _, mean = value.rpartition("=")
        if not name and len(suite.scorers) > 1:
            raise EvalkitError(
                f"--min-mean-score needs a name, as in {suite.scorers[-1].name}={mean}."
            )
        try:
            min_means[name or suite.scorers[0].name] = float(mean)
        except ValueError:
            raise EvalkitError(
                f"--min-mean-score takes NAME=MEAN, and {mean!r} is not a number."
            ) from None
    return min_means


@click.command("blame")
@suite_argument
@suite_options
def blame_prompt_edits(suite_path: Path, as_json: bool, **flags: Any) -> None:
    """Find which edit to the prompt broke cases."""
    with open_suite(suite_path, flags) as (suite, options):
        blame = suite.blame(**options)
    if as_json:
        print_json(asdict(blame))
    else:
        print_blame(blame)


@click.command("mutate")
@suite_argument
@suite_options
@click.option("--dry-run", is_flag=True, help="Only estimate the cost.")
@click.pass_context
def mutate_prompt(
    context: click.Context, /, suite_path: Path, as_json: bool, dry_run: bool, **flags: Any
) -> None:
    """Mutate the prompt, to test whether the cases would catch it."""
    with open_suite(suite_path, flags) as (suite, options):
        runner = MutationRunner(suite.plan, suite.rules, options)
        estimate = runner.estimate_cost()
        _print_mutation_estimate(estimate)
        mutation = None if dry_run else runner.run(_print_mutant)
    if mutation is None:
        if as_json:
            print_json(asdict(estimate))
        return
    if as_json:
        fields = asdict(mutation)
        print_json({"mutants": fields.pop("results"), **fields})
    else:
        print_line(f"\n{mutation.summary}", bold=True)
        for line_number, line in mutation.unprotected:
            print_line(f"{line_number:>4}  {truncate_line(line, 110)}")
    if mutation.stopped:
        context.exit(EXIT_CODE_INVALID)


def _print_mutation_estimate(estimate: MutationEstimate) -> None:
    """Print the estimated number of mutants and trials, and their cost."""
    mutants = format_count(estimate.mutants, "mutant")
    cost = "an unknown cost"
    if estimate.cost_usd is not None:
        cost = f"about {format_usd(estimate.cost_usd)}"
    print_line(f"{mutants}: {estimate.calls:,} trials or more, at {cost}.")


def _print_mutant(mutant: Mutant) -> None:
    """Print one line with a mutant's result and description."""
    color = {"caught": "green", "missed": "red"}.get(mutant.result, "yellow")
    print_line(f"{mutant.result:<8} {mutant.description}", fg=color)
