"""From a run to a decision: collect the evidence, test each metric, and apply the rules."""

from collections.abc import Callable, Iterator

from evalkit._utils.text import format_count
from evalkit.gate.absolute_rules import (
    build_skipped_outcome,
    evaluate_absolute_rules,
    evaluate_max_errors,
)
from evalkit.gate.baseline import Baseline, build_baseline_from_run
from evalkit.gate.baseline_rules import evaluate_usage_rules, find_abstentions, find_unknown_scores
from evalkit.gate.case_rules import evaluate_must_pass, evaluate_new_cases
from evalkit.gate.caveats import find_caveats
from evalkit.gate.decision import STATUS_BY_VERDICT, Decision, RateChange, RuleOutcome, Verdict
from evalkit.gate.detection_limit import (
    compute_detectable_drop,
    describe_detection_limit,
    find_unexcluded_drop_caveats,
)
from evalkit.gate.diff import Flips, compute_diff, describe_drift, is_same_task
from evalkit.gate.evidence import Evidence, Rerun
from evalkit.gate.gate_input import GateInput
from evalkit.gate.metric_rules import evaluate_metric_rules
from evalkit.gate.preflight import Gate
from evalkit.gate.rules import Rules
from evalkit.gate.sequential_test import SequentialTest
from evalkit.records.case_results import find_scorer_name
from evalkit.records.run import NO_VOTE_WARNING, RunRecord, has_only_numeric_scores

# Returns the verdict of `min_judge_agreement` and its sentences, or None if no judge has labels.
JudgeRule = Callable[[RunRecord], tuple[Verdict, list[str]] | None]


def decide(
    gate: Gate, run: RunRecord, rerun: Rerun | None, judge_rule: JudgeRule | None = None
) -> Decision:
    """Apply the gate to `run`.

    Args:
        gate: The suite and its baseline.
        run: The check's first run.
        rerun: The source of more trials. If None, the run's results are taken as they are.
        judge_rule: Evaluates `min_judge_agreement`.
    """
    if not run.complete:
        planned_trials = format_count(run.planned_trial_count, "trial")
        message = f"The run is incomplete: {len(run.trials):,} of {planned_trials}."
        return Decision(run, [RuleOutcome("complete", "undecided", message)])
    suite, baseline = gate.suite, gate.baseline
    results = summarize_run(gate, run)
    evidence = collect_evidence(baseline, results, rerun, gate.replayed_ids)
    has_scores = bool(baseline and baseline.has_scores)
    test = SequentialTest(
        evidence,
        run,
        suite.rules,
        has_scores,
        tests_gains=suite.requires_recorded_gains,
        identifies_flips=True,
    )
    if suite.complete_categories is not None:
        for metric in test.metrics:
            metric.is_partial = not (
                metric.kind == "category" and metric.name in suite.complete_categories
            )
    outcomes = [
        *_require_a_verdict(test),
        *apply_rules(test, baseline),
        *_evaluate_judge_agreement(suite, run, judge_rule),
    ]
    # `retries` is not a copy, so it also gets the trials that `find_caveats` runs.
    decision = Decision(run, outcomes, retries=evidence.extra_trials)
    if baseline:
        _add_comparison(decision, gate, baseline, results, test)
    decision.caveats += find_caveats(gate, decision, results, test)
    if decision.verdict == "pass":
        decision.caveats += find_unexcluded_drop_caveats(test, suite)
    decision.notes += _iter_notes(gate, decision)
    return decision


def evaluate_run(
    baseline: Baseline | None, run: RunRecord, rules: Rules, rerun: Rerun | None
) -> tuple[list[RuleOutcome], Evidence]:
    """Apply the rules to a run that is only an experiment, and return the evidence too.

    Unlike `decide`, this spends no trial on an improvement, or on naming what regressed.
    """
    evidence = collect_evidence(baseline, build_baseline_from_run(run, hashed=False), rerun)
    test = SequentialTest(evidence, run, rules, bool(baseline and baseline.has_scores))
    return apply_rules(test, baseline), evidence


def summarize_run(gate: Gate, run: RunRecord) -> Baseline:
    """Return the run's results by case, in which each replayed case has its baseline's."""
    results = build_baseline_from_run(run, hashed=gate.base is not None)
    for case_id in gate.replayed_ids:
        assert gate.baseline
        before, after = gate.baseline.cases[case_id], results.cases[case_id]
        after.passed, after.trials, after.errors, after.failed, after.scores = before.results
        after.cost_usd, after.tokens = before.cost_usd, before.tokens
    return results


def collect_evidence(
    before: Baseline | None,
    after: Baseline,
    rerun: Rerun | None,
    replayed_ids: frozenset[str] = frozenset(),
) -> Evidence:
    """Pair two sets of results, under the scorers that both have."""
    scorers = before.setup.scorers.keys() & after.setup.scorers.keys() if before else set()
    return Evidence(before.cases if before else {}, after.cases, scorers, rerun, replayed_ids)


