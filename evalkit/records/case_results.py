"""Aggregation of one case's trials into pass counts and scores."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import fsum

from evalkit.records.run import Status, Trial, Vote, compute_case_status


@dataclass(slots=True)
class CaseResult:
    """The aggregated trials of one case: a line of a baseline, or one side of a comparison.

    The fields from `status` onwards are not written to a baseline, and are ignored by `==`.

    Attributes:
        id: Id of the case.
        category: Category of the case.
        passed: Number of trials that passed.
        trials: Number of trials that passed or failed. Errors are not included.
        errors: Number of trials that errored.
        must_pass: Whether the case is marked `must_pass`.
        output: The output of a representative trial.
        output_hash: Hash of the full output. Set only if `output` is truncated.
        failed: For each score, the trials that failed it. Only failed trials are numbered, from 1.
        scores: The values of each numeric score. Scores that only pass or fail are omitted.
        columns: A hash of each case column that the task or a scorer read.
        cost_usd: Mean cost of the task per trial, before discounts.
        tokens: Mean token count of the task per trial.
        task: Fingerprint of the task, if `accept --only` measured this case with a different task
            from the rest of the baseline.
        status: Status of the case under the run's vote.
        input: The case's input, as text.
        failure_reason: The error or the scorers' reasons, if the case did not pass.
        pass_fail_scores: Names of the scores that gave a pass or fail verdict.
        latencies: Latency in seconds of each trial that did not error, where it is known.
    """

    id: str
    category: str
    passed: int
    trials: int
    errors: int = 0
    must_pass: bool = False
    output: str | None = None
    output_hash: str | None = None
    failed: dict[str, list[int]] = field(default_factory=dict)
    scores: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    cost_usd: float | None = None
    tokens: float | None = None
    task: str | None = None

    status: Status | None = field(default=None, compare=False)
    input: str = field(default="", compare=False)
    failure_reason: str = field(default="", compare=False)
    pass_fail_scores: frozenset[str] = field(default=frozenset(), compare=False)
    latencies: Sequence[float] = field(default=(), compare=False)

    @classmethod
    def from_trials(cls, trials: Sequence[Trial], vote: Vote = "majority") -> "CaseResult":
        """Aggregate the trials of one case. `trials` must not be empty."""
        scored_trials = [trial for trial in trials if trial.status != "error"]
        failures = []  # for each failed trial, the names of the scores that it failed
        pass_fail_scores = set()
        has_numeric_scores = False
        for trial in scored_trials:
            if trial.status == "fail":
                failures.append(sorted(row.scorer for row in trial.scores if row.passed is False))
            for score_name, value, passed, _ in trial.scores:
                if value != passed:  # the value of a plain verdict is 1.0 or 0.0
                    has_numeric_scores = True
                if passed is not None:
                    pass_fail_scores.add(score_name)

        status = compute_case_status(trials, vote)
        representative = _select_representative_trial(trials, status)
        result = cls(
            id=representative.case_id,
            category=representative.category,
            passed=len(scored_trials) - len(failures),
            trials=len(scored_trials),
            errors=len(trials) - len(scored_trials),
            output=representative.output,
            status=status,
            input=representative.input,
            pass_fail_scores=_intern_score_names(frozenset(pass_fail_scores)),
            latencies=[trial.latency_s for trial in scored_trials if trial.latency_s is not None],
        )
        # This runs once per case, so each step is skipped when it has no input.
        if status != "pass":
            result.failure_reason = format_failure_reason(representative)
        if failures:
            result.failed = _number_failed_trials(failures)
        if has_numeric_scores:
            result.scores = _collect_numeric_scores(scored_trials)
        if any(map(_has_usage, scored_trials)):
            result.cost_usd = compute_mean([trial.list_cost_usd for trial in scored_trials])
            result.tokens = compute_mean([trial.tokens for trial in scored_trials])
        return result

    @property
    def has_result(self) -> bool:
        """Whether the case passed or failed, as opposed to being undecided because of errors."""
        return self.trials > 0 and self.status != "error"

    @property
    def results(self) -> tuple[int, int, int, dict[str, list[int]], dict[str, list[float]]]:
        """The fields that the gate compares: `passed`, `trials`, `errors`, `failed`, `scores`."""
        return self.passed, self.trials, self.errors, self.failed, self.scores

    def is_consistent_with(self, other: "CaseResult") -> bool:
        """Return whether no trial of either result errored, and each score's verdict never varied.

        That is, each score passed in every trial of both results, or failed in every one.
        """
        if self.errors or other.errors:
            return False
        if self.passed == self.trials and other.passed == other.trials:
            return True
        for name in (None, *self.failed, *other.failed):
            pass_count = self.count_passes(name) + other.count_passes(name)
            if pass_count not in (0, self.trials + other.trials):
                return False
        return True

    def count_passes(self, scorer: str | None = None) -> int:
        """Count the trials that passed `scorer`, or that passed every scorer if it is None."""
        return self.passed if scorer is None else self.trials - len(self.failed.get(scorer, ()))

    def get_score_values(self, score: str) -> list[float]:
        """Return each trial's value of the named score. A plain verdict counts as 1.0 or 0.0."""
        pass_count = self.count_passes(score)
        return self.scores.get(score) or [0.0] * (self.trials - pass_count) + [1.0] * pass_count

    def filter_by_scorers(self, scorers: Collection[str]) -> "CaseResult":
        """Return a copy with `passed`, `failed` and `scores` restricted to the named scorers."""
        failed = {
            name: numbers
            for name, numbers in self.failed.items()
            if find_scorer_name(name, scorers)
        }
        scores = {
            name: values for name, values in self.scores.items() if find_scorer_name(name, scorers)
        }
        failed_count = len(set().union(*failed.values()))
        return replace(self, passed=self.trials - failed_count, failed=failed, scores=scores)

    def merge(self, other: "CaseResult") -> "CaseResult":
        """Return a copy that adds the counts and scores of further trials of the same case."""
        failed = dict(self.failed)
        offset = self.trials - self.passed
        for name, numbers in other.failed.items():
            failed[name] = [*failed.get(name, ()), *(offset + number for number in numbers)]
        return replace(
            self,
            passed=self.passed + other.passed,
            trials=self.trials + other.trials,
            errors=self.errors + other.errors,
            failed=failed,
            scores={
                name: self.get_score_values(name) + other.get_score_values(name)
                for name in self.scores | other.scores
            },
            pass_fail_scores=self.pass_fail_scores | other.pass_fail_scores,
        )


