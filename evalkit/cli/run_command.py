"""The `run` command, which runs a suite without applying the gate."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import click

from evalkit._utils.redaction import format_error
from evalkit._utils.text import format_count, format_list
from evalkit._utils.units import format_usd
from evalkit.cli.options import run_options, suite_argument
from evalkit.cli.output import print_json, print_line
from evalkit.cli.suite_loading import create_suite_variant, format_resume_hint, open_suite
from evalkit.cli.terminal import print_comparison, print_summary
from evalkit.errors import BudgetExhausted, ConfigError, EvalkitError, RunStopped
from evalkit.pipeline.budget import require_price
from evalkit.records.spend import track_spend
from evalkit.reporting.summary import Summary
from evalkit.results.comparison import compare
from evalkit.results.run import Run, load_run
from evalkit.runner.estimate import Estimate
from evalkit.suite.suite import Suite


@dataclass(frozen=True)
class _FailedVariant:
    """A variant that has no results to compare.

    Attributes:
        variant: Name of the variant.
        error: The cause.
        run_id: Id of its stored run, or None if it did not start.
    """

    variant: str
    error: str
    run_id: str | None


@click.command("run")
@suite_argument
@run_options
@click.option("--dry-run", is_flag=True, help="Only estimate the model calls and their cost.")
def run_suite(suite_path: Path, as_json: bool, dry_run: bool, **flags: Any) -> None:
    """Run a suite and summarise it.

    With several models or prompts, it runs every combination and compares the rest to the first.
    If one fails, the others are still compared, and the exit code is 2.
    """
    combinations = list(product(flags.pop("prompts") or [None], flags.pop("models") or [None]))
    if len(combinations) > 1 and flags["id"]:
        raise click.UsageError("--id names one run, so give one model and one prompt.")
    if dry_run:
        with open_suite(suite_path, flags) as (suite, options):
            variants = _create_variants(suite, combinations)
            estimates = [variant.estimate(**options) for variant in variants]
        for variant, estimate in zip(variants, estimates, strict=True):
            prefix = f"{variant.plan.variant}: " if len(variants) > 1 else ""
            _print_estimate(estimate, prefix, as_json)
        return
    if len(combinations) == 1:
        with open_suite(suite_path, flags) as (suite, options):
            [variant] = _create_variants(suite, combinations)
            run = variant.run(**options)
        _print_run(run, as_json)
    else:
        _compare_variants(suite_path, flags, combinations, as_json)


def _compare_variants(
    suite_path: Path,
    flags: dict[str, Any],
    combinations: list[tuple[Path | None, str | None]],
    as_json: bool,
) -> None:
    """Run and compare the variants, then raise an EvalkitError if any of them failed."""
    runs: list[Run] = []
    failures: list[_FailedVariant] = []
    try:
        with track_spend() as spend, open_suite(suite_path, flags) as (suite, options):
            for result in _run_variants(_create_variants(suite, combinations), options):
                if isinstance(result, Run):
                    runs.append(result)
                else:
                    failures.append(result)
    finally:  # finished runs were paid for, so print them even if the command was stopped
        if not as_json:
            _print_comparison_text(runs, failures)
        elif runs or failures:
            _print_comparison_json(runs, failures, spend.usd)
    if failures:
        messages = [
            f"{failure.variant} failed: {failure.error}{format_resume_hint(failure.run_id)}"
            for failure in failures
        ]
        raise EvalkitError("\n".join(messages))


def _create_variants(
    suite: Suite, combinations: list[tuple[Path | None, str | None]]
) -> list[Suite]:
    """Create a variant for each prompt file and model, named by path if two stems are equal."""
    prompt_paths = {path for path, _ in combinations if path}
    name_by_path = len({path.stem for path in prompt_paths}) < len(prompt_paths)
    return [create_suite_variant(suite, path, model, name_by_path) for path, model in combinations]


def _run_variants(variants: list[Suite], options: Any) -> Iterator[Run | _FailedVariant]:
    """Run the variants within one shared budget, sequentially so that latencies are comparable."""
    has_budget = "budget_usd" in options
    if has_budget:
        for variant in variants:
            for model in variant.plan.models:
                require_price(model)
    resume_id = options.get("resume")
    resumed_index = _find_resumed_index(variants, resume_id) if resume_id else None
    for index, variant in enumerate(variants):
        overrides = {"resume": resume_id if index == resumed_index else None}
        with track_spend() as spend:
            result = _run_variant(variant, options | overrides)
        yield result
        if has_budget:
            remaining_usd = options["budget_usd"] - spend.priced_usd - spend.maybe_billed_usd
            options = options | {"budget_usd": max(remaining_usd, 0)}


def _run_variant(variant: Suite, options: Any) -> Run | _FailedVariant:
    """Run one variant. Only a stop that also applies to the other variants is raised."""
    name = variant.plan.variant
    try:
        run = variant.run(**options)
    except BudgetExhausted:
        raise
    except (RunStopped, ConfigError) as error:
        return _FailedVariant(name, format_error(error), getattr(error, "run_id", None))
    trials = run.record.trials
    if all(trial.status == "error" for trial in trials):
        return _FailedVariant(name, f"Every trial errored. The first: {trials[0].error}", run.id)
    return run


def _find_resumed_index(variants: list[Suite], run_id: str) -> int:
    """Return the index of the variant that the stored run `run_id` belongs to."""
    if len(variants) == 1:
        return 0
    names = [variant.plan.variant for variant in variants]
    resumed_name = load_run(run_id).record.variant
    if resumed_name not in names:
        raise ConfigError(
            f"Run {run_id} is of {resumed_name}, which is none of {format_list(names)}."
        )
    return names.index(resumed_name)


def _print_run(run: Run, as_json: bool) -> None:
    """Print the summary and id of a run, or its totals as JSON."""
    if as_json:
        print_json(run.totals)
    else:
        print_summary(Summary(run.record))
        print_line(f"\nRun {run.id}", dim=True)


def _print_comparison_text(runs: list[Run], failures: list[_FailedVariant]) -> None:
    """Print each run, the comparison of the others with the first, and the failed variants."""
    for run in runs:  # before `compare`, which raises if two runs have no scored case in common
        _print_run(run, as_json=False)
        print_line()
    if len(runs) > 1:
        print_comparison(compare(*runs))
    for failure in failures:
        print_line(f"FAILED: {failure.variant}: {failure.error}", fg="red", bold=True)


def _print_comparison_json(
    runs: list[Run], failures: list[_FailedVariant], spent_usd: float | None
) -> None:
    """Print the runs, the failed variants, the total spend and any comparison as one object."""
    data = {
        "runs": [run.totals for run in runs],
        "failed": [asdict(failure) for failure in failures],
        "spent_usd": spent_usd,
    }
    print_json(data | (compare(*runs).to_dict() if len(runs) > 1 else {}))


def _print_estimate(estimate: Estimate, prefix: str, as_json: bool) -> None:
    """Print the estimated trials, model calls and cost. The text form starts with `prefix`."""
    if as_json:
        print_json(asdict(estimate))
        return
    trials = format_count(estimate.trials, "trial")
    calls = format_count(estimate.model_calls, "model call")
    cached = f", and {estimate.cached_calls:,} more from the cache" if estimate.cached_calls else ""
    upper_bound = f", and at most {format_usd(estimate.most_usd)}" if estimate.most_usd else ""
    print_line(f"{prefix}{trials}. evalkit itself would make {calls}{cached}.")
    print_line(f"Likely cost: {format_usd(estimate.cost_usd)}{upper_bound}.")
