"""Measure how often the gate blocks an unchanged prompt, and how often it detects a regression.

Usage: python benchmarks/gate_simulation.py [--draws N] [--seed N] [--only TEXT]
                                            [--second-accept] [--affected]

Each draw generates a suite, measures a baseline as `accept` does, and passes runs to the real gate
with its default rules. Only the task is simulated: each scorer passes a case with a fixed
probability. Any verdict other than `pass` counts as a block. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, prod
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from evalkit.gate.accept_plan import DEFAULT_TRIALS, AcceptPlan, add_repetitions
from evalkit.gate.baseline import build_baseline_from_run
from evalkit.gate.evidence import Evidence, TrialBuffer
from evalkit.gate.gate_input import GateInput
from evalkit.gate.merging import merge_baselines
from evalkit.gate.metric_rules import find_losses
from evalkit.gate.preflight import Gate
from evalkit.gate.rules import Rules
from evalkit.gate.sampling import run_sample
from evalkit.gate.verdict import decide
from evalkit.records.run import RunRecord, ScoreRow, ScorerSetup, Setup, Trial, group_by_case

NUMERIC_SCORER = "quality"
NUMERIC_SCORE_STDDEV = 0.15  # of one trial, around a case's mean of 0.6 to 0.9
MAX_ACCEPT_CALLS_PER_CASE = 2.5
MAX_CASES_PER_SCENARIO = 1_500_000  # summed over the draws, so large suites get fewer draws
UNDAMAGED_AFFECTED_SHARE = 0.2  # under --affected, the share of the other cases that run live too
# How many of tau-bench's 50 airline tasks GPT-4o passed in 0 to 4 of 4 trials (Yao et al. 2024).
TAU_TASK_COUNTS = {0.0: 14, 0.25: 12, 0.5: 10, 0.75: 4, 1.0: 10}


@dataclass(frozen=True)
class SimulatedTask:
    """Cases that each pass each scorer with a fixed probability."""

    rng: random.Random
    cases: dict  # case id -> case
    probabilities: dict  # scorer name -> case id -> probability of passing
    numeric_means: dict = field(default_factory=dict)  # case id -> mean of the numeric score

    @property
    def setup(self):
        scorers = {name: ScorerSetup(name, [], better="higher") for name in self.probabilities}
        if self.numeric_means:
            scorers[NUMERIC_SCORER] = ScorerSetup(
                NUMERIC_SCORER, [], better="higher", is_function=True
            )
        return Setup("function", "task", [], scorers)

    def __call__(self, case_ids):
        return [self._simulate_trial(case_id) for case_id in case_ids]

    def _simulate_trial(self, case_id):
        verdicts = {
            name: self.rng.random() < by_case[case_id]
            for name, by_case in self.probabilities.items()
        }
        scores = [ScoreRow(name, float(passed), passed, "") for name, passed in verdicts.items()]
        if self.numeric_means:
            value = self.rng.gauss(self.numeric_means[case_id], NUMERIC_SCORE_STDDEV)
            scores.append(ScoreRow(NUMERIC_SCORER, value, None, ""))
        status = "pass" if all(verdicts.values()) else "fail"
        category = self.cases[case_id]["category"]
        return Trial("run", "suite", "default", case_id, category, 1, status, scores=scores)

    def simulate_run(self, repetitions, case_ids=None, trial_source=None):
        """Build a run of `case_ids`, or of all cases. `trial_source` maps case ids to trials."""
        cases = [case for case in self.cases.values() if case_ids is None or case["id"] in case_ids]
        trials = (trial_source or self)([case["id"] for case in cases for _ in range(repetitions)])
        return RunRecord(
            "run", "suite", "default", self.setup, cases, trials, repetitions, complete=True
        )

    def count_cases(self, fraction):
        """Return the number of cases that is `fraction` of the suite."""
        return round(fraction * len(self.cases))

    def with_probability(self, case_count, probability, where):
        """Return a copy in which `case_count` random cases pass with `probability`.

        They are chosen from the cases whose current pass probability satisfies `where`.
        """
        eligible_ids = [
            case_id
            for case_id in self.cases
            if where(min(by_case[case_id] for by_case in self.probabilities.values()))
        ]
        changed_ids = self.rng.sample(eligible_ids, case_count)
        first_scorer, *other_scorers = self.probabilities
        probabilities = {
            name: self.probabilities[name] | dict.fromkeys(changed_ids, 1) for name in other_scorers
        }
        changes = dict.fromkeys(changed_ids, probability)
        probabilities[first_scorer] = self.probabilities[first_scorer] | changes
        return replace(self, probabilities=probabilities)


def generate_task(
    rng,
    n,
    flaky=0.0,
    categories=5,
    must_pass=False,
    four_scorers=False,
    tau=False,
    judge_error_rate=0,
):
    """Generate a task of `n` cases.

    The fraction `flaky` of them pass 20-80% of the time, 5% never pass, and the rest always pass.
    With `must_pass`, every case passes 99% of the time instead. With `tau`, the
    probabilities are drawn from tau-bench's. With `judge_error_rate`, every output is right, but
    is misjudged that often.
    """
    case_probabilities = [rng.uniform(0.2, 0.8) for _ in range(round(flaky * n))]
    case_probabilities += [0] * round(0.05 * n)
    case_probabilities += [1] * (n - len(case_probabilities))
    if must_pass:
        case_probabilities = [0.99] * n
    elif tau:
        case_probabilities = rng.choices(list(TAU_TASK_COUNTS), TAU_TASK_COUNTS.values(), k=n)
    elif judge_error_rate:
        case_probabilities = [1 - judge_error_rate] * n
    rng.shuffle(case_probabilities)
    cases = {
        str(i): {"id": str(i), "category": f"c{i % categories}", "must_pass": must_pass}
        for i in range(n)
    }
    # All the failures of a case come from one of the pass/fail scorers.
    scorer_names = ["a", "b", "c"] if four_scorers else ["a"]
    probabilities = {name: dict.fromkeys(cases, 1) for name in scorer_names}
    for case_id, probability in zip(cases, case_probabilities, strict=True):
        probabilities[rng.choice(scorer_names)][case_id] = probability
    numeric_means = {case_id: rng.uniform(0.6, 0.9) for case_id in cases} if four_scorers else {}
    return SimulatedTask(rng, cases, probabilities, numeric_means)


def set_probability(task, fraction, probability, where):
    """Give `fraction` of all cases a new pass probability. See `with_probability` for `where`."""
    return task.with_probability(task.count_cases(fraction), probability, where)


def reduce_pass_rate_uniformly(task):
    """Lower the pass rate by 10 points, spread over all the cases that always passed."""
    stable_count = sum(probability == 1 for probability in task.probabilities["a"].values())
    probability = 1 - 0.1 * len(task.cases) / stable_count
    return task.with_probability(stable_count, probability, lambda p: p == 1)


def scale_pass_probabilities(task, factor):
    """Multiply the probability that each case passes by `factor`."""
    scorer_factor = factor ** (1 / len(task.probabilities))
    probabilities = {
        name: {key: scorer_factor * probability for key, probability in by_case.items()}
        for name, by_case in task.probabilities.items()
    }
    return replace(task, probabilities=probabilities)


def apply_uniform_drop(task, drop):
    """Lower the pass rate by `drop`, in proportion to each case's probability of passing."""
    pass_rate = fmean(
        prod(by_case[key] for by_case in task.probabilities.values()) for key in task.cases
    )
    return scale_pass_probabilities(task, max(1 - drop / pass_rate, 0))


