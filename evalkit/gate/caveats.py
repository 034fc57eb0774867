"""The warnings that keep a pass from being plain: a weaker suite, or a gap in the check."""

from collections import Counter
from collections.abc import Iterator, Sequence

from evalkit._utils.text import format_count, format_list
from evalkit.gate.baseline import Baseline
from evalkit.gate.changes import Diff
from evalkit.gate.decision import Caveat, Decision
from evalkit.gate.preflight import Gate
from evalkit.gate.sequential_test import SequentialTest
from evalkit.gate.suite_diff import Change, diff_settings, diff_versions
from evalkit.gate.suite_version import describe_current_version, describe_recorded_version
from evalkit.records.judge_models import SIMULATED_USER, collect_judge_models

_MAX_LISTED_ITEMS = 8

# The label of each kind of `Change`. Its sentence is "Since REF, LABEL: ITEMS."
_SUITE_LABELS = {
    "loosened": "{name} was loosened",
    "disabled_baseline": "the baseline was turned off",
    "unmarked": "must_pass was removed from {count} case{s}",
    "recategorized": "{count} failing case{s} changed category",
    "deleted_baseline": "another suite's baseline was deleted",
    "new_baseline": "the baseline is new",
    "renamed": "the suite was renamed",
}
# These kinds are followed by the reason that `accept` was given.
_BASELINE_LABELS = {
    "lowered": "the baseline was lowered",
    "score_shift": "the mean of {name} changed",
    "removed": "{count} case{s} {were} removed",
    "edited": "{count} case{s} {were} edited",
    "added_failing": "{count} case{s} {were} added as failing",
    "erroring": "{count} case{s} {were} recorded as erroring",
    "scorer": "scorer {name} {items}",
    "cost_increase": "the baseline's cost per trial rose by {items}",
    "unmeasured_cost": "cost is no longer measured",
}


def find_caveats(
    gate: Gate, decision: Decision, results: Baseline, test: SequentialTest
) -> Iterator[Caveat]:
    """Yield every warning of a check.

    Args:
        gate: The suite and its earlier versions.
        decision: The outcomes of the rules, and the comparison with the baseline.
        results: The results of the check's first run.
        test: The finished test of those results.
    """
    suite, recorded = gate.suite, describe_recorded_version(gate.full_baseline)
    baseline = gate.full_baseline if gate.baseline and gate.full_baseline else results
    before, after = gate.base or recorded, describe_current_version(suite, baseline)
    changes = [change for change in diff_versions(before, after, suite, test) if change.items]
    yield from (_format_change(change, before.ref) for change in changes)
    if before.baseline and any(change.kind in _BASELINE_LABELS for change in changes):
        age = f" (same as {before.ref})" if baseline.reason == before.baseline.reason else ""
        sentence = baseline.reason and f"The reason given{age}: {baseline.reason}"
        yield Caveat("", sentence or "No reason was given.")
    # The baseline is the only record of a Python suite's settings that a later `--base` can read.
    tightenings = diff_settings(after, recorded, suite)
    if gate.base and suite.file is None and any(change.items for change in tightenings):
        yield _warn_unrecorded("its new rules or must_pass marks", gate)
    yield from _find_tolerated_failures(decision, test)
    yield from _find_skipped_work(gate, decision)
    if gate.baseline and decision.diff:
        yield from _find_unrecorded_results(gate, decision.diff, decision.verdict == "pass")
        yield from _find_scorer_drift(gate, gate.baseline, decision)
    else:
        has_floor = any(outcome.rule.startswith("min_") for outcome in decision.outcomes)
        effect = "only absolute rules apply" if has_floor else "no rule limits how many cases fail"
        yield Caveat("no baseline was used", f"With no baseline, {effect}.")


def _format_change(change: Change, ref: str | None) -> Caveat:
    """Build the warning for a change since `ref`, or since the last `accept` if `ref` is None."""
    template, count = (_SUITE_LABELS | _BASELINE_LABELS)[change.kind], len(change.items)
    items = format_list(change.items, _MAX_LISTED_ITEMS).removesuffix(".")
    suffix, verb = ("", "was") if count == 1 else ("s", "were")
    label = template.format(name=change.name, items=items, count=f"{count:,}", s=suffix, were=verb)
    detail = "" if "{items}" in template else f": {items}"
    return Caveat(label, f"Since {ref or 'the baseline was accepted'}, {label}{detail}.")


def _find_tolerated_failures(decision: Decision, test: SequentialTest) -> Iterator[Caveat]:
    """Warn of failures that are too few, or too uncertain, to block."""
    if decision.verdict == "regressed":
        return
    if decision.diff and (ids := decision.diff.ids("broken")):
        yield _warn(f"{format_count(len(ids), 'case')} broke", "No rule blocks that.", ids)
    phrases = []
    for key in sorted(flip.case_id for flip in test.flips.unconfirmed if flip.scorer is None):
        before, after = test.evidence.before[key], test.evidence.after_retries[key]
        if before.passed == before.trials:
            phrases.append(f"{key} passed {after.passed} of {after.trials}")
    if phrases:
        advice = "No trial failed in the baseline. To confirm this, check with more --repetitions."
        yield _warn(f"{format_count(len(phrases), 'case')} failed most trials", advice, phrases)
    for outcome in decision.outcomes:
        if outcome.status == "unconfirmed" and decision.verdict == "pass":
            scope = f" for {name}" if (name := outcome.category or outcome.score) else ""
            yield Caveat(f"{outcome.rule} is inconclusive{scope}", outcome.sentence)


