"""The number of trials follows the measured noise, and a check states what it can detect."""

import json
import random
import runpy
from collections import Counter

import pytest
from gate.simulated_suite import SimulatedSuite

import evalkit as ek
from evalkit.errors import RunStopped
from evalkit.gate.verdict import decide


def build_noisy_suite(case_count=25, pass_probability=0.5, **options):
    """Return a suite whose cases each pass at random, and its counter of calls by input."""
    rngs = {index: random.Random(index) for index in range(case_count)}
    call_counts = Counter()

    def answer(input):
        call_counts[input] += 1
        return "yes" if rngs[input].random() < pass_probability else "no"

    cases = [{"input": index, "expected": "yes"} for index in range(case_count)]
    return ek.Suite(cases, answer, ek.exact(), **options), call_counts


@pytest.mark.parametrize(
    ("pass_probability", "gate", "min_trials", "max_trials"),
    [
        (1.0, {}, 5, 5),
        (0.9, {}, 8, 14),
        (0.9, {"detectable_drop": None}, 5, 5),
        (0.9, {"detectable_drop": 0.2}, 5, 5),
        (0.9, {"detectable_drop": 0.05}, 32, 32),
        (0.5, {"max_trials": 300}, 12, 12),
    ],
)
def test_accept_adds_rounds_until_the_baseline_is_precise_or_capped(
    pass_probability, gate, min_trials, max_trials
):
    suite, call_counts = build_noisy_suite(25, pass_probability, gate=gate)
    suite.accept()
    [trials_per_case] = set(call_counts.values())
    assert min_trials <= trials_per_case <= max_trials


def test_explicit_repetitions_get_no_further_round():
    suite, call_counts = build_noisy_suite()
    suite.accept(repetitions=5)
    assert set(call_counts.values()) == {5}


def test_check_adds_rounds_until_a_drop_is_excluded():
    suite, _ = build_noisy_suite()
    suite.accept(concurrency=1)
    check = suite.check(concurrency=1)
    overall_change = check.decision.rate_changes[0]
    assert check.headline == "Passed" and overall_change.trials_per_case > 1
    assert overall_change.low > -0.105
    assert check.to_dict()["detectable_drop"] == check.detectable_drop < 0.12


def build_simulated_noisy_suite():
    suite = SimulatedSuite(25, 0)
    suite.set_behavior(range(25), [1, 0] * 100)
    suite.accept(repetitions=30)
    suite.set_behavior(range(0, 25, 2), [0, 1] * 100)
    return suite


def test_headline_names_the_drop_that_the_cap_left_unexcluded():
    check = ek.Check(build_simulated_noisy_suite().check(max_trials=50))
    assert check.verdict == "pass" and "a drop of 14 points is not excluded" in check.headline
    assert "max_trials (50)" in " ".join(check.notes)
    assert len(check.retries) <= 25


def test_budget_that_stops_a_round_gives_a_warning():
    def raise_run_stopped(case_ids):
        raise RunStopped("The budget is spent.")

    suite = build_simulated_noisy_suite()
    check = ek.Check(decide(suite.build_gate(), suite.run(), raise_run_stopped))
    assert check.verdict == "pass" and "is not excluded" in check.headline
    assert "The budget is spent." in " ".join(check.notes)


def test_baseline_with_too_few_trials_is_named_as_the_limit():
    suite, _ = build_noisy_suite()
    suite.accept(repetitions=2)
    check = suite.check()
    assert check.detectable_drop > 0.15
    assert "The baseline has too few trials" in " ".join(check.notes)


def test_must_pass_case_that_mostly_fails_blocks_under_vote_any(create_project):
    project = create_project(10, repetitions=3, vote="any")
    project.update_cases([0], must_pass=True)
    project.commit_baseline()
    project.set_answer(["no", "no", "yes"], [0])
    check = project.check()
    assert check["exit"] == 1 and "1 must_pass case kept failing: c0." in check["reasons"]


@pytest.mark.parametrize(
    ("suite_options", "edit", "min_block_rate"),
    [
        ({"n": 25, "tau": True}, "every case passes 25% less often", 0.7),
        ({"n": 25, "judge_error_rate": 0.1}, "two cases break", 0.85),
    ],
)
def test_small_noisy_suite_blocks_damage_and_passes_unchanged(
    repository, suite_options, edit, min_block_rate
):
    benchmark = runpy.run_path(str(repository / "benchmarks" / "gate_simulation.py"))
    edits = ["unchanged", edit, benchmark["DETECTABLE_DROP_TARGET"].edit]
    unchanged, damaged, at_the_limit = benchmark["simulate_checks"](
        random.Random(0), 60, edits, **suite_options
    ).values()
    assert unchanged["pass"] >= 0.94 and unchanged["calls"] <= 4
    assert damaged["regressed"] >= min_block_rate
    assert 0.65 <= at_the_limit["regressed"] <= 0.95


def test_simulated_noise_is_that_of_the_public_data(repository, public_data):
    trials = json.loads((public_data / "tau_airline" / "gpt-4o-airline.json").read_text())
    pass_rates = Counter()
    for trial in trials:
        pass_rates[trial["task_id"]] += trial["reward"] / 4
    benchmark = runpy.run_path(str(repository / "benchmarks" / "gate_simulation.py"))
    assert Counter(pass_rates.values()) == benchmark["TAU_TASK_COUNTS"]
