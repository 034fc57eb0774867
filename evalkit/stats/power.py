"""The power of the gate's sequential test against a uniform drop, by a normal approximation.

A uniform drop multiplies every case's probability of passing by one factor.
`benchmarks/gate_simulation.py` checks the approximation against the real test.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

from evalkit.stats.paired import STABLE_CASE_WEIGHT
from evalkit.stats.rates import Z_95
from evalkit.stats.sequential import EXCLUSION_Z, compute_trial_variance

TARGET_POWER = 0.8

# The number of cases that have each number of passes and trials in the baseline.
_Frequencies = Mapping[tuple[int, int], float]

_NORMAL = NormalDist()
_BISECTION_STEPS = 11


@dataclass(frozen=True)
class StoppingRule:
    """When the sequential test on a pass rate continues, and when it blocks.

    Attributes:
        tolerance: The drop that never blocks.
        alpha: The p-value at which a drop is significant.
        round_size: Number of trials per case in each round.
        suspicion_alpha: The p-value at which a drop beyond `tolerance` gets another round.
        max_suspicion_trials: Number of trials per case at which it no longer does.
        margin: The drop that gets another round until it is excluded.
        max_exclusion_trials: Number of trials per case at which it no longer does.
        sampled_share: The share of the cases that is tested first, if a check is sampled.
        sample_alpha: The p-value at which that sample is extended to all cases.
    """

    tolerance: float
    alpha: float
    round_size: int
    suspicion_alpha: float
    max_suspicion_trials: int
    margin: float = 1.0
    max_exclusion_trials: int = 0
    sampled_share: float = 1.0
    sample_alpha: float = 1.0


class _StandardErrors(NamedTuple):
    """The standard errors of an estimated drop.

    Attributes:
        plain: That of the difference in pass rates.
        weighted: That of the test's statistic, in which stable cases weigh more.
        null: That of the same statistic, as the test computes it under its null hypothesis.
        continuity: Half of the drop that one failed trial causes, which corrects a threshold.
    """

    plain: float
    weighted: float
    null: float
    continuity: float


def estimate_detectable_drop(
    baseline_counts: Iterable[tuple[int, int]], rule: StoppingRule
) -> float | None:
    """Estimate the smallest uniform drop that is blocked with a probability of `TARGET_POWER`.

    Args:
        baseline_counts: Each case's number of passes and positive number of trials.
        rule: The test's stopping rule.

    Returns:
        The drop in the pass rate, or None if even a drop to zero would not do.
    """
    frequencies = Counter(baseline_counts)
    low, high = rule.tolerance, _compute_pass_rate(frequencies)
    if high <= low or _compute_power(frequencies, high, rule) < TARGET_POWER:
        return None
    for _ in range(_BISECTION_STEPS):
        drop = (low + high) / 2
        is_detectable = _compute_power(frequencies, drop, rule) >= TARGET_POWER
        low, high = (low, drop) if is_detectable else (drop, high)
    return high


def _compute_power(frequencies: _Frequencies, drop: float, rule: StoppingRule) -> float:
    """Compute the probability that no round dismisses `drop`, and that the last one blocks it."""
    last_trial_count = max(rule.max_suspicion_trials, rule.max_exclusion_trials)
    survival, trial_count = 1.0, rule.round_size
    if rule.sampled_share < 1:
        sample = {counts: rule.sampled_share * count for counts, count in frequencies.items()}
        errors = _compute_standard_errors(sample, drop, trial_count)
        survival = _compute_rejection_probability(drop, 0.0, rule.sample_alpha, errors)
    while True:
        errors = _compute_standard_errors(frequencies, drop, trial_count)
        min_estimate = max(rule.tolerance, Z_95 * errors.plain)
        probabilities = [_compute_rejection_probability(drop, min_estimate, rule.alpha, errors)]
        if trial_count >= last_trial_count:
            return survival * probabilities[0]
        if trial_count < rule.max_suspicion_trials:
            probabilities.append(
                _compute_rejection_probability(drop, rule.tolerance, rule.suspicion_alpha, errors)
            )
        if trial_count < rule.max_exclusion_trials:
            probabilities.append(
                _compute_tail(drop, errors.plain, rule.margin - EXCLUSION_Z * errors.plain)
            )
        survival = min(survival, max(probabilities))
        trial_count = min(2 * trial_count, last_trial_count)


def _compute_rejection_probability(
    drop: float, min_estimate: float, alpha: float, errors: _StandardErrors
) -> float:
    """Compute the probability that the estimate exceeds `min_estimate`, with p at most `alpha`."""
    critical_value = _NORMAL.inv_cdf(1 - alpha) * errors.null
    return min(
        _compute_tail(drop, errors.plain, min_estimate + errors.continuity),
        _compute_tail(drop, errors.weighted, critical_value + errors.continuity),
    )


def _compute_standard_errors(
    frequencies: _Frequencies, drop: float, trials_after: int
) -> _StandardErrors:
    pass_rate = _compute_pass_rate(frequencies)
    factor = 1 - drop / pass_rate
    plain_variance = weighted_variance = null_variance = weighted_rate = 0.0
    for (passed_count, trials_before), case_count in frequencies.items():
        rate = passed_count / trials_before
        variance_before = compute_trial_variance([(passed_count, trials_before)])
        variance_after = factor * rate - factor**2 * (rate - variance_before)
        variance = variance_before / trials_before + variance_after / trials_after
        total_trials = trials_before + trials_after
        pooled_rate = (passed_count + factor * rate * trials_after) / total_trials
        is_stable = round((1 - pooled_rate) * total_trials) <= trials_after
        weight = STABLE_CASE_WEIGHT if is_stable else 1
        plain_variance += case_count * variance
        weighted_variance += case_count * weight**2 * variance
        null_variance += (
            case_count
            * weight**2
            * pooled_rate
            * (1 - pooled_rate)
            * total_trials
            / (trials_before * trials_after)
        )
        weighted_rate += case_count * weight * rate
    scale = pass_rate / weighted_rate  # converts the weighted sum to a drop in the pass rate
    return _StandardErrors(
        sqrt(plain_variance) / sum(frequencies.values()),
        scale * sqrt(weighted_variance),
        scale * sqrt(null_variance),
        continuity=0.5 / (sum(frequencies.values()) * trials_after),
    )


def _compute_pass_rate(frequencies: _Frequencies) -> float:
    total = sum(count * passed / trials for (passed, trials), count in frequencies.items())
    return total / sum(frequencies.values())


def _compute_tail(mean: float, standard_error: float, threshold: float) -> float:
    """Compute the probability that a normal variable exceeds `threshold`."""
    if not standard_error:
        return float(mean > threshold)
    return _NORMAL.cdf((mean - threshold) / standard_error)
