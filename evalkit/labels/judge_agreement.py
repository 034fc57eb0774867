"""A scorer's agreement with the saved labels, and the corrected pass rate of its run."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, multimode
from typing import Any, TypeVar

from evalkit._utils.text import format_list
from evalkit.errors import ConfigError
from evalkit.labels.agreement import (
    Agreement,
    CorrectedRate,
    Disagreement,
    SplitVote,
    measure_agreement,
)
from evalkit.labels.grading import convert_to_current_scales
from evalkit.labels.label_file import Label, Verdict, load_suite_labels
from evalkit.labels.sampling import (
    MIN_SAMPLE_SIZE,
    Population,
    Sample,
    compute_inclusion_probabilities,
)
from evalkit.records.run import RunRecord, ScorerSetup
from evalkit.stats.corrected_rate import (
    VerdictStratum,
    adjust_for_unjudged,
    compute_effective_sample_size,
    estimate_corrected_rate,
)

VoteT = TypeVar("VoteT")

MIN_RELIABLE_LABELS = 60  # with fewer, the corrected rate is marked `rough`


@dataclass
class LabelledOutput:
    """One output with its labels (sorted by labeller), the judge's verdict and its weight."""

    labels: list[Label]
    judge_verdict: Verdict
    weight: float

    @cached_property
    def human_passed(self) -> bool | None:
        """The labellers' majority verdict, or None for a tie."""
        return _find_majority(label.passed for label in self.labels)

    @property
    def judge_passed(self) -> bool:
        """Whether the judge passed the output."""
        return bool(self.judge_verdict.passed)

    def to_disagreement(self) -> Disagreement:
        """Describe the output as a row of `Agreement.disagreements`."""
        return Disagreement(
            human=bool(self.human_passed),
            reason=self.judge_verdict.reason,
            labellers=", ".join(label.labeller for label in self.labels),
            **self._get_common_fields(),
        )

    def to_split_vote(self) -> SplitVote:
        """Describe the output as a row of `Agreement.splits`."""
        return SplitVote(
            tie=self.human_passed is None,
            passed_by=", ".join(label.labeller for label in self.labels if label.passed),
            failed_by=", ".join(label.labeller for label in self.labels if not label.passed),
            **self._get_common_fields(),
        )

    def _get_common_fields(self) -> dict[str, Any]:
        """Return the fields that `Disagreement` and `SplitVote` share."""
        first_label = self.labels[0]
        return {
            "case_id": first_label.case_id,
            "category": first_label.category,
            "judge": self.judge_passed,
            "note": "; ".join(label.note for label in self.labels if label.note),
            "input": first_label.input,
            "output": first_label.output,
        }


class LabelEvidence:
    """The labels that apply to one scorer, grouped by output and weighted by the sampling.

    Attributes:
        population: The outputs that the scorer graded in the run.
        labels: The applicable labels, from this run or others.
        inclusion_probabilities: By item key, for the labelled outputs sampled from this run.
        off_scale_count: Number of labels with a score that has no equivalent on the current scale.
        outputs_by_key: The labelled outputs that have a verdict from the judge, by item key.
        majority_outputs: Those of them on which the labellers are not tied.
    """

    def __init__(self, population: Population, labels: list[Label]) -> None:
        self.population = population
        self.labels = population.filter_applicable_labels(labels)
        sample = Sample(population, size=1) if population.items else None  # only its order is used
        probabilities = compute_inclusion_probabilities(sample, self.labels)
        self.inclusion_probabilities = probabilities.get(population.id, {})

        converted_labels = convert_to_current_scales(self.labels, population.setup)
        current_criteria = population.setup.criteria.keys()
        self.off_scale_count = sum(
            len(converted.criteria) < len(original.criteria.keys() & current_criteria)
            for original, converted in zip(self.labels, converted_labels, strict=True)
        )

        labels_by_key: dict[str, list[Label]] = {}
        for label in sorted(converted_labels, key=lambda label: label.unique_key):
            labels_by_key.setdefault(label.item, []).append(label)
        weights = _compute_sampling_weights(labels_by_key, probabilities.values())
        self.outputs_by_key: dict[str, LabelledOutput] = {}
        for key, output_labels in labels_by_key.items():
            verdict = self._select_verdict(key, output_labels)
            if verdict.passed is not None:
                self.outputs_by_key[key] = LabelledOutput(output_labels, verdict, weights[key])
        self.majority_outputs = [
            output for output in self.outputs_by_key.values() if output.human_passed is not None
        ]

    def _select_verdict(self, key: str, labels: list[Label]) -> Verdict:
        """Return this run's verdict on an output, else a stored one, preferably not stale."""
        if item := self.population.items.get(key):
            return item.verdict
        for label in labels:
            if label.judge.is_current(self.population.setup):
                return label.judge
        return labels[0].judge


def list_labelled_scorers(run: RunRecord) -> list[str]:
    """List the names of the run's scorers that have labels."""
    labelled_names = {label.scorer for label in load_suite_labels(run)}
    return [name for name in run.setup.scorers if name in labelled_names]


