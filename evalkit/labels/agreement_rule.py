"""The gate's `min_judge_agreement` rule, which passes only if there are enough labels."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from math import ceil
from statistics import fmean
from typing import Literal

from evalkit._utils.text import format_count
from evalkit.labels.agreement import Agreement
from evalkit.labels.judge_agreement import (
    LabelEvidence,
    compute_pass_fail_agreement,
    compute_population_agreement,
)
from evalkit.labels.label_file import Label, load_suite_labels
from evalkit.labels.sampling import Population, Sample
from evalkit.records.run import RunRecord
from evalkit.stats.corrected_rate import compute_effective_sample_size
from evalkit.stats.sample_size import compute_association_sample_size, compute_wilson_sample_size

Outcome = Literal["pass", "regressed", "invalid"]

INTERVAL_TOLERANCE = 0.10  # how far below the minimum the 95% interval may extend
MAX_ADDITIONAL_LABELS = 1000  # a judge that needs more than this is treated as chance level
SAMPLE_SIZE_SAFETY_FACTOR = 1.4  # the formulas tend to underestimate what the bootstrap needs
EPSILON = 1e-9


def evaluate_agreement_rule(run: RunRecord, minimum: float) -> tuple[Outcome, list[str]] | None:
    """Apply `min_judge_agreement` to every LLM judge or, if there is none, every labelled scorer.

    Returns:
        The outcome and one reason per scorer that did not pass. "regressed" for any scorer takes
        precedence over "invalid". None if the run excluded all the labelled scorers.
    """
    labels = load_suite_labels(run)
    labelled_names = {label.scorer for label in labels}
    judge_names = [name for name, scorer in run.setup.scorers.items() if scorer.model]
    names = judge_names or [name for name in run.setup.scorers if name in labelled_names]
    if not names:
        if labelled_names and run.is_subset:
            return None
        return "invalid", ["min_judge_agreement needs labels. Add some with `ek.label(run)`."]

    results = [_evaluate_scorer(Population(run, name), labels, minimum) for name in names]
    failures = [result for result in results if result]
    if not failures:
        return "pass", []
    outcomes, reasons = zip(*failures, strict=True)
    return "regressed" if "regressed" in outcomes else "invalid", list(reasons)


def _evaluate_scorer(
    population: Population, labels: list[Label], minimum: float
) -> tuple[Outcome, str] | None:
    """Return the outcome and reason if the population's scorer fails the rule, otherwise None."""
    name = population.scorer
    result = compute_population_agreement(population, labels)
    if result is None or result.agreement is None:
        tie_note = "People are evenly split on every labelled output. " if result else ""
        return "invalid", (
            f"min_judge_agreement needs labels for {name}. {tie_note}"
            f"Add some with `ek.label(run, scorer={name!r})`."
        )
    if result.stale:
        return "invalid", (
            f"{name} has changed since it judged the labelled outputs, so its agreement is stale. "
            "Run `evalkit rejudge SUITE` or `suite.rejudge()`; nothing needs labelling again."
        )

    summary = (
        f"{name} agrees with people {result.agreement:.1%} of the time "
        f"on {format_count(result.n, 'labelled output')}"
    )
    if result.ties:
        summary += f" (and they are evenly split on {result.ties:,} more)"
    if result.agreement < minimum - EPSILON:
        return "regressed", f"{summary}, below the minimum of {minimum:.1%}."
    if _is_minimum_confirmed(result, minimum) and result.is_above_chance:
        return None

    evidence = LabelEvidence(population, labels)
    if not _has_single_human_verdict(result) and not _can_pass_with_more_labels(evidence, minimum):
        return "regressed", f"{summary}, but it does not beat chance: {_format_kappa(result)}."

    sentences = [f"{summary}, but {_describe_missing_evidence(result, minimum)}."]
    if not _has_sufficient_sample(result, minimum):
        label_count = _estimate_missing_labels(evidence, result.agreement, minimum)
        sentences.append(_format_label_advice(evidence, label_count))
    if _has_single_human_verdict(result):
        sentences.append("Label some outputs that should pass and some that should fail.")
    return "invalid", " ".join(sentences)


def _is_minimum_confirmed(result: Agreement, minimum: float) -> bool:
    """Return whether agreement's lower bound is at most `INTERVAL_TOLERANCE` below `minimum`."""
    low, _ = result.intervals["agreement"]
    return low >= minimum - INTERVAL_TOLERANCE - EPSILON


def _has_single_human_verdict(result: Agreement) -> bool:
    """Return whether people passed, or failed, every output. No judge can then beat chance."""
    return len(result.counts) == 1


