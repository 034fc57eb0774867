"""Writing a new baseline, unless its run is unfit or shows a loss that has no reason."""

from dataclasses import replace

from evalkit._utils.files import lock_file
from evalkit._utils.text import format_count, format_list, truncate_line
from evalkit.errors import BaselineError
from evalkit.gate.accept_plan import AcceptPlan, add_repetitions, is_same_prompt, plan_accept
from evalkit.gate.baseline import Baseline, build_baseline_from_run
from evalkit.gate.baseline_file import read_baseline, write_baseline
from evalkit.gate.baseline_rules import evaluate_usage_rules, find_abstentions
from evalkit.gate.evidence import Rerun
from evalkit.gate.merging import find_added_cases, has_same_output, merge_baselines
from evalkit.gate.metric_rules import evaluate_metric_rules, find_losses
from evalkit.gate.sequential_test import SequentialTest
from evalkit.gate.verdict import collect_evidence
from evalkit.records.case_results import CaseResult
from evalkit.records.run import RunRecord, get_case_category

_MAX_LISTED_LOSSES = 4


def accept(
    plan: AcceptPlan,
    run: RunRecord | None,
    rerun: Rerun | None,
    reason: str | None = None,
    check_repetitions: int = 1,
    adds_repetitions: bool = False,
) -> Baseline:
    """Write the baseline, and return it.

    Args:
        plan: The cases to measure, and the previous baseline.
        run: The run of `plan.ids`, or None if there are none.
        rerun: The source of more trials, if results can vary.
        reason: Why a loss is acceptable.
        check_repetitions: The number of trials per case in the suite's checks.
        adds_repetitions: Whether to add trials to `run` where it is too noisy.

    Raises:
        BaselineError: If the run is unfit, or shows a loss and there is no `reason`. The file is
            then unchanged.
    """
    reason, results = (reason or "").strip() or None, None
    if run is not None:
        results = build_baseline_from_run(run)
        run_as_check = replace(run, repetitions=min(check_repetitions, run.repetitions))
        _validate_run(plan, run, results, run_as_check.repetitions, reason)
        if adds_repetitions and rerun:
            results = add_repetitions(plan, run, results, rerun)
        if reason is None:
            _require_no_loss(plan, run_as_check, results, rerun)
    with lock_file(plan.suite.path):
        added_cases = {}
        if (latest := read_baseline(plan.suite.path)) != plan.previous:  # a concurrent accept
            added_cases = find_added_cases(plan.previous, latest, plan.suite)
            plan = replace(plan_accept(plan.suite), ids=plan.ids)
            if results and reason is None:
                _require_no_loss(plan, run_as_check, results, rerun)
        baseline = _build_baseline(plan, results, reason)
        baseline.cases |= added_cases
        write_baseline(plan.suite.path, baseline)
    return baseline


def _build_baseline(plan: AcceptPlan, results: Baseline | None, reason: str | None) -> Baseline:
    """Merge `results` into the previous baseline, and record the suite's settings."""
    suite, previous = plan.suite, plan.previous
    if results:
        baseline = results if previous is None else merge_baselines(previous, results, suite)
    elif previous and not plan.ids:
        baseline = previous
    else:
        raise BaselineError(f"{format_count(len(plan.ids), 'case')} must be measured first.")
    cases = {}
    for case in suite.cases:
        if result := baseline.cases.get(case["id"]):
            result.category, result.must_pass = get_case_category(case), bool(case.get("must_pass"))
            cases[result.id] = result
    return replace(
        baseline,
        cases=cases,
        # An earlier reason stays, so that accepting twice in one pull request does not hide it.
        reason=reason or (previous.reason if previous else None),
        rules=suite.rules.explicit_values,
        vote=suite.vote,
        skipped=sorted(suite.setup.scorers.keys() - baseline.setup.scorers.keys()),
    )


