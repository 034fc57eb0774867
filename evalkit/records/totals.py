"""Summary statistics of a run, computed without pandas."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from evalkit.records.run import RunRecord, Trial, Vote, compute_case_status, group_by_case
from evalkit.stats.rates import compute_percentile, compute_wilson_interval

# If a larger share of the cases errored, the remaining cases no longer represent the suite.
_MAX_ERROR_RATE = 0.05


def compute_pass_rate_stats(trials_per_case: Iterable[list[Trial]], vote: Vote) -> dict[str, Any]:
    """Count the cases by status, and compute the pass rate with its 95% Wilson interval."""
    status_counts = Counter(compute_case_status(trials, vote) for trials in trials_per_case)
    case_count = status_counts.total()
    passed_count = status_counts["pass"]
    low, high = compute_wilson_interval(passed_count, case_count) if case_count else (None, None)
    return {
        "n": case_count,
        "passed": passed_count,
        "failed": status_counts["fail"],
        "errors": status_counts["error"],
        "pass_rate": passed_count / case_count if case_count else None,
        "low": low,
        "high": high,
    }


def compute_category_rates(run: RunRecord) -> list[dict[str, Any]]:
    """Compute each category's case counts and pass rate, ordered by ascending pass rate."""
    cases_by_category: dict[str, list[list[Trial]]] = {}
    for trials in group_by_case(run.trials).values():
        cases_by_category.setdefault(trials[0].category, []).append(trials)
    rows = [
        {"category": category} | compute_pass_rate_stats(trials_per_case, run.vote)
        for category, trials_per_case in cases_by_category.items()
    ]
    return sorted(rows, key=lambda row: (row["pass_rate"], row["category"]))


def compute_usage_stats(trials: list[Trial]) -> dict[str, Any]:
    """Compute total costs, and the per-trial p50 and p95 of cost, tokens and latency.

    `cost_usd` and `spent_usd` are None if they are unknown for any trial that called a model.
    """
    model_trials = [trial for trial in trials if trial.model or trial.input_tokens is not None]
    is_cost_known = all(trial.cost_usd is not None for trial in model_trials)
    is_spend_known = all(trial.spent_usd is not None for trial in model_trials)
    samples = {
        "cost_usd": _collect_values(trials, "cost_usd"),
        "tokens": _collect_values(model_trials, "tokens"),
        "latency_s": _collect_values(trials, "latency_s"),
    }
    stats = {
        "cost_usd": _sum_or_none(samples["cost_usd"]) if is_cost_known else None,
        "judge_cost_usd": _sum_or_none(_collect_values(trials, "judge_cost_usd")),
        "spent_usd": _sum_or_none(_collect_values(trials, "spent_usd")) if is_spend_known else None,
    }
    for name, values in samples.items():
        values.sort()
        stats[f"p50_{name}"] = compute_percentile(values, 0.5)
        stats[f"p95_{name}"] = compute_percentile(values, 0.95)
    return stats


def compute_run_totals(run: RunRecord) -> dict[str, Any]:
    """Compute a run's counts, pass rate, usage and unattributed costs, as JSON-ready data."""
    trials = run.trials
    pass_rate_stats = compute_pass_rate_stats(group_by_case(trials).values(), run.vote)
    case_count = pass_rate_stats.pop("n")
    models = sorted({trial.model for trial in trials if trial.model})
    return {
        "trials": len(trials),
        "cases": case_count,
        **pass_rate_stats,
        **compute_usage_stats(trials),
        "saved_usd": math.fsum(map(attrgetter("saved_usd"), trials)),
        "cached": sum(map(attrgetter("cached"), trials)),
        "retries": sum(map(attrgetter("retries"), trials)),
        **asdict(run.losses),
        "model": ", ".join(models) or run.setup.model,
    }


def sum_spend_usd(trials: Iterable[Trial]) -> float:
    """Sum `spent_usd` over the trials, counting an unknown amount as 0."""
    return math.fsum(trial.spent_usd or 0.0 for trial in trials)


def add_extra_spend(extra_usd: float | None, totals: dict[str, Any]) -> dict[str, Any]:
    """Return a run's totals with `extra_usd` added to `spent_usd`. None is an unknown amount."""
    if extra_usd == 0 or not totals:
        return totals
    run_usd = totals["spent_usd"] if totals["trials"] else 0.0
    spent_usd = None if run_usd is None or extra_usd is None else run_usd + extra_usd
    return totals | {"spent_usd": spent_usd}


def has_excessive_errors(totals: dict[str, Any]) -> bool:
    """Return whether too many of a run's cases errored for its pass rate to be meaningful."""
    return bool(totals["errors"] > _MAX_ERROR_RATE * totals["cases"])


def _collect_values(trials: list[Trial], attribute: str) -> list[float]:
    """Return the attribute's value for each trial where it is not None."""
    return [value for value in map(attrgetter(attribute), trials) if value is not None]


def _sum_or_none(values: list[float]) -> float | None:
    """Return the sum, or None if `values` is empty."""
    return math.fsum(values) if values else None
