"""The outcomes of `max_drop`, `max_category_drop` and `max_score_drop`, from a sequential test."""

from evalkit._utils.text import format_count
from evalkit.gate.decision import RuleOutcome, RuleStatus
from evalkit.gate.evidence import Evidence
from evalkit.gate.metrics import EPSILON, Metric
from evalkit.gate.rules import DEFAULT_MAX_SCORE_DROP, Rules
from evalkit.gate.sequential_test import SequentialTest
from evalkit.records.run import RunRecord

_ZERO_TOLERANCE_RULES = Rules(max_drop=0, max_score_drop=0, max_errors=None, detectable_drop=None)
_RULES_BY_KIND = {"category": "max_category_drop", "score": "max_score_drop"}
_SUBJECTS_BY_KIND = {
    "overall": "The pass rate",
    "category": "Category {}",
    "scorer": "The pass rate under {}",
    "score": "The mean of {}",
}


def evaluate_metric_rules(test: SequentialTest) -> list[RuleOutcome]:
    """Run `test`, and return an outcome per metric. The categories that pass share one."""
    outcomes = [
        _build_outcome(test, metric) for metric in test.run_rounds() if not metric.is_partial
    ]
    if any(
        outcome.status == "outdated" and not (outcome.category or outcome.score)
        for outcome in outcomes
    ):
        # The overall gain implies those of the categories.
        outcomes = [outcome for outcome in outcomes if not (outcome.is_gain and outcome.category)]
    category_statuses = {outcome.status for outcome in outcomes if outcome.category}
    outcomes = [
        outcome for outcome in outcomes if not outcome.category or outcome.status != "passed"
    ]
    if category_statuses == {"passed"}:
        limit = _format_points(test.rules.max_category_drop or 0)
        message = f"No category clearly fell by more than {limit}."
        outcomes.append(RuleOutcome("max_category_drop", "passed", message))
    return outcomes


def find_losses(
    evidence: Evidence, run: RunRecord, has_scores: bool
) -> tuple[list[RuleOutcome], list[RuleOutcome]]:
    """Find every confirmed net loss, however small, and whatever the suite's rules allow.

    Returns:
        The losses, and the clear changes in scores that have no direction, which may be losses too.
    """
    test = SequentialTest(evidence, run, _ZERO_TOLERANCE_RULES, has_scores)
    losses, undirected_changes = [], []
    for metric in test.run_rounds():
        if metric.is_regression:
            losses.append(_build_outcome(test, metric, states_limit=False))
        elif metric.is_decided and abs(metric.gain) > DEFAULT_MAX_SCORE_DROP * abs(metric.before):
            undirected_changes.append(_build_outcome(test, metric, states_limit=False))
    return losses, undirected_changes


def _build_outcome(test: SequentialTest, metric: Metric, states_limit: bool = True) -> RuleOutcome:
    """Build the outcome of a tested metric, with a sentence and the cases that it is about."""
    rule, status = _RULES_BY_KIND.get(metric.kind, "max_drop"), _get_status(test, metric)
    is_offset = _are_breaks_offset(test, metric)
    outcome = RuleOutcome(rule, status, "")
    outcome.category = metric.name if metric.kind == "category" else None
    outcome.score = metric.name if metric.kind in ("scorer", "score") else None
    outcome.is_gain = metric.state == "better" and bool(metric.better) and not is_offset
    subject = _SUBJECTS_BY_KIND[metric.kind].format(metric.name)
    details = []
    if states_limit and status != "outdated":
        details.append(f"{rule} is {_format_tolerance(test.rules, metric)}")

    if metric.is_decided_by_cases or (status == "outdated" and is_offset):
        outcome.cases = metric.fixed_ids if outcome.is_gain else metric.broken_ids
        flips = _describe_flips(metric, outcome.is_gain)
        outcome.message = f"{subject}: {flips}{_format_details(details)}."
    elif status == "undecided":
        outcome.message = f"{subject} cannot be judged while cases that passed now error."
    else:
        if metric.p_value is not None and status != "passed":
            details.append("p < 0.001" if metric.p_value < 0.001 else f"p = {metric.p_value:.3f}")
        outcome.message = f"{subject} {_describe_change(test, metric)}{_format_details(details)}"
        if metric.state == "suspected" and status != "passed":
            outcome.message += ", a drop that stays unconfirmed"
            outcome.message += ", which strict blocks" if status == "failed" else ""
        outcome.message += "."
        if status != "passed":
            outcome.cases = _list_changed_cases(test.evidence, metric)
            verb = "got better" if metric.gain > 0 else "got worse"
            case_count = format_count(len(outcome.cases), "case")
            outcome.message += f" {case_count} {verb if metric.better else 'moved'}."
    return outcome


def _get_status(test: SequentialTest, metric: Metric) -> RuleStatus:
    is_suspected_drop = metric.state == "suspected" and metric.gain < 0 and bool(metric.better)
    # The trials that a stop prevented might have refuted the drop.
    blocks_suspicion = test.rules.strict and not test.evidence.stop_reason
    if metric.is_regression or (is_suspected_drop and blocks_suspicion):
        return "failed"
    if test.depends_on_errors(metric):
        return "undecided"
    if metric.is_decided or _are_breaks_offset(test, metric):
        return "outdated" if test.tests_gains else "unconfirmed"
    return "unconfirmed" if is_suspected_drop else "passed"


def _are_breaks_offset(test: SequentialTest, metric: Metric) -> bool:
    """Return whether enough cases broke to block, were it not for the cases that were fixed."""
    if metric.kind == "category" and test.run.setup.kind == "recorded":
        return False  # its outputs are single samples, so it is decided only by a test
    return test.tests_gains and len(metric.broken_ids) >= metric.blocking_case_count


def _list_changed_cases(evidence: Evidence, metric: Metric) -> list[str]:
    """List the ids of the cases that changed in the metric's direction, the largest first."""
    sign = 1 if metric.gain > 0 else -1
    sizes = {key: sign * gain for key, gain in metric.compute_case_gains(evidence).items()}
    return sorted((key for key in sizes if sizes[key] > EPSILON), key=lambda key: -sizes[key])


def _describe_flips(metric: Metric, is_gain: bool) -> str:
    broken_count, fixed_count = len(metric.broken_ids), len(metric.fixed_ids)
    total = format_count(len(metric.case_ids), "case")
    if is_gain:
        contrast = f", against {broken_count:,} broken" if broken_count else ""
        return f"{fixed_count:,} of {total} went from failing to passing{contrast}"
    contrast = f", against {fixed_count:,} fixed" if fixed_count else ""
    return f"{broken_count:,} of {total} broke{contrast}"


def _describe_change(test: SequentialTest, metric: Metric) -> str:
    verb = "rose" if metric.after > metric.before else "fell"
    verb = "went" if metric.state == "unchanged" else verb
    number_format = ".4g" if metric.kind == "score" else ".1%"
    phrase = f"{verb} from {metric.before:{number_format}} to {metric.after:{number_format}}"
    trial_count = metric.count_trials_per_case(test.evidence)
    return f"{phrase} over {trial_count} trials a case" if trial_count > 1 else phrase


def _format_tolerance(rules: Rules, metric: Metric) -> str:
    if metric.kind == "score":
        share = rules.get_limit("max_score_drop", metric.name)
        return f"{share * 100:.3g}%, or {metric.tolerance:.3g}"
    return _format_points(metric.tolerance)


def _format_details(details: list[str]) -> str:
    return f" ({'; '.join(details)})" if details else ""


def _format_points(fraction: float) -> str:
    return f"{fraction * 100:.3g} point{'' if fraction == 0.01 else 's'}"
