"""The paired, case-by-case comparison of two sets of results."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import fsum
from typing import NamedTuple

from evalkit._utils.redaction import redact_text
from evalkit._utils.text import compute_digest, format_count, format_list, to_text
from evalkit.gate.baseline import (
    Baseline,
    Case,
    build_baseline_from_run,
    compute_latency_percentiles,
)
from evalkit.gate.changes import CaseChange, Change, CostChange, Diff, Difference, ScoreChange, Side
from evalkit.records.case_results import CaseResult, compute_mean, find_scorer_name
from evalkit.records.run import RunRecord, compute_required_passes
from evalkit.stats.paired import (
    compute_paired_interval,
    compute_paired_p_value,
    estimate_case_pass_probability,
)
from evalkit.stats.rates import compute_wilson_interval

Results = Mapping[str, CaseResult]

MIN_RELIABLE_PASS_RATE = 0.8  # a case with at least this pass rate is expected to pass
_DRIFT_P_VALUE = 0.01  # an unchanged task has drifted if the paired p-value is at most this
_SCORE_TOLERANCE = 1e-9  # a smaller change in a mean score is a rounding error


class Flip(NamedTuple):
    """A case that changed between passing and failing, under `scorer` or, if None, overall."""

    case_id: str
    scorer: str | None


class Flips(NamedTuple):
    """The flips from passing to failing (`broken`), and from failing to passing (`fixed`)."""

    broken: list[Flip]
    fixed: list[Flip]


def find_flips(before: Results, after: Results, scorers: Collection[str]) -> Flips:
    """Find the flips in two sets of results, without running a trial to confirm them.

    A case is broken if it passed reliably in `before` and failed every trial in `after`. It is
    fixed if it failed every trial in `before` and passed every trial in `after`.
    """
    result = Flips([], [])
    for case_id, later in after.items():
        if (earlier := before.get(case_id)) is None or not (earlier.trials and later.trials):
            continue
        if later.passed and earlier.passed:
            continue
        names = [name for name in earlier.failed | later.failed if find_scorer_name(name, scorers)]
        for scorer in (None, *names):
            before_count, after_count = earlier.count_passes(scorer), later.count_passes(scorer)
            if after_count == 0 and before_count >= MIN_RELIABLE_PASS_RATE * earlier.trials:
                result.broken.append(Flip(case_id, scorer))
            elif before_count == 0 and after_count == later.trials:
                result.fixed.append(Flip(case_id, scorer))
    return result


def compute_diff(
    before: Baseline,
    run: RunRecord,
    labels: tuple[str, str],
    after: Baseline | None = None,
    confirmed_flips: Flips | None = None,
    may_be_edited: bool = True,
    replayed_ids: frozenset[str] = frozenset(),
) -> Diff:
    """Compare a run with earlier results.

    Args:
        before: The earlier results.
        run: The later run.
        labels: The names of the earlier and the later side.
        after: The snapshot of `run`, if the caller already has it.
        confirmed_flips: The flips that the gate confirmed. Any other case whose result changed
            counts as flaky. Default: the unconfirmed flips of the two sides.
        may_be_edited: Whether to detect edited cases, which requires column hashes in `before`.
        replayed_ids: Ids of the cases that keep their earlier results.
    """
    after = after or build_baseline_from_run(run, hashed=False)
    edited_ids = before.find_edited_cases(run.cases, run.setup) if may_be_edited else {}
    broken, fixed = confirmed_flips or find_flips(before.cases, after.cases, before.setup.scorers)
    changes: dict[str, Change] = {case_id: "fixed" for case_id, scorer in fixed if not scorer}
    changes |= {flip.case_id: "broken" for flip in broken}
    rows = build_case_changes(run, after)
    rows_by_id = {row.case_id: row for row in rows}
    for case_id, row in rows_by_id.items():
        _add_baseline_result(row, before, after.cases[case_id], run, changes.get(case_id))
        if case_id in edited_ids:
            row.change = "changed"
        elif case_id in replayed_ids:
            row.change, row.after, row.before_output = "same", row.before, row.after_output
    for case_id, scorer in broken:
        rows_by_id[case_id].broken_by += [scorer] if scorer else []
    paired_rows = [row for row in rows if row.is_paired]
    paired_ids = [row.case_id for row in paired_rows]
    categories: dict[str, list[CaseChange]] = {}
    for row in paired_rows:
        categories.setdefault(row.category, []).append(row)
    result = Diff(
        before=compute_side(before, labels[0], paired_ids, run),
        after=compute_side(after, labels[1], paired_ids, run, run.id, replayed_ids),
        overall=_compute_difference(None, paired_rows) if paired_rows else None,
        categories=[_compute_difference(name, categories[name]) for name in sorted(categories)],
        cases=rows,
        cost=compute_cost_change([(before.cases[key], after.cases[key]) for key in paired_ids]),
        scores=_compute_score_changes(before, after, paired_ids),
        notes=_describe_exclusions(before, after, rows),
    )
    if not edited_ids and not before.setup.diff_scorers(run.setup):
        result.drift = _detect_drift(before, after, result.overall)
    return result


def build_case_changes(run: RunRecord, results: Baseline) -> list[CaseChange]:
    """Build a row for each case of `run` that is in `results`, with no earlier side."""
    return [
        CaseChange(
            case_id=result.id,
            category=result.category,
            change=None,
            before=None,
            after=float(result.status == "pass"),
            status=result.status,
            input=result.input,
            expected=_format_expected(case),
            before_output=None,
            after_output=result.output,
            reason=result.failure_reason,
        )
        for case in run.cases
        if (result := results.cases.get(case["id"]))
    ]


def _estimate_pass_probability(case: CaseResult, run: RunRecord) -> float:
    """Estimate the probability that `case` passes under the repetitions and vote of `run`."""
    required_passes = compute_required_passes(run.vote, run.repetitions)
    return estimate_case_pass_probability(
        case.passed, case.trials, required_passes, run.repetitions
    )


def compute_side(
    results: Baseline,
    label: str,
    case_ids: Sequence[str],
    reference_run: RunRecord,
    run_id: str | None = None,
    replayed_ids: frozenset[str] = frozenset(),
) -> Side:
    """Compute the statistics of `case_ids`, under the repetitions and vote of `reference_run`."""
    cases = [results.cases[case_id] for case_id in case_ids]
    passed_count = fsum(
        case.status == "pass"
        if run_id == reference_run.id and case.id not in replayed_ids
        else _estimate_pass_probability(case, reference_run)
        for case in cases
    )
    low, high = compute_wilson_interval(round(passed_count), len(cases))
    mean_cost_usd = compute_mean(case.cost_usd for case in cases)
    p50_s, p95_s = compute_latency_percentiles(cases)
    return Side(
        variant=label,
        run_id=run_id,
        model=format_list(results.models) or results.setup.model,
        n=len(cases),
        pass_rate=passed_count / max(len(cases), 1),
        low=low,
        high=high,
        errors=sum(case.errors for case in results.cases.values()),
        cost_usd=None if mean_cost_usd is None else mean_cost_usd * len(cases),
        cost_per_trial_usd=mean_cost_usd,
        tokens_per_trial=compute_mean(case.tokens for case in cases),
        p50_latency_s=results.p50_latency_s if p50_s is None else p50_s,
        p95_latency_s=results.p95_latency_s if p95_s is None else p95_s,
    )


def compute_cost_change(pairs: Sequence[tuple[CaseResult, CaseResult]]) -> CostChange | None:
    """Compare the mean cost in US dollars, else in tokens. Return None if no pair has either."""
    prices = [(a.cost_usd, b.cost_usd) for a, b in pairs if None not in (a.cost_usd, b.cost_usd)]
    costs = prices or [(a.tokens, b.tokens) for a, b in pairs if None not in (a.tokens, b.tokens)]
    before, after = compute_mean(a for a, _ in costs), compute_mean(b for _, b in costs)
    if before is None or after is None:
        return None
    change = after / before - 1 if before else None
    return CostChange("usd" if prices else "tokens", before, after, change)


def group_ids_by_scorer(results: Results, case_ids: Iterable[str]) -> dict[str, list[str]]:
    """Group `case_ids` by the name of each score that gave them a pass or fail verdict."""
    ids_by_score: dict[str, list[str]] = {}
    for case_id in case_ids:
        for name in results[case_id].pass_fail_scores:
            ids_by_score.setdefault(name, []).append(case_id)
    return dict(sorted(ids_by_score.items()))


def group_ids_by_numeric_score(
    before: Results, after: Results, case_ids: Sequence[str]
) -> dict[str, list[str]]:
    """Group `case_ids` by each score that they have in `after`, if it is numeric on either side."""
    names = {name for cases in (before, after) for key in case_ids for name in cases[key].scores}
    ids_by_score = {
        name: [key for key in case_ids if _has_score(after[key], name)] for name in sorted(names)
    }
    return {name: ids for name, ids in ids_by_score.items() if ids}


def _has_score(case: CaseResult, name: str) -> bool:
    return name in case.scores or name in case.pass_fail_scores


def compute_mean_score(case: CaseResult, name: str) -> float:
    """Compute the mean of the score `name` over the trials of `case`."""
    values = case.get_score_values(name)
    return fsum(values) / len(values)


def _format_expected(case: Case) -> str | None:
    """Format the case's `expected*` columns, one per line. Return None if it has none."""
    lines = []
    for column, value in case.items():
        if column.startswith("expected") and value is not None:
            suffix = column.removeprefix("expected").lstrip("_")
            lines.append(f"{suffix}: {to_text(value)}" if suffix else to_text(value))
    return redact_text("\n".join(lines)) or None


