"""The metrics that the gate tests: pass rates overall, by scorer and by category, and scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import floor, fsum, sqrt
from typing import Literal

from evalkit.gate.diff import compute_mean_score, group_ids_by_numeric_score, group_ids_by_scorer
from evalkit.gate.evidence import Evidence
from evalkit.gate.rules import Rules, get_score_range
from evalkit.records.case_results import CaseResult, find_scorer_name
from evalkit.records.run import NO_CATEGORY, Direction, RunRecord, Setup
from evalkit.stats.paired import (
    compute_drop_p_value,
    compute_increase_p_value,
    estimate_case_pass_probability,
)
from evalkit.stats.permutation import compute_permutation_p_value
from evalkit.stats.sequential import compute_normal_interval, compute_trial_variance

EPSILON = 1e-9  # allows for rounding, so that 46 and then 45 of 50 is exactly two points


@dataclass
class Metric:
    """One mean over cases that both sides have, and the state of its test.

    Attributes:
        kind: What is averaged. All but "score" are pass rates.
        name: Name of the category, scorer or score.
        case_ids: Ids of its cases.
        tolerance: The change that is allowed, in the metric's own units.
        better: Whether a higher or a lower value is an improvement. None if that is unknown.
        state: "suspected" is a change beyond `tolerance` that is neither confirmed nor refuted.
        before: The earlier value.
        after: The later value, over all rounds.
        p_value: The one-sided p-value of the change, corrected among the metrics of its kind.
        broken_ids: Ids of its cases that are confirmed to have broken.
        fixed_ids: Ids of its cases that are confirmed to have been fixed.
        is_decided_by_cases: Whether those cases decided `state`, and not the test on the mean.
        is_partial: Whether only a sample of its cases was run, so that it decides nothing.
    """

    kind: Literal["overall", "category", "scorer", "score"]
    name: str | None
    case_ids: list[str]
    tolerance: float
    better: Direction | None = "higher"
    state: Literal["unchanged", "suspected", "worse", "better"] = "unchanged"
    before: float = 0.0
    after: float = 0.0
    p_value: float | None = None
    broken_ids: list[str] = field(default_factory=list)
    fixed_ids: list[str] = field(default_factory=list)
    is_decided_by_cases: bool = False
    is_partial: bool = False

    @property
    def scorer(self) -> str | None:
        """The scorer whose verdicts are counted, or None for those of all scorers together."""
        return self.name if self.kind == "scorer" else None

    @property
    def gain(self) -> float:
        """The change, signed so that an improvement is positive."""
        return self._sign * (self.after - self.before)

    @property
    def is_decided(self) -> bool:
        """Whether a change beyond the tolerance is confirmed."""
        return self.state in ("worse", "better")

    @property
    def is_regression(self) -> bool:
        """Whether it is confirmed to be worse, which only a metric with a direction can be."""
        return self.state == "worse" and self.better is not None

    @property
    def blocking_case_count(self) -> int:
        """The fewest broken cases that exceed the tolerance."""
        return count_blocking_cases(self.tolerance, len(self.case_ids))

    @property
    def _sign(self) -> int:
        return -1 if self.better == "lower" else 1

    def measure(self, evidence: Evidence, run: RunRecord) -> None:
        """Set `before` and `after`. A case without a later result counts as unchanged."""
        before = [evidence.before[key] for key in self.case_ids]
        after = [later if (later := evidence.after[case.id]).trials else case for case in before]
        self.before, self.after = (
            fsum(self._get_values(side)) / len(side) for side in (before, after)
        )
        if run.vote == "all" and self.kind != "score":  # that vote can magnify a drop
            before_rate = self._compute_unanimous_rate(before, run.repetitions)
            after_rate = self._compute_unanimous_rate(after, run.repetitions)
            if after_rate - before_rate < min(self.gain, 0):
                self.before, self.after = before_rate, after_rate

    def compute_case_gains(self, evidence: Evidence) -> dict[str, float]:
        """Compute the gain of each case that has a later result, by id."""
        case_ids = [key for key in self.case_ids if evidence.after[key].trials]
        before = self._get_values(evidence.before[key] for key in case_ids)
        after = self._get_values(evidence.after[key] for key in case_ids)
        values = zip(case_ids, before, after, strict=True)
        return {key: self._sign * (later - earlier) for key, earlier, later in values}

    def compute_p_value(self, evidence: Evidence) -> float:
        """Compute the one-sided p-value of the change, in the direction that it has."""
        case_ids = evidence.select_measured(self.case_ids)
        pairs = [(evidence.before[key], evidence.after[key]) for key in case_ids]
        has_fallen = self.after < self.before
        if self.kind == "score":
            sign = 1 if has_fallen else -1

            def get_signed_values(case: CaseResult) -> list[float]:
                return [sign * value for value in case.get_score_values(self.name or "")]

            return compute_permutation_p_value(
                (get_signed_values(before), get_signed_values(after)) for before, after in pairs
            )
        compute_p_value = compute_drop_p_value if has_fallen else compute_increase_p_value
        return compute_p_value(
            (*self._get_counts(before), *self._get_counts(after)) for before, after in pairs
        )

    def compute_standard_error(self, evidence: Evidence) -> float:
        """Compute the standard error of a pass rate's change, from the noise within each case."""
        variance = 0.0
        for key in evidence.select_measured(self.case_ids):
            before, after = evidence.before[key], evidence.after[key]
            retried = evidence.after_retries[key]
            if after.trials and before.passed + retried.passed < before.trials + retried.trials:
                samples = (self._get_counts(before), self._get_counts(retried))
                variance += compute_trial_variance(samples) * (1 / before.trials + 1 / after.trials)
        return sqrt(variance) / len(self.case_ids)

    def compute_interval(self, evidence: Evidence) -> tuple[float, float]:
        """Compute the 95% interval of a pass rate's change."""
        return compute_normal_interval(self.gain, self.compute_standard_error(evidence))

    def count_trials_per_case(self, evidence: Evidence) -> int:
        """Count the trials that each case has in `after`, ignoring replayed and errored cases."""
        counts = (evidence.after[key].trials for key in evidence.select_measured(self.case_ids))
        return min(filter(None, counts), default=1)

    def _get_counts(self, case: CaseResult) -> tuple[int, int]:
        return case.count_passes(self.scorer), case.trials

    def _get_values(self, cases: Iterable[CaseResult]) -> list[float]:
        """Return each case's mean score, or its pass rate. A vote would hide a slow decline."""
        if self.kind == "score":
            return [compute_mean_score(case, self.name or "") for case in cases]
        scorer = self.scorer
        return [case.count_passes(scorer) / case.trials for case in cases]

    def _compute_unanimous_rate(self, cases: list[CaseResult], repetitions: int) -> float:
        """Compute the mean probability that all of a case's `repetitions` trials pass."""
        probabilities = (
            estimate_case_pass_probability(*self._get_counts(case), repetitions, repetitions)
            for case in cases
        )
        return fsum(probabilities) / len(cases)