def format_failure_reason(trial: Trial) -> str:
    """Return the trial's error message, or else the name and reason of each failed score."""
    reasons = {row.scorer: row.reason or "failed" for row in trial.scores if row.passed is False}
    # The reason of a failed scorer already covers its subscores.
    subscore_prefixes = tuple([f"{name}." for name in reasons])
    return trial.error or "; ".join(
        f"{name}: {reason}"
        for name, reason in reasons.items()
        if not name.startswith(subscore_prefixes)
    )


def find_scorer_name(score: str, scorers: Collection[str]) -> str | None:
    """Return the name in `scorers` that a score or a `scorer.subscore` belongs to, or None."""
    if score in scorers:
        return score
    return next((name for name in scorers if score.startswith(f"{name}.")), None)


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Compute the mean of the values that are not None. Return None if there are none."""
    numbers = [value for value in values if value is not None]
    return fsum(numbers) / len(numbers) if numbers else None


@functools.lru_cache(maxsize=256)
def _intern_score_names(score_names: frozenset[str]) -> frozenset[str]:
    """Return a shared set equal to `score_names`.

    Most cases have the same names, and a set takes more memory than the rest of a `CaseResult`.
    """
    return score_names


def _select_representative_trial(trials: Sequence[Trial], status: Status) -> Trial:
    """Return the first trial with the most frequent output among those that have `status`."""
    if len(trials) == 1:
        return trials[0]
    candidates = [trial for trial in trials if trial.status == status]
    outputs = [trial.output for trial in candidates]
    if 2 * outputs.count(outputs[0]) >= len(outputs):  # the usual case, which needs no Counter
        return candidates[0]
    [(modal_output, _)] = Counter(outputs).most_common(1)
    return candidates[outputs.index(modal_output)]


def _has_usage(trial: Trial) -> bool:
    return trial.list_cost_usd is not None or trial.input_tokens is not None


def _number_failed_trials(failures: list[list[str]]) -> dict[str, list[int]]:
    """Convert each failed trial's list of failed score names to `CaseResult.failed`.

    The trials are sorted first, so the result does not depend on the order in which they ran.
    """
    numbers_by_score: dict[str, list[int]] = {}
    for number, score_names in enumerate(sorted(failures), 1):
        for name in score_names:
            numbers_by_score.setdefault(name, []).append(number)
    return numbers_by_score


def _collect_numeric_scores(trials: list[Trial]) -> dict[str, list[float]]:
    """Return the sorted values of each score that is more than a plain verdict.

    Values are rounded to 6 significant digits as in a baseline, so an unchanged score is equal to
    its stored value.
    """
    rows = [row for trial in trials for row in trial.scores]
    names = dict.fromkeys(row.scorer for row in rows if row.value != row.passed)
    return {
        name: sorted(float(f"{row.value:.6g}") for row in rows if row.scorer == name)
        for name in names
    }
