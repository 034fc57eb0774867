"""Checking a large suite on a sample, and on the other cases only if the sample is suspicious.

A sample never blocks on a rate. It only decides whether to run more, so it adds no false alarms.
"""

import random
from collections.abc import Callable, Collection
from dataclasses import replace

from evalkit._utils.text import format_count
from evalkit.errors import ConfigError
from evalkit.gate.absolute_rules import evaluate_absolute_rules
from evalkit.gate.baseline import Baseline
from evalkit.gate.baseline_rules import evaluate_usage_rules
from evalkit.gate.diff import compute_mean_score
from evalkit.gate.evidence import TrialBuffer
from evalkit.gate.metrics import Metric, count_blocking_cases
from evalkit.gate.preflight import Gate
from evalkit.gate.rules import Rules
from evalkit.gate.sequential_test import SAMPLE_DROP_ALPHA, SequentialTest
from evalkit.gate.verdict import collect_evidence, summarize_run
from evalkit.records.case_results import compute_mean
from evalkit.records.run import RunRecord, get_case_category

SUSPICIOUS_CHANGE_ALPHA = 0.002  # for any change but a drop in the overall pass rate
SUSPICIOUS_FLIP_COUNT = 2  # a single flip extends the sample only to its category
_POISSON_MEAN_FOR_TWO = 5.84  # a count with this mean is at least 2 with a probability of 98%


def run_sample(
    gate: Gate,
    size: int,
    run_cases: Callable[[Collection[str]], RunRecord],
    rerun: TrialBuffer | None,
    rng: random.Random,
) -> tuple[Gate, RunRecord]:
    """Run a sample of `size` cases, and extend it where it is suspicious.

    Args:
        gate: The gate of all selected cases.
        size: Number of cases to draw. New, `must_pass` and replayed cases are added to them.
        run_cases: Returns a run of the given case ids, without running any case twice.
        rerun: The source of retries. It is rewound, so that the decision can reuse them.
        rng: The source of the draw.

    Returns:
        The gate of the cases that were run, and their run.
    """
    if not isinstance(size, int) or size < 1:
        raise ConfigError(f"sample must be a whole number, at least 1, not {size!r}.")
    if gate.baseline is None:
        raise ConfigError("A sample is judged against the baseline, so it needs one.")
    ids_by_category: dict[str, set[str]] = {}
    case_ids = set(gate.replayed_ids)
    for case in gate.suite.selected_cases:
        ids_by_category.setdefault(get_case_category(case), set()).add(case["id"])
        if case.get("must_pass") or case["id"] not in gate.baseline.cases:
            case_ids.add(case["id"])
    strata = [ids - gate.replayed_ids for ids in ids_by_category.values()]
    case_ids |= _draw_stratified_sample(strata, size, rng)
    if _may_fail_a_minimum(gate.baseline, gate.suite.rules):
        case_ids = set(gate.suite.selected_scorer_names)
    run = run_cases(case_ids)
    if run.complete and len(case_ids) < len(gate.suite.selected_scorer_names):
        suspects = _find_suspicious_categories(
            _restrict_gate(gate, case_ids, ids_by_category), run, rerun
        )
        categories = ids_by_category if None in suspects else filter(None, suspects)
        extended_ids = case_ids.union(*(ids_by_category[name] for name in categories))
        if extended_ids != case_ids:
            case_ids, run = extended_ids, run_cases(extended_ids)
    if rerun:
        rerun.rewind()
    return _restrict_gate(gate, case_ids, ids_by_category), run


def describe_sample(gate: Gate, full_gate: Gate) -> str:
    """State how many cases a sample had, and the drop from broken cases that it would detect."""
    sample_size, case_count = (
        len(gate.suite.selected_scorer_names),
        len(full_gate.suite.selected_scorer_names),
    )
    replayed_count = len(gate.replayed_ids)
    sampled_share = (sample_size - replayed_count) / (case_count - replayed_count)
    blocking_count = count_blocking_cases(gate.suite.rules.max_drop or 0, case_count)
    drop = min(max(_POISSON_MEAN_FOR_TWO / sampled_share, blocking_count) / case_count, 1)
    return (
        f"It saw {sample_size:,} of {format_count(case_count, 'case')}, and nothing suspicious. "
        f"That would catch a drop of {100 * drop:.1f} points, from cases breaking outright, "
        "98 times in 100."
    )


