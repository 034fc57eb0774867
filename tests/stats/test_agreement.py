import krippendorff
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import kendalltau
from sklearn.metrics import accuracy_score, cohen_kappa_score, recall_score
from statsmodels.stats.inter_rater import cohens_kappa
from statsmodels.stats.proportion import proportion_confint

from evalkit.stats.interrater import (
    compute_binary_agreement,
    compute_rating_agreement,
    estimate_rogan_gladen_rate,
)


def build_ratings_strategy(rating_strategy):
    """Return a strategy for three arrays: human ratings, judge ratings and weights."""
    rows = st.lists(
        st.tuples(rating_strategy, rating_strategy, st.integers(1, 5)), min_size=2, max_size=30
    )
    return rows.map(lambda rows: [np.array(column) for column in zip(*rows, strict=True)])


def expand_confusion_counts(counts):
    """Return the human and judge verdict arrays for `counts` of TP, FN, FP and TN."""
    return np.repeat([True, True, False, False], counts), np.repeat([True, False] * 2, counts)


@settings(max_examples=20)
@given(build_ratings_strategy(st.booleans()))
def test_weighted_pass_fail_statistics_match_scikit_learn(columns):
    human, judge, weights = columns
    assume(len(set(human)) == 2)
    estimates = compute_binary_agreement(human, judge, weights)
    assert {name: estimate.value for name, estimate in estimates.items()} == pytest.approx(
        {
            "agreement": accuracy_score(human, judge, sample_weight=weights),
            "kappa": cohen_kappa_score(human, judge, sample_weight=weights),
            "tpr": recall_score(human, judge, sample_weight=weights),
            "tnr": recall_score(~human, ~judge, sample_weight=weights),
        }
    )
    assert all(-1 <= low <= value <= high <= 1 for value, low, high in estimates.values())


@settings(max_examples=20)
@given(build_ratings_strategy(st.integers(1, 9)))
def test_scale_statistics_match_three_libraries_with_weights_as_repeats(columns):
    human, judge, weights = columns
    assume(len(set(human)) > 1 and len(set(judge)) > 1)
    estimates = compute_rating_agreement(human / 3, judge / 3, weights, is_ordinal=True)
    alpha = krippendorff.alpha([human, judge], level_of_measurement="ordinal")
    assert compute_rating_agreement(human, judge, is_ordinal=True)["alpha"].value == pytest.approx(
        alpha
    )
    human, judge = human.repeat(weights), judge.repeat(weights)
    quadratic_kappa = cohen_kappa_score(human, judge, weights="quadratic", labels=range(1, 10))
    assert estimates["kappa"].value == pytest.approx(cohen_kappa_score(human, judge))
    assert estimates["weighted_kappa"].value == pytest.approx(quadratic_kappa)
    assert estimates["tau"].value == pytest.approx(kendalltau(human, judge).statistic)


def test_intervals_match_statsmodels_on_a_large_table():
    human, judge = expand_confusion_counts([600, 100, 50, 250])
    estimates = compute_binary_agreement(human, judge)
    reference = cohens_kappa([[600, 100], [50, 250]])
    assert estimates["tpr"][1:] == pytest.approx(proportion_confint(600, 700, method="wilson"))
    for kappa in (estimates["kappa"], compute_rating_agreement(human, judge)["kappa"]):
        assert kappa[1:] == pytest.approx((reference.kappa_low, reference.kappa_upp), abs=0.005)


@pytest.mark.parametrize("weights", [None, [1, 2] * 10])
def test_perfect_agreement_on_twenty_labels_has_a_lower_bound_below_one(weights):
    ratings = [1, 2, 3, 4, 5] * 4
    for estimates in (
        compute_binary_agreement(*expand_confusion_counts([15, 0, 0, 5]), weights),
        compute_rating_agreement(ratings, ratings, weights, is_ordinal=True),
    ):
        for value, low, high in estimates.values():
            assert (value, high) == pytest.approx((1, 1))
            assert 0.3 < low < 0.92


def test_intervals_cover_the_true_value_under_stratified_sampling():
    # The judge passes 90% of outputs. The human pass rate is 95% on those and 20% on the rest.
    rng = np.random.default_rng(0)
    judge = np.repeat([True, False], [28, 12])
    weights = np.where(judge, 0.9 / 28, 0.1 / 12)
    population_estimates = compute_binary_agreement(*expand_confusion_counts([855, 20, 45, 80]))
    samples = [rng.random(40) < np.where(judge, 0.95, 0.2) for _ in range(100)]
    sample_estimates = [compute_binary_agreement(human, judge, weights) for human in samples]
    for name, (value, _, _) in population_estimates.items():
        assert (
            sum(
                estimates[name].low <= value <= estimates[name].high
                for estimates in sample_estimates
            )
            >= 92
        )


def test_rogan_gladen_estimate_requires_a_judge_better_than_chance():
    estimate = estimate_rogan_gladen_rate(
        *expand_confusion_counts([90, 10, 20, 80]), np.ones(200), 0.55, 1000
    )
    assert estimate.value == pytest.approx((0.55 - 0.2) / (0.9 - 0.2))
    assert 0.35 < estimate.low < estimate.high < 0.65
    assert (
        estimate_rogan_gladen_rate(*expand_confusion_counts([90, 0, 10, 0]), np.ones(100), 1, 1000)
        is None
    )