def _find_skipped_work(gate: Gate, decision: Decision) -> Iterator[Caveat]:
    """Warn of cases, scorers and model calls that did not run as they would after a merge."""
    suite, run = gate.suite, decision.run
    if ids := [key for key in suite.scorer_names_by_case if key not in suite.selected_scorer_names]:
        total = format_count(len(suite.scorer_names_by_case), "case")
        yield _warn(f"it skipped {len(ids):,} of {total}", "Check all cases before merging.", ids)
    skip_counts = Counter(
        name
        for key, selected_names in (
            {} if suite.is_full_selection else suite.selected_scorer_names
        ).items()
        for name in suite.scorer_names_by_case[key]
        if name not in selected_names
    )
    for name, count in skip_counts.items():
        label = f"scorer {name} was skipped on {format_count(count, 'case')}"
        yield _warn(label, "To apply it, check without --scorers and --no-judges.")
    if decision.verdict != "pass":
        return
    if count := sum(trial.cached for trial in run.trials if trial.case_id not in gate.replayed_ids):
        label = f"{format_count(count, 'trial')} came from the cache"
        yield _warn(label, "To measure the model as it is now, check without --cache.")
    if suite.is_variant:
        yield _warn("it ran a variant", "Save it in the suite, and check again.", [run.variant])


def _find_unrecorded_results(gate: Gate, diff: Diff, is_pass: bool) -> Iterator[Caveat]:
    """Warn of results that the baseline lacks, whose later loss would go undetected."""
    recovered = (case for case in diff.cases if case.change == "error" and case.status != "error")
    if ids := diff.ids("new") + [case.case_id for case in recovered]:
        yield _warn_unrecorded(format_count(len(ids), "new case"), gate, ids)
    if names := [score.name for score in diff.scores if score.before is None]:
        yield _warn_unrecorded(f"scores for {format_list(names, 3)}", gate)
    if is_pass and gate.suite.requires_recorded_gains:
        if ids := diff.ids("fixed"):
            yield _warn_unrecorded(f"the fix to {format_count(len(ids), 'case')}", gate, ids)
        cost, limit = diff.cost, gate.suite.rules.max_cost_increase
        if cost and cost.change and limit and cost.before > cost.after * (1 + limit):
            yield _warn_unrecorded(f"a cost decrease of {-cost.change:.0%}", gate)


def _find_scorer_drift(gate: Gate, baseline: Baseline, decision: Decision) -> Iterator[Caveat]:
    """Warn of unrecorded files, subscores that are no longer returned, and new judge models."""
    scorers, command = baseline.setup.scorers, gate.suite.format_accept_command(measure_all=True)
    has_new_cases = decision.diff and decision.diff.ids("new")  # which may have files of their own
    for name, scorer in () if has_new_cases else decision.run.setup.scorers.items():
        if paths := name in scorers and sorted(scorer.files.keys() - scorers[name].files.keys()):
            advice = f"An edit there would go undetected. List it in depends_on, and run {command}."
            yield _warn(f"scorer {name} read a file that the baseline lacks", advice, paths)
    subscores = {f"{name}.{key}" for name, scorer in scorers.items() for key in scorer.subscores}
    if subscores and gate.suite.is_full_selection and decision.verdict == "pass":
        returned_names = {row.scorer for trial in decision.run.trials for row in trial.scores}
        if names := format_list(sorted(subscores - returned_names), 3):
            yield _warn(f"no trial has a score for {names}", f"If that is intended, run {command}.")
    trials = decision.run.trials + decision.retries
    for name, model_ids in collect_judge_models(trial.judge_models for trial in trials).items():
        recorded_ids = baseline.judge_models.get(name)
        if recorded_ids and not set(model_ids) <= set(recorded_ids):
            role = f"the {name}" if name == SIMULATED_USER else f"scorer {name}"
            yield Caveat(
                f"the model of {role} changed",
                f"The requests of {role} were answered by {format_list(model_ids)} (baseline: "
                f"{format_list(recorded_ids)}), so the results may not be comparable. To record "
                f"the new model, run {command}.",
            )


def _warn_unrecorded(description: str, gate: Gate, ids: Sequence[str] = ()) -> Caveat:
    advice = f"Run {gate.suite.format_accept_command()}, so that a later regression is detected."
    return _warn(f"the baseline lacks {description}", advice, ids)


def _warn(label: str, advice: str, items: Sequence[str] = ()) -> Caveat:
    """Build a warning whose sentence is the label, its items and then `advice`."""
    detail = f": {format_list(items, _MAX_LISTED_ITEMS)}" if items else ""
    return Caveat(label, f"{label[0].upper()}{label[1:]}{detail}. {advice}")