def compute_run_agreement(run: RunRecord, scorer: str | None = None) -> Agreement:
    """Compare one of the run's scorers with the suite's labels.

    Args:
        run: The run.
        scorer: Name of the scorer. Defaults to the only one that has labels, else the only judge,
            else the only scorer.

    Raises:
        ConfigError: If the scorer is unknown or ambiguous, or has no labels.
    """
    labels = load_suite_labels(run)
    labelled_names = {label.scorer for label in labels}
    unknown_names = sorted(labelled_names - run.setup.scorers.keys())
    if unknown_names and not run.is_subset:
        warnings.warn(
            f"Labels for {format_list(unknown_names)} are left out: the run has no scorer of that "
            "name.",
            stacklevel=3,
        )
    candidate_names = labelled_names & run.setup.scorers.keys()
    if scorer is None and len(candidate_names) == 1:
        [scorer] = candidate_names

    population = Population(run, scorer)
    result = compute_population_agreement(population, labels)
    if result is None:
        raise ConfigError(f"{population.scorer} has no labels yet. Add some with ek.label(run).")
    result.superseded = any(
        label.judge.at > run.started and not label.judge.is_current(population.setup)
        for label in labels
        if label.scorer == population.scorer
    )
    result.stale = result.stale or result.superseded
    return result


def compute_population_agreement(population: Population, labels: list[Label]) -> Agreement | None:
    """Compare the population's scorer with `labels`. Return None if none has a judge verdict."""
    evidence = LabelEvidence(population, labels)
    outputs = list(evidence.outputs_by_key.values())
    if not outputs:
        return None
    majority_outputs = evidence.majority_outputs
    current_outputs = [
        output for output in outputs if output.judge_verdict.is_current(population.setup)
    ]

    result = compute_pass_fail_agreement(majority_outputs)
    result.scorer = population.scorer
    result.stale = len(current_outputs) < len(outputs)
    result.ties = len(outputs) - len(majority_outputs)
    result.off_scale = evidence.off_scale_count
    result.gaps = population.unscored_counts
    result.categories = _compute_agreement_by_category(majority_outputs)
    # Stale verdicts are excluded, because their scores may be on another scale.
    result.criteria = _compute_agreement_by_criterion(current_outputs, population.setup)
    result.people = _compute_agreement_by_labeller_pair(outputs)
    result.disputed = [
        output.to_disagreement()
        for output in majority_outputs
        if output.human_passed != output.judge_passed
    ]
    result.divided = [
        output.to_split_vote()
        for output in outputs
        if len({label.passed for label in output.labels}) > 1
    ]
    if population.items:
        human_scores = {
            key: 0.5 if output.human_passed is None else output.human_passed
            for key, output in evidence.outputs_by_key.items()
        }
        result.judge_rate = population.passed_count / population.trial_count
        result.strata = build_strata(population, human_scores, evidence.inclusion_probabilities)
        result.corrected = _compute_corrected_rate(result, evidence)
    return result


def compute_pass_fail_agreement(outputs: list[LabelledOutput]) -> Agreement:
    """Compare the judge's verdicts with the human majority. `outputs` must not contain ties."""
    if not outputs:
        return Agreement(0, "pass/fail", levels=["pass", "fail"])
    return measure_agreement("pass/fail", *_to_rating_columns(outputs))


def build_strata(
    population: Population, human_scores: Mapping[str, float], probabilities: dict[str, float]
) -> list[VerdictStratum]:
    """Summarise the labels in each non-empty stratum of `population`.

    Args:
        population: The run's outputs.
        human_scores: By item key, 1 for a human pass, 0 for a fail and 0.5 for a tie.
        probabilities: By item key, the inclusion probability of each sampled output.
    """
    strata = []
    for judge_passed, keys in population.strata.items():
        if not keys:
            continue
        trial_counts = {key: population.items[key].trial_count for key in keys}
        stratum_trial_count = sum(trial_counts.values())
        labelled_keys = [key for key in keys if key in probabilities]
        weights = [trial_counts[key] / probabilities[key] for key in labelled_keys]
        unlabelled_counts = [trial_counts[key] for key in keys if key not in probabilities]
        if labelled_keys:
            rate = fmean([human_scores[key] for key in labelled_keys], weights)
            # Below 1 if the outputs had unequal probabilities, as after a rubric change.
            inverses = [1 / probabilities[key] for key in labelled_keys]
            sampling_efficiency = compute_effective_sample_size(inverses) / len(labelled_keys)
        else:
            rate = float(judge_passed)  # with no labels, assume that the judge is correct
            sampling_efficiency = 0.0
        strata.append(
            VerdictStratum(
                share=stratum_trial_count / population.trial_count,
                rate=rate,
                labelled=compute_effective_sample_size(weights),
                unlabelled=compute_effective_sample_size(unlabelled_counts),
                known=(1 - sum(unlabelled_counts) / stratum_trial_count) * sampling_efficiency,
            )
        )
    return strata


