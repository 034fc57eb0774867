"""Boundary tests for each threshold of the `min_judge_agreement` rule."""

import random
import re

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import chi2_contingency
from statsmodels.stats.proportion import proportion_confint

from evalkit.errors import ConfigError
from evalkit.labels.agreement_rule import evaluate_agreement_rule
from evalkit.labels.judge_agreement import compute_run_agreement
from evalkit.labels.session import LabelSession

MOSTLY_PASSING = [index % 10 > 0 for index in range(400)]
ALTERNATING = [index % 2 == 0 for index in range(400)]


def flip_first_verdicts(verdicts, count):
    return [passed != (index < count) for index, passed in enumerate(verdicts)]


def parse_requested_label_count(reasons):
    return int(re.search(r"about (\d+) more label", reasons[0])[1])


def test_agreement_at_the_minimum_passes_and_below_it_regresses(make_run, label_sample):
    run = make_run(ALTERNATING[:100])
    label_sample(run, flip_first_verdicts(ALTERNATING, 10), size=100)
    assert evaluate_agreement_rule(run, 0.9) == ("pass", [])
    outcome, [reason] = evaluate_agreement_rule(run, 0.901)
    assert outcome == "regressed"
    assert "90.0% of the time on 100 labelled outputs, below the minimum of 90.1%" in reason


def test_interval_lower_bound_may_be_at_most_ten_points_below_the_minimum(make_run, label_sample):
    run = make_run(ALTERNATING[:20])
    label_sample(run, ALTERNATING)
    low, _ = proportion_confint(20, 20, method="wilson")
    assert evaluate_agreement_rule(run, low + 0.0999)[0] == "pass"
    outcome, [reason] = evaluate_agreement_rule(run, low + 0.1001)
    assert outcome == "invalid"
    assert "the 95% interval is 84% to 100%" in reason
    assert "this run has 0 unlabelled outputs, so add cases" in reason


