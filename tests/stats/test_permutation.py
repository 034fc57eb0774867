import random

import numpy as np
import pytest
from scipy import stats

from evalkit.stats.paired import compute_increase_p_value
from evalkit.stats.permutation import compute_permutation_p_value


def compute_scipy_p_value(cases, sample_count=40_000):
    """Estimate the p-value by summing samples from each case's SciPy permutation distribution."""
    rng = np.random.default_rng(1)
    null_sums = 0
    for before, after in cases:
        result = stats.permutation_test((after, before), lambda a, b: a.sum(), n_resamples=np.inf)
        null_sums = null_sums + rng.choice(result.null_distribution, sample_count)
    return np.mean(null_sums <= sum(sum(after) for _, after in cases) + 1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_permutation_p_value_matches_scipy(seed):
    rng = random.Random(seed)
    cases = [
        ([rng.gauss(0, 1) for _ in range(5)], [rng.gauss(-0.6, 1) for _ in range(2)])
        for _ in range(12)
    ]
    assert compute_permutation_p_value(cases) == pytest.approx(
        compute_scipy_p_value(cases), rel=0.25, abs=0.001
    )


def test_p_value_is_accurate_for_rare_outliers():
    assert compute_permutation_p_value([([5] * 5, [1])] * 2) == pytest.approx(1 / 36, rel=0.15)


def test_constant_values_give_a_p_value_of_one():
    assert compute_permutation_p_value([([3, 3], [3]), ([1], [])]) == 1


def test_increase_p_value_for_one_case_matches_fishers_exact_test():
    expected = stats.fisher_exact([[7, 1], [1, 4]], alternative="greater").pvalue
    assert compute_increase_p_value([(1, 5, 7, 8)]) == pytest.approx(expected)
