import json
import random
import runpy

import pytest
from gate.simulated_suite import SimulatedSuite, build_accepted_suite, join_reasons_and_notes
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

import evalkit as ek
from evalkit.errors import RunStopped
from evalkit.gate.decision import Decision
from evalkit.gate.verdict import decide


def test_an_unchanged_task_passes_with_no_extra_calls():
    check = build_accepted_suite().check()
    assert (check.verdict, check.reasons, check.retries) == ("pass", [], [])
    assert 0.04 < check.detectable_drop < 0.05
    assert f"{100 * check.detectable_drop:.1f} points" in join_reasons_and_notes(check)


def test_broken_cases_within_tolerance_pass_and_are_listed():
    suite = build_accepted_suite()
    suite.set_behavior([1, 2], 0)
    check = suite.check()
    assert ek.Check(check).headline == "Passed, but 2 cases broke"
    assert check.diff.ids("broken") == ["c1", "c2"]
    assert "c1 and c2" in join_reasons_and_notes(check)


def test_fully_failing_category_blocks_after_one_retry_per_case():
    suite = build_accepted_suite(160, 8)
    suite.set_behavior(suite.get_category_case_ids("k3"), 0)
    check = suite.check()
    assert (check.verdict, check.regressed_categories) == ("regressed", ["k3"])
    assert any("Category k3" in reason and "c11" in reason for reason in check.reasons)
    assert len(check.retries) == 20
    assert check.diff.overall.after == 140 / 160


def test_retries_confirm_broken_cases_masked_by_flaky_cases():
    suite = SimulatedSuite(100, 0)
    suite.set_behavior(range(50, 60), [0, 1, 0, 1, 0])
    suite.accept()
    suite.set_behavior([1, 2, 3], 0)
    check = suite.check()
    assert check.diff.overall.difference > 0
    assert check.verdict == "regressed"
    assert "3 of 100 cases broke" in check.reasons[0]
    assert suite.call_counts["c1"] == 9
    assert len(check.retries) == 24


def test_broken_cases_offset_by_fixed_cases_make_the_baseline_outdated():
    suite = SimulatedSuite(100, 0)
    suite.set_behavior([7, 8], 0)
    suite.accept()
    suite.case_behaviors = dict.fromkeys(["c1", "c2", "c3"], 0)
    check = suite.check()
    assert (check.verdict, check.diff.ids("broken")) == ("outdated", ["c1", "c2", "c3"])
    assert check.diff.ids("fixed") == ["c7", "c8"]


def test_flaky_failure_passes_the_gate_but_counts_in_the_pass_rate():
    suite = build_accepted_suite(30, 0)
    suite.set_behavior([4], [0])
    check = suite.check()
    assert check.verdict == "pass"
    assert check.diff.overall.after == 29 / 30
    assert check.diff.ids("flaky") == ["c4"]
    assert "Flaky (1 case): c4" in join_reasons_and_notes(check)
    assert suite.check(min_pass_rate=1).verdict == "pass"
    suite.set_behavior([4], [0])
    assert suite.check(min_pass_rate=1).verdict == "regressed"


@pytest.mark.parametrize(("strict", "verdict"), [(False, "pass"), (True, "regressed")])
def test_drop_unconfirmed_by_extra_rounds_blocks_only_in_strict_mode(strict, verdict):
    suite = build_accepted_suite(100, 20)
    suite.set_behavior([0], [0, 1, 1, 0, 0, 0])
    check = suite.check(strict=strict)
    assert check.verdict == verdict
    assert ("unconfirmed" in join_reasons_and_notes(check)) == strict
    assert {trial.category for trial in check.retries} == {"k0"}


def test_category_regression_blocks_despite_overall_improvement():
    suite = SimulatedSuite()
    suite.set_behavior(suite.get_category_case_ids("k0"), 0)
    suite.accept()
    suite.case_behaviors = dict.fromkeys(suite.get_category_case_ids("k1")[:3], 0)
    check = suite.check()
    assert (check.verdict, check.regressed_categories) == ("regressed", ["k1"])
    assert suite.check(max_category_drop=None).verdict == "outdated"


def test_a_suite_without_categories_has_only_the_overall_rule():
    suite = build_accepted_suite(20, 0)
    suite.set_behavior(range(5), 0)
    assert suite.check(max_drop=0.25).verdict == "pass"
    assert suite.check(max_drop=0.2).regressed_categories == []


@pytest.mark.parametrize(
    ("vote", "baseline_pass_rate"), [("majority", 1), ("all", 0.4), ("any", 1)]
)
def test_baseline_pass_rate_is_adjusted_to_the_checks_repetitions_and_vote(
    vote, baseline_pass_rate
):
    suite = SimulatedSuite(10, 0)
    suite.set_behavior(range(10), [0])
    suite.accept()
    assert suite.check(3, vote).diff.overall.before == pytest.approx(baseline_pass_rate)
    suite.set_behavior(range(10), 0)
    assert suite.check(3, vote).verdict == "regressed"


