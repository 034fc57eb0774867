"""A permutation test for a drop in numeric scores on the same cases."""

from collections.abc import Iterable, Sequence
from math import erfc, fsum, sqrt

PairedValues = tuple[Sequence[float], Sequence[float]]  # one case's values before and after

_PERMUTATION_COUNT = 20_000
_MAX_PERMUTED_CASES = 150
# Outside this range, the normal approximation is accurate enough to decide the test.
_MIN_BORDERLINE_P_VALUE = 1e-9
_MAX_BORDERLINE_P_VALUE = 0.05


def compute_permutation_p_value(cases: Iterable[PairedValues]) -> float:
    """Compute the one-sided p-value of a drop in values, by a permutation test stratified by case.

    Under the null hypothesis, a case's values are exchangeable between before and after. The
    p-value is the probability that the sum after is at most the observed sum.

    The normal approximation is used unless the result is borderline and a few cases dominate the
    variance, where rare outliers make it inaccurate. Then seeded permutations are used.
    """
    varying = [(before, after) for before, after in cases if after and len({*before, *after}) > 1]
    deficit = 0.0  # the expected sum after, minus the observed sum
    variances = []
    for before, after in varying:
        values = [*before, *after]
        count = len(values)
        mean = fsum(values) / count
        deficit += mean * len(after) - fsum(after)
        sum_of_squares = fsum((value - mean) ** 2 for value in values)
        variances.append(sum_of_squares * len(before) * len(after) / (count * (count - 1)))
    total_variance = fsum(variances)
    if not total_variance:
        return 1.0

    normal_p_value = erfc(deficit / sqrt(2 * total_variance)) / 2
    is_borderline = _MIN_BORDERLINE_P_VALUE < normal_p_value < _MAX_BORDERLINE_P_VALUE
    effective_case_count = 1 / fsum((variance / total_variance) ** 2 for variance in variances)
    if not is_borderline or effective_case_count >= _MAX_PERMUTED_CASES:
        return normal_p_value

    indexes = sorted(range(len(varying)), key=variances.__getitem__, reverse=True)
    permuted_cases = [varying[index] for index in indexes[:_MAX_PERMUTED_CASES]]
    remaining_variance = fsum(variances[index] for index in indexes[_MAX_PERMUTED_CASES:])
    return _simulate_p_value(permuted_cases, deficit, remaining_variance)


def _simulate_p_value(
    cases: list[PairedValues], observed_deficit: float, remaining_variance: float
) -> float:
    """Estimate the probability of a deficit of at least `observed_deficit` by permuting `cases`.

    All other cases together are modelled as one normal variable with `remaining_variance`.
    """
    import numpy as np

    rng = np.random.default_rng(0)
    deficits = rng.normal(0, sqrt(remaining_variance), _PERMUTATION_COUNT)
    for before, after in cases:
        values = np.array([*before, *after])
        deviations = np.tile(values.mean() - values, (_PERMUTATION_COUNT, 1))
        deficits += rng.permuted(deviations, axis=1)[:, : len(after)].sum(axis=1)
    tolerance = 1e-9 * abs(observed_deficit)
    extreme_count = np.count_nonzero(deficits >= observed_deficit - tolerance)
    return float((extreme_count + 1) / (_PERMUTATION_COUNT + 1))
