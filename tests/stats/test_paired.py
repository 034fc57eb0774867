import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from evalkit.stats.paired import (
    apply_holm_correction,
    compute_drop_p_value,
    compute_paired_interval,
    compute_paired_p_value,
    estimate_case_pass_probability,
)

pass_counts_strategy = st.integers(1, 6).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))
paired_counts_strategy = st.lists(
    st.tuples(pass_counts_strategy, pass_counts_strategy).map(lambda pair: pair[0] + pair[1]),
    max_size=8,
)


@given(st.integers(0, 300), st.integers(1, 300))
def test_one_trial_per_side_matches_mcnemars_test(fixed_count, broken_count):
    cases = (
        [(1, 1, 0, 1)] * broken_count + [(0, 1, 1, 1)] * fixed_count + [(1, 1, 1, 1), (0, 1, 0, 1)]
    )
    one_sided = stats.binomtest(fixed_count, fixed_count + broken_count, alternative="less").pvalue
    assert compute_drop_p_value(cases) == pytest.approx(one_sided, abs=1e-11)
    two_sided = mcnemar([[1, broken_count], [fixed_count, 1]], exact=True).pvalue
    assert compute_paired_p_value([case[2] - case[0] for case in cases]) == pytest.approx(two_sided)


@given(paired_counts_strategy)
def test_the_stratified_test_convolves_hypergeometrics(cases):
    null_distribution = np.ones(1)
    observed = 0
    for passed_before, trials_before, passed_after, trials_after in cases:
        passed = passed_before + passed_after
        weight = 3 if trials_before + trials_after - passed <= trials_after else 1
        probabilities = np.zeros(weight * trials_after + 1)
        probabilities[::weight] = stats.hypergeom.pmf(
            range(trials_after + 1), trials_before + trials_after, passed, trials_after
        )
        null_distribution = np.convolve(null_distribution, probabilities)
        observed += weight * passed_after
    assert compute_drop_p_value(cases) == pytest.approx(
        null_distribution[: observed + 1].sum(), abs=1e-11
    )


def test_stratified_test_false_positive_rate_is_within_its_significance_level():
    rng = np.random.default_rng(1)
    probabilities = rng.uniform(0.3, 1, (1000, 40))
    before = rng.binomial(5, probabilities).tolist()
    after = rng.binomial(2, probabilities).tolist()
    false_positive_count = sum(
        compute_drop_p_value(
            (passed_before, 5, passed_after, 2)
            for passed_before, passed_after in zip(passes_before, passes_after, strict=True)
        )
        <= 0.05
        for passes_before, passes_after in zip(before, after, strict=True)
    )
    assert 20 <= false_positive_count <= stats.binom.ppf(0.99, 1000, 0.05)


def test_the_stratified_test_is_accurate_on_twenty_thousand_cases():
    cases = [(1, 1, 0, 1)] * 10_200 + [(0, 1, 1, 1)] * 9_800
    assert compute_drop_p_value(cases) == pytest.approx(
        stats.binom.cdf(9_800, 20_000, 0.5), rel=1e-6
    )


def test_holm_matches_statsmodels():
    p_values = [0.01, 0.04, 0.03, 0.005, 0.04, 0.9, 1.0, 0.0]
    assert apply_holm_correction(p_values) == pytest.approx(
        multipletests(p_values, method="holm")[1]
    )


@given(pass_counts_strategy, st.integers(1, 9))
def test_case_pass_probability_matches_scipy(pass_counts, repetitions):
    passed, trials = pass_counts
    required_passes = repetitions // 2 + 1
    expected = stats.binom.sf(required_passes - 1, repetitions, passed / trials)
    if repetitions <= trials:
        expected = stats.hypergeom.sf(required_passes - 1, trials, passed, repetitions)
    assert estimate_case_pass_probability(
        passed, trials, required_passes, repetitions
    ) == pytest.approx(expected)


def test_fractional_differences_agree_with_a_permutation_test():
    differences = np.random.default_rng(2).choice([-1, -0.4, 0, 0.2, 0.6], 200)
    permutation_result = stats.permutation_test(
        [differences], np.sum, permutation_type="samples", rng=0
    )
    assert compute_paired_p_value(differences.tolist()) == pytest.approx(
        permutation_result.pvalue, abs=0.02
    )
    t_interval = stats.ttest_1samp(differences, 0).confidence_interval()
    assert compute_paired_interval(differences.tolist()) == pytest.approx(
        tuple(t_interval), abs=0.004
    )


@pytest.mark.parametrize("case_count", [10, 100])
def test_the_interval_covers_the_true_difference(case_count):
    samples = (
        np.random.default_rng(case_count)
        .choice([-1, 0, 1], (2000, case_count), p=[0.1, 0.88, 0.02])
        .tolist()
    )
    assert (
        np.mean([low <= -0.08 <= high for low, high in map(compute_paired_interval, samples)])
        >= 0.93
    )


@given(st.lists(st.sampled_from([-1, -0.2, 0, 0.4, 1]), min_size=1))
def test_interval_contains_its_estimate_and_has_nonzero_width(differences):
    low, high = compute_paired_interval(differences)
    assert -1 <= low <= np.mean(differences) <= high <= 1
    assert low < high


def test_paired_p_values_match_the_bbh_reference(public_data):
    with (public_data / "bbh" / "paired_reference.csv").open() as file:
        for row in csv.DictReader(file):
            differences = [1] * int(row["fixed"]) + [-1] * int(row["broken"])
            assert compute_paired_p_value(differences) == pytest.approx(
                float(row["mcnemar_exact_p"]), abs=0, rel=1e-6
            )
