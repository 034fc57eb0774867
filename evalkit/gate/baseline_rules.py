"""The rules that compare a run with its baseline without a test: cost, latency and score names."""

from collections.abc import Iterator

from evalkit._utils.units import format_duration
from evalkit.gate.absolute_rules import build_skipped_outcome
from evalkit.gate.baseline import Baseline, compute_latency_percentiles, find_abstentions_by_scorer
from evalkit.gate.decision import RuleOutcome, RuleStatus
from evalkit.gate.diff import Results, compute_cost_change
from evalkit.gate.metrics import EPSILON
from evalkit.gate.rules import Rules
from evalkit.records.run import RunRecord

NEGLIGIBLE_LATENCY_S = 0.005


def find_abstentions(baseline: Baseline, run: RunRecord) -> Iterator[RuleOutcome]:
    """Yield an outcome per scorer that always gave a verdict, and now gives only a number."""
    voters = baseline.setup.scorers.keys() - set(baseline.abstainers) if baseline.has_scores else ()
    for name, case_ids in find_abstentions_by_scorer(run.trials, voters).items():
        message = f"{name} used to say pass or fail, and gave a bare number, which fails nothing."
        yield RuleOutcome("scorers", "undecided", message, cases=case_ids)


def find_unknown_scores(rules: Rules, run: RunRecord) -> Iterator[RuleOutcome]:
    """Yield an outcome per score that `max_score_drop` names and no trial has.

    The keys that a scorer function returns are not known until it has run.
    """
    if run.is_subset or not (names := rules.list_names("max_score_drop")):
        return
    known_names = {row.scorer for trial in run.trials for row in trial.scores}
    for name in sorted(set(names) - known_names - run.setup.scorers.keys()):
        message = f"max_score_drop names {name}, but no trial has a value for it."
        yield RuleOutcome("max_score_drop", "undecided", message)


def evaluate_usage_rules(
    rules: Rules, baseline: Baseline, results: Results
) -> Iterator[RuleOutcome]:
    """Yield the outcomes on cost and latency, over the cases that `baseline` also has."""
    shared = {key: case for key, case in results.items() if key in baseline.cases and case.trials}
    if rules.max_cost_increase is not None:
        yield _evaluate_cost_increase(rules, rules.max_cost_increase, baseline, shared)
    if rules.max_latency_increase is not None:
        yield _evaluate_latency_increase(rules.max_latency_increase, baseline, shared)


def _evaluate_cost_increase(
    rules: Rules, limit: float, baseline: Baseline, results: Results
) -> RuleOutcome:
    rule = "max_cost_increase"
    if not results:
        return build_skipped_outcome(rule, "the baseline's cases")
    cost = compute_cost_change([(baseline.cases[key], case) for key, case in results.items()])
    if cost is None:
        message = "Cost was not measured: the run and the baseline share no prices or token counts."
        was_measured = any(case.cost_usd or case.tokens for case in baseline.cases.values())
        status: RuleStatus = "unconfirmed" if was_measured else "not measured"
        return RuleOutcome(rule, "undecided" if rule in rules.explicit_values else status, message)
    if cost.unit == "usd":
        message = f"The cost per trial went from ${cost.before:.6f} to ${cost.after:.6f}"
    else:
        message = (
            f"With no price, tokens per trial went from {cost.before:,.0f} to {cost.after:,.0f}"
        )
    change = "" if cost.change is None else f"{cost.change:+.0%}; "
    message += f" ({change}max_cost_increase is {limit:.0%})."
    if cost.after > cost.before * (1 + limit) * (1 + 1e-6):  # a baseline keeps seven digits
        return RuleOutcome(rule, "failed", message)
    # The same number of tokens may cost far more on another model.
    has_lost_price = cost.unit != "usd" and any(baseline.cases[key].cost_usd for key in results)
    return RuleOutcome(rule, "unconfirmed" if has_lost_price else "passed", message)


def _evaluate_latency_increase(limit: float, baseline: Baseline, results: Results) -> RuleOutcome:
    rule, before_s = "max_latency_increase", baseline.p50_latency_s
    after_s, _ = compute_latency_percentiles(results.values())
    if after_s is not None and before_s is None:
        return build_skipped_outcome(rule, "cases that the baseline's latency covers")
    if before_s is None or after_s is None:
        return RuleOutcome(rule, "undecided", f"{rule} is set, but no trial has a latency.")
    change = f"from {format_duration(before_s)} to {format_duration(after_s)}"
    message = f"The median latency went {change} ({rule} is {limit:.0%})."
    max_latency_s = max(before_s * (1 + limit) + EPSILON, before_s + NEGLIGIBLE_LATENCY_S)
    return RuleOutcome(rule, "passed" if after_s <= max_latency_s else "failed", message)