@pytest.mark.parametrize(
    ("behavior", "verdict"),
    [(0, "regressed"), ([0], "pass"), ([0, 0, 1], "pass"), ([0, 0, 1, 0, 0, 0, 0], "regressed")],
)
def test_must_pass_blocks_once_retries_confirm_it(behavior, verdict):
    suite = SimulatedSuite()
    suite.cases[5]["must_pass"] = True
    suite.set_behavior([5], behavior)
    check = suite.check(baseline=False)
    assert check.verdict == verdict
    assert ("c5" in "".join(check.reasons)) == (verdict == "regressed")


@pytest.mark.parametrize("passing_count", [46, 47])
def test_exactly_two_points_is_within_tolerance(passing_count):
    suite = SimulatedSuite(50, 0, "recorded")
    suite.set_behavior(range(passing_count, 50), 0)
    suite.accept()
    suite.set_behavior([0], 0)
    assert suite.check().verdict == "pass"
    suite.set_behavior([1], 0)
    assert suite.check().verdict == "regressed"


def test_category_drop_in_recorded_outputs_blocks_only_if_significant():
    suite = build_accepted_suite(100, 5, "recorded")
    suite.set_behavior(suite.get_category_case_ids("k0")[:6], 0)
    assert suite.check(max_drop=None).verdict == "pass"  # 5 / 2**6 is above 5%
    suite.set_behavior(suite.get_category_case_ids("k0")[:7], 0)
    assert suite.check(max_drop=None).regressed_categories == ["k0"]


def test_bbh_chain_of_thought_regresses_only_in_word_sorting(public_data):
    lines = (public_data / "bbh" / "outputs.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    suite = SimulatedSuite(kind="recorded")
    suite.cases = [
        {"id": row["id"], "input": row["input"], "category": row["task"]} for row in rows
    ]
    suite.case_behaviors = {row["id"]: row["direct_output"] == row["target"] for row in rows}
    suite.accept(repetitions=2)
    suite.case_behaviors = {row["id"]: row["cot_answer"] == row["target"] for row in rows}
    check = suite.check(max_category_drop=0.05)
    assert round(100 * check.diff.overall.difference, 1) == 21.6
    assert (check.verdict, check.regressed_categories) == ("regressed", ["word_sorting"])
    assert len(check.reasons) == 1


@pytest.mark.parametrize(("broken_count", "verdict"), [(1, "invalid"), (15, "regressed")])
def test_stopped_rerun_is_invalid_unless_a_regression_is_already_confirmed(broken_count, verdict):
    def raise_run_stopped(ids):
        raise RunStopped("the budget is spent")

    suite = build_accepted_suite(30)
    suite.set_behavior(range(broken_count), 0)
    check = decide(suite.build_gate(), suite.run(), raise_run_stopped)
    assert check.verdict == verdict
    assert ("the budget is spent" in check.reasons[0]) == (verdict == "invalid")


DECISION_ADAPTER = TypeAdapter(Decision)
behaviors_strategy = st.lists(st.sampled_from([1, 1, 1, 0, 0.5, "error"]), min_size=12, max_size=12)


@settings(max_examples=40)
@given(
    behaviors_strategy,
    behaviors_strategy,
    st.integers(1, 3),
    st.sampled_from(["majority", "all", "any"]),
)
def test_any_check_has_bounded_calls_and_reasons_and_round_trips_through_json(
    baseline_behaviors, current_behaviors, repetitions, vote
):
    suite = SimulatedSuite(12, 3)
    suite.cases[0]["must_pass"] = True
    suite.case_behaviors = {
        f"c{i}": 0 if behavior == "error" else behavior
        for i, behavior in enumerate(baseline_behaviors)
    }
    suite.accept("anything", measure_all=True)
    suite.case_behaviors = {f"c{i}": behavior for i, behavior in enumerate(current_behaviors)}
    check = suite.check(repetitions, vote, max_errors=4)
    assert bool(check.reasons) == (check.verdict != "pass")
    assert max(suite.call_counts.values()) <= 70
    assert suite.call_counts.total() == len(check.run.trials) + len(check.retries)
    json.dumps(DECISION_ADAPTER.dump_python(check), allow_nan=False)
    assert DECISION_ADAPTER.validate_json(DECISION_ADAPTER.dump_json(check)) == check


def test_gate_has_lower_simulated_error_rates_than_a_fixed_two_point_threshold(repository):
    benchmark = runpy.run_path(str(repository / "benchmarks" / "gate_simulation.py"))
    suite_options = {"n": 100, "flaky": 0.2, "categories": 5}
    edits = [edit for edit, *_ in benchmark["STANDARD_TARGETS"]]
    unchanged_results, broken_results, flaky_results = benchmark["simulate_checks"](
        random.Random(1), 100, edits, **suite_options
    ).values()
    assert 1 - unchanged_results["pass"] <= 0.04 < unchanged_results["two points"]
    assert broken_results["regressed"] >= 0.97 > broken_results["two points"]
    assert flaky_results["regressed"] >= 0.9
    assert unchanged_results["calls"] <= 1.8