def _may_fail_a_minimum(baseline: Baseline, rules: Rules) -> bool:
    """Return whether the unchanged suite may fail a minimum, which a lucky sample would pass."""
    if rules.min_metric:  # a baseline does not record these
        return True
    cases = [case for case in baseline.cases.values() if case.trials]
    groups = [(rules.min_pass_rate, cases)]
    for name in {case.category for case in cases} if rules.min_category_pass_rate else ():
        category_cases = [case for case in cases if case.category == name]
        groups.append((rules.get_limit("min_category_pass_rate", name), category_cases))
    minimums_and_values = [
        (minimum, compute_mean(case.passed / case.trials for case in group))
        for minimum, group in groups
    ]
    for name, minimum in (rules.min_mean_score or {}).items():
        scored_cases = [case for case in cases if name in case.scores] or cases
        minimums_and_values.append(
            (minimum, compute_mean(compute_mean_score(case, name) for case in scored_cases))
        )
    return any(
        minimum and value is not None and value < minimum for minimum, value in minimums_and_values
    )


def _draw_stratified_sample(strata: list[set[str]], size: int, rng: random.Random) -> set[str]:
    """Draw one id from each stratum first, and then in proportion to their sizes."""
    ranked_ids = []
    for ids in strata:
        shuffled_ids = rng.sample(sorted(ids), len(ids))
        ranked_ids += [
            (rank / len(ids), rng.random(), key) for rank, key in enumerate(shuffled_ids)
        ]
    return {key for *_, key in sorted(ranked_ids)[:size]}


def _restrict_gate(gate: Gate, case_ids: set[str], ids_by_category: dict[str, set[str]]) -> Gate:
    """Return the gate of `case_ids`, which knows the categories that they cover in full."""
    if len(case_ids) == len(gate.suite.selected_scorer_names):
        return gate
    selected = {
        key: names for key, names in gate.suite.selected_scorer_names.items() if key in case_ids
    }
    full_categories = frozenset(name for name, ids in ids_by_category.items() if ids <= case_ids)
    suite = replace(gate.suite, selected_scorer_names=selected, complete_categories=full_categories)
    return replace(
        gate, suite=suite, baseline=gate.baseline and gate.baseline.select_subset(selected)
    )


def _find_suspicious_categories(
    gate: Gate, run: RunRecord, rerun: TrialBuffer | None
) -> set[str | None]:
    """Return the categories to run in full. None stands for the whole suite."""
    rules, baseline = gate.suite.rules, gate.baseline
    assert baseline
    if rules.max_errors == 0 and any(trial.status == "error" for trial in run.trials):
        return set()  # the check is invalid, however many more cases run
    results = summarize_run(gate, run)
    outcomes = [
        *evaluate_absolute_rules(run, rules),
        *evaluate_usage_rules(rules, baseline, results.cases),
    ]
    if any(
        outcome.status == "failed" or outcome.rule == "max_latency_increase" for outcome in outcomes
    ):
        return {None}
    evidence = collect_evidence(baseline, results, rerun, gate.replayed_ids)
    test = SequentialTest(
        evidence, run, rules, baseline.has_scores, tests_gains=gate.suite.requires_recorded_gains
    )
    test.measure_first_round()
    return {
        metric.name if metric.kind == "category" else None
        for metric in test.metrics
        if _is_suspicious(test, metric)
    }


def _is_suspicious(test: SequentialTest, metric: Metric) -> bool:
    flip_count = max(len(metric.broken_ids), len(metric.fixed_ids) if test.tests_gains else 0)
    if flip_count >= (1 if metric.kind == "category" else SUSPICIOUS_FLIP_COUNT):
        return True
    if not metric.gain or (metric.gain > 0 and metric.better and not test.tests_gains):
        return False
    is_overall_drop = metric.kind == "overall" and metric.gain < 0
    alpha = SAMPLE_DROP_ALPHA if is_overall_drop else SUSPICIOUS_CHANGE_ALPHA
    return metric.compute_p_value(test.evidence) <= alpha