def _compute_corrected_rate(result: Agreement, evidence: LabelEvidence) -> CorrectedRate | None:
    """Estimate the run's human pass rate, or return None if the labels do not allow it.

    The estimate comes from the labelled sample of this run. If that sample is too small, it is
    carried over from all the labels with the Rogan-Gladen formula.
    """
    from evalkit.stats.interrater import estimate_rogan_gladen_rate

    population = evidence.population
    sampled_count = len(evidence.inclusion_probabilities)
    judged_fraction = sum(stratum.share for stratum in result.strata)
    unjudged_fraction = result.gaps.unjudged_fraction

    required_count = min(MIN_SAMPLE_SIZE, len(evidence.outputs_by_key), len(population.items))
    if sampled_count < required_count and evidence.majority_outputs and not result.stale:
        trial_counts = [item.trial_count for item in population.items.values()]
        carried_over = estimate_rogan_gladen_rate(
            *_to_rating_columns(evidence.majority_outputs),
            judge_rate=min(population.passed_count / population.trial_count / judged_fraction, 1),
            output_count=compute_effective_sample_size(trial_counts),
        )
        if carried_over:
            rate, low, high = (value * judged_fraction for value in carried_over)
            estimate = adjust_for_unjudged((rate, low, high), judged_fraction, unjudged_fraction)
            return CorrectedRate(*estimate, labels=result.n, rough=True, carried_over=True)

    if not sampled_count:
        return None
    estimate = estimate_corrected_rate(result.strata)
    estimate = adjust_for_unjudged(estimate, judged_fraction, unjudged_fraction)
    is_rough = sampled_count < min(MIN_RELIABLE_LABELS, len(population.items))
    return CorrectedRate(*estimate, labels=sampled_count, rough=is_rough, carried_over=False)


def _find_majority(votes: Iterable[VoteT]) -> VoteT | None:
    """Return the most common vote, or None if there is a tie or no vote."""
    modes = multimode(votes)
    return modes[0] if len(modes) == 1 else None


def _compute_sampling_weights(
    labels_by_key: dict[str, list[Label]], samples: Iterable[dict[str, float]]
) -> dict[str, float]:
    """Compute each output's inverse-probability weight, normalised to a mean of 1 per sample.

    The normalisation weights each run by its number of labels, so that the first label on a large
    run does not outweigh all the others. An output in several samples is weighted by the largest.

    Args:
        labels_by_key: The labels of each output, by item key.
        samples: For each sampled population, the inclusion probabilities by item key.
    """
    weights: dict[str, float] = {}
    for sample in sorted(filter(None, samples), key=len):
        raw_weights = {
            key: labels_by_key[key][0].draw.trials / probability
            for key, probability in sample.items()
        }
        mean_weight = fmean(raw_weights.values())
        weights |= {key: weight / mean_weight for key, weight in raw_weights.items()}
    return weights


def _to_rating_columns(outputs: list[LabelledOutput]) -> tuple[list[bool], list[bool], list[float]]:
    """Return the human verdicts, the judge's verdicts and the weights, as parallel lists."""
    return (
        [bool(output.human_passed) for output in outputs],
        [output.judge_passed for output in outputs],
        [output.weight for output in outputs],
    )


def _compute_agreement_by_category(outputs: list[LabelledOutput]) -> dict[str, Agreement]:
    """Compute the pass/fail agreement within each case category."""
    groups = defaultdict(list)
    for output in outputs:
        groups[output.labels[0].category].append(output)
    return {category: compute_pass_fail_agreement(groups[category]) for category in sorted(groups)}


def _compute_agreement_by_criterion(
    outputs: list[LabelledOutput], scorer: ScorerSetup
) -> dict[str, Agreement]:
    """Compare the majority score with the judge's score, for each criterion that has both."""
    results = {}
    for name in scorer.criteria:
        rows = []
        for output in outputs:
            human_score = _find_majority(
                label.criteria[name] for label in output.labels if name in label.criteria
            )
            if len(scorer.criteria) == 1:  # a single criterion is stored only as the total
                judge_score = output.judge_verdict.value
            else:
                judge_score = output.judge_verdict.criteria.get(name)
            if human_score is not None and judge_score is not None:
                rows.append((human_score, judge_score, output.weight))
        if rows:
            results[name] = measure_agreement("scale", *zip(*rows, strict=True))
    return results


def _compute_agreement_by_labeller_pair(outputs: list[LabelledOutput]) -> dict[str, Agreement]:
    """Compute the pass/fail agreement of each pair of labellers, on the outputs they share."""
    rows_by_pair = defaultdict(list)
    for output in outputs:
        for first, second in combinations(output.labels, 2):
            pair_name = f"{first.labeller} vs {second.labeller}"
            rows_by_pair[pair_name].append((first.passed, second.passed, output.weight))
    return {
        pair_name: measure_agreement("pass/fail", *zip(*rows, strict=True))
        for pair_name, rows in sorted(rows_by_pair.items())
    }
