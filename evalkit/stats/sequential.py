"""The variances and the stopping rules of the gate's sequential tests."""

from collections.abc import Collection, Iterable
from functools import cache
from math import comb, fsum, log
from typing import NamedTuple

from evalkit.stats.rates import Z_95

# A drop of some size is excluded once the estimate is this many standard errors below it.
EXCLUSION_Z = 1.9
# A baseline's standard error may be this share of the drop that a check must exclude.
BASELINE_ERROR_SHARE = 0.18
# A baseline is imprecise if its variance is too high by this factor, which allows for its error.
VARIANCE_ALLOWANCE = 1.5


def compute_trial_variance(samples: Iterable[tuple[int, int]]) -> float:
    """Estimate the variance of one trial of a case, from samples that may differ in their mean.

    Args:
        samples: The number of passes and the number of trials of each sample.

    Returns:
        The unbiased variance within the samples, or 0 if none has two trials.
    """
    sum_of_squares, degrees_of_freedom = 0.0, 0
    for passed_count, trial_count in samples:
        if trial_count:
            sum_of_squares += passed_count * (trial_count - passed_count) / trial_count
            degrees_of_freedom += trial_count - 1
    return sum_of_squares / degrees_of_freedom if degrees_of_freedom else 0.0


def compute_rate_variance(counts: Collection[tuple[int, int]]) -> float:
    """Estimate the variance of the mean pass rate of cases with these passes and trials."""
    variances = (compute_trial_variance([sample]) / sample[1] for sample in counts)
    return fsum(variances) / len(counts) ** 2


@cache
def compute_fisher_p_value(
    passed_before: int, trials_before: int, passed_after: int, trials_after: int
) -> float:
    """Compute the one-sided p-value of Fisher's exact test for a drop in one case's pass rate."""
    passed_count = passed_before + passed_after
    failed_count = trials_before + trials_after - passed_count
    outcome_count = sum(
        comb(passed_count, k) * comb(failed_count, trials_after - k)
        for k in range(passed_after + 1)
    )
    return outcome_count / comb(trials_before + trials_after, trials_after)


def compute_discovery_threshold(
    p_values: Iterable[float], hypothesis_count: int, false_discovery_rate: float
) -> float:
    """Return the largest p-value that the Benjamini-Hochberg procedure rejects, or 0 if none.

    The hypotheses that `p_values` omits count as having a p-value of 1.
    """
    rejected = [
        p_value
        for rank, p_value in enumerate(sorted(p_values), 1)
        if p_value <= false_discovery_rate * rank / hypothesis_count
    ]
    return max(rejected, default=0.0)


class WaldTest(NamedTuple):
    """Wald's sequential probability ratio test between two failure rates.

    Attributes:
        null_rate: How often a working case fails.
        alternative_rate: How often a failing case does.
    """

    null_rate: float
    alternative_rate: float

    def compute_log_ratio(self, passed_count: int, trial_count: int) -> float:
        """Compute the log likelihood ratio of the trials, in favor of `alternative_rate`."""
        failure_term = log(self.alternative_rate / self.null_rate)
        pass_term = log((1 - self.alternative_rate) / (1 - self.null_rate))
        return (trial_count - passed_count) * failure_term + passed_count * pass_term


def compute_normal_interval(estimate: float, standard_error: float) -> tuple[float, float]:
    """Compute the 95% interval of a difference between two rates."""
    half_width = Z_95 * standard_error
    return max(estimate - half_width, -1.0), min(estimate + half_width, 1.0)
