"""Tests and intervals that compare two sets of results on the same cases."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from math import comb, erfc, exp, fsum, lgamma, log, sqrt

from evalkit.stats.rates import Z_95

# One case's (passes before, trials before, passes after, trials after).
PairedCounts = tuple[int, int, int, int]

STABLE_CASE_WEIGHT = 3
_NEGLIGIBLE_P_VALUE = 1e-15  # below the rounding error of the convolution


@cache
def estimate_case_pass_probability(
    passed_count: int, trial_count: int, required_passes: int, repetitions: int
) -> float:
    """Estimate the probability that at least `required_passes` of `repetitions` trials pass.

    The trials are drawn without replacement from the `trial_count` observed ones, which makes the
    estimate unbiased. If `repetitions` exceeds `trial_count`, they are drawn with replacement.
    """
    failed_count = trial_count - passed_count
    passing_totals = range(required_passes, repetitions + 1)
    if repetitions <= trial_count:
        outcome_count = sum(
            comb(passed_count, k) * comb(failed_count, repetitions - k) for k in passing_totals
        )
        return outcome_count / comb(trial_count, repetitions)
    outcome_count = sum(
        comb(repetitions, k) * passed_count**k * failed_count ** (repetitions - k)
        for k in passing_totals
    )
    return float(outcome_count / trial_count**repetitions)


def compute_drop_p_value(cases: Iterable[PairedCounts]) -> float:
    """Compute the exact one-sided p-value of a drop in passes, stratified by case.

    Under the null hypothesis, each case's passes are distributed at random over its trials before
    and after, so the number after is hypergeometric. The p-value is the probability that the sum
    over cases is at most the observed sum. With one trial on each side, this is McNemar's test.
    The result is accurate to about 1e-12.

    A stable case, which has so few failures that all of them could be among the trials after, has
    a weight of 3. That keeps the noise of flaky cases from masking it. The test remains exact,
    because the weight depends on how many trials failed and not on which.
    """
    return _compute_lower_tail_p_value(cases, STABLE_CASE_WEIGHT)


def compute_increase_p_value(cases: Iterable[PairedCounts]) -> float:
    """Compute the exact one-sided p-value of an increase in passes, with equal case weights."""
    failure_counts = (
        (trials_before - passed_before, trials_before, trials_after - passed_after, trials_after)
        for passed_before, trials_before, passed_after, trials_after in cases
    )
    return _compute_lower_tail_p_value(failure_counts, stable_weight=1)


def _compute_lower_tail_p_value(cases: Iterable[PairedCounts], stable_weight: int) -> float:
    """Compute the null probability that the weighted sum of passes after is at most as observed."""
    # A case that always passed or always failed carries no information.
    frequencies = Counter(
        (passed_before, trials_before, passed_after, trials_after)
        for passed_before, trials_before, passed_after, trials_after in cases
        if 0 < passed_before + passed_after < trials_before + trials_after
    )
    if not frequencies:
        return 1.0
    upper_bound = _compute_hoeffding_bound(frequencies, stable_weight)
    if upper_bound < _NEGLIGIBLE_P_VALUE:
        return upper_bound
    return _compute_exact_p_value(frozenset(frequencies.items()), stable_weight)


def _get_case_weight(counts: PairedCounts, stable_weight: int) -> int:
    """Return `stable_weight` if the case has no more failures than trials after, otherwise 1."""
    passed_before, trials_before, passed_after, trials_after = counts
    failed_count = trials_before + trials_after - passed_before - passed_after
    return stable_weight if failed_count <= trials_after else 1


def _compute_hoeffding_bound(frequencies: Counter[PairedCounts], stable_weight: int) -> float:
    """Compute an upper bound on the p-value, which avoids the convolution for a large drop."""
    deficit = 0.0
    squared_ranges = 0.0
    for counts, case_count in frequencies.items():
        passed_before, trials_before, passed_after, trials_after = counts
        weight = _get_case_weight(counts, stable_weight)
        passed_count = passed_before + passed_after
        expected_after = passed_count * trials_after / (trials_before + trials_after)
        deficit += case_count * weight * (expected_after - passed_after)
        squared_ranges += case_count * (weight * trials_after) ** 2
    return exp(-2 * max(deficit, 0) ** 2 / squared_ranges)


@lru_cache(maxsize=4096)
def _compute_exact_p_value(
    frequencies: frozenset[tuple[PairedCounts, int]], stable_weight: int
) -> float:
    """Compute the lower tail by convolving the cases' hypergeometric distributions with an FFT.

    `frequencies` pairs each distinct `PairedCounts` with the number of cases that have it.
    """
    import numpy as np

    total_trials_after = sum(trials * case_count for (*_, trials), case_count in frequencies)
    fft_size = 2 ** (stable_weight * total_trials_after).bit_length()
    spectrum = np.ones(fft_size // 2 + 1, dtype=complex)
    observed_sum = 0
    for counts, case_count in sorted(frequencies):
        passed_before, trials_before, passed_after, trials_after = counts
        passed_count = passed_before + passed_after
        failed_count = trials_before + trials_after - passed_count
        outcome_count = comb(trials_before + trials_after, trials_after)
        weight = _get_case_weight(counts, stable_weight)
        pmf = np.zeros(fft_size)
        for k in range(trials_after + 1):
            pmf[weight * k] = (
                comb(passed_count, k) * comb(failed_count, trials_after - k) / outcome_count
            )
        spectrum *= np.fft.rfft(pmf) ** case_count
        observed_sum += weight * passed_after * case_count
    p_value = float(np.fft.irfft(spectrum, fft_size)[: observed_sum + 1].sum())
    return min(1.0, max(0.0, p_value))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, which control the family-wise error rate, in input order."""
    adjusted = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, running_max)
    return adjusted


def compute_paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Compute a 95% interval for the mean of per-case differences, each between -1 and 1.

    This is the Agresti-Min interval. It adds two pseudo-observations (half a gain, half a loss and
    one tie), so that its width is nonzero when few cases changed.
    """
    sample_size = len(differences) + 2
    total = fsum(differences)
    sum_of_squares = fsum(d * d for d in differences) + 1
    mean = total / sample_size
    half_width = Z_95 * sqrt(sum_of_squares - total**2 / sample_size) / sample_size
    return max(-1.0, mean - half_width), min(1.0, mean + half_width)


def compute_paired_p_value(differences: Sequence[float]) -> float:
    """Compute the two-sided p-value of a sign-flip test on per-case differences.

    The case is the unit of analysis, so repeating a trial adds no evidence by itself. If all
    nonzero differences have the same magnitude, this is McNemar's exact test. Otherwise it is the
    normal approximation.
    """
    nonzero = [d for d in differences if abs(d) > 1e-9]
    magnitudes = {round(abs(d), 9) for d in nonzero}
    if len(magnitudes) > 1:
        return erfc(abs(fsum(nonzero)) / sqrt(2 * fsum(d * d for d in nonzero)))

    # The binomial tail is computed in log space, to avoid overflow with many cases.
    count = len(nonzero)
    gain_count = sum(d > 0 for d in nonzero)
    log_scale = lgamma(count + 1) - count * log(2)
    tail = fsum(
        exp(log_scale - lgamma(k + 1) - lgamma(count - k + 1))
        for k in range(min(gain_count, count - gain_count) + 1)
    )
    return min(1.0, 2 * tail)