def _add_baseline_result(
    row: CaseChange, baseline: Baseline, after: CaseResult, run: RunRecord, flip: Change | None
) -> None:
    """Set the earlier side of `row` from `baseline`, and classify its change."""
    if (before := baseline.cases.get(row.case_id)) is None:
        row.change = "new"
        return
    # A baseline stores only a prefix of a long output, with a hash of the full text.
    is_same_output = before.output_hash and before.output_hash == compute_digest(after.output, 8)
    row.before_output = after.output if is_same_output else before.output
    row.before_tally, row.failed_before = (before.passed, before.trials), tuple(before.failed)
    row.before = _estimate_pass_probability(before, run) if before.has_result else None
    if not (before.has_result and after.has_result):
        row.change = "error"
        return
    is_stable = before.passed + after.passed in (0, before.trials + after.trials)
    row.change = flip or ("same" if is_stable else "flaky")
    for name in before.scores | after.scores if baseline.has_scores else ():
        if _has_score(after, name):
            means = compute_mean_score(before, name), compute_mean_score(after, name)
            if abs(means[0] - means[1]) > _SCORE_TOLERANCE:
                row.scores[name] = means


def _compute_difference(category: str | None, cases: list[CaseChange]) -> Difference:
    """Compute the paired difference in the pass rate of `cases`, with the case as the unit."""
    before, after = [case.before or 0.0 for case in cases], [case.after or 0.0 for case in cases]
    deltas = [later - earlier for earlier, later in zip(before, after, strict=True)]
    change_counts = Counter(case.change for case in cases)
    low, high = compute_paired_interval(deltas)
    return Difference(
        category=category,
        n=len(cases),
        before=fsum(before) / len(cases),
        after=fsum(after) / len(cases),
        difference=round(fsum(deltas) / len(cases), 12) or 0.0,  # converts -0.0 to 0.0
        low=low,
        high=high,
        p=compute_paired_p_value(deltas),
        broken=change_counts["broken"],
        fixed=change_counts["fixed"],
    )


