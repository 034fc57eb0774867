"""The significance test and the gate rules that confirm a proposed prompt on the holdout."""

from dataclasses import replace
from functools import partial
from math import ceil, log2
from typing import Literal

from evalkit._utils.text import format_count
from evalkit._utils.units import format_points
from evalkit.gate.absolute_rules import evaluate_absolute_rules
from evalkit.gate.baseline import build_baseline_from_run
from evalkit.gate.changes import Diff
from evalkit.gate.decision import RuleOutcome, compute_verdict
from evalkit.gate.rules import Rules
from evalkit.gate.verdict import evaluate_run
from evalkit.optimization.launcher import TrackingLauncher
from evalkit.records.run import RunRecord
from evalkit.stats.paired import compute_paired_p_value
from evalkit.storage.history import list_stored_runs
from evalkit.storage.store import Store

ImprovementVerdict = Literal["improved", "no clear gain", "regressed", "too small", "unconfirmed"]

# The variant names under which the two holdout runs are stored.
CURRENT_VARIANT = "improve: current"
PROPOSED_VARIANT = "improve: proposed"


def compute_significance_level(test_number: int) -> float:
    """Return the two-sided p-value that the nth test on one holdout must reach, counting from 1.

    The probability of a false gain is half of it: 2.5%, 0.83%, 0.42% and so on, which sum to 5%.
    """
    return 0.1 / (test_number * (test_number + 1))


def compute_min_fixed_cases(test_number: int) -> int:
    """Return the number of cases that must be fixed for a significant gain, if none regresses."""
    return ceil(1 - log2(compute_significance_level(test_number)))


def count_holdout_tests(run: RunRecord) -> int:
    """Count the stored tests, `run` included, that cover more than half of the cases of `run`.

    Tests of the same prompt with the same trial statuses count as one.
    """
    case_ids = {case["id"] for case in run.cases}
    distinct_tests = set()
    for stored in list_stored_runs(run.suite, run.dir):
        if stored.run.variant != PROPOSED_VARIANT or not stored.run.complete:
            continue
        with Store() as store:
            record = store.load_run(stored.run.id)
        shared_case_count = sum(case["id"] in case_ids for case in record.cases)
        if shared_case_count > len(case_ids) / 2:
            statuses = tuple(trial.status for trial in record.trials)
            distinct_tests.add((record.setup.fingerprint, statuses))
    return len(distinct_tests)


def evaluate_gain(diff: Diff, test_number: int) -> tuple[ImprovementVerdict, str]:
    """Test whether the pass rate rose significantly, and return the verdict and its reason.

    A case that errors under the proposed prompt counts as failed. One that errors under the
    current prompt is excluded.
    """
    pairs = [(case.before, case.after or 0.0) for case in diff.cases if case.before is not None]
    differences = [after - before for before, after in pairs]
    mean_difference = sum(differences) / len(differences)
    p_value = compute_paired_p_value(differences)
    significance_level = compute_significance_level(test_number)
    reason = (
        f"On {format_count(len(pairs), 'holdout case')}, the pass rate moved by "
        f"{format_points(mean_difference)} points "
        f"(p = {p_value:.2g}; a clear gain needs {significance_level:.2g} or less)."
    )
    if mean_difference > 0 and p_value <= significance_level:
        return "improved", reason
    failing_count = sum(before < 1 for before, _ in pairs)
    min_fixed_count = compute_min_fixed_cases(test_number)
    if failing_count < min_fixed_count:
        return "too small", (
            f"{reason} It takes {min_fixed_count} fixed cases to show a gain, "
            f"and the current prompt fails {failing_count}."
        )
    return "no clear gain", reason


def evaluate_gate_rules(
    launcher: TrackingLauncher, rules: Rules, before: RunRecord, after: RunRecord
) -> list[RuleOutcome]:
    """Gate the holdout run `after` against `before`, and if it passes, repeat on all cases.

    The second step matters because a `must_pass` case, or most of a category, may be outside the
    holdout.
    """
    outcomes = _apply_rules(launcher, rules, before, after)
    if compute_verdict(outcomes) != "pass":
        return outcomes
    full_before = _extend_to_all_cases(launcher, before)
    full_after = _extend_to_all_cases(launcher, after)
    return _apply_rules(launcher, rules, full_before, full_after)


def _apply_rules(
    launcher: TrackingLauncher, rules: Rules, before: RunRecord, after: RunRecord
) -> list[RuleOutcome]:
    """Return the gate's outcomes for `after`, with `before` as its baseline.

    An absolute limit that `before` also fails is omitted, since the new prompt did not cause that.
    """
    baseline = build_baseline_from_run(before)
    rerun_cases = partial(launcher.rerun_cases, texts={"prompt": after.setup.prompt or ""})
    # `before` is one run, whose noise no number of later rounds would make up for.
    rules = rules.model_copy(update={"detectable_drop": None})
    outcomes, _ = evaluate_run(baseline, after, rules, rerun_cases)
    already_failing = {
        (outcome.rule, outcome.category, outcome.score)
        for outcome in evaluate_absolute_rules(before, rules)
        if outcome.status != "passed"
    }
    return [
        outcome
        for outcome in outcomes
        if (outcome.rule, outcome.category, outcome.score) not in already_failing
    ]


def _extend_to_all_cases(launcher: TrackingLauncher, run: RunRecord) -> RunRecord:
    """Return a copy of `run` with new trials of its prompt on the cases that it lacks."""
    covered_ids = {case["id"] for case in run.cases}
    other_cases = [case for case in launcher.plan.cases if case["id"] not in covered_ids]
    case_ids = [case["id"] for case in other_cases] * run.repetitions
    trials = launcher.rerun_cases(case_ids, {"prompt": run.setup.prompt or ""})
    return replace(run, cases=run.cases + other_cases, trials=run.trials + trials)
