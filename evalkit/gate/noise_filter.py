"""The selection of the baseline lines that new trials do not contradict.

Keeping such a line lets two branches accept unrelated changes without a merge conflict. A line is
kept only if neither its own case, nor any metric over the kept cases, changed by more than noise.
"""

from collections.abc import Sequence
from itertools import combinations
from math import fsum, log
from statistics import fmean, median_low, quantiles

from evalkit.gate.diff import MIN_RELIABLE_PASS_RATE
from evalkit.records.case_results import CaseResult
from evalkit.stats.permutation import PairedValues, compute_permutation_p_value
from evalkit.stats.sequential import (
    BASELINE_ERROR_SHARE,
    VARIANCE_ALLOWANCE,
    compute_trial_variance,
)

Pair = tuple[CaseResult, CaseResult]  # a case's old line and its new result
_MetricKey = tuple[str, str | None]  # a kind and a name

# One-sided levels. Those of the metrics exceed a check's, so a change that it confirms is recorded.
CASE_ALPHA = 0.001
OVERALL_ALPHA = 0.025
OTHER_ALPHA = 0.01  # shared among all categories, scorers and scores

_OVERALL: _MetricKey = ("verdict", None)
_TRIAL_RATIO = 2  # a flaky line is always replaced by this many times its trials
_MIN_COST_TOLERANCE, _MAX_COST_TOLERANCE = log(1.3), log(2)
_MIN_SPREAD_CASES, _MAX_SPREAD_CASES = 10, 100
_SPREAD_FACTOR = 9  # about four standard deviations


def is_identical(before: CaseResult, after: CaseResult) -> bool:
    """Return whether the results are equal, or differ only in a number of identical trials."""
    if before.results == after.results:
        return True
    if before.scores.keys() != after.scores.keys() or not before.is_consistent_with(after):
        return False
    return all(len({*values, *after.scores[name]}) == 1 for name, values in before.scores.items())


def select_consistent(pairs: Sequence[Pair], drop_margin: float | None) -> set[str]:
    """Return the ids of the cases whose results differ, but only by noise.

    Args:
        pairs: Results of unedited cases under the same scorers.
        drop_margin: The drop that the baseline must be precise enough to exclude, if any.
    """
    scored_pairs = [pair for pair in pairs if not (pair[0].errors or pair[1].errors)]
    is_imprecise = drop_margin is not None and _is_imprecise(scored_pairs, drop_margin)
    samples_by_metric: dict[_MetricKey, dict[str, PairedValues]] = {}
    case_ids = set()
    for before, after in scored_pairs:
        min_trials = before.trials + 1 if is_imprecise else _TRIAL_RATIO * before.trials
        if after.trials >= min_trials or is_identical(before, after):
            continue
        samples = _build_samples(before, after)
        if not any(_has_case_changed(key, sample) for key, sample in samples.items()):
            case_ids.add(after.id)
            for key, sample in (
                samples | {("category", after.category): samples[_OVERALL]}
            ).items():
                samples_by_metric.setdefault(key, {})[after.id] = sample
    # The overall rate is last, so that a change in one category rewrites only that category.
    for key in sorted(samples_by_metric, key=_OVERALL.__eq__):
        alpha = OVERALL_ALPHA if key == _OVERALL else OTHER_ALPHA / len(samples_by_metric)
        by_case = samples_by_metric[key]
        if _compute_p_value([by_case[name] for name in by_case if name in case_ids]) <= alpha:
            case_ids -= by_case.keys()
    return case_ids


def select_proportional(pairs: Sequence[Pair], field: str) -> list[Pair]:
    """Return the pairs whose `field`, a cost or a token count, changed like that of the others.

    A line stores no variance, so the noise is estimated from the spread between the cases.
    """
    values = [(getattr(before, field), getattr(after, field)) for before, after in pairs]
    log_ratios = [log(new / old) for old, new in values if old and new] or [0.0]
    center = median_low(log_ratios)
    # The lower quartile of the distances stays near 0 if only some cases' values really changed.
    distances = [abs(a - b) for a, b in combinations(log_ratios[:_MAX_SPREAD_CASES], 2)]
    spread = quantiles(distances)[0] if len(log_ratios) >= _MIN_SPREAD_CASES else 0
    tolerance = min(max(_SPREAD_FACTOR * spread, _MIN_COST_TOLERANCE), _MAX_COST_TOLERANCE)
    return [
        pair
        for pair, (old, new) in zip(pairs, values, strict=True)
        if old == new or (old and new and abs(log(new / old) - center) <= tolerance)
    ]


def _is_imprecise(pairs: Sequence[Pair], drop_margin: float) -> bool:
    """Return whether the old lines have too few trials for the noise that both sides show."""
    variance_sum = fsum(
        compute_trial_variance((case.passed, case.trials) for case in pair) / pair[0].trials
        for pair in pairs
    )
    max_variance = VARIANCE_ALLOWANCE * (BASELINE_ERROR_SHARE * drop_margin) ** 2
    return variance_sum > max_variance * len(pairs) ** 2


def _build_samples(before: CaseResult, after: CaseResult) -> dict[_MetricKey, PairedValues]:
    """Return each trial's value on both sides, for the verdicts and for each numeric score."""

    def list_verdicts(case: CaseResult, scorer: str | None) -> list[float]:
        return [float(index < case.count_passes(scorer)) for index in range(case.trials)]

    samples: dict[_MetricKey, PairedValues] = {}
    for scorer in (None, *before.failed, *after.failed):
        samples["verdict", scorer] = list_verdicts(before, scorer), list_verdicts(after, scorer)
    for name in before.scores | after.scores:
        samples["score", name] = before.get_score_values(name), after.get_score_values(name)
    return samples


def _has_case_changed(key: _MetricKey, sample: PairedValues) -> bool:
    """Return whether a case flipped, moved by more than its spread, or differs significantly."""
    before, after = sample
    # This covers two different constants, and samples that are too small to be significant.
    distance = max(min(before) - max(after), min(after) - max(before))
    if distance > max(before) - min(before) + max(after) - min(after):
        return True
    old, new = fmean(before), fmean(after)
    has_flipped = (old >= MIN_RELIABLE_PASS_RATE and new <= 1 / 3) or (
        old in (0, 1) and abs(new - old) >= 0.5
    )
    # A case that became stable needs its new line, or a later flip would not be retried.
    has_flipped |= new in (0, 1) and abs(new - old) > 0.3
    return (key[0] == "verdict" and has_flipped) or _compute_p_value([sample]) <= CASE_ALPHA


def _compute_p_value(samples: Sequence[PairedValues]) -> float:
    """Compute the smaller of the one-sided p-values of a drop and of an increase."""
    swapped_samples = [(after, before) for before, after in samples]
    return min(map(compute_permutation_p_value, (samples, swapped_samples)))
