"""The statistics of the gate's sequential tests, against SciPy and statsmodels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from evalkit.stats.power import StoppingRule, estimate_detectable_drop
from evalkit.stats.sequential import (
    WaldTest,
    compute_discovery_threshold,
    compute_fisher_p_value,
    compute_rate_variance,
    compute_trial_variance,
)

samples = st.integers(2, 30).flatmap(lambda size: st.tuples(st.integers(0, size), st.just(size)))


def expand_sample(passed_count, trial_count):
    return [1] * passed_count + [0] * (trial_count - passed_count)


@given(samples, samples)
def test_fisher_p_value_matches_scipy(before, after):
    table = [[passed, trials - passed] for passed, trials in (before, after)]
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    assert compute_fisher_p_value(*before, *after) == pytest.approx(expected)


@given(st.lists(st.floats(1e-6, 0.1), min_size=1, max_size=8), st.integers(0, 20))
def test_discovery_threshold_matches_statsmodels(p_values, omitted_count):
    rejections = multipletests(p_values + [1] * omitted_count, 0.0213, "fdr_bh")[0]
    threshold = compute_discovery_threshold(p_values, len(p_values) + omitted_count, 0.0213)
    assert [p_value <= threshold for p_value in p_values] == list(rejections[: len(p_values)])


@given(st.lists(samples, min_size=1, max_size=6))
def test_variances_match_numpy(counts):
    variances = [np.var(expand_sample(*sample), ddof=1) for sample in counts]
    sizes = np.array([trials for _, trials in counts])
    assert compute_trial_variance(counts) == pytest.approx(np.average(variances, weights=sizes - 1))
    assert compute_rate_variance(counts) == pytest.approx(sum(variances / sizes) / len(counts) ** 2)


@given(samples)
def test_wald_log_ratio_matches_scipy(sample):
    passed_count, trial_count = sample
    null, alternative = stats.binom.logpmf(trial_count - passed_count, trial_count, [0.05, 0.5])
    assert WaldTest(0.05, 0.5).compute_log_ratio(*sample) == pytest.approx(alternative - null)


@settings(max_examples=30)
@given(st.lists(samples, min_size=1, max_size=10))
def test_more_cases_never_raise_the_detectable_drop(counts):
    rule = StoppingRule(0.02, 0.0025, 1, 0.15, 4)
    few, many = (estimate_detectable_drop(counts * copies, rule) for copies in (5, 50))
    assert few is None or 0.02 < many <= few <= 1
