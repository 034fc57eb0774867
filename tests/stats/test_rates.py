import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

from evalkit.stats.rates import compute_percentile, compute_wilson_interval


@given(st.integers(0, 5000), st.integers(1, 5000))
def test_wilson_matches_statsmodels(first_count, second_count):
    passed_count, total_count = min(first_count, second_count), max(first_count, second_count)
    assert compute_wilson_interval(passed_count, total_count) == pytest.approx(
        proportion_confint(passed_count, total_count, method="wilson")
    )


def test_wilson_bounds_are_exact_at_zero_and_one():
    assert compute_wilson_interval(0, 7)[0] == 0
    assert compute_wilson_interval(7, 7)[1] == 1
    assert compute_wilson_interval(0, 0) == (0, 1)


@given(st.lists(st.floats(0, 1e6), min_size=1), st.floats(0, 1))
def test_percentile_matches_numpy(values, fraction):
    assert compute_percentile(values, fraction) == pytest.approx(
        np.quantile(values, fraction), abs=1e-6
    )


def test_p95_of_twenty_is_not_the_maximum():
    assert compute_percentile(range(1, 21), 0.95) == pytest.approx(19.05)
    assert compute_percentile([], 0.95) is None
