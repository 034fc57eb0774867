"""The sequential test, which tells a change in each metric from noise.

After the first run, and after each further round, a change is confirmed if it exceeds the metric's
tolerance and is significant. Enough broken or fixed cases also confirm one. A round is added:

- of a metric's cases, while its change exceeds the tolerance and may yet become significant;
- of all cases, while a drop of `detectable_drop` in the pass rate cannot be excluded.
"""

from statistics import median_low

from evalkit.gate.evidence import MAX_TRIALS_PER_CASE, Evidence
from evalkit.gate.flip_test import FlipResults, run_flip_test
from evalkit.gate.metrics import EPSILON, Metric, list_metrics
from evalkit.gate.rules import Rules
from evalkit.records.run import RunRecord
from evalkit.stats.paired import apply_holm_correction, compute_drop_p_value
from evalkit.stats.sequential import EXCLUSION_Z

# One-sided levels. They are low because each test is repeated after every round.
DROP_ALPHA = 0.0025  # for a drop in the overall pass rate
OTHER_ALPHA = 0.001  # for any other change, shared among the metrics of one kind
RECORDED_ALPHA = 0.05  # for a category of recorded outputs, which is tested once
SAMPLE_DROP_ALPHA = 0.01  # for a drop in a sample, which only extends it to all cases
# A change with a larger p-value gets no further round.
OVERALL_SUSPICION_ALPHA = 0.15
SUSPICION_ALPHA = 0.05  # for any other metric. An unconfirmed change above it is not reported

MAX_SUSPICION_ROUNDS = 4
# With this many times the baseline's trials, nearly all remaining error is the baseline's.
_MAX_TRIAL_RATIO = 3