def reduce_numeric_scores(task):
    """Lower each case's mean numeric score by 10%."""
    means = {case_id: 0.9 * mean for case_id, mean in task.numeric_means.items()}
    return replace(task, numeric_means=means)


def break_one_category(task):
    """Make 20% of the cases of one category always fail."""
    probabilities = task.probabilities["a"]
    category_ids = [case["id"] for case in task.cases.values() if case["category"] == "c0"]
    stable_ids = [case_id for case_id in category_ids if probabilities[case_id] == 1]
    broken_ids = task.rng.sample(stable_ids, len(category_ids) // 5)
    return replace(task, probabilities={"a": probabilities | dict.fromkeys(broken_ids, 0)})


EDITS = {
    "unchanged": lambda task: task,
    "3% break": lambda task: set_probability(task, 0.03, 0, lambda p: p == 1),
    "20% fail 40% of the time": lambda task: set_probability(task, 0.2, 0.6, lambda p: p == 1),
    "10 points lower, evenly": reduce_pass_rate_uniformly,
    "every case passes 25% less often": lambda task: scale_pass_probabilities(task, 0.75),
    "two cases break": lambda task: task.with_probability(2, 0.1, lambda p: p > 0),
    "one fails half of the time": lambda task: task.with_probability(1, 0.5, lambda p: p > 0),
    "the number falls by a tenth": reduce_numeric_scores,
    "20% of one category break": break_one_category,
    "5% are fixed": lambda task: set_probability(task, 0.05, 1, lambda p: p == 0),
    "10% stop being flaky": lambda task: set_probability(task, 0.1, 1, lambda p: 0 < p < 1),
}


class Target(NamedTuple):
    """`edit` must get `verdict` in `min_rate` to `max_rate` of the draws."""

    edit: str
    verdict: str
    min_rate: float
    max_calls_per_case: float = inf
    max_rate: float = 1.0


UNCHANGED_TARGET = Target("unchanged", "pass", 0.98)
UNIFORM_DROP_TARGET = Target("10 points lower, evenly", "regressed", 0.98)
# Every scenario gets this row. Its drop is the `detectable_drop` that an unchanged check states.
DETECTABLE_DROP_TARGET = Target("the stated detectable drop", "regressed", 0.70, max_rate=0.95)
SMALL_SUITE_TARGET = Target("unchanged", "pass", 0.98, 3.5)
TAU_TARGETS = [SMALL_SUITE_TARGET, Target("every case passes 25% less often", "regressed", 0.80)]
STANDARD_TARGETS = [
    Target("unchanged", "pass", 0.98, 1.8),
    Target("3% break", "regressed", 0.98, 1.8),
    Target("20% fail 40% of the time", "regressed", 0.93, 1.8),
]
IMPROVEMENT_TARGETS = [
    Target("5% are fixed", "outdated", 0.95),
    Target("10% stop being flaky", "outdated", 0.95),
]
# name: (keyword arguments of `simulate_checks`, targets)
SCENARIOS = {
    "50 cases, tau-bench's noise": ({"n": 50, "tau": True}, TAU_TARGETS),
    "25 cases, tau-bench's noise": ({"n": 25, "tau": True}, TAU_TARGETS),
    "25 cases, a judge that is wrong 10% of the time": (
        {"n": 25, "judge_error_rate": 0.1},
        [SMALL_SUITE_TARGET, Target("two cases break", "regressed", 0.90)],
    ),
    "100 cases, 10% flaky": ({"n": 100, "flaky": 0.1}, STANDARD_TARGETS),
    "100 cases, 20% flaky": ({"n": 100, "flaky": 0.2}, [*STANDARD_TARGETS, UNIFORM_DROP_TARGET]),
    "the same, 3 repetitions": (
        {"n": 100, "flaky": 0.2, "repetitions": 3},
        [UNCHANGED_TARGET, UNIFORM_DROP_TARGET],
    ),
    "the same, 5 repetitions": (
        {"n": 100, "flaky": 0.2, "repetitions": 5},
        [UNCHANGED_TARGET, UNIFORM_DROP_TARGET],
    ),
    "the same, with four scorers": (
        {"n": 100, "flaky": 0.2, "four_scorers": True},
        [*STANDARD_TARGETS, Target("the number falls by a tenth", "regressed", 0.95)],
    ),
    "200 cases, 10% flaky": ({"n": 200, "flaky": 0.1}, STANDARD_TARGETS),
    "200 cases, 20% flaky": ({"n": 200, "flaky": 0.2}, STANDARD_TARGETS + IMPROVEMENT_TARGETS),
    "30 cases, 20% flaky": ({"n": 30, "flaky": 0.2}, [UNCHANGED_TARGET]),
    "77 categories of 3, 20% flaky": (
        {"n": 231, "flaky": 0.2, "categories": 77},
        [UNCHANGED_TARGET],
    ),
    "100 `must_pass` cases at 99%": (
        {"n": 100, "must_pass": True},
        [UNCHANGED_TARGET, Target("one fails half of the time", "regressed", 0.85)],
    ),
    "5,000 cases, 20% flaky, `--sample 400`": (
        {"n": 5000, "flaky": 0.2, "categories": 10, "sample": 400},
        [
            Target("unchanged", "pass", 0.98, 0.125),
            Target("3% break", "regressed", 0.98),
            Target("20% fail 40% of the time", "regressed", 0.98),
            Target("20% of one category break", "regressed", 0.98),
        ],
    ),
}


def record_baseline(task):
    """Return the baseline of a first `accept`, and the gate's `GateInput` for the suite."""
    run = task.simulate_run(DEFAULT_TRIALS)
    scorers_by_case = dict.fromkeys(task.cases, task.setup.scorers)
    suite = GateInput(Path(), run.cases, task.setup, Rules(), scorers_by_case, scorers_by_case)
    baseline = add_repetitions(
        AcceptPlan(suite, list(task.cases), None), run, build_baseline_from_run(run), task
    )
    return replace(baseline, rules={}), suite


def simulate_second_accept(task, baseline, suite):
    """Rotate the pass probabilities among 10% of the cases, then check and accept that edit.

    Returns the edited task, the new baseline, and the calls per case that `accept` made.
    """
    case_ids = list(task.cases)
    changed_ids = task.rng.sample(case_ids, task.count_cases(0.1))
    id_pairs = list(zip(changed_ids, changed_ids[1:] + changed_ids[:1], strict=True))
    probabilities = {
        name: by_case | {case_id: by_case[source_id] for case_id, source_id in id_pairs}
        for name, by_case in task.probabilities.items()
    }
    task = replace(task, probabilities=probabilities)
    trial_source = TrialBuffer(task)
    run = task.simulate_run(1, trial_source=trial_source)
    decide(Gate(suite, baseline, baseline), run, trial_source)
    check_call_count = len(trial_source.trials)
    trial_source.rewind()  # `accept` reuses the check's responses
    plan = AcceptPlan(suite, case_ids, baseline)
    run = task.simulate_run(plan.repetitions, trial_source=trial_source)
    new_baseline = add_repetitions(plan, run, build_baseline_from_run(run), trial_source)
    evidence = Evidence(baseline.cases, new_baseline.cases, task.setup.scorers, trial_source)
    find_losses(
        evidence, replace(run, repetitions=1), has_scores=True
    )  # for the calls that it makes
    merged_baseline = replace(merge_baselines(baseline, new_baseline, suite), rules={})
    return task, merged_baseline, (len(trial_source.trials) - check_call_count) / len(case_ids)


def simulate_check(task, gate, repetitions, sample_size):
    """Return the gate's decision on `task`, and the number of calls that it needed."""
    trial_source = TrialBuffer(task)
    trials_by_case = {}

    def extend_run(case_ids):
        new_ids = [case_id for case_id in case_ids if case_id not in trials_by_case]
        trials_by_case.update(group_by_case(task(new_ids * repetitions)))
        all_trials = [trial for trials in trials_by_case.values() for trial in trials]
        return task.simulate_run(repetitions, case_ids, lambda _: all_trials)

    if sample_size:
        gate, run = run_sample(gate, sample_size, extend_run, trial_source, task.rng)
    else:
        run = extend_run(task.cases)
    decision = decide(gate, run, trial_source)
    live_trial_count = sum(trial.case_id not in gate.replayed_ids for trial in run.trials)
    return decision, live_trial_count + len(trial_source.trials)


def draw_replayed_ids(task, edited_task):
    """Return the ids of the cases that `--affected` replays: most of the undamaged ones."""
    return frozenset(
        key
        for key in task.cases
        if task.rng.random() > UNDAMAGED_AFFECTED_SHARE
        and task.numeric_means.get(key) == edited_task.numeric_means.get(key)
        and all(
            by_case[key] == edited_task.probabilities[name][key]
            for name, by_case in task.probabilities.items()
        )
    )


def simulate_checks(
    rng,
    draw_count,
    edits,
    repetitions=1,
    sample=None,
    second_accept=False,
    affected=False,
    **task_options,
):
    """Return, for each edit, the fraction of draws with each outcome and the calls per case."""
    means_by_edit = {edit: Counter() for edit in edits}
    for _ in range(draw_count):
        task = generate_task(rng, **task_options)
        baseline, suite = record_baseline(task)
        if second_accept:
            task, baseline, calls_per_case = simulate_second_accept(task, baseline, suite)
        else:
            calls_per_case = fmean(case.trials for case in baseline.cases.values())
        means_by_edit["unchanged"]["calls to accept"] += calls_per_case / draw_count
        detectable_drop = None
        for edit, means in means_by_edit.items():
            if edit == DETECTABLE_DROP_TARGET.edit:
                edited_task = apply_uniform_drop(task, detectable_drop)
                means["drop"] += detectable_drop / draw_count
            else:
                edited_task = EDITS[edit](task)
            replayed_ids = draw_replayed_ids(task, edited_task) if affected else frozenset()
            gate = Gate(suite, baseline, baseline, replayed_ids=replayed_ids)
            decision, call_count = simulate_check(edited_task, gate, repetitions, sample)
            detectable_drop = detectable_drop or decision.detectable_drop
            means[decision.verdict] += 1 / draw_count
            if decision.verdict == "pass" and decision.caveats:
                means["with a caveat"] += 1 / draw_count
            if decision.diff.overall.difference < -0.02 - 1e-9:
                means["two points"] += 1 / draw_count
            means["calls"] += call_count / len(task.cases) / draw_count
    return means_by_edit


def run_scenario(name, draw_count, seed, second_accept, affected):
    """Return the table rows of one scenario, each as (text, whether it meets its target)."""
    options, targets = SCENARIOS[name]
    targets = [*targets, DETECTABLE_DROP_TARGET]
    edits = [target.edit for target in targets]
    draw_count = min(draw_count, MAX_CASES_PER_SCENARIO // options["n"])
    means_by_edit = simulate_checks(
        random.Random(seed),
        draw_count,
        edits,
        second_accept=second_accept,
        affected=affected,
        **options,
    )
    rows = []
    for index, target in enumerate(targets):
        means = means_by_edit[target.edit]
        rates = [means[key] for key in ("regressed", "outdated", "with a caveat", "two points")]
        edit = target.edit + (f", {100 * means['drop']:.1f} points" if means["drop"] else "")
        cells = [name if index == 0 else "", edit, *(f"{rate:.1%}" for rate in rates)]
        cells.append(f"{means['calls']:#.3g}")
        meets_rate = target.min_rate - 1e-9 <= means[target.verdict] <= target.max_rate + 1e-9
        meets_calls = means["calls"] <= target.max_calls_per_case
        rows.append((f"| {' | '.join(cells)} |", meets_rate and meets_calls))
    calls = means_by_edit["unchanged"]["calls to accept"]
    has_limit = second_accept and options["n"] >= 100
    meets_calls = calls <= MAX_ACCEPT_CALLS_PER_CASE or not has_limit
    rows.append((f"| | (`accept`) | | | | | {calls:#.3g} |", meets_calls))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the suites whose name contains this text")
    parser.add_argument(
        "--second-accept", action="store_true", help="use the baseline of an accept after a check"
    )
    parser.add_argument("--affected", action="store_true", help="replay most undamaged cases")
    arguments = parser.parse_args()
    print(
        "| suite | edit | regressed | outdated | passed with a caveat | two points | calls a case |"
    )
    print("|---|---" + "|--:" * 5 + "|")
    names = [name for name in SCENARIOS if arguments.only in name]
    run_named_scenario = partial(
        run_scenario,
        draw_count=arguments.draws,
        seed=arguments.seed,
        second_accept=arguments.second_accept,
        affected=arguments.affected,
    )
    exit_code = 0
    with ProcessPoolExecutor() as pool:
        for rows in pool.map(run_named_scenario, names):
            for text, meets_target in rows:
                print(text if meets_target else f"{text} misses its target", flush=True)
                if not meets_target:
                    exit_code = 1
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