def _validate_run(
    plan: AcceptPlan, run: RunRecord, results: Baseline, check_repetitions: int, reason: str | None
) -> None:
    """Raise BaselineError if `run` is incomplete, or has more errors than a check may have."""
    refusal = f"Run {run.id} cannot be a baseline"
    if not run.complete:
        progress = f"{len(run.trials):,} of {format_count(run.planned_trial_count, 'trial')}"
        raise BaselineError(f"{refusal}: it is incomplete ({progress}). Finish it with --resume.")
    if missing_ids := sorted(set(plan.ids) - results.cases.keys()):
        raise BaselineError(f"{refusal}: it leaves out {format_list(missing_ids)}.")
    errors = [trial for trial in run.trials if trial.status == "error"]
    if not errors:
        return
    first_error = (
        f"The first, in case {errors[0].case_id}: {truncate_line(errors[0].error or '', 200)}"
    )
    limit = plan.suite.rules.max_errors
    exceeds_limit = limit is not None and len(errors) * check_repetitions > limit * run.repetitions
    if exceeds_limit or len(errors) == len(run.trials):
        raise BaselineError(
            f"{refusal}: {format_count(len(errors), 'trial')} errored. {first_error}\n"
            f"To run those again: --resume {run.id}. To allow errors, raise max_errors."
        )
    previous_cases = plan.previous.cases if plan.previous else {}
    newly_erroring_ids = [
        key
        for key, case in results.cases.items()
        if not case.trials and (key not in previous_cases or previous_cases[key].trials)
    ]
    if newly_erroring_ids and reason is None:
        raise BaselineError(
            f"{refusal}: every trial of {format_list(newly_erroring_ids)} errored. {first_error}\n"
            'To record that, accept with --reason "why".'
        )


def _require_no_loss(
    plan: AcceptPlan, run: RunRecord, results: Baseline, rerun: Rerun | None
) -> None:
    """Raise BaselineError if the previous baseline's cases got worse, whatever else changed."""
    previous = plan.predecessor.baseline if plan.predecessor else plan.previous
    if previous is None:
        return
    previous = previous.apply_renames(plan.suite.cases, results.setup)
    results = replace(results, cases=_select_comparable_cases(plan, previous, results))
    evidence = collect_evidence(previous, results, rerun, plan.replayed_ids)
    problems, _ = find_losses(evidence, run, previous.has_scores)
    problems += find_abstentions(previous, run)
    if not problems:
        rules = plan.suite.rules.model_copy(update={"detectable_drop": None})
        outcomes = evaluate_metric_rules(SequentialTest(evidence, run, rules, previous.has_scores))
        outcomes += evaluate_usage_rules(rules, previous, results.cases)
        problems = [outcome for outcome in outcomes if outcome.status == "failed"]
    if problems or evidence.stop_reason:
        sentences = " ".join(outcome.sentence for outcome in problems[:_MAX_LISTED_LOSSES])
        source = (
            f" against its earlier baseline, {plan.predecessor.path.name}"
            if plan.predecessor
            else ""
        )
        raise BaselineError(
            f"This {'is' if problems else 'may be'} a regression{source}, so nothing was written. "
            f'{sentences or evidence.stop_reason} To record it anyway, accept with --reason "why".'
        )


def _select_comparable_cases(
    plan: AcceptPlan, previous: Baseline, results: Baseline
) -> dict[str, CaseResult]:
    """Return the results of the known cases, except where only the case or a scorer changed."""
    cases = {key: case for key, case in results.cases.items() if key in previous.cases}
    if previous.setup.fingerprint != results.setup.fingerprint:
        return cases  # a changed task may give the same output, and have other side effects
    edited_ids = previous.find_edited_cases(plan.suite.cases, results.setup)
    has_scorer_change = bool(previous.setup.diff_scorers(results.setup))

    def has_only_new_criteria(before: CaseResult, after: CaseResult) -> bool:
        if after.id in edited_ids and is_same_prompt(previous, plan.suite):
            return True
        # Where trials differ, the typical output may stay the same while the others get worse.
        is_stable = after.passed in (0, after.trials) and before.passed in (0, before.trials)
        is_same = after.id in plan.same_output_ids or (is_stable and has_same_output(before, after))
        return is_same and (has_scorer_change or after.id in edited_ids)

    return {
        key: case
        for key, case in cases.items()
        if not has_only_new_criteria(previous.cases[key], case)
    }
