"""The structural diff of two versions of a suite: every change that can weaken its gate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from evalkit._utils.text import format_count
from evalkit.gate.baseline import Baseline
from evalkit.gate.diff import compute_cost_change, find_flips
from evalkit.gate.evidence import Evidence
from evalkit.gate.gate_input import GateInput
from evalkit.gate.metric_rules import find_losses
from evalkit.gate.rules import RULE_NAMES, Rules
from evalkit.gate.sequential_test import SequentialTest
from evalkit.gate.suite_version import SuiteVersion

MIN_COST_INCREASE = 0.1  # a smaller one is not reported
_VOTES_BY_STRICTNESS = ("any", "majority", "all")
_MAX_LISTED_LOSSES = 3


class Change(NamedTuple):
    """One kind of difference between two versions.

    Attributes:
        kind: A key of the table of warnings in `caveats`.
        items: The ids of the cases, or one phrase per difference. Empty if there is none.
        name: The rule, scorer or score that changed, if the kind has one.
    """

    kind: str
    items: Sequence[str]
    name: str | None = None


def diff_versions(
    before: SuiteVersion, after: SuiteVersion, suite: GateInput, check: SequentialTest
) -> Iterator[Change]:
    """Yield every change from `before` to `after` that can weaken the gate.

    Args:
        before: The version at `--base`, or else the one that the baseline records.
        after: The current version.
        suite: The current suite.
        check: The finished test of the current suite. Trials that confirm a loss between the two
            baselines are added to its evidence's `extra_trials`.
    """
    yield Change("deleted_baseline", before.deleted_baselines)
    if before.ref and before.path is None:
        yield Change("new_baseline", ["there are no earlier results to compare it with"])
    elif before.path and before.path != suite.path.resolve():
        yield Change("renamed", [f"its baseline was {before.path.parent.name}/{before.path.name}"])
    if before.ref and before.baseline and after.baseline:  # without a ref, they are one file
        yield from _diff_results(before.baseline, after.baseline, suite, check)
        yield from _diff_baselines(before.baseline, after.baseline, suite)
    yield from diff_settings(before, after, suite)
    # Moving a failing case to another category raises the pass rate of the one that it left.
    old_cases = before.baseline.cases if before.baseline else {}
    failing = (case for case in check.evidence.after.values() if case.status == "fail")
    ids = [case.id for case in failing if old_cases.get(case.id, case).category != case.category]
    yield Change("recategorized", ids)


def diff_settings(before: SuiteVersion, after: SuiteVersion, suite: GateInput) -> Iterator[Change]:
    """Yield the loosened rules and vote, and the removed marks. Unknown settings yield nothing."""
    if before.rules is None or after.rules is None:
        return
    for rule in RULE_NAMES:
        kind = "disabled_baseline" if rule == "baseline" else "loosened"
        yield Change(kind, list(_describe_loosening(rule, before.rules, after.rules)), rule)
    if _VOTES_BY_STRICTNESS.index(after.vote) < _VOTES_BY_STRICTNESS.index(before.vote):
        yield Change("loosened", [f"from {before.vote} to {after.vote}"], "vote")
    unmarked_ids = before.must_pass_ids - after.must_pass_ids
    yield Change("unmarked", [key for key in suite.scorer_names_by_case if key in unmarked_ids])


def _describe_loosening(rule: str, before: Rules, after: Rules) -> Iterator[str]:
    """Yield a phrase for `rule` if it allows more, and for each category or score where it does."""
    # More trials can only detect more, so `max_trials` is strictest when it is None.
    is_upper_limit = rule.startswith(("max_", "detectable_")) and rule != "max_trials"
    for name in dict.fromkeys([None, *before.list_names(rule), *after.list_names(rule)]):
        old, new = before.get_limit(rule, name), after.get_limit(rule, name)
        if old is None or (new is None and rule == "max_trials"):
            continue
        if new is None or (new > old if is_upper_limit else new < old):
            phrase = f"from {old} to {'null' if new is None else new}".lower()
            yield f"{phrase} for {name}" if name else phrase


def _diff_baselines(before: Baseline, after: Baseline, suite: GateInput) -> Iterator[Change]:
    """Yield the changes in cases, scorers and cost."""
    scored_ids = {key for key, case in before.cases.items() if case.trials}
    added = (case for key, case in after.cases.items() if case.trials and key not in scored_ids)
    errored_ids = before.cases.keys() - scored_ids
    erroring_ids = [key for key, case in after.cases.items() if not case.trials]
    yield Change("removed", [key for key in before.cases if key not in suite.scorer_names_by_case])
    yield Change("edited", list(before.find_edited_cases(suite.cases, suite.setup)))
    yield Change("added_failing", [case.id for case in added if 2 * case.passed <= case.trials])
    yield Change("erroring", [key for key in erroring_ids if key not in errored_ids])
    for name, phrase in before.setup.diff_scorers(suite.setup).items():
        if phrase != "is new":
            yield Change("scorer", [phrase], name)
    pairs = [(case, after.cases[key]) for key, case in before.cases.items() if key in after.cases]
    if (cost := compute_cost_change(pairs)) and (cost.change or 0) >= MIN_COST_INCREASE:
        yield Change("cost_increase", [f"{cost.change:.0%}"])
    elif cost is None and any(case.cost_usd or case.tokens for case, _ in pairs):
        yield Change("unmeasured_cost", ["max_cost_increase cannot apply"])


def _diff_results(
    before: Baseline, after: Baseline, suite: GateInput, check: SequentialTest
) -> Iterator[Change]:
    """Yield the confirmed losses, and the shifts in scores that have no direction.

    Fixed cases are excluded, so that they cannot offset a loss.
    """
    fixed_ids = {flip.case_id for flip in find_flips(before.cases, after.cases, ()).fixed}
    results = {  # a baseline does not store which scores give a verdict
        key: replace(case, pass_fail_scores=check.evidence.after.get(key, case).pass_fail_scores)
        for key, case in after.cases.items()
        if key not in fixed_ids
    }
    if all(before.cases.get(key, case) == case for key, case in results.items()):
        return
    # Trials of a subset of the cases or scorers cannot be added to results of the full suite.
    rerun = (
        check.evidence.rerun
        if suite.is_full_selection
        else check.evidence.rerun and (lambda ids: [])
    )
    scorers = before.setup.scorers.keys() & after.setup.scorers.keys()
    evidence = Evidence(before.cases, results, scorers, rerun, check.evidence.replayed_ids)
    losses, shifts = find_losses(evidence, check.run, before.has_scores and after.has_scores)
    check.evidence.extra_trials.extend(evidence.extra_trials)
    if evidence.stop_reason and not losses:  # without its retries, take the baselines as they are
        evidence = Evidence(before.cases, results, scorers, rerun=None)
        losses, shifts = find_losses(evidence, check.run, before.has_scores and after.has_scores)
    yield from (Change("score_shift", [shift.sentence], shift.score) for shift in shifts)
    if losses:
        rates = f"from {_format_pass_rate(before)} to {_format_pass_rate(after)}."
        scope = f" Excluding {format_count(len(fixed_ids), 'fixed case')}:" if fixed_ids else ""
        sentences = " ".join(loss.sentence for loss in losses[:_MAX_LISTED_LOSSES])
        yield Change("lowered", [f"{rates}{scope} {sentences}"])


def _format_pass_rate(baseline: Baseline) -> str:
    rate_sum = sum(case.passed / case.trials for case in baseline.cases.values() if case.trials)
    return f"{rate_sum / len(baseline.cases):.1%} of {format_count(len(baseline.cases), 'case')}"
