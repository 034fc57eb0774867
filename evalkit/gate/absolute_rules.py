"""The rules that need no baseline. They read the first run alone, and never a retry.

An errored trial is never a pass. But a rule fails only if it would whatever such trials had given.
If it depends on them, it is undecided.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import fsum, inf

from evalkit._utils.text import format_count, format_list, truncate_line
from evalkit.gate.decision import RuleOutcome
from evalkit.gate.diff import Results
from evalkit.gate.metrics import EPSILON
from evalkit.gate.rules import Rules, get_score_range
from evalkit.records.case_results import find_scorer_name
from evalkit.records.predictions import ERROR_LABEL, ClassLabels
from evalkit.records.run import (
    RunRecord,
    Trial,
    compute_case_status,
    compute_required_passes,
    group_by_case,
)
from evalkit.stats.classification import ConfusionCounts, compute_classification_metrics
from evalkit.stats.paired import estimate_case_pass_probability
from evalkit.stats.rates import compute_percentile


def evaluate_max_errors(trials: list[Trial], limit: int) -> RuleOutcome:
    """Return the outcome of `max_errors`, which quotes the first error."""
    errors = [trial for trial in trials if trial.status == "error"]
    message = f"{format_count(len(errors), 'trial')} errored (max_errors is {limit})"
    if errors:
        first_error = truncate_line(errors[0].error or "", 200).rstrip(".")
        message += (
            f", in {format_list(list(group_by_case(errors)))}. The first error: {first_error}"
        )
    return RuleOutcome(
        "max_errors", "undecided" if len(errors) > limit else "passed", f"{message}."
    )


def evaluate_absolute_rules(
    run: RunRecord, rules: Rules, replayed: Results | None = None
) -> Iterator[RuleOutcome]:
    """Yield the outcomes of the minimum rates and scores, and of the maximum latency.

    Args:
        run: The run.
        rules: The limits.
        replayed: The baseline's results of the replayed cases, which pass rates count instead.
    """
    replayed = replayed or {}
    if rules.min_pass_rate is not None:
        yield _evaluate_pass_rate(run, run.trials, replayed, rules.min_pass_rate, category=None)
    if rules.min_category_pass_rate is not None:
        yield from _evaluate_category_pass_rates(run, rules, replayed)
    for name, minimum in (rules.min_mean_score or {}).items():
        if minimum is not None:
            yield _evaluate_mean_score(run, name, minimum)
    if rules.min_metric:
        yield from _evaluate_classification_metrics(run, rules.min_metric)
    if rules.max_p95_latency_s is not None:
        yield _evaluate_p95_latency(run, rules.max_p95_latency_s)


def build_skipped_outcome(rule: str, omitted_part: str) -> RuleOutcome:
    """Build the outcome of a rule on something that `--only` or `--scorers` left out."""
    message = f"{rule} was skipped: this run leaves out {omitted_part}."
    return RuleOutcome(rule, "not measured", message)


def _evaluate_category_pass_rates(
    run: RunRecord, rules: Rules, replayed: Results
) -> Iterator[RuleOutcome]:
    rule = "min_category_pass_rate"
    trials_by_category: dict[str, list[Trial]] = {}
    for trial in run.trials:
        trials_by_category.setdefault(trial.category, []).append(trial)
    for name in sorted({*trials_by_category, *rules.list_names(rule)}):
        if (minimum := rules.get_limit(rule, name)) is None:
            continue
        if trials := trials_by_category.get(name):
            yield _evaluate_pass_rate(run, trials, replayed, minimum, name)
        else:
            yield build_skipped_outcome(rule, f"category {name}")


def _evaluate_pass_rate(
    run: RunRecord, trials: list[Trial], replayed: Results, minimum: float, category: str | None
) -> RuleOutcome:
    cases = group_by_case(trials)
    passed_count = best_count = 0.0
    for case_id, case_trials in cases.items():
        required_passes = compute_required_passes(run.vote, len(case_trials))
        if result := replayed.get(case_id):
            probability = estimate_case_pass_probability(
                result.passed, result.trials, required_passes, len(case_trials)
            )
            passed_count, best_count = passed_count + probability, best_count + probability
        else:
            passed_count += compute_case_status(case_trials, run.vote) == "pass"
            best_count += sum(trial.status != "fail" for trial in case_trials) >= required_passes
    required_count = minimum * len(cases) - EPSILON
    rule = "min_pass_rate" if category is None else "min_category_pass_rate"
    subject = "The pass rate" if category is None else f"The pass rate of category {category}"
    passed_text = f"{passed_count:,.1f}".removesuffix(".0")
    message = (
        f"{subject} is {passed_count / len(cases):.1%}, {passed_text} of {len(cases):,} "
        f"({rule} is {minimum * 100:g}%)."
    )
    outcome = _build_outcome(
        rule, message, passed_count >= required_count, best_count >= required_count
    )
    return replace(outcome, category=category)


def _evaluate_mean_score(run: RunRecord, name: str, minimum: float) -> RuleOutcome:
    rule = "min_mean_score"
    values, error_count, is_boolean = [], 0, True
    for trial in run.trials:
        row = next((row for row in trial.scores if row.scorer == name), None)
        if row and row.value is not None:
            values.append(row.value)
            is_boolean = is_boolean and row.value == row.passed
        else:
            error_count += trial.status == "error"
    is_unselected = run.is_subset and not (values or error_count)
    if is_unselected or not find_scorer_name(name, run.setup.scorers):
        return build_skipped_outcome(rule, f"score {name}")
    if not values:
        return RuleOutcome(rule, "undecided", f"No trial has a value for {name}.")
    mean = fsum(values) / len(values)
    _, max_value = get_score_range(name, run.setup) or (0, 1 if is_boolean else inf)
    best_mean = fsum(values + [max_value] * error_count) / (len(values) + error_count)
    message = f"The mean {name} score is {mean:.4g} ({rule} is {minimum:g})."
    outcome = _build_outcome(
        rule, message, mean >= minimum - EPSILON, best_mean >= minimum - EPSILON
    )
    return replace(outcome, score=name)


def _evaluate_classification_metrics(
    run: RunRecord, minimums: dict[str, float | None]
) -> Iterator[RuleOutcome]:
    counts, best_counts = ConfusionCounts(), ConfusionCounts()
    if any(name.startswith("expected") for case in run.cases for name in case):
        counts = ClassLabels(run.cases, run.setup).compute_confusion(run.trials)
    for (expected, predicted), trial_count in counts.items():
        best_counts[expected, expected if predicted == ERROR_LABEL else predicted] += trial_count
    values, best_values = map(compute_classification_metrics, (counts, best_counts))
    for name, minimum in minimums.items():
        if minimum is not None and name not in values:
            yield build_skipped_outcome("min_metric", f"the cases that {name} needs")
        elif minimum is not None:
            message = f"{name} is {values[name]:.3f} (min_metric is {minimum:g})."
            is_met, could_be_met = (
                side[name] >= minimum - EPSILON for side in (values, best_values)
            )
            yield replace(_build_outcome("min_metric", message, is_met, could_be_met), score=name)


def _evaluate_p95_latency(run: RunRecord, limit_s: float) -> RuleOutcome:
    rule = "max_p95_latency_s"
    latencies = [trial.latency_s for trial in run.trials if trial.latency_s is not None]
    if (p95_s := compute_percentile(latencies, 0.95)) is None:
        return RuleOutcome(rule, "undecided", f"{rule} is set, but no trial has a latency.")
    best_latencies = [
        0.0 if trial.status == "error" else trial.latency_s or 0.0 for trial in run.trials
    ]
    could_be_met = (compute_percentile(best_latencies, 0.95) or 0.0) <= limit_s
    message = f"The p95 latency is {p95_s:.3g} s ({rule} is {limit_s:g})."
    return _build_outcome(rule, message, p95_s <= limit_s, could_be_met)


def _build_outcome(rule: str, message: str, is_met: bool, could_be_met: bool) -> RuleOutcome:
    """Build an outcome. `could_be_met` assumes the best result for every errored trial."""
    if is_met or not could_be_met:
        return RuleOutcome(rule, "passed" if is_met else "failed", message)
    message += " That depends on errored trials, which never count as passes."
    return RuleOutcome(rule, "undecided", message)
