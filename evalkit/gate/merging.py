"""The merge of new results into a baseline, so that its diff shows only what changed."""

from collections.abc import Sequence
from dataclasses import replace
from math import fsum, hypot, inf, isclose, sqrt

from evalkit.gate.baseline import Baseline
from evalkit.gate.baseline_file import SCALED_FIELDS, truncate_output
from evalkit.gate.baseline_rules import NEGLIGIBLE_LATENCY_S
from evalkit.gate.gate_input import GateInput
from evalkit.gate.noise_filter import Pair, is_identical, select_consistent, select_proportional
from evalkit.records.case_results import CaseResult
from evalkit.records.judge_models import collect_judge_models
from evalkit.stats.rates import compute_percentile

_NOISE_STANDARD_ERRORS = 4  # a smaller change in the total cost or the median latency is noise
# These allow for the load on the machine and the provider, which differs between runs.
_LATENCY_TOLERANCE, _MIN_LATENCY_TOLERANCE_S = 0.5, 0.1


def has_same_output(before: CaseResult, after: CaseResult) -> bool:
    """Return whether `after` has the output that the stored line `before` has."""
    after = truncate_output(after)
    return (before.output, before.output_hash) == (after.output, after.output_hash)


def merge_baselines(previous: Baseline, new: Baseline, suite: GateInput) -> Baseline:
    """Merge the results in `new` into `previous`, keeping each line that they do not contradict."""
    is_same_app_kind = previous.setup.kind == new.setup.kind and new.setup.is_app and new.models
    if is_same_app_kind and not new.setup.templates:  # a subset cannot show an app's instructions
        new = replace(new, setup=replace(new.setup, templates=previous.setup.templates))
    unmeasured_ids = (suite.scorer_names_by_case.keys() & previous.cases.keys()) - new.cases.keys()
    if not unmeasured_ids or previous.setup.diff_scorers(new.setup):
        new = _keep_latencies(previous, new, suite.rules.max_latency_increase)
        return _keep_lines(previous, new, suite)
    if new.setup.fingerprint != previous.setup.fingerprint:
        # The header still describes the task of the other cases, so these lines name their own.
        marked = {key: replace(case, task=new.setup.fingerprint) for key, case in new.cases.items()}
        return replace(
            previous, setup=previous.setup.merge_files(new.setup), cases=previous.cases | marked
        )
    return replace(
        previous,
        setup=new.setup.merge_files(previous.setup),
        cases=previous.cases | _keep_lines(previous, new, suite).cases,
        models=sorted({*previous.models, *new.models}),
        judge_models=collect_judge_models([previous.judge_models, new.judge_models]),
        abstainers=sorted({*previous.abstainers, *new.abstainers}),
    )


def find_added_cases(
    previous: Baseline | None, latest: Baseline | None, suite: GateInput
) -> dict[str, CaseResult]:
    """Return the results that a concurrent accept recorded for cases that `suite` lacks.

    Such cases were added after the suite was loaded. Results of another task or other scorers
    are omitted, so a check reports those cases as new.
    """
    if latest is None or latest.setup.diff_scorers(suite.setup):
        return {}
    if latest.setup.fingerprint != suite.setup.fingerprint:
        return {}
    known_ids = {*suite.scorer_names_by_case, *(previous.cases if previous else ())}
    return {key: case for key, case in latest.cases.items() if key not in known_ids}


def _keep_lines(previous: Baseline, new: Baseline, suite: GateInput) -> Baseline:
    """Return `new`, with the old line of each case that changed by no more than noise."""
    pairs = _select_unchanged(previous, new, suite)
    for field in SCALED_FIELDS:
        pairs = select_proportional(pairs, field)
    limit = suite.rules.max_cost_increase
    growths = {field: _compute_growth(pairs, field, limit) for field in SCALED_FIELDS}
    cases = dict(new.cases)
    for before, after in pairs:
        case = replace(after, output=before.output, output_hash=before.output_hash)
        case.passed, case.trials, case.errors, case.failed, case.scores = before.results
        for field, growth in growths.items():
            setattr(case, field, getattr(before, field) and getattr(before, field) * growth)
        cases[case.id] = case
    factors = {field: previous.scale.get(field, 1) * growth for field, growth in growths.items()}
    scale = {key: value for key, value in factors.items() if not isclose(value, 1, rel_tol=1e-6)}
    return replace(new, cases=cases, scale=scale)


def _select_unchanged(previous: Baseline, new: Baseline, suite: GateInput) -> list[Pair]:
    """Pair the old and new results of the unedited cases that differ by no more than noise."""
    pairs = [
        (before, after)
        for key, after in new.cases.items()
        if (before := previous.cases.get(key))
        and (before.columns, before.task) == (after.columns, after.task)
        and (new.setup.kind != "recorded" or has_same_output(before, after))
    ]
    # An old line says nothing about a scorer or a score that it was not measured with.
    old_scores, new_scores = ({name for pair in pairs for name in pair[i].scores} for i in (0, 1))
    is_comparable = old_scores == new_scores and not previous.setup.diff_scorers(new.setup)
    noisy_ids = select_consistent(pairs, suite.rules.drop_margin) if is_comparable else set()
    # A single failure of a `must_pass` case matters, so none of its changes counts as noise.
    noisy_ids -= {key for key, case in new.cases.items() if case.must_pass}
    return [pair for pair in pairs if pair[1].id in noisy_ids or is_identical(*pair)]


def _compute_growth(pairs: Sequence[Pair], field: str, limit: float | None) -> float:
    """Compute the ratio of the new total of `field` to the old one, or 1 if it is within noise.

    A change of half of `limit` is always recorded, so that the next check has room for its noise.
    """
    values = [(getattr(before, field) or 0, getattr(after, field) or 0) for before, after in pairs]
    if not (old_total := fsum(old for old, _ in values)):
        return 1.0
    growth = fsum(new for _, new in values) / old_total
    standard_error = hypot(*(new - growth * old for old, new in values)) / old_total
    tolerance = min(_NOISE_STANDARD_ERRORS * standard_error, inf if limit is None else limit / 2)
    return 1.0 if isclose(growth, 1, rel_tol=1e-6, abs_tol=tolerance) else growth


def _keep_latencies(previous: Baseline, new: Baseline, limit: float | None) -> Baseline:
    """Return `new`, with the old latencies if the median changed by no more than noise.

    A change of half of `limit` is always recorded, so that the next check has room for its noise.
    """
    old_s, new_s = previous.p50_latency_s, new.p50_latency_s
    if not (old_s and new_s):
        return new
    latencies = [seconds for case in new.cases.values() for seconds in case.latencies]
    # The standard error of a difference between two medians, as a quantile.
    width = min(_NOISE_STANDARD_ERRORS * sqrt(0.5 / len(latencies)), 0.5)
    low_s, high_s = (compute_percentile(latencies, 0.5 + side * width) or 0 for side in (-1, 1))
    tolerance_s = max((high_s - low_s) / 2, _LATENCY_TOLERANCE * old_s, _MIN_LATENCY_TOLERANCE_S)
    if limit is not None:
        tolerance_s = min(tolerance_s, old_s * limit / 2)
    if abs(new_s - old_s) > max(tolerance_s, NEGLIGIBLE_LATENCY_S):
        return new
    return replace(new, p50_latency_s=old_s, p95_latency_s=previous.p95_latency_s)
