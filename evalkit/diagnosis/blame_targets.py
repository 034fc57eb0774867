"""The cases that blame runs again, and the test of whether a trial of one has recovered."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, zip_longest

from evalkit._utils.text import compute_digest
from evalkit.gate.changes import REGRESSED_STANDINGS, CaseChange, CostChange
from evalkit.records.case_results import CaseResult
from evalkit.records.run import Trial, group_by_case

# The ids of the cases in the order in which to try them, and the test of a trial's recovery.
BlameTargets = tuple[list[str], Callable[[Trial], bool]]

_MAX_EXPENSIVE_CASES = 20  # enough to measure a change in cost


def select_broken_cases(cases: list[CaseChange]) -> BlameTargets:
    """Select the cases that are confirmed as broken or, if there are none, all that got worse.

    The order is pseudorandom and alternates between categories, so a prefix is a stratified sample.
    """
    worse = [
        case
        for case in cases
        if case.is_paired and case.standing in (*REGRESSED_STANDINGS, "flaky")
    ]
    broken = [case for case in worse if case.change == "broken"] or worse
    cases_by_id = {case.case_id: case for case in broken}
    ids_by_category = defaultdict(list)
    for case_id in sorted(cases_by_id, key=compute_digest):
        ids_by_category[cases_by_id[case_id].category].append(case_id)
    case_ids = list(filter(None, chain(*zip_longest(*ids_by_category.values()))))
    return case_ids, lambda trial: _has_recovered(cases_by_id[trial.case_id], trial)


def select_expensive_cases(trials: list[Trial], cost: CostChange) -> BlameTargets:
    """Select the most expensive cases. One recovers if it loses half of the mean relative rise."""

    def compute_cost(case_trials: list[Trial]) -> float:
        result = CaseResult.from_trials(case_trials)
        return (result.cost_usd if cost.unit == "usd" else result.tokens) or 0.0

    costs = {case_id: compute_cost(group) for case_id, group in group_by_case(trials).items()}
    max_ratio = (1 + cost.before / cost.after) / 2
    case_ids = sorted(costs, key=lambda case_id: -costs[case_id])[:_MAX_EXPENSIVE_CASES]
    return case_ids, lambda trial: compute_cost([trial]) <= costs[trial.case_id] * max_ratio


def _has_recovered(case: CaseChange, trial: Trial) -> bool:
    """Return whether `trial` restores what got worse: scores, a scorer's verdict, or the case's."""
    if case.standing == "worse score":
        values = {row.scorer: row.value or 0.0 for row in trial.scores}
        return all(
            abs(values.get(name, after) - before) < abs(values.get(name, after) - after)
            for name, (before, after) in case.scores.items()
        )
    failed_scorers = {row.scorer for row in trial.scores if row.passed is False}
    return failed_scorers.isdisjoint(case.broken_by) if case.broken_by else trial.status == "pass"
