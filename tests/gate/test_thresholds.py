"""Boundary tests: a value on each side of every documented gate threshold."""

import pytest
from gate.git_project import run_git
from gate.simulated_suite import (
    EXACT_SCORER_SETUP,
    TONE_SCORER_SETUP,
    SimulatedSuite,
    build_accepted_suite,
    join_reasons_and_notes,
)

import evalkit as ek


def get_broken_ids_after_failures(suite, ids, failure_count):
    suite.set_behavior(ids, [0] * failure_count)
    return suite.check(max_drop=None).diff.ids("broken")


@pytest.mark.parametrize(("pass_count", "is_broken"), [(4, True), (3, False)])
def test_only_a_case_that_passed_four_times_in_five_can_break(pass_count, is_broken):
    suite = SimulatedSuite(100, 0)
    suite.set_behavior([0], [0] * (5 - pass_count))
    suite.accept()
    assert bool(get_broken_ids_after_failures(suite, [0], 99)) == is_broken


@pytest.mark.parametrize(("pass_count", "is_fixed"), [(0, True), (1, False)])
def test_only_a_case_that_never_passed_can_be_fixed(pass_count, is_fixed):
    suite = SimulatedSuite(100, 0)
    suite.set_behavior([0], [0] * (5 - pass_count))
    suite.accept()
    assert bool(suite.check().diff.ids("fixed")) == is_fixed


@pytest.mark.parametrize(
    ("case_count", "flipped_count", "trial_count"), [(30, 1, 9), (100, 3, 9), (500, 1, 19)]
)
def test_more_cases_need_more_failures_to_confirm_a_broken_one(
    case_count, flipped_count, trial_count
):
    suite = build_accepted_suite(case_count, 0)
    assert len(get_broken_ids_after_failures(suite, range(flipped_count), 99)) == flipped_count
    assert suite.call_counts["c0"] == trial_count
    assert get_broken_ids_after_failures(suite, range(flipped_count), 4) == []


def test_case_that_a_judge_sometimes_passes_is_still_broken():
    suite = build_accepted_suite(25, 0)
    suite.set_behavior([0], [0, 0, 1] + [0] * 30)
    assert suite.check().diff.ids("broken") == ["c0"]


def test_unbroken_series_of_failures_confirms_a_case_with_one_baseline_trial():
    suite = SimulatedSuite(100, 0)
    suite.accept(repetitions=1)
    assert get_broken_ids_after_failures(suite, [0], 20) == ["c0"]
    assert get_broken_ids_after_failures(suite, [0], 19) == []


@pytest.mark.parametrize(("has_flaky_case", "trial_count"), [(False, 2), (True, 9)])
def test_one_retry_names_broken_cases_only_in_a_deterministic_suite(has_flaky_case, trial_count):
    suite = SimulatedSuite(100, 0)
    suite.set_behavior([99], [0, 0] * has_flaky_case)
    suite.accept()
    suite.set_behavior(range(10), 0)
    assert len(suite.check().diff.ids("broken")) == 10
    assert suite.call_counts["c0"] == trial_count


@pytest.mark.parametrize(("changed_count", "exceeds_tolerance"), [(2, False), (3, True)])
@pytest.mark.parametrize("change_kind", ["drop", "gain", "scorer"])
def test_default_pass_rate_tolerance_is_two_points(changed_count, exceeds_tolerance, change_kind):
    suite = SimulatedSuite(100, 0)
    suite.set_scorers(exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP)
    suite.set_behavior(range(10), 0)
    suite.accept()
    if change_kind == "scorer":
        suite.tone_failure_ids = {f"c{i}" for i in range(changed_count)}
    else:
        suite.set_behavior(
            *{"drop": (range(50, 50 + changed_count), 0), "gain": (range(changed_count), 1)}[
                change_kind
            ]
        )
    blocking_verdict = "outdated" if change_kind == "gain" else "regressed"
    assert suite.check().verdict == (blocking_verdict if exceeds_tolerance else "pass")


