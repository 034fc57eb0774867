import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom
from statsmodels.stats.proportion import samplesize_confint_proportion

from evalkit.stats.corrected_rate import (
    VerdictStratum,
    adjust_for_unjudged,
    compute_effective_sample_size,
    estimate_additional_labels,
    estimate_corrected_rate,
)


def build_stratum(share, passed_count, labelled_count, size=1_000_000):
    return VerdictStratum(
        share,
        passed_count / labelled_count,
        labelled_count,
        size - labelled_count,
        labelled_count / size,
    )


@pytest.mark.parametrize(("passed_count", "labelled_count"), [(45, 60), (59, 60), (3, 10)])
def test_one_large_stratum_has_the_mid_p_interval(passed_count, labelled_count):
    _, *bounds = estimate_corrected_rate([build_stratum(1, passed_count, labelled_count)])
    tails = [
        binom.cdf(passed_count, labelled_count, bound)
        - binom.pmf(passed_count, labelled_count, bound) / 2
        for bound in bounds
    ]
    assert tails == pytest.approx([0.975, 0.025], abs=0.007)


def test_interval_has_nonzero_width_when_all_labels_pass():
    assert estimate_corrected_rate([build_stratum(1, 60, 60)]) == pytest.approx(
        (1, 0.05 ** (1 / 60), 1), abs=0.004
    )


@settings(max_examples=30)
@given(st.floats(0, 1), st.integers(0, 40), st.integers(0, 20), st.integers(0, 500))
def test_interval_stays_within_the_bounds_implied_by_the_labels(
    share, first_passed_count, second_passed_count, unlabelled_count
):
    strata = [
        build_stratum(share, first_passed_count, 40, 40 + unlabelled_count),
        build_stratum(1 - share, second_passed_count, 20, 20 + unlabelled_count),
    ]
    rate, low, high = estimate_corrected_rate(strata)
    min_rate = sum(stratum.share * stratum.known * stratum.rate for stratum in strata)
    max_rate = min_rate + sum(stratum.share * (1 - stratum.known) for stratum in strata)
    assert rate == pytest.approx(
        share * first_passed_count / 40 + (1 - share) * second_passed_count / 20
    )
    assert min_rate - 1e-9 <= low <= rate <= high <= max_rate + 1e-9


@given(st.integers(0, 40), st.integers(0, 60), st.floats(0, 1))
def test_adjusted_interval_covers_any_pass_rate_of_unjudged_outputs(
    passed_count, unjudged_count, unjudged_pass_rate
):
    total_count = 40 + unjudged_count
    judged_estimate = estimate_corrected_rate(
        [build_stratum(40 / total_count, passed_count, 40, 40)]
    )
    rate, low, high = adjust_for_unjudged(
        judged_estimate, 40 / total_count, unjudged_count / total_count
    )
    assert rate == pytest.approx(passed_count / 40)
    assert (
        low - 1e-9
        <= (passed_count + unjudged_pass_rate * unjudged_count) / total_count
        <= high + 1e-9
    )


def test_additional_label_estimate_matches_statsmodels_and_is_bounded():
    reference_sample_size = samplesize_confint_proportion(0.5, half_length=0.05)
    assert 60 + estimate_additional_labels([build_stratum(1, 30, 60)], 0.1) == pytest.approx(
        reference_sample_size, rel=0.1
    )
    assert estimate_additional_labels([build_stratum(1, 30, 60)], 0.5) == 0
    assert (
        estimate_additional_labels(
            [build_stratum(0.9, 20, 40, 90), build_stratum(0.1, 1, 5, 10)], 1e-6
        )
        == 55
    )


def test_effective_sample_size_follows_the_kish_formula():
    assert [compute_effective_sample_size(weights) for weights in ([], [3, 3, 3], [1, 1, 4])] == [
        0,
        3,
        2,
    ]