def apply_rules(test: SequentialTest, baseline: Baseline | None) -> list[RuleOutcome]:
    """Return the outcome of every rule except `min_judge_agreement`, running trials as needed."""
    rules, run, evidence = test.rules, test.run, test.evidence
    # These run first, because their retries may show that a flipped case is only flaky.
    case_outcomes = [
        *evaluate_must_pass(evidence),
        *(evaluate_new_cases(evidence) if baseline else ()),
    ]
    outcomes = evaluate_metric_rules(test) + case_outcomes
    if baseline:
        outcomes += evaluate_usage_rules(rules, baseline, evidence.after)
        outcomes += find_abstentions(baseline, run)
        outcomes += find_unknown_scores(rules, run)
    replayed = {key: evidence.before[key] for key in evidence.replayed_ids}
    outcomes += evaluate_absolute_rules(run, rules, replayed)
    if rules.max_errors is not None:
        outcome = evaluate_max_errors(run.trials + evidence.extra_trials, rules.max_errors)
        outcomes.insert(len(outcomes) if outcome.status == "passed" else 0, outcome)
    if evidence.stop_reason:
        message = f"The gate needed more trials, and could not run them: {evidence.stop_reason}"
        outcomes.insert(0, RuleOutcome("complete", "undecided", message))
    return outcomes


def _require_a_verdict(test: SequentialTest) -> Iterator[RuleOutcome]:
    """Yield an outcome if nothing could fail: every score is a number that no rule limits."""
    rules, scorers = test.rules, test.run.setup.scorers
    has_floor = any(find_scorer_name(name, scorers) for name in rules.list_names("min_mean_score"))
    has_score_metric = any(metric.kind == "score" for metric in test.metrics)
    is_limited = has_floor or has_score_metric or rules.min_metric
    if not is_limited and has_only_numeric_scores(test.run.trials):
        advice = "Return a bool or ek.Score(value, passed), or gate on min_mean_score."
        yield RuleOutcome("scorers", "undecided", f"{NO_VOTE_WARNING} {advice}")


def _evaluate_judge_agreement(
    suite: GateInput, run: RunRecord, judge_rule: JudgeRule | None
) -> list[RuleOutcome]:
    rule = "min_judge_agreement"
    if suite.rules.min_judge_agreement is None:
        return []
    if judge_rule is None:
        return [RuleOutcome(rule, "undecided", "The judge's agreement was not measured.")]
    judges = {name for name, scorer in suite.setup.scorers.items() if scorer.model}
    if (judges and judges.isdisjoint(run.setup.scorers)) or (result := judge_rule(run)) is None:
        return [build_skipped_outcome(rule, "the judges")]
    verdict, sentences = result
    return [RuleOutcome(rule, STATUS_BY_VERDICT[verdict], " ".join(sentences))]


def _add_comparison(
    decision: Decision, gate: Gate, baseline: Baseline, results: Baseline, test: SequentialTest
) -> None:
    """Add the comparison with `baseline`, the detection limit, and any advice to accept."""
    run, suite = decision.run, gate.suite
    flips = Flips(sorted(test.flips.broken, key=str), sorted(test.flips.fixed, key=str))
    labels = ("baseline", run.variant)
    comparison = decision.diff = compute_diff(
        baseline, run, labels, results, flips, may_be_edited=False, replayed_ids=gate.replayed_ids
    )
    blocking_ids = {
        key for outcome in decision.outcomes if outcome.status == "failed" for key in outcome.cases
    }
    for case in comparison.cases:
        case.is_gated, case.blocks = True, case.case_id in blocking_ids
    decision.rate_changes = list(_iter_rate_changes(test))
    decision.detectable_drop = compute_detectable_drop(test, gate)
    decision.notes += describe_detection_limit(test, decision.detectable_drop, suite)
    decision.baseline_texts = baseline.setup.texts
    has_same_fingerprint = baseline.setup.fingerprint == run.setup.fingerprint
    # Format 1 computed a function's fingerprint in another way.
    is_comparable = not baseline.is_format_1 or baseline.setup.model != run.setup.model
    decision.task_changed = is_comparable and not has_same_fingerprint

    # `accept` measures an unchanged prompt again only under `--all`.
    needs_all = run.setup.kind == "prompt" and has_same_fingerprint
    command = suite.format_accept_command(needs_all)
    reasons = [outcome for outcome in decision.deciding_outcomes if outcome.status != "undecided"]
    if any(outcome.rule.endswith("_drop") for outcome in reasons) and is_same_task(
        baseline, results
    ):
        comparison.drift = describe_drift(baseline, results)
    if decision.verdict == "outdated":
        advice = f"The baseline no longer describes the suite. Run {command}, and commit it."
        is_gain = all(outcome.is_gain for outcome in reasons)
        decision.outcomes.append(RuleOutcome("ratchet", "outdated", advice, is_gain=is_gain))


def _iter_rate_changes(test: SequentialTest) -> Iterator[RateChange]:
    """Yield the change in the pass rate, overall and in each category, as the test measured it."""
    for metric in test.metrics:
        if metric.kind in ("overall", "category"):
            low, high = metric.compute_interval(test.evidence)
            trial_count = metric.count_trials_per_case(test.evidence)
            yield RateChange(metric.name, metric.before, metric.after, low, high, trial_count)


def _iter_notes(gate: Gate, decision: Decision) -> Iterator[str]:
    """Yield the outcomes that no reason or caveat states, and facts about the evidence."""
    stated_sentences = {*decision.reasons, *(caveat.sentence for caveat in decision.caveats)}
    for outcome in decision.outcomes:
        if outcome.status != "passed" and outcome.sentence not in stated_sentences:
            yield outcome.sentence
    if gate.baseline and gate.baseline.is_format_1:
        yield (
            "The baseline is in format 1, so its scores, rules and must_pass marks are not yet "
            f"recorded. {gate.suite.format_accept_command()} records them."
        )
    if decision.retries:
        trials = format_count(len(decision.retries), "extra trial")
        yield f"The gate ran {trials} to tell change from noise."