@pytest.mark.parametrize(("broken_count", "regressed_categories"), [(2, []), (3, ["k0"])])
def test_default_category_tolerance_is_ten_points(broken_count, regressed_categories):
    suite = build_accepted_suite(200, 10)
    suite.set_behavior(suite.get_category_case_ids("k0")[:broken_count], 0)
    assert suite.check().regressed_categories == regressed_categories


@pytest.mark.parametrize(
    ("tone_failure_count", "limit", "verdict"),
    [(5, 0.05, "pass"), (6, 0.05, "regressed"), (6, {"tone": 0.06, "tone.warmth": 0.06}, "pass")],
)
def test_max_score_drop_is_a_fraction_of_the_score_scale(tone_failure_count, limit, verdict):
    suite = SimulatedSuite(100, 0)
    suite.set_scorers(tone=TONE_SCORER_SETUP)
    suite.accept()
    suite.tone_failure_ids = {f"c{i}" for i in range(tone_failure_count)}
    assert suite.check(max_drop=None, max_score_drop=limit).verdict == verdict


@pytest.mark.parametrize(("output_length", "verdict"), [(190, "pass"), (189, "regressed")])
def test_score_without_a_scale_may_drop_five_percent_of_its_mean(output_length, verdict):
    def build_suite(length):
        cases = [{"input": str(index), "output": "x" * length} for index in range(5)]
        size_scorer = ek.scorer(lambda output: len(output), name="size", better="higher")
        return ek.Suite(cases, ek.Recorded(), size_scorer)

    build_suite(200).accept()
    assert build_suite(output_length).check().verdict == verdict


@pytest.mark.parametrize(("latency_s", "verdict"), [(1.5, "pass"), (1.51, "regressed")])
def test_latency_increase_blocks_only_above_max_latency_increase(latency_s, verdict):
    suite = SimulatedSuite(10)
    suite.trial_overrides = {"latency_s": 1.0}
    suite.accept()
    suite.trial_overrides = {"latency_s": latency_s}
    assert suite.check().verdict == "pass"
    assert suite.check(max_latency_increase=0.5).verdict == verdict


@pytest.mark.parametrize(("first_failure", "verdict"), [(3, "regressed"), (4, "pass")])
def test_a_must_pass_case_gets_three_trials(first_failure, verdict):
    suite = build_accepted_suite(100, 0)
    suite.cases[0]["must_pass"] = True
    suite.set_behavior([0], [1] * (first_failure - 1) + [0] * 30)
    assert suite.check().verdict == verdict


@pytest.mark.parametrize(("failing_count", "verdict"), [(3, "pass"), (4, "regressed")])
def test_exact_test_blocks_at_a_significance_level_of_a_quarter_percent(failing_count, verdict):
    suite = build_accepted_suite(50, 0)
    suite.set_behavior(range(failing_count), [0])  # each failure has a null probability of 1/6
    assert suite.check().verdict == verdict


def test_suspected_drop_gets_at_most_four_rounds():
    suite = SimulatedSuite(20, 0)
    suite.set_behavior([0], [0, 0, 1, 1, 1])
    suite.accept()
    suite.set_behavior([0], 0)
    suite.check(strict=True)
    assert suite.call_counts["c1"] == 4


@pytest.mark.parametrize(("cost", "is_reported"), [(1.09, False), (1.11, True)])
def test_base_reports_a_cost_increase_above_ten_percent(cost, is_reported):
    suite = SimulatedSuite(5)
    suite.trial_overrides = {"list_cost_usd": 1.0}
    suite.accept()
    run_git("init", "-b", "main")
    run_git("add", "-A")
    run_git("commit", "-m", "start")
    suite.trial_overrides = {"list_cost_usd": cost}
    suite.accept(measure_all=True)
    assert (
        "cost per trial rose" in join_reasons_and_notes(suite.check(base="main"))
    ) == is_reported


@pytest.mark.parametrize(("retained_count", "is_same_suite"), [(5, True), (4, False)])
def test_renamed_suite_is_recognized_if_it_retains_half_of_its_cases(retained_count, is_same_suite):
    suite = build_accepted_suite(10)
    suite.baseline_path = suite.baseline_path.with_name("renamed.baseline.jsonl")
    suite.cases = suite.cases[:retained_count]
    assert bool(suite.build_accept_plan().predecessor) == is_same_suite