def _has_sufficient_sample(result: Agreement, minimum: float) -> bool:
    """Return whether the labels confirm `minimum` and, if that is possible, a positive kappa."""
    return _is_minimum_confirmed(result, minimum) and (
        result.is_above_chance or _has_single_human_verdict(result)
    )


def _format_kappa(result: Agreement) -> str:
    """Format kappa and its interval as a clause."""
    low, high = result.intervals["kappa"]
    return f"kappa is {result.kappa:z.2f} (95% interval {low:z.2f} to {high:.2f})"


def _describe_missing_evidence(result: Agreement, minimum: float) -> str:
    """Return a clause that explains why the labels are insufficient to pass the rule."""
    if not _is_minimum_confirmed(result, minimum):
        low, high = result.intervals["agreement"]
        return (
            f"that is too few to confirm the minimum of {minimum:.1%}: "
            f"the 95% interval is {low:.0%} to {high:.0%}"
        )
    if _has_single_human_verdict(result):
        return "people gave them all the same grade, which cannot show that it beats chance"
    return f"that is too few to show that it beats chance: {_format_kappa(result)}"


def _estimate_missing_labels(evidence: LabelEvidence, agreement: float, minimum: float) -> int:
    """Estimate how many more labels the rule needs (at least 1), if the observed rates hold.

    The total is the larger of two sample sizes: one confirms `minimum`, and the other shows that
    the judge beats chance.
    """
    outputs = evidence.majority_outputs
    design_effect = len(outputs) / compute_effective_sample_size([o.weight for o in outputs])
    rate_size = design_effect * compute_wilson_sample_size(agreement, minimum - INTERVAL_TOLERANCE)
    counts = Counter((output.human_passed, output.judge_passed) for output in outputs)
    kappa_size = compute_association_sample_size(
        tp=counts[True, True],
        fn=counts[True, False],
        fp=counts[False, True],
        tn=counts[False, False],
    )
    total_size = max(rate_size, kappa_size or 0, len(outputs))
    return ceil(total_size * SAMPLE_SIZE_SAFETY_FACTOR) - len(outputs)


def _format_label_advice(evidence: LabelEvidence, label_count: int) -> str:
    """Return a sentence on how to add `label_count` labels: by a larger sample, or new cases."""
    population = evidence.population
    labelled_count = len(population.items.keys() & evidence.outputs_by_key.keys())
    unlabelled_count = len(population.items) - labelled_count
    advice = f"It needs about {format_count(label_count, 'more label')}"
    if label_count > unlabelled_count:
        unlabelled = format_count(unlabelled_count, "unlabelled output")
        return f"{advice}, and this run has {unlabelled}, so add cases too."
    sample_size = labelled_count + label_count
    return f"{advice}: `ek.label(run, scorer={population.scorer!r}, size={sample_size})`."


def _can_pass_with_more_labels(evidence: LabelEvidence, minimum: float) -> bool:
    """Return whether `MAX_ADDITIONAL_LABELS` more labels would satisfy `_has_sufficient_sample`.

    That is, whether they would confirm `minimum` and a positive kappa at the observed error rates.
    This separates "invalid" from "regressed", so it uses the rule's own intervals instead of a
    sample size formula. If the run has too few outputs, the labelled ones are repeated.
    """
    new_labels = list(islice(_generate_projected_labels(evidence), MAX_ADDITIONAL_LABELS))
    outputs = LabelEvidence(evidence.population, evidence.labels + new_labels).majority_outputs
    repeated = list(islice(cycle(outputs), MAX_ADDITIONAL_LABELS - len(new_labels)))
    return _has_sufficient_sample(compute_pass_fail_agreement(outputs + repeated), minimum)


def _generate_projected_labels(evidence: LabelEvidence) -> Iterator[Label]:
    """Yield a synthetic label for each unlabelled output, in sampling order.

    The labels disagree with the judge at the rate observed in their stratum, or at the overall rate
    if it has no labels. The number of disagreements is rounded up, which is conservative.
    """
    if not evidence.population.items:
        return
    outputs = evidence.majority_outputs
    error_rates = {}
    for stratum in (True, False):
        observed = [output for output in outputs if output.judge_passed == stratum] or outputs
        error_rates[stratum] = fmean(o.human_passed != o.judge_passed for o in observed)

    pending_errors = {True: 0.0, False: 0.0}
    sample = Sample(evidence.population, size=len(evidence.outputs_by_key) + MAX_ADDITIONAL_LABELS)
    for item in sample.items:
        if item.key in evidence.outputs_by_key:
            continue
        human_passed = item.stratum
        pending_errors[item.stratum] += error_rates[item.stratum]
        if pending_errors[item.stratum] > EPSILON:
            pending_errors[item.stratum] -= 1
            human_passed = not human_passed
        yield sample.build_label(item, labeller="", passed=human_passed, criteria={})
