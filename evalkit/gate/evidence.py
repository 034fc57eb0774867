"""The results that the gate compares, and the collection of more trials."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from evalkit.errors import RunStopped
from evalkit.gate.diff import Results
from evalkit.records.case_results import CaseResult
from evalkit.records.run import Trial, group_by_case

# Runs one new trial per case id. An id may be repeated.
Rerun = Callable[[Sequence[str]], list[Trial]]

MAX_TRIALS_PER_CASE = 60
_MAX_ERRORS_PER_CASE = 3


class Evidence:
    """Each case's results before and after a change. An errored trial counts for neither side.

    Args:
        before: The earlier results, by case id.
        after: The later results, by case id.
        scorers: Names of the scorers that both sides have.
        rerun: The source of more trials, or None if `after` is all that can be known.
        replayed_ids: Ids of the cases whose later results are a baseline's. They get no trials.

    Attributes:
        after: The later results, with every round. A round runs cases whatever their results
            were, so a test on these is exact.
        after_retries: The same, and also the retries of cases that were chosen for their results.
        shared_ids: Ids of the cases that have an earlier result.
        extra_trials: The trials of all rounds and retries.
        has_errors: Whether any later trial errored.
        stop_reason: Why a trial that a decision needed could not be run, if that happened.
    """

    def __init__(
        self,
        before: Results,
        after: Results,
        scorers: Collection[str],
        rerun: Rerun | None,
        replayed_ids: frozenset[str] = frozenset(),
    ) -> None:
        self.before = before
        self.after = dict(after)
        self.after_retries = dict(after)
        self.scorers = scorers
        self.rerun = rerun
        self.replayed_ids = replayed_ids
        self.shared_ids = [key for key in after if key in before and before[key].trials]
        self.extra_trials: list[Trial] = []
        self.has_errors = any(case.errors for case in after.values())
        self.stop_reason: str | None = None

    def add_round(self, case_ids: Sequence[str]) -> bool:
        """Run one trial per id, for `after` and `after_retries`. Return whether any was run."""
        results = self._run_trials(case_ids)
        self.after |= {key: self.after[key].merge(result) for key, result in results.items()}
        return bool(results)

    def retry(self, case_ids: Sequence[str]) -> bool:
        """Run one trial per id, for `after_retries` only. Return whether any was run."""
        return bool(self._run_trials(case_ids))

    def select_measured(self, case_ids: Iterable[str]) -> list[str]:
        """Return the ids, except those whose later result is a copy of the earlier one."""
        return [
            key
            for key in case_ids
            if key not in self.replayed_ids or self.after[key].results != self.before[key].results
        ]

    def _run_trials(self, case_ids: Sequence[str]) -> dict[str, CaseResult]:
        """Run the cases that may have more trials, and return the new results by case id."""
        case_ids = [key for key in case_ids if self._can_rerun(key)]
        if not case_ids or self.rerun is None or self.stop_reason:
            return {}
        try:
            trials_by_case = group_by_case(self.rerun(case_ids))
        except RunStopped as error:
            self.stop_reason = str(error) or "the run was stopped"
            return {}
        results = {}
        for case_id, trials in trials_by_case.items():
            earlier_result = self.after_retries[case_id]
            first_repetition = earlier_result.trials + earlier_result.errors + 1
            self.extra_trials += [
                trial if trial.repetition == repetition else replace(trial, repetition=repetition)
                for repetition, trial in enumerate(trials, first_repetition)
            ]
            results[case_id] = CaseResult.from_trials(trials)
            self.after_retries[case_id] = earlier_result.merge(results[case_id])
            self.has_errors |= results[case_id].errors > 0
        return results

    def _can_rerun(self, case_id: str) -> bool:
        result = self.after_retries[case_id]
        is_within_limits = (
            result.errors < _MAX_ERRORS_PER_CASE and result.trials < MAX_TRIALS_PER_CASE
        )
        return is_within_limits and case_id not in self.replayed_ids


class TrialBuffer:
    """A `Rerun` that keeps the trials of another, and can return the same ones again.

    A case's trials are returned in the order in which they ran. Its first few are then a fair
    sample, even if they were requested because an earlier one had failed.

    Attributes:
        trials: Every trial that `rerun` has returned.
        stop_error: The error with which `rerun` stopped, if it did.
    """

    def __init__(self, rerun: Rerun) -> None:
        self.trials: list[Trial] = []
        self.stop_error: RunStopped | None = None
        self._rerun = rerun
        self._unread: dict[str, list[Trial]] = {}

    def __call__(self, ids: Sequence[str]) -> list[Trial]:
        """Return one trial per id, and run only those that the buffer does not have."""
        buffered = [unread.pop(0) for key in ids if (unread := self._unread.get(key))]
        missing_ids = list((Counter(ids) - Counter(trial.case_id for trial in buffered)).elements())
        try:
            new_trials = self._rerun(missing_ids) if missing_ids else []
        except RunStopped as error:
            self.stop_error = error
            raise
        self.trials += new_trials
        return buffered + new_trials

    def rewind(self) -> None:
        """Make later calls start with the trials that have already run."""
        self._unread = group_by_case(self.trials)
