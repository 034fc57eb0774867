"""`accept` rewrites a line of the baseline only if it changed by more than noise."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from gate.git_project import run_git
from gate.simulated_suite import SimulatedSuite

from evalkit.gate.baseline_file import read_baseline
from evalkit.records.run import ScoreRow

PASS_PROBABILITIES = [0, 0.25, 0.5, 0.75, 1] * 5
TRIALS = 16


class NoisySuite(SimulatedSuite):
    """25 cases, of which 15 are flaky. Each trial has a random cost and latency."""

    def __init__(self, seed=0):
        super().__init__(len(PASS_PROBABILITIES), kind="function", seed=seed)
        self.cost_factor = self.latency_factor = 1
        self.score_mean = None
        for index, probability in enumerate(PASS_PROBABILITIES):
            self.set_behavior([index], probability)

    def rerun(self, ids, scorers=None):
        return [self._add_measurements(trial) for trial in super().rerun(ids, scorers)]

    def read_lines(self):
        return self.baseline_path.read_text().splitlines()

    def _add_measurements(self, trial):
        if self.score_mean is not None:
            score = ScoreRow("exact.closeness", self.rng.gauss(self.score_mean, 0.1), None, "")
            trial = replace(trial, scores=[*trial.scores, score])
        return replace(
            trial,
            list_cost_usd=0.01 * self.cost_factor * self.rng.lognormvariate(0, 0.5),
            latency_s=self.latency_factor * self.rng.lognormvariate(0, 0.5),
        )


def build_noisy_suite(seed=0, score_mean=None):
    suite = NoisySuite(seed)
    suite.score_mean = score_mean
    suite.accept(repetitions=TRIALS)
    return suite


def test_branches_that_accept_unrelated_changes_merge_without_conflict(create_project):
    # By design, about 1 accept in 20 takes noise for a shift in the pass rate. This seed has none.
    project, rng = create_project(25), random.Random(1)

    def draw_answers(fixed_index=None):
        """Give each case new random answers, as if a noisy task were run again."""
        for index, probability in enumerate(PASS_PROBABILITIES):
            probability = 1 if index == fixed_index else probability
            answers = ["yes" if rng.random() < probability else "no" for _ in range(61)]
            project.set_answer(answers, [index])

    Path(".gitignore").write_text("answers.json\n__pycache__\n")
    draw_answers()
    project.commit_baseline()
    for branch, fixed_index in (("first", 5), ("second", 20)):
        run_git("switch", "-c", branch, "main")
        draw_answers(fixed_index)
        project.commit_baseline()
        diff_lines = run_git("diff", "main").splitlines()
        [added_line] = [line for line in diff_lines if line.startswith("+{")]
        assert added_line.startswith(f'+{{"id": "c{fixed_index}"')
    run_git("merge", "first")
    cases = read_baseline(project.baseline_path).cases
    assert [cases[key].passed == cases[key].trials for key in ("c5", "c20")] == [True, True]


@pytest.mark.parametrize("score_mean", [None, 0.7])
def test_noise_alone_rarely_changes_the_file(score_mean):
    unchanged_count = 0
    for seed in range(20):
        suite = build_noisy_suite(seed, score_mean)
        original_lines = suite.read_lines()
        suite.accept("Noise.", repetitions=TRIALS - seed % 4)
        lines = [line.replace('"Noise."', "null") for line in suite.read_lines()]
        unchanged_count += lines == original_lines
        suite.baseline_path.unlink()
    assert unchanged_count >= 15


@pytest.mark.parametrize("shift", [-0.2, 0.2])
def test_diffuse_change_in_the_pass_rate_is_recorded(shift):
    suite = build_noisy_suite()
    for index, probability in enumerate(PASS_PROBABILITIES):
        if 0 < probability < 1:
            suite.set_behavior([index], probability + shift)
    cases = suite.accept("Intended.", repetitions=TRIALS).cases.values()
    pass_rate = sum(case.passed / case.trials for case in cases) / len(cases)
    assert pass_rate == pytest.approx(0.5 + 0.6 * shift, abs=0.04)
    assert suite.check().verdict == "pass"


def test_diffuse_change_in_a_score_is_recorded():
    suite = build_noisy_suite(score_mean=0.7)
    suite.score_mean = 0.65
    cases = suite.accept("Intended.", repetitions=TRIALS).cases.values()
    values = [value for case in cases for value in case.scores["exact.closeness"]]
    assert sum(values) / len(values) == pytest.approx(0.65, abs=0.015)


def test_changes_in_cost_and_latency_are_recorded_in_one_header_line():
    suite = build_noisy_suite()
    original, original_lines = read_baseline(suite.baseline_path), suite.read_lines()
    suite.cost_factor, suite.latency_factor = 1.4, 2
    baseline = suite.accept("Intended.", repetitions=TRIALS)
    assert baseline.scale["cost_usd"] == pytest.approx(1.4, rel=0.1)
    assert baseline.p50_latency_s == pytest.approx(2 * original.p50_latency_s, rel=0.15)
    assert suite.read_lines()[4:] == original_lines[4:]


@pytest.mark.parametrize(("old_trials", "new_trials"), [(5, 9), (TRIALS, 2 * TRIALS)])
def test_flaky_lines_with_too_few_trials_are_replaced(old_trials, new_trials):
    suite = NoisySuite()
    suite.accept(repetitions=old_trials)
    cases = suite.accept("More trials.", repetitions=new_trials).cases
    assert {cases[f"c{index}"].trials for index in range(2, 25, 5)} == {new_trials}
    assert cases["c4"].trials == old_trials


@pytest.mark.parametrize(
    ("before", "after"),
    [([1, 1, 1, 1, 0], [0, 0, 0, 0, 1]), ([0] * 5, [1, 1, 1, 0, 0]), ([1] * 5, [1, 1, 0, 0, 0])],
)
def test_flipped_case_is_recorded_even_if_not_significant(before, after):
    suite = SimulatedSuite(25, kind="function")
    suite.set_behavior([0], before)
    suite.accept()
    suite.set_behavior([0], after)
    assert suite.accept("Intended.").cases["c0"].passed == sum(after)


def test_accepting_a_subset_keeps_lines_that_differ_only_by_noise():
    suite = build_noisy_suite()
    original_lines = suite.read_lines()
    suite.accept(repetitions=TRIALS, ids=[f"c{index}" for index in range(12)])
    assert suite.read_lines() == original_lines


def test_cost_change_in_half_of_the_cases_is_recorded_by_case():
    suite = SimulatedSuite(20, kind="function")
    suite.trial_overrides = {"list_cost_usd": 0.01}
    suite.accept()
    rerun = suite.rerun
    suite.rerun = lambda *arguments: [
        replace(trial, list_cost_usd=0.018) if int(trial.case_id[1:]) % 2 else trial
        for trial in rerun(*arguments)
    ]
    suite.accept("Intended.")
    costs = [case.cost_usd for case in read_baseline(suite.baseline_path).cases.values()]
    assert sorted(costs) == pytest.approx([0.01] * 10 + [0.018] * 10)