def _compute_score_changes(
    before: Baseline, after: Baseline, case_ids: list[str]
) -> list[ScoreChange]:
    """Compute each scorer's pass rate and each numeric score's mean, on both sides."""
    rows = []
    for name, ids in group_ids_by_scorer(after.cases, case_ids).items():
        earlier, later = (
            fsum(results[key].count_passes(name) / results[key].trials for key in ids) / len(ids)
            for results in (before.cases, after.cases)
        )
        is_known = name in before.setup.scorers or _is_score_recorded(before, name)
        rows.append(ScoreChange(name, "pass rate", len(ids), earlier if is_known else None, later))
    for name, ids in group_ids_by_numeric_score(before.cases, after.cases, case_ids).items():
        earlier, later = (
            fsum(compute_mean_score(results[key], name) for key in ids) / len(ids)
            for results in (before.cases, after.cases)
        )
        is_known = _is_score_recorded(before, name)
        rows.append(ScoreChange(name, "mean", len(ids), earlier if is_known else None, later))
    return sorted(rows, key=lambda row: row.name)


def _is_score_recorded(baseline: Baseline, name: str) -> bool:
    return baseline.has_scores and bool(find_scorer_name(name, baseline.setup.scorers))


def _describe_exclusions(before: Baseline, after: Baseline, rows: list[CaseChange]) -> list[str]:
    """Return sentences on the scorers that changed, and on the cases that are not paired."""
    scorer_changes = before.setup.diff_scorers(after.setup)
    notes = [f"Scorer {name!r} {change}." for name, change in scorer_changes.items()]
    ids_by_reason = {
        "that errored on either side": [row.case_id for row in rows if row.change == "error"],
        "that changed": [row.case_id for row in rows if row.change == "changed"],
        "that only the later side has": [row.case_id for row in rows if row.change == "new"],
        "that only the earlier side has": [key for key in before.cases if key not in after.cases],
    }
    return notes + [
        f"The comparison leaves out {format_count(len(ids), 'case')} {reason}: {format_list(ids)}."
        for reason, ids in ids_by_reason.items()
        if ids
    ]