@pytest.mark.parametrize(
    ("judge_verdicts", "initial_label_count", "disagreement_period", "minimum"),
    [
        (ALTERNATING, 5, 400, 0.95),
        (MOSTLY_PASSING, 5, 400, 0.95),
        (MOSTLY_PASSING[:60], 10, 400, 1.0),
        (ALTERNATING, 20, 20, 0.94),
        (MOSTLY_PASSING, 10, 10, 0.85),
        (ALTERNATING, 3, 400, 0.3),  # only the kappa significance test fails
    ],
)
def test_requested_label_count_passes_and_half_of_it_is_invalid(
    make_run, judge_verdicts, initial_label_count, disagreement_period, minimum
):
    run = make_run(judge_verdicts)
    session = LabelSession(run, labeller="a", size=400)

    def label_up_to(label_count):
        while (card := session.current) and card.position <= label_count:
            session.answer(
                judge_verdicts[int(card.case_id)] != (card.position % disagreement_period == 0)
            )
        return evaluate_agreement_rule(run, minimum)

    outcome, reasons = label_up_to(initial_label_count)
    extra_label_count = parse_requested_label_count(reasons)
    assert (outcome, f"size={initial_label_count + extra_label_count})" in reasons[0]) == (
        "invalid",
        True,
    )
    assert label_up_to(initial_label_count + extra_label_count // 2)[0] == "invalid"
    assert label_up_to(initial_label_count + extra_label_count) == ("pass", [])


@pytest.mark.parametrize("seed", range(12))
def test_label_estimate_matches_numerically_solved_sample_sizes(make_run, seed):
    rng = random.Random(seed)
    passed_count = rng.choice([200, 280])
    judge_verdicts = [index < passed_count for index in range(400)]
    run = make_run(judge_verdicts)
    session = LabelSession(run, labeller="a", size=20)
    is_correct = np.array(rng.sample(range(20), 20)) >= rng.randint(7, 8)
    judge_ratings = []
    for agrees in is_correct.tolist():
        judge_ratings.append(judge_verdicts[int(session.current.case_id)])
        session.answer(judge_ratings[-1] == agrees)

    judge = np.array(judge_ratings)
    human = judge == is_correct
    pass_weight = passed_count / judge.sum()
    fail_weight = (400 - passed_count) / (~judge).sum()
    weights = np.where(judge, pass_weight, fail_weight)
    rate = np.average(is_correct, weights=weights)
    proportions = np.histogram2d(human.astype(int), judge.astype(int), bins=2)[0] / 20
    # A minimum near the rate is limited by the Wilson interval, and a low one by kappa.
    minimum = rate - rng.choice([0.01, 0.3])

    def compute_wilson_margin(size):
        effective_size = size / (1 + weights.var() / weights.mean() ** 2)
        low, _ = proportion_confint(rate * effective_size, effective_size, method="wilson")
        return low - (minimum - 0.1)

    def compute_significance_margin(size):
        return chi2_contingency(proportions * size, correction=False).pvalue - 0.05

    required_size = max(
        brentq(compute_wilson_margin, 0.1, 1e5), brentq(compute_significance_margin, 0.1, 1e5), 20
    )
    outcome, reasons = evaluate_agreement_rule(run, minimum)
    assert outcome == "invalid"
    assert 20 + parse_requested_label_count(reasons) == pytest.approx(1.4 * required_size, abs=1)


def test_small_suite_passes_after_adding_the_requested_number_of_cases(make_run, label_sample):
    label_sample(make_run(ALTERNATING[:5]), ALTERNATING)
    outcome, reasons = evaluate_agreement_rule(make_run(ALTERNATING[:5]), 0.95)
    larger_run = make_run(ALTERNATING[: 5 + parse_requested_label_count(reasons)])
    label_sample(larger_run, ALTERNATING, size=400)
    assert (outcome, evaluate_agreement_rule(larger_run, 0.95)[0]) == ("invalid", "pass")


@pytest.mark.parametrize(
    ("judge_verdicts", "human_verdicts", "expected_outcome", "expected_reason"),
    [
        ([True] * 40, [True] * 40, "invalid", "all the same grade"),
        ([False] * 40, [False] * 40, "invalid", "all the same grade"),
        (MOSTLY_PASSING[:40], [True] * 40, "invalid", "some that should fail"),
        ([True] * 40, MOSTLY_PASSING, "regressed", "does not beat chance: kappa is 0.00"),
        (
            ALTERNATING[:40],
            flip_first_verdicts(ALTERNATING, 20),
            "regressed",
            "does not beat chance: kappa is 0.00",
        ),
        (ALTERNATING[:10], flip_first_verdicts(ALTERNATING, 4), "invalid", "more labels"),
        (
            ALTERNATING[:20],
            flip_first_verdicts(ALTERNATING, 6),
            "invalid",
            "too few to show that it beats chance",
        ),
        (ALTERNATING[:60], flip_first_verdicts(ALTERNATING, 18), "pass", ""),
    ],
)
def test_judge_must_beat_chance_and_too_few_labels_are_invalid_not_regressed(
    make_run, label_sample, judge_verdicts, human_verdicts, expected_outcome, expected_reason
):
    run = make_run(judge_verdicts)
    label_sample(run, human_verdicts, size=len(judge_verdicts))
    actual_outcome, reasons = evaluate_agreement_rule(run, 0.5)
    assert actual_outcome == expected_outcome
    assert expected_reason in "".join(reasons)


@pytest.mark.parametrize(
    ("disagreement_count", "expected_outcome"), [(46, "invalid"), (48, "regressed")]
)
def test_judge_regresses_if_a_thousand_more_labels_would_not_pass_it(
    make_run, label_sample, disagreement_count, expected_outcome
):
    run = make_run(ALTERNATING[:100])
    label_sample(run, flip_first_verdicts(ALTERNATING, disagreement_count), size=100)
    assert evaluate_agreement_rule(run, 0.5)[0] == expected_outcome


def test_every_judge_needs_labels(make_run, label_sample):
    run = make_run(MOSTLY_PASSING)
    assert evaluate_agreement_rule(run, 0.9)[0] == "invalid"
    with pytest.raises(ConfigError, match="no labels yet"):
        compute_run_agreement(run)
    label_sample(run, MOSTLY_PASSING)
    run.setup.scorers["second"] = run.setup.scorers["judge"]
    outcome, [reason] = evaluate_agreement_rule(run, 0.9)
    assert outcome == "invalid"
    assert "labels for second" in reason
    assert compute_run_agreement(run).scorer == "judge"
