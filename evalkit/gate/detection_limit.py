"""How large a drop a check can miss, and what would improve that."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from evalkit._utils.text import format_count
from evalkit.gate.decision import Caveat
from evalkit.gate.gate_input import GateInput
from evalkit.gate.preflight import Gate
from evalkit.gate.sequential_test import (
    DROP_ALPHA,
    MAX_SUSPICION_ROUNDS,
    OVERALL_SUSPICION_ALPHA,
    SAMPLE_DROP_ALPHA,
    SequentialTest,
)
from evalkit.stats.power import StoppingRule, estimate_detectable_drop
from evalkit.stats.sequential import BASELINE_ERROR_SHARE, VARIANCE_ALLOWANCE, compute_rate_variance


def compute_detectable_drop(test: SequentialTest, gate: Gate) -> float | None:
    """Compute the smallest uniform drop in the pass rate that `test` blocks 80% of the time."""
    metric, rules, repetitions = test.overall, test.rules, test.run.repetitions
    if metric is None:
        return None
    case_count = len(metric.case_ids)
    if test.evidence.rerun is None:  # each output is fixed, so a case either breaks or does not
        drop = metric.blocking_case_count / case_count
        return drop if drop <= 1 else None
    rule = StoppingRule(
        metric.tolerance,
        DROP_ALPHA,
        repetitions,
        OVERALL_SUSPICION_ALPHA,
        MAX_SUSPICION_ROUNDS * repetitions,
    )
    if metric.is_partial and gate.full_baseline:
        cases = gate.full_baseline.cases.values()
        counts = [(case.passed, case.trials) for case in cases if case.trials]
        rule = replace(rule, sampled_share=case_count / len(counts), sample_alpha=SAMPLE_DROP_ALPHA)
        return estimate_detectable_drop(counts, rule)
    if rules.drop_margin:
        max_trials = min(test.get_max_exclusion_trials(), (rules.max_trials or inf) / case_count)
        rule = replace(rule, margin=rules.drop_margin, max_exclusion_trials=int(max_trials))
    return estimate_detectable_drop(_list_baseline_counts(test), rule)


def describe_detection_limit(
    test: SequentialTest, detectable_drop: float | None, suite: GateInput
) -> Iterator[str]:
    """Yield a sentence that states `detectable_drop`, unless no rule limits the pass rate."""
    if test.overall is None:
        return
    case_count = len(test.overall.case_ids)
    if detectable_drop is None:
        yield "No drop in the pass rate is large enough to be blocked reliably. Add cases."
    elif test.evidence.rerun is None:
        broken_count = (
            f"{round(detectable_drop * case_count):,} of {format_count(case_count, 'case')}"
        )
        yield f"The smallest blocked drop is {100 * detectable_drop:.1f} points: {broken_count}."
    else:
        yield (
            f"A uniform drop of {100 * detectable_drop:.1f} points would be blocked 80% of the "
            f"time. {_advise_on_noise(test, suite)}"
        )


def find_unexcluded_drop_caveats(test: SequentialTest, suite: GateInput) -> Iterator[Caveat]:
    """Yield a caveat if the rounds ended before they excluded a drop of the test's margin."""
    if largest_drop := test.find_unexcluded_drop():
        advice = _advise_on_noise(test, suite)
        if test.round_stop_reason:
            advice = f"{test.round_stop_reason} Resolve that, and check again."
        yield Caveat(
            f"a drop of {100 * largest_drop:.0f} points is not excluded",
            f"The pass rate may have dropped by up to {100 * largest_drop:.0f} points, which noise "
            f"would hide. {advice}",
        )


def _advise_on_noise(test: SequentialTest, suite: GateInput) -> str:
    """Name what would let a check detect a smaller drop."""
    margin, variance = test.rules.drop_margin, compute_rate_variance(_list_baseline_counts(test))
    if margin and variance > VARIANCE_ALLOWANCE * (BASELINE_ERROR_SHARE * margin) ** 2:
        command = suite.format_accept_command(measure_all=True)
        return (
            f"The baseline has too few trials: run {command}, with a higher max_trials if need be."
        )
    return "To detect a smaller drop, add cases or repetitions."


def _list_baseline_counts(test: SequentialTest) -> list[tuple[int, int]]:
    cases = (test.evidence.before[key] for key in test.evidence.shared_ids)
    return [(case.passed, case.trials) for case in cases]