def _detect_drift(before: Baseline, after: Baseline, overall: Difference | None) -> str | None:
    """Return a note if the task is unchanged, but its results or its model id changed."""
    if overall is None or not is_same_task(before, after):
        return None
    has_new_model = bool(before.models and set(after.models) - set(before.models))
    if overall.p <= _DRIFT_P_VALUE or (has_new_model and (overall.broken or overall.fixed)):
        return describe_drift(before, after)
    if has_new_model:
        return f"The prompt is unchanged, but the model is not: {_describe_models(before, after)}."
    return None


def is_same_task(before: Baseline, after: Baseline) -> bool:
    """Return whether one task produced every result of both sides. Recorded outputs have none."""
    has_mixed_tasks = any(case.task for case in before.cases.values())
    is_same = before.setup.fingerprint == after.setup.fingerprint
    if after.setup.is_app:  # an app's fingerprint excludes the files that it reads
        is_same &= before.setup.texts == after.setup.texts
    return is_same and not has_mixed_tasks and after.setup.kind != "recorded"


def describe_drift(before: Baseline, after: Baseline) -> str:
    """Describe the possible causes of a change in the results of an unchanged task."""
    models = _describe_models(before, after) if before.models and after.models else None
    # An app may read files and data that evalkit cannot observe.
    if models and (after.setup.kind == "prompt" or before.models != after.models):
        symptom = "The prompt and cases are unchanged, yet results moved."
        return f"{symptom} The model drifted: {models}."
    note = "The task and cases are unchanged, yet results moved: something the task uses drifted."
    causes = " It may be data, a text that only some cases send, or the model."
    return note + causes if models else note


def _describe_models(before: Baseline, after: Baseline) -> str:
    if before.models == after.models:
        return f"{format_list(after.models)} answered both times"
    return f"{format_list(before.models)} answered then, and {format_list(after.models)} now"