def count_blocking_cases(tolerance: float, case_count: int) -> int:
    """Count the fewest of `case_count` cases whose failure lowers a rate by over `tolerance`."""
    return floor(tolerance * case_count + EPSILON) + 1


def list_metrics(evidence: Evidence, rules: Rules, setup: Setup, has_scores: bool) -> list[Metric]:
    """List the metrics that `rules` limit.

    Args:
        evidence: The results.
        rules: The tolerances.
        setup: The later side's scorers.
        has_scores: Whether the earlier side has scores and subscores, which format 1 lacks.
    """
    metrics = []
    case_ids = evidence.shared_ids
    if rules.max_drop is not None and case_ids:
        metrics.append(Metric("overall", None, case_ids, rules.max_drop))
        ids_by_scorer = group_ids_by_scorer(evidence.after, case_ids)
        for name, scored_ids in ids_by_scorer.items():
            is_shared = (
                find_scorer_name(name, evidence.scorers) if has_scores else name in evidence.scorers
            )
            if is_shared and len(ids_by_scorer) > 1:  # a single scorer's rate is the overall one
                metrics.append(Metric("scorer", name, scored_ids, rules.max_drop))
    ids_by_category: dict[str, list[str]] = {}
    for case_id in case_ids:
        ids_by_category.setdefault(evidence.after[case_id].category, []).append(case_id)
    if rules.max_category_drop is not None and set(ids_by_category) != {NO_CATEGORY}:
        for name, category_ids in sorted(ids_by_category.items()):
            metrics.append(Metric("category", name, category_ids, rules.max_category_drop))
    if has_scores:
        metrics += _iter_score_metrics(evidence, rules, setup)
    return metrics


def _iter_score_metrics(evidence: Evidence, rules: Rules, setup: Setup) -> Iterator[Metric]:
    """Yield a metric per score. Its tolerance is a share of its scale, or else of its mean."""
    for name, case_ids in group_ids_by_numeric_score(
        evidence.before, evidence.after, evidence.shared_ids
    ).items():
        scorer = find_scorer_name(name, evidence.scorers)
        share = rules.get_limit("max_score_drop", name)
        if scorer is None or share is None:
            continue
        if scale := get_score_range(name, setup):
            size = scale[1] - scale[0]
        else:
            size = abs(fsum(compute_mean_score(evidence.before[key], name) for key in case_ids))
            size /= len(case_ids)
        yield Metric("score", name, case_ids, share * size, setup.scorers[scorer].better)