class SequentialTest:
    """Tests every metric of `evidence`, and adds trials to it as needed.

    Args:
        evidence: The results to compare.
        run: The later side's first run, for its setup, repetitions and vote.
        rules: The tolerances, and the drop to exclude.
        has_scores: Whether the earlier side has scores and subscores.
        tests_gains: Whether an improvement is worth any trials.
        identifies_flips: Whether to spend trials on naming the broken cases after a regression.

    Attributes:
        metrics: The metrics, with the state of each.
        overall: The metric of the overall pass rate, if a rule limits it.
        flips: The cases that broke or were fixed.
        round_stop_reason: Why a round to exclude a drop could not be run, if that happened.
    """

    def __init__(
        self,
        evidence: Evidence,
        run: RunRecord,
        rules: Rules,
        has_scores: bool,
        *,
        tests_gains: bool = False,
        identifies_flips: bool = False,
    ) -> None:
        self.evidence = evidence
        self.run = run
        self.rules = rules
        self.tests_gains = tests_gains
        self.metrics = list_metrics(evidence, rules, run.setup, has_scores)
        self.flips = FlipResults()
        self.round_stop_reason: str | None = None
        self._identifies_flips = identifies_flips
        self.overall = next((metric for metric in self.metrics if metric.kind == "overall"), None)

    def run_rounds(self) -> list[Metric]:
        """Test the metrics, add rounds until none is needed or possible, and return the metrics."""
        self._replace_errored_trials()
        self._test_metrics()
        self._test_flips()
        trial_count = len(self.evidence.extra_trials)
        while self._add_suspicion_round() or self._add_exclusion_round():
            self._test_metrics()
        if len(self.evidence.extra_trials) > trial_count:
            self._test_flips()
        for metric in self.metrics:
            is_noise = metric.state == "suspected" and (metric.p_value or 0) > SUSPICION_ALPHA
            if is_noise and not self.rules.strict:
                metric.state = "unchanged"
        if self.run.setup.kind == "recorded":
            self._test_recorded_categories()
        return self.metrics

    def measure_first_round(self) -> None:
        """Measure every metric and test the flips, but add no round."""
        for metric in self.metrics:
            metric.measure(self.evidence, self.run)
        self._test_flips()

    def find_unexcluded_drop(self) -> float | None:
        """Return the largest drop that the evidence allows, if it reaches the rules' margin."""
        metric, margin = self.overall, self.rules.drop_margin
        if metric is None or metric.is_partial or margin is None or self.evidence.rerun is None:
            return None
        largest_drop = EXCLUSION_Z * metric.compute_standard_error(self.evidence) - metric.gain
        return largest_drop if largest_drop >= margin - EPSILON else None

    def get_max_exclusion_trials(self) -> int:
        """Return the number of trials beyond which an exclusion round gains too little."""
        baseline_trials = median_low(
            self.evidence.before[key].trials for key in self.evidence.shared_ids
        )
        return min(_MAX_TRIAL_RATIO * baseline_trials, MAX_TRIALS_PER_CASE)

    def depends_on_errors(self, metric: Metric) -> bool:
        """Return whether `metric` would regress if the cases that errors left open had broken."""
        evidence = self.evidence
        if not evidence.has_errors or metric.kind == "score":
            return False
        open_count = 0
        for case_id in metric.case_ids:
            result = evidence.after_retries[case_id]
            is_open = not result.trials or (case_id, metric.scorer) in self.flips.unconfirmed
            if is_open and result.errors and evidence.before[case_id].count_passes(metric.scorer):
                open_count += 1
        net_broken_count = open_count + len(metric.broken_ids) - len(metric.fixed_ids)
        return open_count > 0 and net_broken_count >= metric.blocking_case_count

    @property
    def _has_regression(self) -> bool:
        return any(metric.is_regression for metric in self.metrics)

    @property
    def _has_decided_metric(self) -> bool:
        return any(metric.is_decided for metric in self.metrics)

    def _replace_errored_trials(self) -> None:
        """Run errored cases again, if `max_errors` tolerates them but they could decide a rule."""
        results, max_errors = self.evidence.after, self.rules.max_errors
        error_count = sum(case.errors for case in results.values())
        if error_count and (max_errors is None or error_count <= max_errors):
            metrics = filter(self.depends_on_errors, self.metrics)
            ids = {key for metric in metrics for key in metric.case_ids if not results[key].trials}
            self.evidence.add_round(sorted(ids))

    def _test_metrics(self) -> None:
        """Measure each undecided metric, and test those that exceed their tolerance."""
        for metric in self.metrics:
            if not metric.is_decided:
                metric.measure(self.evidence, self.run)
                is_two_sided = self.tests_gains or not metric.better
                change = abs(metric.gain) if is_two_sided else -metric.gain
                is_suspected = change > metric.tolerance + EPSILON and not metric.is_partial
                metric.state = "suspected" if is_suspected else "unchanged"
        for kind in {metric.kind for metric in self.metrics if metric.state == "suspected"}:
            family = [metric for metric in self.metrics if metric.kind == kind]
            p_values = [
                1.0 if metric.state == "unchanged" else metric.compute_p_value(self.evidence)
                for metric in family
            ]
            corrected_p_values = apply_holm_correction(p_values)
            for metric, *own_p_values in zip(family, p_values, corrected_p_values, strict=True):
                if metric.state == "suspected":
                    self._update_state(metric, *own_p_values)

    def _update_state(self, metric: Metric, p_value: float, corrected_p_value: float) -> None:
        """Confirm or dismiss a suspected change, or leave it for another round."""
        if self.evidence.rerun is not None:  # otherwise nothing more can be learned, so it stands
            metric.p_value = corrected_p_value
            if not self._is_significant(metric, corrected_p_value):
                alpha = OVERALL_SUSPICION_ALPHA if metric.kind == "overall" else SUSPICION_ALPHA
                if p_value > alpha and not (self.rules.strict and metric.gain < 0):
                    metric.state = "unchanged"
                return
        metric.state = "better" if metric.gain > 0 else "worse"

    def _is_significant(self, metric: Metric, p_value: float) -> bool:
        """Return whether `p_value` is small enough, and a pass rate's interval excludes zero."""
        is_overall_drop = metric.kind == "overall" and metric.gain < 0
        if p_value > (DROP_ALPHA if is_overall_drop else OTHER_ALPHA):
            return False
        if metric.kind == "score":
            return True
        low, high = metric.compute_interval(self.evidence)
        return not low <= 0 <= high

    def _test_flips(self) -> None:
        """Confirm the broken and fixed cases, and decide each metric that has too many."""
        if self._has_regression and not self._identifies_flips:
            return
        is_suspected = self.overall is not None and self.overall.state == "suspected"
        self.flips = run_flip_test(self.evidence, is_suspected, self._has_decided_metric)
        for metric in self.metrics:
            if metric.kind == "score" or not (
                self.flips.broken or self.flips.fixed or metric.broken_ids or metric.fixed_ids
            ):
                continue
            flips = [(case_id, metric.scorer) for case_id in metric.case_ids]
            metric.broken_ids = [flip[0] for flip in flips if flip in self.flips.broken]
            metric.fixed_ids = [flip[0] for flip in flips if flip in self.flips.fixed]
            net_fixed_count = len(metric.fixed_ids) - len(metric.broken_ids)
            if metric.is_partial or abs(net_fixed_count) < metric.blocking_case_count:
                continue
            if net_fixed_count < 0 and metric.state != "worse":
                metric.state, metric.is_decided_by_cases = "worse", True
            elif net_fixed_count > 0 and self.tests_gains and not metric.is_decided:
                metric.state, metric.is_decided_by_cases = "better", True

    def _add_suspicion_round(self) -> bool:
        """Run the cases of the metrics that another round may decide. Return whether any ran."""
        if self._has_regression:
            return False
        metrics = [metric for metric in self.metrics if metric.state == "suspected"]
        if self._has_decided_metric:  # only a regression could still change the verdict
            metrics = [metric for metric in metrics if metric.gain < 0]
        repetitions = self.run.repetitions
        suspect_ids = dict.fromkeys(key for metric in metrics for key in metric.case_ids)
        max_trials = MAX_SUSPICION_ROUNDS * repetitions
        case_ids = [key for key in suspect_ids if self.evidence.after[key].trials < max_trials]
        return self.evidence.add_round(case_ids * repetitions)

    def _add_exclusion_round(self) -> bool:
        """Run all cases if a drop of the rules' margin is not excluded. Return whether any ran."""
        evidence = self.evidence
        if (
            self._has_decided_metric
            or evidence.stop_reason
            or self.round_stop_reason
            or self.find_unexcluded_drop() is None
        ):
            return False
        max_trials = self.get_max_exclusion_trials()
        live_ids = [key for key in evidence.shared_ids if key not in evidence.replayed_ids]
        case_ids = [
            key for key in live_ids if evidence.after[key].trials < max_trials
        ] * self.run.repetitions
        run_trial_count = sum(
            trial.case_id not in evidence.replayed_ids for trial in self.run.trials
        )
        total_count = run_trial_count + len(evidence.extra_trials) + len(case_ids)
        if self.rules.max_trials is not None and total_count > self.rules.max_trials:
            self.round_stop_reason = (
                f"Another round would exceed max_trials ({self.rules.max_trials:,})."
            )
            return False
        was_added = evidence.add_round(case_ids)
        # No rule depends on this round, so a budget that stops it does not invalidate the check.
        self.round_stop_reason, evidence.stop_reason = evidence.stop_reason, None
        return was_added

    def _test_recorded_categories(self) -> None:
        """Test each decided category again, counting each recorded output once.

        An output is one sample of the task, however often it is judged.
        """
        categories = [metric for metric in self.metrics if metric.kind == "category"]
        p_values = []
        for metric in categories:
            sign = 1 if metric.state == "worse" else -1
            gains = [sign * gain for gain in metric.compute_case_gains(self.evidence).values()]
            flipped_counts = [(gain < 0, 1, gain > 0, 1) for gain in gains if abs(gain) > 0.5]
            p_values.append(compute_drop_p_value(flipped_counts))
        for metric, p_value in zip(categories, apply_holm_correction(p_values), strict=True):
            if metric.is_decided:
                metric.p_value, metric.is_decided_by_cases = p_value, False
                if p_value > RECORDED_ALPHA:
                    metric.state = "suspected"
